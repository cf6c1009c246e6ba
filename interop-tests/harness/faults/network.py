"""Machines as network namespaces on one bridge, which is in the namespace of the run itself."""

import socket
import subprocess
import sys
from dataclasses import dataclass

# A run sees no network and no process but its own, and whatever it leaves ends with it. The shell
# stays, to reap orphans.
APART = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit', "-"]
NOBODY = "02:00:00:00:ff:ff"


@dataclass(frozen=True)
class Machine:
    name: str
    number: int
    device: str
    launcher: tuple[str, ...] = ()

    @property
    def address(self) -> str:
        return f"10.77.0.{self.number}"

    @property
    def mac(self) -> str:
        return f"02:00:00:00:00:{self.number:02x}"

    def ip(self, *commands: str) -> None:
        subprocess.run(
            [*self.launcher, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True
        )

    def plug_in(self) -> None:
        device = f"dev {self.device}"
        self.ip(
            "link set dev lo up",
            f"address add {self.address}/24 {device}",
            f"link set {device} address {self.mac} up",
        )

    def direct(self, other: "Machine", mac: str) -> None:
        self.ip(f"neighbour replace {other.address} lladdr {mac} dev {self.device} nud permanent")


class Network:
    """`outside` is this process's own machine, where the callers and the outside server are."""

    def __init__(self) -> None:
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "start it through network.APART"
        self.outside = Machine("outside", 1, "switch")
        self.outside.ip("link add name switch type bridge")
        self.outside.plug_in()
        self.machines = [self.outside]
        self.holders: list[subprocess.Popen[bytes]] = []

    def add(self, name: str) -> Machine:
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        assert holder.stdout and holder.stdout.readline()
        self.holders.append(holder)
        launcher = ("nsenter", f"--target={holder.pid}", "--net")
        machine = Machine(name, len(self.machines) + 1, "wire", launcher)
        self.outside.ip(
            f"link add name {name} type veth peer name wire netns {holder.pid}",
            f"link set dev {name} master switch up",
        )
        machine.plug_in()
        for other in self.machines:
            join(machine, other)
        self.machines.append(machine)
        return machine


def cut(one: Machine, other: Machine) -> None:
    """Each sends the other's frames to nobody, so that neither gets an error or a reset."""
    one.direct(other, NOBODY)
    other.direct(one, NOBODY)


def join(one: Machine, other: Machine) -> None:
    one.direct(other, other.mac)
    other.direct(one, one.mac)


def is_silent(one: Machine, other: Machine) -> bool:
    """Whether a connection from one to a closed port of the other is not even refused."""
    knock = f"import socket; socket.create_connection(('{other.address}', 9), 1)"
    done = subprocess.run([*one.launcher, sys.executable, "-c", knock], capture_output=True, check=False)
    return b"TimeoutError" in done.stderr
