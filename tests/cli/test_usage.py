"""What needs no sandbox: help, wrong usage, settings, and what is generated from the commands."""

import codecs
import subprocess
import sys

import pytest

from aenv_cli import __version__
from aenv_cli.commands import options
from aenv_cli.commands.dispatch import _fence_guest_command
from aenv_cli.commands.manual import command_of, page_of
from aenv_cli.commands.start import _port
from aenv_cli.commands.verbs import SPELLINGS, VERBS
from aenv_cli.errors import InvalidInput
from tests.cli.checks import failure
from tests.support.node import CHECKOUT, scratch_node


@pytest.fixture
def unused(tmp_path):
    with scratch_node(tmp_path / "home") as node:
        yield node
        assert not node.home.catalog.exists(), "a node was started"


def test_version_and_help(unused):
    assert unused.out("--version") == f"aenv {__version__}"
    overview = unused.out()
    assert all(verb.name in overview for verb in VERBS)
    assert "aenv fork web -n 8" in unused.out("help", "fork")


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: verb.name)
def test_every_verb_has_an_example_and_explains_its_options(verb):
    page = page_of(verb)
    assert page.examples
    assert all(text for _, text in page.arguments + page.options)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["strat"], 2, "did you mean `aenv start`?"),
        (["daemon", "stpo"], 2, "did you mean `aenv daemon stop`?"),
        (["start", "--mem", "lots"], 2, "'lots' is not a size"),
        (["start", "-p", "80:99999"], 2, "[[ADDRESS:]HOST:]GUEST"),
        (["start", "--env-file", "absent.env"], 1, "cannot read absent.env"),
        (["rm"], 2, "give either sandboxes"),
        (["cp", "a", "b"], 2, "SANDBOX:PATH"),
        (["exec", "web"], 125, "missing argument"),
        (["serve", "--listen", "nowhere"], 2, "HOST:PORT"),
        (["serve", "--listen", ":0", "--tls-cert", "absent", "--tls-key", "absent"], 1, "TLS certificate"),
    ],
)
def test_wrong_usage_is_one_line(unused, words, status, said):
    assert said in failure(unused.aenv(*words, check=False), status)


def test_a_mistake_in_the_settings_names_the_file_the_key_and_the_choice(unused):
    unused.home.create()
    unused.home.config_file.write_bytes(codecs.BOM_UTF8 + b"cpus = 1\r\nmemroy_mb = 512\r\n")
    line = failure(unused.aenv("ls", check=False))
    assert str(unused.home.config_file) in line and "'memroy_mb'" in line and "'memory_mb'" in line


@pytest.mark.parametrize(
    ("url", "said"), [("http://127.0.0.1:9", "cannot reach"), ("ftp://x", "is not a server's URL")]
)
def test_a_bad_server_is_one_line(unused, url, said):
    assert said in failure(unused.aenv("ls", check=False, env={"AENV_URL": url}))


@pytest.mark.parametrize(
    ("typed", "parsed"),
    [
        ("web ls -la", "web -- ls -la"),
        ("-it -w /app web git checkout -- f", "-it -w /app web -- git checkout -- f"),
        ("web -e A=1 --user=x env -i", "web -e A=1 --user=x -- env -i"),
        ("-iw /app -eA=1 web ls", "-iw /app -eA=1 web -- ls"),
        ("web -- -odd", "web -- -odd"),
    ],
)
def test_the_guests_command_keeps_its_own_options(typed, parsed):
    assert _fence_guest_command(command_of(SPELLINGS["exec"]), typed.split()) == parsed.split()


@pytest.mark.parametrize(
    ("typed", "name", "value"),
    [("bench all", "suites", ["all"]), ("bench", "suites", None), ("ls -l a -l b=1", "label", ["a", "b=1"])],
)
def test_a_command_gets_the_lists_that_it_declares(typed, name, value):
    verb, *words = typed.split()
    assert command_of(SPELLINGS[verb]).make_context(verb, words).params[name] == value


@pytest.mark.parametrize(
    ("text", "port"),
    [
        ("80", (80, 0, "127.0.0.1")),
        ("8080:80/TCP", (80, 8080, "127.0.0.1")),
        ("0.0.0.0::80", (80, 0, "0.0.0.0")),
        ("[::1]:8080:80", (80, 8080, "::1")),
    ],
)
def test_ports(text, port):
    assert _port(text) == port


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_env_files_read_as_editors_save_them(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("MINE", "kept")
    path = tmp_path / "mes réglages.env"
    path.write_bytes("A=é = 1\r\n\r\n  # note\r\nexport B=\r\nMINE\r\nUNSET\r\nC=file".encode(encoding))
    assert options.variables(["C=flag"], [path]) == {"A": "é = 1", "B": "", "MINE": "kept", "C": "flag"}


def test_a_bad_line_of_an_env_file_is_named(tmp_path):
    (tmp_path / "e").write_text("A=1\nnot a name=2\n")
    with pytest.raises(InvalidInput, match="e: line 2: 'not a name'"):
        options.variables([], [tmp_path / "e"])


def test_the_man_pages_and_the_reference_are_current(unused):
    check = [sys.executable, CHECKOUT / "scripts/generate-docs.py", "--check"]
    done = subprocess.run(check, capture_output=True, text=True, env=unused.environ())
    assert done.returncode == 0, done.stderr


def test_every_verb_imports_without_the_nodes_packages_as_on_macos(unused):
    script = """
import sys
from aenv_cli.client import AsyncClient
from aenv_cli.commands import main, manual
manual.overview()
node_only = ("aenv_cli.runtime", "aenv_cli.server", "aenv_cli.registry", "pyroute2", "pydantic", "numpy")
assert not [name for name in sys.modules if name.startswith(node_only)]
sys.platform, sys.argv = "darwin", ["aenv", "ls"]
main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=unused.environ()
    )
    assert "Linux only" in failure(done)
