"""TLS toward a guest's server, for the ports that `httpsPorts` lists."""

import ssl
from contextlib import suppress

from aenv_cli.runtime.agent import PortClosed, PortStream

# As in E2B, any certificate will do: the connection never leaves the sandbox.
_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_CONTEXT.check_hostname, _CONTEXT.verify_mode = False, ssl.CERT_NONE
_RECORD_BYTES = 16384


class TlsStream(PortStream):
    def __init__(self, plain: PortStream) -> None:
        self._plain, self._incoming, self._outgoing = plain, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _CONTEXT.wrap_bio(self._incoming, self._outgoing, server_hostname="localhost")

    async def shake_hands(self) -> None:
        """Raises SSLError if the server speaks anything else."""
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()

    async def read(self) -> bytes:
        while True:
            try:
                return self._tls.read(_RECORD_BYTES)
            except ssl.SSLWantReadError:
                await self._fill()
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
                return b""
            except ssl.SSLError as error:
                raise PortClosed(f"the server broke off TLS: {error.reason}") from None

    async def write(self, data: bytes) -> None:
        with suppress(ssl.SSLError):  # What went wrong shows on the side that reads.
            self._tls.write(data)
        await self._flush()

    def write_eof(self) -> None:
        self._plain.write_eof()

    def close(self) -> None:
        self._plain.close()

    async def _flush(self) -> None:
        if data := self._outgoing.read():
            await self._plain.write(data)

    async def _fill(self) -> None:
        if data := await self._plain.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()
