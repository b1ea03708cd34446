"""Lays trip wires in the node and the storage process, when a test puts this folder on their PYTHONPATH.

A wire is armed while a socket of its name exists. A thread that meets it connects, and waits for the test to
hang up. So a test can act at an exact step, and the product holds no hook.
"""

import contextlib
import functools
import inspect
import os
import pkgutil
import socket
import sys

import forks

NODE = {
    "convert": "registry.convert.disks:run_worker",
    "attach": "runtime.storage.client:Storage.attach_disk",
    "spawn": "runtime.vmm.process:VmProcess.__init__",
    "load": "runtime.vmm.qemu:QemuMachine.load runtime.vmm.stand_in.driver:StandInMachine.load",
    "launch": "runtime.machine.instance:Instance._launch",
    "scan": "runtime.vmm.capture:written_pages",
    "save": "runtime.machine.capture:PendingCapture.save",
    "write-memory": "overlaybd.writer:LayerWriter.finish",
    "commit": "runtime.sandbox.records:SandboxRecords.commit",
    "add": "runtime.snapshot.service:Snapshots.add",
    "detach": "runtime.machine.resources:MachineResources._detach_all",
    "sync-layers": "runtime.snapshot.durability:Durability.sync_layers",
    "sync-catalog": "runtime.catalog.database:Catalog.sync",
    "delete": "registry.layers:LayerStore.empty_trash",
    "swap": "runtime.snapshot.compaction:Compactor._swap",
    "upload": "registry.objects.directory:DirectoryStore.upload",
    "note-copy": "registry.layers:LayerStore.add_copy",
    "add-volume": "runtime.volumes.directory:LocalDirectory.add",
    "claim": "runtime.volumes.claims:Claims.acquire",
    "flush-volumes": "runtime.machine.instance:Instance.flush_volumes",
    "save-volume": "runtime.volumes.contents:Contents.replace",
    "withdraw": "runtime.volumes.claims:Claims.withdraw",
    "take-over": "runtime.sandbox.adoption:Adoption.run",
}
STORAGE = {
    "record": "runtime.storage.recovery:Workspace.save",
    "seal": "overlaybd.writable:WritableLayer.seal",
    "discard": "overlaybd.writable:WritableLayer.discard",
}


def trip(name):
    with contextlib.suppress(OSError):
        if os.path.exists(path := os.path.join(os.environ["TRIP_WIRES"], name)):
            with socket.socket(socket.AF_UNIX) as wire:
                wire.connect(path)
                wire.recv(1)


def lay(step, target):
    module, _, qualified = target.partition(":")
    *classes, name = qualified.split(".")
    owner = pkgutil.resolve_name(f"aenv_cli.{module}:{'.'.join(classes)}")
    function = getattr(owner, name)

    def plain(*args, **kwargs):
        trip(f"before-{step}")
        result = function(*args, **kwargs)
        trip(f"after-{step}")
        return result

    async def awaiting(*args, **kwargs):
        trip(f"before-{step}")
        result = await function(*args, **kwargs)
        trip(f"after-{step}")
        return result

    wrapper = awaiting if inspect.iscoroutinefunction(function) else plain
    setattr(owner, name, functools.wraps(function)(wrapper))


forks.hand_over(__file__)
for program, steps in (("aenv_cli.server", NODE), ("aenv_cli.runtime.storage", STORAGE)):
    for step, targets in steps.items() if program in sys.orig_argv else ():
        for target in targets.split():
            lay(step, target)
