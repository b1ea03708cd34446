"""What a node tells the next one about a request that it passes on, and how that one checks it."""

from starlette.types import Scope

from aenv_cli.cluster.peers import PEER_HEADER, credential
from aenv_cli.errors import Busy
from aenv_cli.runtime.tenancy import is_key
from aenv_cli.server.auth import has_key, project_key_of, same_secret
from aenv_cli.server.context import PROJECT_KEY, VOUCHED
from aenv_cli.server.traffic.forwarding import HeaderList, end_to_end

# A gateway whose cache is stale, the former owner, and one more for a move in between.
HOP_LIMIT = 3
_HEADER = PEER_HEADER.encode()
_HOPS, _IS_CALL = "aenv.hops", "aenv.call"


class Hops:
    def __init__(self, secret: str, node_id: str, api_key: str) -> None:
        self._secret = secret
        self._own = credential(secret, node_id)
        self._api_key = api_key

    def receive(self, scope: Scope) -> None:
        """Take a node's header off a request, and note what it says."""
        header = dict(scope["headers"]).get(_HEADER)
        if header is None:
            return
        scope["headers"] = [pair for pair in scope["headers"] if pair[0] != _HEADER]
        proof, *facts = header.decode("latin-1").split(" ")
        if not same_secret(proof, self._own):
            raise Busy(
                "the request is for another node or another cluster", hint="check each node's --advertise"
            )
        if len(facts) == 1:  # A node asks for its part of an answer to a project.
            scope.update({_HOPS: HOP_LIMIT, PROJECT_KEY: facts[0]})
        elif facts:
            hops, had_key, scope["scheme"] = facts
            digest = "" if had_key in ("key", "none") else had_key
            scope.update({_HOPS: int(hops), VOUCHED: had_key == "key", PROJECT_KEY: digest})
        else:
            scope.update({_HOPS: HOP_LIMIT, VOUCHED: True, _IS_CALL: True})

    def headers_for(self, node_id: str, scope: Scope) -> HeaderList:
        """The caller's key stays here: the next node may have another, and would pass ours on to a guest."""
        if hops_of(scope) >= HOP_LIMIT:
            raise Busy("the sandbox is moving between nodes", hint="try again in a moment")
        headers = [
            (name, value)
            for name, value in end_to_end(scope["headers"])
            if name != b"expect" and not self._is_a_key(value.decode("latin-1").removeprefix("Bearer "))
        ]
        # An older node takes a digest for no key.
        had_key = "key" if has_key(scope, self._api_key) else project_key_of(scope) or "none"
        facts = f"{credential(self._secret, node_id)} {hops_of(scope) + 1} {had_key} {scope['scheme']}"
        return [*headers, (_HEADER, facts.encode())]

    def _is_a_key(self, text: str) -> bool:
        return is_key(text) or same_secret(text, self._api_key)


def hops_of(scope: Scope) -> int:
    hops: int = scope.get(_HOPS, 0)
    return hops


def is_call(scope: Scope) -> bool:
    """Whether a node asks in its own name."""
    return bool(scope.get(_IS_CALL))
