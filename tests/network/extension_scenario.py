"""Runs inside a closed host: an extension closes one address to a real guest, and adds to its boot."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from aenv_cli.config import Home, Settings
from aenv_cli.registry.access import Access
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import SandboxOptions
from aenv_cli.runtime.templates import Shape
from tests.network.harness import OTHER, WEB
from tests.network.vm_scenario import reached
from tests.support.extension import serving_extension


def block(body):
    if address := body["customExtensionParams"].get("block"):
        inside = ("nsenter", f"--net={body['networkNamespacePath']}")
        subprocess.run([*inside, "ip", "route", "add", "prohibit", address], check=True)


async def main(home, extension):
    seen, extension.on_start = {}, block
    extension.answers["start-fresh"] = (200, b'{"extraBootArgs": "from.hook=1"}')
    settings = replace(Settings.load(home), network="tap", custom_extension_url=extension.url)
    async with Node.open(home, settings) as node:
        tiny = await node.templates.resolve("tiny", Access(), pull=False)
        blocked = await node.sandboxes.start(tiny, SandboxOptions(extension_params={"block": WEB}))
        seen["blocked"] = await reached(node, blocked, (WEB, OTHER))
        await node.sandboxes.remove(blocked.id)
        disk = await node.templates.cold("tiny", Shape(), Access())
        booted = await node.sandboxes.start(disk, SandboxOptions(boot_args="from.caller=1"))
        async with node.sandboxes.guest(booted.id) as guest:
            done = await guest.agent.run(guest.command(["cat", "/proc/cmdline"]))
        seen["arguments"] = [word for word in done.stdout.decode().split() if word.startswith("from.")]
        seen["slot is gone"] = not Path(extension.calls[0][1]["networkNamespacePath"]).exists()
    return seen


if __name__ == "__main__":
    with serving_extension() as extension:
        print(json.dumps(asyncio.run(main(Home.at(Path(sys.argv[1])), extension))))
