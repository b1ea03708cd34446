"""Forwarding a WebSocket to a guest's port, message by message."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from websockets.client import ClientProtocol
from websockets.exceptions import WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode, Frame, Opcode
from websockets.http11 import Response as Handshake
from websockets.protocol import Event
from websockets.uri import WebSocketURI

from aenv_cli.errors import AenvError
from aenv_cli.runtime.agent import PortClosed
from aenv_cli.server.traffic.forwarding import BadGateway, HeaderList, end_to_end, request_target

MESSAGE_LIMIT = 16 << 20
HANDSHAKE_SECONDS = 60


class ByteStream(Protocol):
    """A guest's port, or in a cluster a connection to another node."""

    async def read(self) -> bytes: ...

    async def write(self, data: bytes) -> None: ...


def _passing(headers: HeaderList) -> HeaderList:
    return [one for one in end_to_end(headers) if not one[0].startswith(b"sec-websocket-")]


def _sendable(code: int) -> int:
    """Some codes only report what happened to a connection, and no frame may carry them."""
    if code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000:
        return code
    return CloseCode.NORMAL_CLOSURE if code == CloseCode.NO_STATUS_RCVD else CloseCode.GOING_AWAY


class _GuestSide:
    def __init__(self, stream: ByteStream, scope: Scope) -> None:
        self._stream = stream
        self._events: deque[Event] = deque()
        uri = WebSocketURI(False, "localhost", 80, request_target(scope).decode("latin-1"), "")
        self.protocol = ClientProtocol(
            uri, subprotocols=scope["subprotocols"] or None, max_size=MESSAGE_LIMIT
        )

    async def flush(self) -> None:
        if data := b"".join(self.protocol.data_to_send()):
            await self._stream.write(data)

    async def next_event(self) -> Event | None:
        while not self._events:
            if self.protocol.parser_exc or self.protocol.handshake_exc or self.protocol.reader.eof:
                return None
            data = b""
            with suppress(PortClosed):
                data = await self._stream.read()
            if data:
                self.protocol.receive_data(data)
            else:
                self.protocol.receive_eof()
            self._events += self.protocol.events_received()
            with suppress(AenvError):
                await self.flush()  # Answers to pings and to a close.
        return self._events.popleft()

    async def shake_hands(self, headers: HeaderList) -> Handshake:
        request = self.protocol.connect()
        del request.headers["Host"]
        for name, value in _passing(headers):
            request.headers[name.decode()] = value.decode("latin-1")
        self.protocol.send_request(request)
        with suppress(TimeoutError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await self.flush()
                answer = await self.next_event()
            is_refusal = isinstance(answer, Handshake) and 200 <= answer.status_code <= 599
            if isinstance(answer, Handshake) and (is_refusal or not self.protocol.handshake_exc):
                return answer
        raise BadGateway("the sandbox's server did not answer the WebSocket handshake")


async def _to_guest(guest: _GuestSide, receive: Receive) -> None:
    while (message := await receive())["type"] == "websocket.receive":
        if message.get("text") is None:
            guest.protocol.send_binary(message["bytes"])
        else:
            guest.protocol.send_text(message["text"].encode())
        await guest.flush()
    guest.protocol.send_close(_sendable(message["code"]), message.get("reason") or "")
    await guest.flush()


async def _to_client(guest: _GuestSide, send: Send) -> None:
    message, is_text = bytearray(), False
    with suppress(AenvError, UnicodeDecodeError):
        while isinstance(frame := await guest.next_event(), Frame) and frame.opcode != Opcode.CLOSE:
            if frame.opcode in (Opcode.PING, Opcode.PONG):
                continue
            is_text = is_text if frame.opcode == Opcode.CONT else frame.opcode == Opcode.TEXT
            message += frame.data
            if frame.fin:
                content = {"text": message.decode()} if is_text else {"bytes": bytes(message)}
                await send({"type": "websocket.send", **content})
                message.clear()
    close = guest.protocol.close_rcvd or guest.protocol.close_sent
    code, reason = (close.code, close.reason) if close else (CloseCode.GOING_AWAY, "")
    await send({"type": "websocket.close", "code": _sendable(code), "reason": reason})


async def proxy_websocket(
    stream: ByteStream, headers: HeaderList, scope: Scope, receive: Receive, send: Send
) -> None:
    await receive()  # The request to connect.
    guest = _GuestSide(stream, scope)
    answer = await guest.shake_hands(headers)
    theirs = _passing(
        [
            (name.lower().encode(), value.encode("latin-1", "replace"))
            for name, value in answer.headers.raw_items()
        ]
    )
    if answer.status_code != 101:
        refusal = Response(bytes(answer.body), answer.status_code)
        refusal.raw_headers += [one for one in theirs if one[0] != b"content-length"]
        await refusal(scope, receive, send)
        return
    await send({"type": "websocket.accept", "subprotocol": guest.protocol.subprotocol, "headers": theirs})
    inward, outward = (
        asyncio.create_task(_to_guest(guest, receive)),
        asyncio.create_task(_to_client(guest, send)),
    )
    try:
        await asyncio.wait((inward, outward), return_when=asyncio.FIRST_COMPLETED)
        if inward.done() and inward.exception():
            # The guest takes no more. Its last messages and its close are still to be passed on.
            await asyncio.wait((outward,), timeout=HANDSHAKE_SECONDS)
    finally:
        for task in (inward, outward):
            task.cancel()
            with suppress(asyncio.CancelledError, AenvError, WebSocketException, OSError):
                await task
