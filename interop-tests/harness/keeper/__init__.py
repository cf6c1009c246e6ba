"""Runs the keeper agent on a tier, and operates its sandboxes through the CLI."""

import functools
import glob
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.hub import CHECKOUT, Hub, eventually
from harness.partner import Json

DONE: Json = {"metadata": {"done": True}}


@functools.cache
def prepared() -> Path:
    """The folder with a test image and a kernel."""
    made = subprocess.run([CHECKOUT / "interop-tests/tiers/prepare"], stdout=subprocess.PIPE, check=True)
    return Path(made.stdout.decode().strip())


@dataclass
class Tier:
    name: str

    @property
    def saves_memory(self) -> bool:
        return self.name == "microvm"

    def config(self, agents: str) -> str:
        """The agents' tables, and what the tier needs beside them."""
        if not self.saves_memory:
            return agents
        return f'{agents}\n[microvm]\nhypervisor = "qemu"\nemulation = true\nkernel = "{prepared()}/kernel"\n'

    def keeper(self, name: str = "a", more: str = "") -> str:
        limits = 'limits.memory = "192MiB"\nlimits.timeout = "3m"'
        image = f'image = "{prepared()}/image"\n{limits}' if self.saves_memory else ""
        return f"""
[agents.{name}]
description = "Remembers."
protocol = "a2a"
command = ["python3", "-SB", "/agent/keeper.py"]
files = "{Path(__file__).parent}"
tier = "{self.name}"
pool = 0
{image}
{more}
"""


PROCESS, GVISOR, MICROVM = Tier("process"), Tier("gvisor"), Tier("microvm")


def said(task: Json) -> Json:
    """What the keeper said at the end of its last turn."""
    return dict(json.loads(task["status"]["message"]["parts"][0]["text"]))


class Sandboxes:
    """`lazaret sandbox`."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub

    def __call__(self, *args: object) -> Any:
        return json.loads(self.hub.cli("--json", "sandbox", *args).stdout)

    def refusal(self, *args: object, status: int = 1) -> str:
        """The code with which the command is refused."""
        return self.hub.cli("sandbox", *args, status=status).stderr.split("error[")[1].split("]")[0]

    def spawn(self, agent: str = "a") -> str:
        return self.hub.cli("sandbox", "spawn", agent).stdout.strip()

    def sh(self, name: str, script: str) -> str:
        return self.hub.cli("sandbox", "exec", name, "--", "sh", "-c", script).stdout

    def heard(self, name: str) -> list[str]:
        """The messages that the keeper has in its memory."""
        ask = "curl -s --noproxy '*' --retry 30 --retry-connrefused --retry-delay 1 127.0.0.1:$PORT/heard"
        return list(json.loads(self.sh(name, ask))["heard"])

    def of(self, task: Json) -> str:
        """A task can be at work before it has one."""
        return str(eventually(lambda: [one for one in self("list") if task["id"] in one["tasks"]])[0]["name"])

    def state(self, name: str) -> str:
        return str(next((one["state"] for one in self("list") if one["name"] == name), "gone"))

    def on_disk(self) -> list[str]:
        # Unlike pathlib's, this passes over a folder that is removed meanwhile.
        return sorted(glob.glob("*/*", root_dir=self.hub.folder / ".lazaret/saved", include_hidden=True))

    def logged(self, name: str) -> list[Json]:
        return self.hub.log(kind="lifecycle", sandbox=name)
