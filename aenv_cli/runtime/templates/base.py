"""The `base` template: what E2B's SDKs expect of a sandbox when they name no other."""

from pathlib import Path

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.registry.manifest import ImageConfig
from aenv_cli.runtime.boot.packages import cached, for_architecture
from aenv_cli.runtime.templates.bootstrap import bootstrap

PACKAGES = (
    *("sudo", "procps", "iproute2", "netbase", "curl", "git", "less", "xz-utils", "unzip"),
    *("python3", "python3-pip", "python3-venv", "python-is-python3"),
)
CONFIG = ImageConfig(env={"LANG": "C.UTF-8"}, user="user", workdir="/home/user", cmd=("/bin/bash",))
# It runs before the snapshot is taken, so every sandbox finds these programs in the page cache.
# Templates that are built on this one inherit it, and may lack any of them.
READY_CMD = "bash -lc 'python3 -c \"import json, os\"; git --version; ls -l; sudo -n true'; true"

# Every command of an E2B SDK is a login shell, so its files start no program and leave PATH alone.
# With `fqdn`, sudo asks DNS for the sandbox's own name.
CUSTOMIZE = r"""
! id ubuntu >/dev/null 2>&1 || userdel --remove ubuntu
useradd --create-home --user-group --groups sudo --shell /bin/bash --uid 1000 user
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' > /etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user
cp /etc/skel/.profile /root/.profile
cat > /etc/profile <<'END'
if [ "${PS1-}" ] && [ "${BASH-}" ] && [ "$BASH" != /bin/sh ]; then . /etc/bash.bashrc; fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset script
END
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' > /etc/pip.conf
"""


def base_layer(architecture: Architecture = HOST) -> Path:
    def make(folder: Path) -> None:
        bootstrap(folder / "layer.tar", PACKAGES, CUSTOMIZE, architecture)

    # Raise the number when the recipe changes, so that no cache keeps the old system.
    return cached(for_architecture("templates/base-1", architecture), make) / "layer.tar"
