import json
import shutil
from pathlib import Path

import pytest

from tests.harnesses.terminal import EXAMPLES
from tests.support.netns import needs_namespaces
from tests.support.packages import installed, venv

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400), needs_namespaces]

# conda-forge's builds of Compose 5 give their version as "dev", which Inspect refuses.
COMPOSE = "docker-compose=2.40.1"
IMAGE_FOR_CHECKS = """\
FROM debian:12-slim
# The checks give adduser 10 s, and an emulated guest's Perl can take longer.
RUN echo '#!/bin/sh' >/usr/sbin/adduser && echo 'exec useradd --create-home "$4"' >>/usr/sbin/adduser
# Some expect a file's mode to stop them, and it does not stop root.
USER nobody
WORKDIR /tmp
"""


@pytest.fixture
def terminal(terminal):
    installer = shutil.which("micromamba") or pytest.skip("needs micromamba to get Compose from conda-forge")
    create = [installer, "create", "--yes", "--channel", "conda-forge", COMPOSE, "--prefix"]
    plugin = terminal.folder / ".docker/cli-plugins/docker-compose"
    plugin.unlink()
    plugin.symlink_to(installed(COMPOSE, lambda to: [*create, to / "env"]) / "env/bin/docker-compose")
    # With aiobotocore first, pip need not try every boto3 for one that suits it.
    terminal.activate(venv("inspect", ["aiobotocore", "inspect-ai==0.3.298"]))
    return terminal


def evaluate(terminal, task: str) -> list[dict]:
    terminal.run("inspect", "eval", task, "--display=plain", "--log-format=json")
    log = json.loads(next(terminal.folder.glob("logs/*_*.json")).read_text())
    assert log["status"] == "success", log.get("error")
    assert terminal.containers() == []
    return log["samples"]


def test_a_task_builds_its_dockerfile_and_scores_each_sample_in_its_own_container(terminal):
    shutil.copytree(EXAMPLES / "inspect_task", terminal.folder / "task")
    samples = evaluate(terminal, "task/count_words.py")
    scores = {sample["id"]: sample["scores"]["answer_file"] for sample in samples}
    assert {name: (score["value"], score["answer"]) for name, score in scores.items()} == {
        "one-word-a-line": ("C", "3"),
        "one-line": ("I", "1"),
    }


@pytest.mark.parametrize("network", ["tap"])
def test_each_sample_reaches_its_own_second_service(terminal, busybox):
    shutil.copytree(EXAMPLES / "inspect_services", terminal.folder / "task")
    samples = evaluate(terminal, "task/ask_a_service.py")
    scores = {sample["id"]: sample["scores"]["exact"] for sample in samples}
    assert {name: (score["value"], score["answer"]) for name, score in scores.items()} == {
        "red": ("C", "red"),
        "green": ("C", "green"),
    }


def test_its_own_checks_of_a_sandbox_pass(terminal):
    (folder := terminal.folder / "task").mkdir()
    shutil.copy(Path(__file__).with_name("inspect_checks.py"), folder)
    (folder / "Dockerfile").write_text(IMAGE_FOR_CHECKS)
    [sample] = evaluate(terminal, "task/inspect_checks.py")
    assert {name: result for name, result in sample["store"].items() if result != "passed"} == {}
    assert len(sample["store"]) == 50
