import sys
from typing import Annotated

from typer import Argument, Option

from aenv_cli.commands import options
from aenv_cli.commands.output import print_json, say, table, wants_json
from aenv_cli.config import Home
from aenv_cli.errors import InvalidInput


def bench(
    suites: Annotated[
        list[str] | None, Argument(metavar="[SUITE]...", help="The suites to run, or `all`.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="One round at small sizes, to see that it works.")] = False,
    output: options.Output = None,
    baseline: Annotated[
        str,
        Option(
            "--baseline",
            metavar="PROGRAM",
            help="Another installed aenv, for `control` and `egress` to compare with.",
        ),
    ] = "",
) -> None:
    """Measure this host, with each baseline beside its figure.

    It works in scratch homes, with your settings, and leaves your sandboxes alone. Run it on a quiet host.
    If it is interrupted, it prints the figures of the suites that have finished.

    $ aenv bench
    $ aenv bench starts pauses --output json
    $ aenv bench control --baseline /opt/aenv-0.1.0/bin/aenv
    """
    import asyncio

    from aenv_cli.bench import HEADINGS, SUITES, open_rig, run_suite, unwinding_at_signals
    from aenv_cli.runtime.vmm import choose_vmm

    names = [*SUITES] if suites == ["all"] else suites or [name for name, usual in SUITES.items() if usual]
    if unknown := [name for name in names if name not in SUITES]:
        raise InvalidInput(f"there is no suite {unknown[0]!r}", hint=f"choose from {', '.join(SUITES)}")
    rows, unfinished = [], list(names)
    with unwinding_at_signals(), open_rig(Home.from_env(), quick=quick, say=say, baseline=baseline) as rig:
        choice = asyncio.run(choose_vmm(rig.settings))
        say(choice.reason)
        try:
            for name in names:
                say(f"Measuring: {name}")
                rows += run_suite(name, rig)
                unfinished.remove(name)
        finally:
            if unfinished:
                say(f"Not finished: {', '.join(unfinished)}")
            if wants_json(output):
                platform, figures = choice.vmm.platform.model_dump(), [row.as_json() for row in rows]
                print_json({"platform": platform, "rows": figures, "unfinished": unfinished})
            else:
                print(table(HEADINGS, [row.as_cells() for row in rows]))
            sys.stdout.flush()
