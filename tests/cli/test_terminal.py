"""A shell on a real pseudo-terminal."""

import fcntl
import os
import select
import termios
import time

import pytest

from tests.cli.checks import eventually


class Terminal:
    def __init__(self, node, *args):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (30, 100))
        self.settings = termios.tcgetattr(self.slave)
        self.process = node.popen(
            *args,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            env={"TERM": "xterm-kitty"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self._unread = ""

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text not in self._unread:
            assert select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0], self._unread
            self._unread += os.read(self.master, 1 << 16).decode(errors="replace")
        self._unread = self._unread.partition(text)[2]

    def assert_ends_sane(self, status):
        assert self.process.wait(60) == status
        assert termios.tcgetattr(self.slave) == self.settings


@pytest.fixture
def terminal(node):
    opened = Terminal(node, "start", "tiny", "--name", "web")
    opened.expect("# ")
    yield opened
    os.close(opened.master)
    os.close(opened.slave)


def test_size_interrupts_and_job_control(node, terminal):
    web = node.client.sandbox("web")
    terminal.type("echo $TERM $(stty size)\r")
    terminal.expect("xterm-256color 30 100")
    termios.tcsetwinsize(terminal.master, (40, 120))
    eventually(lambda: web.exec("stty -F /dev/pts/0 size").text == "40 120\n")
    terminal.type("sh -c 'echo $((6 * 7)); exec sleep 600'\r")
    terminal.expect("42")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("fg\r")
    eventually(lambda: web.exec("grep -q sleeping /proc/$(pidof sleep)/status").ok)
    terminal.type("\x03")
    terminal.expect("# ")
    terminal.type("exit\r")
    terminal.expect("`aenv connect web`")
    terminal.assert_ends_sane(130)


def test_the_terminal_is_sane_when_the_sandbox_is_removed_under_it(node, terminal):
    terminal.type("vi\r")
    terminal.expect("\x1b[?1049h")
    node.aenv("rm", "web")
    terminal.expect("\x1b[?25h")
    terminal.expect("was removed")
    terminal.assert_ends_sane(1)


def test_the_terminal_is_sane_after_sigterm(terminal):
    terminal.process.terminate()
    terminal.assert_ends_sane(-15)


def test_a_shell_takes_piped_input(node, web):
    done = node.aenv("cn", "web", input="echo $((6 * 7))\nexit 5\n", check=False)
    assert (done.returncode, done.stdout) == (5, "42\n")
    assert "ended" in node.out("exec", "-it", "web", "sh", "-c", "cat; echo ended", input="no line end")
