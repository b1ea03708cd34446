"""The table of verbs. Only the one that is called gets imported, which keeps start-up short."""

from typing import NamedTuple


class Verb(NamedTuple):
    name: str
    # "module:function", in this package. The function's docstring is the help; `$ ` starts an example.
    target: str
    aliases: tuple[str, ...] = ()
    # Whether it ends with a command line for the guest, and exits with that command's status.
    runs_command: bool = False


SECTIONS: dict[str, list[Verb]] = {
    "Sandboxes": [
        Verb("start", "start:start"),
        Verb("run", "run:run", runs_command=True),
        Verb("exec", "execute:execute", runs_command=True),
        Verb("connect", "connect:connect", ("cn",)),
        Verb("ls", "ls:ls", ("list", "ps")),
        Verb("pause", "pause:pause"),
        Verb("resume", "resume:resume"),
        Verb("timeout", "timeout:timeout"),
        Verb("rm", "rm:rm", ("delete",)),
    ],
    "Branching": [
        Verb("fork", "fork:fork"),
        Verb("snapshot create", "snapshot:create"),
        Verb("snapshot ls", "snapshot:ls", ("snapshot list",)),
        Verb("snapshot rm", "snapshot:rm", ("snapshot delete",)),
        Verb("rollback", "rollback:rollback"),
    ],
    "Templates and stores": [
        Verb("pull", "pull:pull"),
        Verb("push", "push:push"),
        Verb("template ls", "template:ls", ("template list", "images")),
        Verb("template rm", "template:rm", ("template delete", "rmi")),
    ],
    "The node": [
        Verb("serve", "serve:serve"),
        Verb("daemon status", "daemon:status"),
        Verb("daemon stop", "daemon:stop"),
    ],
}

VERBS = [verb for verbs in SECTIONS.values() for verb in verbs]
GROUP_ALIASES = {"snap": "snapshot", "templates": "template"}
# What a group does when its next word is none of its verbs.
GROUP_DEFAULTS = {"snapshot": "snapshot create"}
