"""HTTP/2 on its way to a server.

Only the guest's blocks of headers are written anew. All other frames pass as they are in both directions, so
streams, settings and flow control stay a matter between the two ends.
"""

import re
from collections.abc import Callable
from typing import cast

import hpack
from hyperframe.exceptions import HyperframeError
from hyperframe.frame import ContinuationFrame, Frame, HeadersFrame, PushPromiseFrame

from aenv_cli.runtime.network.proxy.editor import Editor, Headers
from aenv_cli.runtime.network.proxy.greeting import HEAD_LIMIT
from aenv_cli.runtime.network.proxy.refusal import Refusal

_PREFACE_BYTES, _FRAME_HEAD_BYTES = 24, 9
# What every server must take.
_FRAME_BYTES = 16384
# The guest may use what the server offers.
_TABLE_LIMIT = 1 << 20
# Our blocks use no dynamic table. Saying so in each suits any size that a server sets.
_NO_TABLE = b"\x20"
_LINE_BREAK = re.compile(rb"[\r\n\0]")
_REWRITTEN = {HeadersFrame.type, ContinuationFrame.type, PushPromiseFrame.type}


class Http2:
    def __init__(self, editor: Editor, send: Callable[[bytes], None]) -> None:
        self._editor, self._send = editor, send
        self._decoder, self._encoder = hpack.Decoder(HEAD_LIMIT), hpack.Encoder()
        self._decoder.max_allowed_table_size = _TABLE_LIMIT
        self._rest = b""
        # How many more bytes pass before the next frame begins.
        self._passing = _PREFACE_BYTES
        self._opening: HeadersFrame | None = None
        self._last_stream = 0

    def upward(self, data: bytes) -> None:
        view, output = memoryview(self._rest + data), list[bytes | memoryview]()
        while view:
            if self._passing:
                output.append(view[: self._passing])
                view, self._passing = view[self._passing :], self._passing - len(output[-1])
                continue
            if len(view) < _FRAME_HEAD_BYTES:
                break
            size = _FRAME_HEAD_BYTES + int.from_bytes(view[:3])
            if view[3] not in _REWRITTEN and not self._opening:
                self._passing = size
                continue
            if size + len(self._opening.data if self._opening else b"") > HEAD_LIMIT:
                raise Refusal(f"the request's head passes {HEAD_LIMIT} bytes")
            if len(view) < size:
                break
            try:
                output.append(self._take(view[:size]))
            except (HyperframeError, hpack.HPACKError):
                raise Refusal("the request is not valid HTTP/2") from None
            view = view[size:]
        self._rest = bytes(view)
        self._send(b"".join(output))

    def downward(self, data: bytes) -> None:
        """Nothing that a server says matters here."""

    def _take(self, wire: memoryview) -> bytes:
        frame, _ = Frame.parse_frame_header(wire[:_FRAME_HEAD_BYTES])
        frame.parse_body(wire[_FRAME_HEAD_BYTES:])
        opening = self._opening
        if isinstance(frame, HeadersFrame) and not opening:
            opening = self._opening = frame
        elif isinstance(frame, ContinuationFrame) and opening and frame.stream_id == opening.stream_id:
            opening.data += frame.data
        else:
            raise HyperframeError
        if "END_HEADERS" not in frame.flags:
            return b""
        self._opening = None
        headers = cast(Headers, self._decoder.decode(opening.data, raw=True))
        if _LINE_BREAK.search(b"".join(name + value for name, value in headers)):
            raise HyperframeError
        if opening.stream_id > self._last_stream:
            self._last_stream, headers = opening.stream_id, self._request(headers)
        elif any(name.startswith(b":") for name, _ in headers):  # Trailers have none of these.
            raise HyperframeError
        return self._frames(opening, headers)

    def _request(self, headers: Headers) -> Headers:
        pseudo = [header for header in headers if header[0].startswith(b":")]
        fields = dict(pseudo)
        if len(fields) < len(pseudo) or fields.get(b":scheme") != b"https":
            raise HyperframeError
        hosts = [value for name, value in headers if name.lower() in (b":authority", b"host")]
        self._editor.check(fields.get(b":method", b""), fields.get(b":path", b""), hosts)
        return [(name.lower(), value) for name, value in self._editor.edited(headers)]

    def _frames(self, opening: HeadersFrame, headers: Headers) -> bytes:
        # Unindexed, a secret changes the length of nothing else that is sent.
        fields = [hpack.NeverIndexedHeaderTuple(*header) for header in headers]
        block = _NO_TABLE + self._encoder.encode(fields, huffman=False)
        first, *others = (block[start : start + _FRAME_BYTES] for start in range(0, len(block), _FRAME_BYTES))
        frames: list[Frame] = [
            HeadersFrame(opening.stream_id, first, flags={"END_STREAM"} & set(opening.flags)),
            *(ContinuationFrame(opening.stream_id, part) for part in others),
        ]
        frames[-1].flags.add("END_HEADERS")
        return b"".join(frame.serialize() for frame in frames)
