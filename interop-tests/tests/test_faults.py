"""Two replicas and two workers keep their promises under load while they are killed and cut off.

LAZARET_FAULT_SEED repeats a run's faults, though not how they fall between its requests. `-s` shows
the figures of a run that passes.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from harness.faults.network import APART
from harness.hub import CHECKOUT
from harness.installed import debian_program
from harness.postgres import PROGRAMS

pytestmark = pytest.mark.own_store

KINDS = [
    *(
        f"kill -9 {it}"
        for it in ("replica", "worker", "agent", "sandbox", "janitor", "postmaster", "backend")
    ),
    *(f"{how} {it}" for how in ("SIGTERM", "SIGSTOP", "isolate") for it in ("replica", "worker")),
    *(f"cut replica-{it}" for it in ("replica", "worker", "database")),
    "isolate database",
    "restart database",
]
# With less than this, a run has shown too little. The long one must have five times as much.
FLOORS = {
    "tasks": 60,
    "tasks completed": 30,
    "tasks run again": 2,
    "effects": 30,
    "effects not repeated": 1,
    "nonces accepted": 50,
    "replays refused": 100,
    "streams": 30,
    "streams broken by a fault": 2,
    "streams resumed live": 5,
    "revocations": 10,
    "revoked callers that met a replica in a fault": 1,
    "checkpoints": 30,
}


@pytest.fixture
def environment(needs):
    needs(PROGRAMS.exists(), "PostgreSQL, which interop-tests/run installs")
    needs(subprocess.run([*APART, "true"]).returncode == 0, "the privilege to make namespaces")
    ip = shutil.which("ip") or debian_program("ip", "iproute2")
    pair = "link add name switch type bridge\nlink add type veth"
    needs(
        subprocess.run([*APART, ip, "-batch", "-"], input=pair, text=True).returncode == 0, "bridge and veth"
    )
    return {**os.environ, "PATH": f"{os.environ['PATH']}:{os.path.dirname(ip)}"}


@pytest.mark.parametrize(
    ("faults", "scale"),
    [
        pytest.param(len(KINDS), 1, id="short", marks=pytest.mark.timeout(600)),
        pytest.param(200, 5, id="long", marks=[pytest.mark.long, pytest.mark.timeout(3600)]),
    ],
)
def test_a_cluster_keeps_its_promises_through_faults(environment, tmp_path_factory, faults, scale):
    seed = os.environ.get("LAZARET_FAULT_SEED") or str(random.randrange(10**6))
    folder = tmp_path_factory.mktemp("faults")
    print(f"LAZARET_FAULT_SEED={seed}; each node's log is under {folder}", flush=True)
    command = [*APART, sys.executable, "-m", "harness.faults", folder, seed, str(faults)]
    subprocess.run(command, cwd=CHECKOUT / "interop-tests", env=environment, check=True)

    record = json.loads((folder / "record.json").read_text())
    figures = Counter(record["figures"])
    for name, value in sorted(figures.items()):
        print(f"{value:>7}  {name}")
    assert not record["broken"]
    floors = {name: scale * floor for name, floor in FLOORS.items()}
    floors |= {"faults": faults} | {f"faults: {kind}": 1 for kind in KINDS}
    assert not {name: figures[name] for name, floor in floors.items() if figures[name] < floor}
