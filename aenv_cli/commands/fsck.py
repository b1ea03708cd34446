from dataclasses import asdict
from typing import Annotated

from typer import Option

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.output import print_json, printable, say, wants_json


def fsck(
    deep: Annotated[
        bool, Option("--deep", help="Read every byte, and compare layers with their copies in stores.")
    ] = False,
    output: options.Output = None,
) -> int:
    """Verify the catalog and the layers.

    A damaged layer is fetched again if a store has it. Otherwise the snapshots, sandboxes and volumes that
    need it are named, and nothing is removed. It exits with 1 if a problem remains. Sandboxes may run
    meanwhile.

    $ aenv fsck
    $ aenv fsck --deep --output json
    """
    with Client() as client:
        report = client.fsck(deep=deep)
    if wants_json(output):
        print_json(asdict(report))
    else:
        for problem in report.problems:
            print(printable(f"{problem.outcome}: {problem.subject}: {problem.detail}"))
            for noun in ("snapshots", "sandboxes", "volumes"):
                if names := getattr(problem, noun):
                    print(printable(f"    {noun}: {', '.join(names)}"))
    repaired = sum(problem.outcome == "repaired" for problem in report.problems)
    verdict = (
        f"{repaired} repaired, {len(report.problems) - repaired} not" if report.problems else "all is well"
    )
    say(f"Checked {report.snapshots} snapshots and {report.layers} layers: {verdict}.")
    return 0 if report.ok else 1
