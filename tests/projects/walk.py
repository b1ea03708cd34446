"""Asks every route for one project's objects with another project's key.

The routes come from the server's own tables. Each is asked once before the objects exist, with made-up IDs,
and once while they do. An answer that differs between the two has told of an object, a name or a count.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import NamedTuple

import httpx

from aenv_cli.frames import MEDIA_TYPE, Decoder, Kind
from aenv_cli.runtime.records import long_id, new_id
from aenv_cli.server.access.rules import Rule, rule_of
from aenv_cli.server.app import ROUTERS
from aenv_cli.server.docker.app import ROUTERS as DOCKER_ROUTERS
from tests.projects.requests import BODIES, FILLERS, PARAMETERS, QUERIES
from tests.projects.teams import Team
from tests.support.oci import tar_of

# It is in the owner's labels, variables, commands and files, and no request of the walk has it.
MARK = "classified"
_TOLD = "(IT TELLS AN ID OF THE OWNER)"
_CONTEXT = "c" * 64
_PLACE = re.compile(r"<(\w+)>")
# What differs between two equal answers: IDs, tokens, times and measurements.
_VOLATILE = re.compile(
    r"""[0-9a-f]{8}-[0-9a-f-]{27} | [0-9a-f]{12,} | \d{4}-\d\d-\d\dT[\d:.]+ | \b1\d{9,}\b | 198\.51\.100\.\d
    | "(ending|maskedValueSuffix|Name(?=":\ "[^"]*",\ "ServerVersion))":\ "[^"]*"
    | "\w*(Used|Bytes|Pct|Percent|Seconds|Cache|Memory)":\ [\d.e-]+""",
    re.VERBOSE,
)
# A route has not understood a request that it answers so.
_UNREAD = r"Field required|Input should|Extra inputs|internal error"
# The owner's own walk must find the mark in these.
_CONTROLS = {
    *("GET /v2/sandboxes", "GET /sandboxes/{sandbox_id}", "GET /volumes", "GET /volumes/{volume_id}"),
    *(f"GET /aenv/v1/{path}" for path in ("sandbox", "sandbox/history", "snapshot", "inspect", "events")),
    *(f"GET /aenv/v1/{path}" for path in ("network", "networks", "volume", "snapshots")),
    *(f"GET /docker/{path}" for path in ("containers/json", "containers/{container}/json", "events")),
    *(f"GET /docker/{path}" for path in ("exec/{exec_id}/json", "images/{name:path}/json", "volumes/{name}")),
    *("GET /docker/networks/{reference}", "GET /secrets", "GET /secrets/{secret}"),
}

# For each kind of object, the ways to name the owner's.
References = dict[str, list[str]]


class Route(NamedTuple):
    method: str
    path: str
    # The names of its query's parameters, and whether it needs each.
    query: tuple[tuple[str, bool], ...]

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def rule(self) -> Rule | None:
        return rule_of(self.method, self.path)


def _query_of(dependant) -> list[tuple[str, bool]]:
    own = [(one.alias, one.field_info.is_required()) for one in dependant.query_params]
    return own + [one for below in dependant.dependencies for one in _query_of(below)]


def every_route() -> list[Route]:
    """Those that read come first, so that they find what the asker began with."""
    routes = [
        Route(method, route.path, tuple(_query_of(route.dependant)))
        for router in (*ROUTERS, *DOCKER_ROUTERS)
        for route in router.routes
        for method in sorted(route.methods)
    ]
    return sorted(routes, key=lambda route: {"GET": 0, "HEAD": 0, "DELETE": 2}.get(route.method, 1))


def _patterns(route: Route) -> Iterator[dict]:
    """Yield a route's requests, with <KIND> where an object is named."""

    def value(name: str) -> str:
        known = FILLERS | PARAMETERS
        scoped = (f"{'/'.join(route.path.split('/')[:3])} {name}", name)
        assert not known.keys().isdisjoint(scoped), f"say in requests.py what {name} of {route} stands for"
        return next(known[one] for one in scoped if one in known)

    url = re.sub(r"{(\w+).*?}", lambda found: value(found[1]), route.path)
    needed = {name: value(name) for name, is_needed in route.query if is_needed}
    named = [{name: PARAMETERS[name]} for name, _ in route.query if name in PARAMETERS.keys() - needed.keys()]
    for query in QUERIES.get(str(route), [{}, *named]):
        for body in BODIES.get(str(route), [None if route.method in ("GET", "HEAD") else {}]):
            yield {"url": url, "params": needed | query, "json": body}


def _requests(route: Route, references: References) -> Iterator[tuple[str, dict]]:
    for pattern in map(json.dumps, _patterns(route)):
        count = max((len(references[kind]) for kind in _PLACE.findall(pattern)), default=1)
        for number in range(count):
            chosen = {kind: ways[number % len(ways)] for kind, ways in references.items()}
            text = _PLACE.sub(lambda found: chosen[found[1]], pattern)  # noqa: B023
            yield f"{route} {pattern} #{number}", json.loads(text)


def text_of(response: httpx.Response) -> str:
    parts = [response.content]
    if response.headers.get("content-type") == MEDIA_TYPE:
        parts = [payload for kind, payload in Decoder().feed(response.content) if kind != Kind.PING]
    counts = {
        name: value for name, value in response.headers.items() if name.startswith(("x-total", "x-next"))
    }
    body = b"\n".join(parts).decode(errors="replace").replace('":', '": ').replace(',"', ', "')
    return f"{response.status_code} {counts} {body}"


def walk(asker: Team, references: References, routes: list[Route]) -> dict[str, str]:
    """Return each request's answer, without what would differ anyway."""
    references = references | {
        "now": [datetime.now(UTC).isoformat()],
        "server": [asker.url.partition("//")[2]],
    }
    ids = {found[:12] for found in re.findall("[0-9a-f]{20}", json.dumps(references))}
    answers = {}
    for route in routes:
        for title, request in _requests(route, references):
            text = text_of(asker.api.request(route.method, **request))
            text += "".join(f" {_TOLD}" for one in ids if one in text and one not in json.dumps(request))
            answers[title] = _VOLATILE.sub("*", text.replace(asker.name, "OWN"))
    return answers


def _references(project: str, ids: dict[str, str]) -> References:
    def ways(*kinds: str) -> list[str]:
        """By its ID, a prefix, its name, and its name as the operator knows it."""
        names = [f"their-{kind}" for kind in kinds]
        return [*(ids[kind] for kind in kinds), ids[kinds[0]][:12], *names, f"{project}~{names[0]}"]

    return {
        **{kind: ways(kind) for kind in ("sandbox", "snapshot", "template", "network")},
        **{kind: [ids[kind]] for kind in ("build", "command", "exec", "key", "removed")},
        "container": [*ways("container"), long_id(ids["container"])],
        "secret": [ids["secret"], "their-secret", f"{project}~their-secret"],
        "volume": ways("volume", "folder"),
        "saved": [*ways("snapshot", "template"), f"{ids['sandbox']}@1", f"name:{ids['snapshot']}"],
        "anything": [*ways("sandbox", "snapshot", "template"), ids["removed"]],
        "context": [_CONTEXT],
        "project": [project],
    }


def made_up(project: str) -> References:
    kinds = "sandbox removed container snapshot template network volume folder build key"
    ids = {kind: new_id() for kind in kinds.split()}
    ids |= {"command": f"{new_id()}-{new_id()}", "exec": long_id(new_id()), "secret": f"sec_{new_id()}"}
    return _references(project, ids)


@contextmanager
def one_of_everything(owner: Team) -> Iterator[References]:
    client, api, marked = owner.client, owner.api, {MARK: MARK}

    def made(path: str, **request) -> dict:
        return api.post(path, **request).raise_for_status().json()

    sandbox = client.start("tiny", name="their-sandbox", timeout=0, labels=marked, env=marked, record=True)
    sandbox.exec(["echo", MARK])
    with client.start("tiny", name="their-removed", labels=marked) as removed:
        removed.exec(["echo", MARK])
    api.put(
        "/aenv/v1/builds/context", params={"key": _CONTEXT}, content=tar_of({MARK: b""})
    ).raise_for_status()
    build = made("/v3/templates", json={"name": "their-template"})["buildID"]
    main = {"Image": "tiny", "Cmd": ["sleep", "3600"], "Labels": marked}
    container = made("/docker/containers/create?name=their-container", json=main)["Id"]
    api.post(f"/docker/containers/{container}/start").raise_for_status()
    made("/docker/commit", params={"container": container, "repo": "their-template"})
    ids = {
        "sandbox": sandbox.id,
        "removed": removed.id,
        "container": container[:20],
        "exec": made(f"/docker/containers/{container}/exec", json={"Cmd": ["echo", MARK]})["Id"],
        "snapshot": sandbox.snapshot("their-snapshot", labels=marked).id,
        "template": client.snapshot("their-template").id,
        "build": build,
        "network": client.networks.create("their-network", labels=marked).id,
        "volume": client.volumes.create("their-volume", size_mb=16, labels=marked).id,
        "folder": client.volumes.create("their-folder", kind="folder", labels=marked).id,
        "secret": made("/secrets", json={"name": "their-secret", "value": MARK, "metadata": marked})[
            "secretID"
        ],
        "key": client.keys.list()[0].id,
    }
    command = {"params": {"sandbox": sandbox.id}, "json": {"argv": ["cat"], "stdin": True}}
    with api.stream("POST", "/aenv/v1/sandbox/exec", **command) as running:
        decoder = Decoder()
        frames = (frame for data in running.iter_bytes() for frame in decoder.feed(data))
        started = next(json.loads(payload) for kind, payload in frames if kind == Kind.EVENT)
        yield _references(owner.name, ids | {"command": started["commandID"]})


def holdings_of(owner: Team) -> list[str]:
    paths = ("sandboxes", "snapshots", "volumes", "networks", "secrets", "keys")
    return [owner.api.get(f"/aenv/v1/{path}").raise_for_status().text for path in paths]


def check_isolation(owner: Team, early: Team, late: Team) -> None:
    """All three are new, and the last two have names of the same length."""
    routes = every_route()
    for stranger in (early, late):
        stranger.client.start("tiny", name="own", timeout=0)
        stranger.client.networks.create("own")
    without = walk(early, made_up(owner.name), routes)
    with one_of_everything(owner) as references:
        before = holdings_of(owner)
        answers = walk(late, references, routes)
        assert holdings_of(owner) == before
        listings = [route for route in routes if str(route) in _CONTROLS]
        owners = walk(owner, references, listings)

    for title, text in answers.items():
        assert MARK not in text and _TOLD not in text, f"{title}\n{text}"
        assert text == without[title], f"{title}\nwithout the objects: {without[title]}\nwith them: {text}"
        assert not re.search(_UNREAD, text), f"requests.py needs an entry for {title}\n{text}"
    closed = {str(route) for route in routes if route.rule is Rule.OPERATOR}
    assert closed == {_route_in(title) for title, text in answers.items() if "only the operator may" in text}
    found = {_route_in(title) for title, text in owners.items() if MARK in text}
    assert found == _CONTROLS, f"the owner's own walk has found nothing in {_CONTROLS - found}"


def _route_in(title: str) -> str:
    return " ".join(title.split()[:2])
