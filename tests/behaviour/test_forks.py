import time

import pytest

from tests.support.guests import count, sh, start_counter


@pytest.fixture(scope="module")
def family(client):
    with client.start("tiny", timeout=0) as parent:
        start_counter(parent)
        sh(parent, "echo parent >/note")
        assert count(parent) == 1
        with parent.fork(3) as children:
            yield [parent, *children]


def test_each_goes_on_from_the_same_count(family):
    assert [count(member) for member in family] == [2, 2, 2, 2]


def test_writes_stay_private(family):
    for member in family:
        sh(member, f"echo {member.id} >>/note; sync; echo 3 >/proc/sys/vm/drop_caches")
    assert [sh(member, "cat /note").split() for member in family] == [["parent", one.id] for one in family]


def test_random_numbers_and_hostnames_differ(family):
    assert len({member.exec("head -c 16 /dev/urandom").stdout for member in family}) == len(family)
    assert [sh(member, "hostname") for member in family] == [member.id[:12] for member in family]


def test_fork_of_a_sandbox_that_slept_has_the_right_time(sandbox):
    sh(sandbox, "date -s 2001-01-01")
    sandbox.pause()
    with sandbox.fork(2) as children:
        for child in children:
            before, guest, after = time.time(), int(sh(child, "date +%s")), time.time()
            assert before - 2 <= guest <= after + 1
    assert sandbox.refresh().state == "paused"
