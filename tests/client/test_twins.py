"""Both clients offer the same. These tests need no node."""

import inspect
from unittest import mock

import pytest

from aenv_cli.client import AsyncClient, AsyncSandbox, Client, Files, Process, Sandbox, aio
from aenv_cli.client.builds import Builds
from aenv_cli.client.networks import Networks
from aenv_cli.client.nodes import Nodes
from tests.surface.describe import class_facts, collect

NOWHERE = "http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("blocking", "twin"),
    [
        (Client, AsyncClient),
        (Sandbox, AsyncSandbox),
        (Files, aio.AsyncFiles),
        (Process, aio.AsyncProcess),
        (Builds, aio.AsyncBuilds),
        (Nodes, aio.AsyncNodes),
        (Networks, aio.AsyncNetworks),
    ],
)
def test_both_clients_offer_the_same_members_with_the_same_arguments(blocking, twin):
    def members(cls):
        facts = collect(class_facts("", cls))[""]
        names = {fact.removeprefix("has ") for fact in facts if fact.startswith("has ")}
        return {name.replace("__a", "__") for name in names} - {"blocking"}

    assert members(blocking) == members(twin)
    for name, method in inspect.getmembers(blocking, inspect.isfunction):
        if not name.startswith("_"):
            other = getattr(twin, name)
            assert inspect.signature(other).parameters == inspect.signature(method).parameters, name
            assert other.__doc__ or not method.__doc__, name
            assert not inspect.iscoroutinefunction(method), name


def test_one_call_reaches_another_that_a_program_has_replaced(tmp_path):
    with Client(NOWHERE, home=tmp_path) as client, mock.patch.object(Sandbox, "remove") as remove:
        with client.sandbox("any"):
            pass
        remove.assert_called_once_with()
