import json
from typing import Annotated

from typer import BadParameter, Option

from aenv_cli.client import Client, EgressEntry, OutputLine
from aenv_cli.client.models import LogLine
from aenv_cli.commands import options, selection
from aenv_cli.commands.output import Format, printable, table
from aenv_cli.commands.terminal import STDERR, STDOUT, write_all


def _show_event(line: LogLine, output: Format) -> None:
    if output is Format.json:
        time = line.time and line.time.isoformat()
        print(json.dumps({"source": line.source, "time": time, "message": line.message}), flush=True)
    else:
        origin = f"{line.time.astimezone():%Y-%m-%d %H:%M:%S}" if line.time else line.source
        print(f"{origin:<19}  {printable(line.message.expandtabs())}", flush=True)


def _show_output(line: OutputLine, output: Format) -> None:
    if output is Format.json:
        message = line.data.removesuffix(b"\n").decode(errors="replace")
        print(
            json.dumps({"source": line.stream, "time": line.time.isoformat(), "message": message}), flush=True
        )
    else:
        write_all(STDERR if line.stream == "stderr" else STDOUT, line.data)


def _show_egress(entries: list[EgressEntry], output: Format) -> None:
    if output is Format.json:
        for entry in entries:
            facts = entry._asdict()
            times = {f"{end}At": facts.pop(f"{end}_at").isoformat() for end in ("first", "last")}
            print(json.dumps(facts | times))
    else:
        print(table(["FIRST", "KIND", "OUTCOME", "NAME", "ADDRESS", "TIMES", "DETAIL"], map(_row, entries)))


def _row(entry: EgressEntry) -> list[object]:
    first = f"{entry.first_at.astimezone():%Y-%m-%d %H:%M:%S}"
    address = f"{entry.address}:{entry.port}" if entry.port else entry.address
    kind = entry.protocol or entry.kind
    return [first, kind, entry.outcome, entry.name, address, entry.times, entry.detail]


def logs(
    sandbox: options.SandboxArgument,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Go on until the main process ends, or the sandbox is removed.")
    ] = False,
    tail: Annotated[
        int | None, Option("--tail", "-n", metavar="LINES", min=0, help="Only a main process's last lines.")
    ] = None,
    console: Annotated[
        bool, Option("--console", help="Show the events and the console, even with a main process.")
    ] = False,
    network: Annotated[
        bool, Option("--network", help="Show the names looked up, and the connections made or refused.")
    ] = False,
    output: options.TextOutput = Format.table,
) -> None:
    """Show the output of a sandbox's main process, or else its events and its console.

    The console is that of the machine which runs now: the kernel's messages, and what programs write to
    /dev/console. The JSON is one object a line. It never wakes a paused sandbox.

    $ aenv logs -f web
    $ aenv logs --console web
    $ aenv logs --network web
    """
    if network and (follow or console or tail is not None):
        raise BadParameter("--network goes with none of --follow, --console and --tail")
    with Client() as client:
        target = client.sandbox(selection.only(client, sandbox))
        if network:
            _show_egress(target.egress(), output)
        elif not console and target.info.main:
            for line in target.output(follow=follow, tail=tail):
                _show_output(line, output)
        elif tail is not None:
            raise BadParameter("--tail applies to the output of a main process only")
        else:
            for event in target.logs(follow=follow):
                _show_event(event, output)
