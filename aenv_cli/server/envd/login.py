"""The SDKs run every command in `/bin/bash -l`. An image may lack bash, and its profile may reset PATH."""

from dataclasses import replace

from aenv_cli.runtime.agent import Command

BASH = "/bin/bash"
_SH = "/bin/sh"
_SCRIPT, _WANTED = "AENV_LOGIN", "AENV_LOGIN_PATH"
# On the command's own first line, so that line numbers in its errors hold.
_RUN = f'eval "${_SCRIPT}"'
_PREFIX = f"{_RUN}; "

# Runs after the profile. The wanted PATH takes the place of the system's folders, so that what the
# profile put before them, such as a conda environment, stays first.
_RESTORE_PATH = f"""case :$PATH: in *:"${_WANTED}":*) ;; *)
_rest=${{PATH:+$PATH:}} _new= _put=:${_WANTED}
while [ "$_rest" ]; do _dir=${{_rest%%:*}} _rest=${{_rest#*:}}
case $_dir in /usr/local/sbin|/usr/local/bin|/usr/sbin|/usr/bin|/sbin|/bin) _new=$_new$_put _put=;; esac
case :${_WANTED}: in *:"$_dir":*) [ "$_put" ] || continue;; esac
_new=$_new:$_dir; done
_new=$_new$_put; export PATH="${{_new#:}}"; unset _rest _new _put _dir;; esac
case ${{PROMPT_COMMAND-}} in '{_RUN}') unset PROMPT_COMMAND;; esac
unset {_SCRIPT} {_WANTED}"""


def keeping_path(command: Command) -> Command:
    """Make the command's PATH outlast the profile, if it is a login shell as the SDKs start one."""
    shell, *args = command.argv
    env = {**command.env, _SCRIPT: _RESTORE_PATH, _WANTED: command.env["PATH"]}
    if shell in (BASH, _SH) and args[:2] == ["-l", "-c"] and len(args) > 2:
        return replace(command, argv=(shell, "-l", "-c", _PREFIX + args[2], *args[3:]), env=env)
    if shell == BASH and args == ["-i", "-l"]:
        return replace(command, env={"PROMPT_COMMAND": _RUN, **env})
    if shell == _SH and args == ["-i", "-l"]:
        return replace(command, argv=(shell, "-l", "-c", f"{_PREFIX}exec {_SH} -i"), env=env)
    return command


def with_sh(command: Command) -> Command:
    return replace(command, argv=(_SH, *command.argv[1:]))


def as_asked(command: Command) -> Command:
    """Undo `keeping_path`, for a listing."""
    env = {name: value for name, value in command.env.items() if name not in (_SCRIPT, _WANTED)}
    if env.get("PROMPT_COMMAND") == _RUN:
        del env["PROMPT_COMMAND"]
    return replace(command, argv=[word.removeprefix(_PREFIX) for word in command.argv], env=env)
