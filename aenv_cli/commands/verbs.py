"""The table of verbs. Only the one that is called gets imported, which keeps start-up short."""

from typing import NamedTuple


class Verb(NamedTuple):
    name: str
    # "module:function", in this package. The function's docstring is the help; `$ ` starts an example.
    target: str
    aliases: tuple[str, ...] = ()
    # Whether it ends with a command line for the guest, and exits with that command's status.
    runs_command: bool = False
    # Whether it exits with a command's status, and takes no command line.
    gives_status: bool = False


SECTIONS: dict[str, list[Verb]] = {
    "Sandboxes": [
        Verb("start", "start:start"),
        Verb("run", "run:run", runs_command=True),
        Verb("exec", "execute:execute", runs_command=True),
        Verb("attach", "attach:attach", gives_status=True),
        Verb("connect", "connect:connect", ("cn",)),
        Verb("session ls", "session:ls", ("session list",)),
        Verb("session rm", "session:rm", ("session delete",)),
        Verb("ls", "ls:ls", ("list", "ps")),
        Verb("pause", "pause:pause"),
        Verb("resume", "resume:resume"),
        Verb("stop", "stop:stop"),
        Verb("wait", "wait:wait"),
        Verb("timeout", "timeout:timeout"),
        Verb("extension-params", "extension_params:extension_params"),
        Verb("rm", "rm:rm", ("delete",)),
        Verb("purge", "purge:purge"),
    ],
    "Files": [
        Verb("cp", "cp:cp"),
        Verb("upload", "cp:upload"),
        Verb("download", "cp:download"),
    ],
    "Volumes": [
        Verb("volume create", "volume:create"),
        Verb("volume ls", "volume:ls", ("volume list",)),
        Verb("volume inspect", "volume:inspect"),
        Verb("volume rm", "volume:rm", ("volume delete",)),
        Verb("volume prune", "volume:prune"),
        Verb("volume push", "volume:push"),
        Verb("volume pull", "volume:pull"),
    ],
    "Secrets": [
        Verb("secret create", "secret:create"),
        Verb("secret ls", "secret:ls", ("secret list",)),
        Verb("secret rm", "secret:rm", ("secret delete",)),
    ],
    "Looking inside": [
        Verb("logs", "logs:logs"),
        Verb("top", "top:top"),
        Verb("history", "history:history"),
        Verb("events", "events:events"),
        Verb("inspect", "inspect:inspect"),
        Verb("stats", "stats:stats"),
    ],
    "Branching": [
        Verb("fork", "fork:fork"),
        Verb("snapshot create", "snapshot:create"),
        Verb("snapshot ls", "snapshot:ls", ("snapshot list",)),
        Verb("snapshot rm", "snapshot:rm", ("snapshot delete",)),
        Verb("rollback", "rollback:rollback"),
        Verb("diff", "diff:diff"),
        Verb("grade", "grade:grade", runs_command=True),
        Verb("tree", "tree:tree"),
    ],
    "Private networks": [
        Verb("network create", "network:create"),
        Verb("network ls", "network:ls", ("network list",)),
        Verb("network inspect", "network:inspect"),
        Verb("network connect", "network:connect"),
        Verb("network disconnect", "network:disconnect"),
        Verb("network pause", "network:pause"),
        Verb("network resume", "network:resume"),
        Verb("network fork", "network:fork"),
        Verb("network snapshot", "network:snapshot"),
        Verb("network start", "network:start"),
        Verb("network rm", "network:rm", ("network delete",)),
    ],
    "Templates and stores": [
        Verb("pull", "pull:pull"),
        Verb("build", "build:build"),
        Verb("push", "push:push"),
        Verb("template ls", "template:ls", ("template list", "images")),
        Verb("template watch", "build:watch"),
        Verb("template rm", "template:rm", ("template delete", "rmi")),
        Verb("template share", "project:share"),
        Verb("template unshare", "project:unshare"),
        Verb("login", "login:login"),
        Verb("logout", "login:logout"),
    ],
    "Projects": [
        Verb("key create", "key:create"),
        Verb("key ls", "key:ls", ("key list",)),
        Verb("key rm", "key:rm", ("key delete",)),
        Verb("project ls", "project:ls", ("project list",)),
        Verb("project set", "project:set_"),
        Verb("project rm", "project:rm", ("project delete",)),
    ],
    "The node": [
        Verb("fsck", "fsck:fsck"),
        Verb("serve", "serve:serve"),
        Verb("auth", "auth:auth"),
        Verb("docker-env", "docker_env:docker_env"),
        Verb("daemon status", "daemon:status"),
        Verb("daemon restart", "daemon:restart"),
        Verb("daemon stop", "daemon:stop"),
        Verb("node ls", "node:ls", ("node list",)),
        Verb("node drain", "node:drain"),
        Verb("node uncordon", "node:uncordon"),
        Verb("node rm", "node:rm", ("node delete",)),
        Verb("bench", "bench:bench"),
        Verb("doctor", "doctor:doctor"),
        Verb("df", "df:df"),
        Verb("gc", "gc:gc"),
    ],
}

VERBS = [verb for verbs in SECTIONS.values() for verb in verbs]
SPELLINGS = {name: verb for verb in VERBS for name in (verb.name, *verb.aliases)}
GROUP_ALIASES = {"snap": "snapshot", "templates": "template"}
# What a group does when its next word is none of its verbs.
GROUP_DEFAULTS = {"snapshot": "snapshot create"}
