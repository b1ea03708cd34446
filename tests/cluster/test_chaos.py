"""A seeded run of faults with clients at work, and the checks of the history that it records."""

import random
import signal
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import pytest

from aenv_cli.errors import AenvError
from tests.cluster.harness import LEASE_SECONDS, patiently

FAULTS = ["kill the node", "kill the host", "hang", "partition", "cut from a peer", "restart etcd", "drain"]
# The number is in the guest's memory alone.
ADD_ONE = "n=$(($(cat /dev/shm/n) + 1)); echo $n >/dev/shm/m; mv /dev/shm/m /dev/shm/n; echo $n"


@dataclass(frozen=True)
class Seen:
    what: Literal["added", "durable"]
    number: int
    # What the API then said of the sandbox's last return to a snapshot.
    recovery: str


def violations(history: list[Seen]) -> list[str]:
    found, durable, last = [], 0, Seen("added", 0, "")
    for seen in history:
        if seen.what == "durable":
            # The number may have been lost before the pause, in which case the API has said so.
            durable = seen.number if seen.recovery == last.recovery else durable
            continue
        if seen.number <= durable:
            found.append(f"{seen} comes after {durable} was durable")
        if seen.number <= last.number and seen.recovery == last.recovery:
            found.append(f"{seen} comes after {last}, and the API told of no return to a snapshot")
        last = seen
    return found


def test_the_check_finds_what_it_looks_for():
    start = [Seen("added", 1, ""), Seen("durable", 1, ""), Seen("added", 2, "")]
    assert not violations([*start, Seen("added", 2, "went back")])
    assert "told of no return" in violations([*start, Seen("added", 2, "")])[0]
    assert "was durable" in violations([*start, Seen("added", 1, "went back")])[0]


def work(cluster, sandbox_id: str, seed: int, done: threading.Event) -> list[Seen]:
    chance, history, crashes = random.Random(seed), [], []

    def last_return(info) -> str:
        return info.raw.get("recovery", "") + "".join(crashes)

    def add_one(sandbox) -> int:
        # A host that is back before the failover keeps its sandboxes, and leaves their return to the user.
        if (info := sandbox.refresh()).state == "crashed":
            assert info.raw["cause"] == "storage_died", info.crash_reason
            crashes.append(" and after a crash")
            info = sandbox.resume()
        # If it went back between the two looks, the number may lie on either side of that.
        before = last_return(info)
        number = int(sandbox.exec(["sh", "-c", ADD_ONE], check=True).text)
        if last_return(sandbox.refresh()) != before:
            raise AenvError("it went back meanwhile")
        history.append(Seen("added", number, before))
        return number

    while not done.wait(0.3):
        sandbox = chance.choice(cluster.hosts).remote.sandbox(sandbox_id)
        with suppress(AenvError):
            number = add_one(sandbox)
            if chance.random() < 0.4 and (paused := sandbox.pause(sync=True)).raw.get("durable"):
                history.append(Seen("durable", number, last_return(paused)))
    patiently(lambda: add_one(cluster.hosts[0].remote.sandbox(sandbox_id)))
    return history


def observe(cluster, done: threading.Event) -> tuple[int, list[str], set[tuple[str, str]]]:
    """Watch the kernel's view of the VMMs. Return the number of looks, the overlaps, and who ran what."""

    def look() -> set[tuple[str, str]]:
        return {
            (sandbox_id, host.url)
            for host in cluster.hosts
            for sandbox_id, state in host.machines().items()
            if state == "runs"
        }

    looks, overlaps, placements = 0, [], set()
    while not done.wait(0.05):
        with suppress(sqlite3.OperationalError):  # A catalog is being recovered.
            # The hosts are not read at one instant, so a VMM counts if two looks in a row found it.
            running = look() & look()
            looks += 1
            placements |= running
            overlaps += [one for one, count in Counter(one for one, _ in running).items() if count > 1]
    return looks, overlaps, placements


def inflict(cluster, fault: str, chance: random.Random) -> None:
    host = chance.choice([one for one in cluster.hosts if one.machines()] or cluster.hosts)
    if fault == "kill the node":
        host.kill_node()
    elif fault == "kill the host":
        host.kill_host()
    elif fault == "hang":
        host.process.send_signal(signal.SIGSTOP)
    elif fault == "partition":
        host.cut_off()
    elif fault == "cut from a peer":
        host.cut_off(chance.choice(cluster.others(host)).namespace.address)
    elif fault == "restart etcd":
        cluster.etcd.kill()
    else:
        with suppress(AenvError):
            host.remote.nodes.drain()
        patiently(host.remote.nodes.uncordon)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("seed", "faults"),
    [
        pytest.param(1, ["partition"], id="short"),
        pytest.param(2, FAULTS + FAULTS[:4], id="long", marks=pytest.mark.long),
    ],
)
def test_no_sandbox_runs_twice_and_no_durable_snapshot_is_lost(cluster, seed, faults):
    chance, done, unobserved = random.Random(seed), threading.Event(), threading.Event()
    sandboxes = [patiently(lambda: cluster.hosts[0].remote.start("tiny", timeout=0)) for _ in range(3)]
    for sandbox in sandboxes:
        sandbox.exec(["sh", "-c", "echo 0 >/dev/shm/n"])
        sandbox.pause(sync=True)
        sandbox.resume()
    with ThreadPoolExecutor(4) as pool:
        observer = pool.submit(observe, cluster, unobserved)
        try:
            clients = [pool.submit(work, cluster, one.id, chance.getrandbits(32), done) for one in sandboxes]
            for turn, fault in enumerate(chance.sample(faults, len(faults))):
                inflict(cluster, fault, chance)
                # Some end before a takeover, some in the middle of one, and the first well after it.
                time.sleep(LEASE_SECONDS * (chance.uniform(0.5, 3.5) if turn else 3))
                cluster.heal()
                time.sleep(chance.uniform(0, LEASE_SECONDS / 2))
            done.set()
            histories = [client.result() for client in clients]
        finally:
            done.set()
            unobserved.set()
        looks, overlaps, placements = observer.result()

    totals = Counter(seen.what for history in histories for seen in history)
    returns = sum(len({seen.recovery for seen in history} - {""}) for history in histories)
    print(f"{len(faults)} faults, {dict(totals)}, {returns} returns to a snapshot, {looks} looks")
    assert not overlaps
    assert not [found for history in histories for found in violations(history)]
    assert looks and len(placements) > len(sandboxes), "no sandbox ever ran on a second node"
