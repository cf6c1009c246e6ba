"""Confidential VMs for the tests, and a host that tampers with them.

The platform is simulated unless LAZARET_TEST_TEE names the one that this machine has.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness.keeper import prepared

HARDWARE = os.environ.get("LAZARET_TEST_TEE")
PLATFORMS = [HARDWARE] if HARDWARE else ["snp", "tdx"]
FIRMWARE = {"snp": "OVMF.amdsev.fd", "tdx": "OVMF.inteltdx.ms.fd"}
# The hub's knock and its nonce, and the nonce that comes back.
KNOCK, ECHO = 32, 16

# Stands where the hub looks for QEMU. Inside the hub's jail, it hands its arguments, files and
# channel to the test, and lasts for as long as the test's own QEMU does.
SHIM = """#!/usr/bin/python3 -I
import json, os, socket, sys
if not os.path.isdir("/machine"):
    os.execv({qemu!r}, [{qemu!r}, *sys.argv[1:]])
names = [name for name in os.listdir("/machine") if os.path.isfile("/machine/" + name)]
line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
line.connect({socket!r})
files = [os.open("/machine/" + name, os.O_RDONLY) for name in names]
socket.send_fds(line, [json.dumps([sys.argv[1:], names]).encode()], [3, *files])
os.close(3)
line.recv(1)
"""


def qemu() -> Path:
    return prepared().parent / "confidential/bin/qemu-system-x86_64"


def table(
    platform: str, program: Path | None = None, simulated: bool = not HARDWARE, whole: bool = False
) -> str:
    """`[confidential]`, and what it needs beside it. The operator's further tables come only if `whole`."""
    file = os.environ.get("LAZARET_TEST_CONFIG")
    more = Path(file).read_text() if file else ""
    keys = ("\n" + more).partition("\n[")[0]
    return f"""
[microvm]
kernel = "{prepared()}/kernel"

[confidential]
platform = "{platform}"
simulated = {json.dumps(simulated)}
emulation = {json.dumps(simulated)}
qemu = "{program or qemu()}"
firmware = "{qemu().parents[1]}/share/ovmf/{FIRMWARE[platform]}"
{more if whole else keys}
"""


def unchanged(frame: bytes) -> bytes:
    return frame


@dataclass
class Launch:
    """One VM in the host's hands: what it will be booted from, and then all that crossed its channel."""

    arguments: list[str]
    folder: Path
    change_challenge: Callable[[bytes], bytes] = unchanged
    change_proof: Callable[[bytes], bytes] = unchanged
    challenge: bytes = b""
    proof: bytes = b""
    # What each side sent after its one frame in clear.
    from_hub: bytearray = field(default_factory=bytearray)
    from_guest: bytearray = field(default_factory=bytearray)
    ended: threading.Event = field(default_factory=threading.Event)

    def replace(self, old: str, new: str) -> None:
        assert any(old in argument for argument in self.arguments), old
        self.arguments = [argument.replace(old, new) for argument in self.arguments]

    def value(self, option: str) -> str:
        return self.arguments[self.arguments.index(option) + 1]


class Host:
    """Runs each VM that a hub launches, after `tamper` has had its way."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.program = folder, folder / "bin/qemu-system-x86_64"
        self.launches: list[Launch] = []
        self.tamper: Callable[[Launch], object] = lambda _: None
        (folder / "share/qemu").mkdir(parents=True)
        self.program.parent.mkdir()
        self.program.write_text(SHIM.format(qemu=str(qemu()), socket=str(folder / "socket")))
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(folder / "socket"))
        self.listener.listen()
        for path in (folder, self.program.parent, self.program, folder / "socket"):
            path.chmod(0o777)
        threading.Thread(target=self.serve, daemon=True).start()

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def serve(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.run, args=(self.listener.accept()[0],), daemon=True).start()

    def run(self, line: socket.socket) -> None:
        said, (channel, *files), _, _ = socket.recv_fds(line, 1 << 16, 16)
        arguments, names = json.loads(said)
        launch = Launch(arguments, self.folder / str(len(self.launches)))
        launch.folder.mkdir()
        for name, file in zip(names, files, strict=True):
            with open(file, "rb") as source, (launch.folder / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        (launch.folder / "quoting").symlink_to("/var/run/tdx-qgs/qgs.socket")
        hub, (guest, theirs) = socket.socket(fileno=channel), socket.socketpair()
        launch.replace("/machine/", f"{launch.folder}/")
        launch.replace("socket,fd=3", f"socket,fd={theirs.fileno()}")
        self.tamper(launch)
        self.launches.append(launch)
        machine = subprocess.Popen([qemu(), *launch.arguments], pass_fds=[theirs.fileno()])
        theirs.close()

        def challenge(frame: bytes) -> bytes:
            launch.challenge = frame
            return launch.change_challenge(frame)

        def proof(frame: bytes) -> bytes:
            launch.proof = frame
            return launch.change_proof(frame)

        back = threading.Thread(target=relay, args=(guest, hub, ECHO, proof, launch.from_guest))
        back.start()
        relay(hub, guest, KNOCK, challenge, launch.from_hub)
        machine.kill()
        machine.wait()
        back.join()
        for end in (hub, guest, line):
            end.close()
        shutil.rmtree(launch.folder)
        launch.ended.set()


def relay(
    source: socket.socket,
    sink: socket.socket,
    opening: int,
    change: Callable[[bytes], bytes],
    rest: bytearray,
) -> None:
    with contextlib.suppress(OSError):
        sink.sendall(source.recv(opening, socket.MSG_WAITALL))
        if length := int.from_bytes(source.recv(4, socket.MSG_WAITALL), "little"):
            frame = change(source.recv(length, socket.MSG_WAITALL))
            sink.sendall(len(frame).to_bytes(4, "little") + frame)
        while chunk := source.recv(1 << 16):
            rest += chunk
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
