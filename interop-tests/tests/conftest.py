import contextlib
import os
import re
import subprocess

import pytest

from harness.cluster import Cluster
from harness.governed import Api, pointed_at
from harness.hub import AGENTS, VARIABLES, Hub
from harness.postgres import PROGRAMS, serving
from harness.upstream import Upstream

# These take longest. They start first, so that no core is idle while the other finishes one.
FIRST = {"confidential", "confidential_gpu", "deploy", "faults", "lifecycle", "suspend", "workers"}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--postgres", action="store_true", help="give each hub PostgreSQL in place of SQLite")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    if config.getoption("--postgres"):
        items[:] = [item for item in items if not item.get_closest_marker("own_store")]
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in FIRST)


@pytest.fixture(scope="session", autouse=True)
def unflushed(request, tmp_path_factory):
    """Spares hubs the wait for the disk, except in a long run. Killing one loses nothing that it has
    written, and a busy disk can stall a commit for longer than a test's time limits."""
    if not request.config.getoption("--long"):
        library = tmp_path_factory.mktemp("preload") / "unflushed.so"
        source = "int fsync(int file) { return 0; } int fdatasync(int file) { return 0; }"
        subprocess.run(
            ["cc", "-shared", "-nostdlib", "-o", library, "-xc", "-"], input=source, text=True, check=True
        )
        VARIABLES["LD_PRELOAD"] = str(library)


@pytest.fixture(scope="session")
def needs():
    """Skips loudly when something is lacking, and in CI fails instead."""

    def check(present, what):
        if not present:
            (pytest.fail if "CI" in os.environ else pytest.skip)(f"SKIPPED: this test needs {what}")
        return present

    return check


@pytest.fixture(scope="session")
def postgres(needs, tmp_path_factory):
    needs(PROGRAMS.exists(), "PostgreSQL, which interop-tests/run installs")
    with serving(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def new_cluster(postgres, tmp_path_factory):
    """Makes clusters, with no replica yet, that last for one test."""
    with contextlib.ExitStack() as stack:

        def make(config=AGENTS, settings="", database=True):
            database = postgres.new_database() if database is True else database
            return stack.enter_context(
                Cluster(tmp_path_factory.mktemp("cluster"), config, database, settings)
            )

        yield make


@contextlib.contextmanager
def hubs(request, tmp_path_factory):
    server = request.config.getoption("--postgres") and request.getfixturevalue("postgres")
    with contextlib.ExitStack() as stack:

        def make(config=AGENTS):
            hub = Hub(tmp_path_factory.mktemp("hub"), config, server.new_database() if server else None)
            if server:
                stack.callback(server.drop, hub.database)
            stack.callback(hub.stop)
            return hub

        yield make


@pytest.fixture
def new_hub(request, tmp_path_factory):
    """Makes hubs, not yet started, that last for one test."""
    with hubs(request, tmp_path_factory) as make:
        yield make


@pytest.fixture(scope="module")
def module_hub(request, tmp_path_factory):
    """Makes hubs, not yet started, that a module's tests share."""
    with hubs(request, tmp_path_factory) as make:
        yield make


@pytest.fixture(scope="module")
def hub(module_hub):
    return module_hub().start()


@pytest.fixture
def alice(hub):
    return hub.admit("echo", "shell")


@pytest.fixture
def bob(hub):
    return hub.admit("echo", "shell")


@pytest.fixture
def api():
    with Upstream() as server:
        yield server


@pytest.fixture
def gated(api):
    """The configuration of a shell agent that can wait for the test with `curl -s $GATE`."""
    return f"""
allow_private = ["{api.address}"]

[agents.gated]
description = "Runs the message as a script."
command = ["sh"]
env.GATE = "{api.url}/gate"
egress = ["GET {api.url}/gate"]
"""


@pytest.fixture
def governed(new_hub):
    """Starts a hub on a configuration in which `API` is a server, and admits a partner to every agent."""
    with Api() as api:

        def make(config, *others, files=None):
            hub = new_hub(pointed_at(api, config, *others))
            for name, content in (files or {}).items():
                hub.write(name, content).chmod(0o755)
            agents = re.findall(r"^\[agents\.([\w-]+)\]", config, re.MULTILINE)
            return hub.start(), hub.admit(*agents, options=("--name", "alice")), api

        yield make
