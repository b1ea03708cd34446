"""A TCP connection to a port of the guest."""

from aenv_cli.runtime.agent.channel import Channel


class PortStream:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def read(self) -> bytes:
        """Return what has arrived, or b"" once the guest has closed its side. A reset raises PortClosed."""
        return await self._channel.read_bytes()

    async def write(self, data: bytes) -> None:
        """Wait while the guest is slow to read. Raises InputClosed once it has stopped."""
        await self._channel.write(data)

    def write_eof(self) -> None:
        self._channel.write_eof()

    def close(self) -> None:
        self._channel.close()
