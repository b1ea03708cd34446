import json

import pytest

from tests.support.netns import needs_namespaces
from tests.support.node import CHECKOUT
from tests.support.packages import venv

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400), needs_namespaces]


@pytest.mark.parametrize("network", ["tap"])
def test_its_own_docker_environment_runs_a_task_with_two_services(terminal, busybox):
    terminal.activate(venv("harbor-docker", ["harbor==0.26.0"], least_python=(3, 12)))
    task = CHECKOUT / "examples/harbor/ask-a-service"
    terminal.run("harbor", "run", "--path", task, "--agent", "oracle", "--n-attempts", "2")
    trials = [json.loads(path.read_text()) for path in terminal.folder.glob("jobs/*/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * 2
    assert [trial["verifier_result"]["rewards"] for trial in trials] == [{"reward": 1}] * 2
    assert terminal.containers() == []
    assert terminal.docker.out("network", "ls", "--quiet", "--filter", "type=custom") == ""
