import itertools
from contextlib import ExitStack

import pytest

from tests.projects.teams import new_team, serving
from tests.support.node import STAND_IN

_NUMBERS = itertools.count(10)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("projects"), STAND_IN) as server:
        yield server


@pytest.fixture
def operator(server):
    return server.node.client


@pytest.fixture
def make_team(server, operator, tmp_path):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(
            new_team(operator, server.url, tmp_path / "client", f"team{next(_NUMBERS)}")
        )


@pytest.fixture
def team(make_team):
    return make_team()
