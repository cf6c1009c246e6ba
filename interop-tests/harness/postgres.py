"""A real PostgreSQL server of the tests' own.

`python -m harness.postgres COMMAND...` runs a command with one in LAZARET_TEST_POSTGRES.
"""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.hub import eventually
from harness.installed import CACHE

PROGRAMS = CACHE / "postgres/bin"
# It refuses to run as root.
UNPRIVILEGED = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
# Below those that the kernel gives to connections, and apart from those of other test processes.
PORTS = (10000 + (os.getpid() * 997 + step) % 22000 for step in itertools.count())


def free_port() -> int:
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := next(PORTS))):
            return port


def client(program: str, url: str, *args: str, stdin: str = "", launcher: Sequence[str] = ()) -> str:
    command = [*launcher, str(PROGRAMS / program), "--dbname", url, *args]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def psql(url: str, script: str, launcher: Sequence[str] = ()) -> str:
    return client("psql", url, "-XqAt", "--set=ON_ERROR_STOP=1", stdin=script, launcher=launcher)


class Postgres:
    """It trusts whoever can reach `host`. `launcher` is what it and its clients are run through."""

    def __init__(
        self, folder: Path, *settings: str, host: str = "127.0.0.1", launcher: Sequence[str] = ()
    ) -> None:
        self.data, self.log, self.host, self.port = folder / "data", folder / "log", host, free_port()
        self.settings, self.launcher = settings, list(launcher)
        self.process: subprocess.Popen[bytes] | None = None
        folder.mkdir(parents=True, exist_ok=True)
        options = ["--username=hub", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        initdb = [*UNPRIVILEGED, str(PROGRAMS / "initdb"), *options, str(self.data)]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL)
        (self.data / "pg_hba.conf").write_text("host all all samenet trust\n")

    def __enter__(self) -> "Postgres":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGQUIT)

    def start(self) -> "Postgres":
        settings = (f"listen_addresses={self.host}", f"port={self.port}", "unix_socket_directories=")
        options = [f"--{one}" for one in (*settings, "max_connections=300", *self.settings)]
        command = [*self.launcher, *UNPRIVILEGED, str(PROGRAMS / "postgres"), "-D", str(self.data), *options]

        def is_up() -> bool:
            # After a kill it cannot start until the last of its old processes has noticed.
            if not self.process or self.process.poll() is not None:
                with self.log.open("a") as log:
                    self.process = subprocess.Popen(command, stdout=log, stderr=log)
            probe = [
                *self.launcher,
                str(PROGRAMS / "pg_isready"),
                "--quiet",
                "--dbname",
                self.url("postgres"),
            ]
            return subprocess.run(probe, check=False).returncode == 0

        eventually(is_up)
        return self

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGINT stops it in good order. SIGQUIT and SIGKILL leave it to recover."""
        if self.process:
            self.process.send_signal(how)
            self.process.wait()

    def url(self, database: str) -> str:
        return f"postgres://hub@{self.host}:{self.port}/{database}?sslmode=disable"

    def sql(self, script: str, url: str = "") -> str:
        return psql(url or self.url("postgres"), script, self.launcher)

    def new_database(self) -> str:
        name = f"hub_{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop(self, url: str) -> None:
        self.sql(f"DROP DATABASE {url.rsplit('/')[-1].split('?')[0]} WITH (FORCE)")


def main() -> int:
    with contextlib.ExitStack() as stack:
        if PROGRAMS.exists():
            server = stack.enter_context(serving(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            os.environ["LAZARET_TEST_POSTGRES"] = server.url("postgres")
        return subprocess.run(sys.argv[1:], check=False).returncode


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Postgres]:
    """One that no test will crash, and so need not wait for the disk."""
    with Postgres(folder, "fsync=off") as server:
        yield server


if __name__ == "__main__":
    sys.exit(main())
