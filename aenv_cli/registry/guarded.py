"""An HTTP transport that connects only to addresses within a project's reach."""

from contextlib import suppress

import httpx

from aenv_cli.registry.reach import Reach


class GuardedTransport(httpx.BaseTransport):
    """For one server. It looks the name up once, and again only when no address answers."""

    def __init__(self, inner: httpx.BaseTransport, reach: Reach) -> None:
        self._inner = inner
        self._reach = reach
        self._address = ""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if self._address:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return self._send(request, self._address)
        try:
            *others, last = addresses_of(request.url, self._reach)
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        for address in others:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return self._send(request, address)
        return self._send(request, last)

    def _send(self, request: httpx.Request, address: str) -> httpx.Response:
        extensions = {**request.extensions, "sni_hostname": request.url.raw_host.decode()}
        url = request.url.copy_with(host=address)
        response = self._inner.handle_request(
            httpx.Request(
                request.method, url, headers=request.headers, stream=request.stream, extensions=extensions
            )
        )
        self._address = address
        return response

    def close(self) -> None:
        self._inner.close()


def addresses_of(url: httpx.URL, reach: Reach) -> list[str]:
    return reach.addresses(url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80))
