"""Forwarding one HTTP request to a guest's port, with both bodies streamed at once."""

import asyncio
from contextlib import suppress

import h11
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from aenv_cli.errors import AenvError, InvalidInput
from aenv_cli.runtime.agent import PortClosed, PortStream
from aenv_cli.server.connection import HEAD_LIMIT, cut_short
from aenv_cli.server.traffic.forwarding import BadGateway, HeaderList, end_to_end, request_target


async def proxy_http(
    stream: PortStream, headers: HeaderList, scope: Scope, receive: Receive, send: Send
) -> None:
    """Each request has a connection of its own: an idle one would block a single-threaded server."""
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=HEAD_LIMIT)
    headers = [*headers, (b"connection", b"close")]
    if any(name == b"transfer-encoding" for name, _ in scope["headers"]):
        headers.append((b"transfer-encoding", b"chunked"))
    # Names reach us in lower case, and a simple server may look for the usual spelling.
    headers = [(name.title(), value) for name, value in headers]
    try:
        head = http.send(h11.Request(method=scope["method"], target=request_target(scope), headers=headers))
    except h11.LocalProtocolError as error:
        raise InvalidInput(f"cannot forward the request: {error}") from None
    uploading = asyncio.create_task(_upload(stream, http, head, Request(scope, receive)))
    try:
        response = await _response_head(stream, http)
        await send(
            {
                "type": "http.response.start",
                "status": response.status_code,
                "headers": end_to_end(response.headers),
            }
        )
        try:
            while isinstance(event := await _next_event(stream, http), h11.Data):
                await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
        except AenvError:
            cut_short(scope)
        else:
            await send({"type": "http.response.body"})
    finally:
        uploading.cancel()


async def _upload(stream: PortStream, http: h11.Connection, head: bytes, request: Request) -> None:
    # A server may answer without reading the body. What went wrong shows on the side that reads.
    with suppress(AenvError, ClientDisconnect, h11.LocalProtocolError):
        await stream.write(head)
        async for data in request.stream():
            if data:
                await stream.write(http.send(h11.Data(data)))
        await stream.write(http.send(h11.EndOfMessage()))


async def _next_event(stream: PortStream, http: h11.Connection) -> object:
    try:
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await stream.read())
    except (h11.RemoteProtocolError, PortClosed) as error:
        raise BadGateway(f"the sandbox's server did not answer in HTTP: {error}") from None
    return event


async def _response_head(stream: PortStream, http: h11.Connection) -> h11.Response:
    while isinstance(event := await _next_event(stream, http), h11.InformationalResponse):
        pass
    if not isinstance(event, h11.Response) or event.status_code > 599:
        raise BadGateway("the sandbox's server did not answer in HTTP")
    if event.status_code in (204, 304):  # These have no body, whatever length they state.
        headers = [header for header in event.headers if header[0] != b"content-length"]
        return h11.Response(status_code=event.status_code, headers=headers)
    return event
