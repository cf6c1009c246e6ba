"""The official SDKs' clients and servers, each in a process of its own.

A client is started as `PROGRAM AGENT_URL BINDING`, with any bearer token in `TOKEN` and the keys
that sign cards in `JWKS`. For each line `{"method", "params"}` it prints a line `{"result"}` for
each thing that the SDK returned, and then `{}`, or `{"error", "message"}` with the JSON-RPC code of
the error that the SDK raised. So one test serves every SDK, and the SDK does all the talking.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from harness.hub import BINARY, CHECKOUT
from harness.partner import HTTP

HERE = CHECKOUT / "interop-tests"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lazaret"
PYTHON_0_3 = CACHE / "a2a-0.3/bin/python"
RUST_CLIENT = Path(os.environ.get("LAZARET_RUST_CLIENT", CHECKOUT / "target/debug/lazaret-rust-client"))
CLIENTS = {
    "python": [Path(sys.executable), HERE / "clients/python_1.py"],
    "python-0.3": [PYTHON_0_3, HERE / "clients/python_0_3.py"],
    "js": ["node", HERE / "js/client.mjs"],
    "rust": [RUST_CLIENT],
}
SERVERS = {"1.x": (Path(sys.executable), "sdk_1.py"), "0.3": (PYTHON_0_3, "sdk_0_3.py")}


class Raised(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


class Client:
    def __init__(self, process):
        self.process = process

    def events(self, method, **params):
        print(json.dumps({"method": method, "params": params}), file=self.process.stdin, flush=True)
        while True:
            line = self.process.stdout.readline()
            assert line, "the client has exited"
            reply = json.loads(line)
            if "error" in reply:
                raise Raised(reply["error"], reply["message"])
            if not reply:
                return
            yield reply["result"]

    def all(self, method, **params):
        return list(self.events(method, **params))

    def one(self, method, **params):
        [result] = self.all(method, **params)
        return result

    def error(self, method, **params):
        try:
            results = self.all(method, **params)
        except Raised as raised:
            return raised.code
        raise AssertionError(f"{method} succeeded: {results}")


@contextlib.contextmanager
def running(*command, **variables):
    """The environment holds no proxy, token or port but those given."""
    environment = {"PATH": os.environ["PATH"], "PYTHONDONTWRITEBYTECODE": "1", **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def installed(needs, program):
    needs(isinstance(program, str) or program.exists(), f"{program}, which interop-tests/run makes")


@contextlib.contextmanager
def client(needs, sdk, url, binding="JSONRPC", **variables):
    installed(needs, CLIENTS[sdk][0])
    with running(*CLIENTS[sdk], url, binding, **variables) as process:
        yield Client(process)


def credentials(hub, partner):
    """The variables for a client that calls the hub directly."""
    token = hub.cli("token", hub.url, *partner.flags).stdout.strip()
    return {"TOKEN": token, "JWKS": HTTP.get(f"{hub.url}/.well-known/jwks.json").text}


@contextlib.contextmanager
def connected(url, partner, *options):
    """The URL of a `lazaret connect` to `url`."""
    command = [BINARY, "connect", url, *partner.flags, "--listen", "127.0.0.1:0", "--json", *options]
    with running(*command) as process:
        yield json.loads(process.stdout.readline())["url"].rstrip("/")


@contextlib.contextmanager
def server(needs, sdk, *options):
    """The URL of an agent that runs outside the hub."""
    python, script = SERVERS[sdk]
    installed(needs, python)
    with running(python, HERE / "agents" / script, *options) as process:
        url = process.stdout.readline().strip()
        assert HTTP.get(f"{url}.well-known/agent-card.json").is_success
        yield url


def sandboxed(needs, sdk, *options):
    """The lines of configuration that run the same agent in a sandbox."""
    python, script = SERVERS[sdk]
    installed(needs, python)
    mounts = {str(python.parents[1]), sys.base_prefix} - {"/usr"}
    return f"""
description = "Plays a part."
protocol = "a2a"
command = {json.dumps([str(python), f"/agent/{script}", *options])}
files = "{HERE / "agents"}"
mounts = {json.dumps(sorted(mounts))}
sandbox_per = "caller"
pool = 0
"""


def text(parts):
    return "".join(part.get("text", "") for part in parts)
