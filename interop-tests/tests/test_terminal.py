"""What differs on a terminal: colour, progress, help and completion."""

import contextlib
import os
import pty
import re
import subprocess
import termios

import pytest

from harness.hub import AGENTS, BINARY, lazaret

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
COLOURED = {"a table": ["partner", "list"], "a refusal": ["run", "nobody", "x"], "help": ["--help"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminal")
    (folder / "lazaret.toml").write_text(AGENTS)
    lazaret("partner", "admit", "--new-key", "acme.pem", "--agent", "echo", cwd=folder)
    return folder


@contextlib.contextmanager
def terminal(command, folder, **variables):
    """Runs a command on a terminal, and gives the side at which its user sits."""
    screen, tty = pty.openpty()
    termios.tcsetwinsize(tty, (40, 120))
    environment = {"PATH": "/usr/bin:/bin", "TERM": "xterm", "HOME": str(folder), **variables}
    with (
        subprocess.Popen(
            command, cwd=folder, env=environment, stdin=tty, stdout=tty, stderr=tty, start_new_session=True
        ),
        open(screen, "r+b", buffering=0) as user,
    ):
        os.close(tty)
        yield user


def read(user, until=None):
    """What is shown, up to some text or to the command's end."""
    shown = b""
    with contextlib.suppress(OSError):
        while not (until and until.encode() in shown) and (more := user.read(4096)):
            shown += more
    return shown.decode()


def on_a_terminal(args, folder, **variables):
    with terminal([BINARY, *args], folder, **variables) as user:
        return read(user)


def left_on_a_terminal(args, folder, **variables):
    """Without the spinner that a slow machine may show first."""
    return on_a_terminal(args, folder, **variables).rsplit("\x1b[2K", 1)[-1]


@pytest.mark.parametrize("args", COLOURED.values(), ids=COLOURED)
def test_colour_is_only_for_a_terminal_that_wants_it(folder, args):
    coloured = left_on_a_terminal(args, folder)
    assert COLOUR.search(coloured)
    assert left_on_a_terminal(args, folder, NO_COLOR="") == coloured
    assert left_on_a_terminal(args, folder, NO_COLOR="1") == COLOUR.sub("", coloured)
    assert on_a_terminal(args, folder, TERM="dumb") == COLOUR.sub("", coloured)
    piped = lazaret(*args, cwd=folder, status=None)
    assert "\x1b" not in piped.stdout + piped.stderr


def test_json_has_no_colour(folder):
    assert "\x1b" not in left_on_a_terminal(["partner", "list", "--json"], folder)


def test_long_work_has_a_spinner_only_on_a_terminal(folder):
    slow = ["run", "shell", "sleep 1.5; echo done"]
    shown = on_a_terminal(slow, folder)
    assert re.search(r"running \ds", shown)
    # It is erased before the result.
    assert shown.rsplit("\x1b[2K", 1)[1].strip() == "done"
    assert on_a_terminal(slow, folder, TERM="dumb").strip() == "done"
    piped = lazaret(*slow, cwd=folder)
    assert (piped.stdout, piped.stderr) == ("done\n", "")


def test_quick_work_has_none(folder):
    assert "\x1b[2K" not in on_a_terminal(["config", "check"], folder)


@pytest.mark.parametrize("command", ["", "init", "console", "console sign-out", "partner admit", "log query"])
def test_help_ends_with_the_commands_own_examples(command):
    for flag in "-h", "--help":
        assert f"  lazaret {command}" in lazaret(*command.split(), flag).stdout.partition("\nExamples:\n")[2]


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("partn", "partner"),
        ("partner adm", "partner admit"),
        ("partner admit --new", "partner admit --new-key"),
        ("status-list rev", "status-list revoke"),
        ("console --role aud", "console --role auditor"),
        ("serve --config lazaret.t", "serve --config lazaret.toml"),
        ("log verify acme.p", "log verify acme.pem"),
    ],
)
def test_the_tab_key_completes_in_bash(folder, typed, completed):
    script = lazaret("completions", "bash").stdout
    (folder / "bashrc").write_text(f'{script}\nlazaret() {{ echo "<$*>"; }}\nPS1="ready: "\n')
    with terminal(["bash", "--rcfile", "bashrc", "-i"], folder, TERM="dumb") as user:
        read(user, until="ready: ")
        user.write(f"lazaret {typed}\t\nexit\n".encode())
        assert f"<{completed}>" in read(user)


@pytest.mark.parametrize("shell", ["zsh", "fish", "elvish", "powershell"])
def test_other_shells_have_completions(shell):
    assert "new-key" in lazaret("completions", shell).stdout
