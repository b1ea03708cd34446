"""kill -9 at each step of a network's capture, on the stand-in VMM."""

from contextlib import suppress
from functools import partial

from aenv_cli.errors import AenvError
from tests.faults.rig import kill, stamp, stamp_of
from tests.faults.test_crashes import STEPS
from tests.support.guests import eventually

NAMES = ("app", "db", "cache")
QUICK = [
    ("snapshot", "after-commit", "node"),
    ("snapshot", "before-sync-layers", "node"),
    ("snapshot", "before-write-memory", "vmm"),
    ("pause", "after-commit", "node"),
    ("fork", "after-spawn", "node"),
]
_STEPS = {
    "snapshot": (*STEPS["snapshot"], "before-add", "after-add", "before-sync-layers", "after-sync-catalog"),
    "pause": STEPS["pause"][:-1],
    "fork": STEPS["fork"],
}
OTHERS = [
    (operation, step, victim)
    for victim in ("node", "storage", "vmm")
    for operation, steps in _STEPS.items()
    for step in steps
    if (operation, step, victim) not in QUICK
]


def pytest_generate_tests(metafunc):
    cases = QUICK + OTHERS if metafunc.config.getoption("--long") else QUICK
    metafunc.parametrize("case", cases, ids="-".join)


def stamps_in(client, network) -> dict[str, int]:
    """A member that has crashed goes back to its last snapshot."""

    def revived(name):
        with suppress(AenvError):
            client.networks.resume(network)
            return stamp_of(client.sandbox(network.member(name).sandbox_id))

    assert len(network.members) == len(NAMES)
    return {name: eventually(partial(revived, name), 30) for name in NAMES}


def test_a_capture_is_whole_or_absent(rig, case):
    operation, step, victim = case
    client, networks = rig.client, rig.client.networks
    networks.create("shop")
    members = {name: rig.start(name=name, network="shop") for name in NAMES}
    old = {name: stamp(member, number) for number, (name, member) in enumerate(members.items(), 1)}
    networks.snapshot("shop", "old", sync=True)
    new = {name: stamp(member, 10 + old[name]) for name, member in members.items()}
    victims = rig.processes(victim)
    arguments = ("new",) if operation == "snapshot" else ()

    acknowledged = False
    with rig.at(step, lambda: kill(*victims)), suppress(AenvError):
        getattr(networks, operation)("shop", *arguments)
        acknowledged = True

    shop = networks.get("shop")
    states = {member.state for member in shop.members}
    if victim == "node":
        assert states == {"paused"} if acknowledged and operation == "pause" else len(states) == 1
    survived = stamps_in(client, shop)
    assert survived == new or (survived == old and victim != "node" and not acknowledged)
    saved = [one for one in client.snapshots("snapshot") if one.names == ("new",)]
    copies = [one for one in networks.list() if one.name != "shop"]
    assert not acknowledged or operation == "pause" or saved or copies
    for copy in copies + [networks.start(one)[0] for one in saved]:
        assert stamps_in(client, copy) == new
    assert len(client.sandboxes()) == len(NAMES) * len(networks.list())
