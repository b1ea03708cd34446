"""HTTP/1 on its way to a server. Answers pass unread.

Each request is parsed and written anew, so that the server finds its end where the proxy did. Otherwise the
guest could make the next request, with its secret, part of this one's body.
"""

from collections.abc import Callable

import httptools

from aenv_cli.runtime.network.proxy.editor import Editor, Headers
from aenv_cli.runtime.network.proxy.greeting import HEAD_LIMIT
from aenv_cli.runtime.network.proxy.refusal import Refusal

_SWITCHING = b"HTTP/1.1 101"
# A server may leave the body of any other method unread, and take it for a request.
_WITH_BODIES = (b"POST", b"PUT", b"PATCH")


class Http1:
    """The methods that begin with `on_` are the parser's."""

    def __init__(self, editor: Editor, send: Callable[[bytes], None]) -> None:
        self._editor, self._send = editor, send
        self._parser = httptools.HttpRequestParser(self)
        self._output: list[bytes] = []
        self._target = b""
        self._headers: Headers = []
        self._unsent_bytes = 0
        self._is_chunked = self._in_body = self._is_tunnel = False
        # A request that asks for an upgrade which it cannot have, without that header.
        self._again = b""
        # While a server decides on an upgrade: what the guest has sent since, and the answer so far.
        self._held: bytes | None = None
        self._answer = b""

    def upward(self, data: bytes) -> None:
        if self._is_tunnel:
            return self._send(data)
        self._unsent_bytes += len(data)
        if self._held is None:
            self._parse(data)
        else:
            self._held += data
        if self._output:
            self._send(b"".join(self._output))
            self._output.clear()
            self._unsent_bytes = 0
        elif self._unsent_bytes > HEAD_LIMIT:
            raise Refusal(f"the request's head passes {HEAD_LIMIT} bytes")
        return None

    def downward(self, data: bytes) -> None:
        if self._held is not None:
            self._answer += data[: len(_SWITCHING)]
            if len(self._answer) >= len(_SWITCHING):
                self._is_tunnel = self._answer.startswith(_SWITCHING)
                held, self._held, self._answer = self._held, None, b""
                if held:
                    self.upward(held)

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._parser, rest = httptools.HttpRequestParser(self), data[upgrade.args[0] :]
                data, self._held = (self._again + rest, None) if self._again else (b"", rest)
                self._again = b""
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, Refusal):
                    raise error.__context__ from None
                raise Refusal("the request is not valid HTTP") from None
        return None

    def on_message_begin(self) -> None:
        self._target, self._headers, self._in_body = b"", [], False

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:  # Trailers are dropped.
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        method, version, headers = self._parser.get_method(), self._parser.get_http_version(), self._headers
        fields = {name.lower(): value for name, value in headers}
        self._editor.check(
            method, self._target, [value for name, value in headers if name.lower() == b"host"]
        )
        self._in_body, self._is_chunked = True, b"transfer-encoding" in fields
        if self._is_chunked:
            codings = [
                value.strip().lower() for name, value in headers if name.lower() == b"transfer-encoding"
            ]
            if codings != [b"chunked"] or version != "1.1":
                raise Refusal("the only transfer coding is chunked")
        has_body = self._is_chunked or int(fields.get(b"content-length", 0)) > 0
        line = b"%b %b HTTP/%b\r\n" % (method, self._target, version.encode())
        # The requests inside plain HTTP/2 would pass unseen. A server may ignore any upgrade, and so may we.
        if self._parser.should_upgrade() and (has_body or b"h2" in fields[b"upgrade"].lower()):
            self._again = _head(line, [header for header in headers if header[0].lower() != b"upgrade"])
            self._is_chunked = False
            return
        if has_body and method not in _WITH_BODIES:
            headers = [header for header in headers if header[0].lower() != b"connection"]
            headers.append((b"Connection", b"close"))
        self._output.append(_head(line, self._editor.edited(headers)))

    def on_body(self, data: bytes) -> None:
        self._output += (b"%x\r\n" % len(data), data, b"\r\n") if self._is_chunked else (data,)

    def on_message_complete(self) -> None:
        if self._is_chunked:
            self._output.append(b"0\r\n\r\n")


def _head(line: bytes, headers: Headers) -> bytes:
    return line + b"".join([b"%b: %b\r\n" % header for header in headers]) + b"\r\n"
