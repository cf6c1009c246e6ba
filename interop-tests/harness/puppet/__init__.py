"""Runs the puppet agent in a sandbox or beside the tests, and writes its scripts."""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path

from harness.partner import Json
from harness.puppet.puppet import Puppet

DONE = {"state": "COMPLETED"}
ECHO = {"echo": True}


def sandboxed(name: str, more: str = "") -> str:
    """The configuration of a puppet in a sandbox."""
    return f"""
[agents.{name}]
description = "Does as it is told."
protocol = "a2a"
command = ["python3", "-S", "/agent/puppet.py"]
files = "{Path(__file__).parent}"
{more}
"""


@contextlib.contextmanager
def remote(polled: bool = False) -> Iterator[Puppet]:
    with Puppet(polled=polled) as puppet:
        threading.Thread(target=puppet.serve_forever, args=(0.02,), daemon=True).start()
        yield puppet
        puppet.shutdown()


def steps(*script: Json) -> Json:
    """The members of a message that make the puppet follow this script."""
    return {"metadata": {"steps": script}}


def echoed(task: Json) -> Json:
    """What the puppet said of itself and of the last request."""
    seen = dict(json.loads(task["artifacts"][-1]["parts"][0]["text"]))
    return seen | {"params": json.loads(seen["body"])["params"]}
