"""A bound on the connections that have no request under way. Opening one takes no key."""

import resource
from asyncio import Transport
from collections import OrderedDict

LIMIT = 16384


class IdleConnections:
    """Beyond the limit, the address that has the most loses its oldest. So no client locks another out."""

    def __init__(self) -> None:
        # Each costs a descriptor, and the node needs most of those for its sandboxes and their ports.
        self._limit = min(LIMIT, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._addresses: dict[Transport, str] = {}
        self._by_address: dict[str, OrderedDict[Transport, None]] = {}

    def add(self, connection: Transport, address: str) -> None:
        self._addresses[connection] = address
        self._by_address.setdefault(address, OrderedDict())[connection] = None
        if len(self._addresses) > self._limit:
            most = max(self._by_address.values(), key=len)
            self.discard(oldest := next(iter(most)))
            oldest.abort()

    def discard(self, connection: Transport) -> None:
        if (address := self._addresses.pop(connection, None)) is not None:
            del self._by_address[address][connection]
            if not self._by_address[address]:
                del self._by_address[address]
