"""Puts in the cache what only a few tests need, when they first ask for it."""

import os
import subprocess
from pathlib import Path

from harness.hub import CHECKOUT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lazaret"


def python_environment(name: str, requirements: Path) -> Path:
    script = 'source interop-tests/setup.sh; python_environment "$@"'
    subprocess.run(["bash", "-euc", script, "-", name, requirements], cwd=CHECKOUT, check=True)
    return CACHE / name


def unpack(*args: str) -> None:
    """One test process at a time, since apt fails rather than wait for its lists."""
    subprocess.run(["flock", CACHE / ".unpacking", CHECKOUT / "interop-tests/unpack", *args], check=True)


def debian_program(name: str, package: str) -> Path:
    unpack(name, package)
    return CACHE / name / "bin" / name
