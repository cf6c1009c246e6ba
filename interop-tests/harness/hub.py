"""A hub in a folder of its own, operated through the CLI."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from harness.partner import Partner, new_key

CHECKOUT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("LAZARET", CHECKOUT / "target/debug/lazaret"))
T = TypeVar("T")
# Added to the environment of the hubs and commands that are started here.
VARIABLES: dict[str, str] = {}
AGENTS = """
[agents.echo]
description = "Répète le message."
command = ["cat"]

[agents.shell]
description = "Runs the message as a script."
command = ["sh"]

[agents.open]
description = "Runs the message as a script, for anyone."
command = ["sh"]
public = true
"""
# The policy for the simulated platform, as the manual gives it.
TRIAL = (
    "[attestation.trial]"
    + (CHECKOUT / "docs/attestation.md").read_text().split("[attestation.trial]")[1].split("```")[0]
)


def lazaret(
    *args: object, cwd: Path | None = None, stdin: str = "", status: int | None = 0
) -> subprocess.CompletedProcess[str]:
    """Runs a command, and fails unless it exits with `status`."""
    command = [str(part) for part in (BINARY, *args)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | VARIABLES, input=stdin, capture_output=True, text=True, timeout=120
    )
    assert status in (None, done.returncode), f"{command} exited {done.returncode}: {done.stderr}"
    return done


def eventually(probe: Callable[[], T]) -> T:
    """Polls for something that another process does in its own time."""
    deadline = time.monotonic() + 60
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def files_in(folder: Path) -> list[bytes]:
    """What each file below it holds. Unlike `rglob`, this passes over what is removed meanwhile."""
    found = []
    for path in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with contextlib.suppress(FileNotFoundError):
            found += [path.read_bytes()] if path.is_file() else []
    return found


class Hub:
    """`config` is everything but `database` and `listen`, which is a free port that a restart keeps."""

    def __init__(
        self, folder: Path, config: str, database: str | None = None, host: str = "127.0.0.1"
    ) -> None:
        self.folder, self.database, self.host, self.port, self.url, self.did = (
            folder,
            database,
            host,
            0,
            "",
            "",
        )
        self.process: subprocess.Popen[str] | None = None
        # What `serve` is run through.
        self.launcher: list[str] = []
        self.placeholder: socket.socket | None = None
        self.verified: str | None = None
        self.configure(config)

    def configure(self, config: str) -> None:
        self.config = textwrap.dedent(config)
        database = f'database = "{self.database}"\n' if self.database else ""
        self.write("lazaret.toml", f'listen = "{self.host}:{self.port}"\n{database}{self.config}')

    def write(self, name: str, content: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.new")
        draft.write_text(content)
        return draft.replace(path)

    def cli(self, *args: object, stdin: str = "", status: int | None = 0) -> subprocess.CompletedProcess[str]:
        return lazaret(*args, cwd=self.folder, stdin=stdin, status=status)

    def spawn(self, *args: object) -> subprocess.Popen[str]:
        command = [str(part) for part in (BINARY, *args)]
        return subprocess.Popen(
            command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def launch(self, *args: str) -> Any:
        """Starts a command that goes on, and returns what it says when it is ready."""
        with (self.folder / "stderr").open("a") as stderr:
            command = [*self.launcher, str(BINARY), "--json", *args]
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | VARIABLES,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
        assert self.process.stdout
        line = self.process.stdout.readline()
        assert line, f"it did not start: {self.stderr()}"
        return json.loads(line)

    def start(self) -> "Hub":
        self.configure(self.config)
        ready = self.launch("serve")
        self.url, self.did, self.port = ready["url"], ready["did"], int(ready["listen"].rsplit(":")[-1])
        return self

    def stop(self) -> None:
        """Stops the hub without waiting for its tasks: two different signals cannot be merged."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            self.process.send_signal(signal.SIGINT)
            # With a timeout of its own, `wait` polls, and takes up to twice as long as the hub does.
            (timeout := threading.Timer(60, self.process.kill)).start()
            status = self.process.wait()
            timeout.cancel()
            self.keep_port()
            assert status == 0, self.stderr()
        assert "panicked" not in self.stderr()

    def kill(self) -> None:
        assert self.process
        self.process.kill()
        self.process.wait()
        self.keep_port()

    def keep_port(self) -> None:
        """The kernel gives nobody a port that is bound. A hub can still name it, since nothing listens."""
        if self.port and not self.placeholder:
            self.placeholder = socket.socket()
            self.placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # Its address may be in another network namespace.
            with contextlib.suppress(OSError):
                self.placeholder.bind((self.host, self.port))

    def stderr(self) -> str:
        path = self.folder / "stderr"
        return path.read_text() if path.exists() else ""

    def once_said(self, words: str, after: int = 0) -> str:
        """What it has said, once that has the words: no answer waits for a line to be written."""
        return eventually(lambda: said if words in (said := self.stderr()[after:]) else "")

    def admit(self, *agents: str, options: tuple[str, ...] = (), again: Partner | None = None) -> Partner:
        key = again.key_file if again else self.folder / f"{os.urandom(6).hex()}.pem"
        did = again.did if again else new_key(key)
        credential = self.cli("partner", "admit", did, "--agent", *agents, *options).stdout
        return Partner(self.url, key, self.write(f"{os.urandom(6).hex()}.json", credential))

    def log(self, **wanted: object) -> list[dict[str, Any]]:
        """The entries with these values, each with its `hash`, from an export that passes `--deep`."""
        text = self.cli("log", "export", "--deep").stdout
        if text != self.verified:
            bundle = self.write("bundle.jsonl", text)
            self.cli("log", "verify", bundle, "--deep", "--key", self.cli("log", "key").stdout)
            self.verified = text
        lines = [json.loads(line) for line in text.split("\n")[1:-1]]
        entries = [{**line["entry"], "hash": line["hash"]} for line in lines if "entry" in line]
        return [entry for entry in entries if wanted.items() <= entry.items()]

    def once_logged(self, count: int = 1, **wanted: object) -> list[dict[str, Any]]:
        """The same once there are at least that many, for entries that no answer waits for."""
        return eventually(lambda: found if len(found := self.log(**wanted)) >= count else [])

    def descendants(self) -> set[int]:
        """Every process below the hub."""
        assert self.process
        parents = {}
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                fields = Path(f"/proc/{name}/stat").read_bytes().rsplit(b")", 1)[1].split()
                parents[int(name)] = int(fields[1])
        found = {self.process.pid}
        while more := {pid for pid, parent in parents.items() if parent in found} - found:
            found |= more
        return found - {self.process.pid}

    def runs_no_sandbox(self) -> bool:
        """Whether the hub has no process below it but its janitor."""
        return len(self.descendants()) <= 1


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except OSError:
        return False
