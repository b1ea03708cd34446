"""Keeps an S3 client's connections within a project's reach. botocore has no public hook at that depth."""

import socket
from contextlib import suppress
from typing import Any

from aenv_cli.registry.reach import Reach


def guard(client: Any, reach: Reach) -> None:
    pools = client._endpoint.http_session._manager.pool_classes_by_scheme
    for scheme, pool in list(pools.items()):
        pools[scheme] = type(pool.__name__, (pool,), {"ConnectionCls": _guarded(pool.ConnectionCls, reach)})


def _guarded(plain: type, reach: Reach) -> type:
    def connect(connection: Any, address: str) -> socket.socket:
        made = socket.create_connection((address, connection.port), connection.timeout)
        for option in connection.socket_options or ():
            made.setsockopt(*option)
        return made

    def new_connection(connection: Any) -> socket.socket:
        *others, last = reach.addresses(connection.host.strip("[]"), connection.port)
        for address in others:
            with suppress(OSError):
                return connect(connection, address)
        return connect(connection, last)

    assert hasattr(plain, "_new_conn"), "this urllib3 would connect without the guard"
    return type(plain.__name__, (plain,), {"_new_conn": new_connection})
