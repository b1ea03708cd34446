"""A program written against a release keeps working. Never edit a record to pass: keep the old form too."""

import json
from pathlib import Path

import pytest
from fastapi import FastAPI
from pydantic import create_model

from tests.surface.describe import breaks, collect, describe, function_facts, route_facts

RECORDS = sorted((Path(__file__).parent / "releases").glob("*.json"))
# A corrected wrong result is no break. These defaults opened the network of a closed sandbox's snapshot.
# A start that says nothing now keeps the snapshot's rules, and is still open where there are none.
CORRECTED = {
    "POST /aenv/v1/sandboxes: no longer true: body.internet defaults to true",
    "aenv run: no longer true: --network defaults to default",
    "aenv start: no longer true: --network defaults to default",
    "aenv_cli.client.aio:AsyncClient.start: no longer true: internet defaults to True",
    "aenv_cli.client.client:Client.start: no longer true: internet defaults to True",
}
# These were described as taking anything, and answered 501 to all of it. They now have E2B's shapes.
CORRECTED |= {
    f"{route}: no longer true: takes {body}.{field}[]"
    for route, body in (
        *((f"POST {path}", "body.network") for path in ("/sandboxes", "/sandboxes-cold", "/v2/sandboxes")),
        ("PUT /sandboxes/{}/network", "body"),
    )
    for field in ("egressProxy", "rules")
}
CORRECTED |= {
    f"POST {path}: no longer true: takes body.volumeMounts[]"
    for path in ("/sandboxes", "/sandboxes-cold", "/v2/sandboxes")
}


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_all_that_a_release_offered_is_still_offered(record):
    released = json.loads(record.read_text())
    names = [subject for subject, facts in released.items() if ":" in subject and "exists" in facts]
    if found := [one for one in breaks(released, describe(names)) if one not in CORRECTED]:
        pytest.fail("\n  ".join([f"These changes break users of aenv {record.stem}:", *found]), pytrace=False)


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        pytest.param(lambda a, b=1, c=2, *, d=3: 0, [], id="new optional parameters"),
        pytest.param(lambda a=0, b=1: 0, [], id="a new default"),
        pytest.param(lambda a, b=1, *, c: 0, ["f now requires c"], id="a new required parameter"),
        pytest.param(lambda a, b=2: 0, ["f: no longer true: b defaults to 1"], id="another default"),
        pytest.param(lambda a, *, b=1: 0, ["f: no longer true: takes b as argument 2"], id="keyword only"),
        pytest.param(lambda a, /, b=1: 0, ["f: no longer true: takes a by name"], id="positional only"),
    ],
)
def test_a_function_may_only_grow(changed, expected):
    released = collect(function_facts("f", lambda a, b=1: 0))
    assert list(breaks(released, collect(function_facts("f", changed)))) == expected


def route(path="/r", **fields):
    api = FastAPI()

    @api.post(path)
    def handle(body: create_model("Body", **fields)): ...

    return collect(route_facts(api.openapi()))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        pytest.param({"b": (create_model("B", c=(int, ...)) | None, None)}, [], id="a new optional object"),
        pytest.param({"a": (int | str, ...)}, [], id="a wider type"),
        pytest.param({"b": (int, ...)}, ["POST /r body now requires b"], id="a new required field"),
        pytest.param({"a": (str, ...)}, ["POST /r: no longer true: takes body.a as integer"], id="retyped"),
        pytest.param({"path": "/s"}, ["POST /r is gone"], id="moved"),
    ],
)
def test_a_route_may_only_grow(changes, expected):
    assert list(breaks(route(a=(int, ...)), route(**{"a": (int, ...)} | changes))) == expected
