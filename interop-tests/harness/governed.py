"""A shell agent whose actions are governed, the server that it acts on, and its operator."""

import json
import socket
import threading
import time
from typing import Any

from harness.hub import Hub, eventually
from harness.partner import Caller, Json, state
from harness.upstream import Certificates, Seen, Upstream

# `try PATH [CURL_ARGUMENT]...` prints the status and the broker's code. `get` prints the body.
TOOLS = """
get() { path=$1; shift; curl -s "$API$path" "$@"; }
try() { get "$@" -o /dev/null -w '%{http_code} %header{lazaret-code}%header{lazaret-replayed}\\n'; }
"""
# `give_up PROGRAM…` ends a program once the server's `cue` is set, and prints its status.
GIVE_UP = 'give_up() { "$@" & curl -so /dev/null "$API/cue"; kill $!; wait $!; echo $?; }\n'


class Api(Upstream):
    """Numbers its replies. `/gate…` waits for `open`, `/status/N` answers N, and `/drop` not at all."""

    def __init__(self, tls: Certificates | None = None) -> None:
        self.cue = threading.Event()
        super().__init__(tls)

    def answer(self, request: Seen) -> tuple[int, object]:
        number = len(self.seen)
        if request.path == "/drop":
            raise ConnectionAbortedError
        if request.path == "/cue":
            self.cue.wait(120)
        if request.path.startswith("/gate"):
            self.open.wait(120)
        status = int(request.path.split("/")[2]) if request.path.startswith("/status/") else 200
        return status, {"id": number, "path": request.path}

    def handle_error(self, *_: object) -> None:
        """Connections are broken on purpose here."""

    def sent(self, method: str = "POST") -> list[str]:
        """The path and body of each request with this method."""
        return [f"{one.path} {one.body.decode()}".strip() for one in self.seen if one.method == method]


def shell(name: str, more: str = "", egress: str = '"* API/*"') -> str:
    head = f'[agents.{name}]\ndescription = "Runs the message."\ncommand = ["sh"]\nenv.API = "API"'
    return f"\n{head}\negress = [{egress}]\n{more}\n"


def address(bound: socket.socket) -> str:
    return f"127.0.0.1:{bound.getsockname()[1]}"


def pointed_at(api: Upstream, config: str, *others: Upstream | socket.socket) -> str:
    """A configuration with the server's URL for each `API` that starts a string or a rule's URL."""
    for before in ('"', " ", "'"):
        config = config.replace(f"{before}API", f"{before}{api.url}")
    sockets = [one if isinstance(one, socket.socket) else one.socket for one in (api, *others)]
    return f"allow_private = {json.dumps([address(one) for one in sockets])}\n{config}"


def start(caller: Caller, agent: str, script: str, **members: Any) -> Json:
    return caller.send(agent, TOOLS + script, wait=False, **members)


def run(caller: Caller, agent: str, script: str, **members: Any) -> Json:
    return caller.send(agent, TOOLS + script, **members)


def now(caller: Caller, agent: str, task: Json) -> Json:
    return caller.result(agent, "GetTask", id=task["id"])


def ended(caller: Caller, agent: str, task: Json) -> Json:
    eventually(lambda: state(now(caller, agent, task)) not in ("SUBMITTED", "WORKING"))
    return now(caller, agent, task)


def settled(caller: Caller, task: Json) -> Json:
    """The same for a task of the agent `a`, with the patience that an emulated machine needs."""
    deadline = time.monotonic() + 400
    while state(task := caller.result("a", "GetTask", id=task["id"])) in ("SUBMITTED", "WORKING"):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return task


def ask(hub: Hub, *args: object) -> Any:
    return json.loads(hub.cli("--json", *args).stdout)


def pending(hub: Hub, task: Json | None = None, count: int = 1) -> list[Json]:
    """Waits for that many approvals to be pending."""

    def found() -> list[Json]:
        theirs = [one for one in ask(hub, "approval", "list") if one["task"] == (task and task["id"])]
        return theirs if len(theirs) == count else []

    return eventually(found)


def codes(hub: Hub, task: Json) -> list[str]:
    """What the log says of each action that a task tried."""
    return [entry["code"] for entry in hub.log(kind="egress", task=task["id"])]
