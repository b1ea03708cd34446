"""Generated requests against the served description. Made-up image names need a closed network."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.netns import closed_world, needs_namespaces
from tests.support.sdks import live_server

CHECKS = [status_code_conformance, content_type_conformance, response_schema_conformance]
# Valid values that would cost a boot or a crowd of machines each.
COSTLY = ("count", "cpuCount", "memoryMB", "diskSizeMB")
BOOTING_OR_ENDLESS = ("memory", "cold", "init", "stdin", "terminal")
# These streams would otherwise wait for what is yet to happen.
ENDS = {"/aenv/v1/events": {"until": "2020-01-01T00:00:00Z"}, "/aenv/v1/sandbox/wait": {"timeout": 0}}


def aim(case, sandbox_id: str) -> None:
    """Name things that exist, since a made-up name gets no further than a 404."""
    for parameters in (case.path_parameters or {}, case.query or {}):
        for name in {"sandbox_id", "sandbox"} & set(parameters):
            parameters[name] = sandbox_id
    if isinstance(case.body, dict):
        case.body.update({name: "tiny" for name in ("templateID", "target") if name in case.body})


def make_cheap(case) -> None:
    (case.query or {}).pop("follow", None)  # Its answer has no end.
    if end := ENDS.get(case.path):
        case.query = {**(case.query or {}), **end}
    if isinstance(case.body, dict):
        for name in COSTLY:
            if (
                str(case.body.get(name)).removesuffix(".0").isdecimal()
                and 1 < float(case.body[name]) <= 1 << 22
            ):
                del case.body[name]
        # Empty names stand for built-in templates.
        case.body.update(
            {name: "absent" for name in ("templateID", "image", "fromTemplate") if case.body.get(name) == ""}
        )
        for name in BOOTING_OR_ENDLESS:
            case.body.pop(name, None)


def running_sandbox(server) -> str:
    """Keep one that the last operation left running, and remove the rest."""
    listed = server.api.get("/v2/sandboxes").json()
    kept = next((one["sandboxID"] for one in listed if one["state"] == "running"), None)
    for one in listed:
        if one["sandboxID"] != kept:
            server.api.delete(f"/sandboxes/{one['sandboxID']}")
    return kept or server.create()["sandboxID"]


def read_a_sandbox(server, operations) -> None:
    """A few generated requests seldom succeed, so each route that only needs a sandbox gets a valid one."""
    sandbox_id, read = running_sandbox(server), []
    for operation in operations:
        required = [one.name for one in operation.iter_parameters() if one.is_required]
        if operation.method.upper() == "GET" and required == ["sandbox"]:
            make_cheap(case := operation.Case(query={"sandbox": sandbox_id}))
            response = case.call(base_url=server.url, headers={"X-API-Key": server.served.api_key})
            case.validate_response(response, checks=CHECKS)
            read += [operation.path] if response.status_code == 200 else []
    assert {"/aenv/v1/sandbox/processes", "/aenv/v1/sandbox/sessions"} <= set(read)


def fuzz(server, operation, examples: int) -> None:
    sandbox_id = running_sandbox(server)
    for mode in schemathesis.GenerationMode:

        @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode), st.booleans())
        def send(case, is_aimed):
            if is_aimed:
                aim(case, sandbox_id)
            make_cheap(case)
            response = case.call(
                base_url=server.url, headers={"X-API-Key": server.served.api_key}, timeout=120
            )
            # 501 is the stated answer to a feature that is not offered.
            assert response.status_code < 500 or response.status_code == 501, (
                case.as_curl_command(),
                response.text,
            )
            case.validate_response(response, checks=CHECKS)

        try:
            send()
        except (Unsatisfiable, schemathesis.core.control.SkipTest):
            assert mode == schemathesis.GenerationMode.NEGATIVE  # A route without input has no wrong one.


@needs_namespaces
@pytest.mark.parametrize(
    "examples", [2, pytest.param(100, marks=[pytest.mark.long, pytest.mark.timeout(1800)])]
)
def test_no_request_gets_a_server_error_or_an_undescribed_answer(tmp_path, examples):
    def inside():
        with live_server(tmp_path, {"AENV_MEMORY_MB": "256"}, template="tiny") as server:
            schema = schemathesis.openapi.from_dict(server.api.get("/openapi.json").json())
            schema.validate()
            operations = [result.ok() for result in schema.get_all_operations()]
            read_a_sandbox(server, operations)
            failures = []
            for operation in operations:
                try:
                    fuzz(server, operation, examples)
                except (AssertionError, FailureGroup) as failure:
                    failures.append(f"{operation.label}: {failure} {getattr(failure, 'exceptions', '')}")
            assert not failures, "\n".join(failures)
            return len(operations)

    with closed_world() as world:
        assert world.add_namespace().call(inside) > 40
