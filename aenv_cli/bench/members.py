"""Nodes of a scratch cluster, on loopback."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import tomli_w

from aenv_cli.bench.signals import uninterrupted
from aenv_cli.client import Client
from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError


def member_settings(settings: Settings, etcd: str, store: str) -> Settings:
    """Keep the user's settings, except those that would reach their own cluster."""
    defaults = {name: value for name, value in asdict(Settings()).items() if name.startswith("etcd")}
    return replace(
        replace(settings, **defaults),
        api_key=f"e2b_{secrets.token_hex(20)}",
        store=store,
        etcd=(etcd,),
        advertise="",
        network="none",
    )


@contextmanager
def member(root: Path, settings: Settings) -> Iterator[Client]:
    home = Home.at(root)
    home.create()
    home.config_file.write_text(tomli_w.dumps(asdict(settings)))
    argv = [sys.executable, "-m", "aenv_cli", "serve", "--listen", "127.0.0.1:0"]
    env = {**os.environ, "AENV_HOME": str(root)}
    with (
        home.node_log.open("wb") as log,
        subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as node,
    ):
        try:
            assert node.stdout
            if not (url := node.stdout.readline().strip().partition("=")[2]):
                raise AenvError(f"a node did not start: {home.node_log.read_text().splitlines()[-1:]}")
            with Client(url, home=root) as client:
                yield client
        finally:
            with uninterrupted():
                node.terminate()
                node.wait()
