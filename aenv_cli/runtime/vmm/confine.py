"""The util-linux commands that put a VMM in namespaces of its own and take its privileges."""

import functools
import os
import secrets
import subprocess
from pathlib import Path

# Far above accounts and subordinate ranges. Drawn at random, so that nodes need not agree on them.
_VM_UIDS = range(1_900_000_000, 2_100_000_000)


def new_vm_uid() -> int:
    return secrets.choice(_VM_UIDS)


@functools.cache
def has_user_namespaces() -> bool:
    try:
        return not subprocess.run(["unshare", "--user", "--net", "true"], capture_output=True).returncode
    except FileNotFoundError:
        return False


def confine(folder: Path, *, host_network: bool, kvm: bool) -> list[str]:
    """Hand `folder` to the machine's user, and return the words to put before the VMM's command."""
    unshare = ["unshare", "--ipc", "--uts", *([] if host_network else ["--net"])]
    if os.geteuid():
        return [*([*unshare, "--user"] if has_user_namespaces() else []), "setpriv", "--no-new-privs"]
    uid = new_vm_uid()
    os.chown(folder, uid, uid)
    groups = f"--groups={os.stat('/dev/kvm').st_gid}" if kvm else "--clear-groups"
    return [*unshare, "setpriv", f"--reuid={uid}", f"--regid={uid}", groups, "--no-new-privs"]
