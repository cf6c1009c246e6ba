"""A browser on the operators' listener, without the pages: it keeps a cookie and a token."""

import contextlib
import json
import ssl
import subprocess
from collections.abc import Iterator
from http.cookies import SimpleCookie
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx

from harness.hub import Hub
from harness.partner import Json, server_events
from harness.peers import SCRIPTS, PeerError

CSRF = "lazaret-csrf"
ROLES = ("viewer", "auditor", "approver", "admin")
Headers = dict[str, str | None]
# Making a context takes longer than most requests do.
NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def fragment(link: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(link).fragment))


def on_socket(hub: Hub, method: str, path: str, body: object = None) -> httpx.Response:
    """A request to the operators' socket."""
    transport = httpx.HTTPTransport(uds=str(hub.folder / ".lazaret/operator.sock"), verify=NO_AUTHORITIES)
    with httpx.Client(transport=transport, trust_env=False, timeout=30) as client:
        return client.request(method, f"http://hub{path}", json=body)


def new_link(hub: Hub, *roles: str, name: str = "ada") -> str:
    invitation = {"name": name, "roles": roles or ["admin"]}
    return str(on_socket(hub, "POST", "/v1/console/links", invitation).raise_for_status().json()["link"])


class Console:
    """Shows the origin of `url`, and connects to `address` where that is somewhere else."""

    def __init__(self, url: str, address: str = "", ca: Path | None = None) -> None:
        parts = urlsplit(url)
        self.host, self.origin = parts.netloc, f"{parts.scheme}://{parts.netloc}"
        self.address, self.token = address or self.origin, ""
        self.cookies: dict[str, str] = {}
        context = ssl.create_default_context(cafile=ca) if ca else NO_AUTHORITIES
        limits = httpx.Limits(max_keepalive_connections=0)
        self.transport = httpx.HTTPTransport(verify=context, limits=limits)

    @property
    def cookie(self) -> str:
        return "; ".join(f"{name}={value}" for name, value in self.cookies.items())

    def open(self, method: str, path: str, body: object = None, **changed: str | None) -> httpx.Response:
        """A reply whose body is still to be read. A header that is `None` is left out."""
        origin = None if method in ("GET", "HEAD") else self.origin
        usual: Headers = {"host": self.host, "origin": origin, "cookie": self.cookie, "csrf": self.token}
        headers = {CSRF if name == "csrf" else name: it for name, it in (usual | changed).items() if it}
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        patience = {"timeout": httpx.Timeout(30).as_dict()}
        request = httpx.Request(
            method, self.address + path, content=content, headers=headers, extensions=patience
        )
        reply = self.transport.handle_request(request)
        reply.request = request
        for line in reply.headers.get_list("set-cookie"):
            for name, morsel in SimpleCookie(line).items():
                self.cookies[name] = morsel.value
                if morsel["max-age"] == "0":
                    del self.cookies[name]
        return reply

    def ask(self, method: str, path: str, body: object = None, **changed: str | None) -> httpx.Response:
        reply = self.open(method, path, body, **changed)
        reply.read()
        return reply

    def done(self, method: str, path: str, body: object = None) -> Any:
        reply = self.ask(method, path, body)
        assert reply.status_code == 200, f"{method} {path}: {reply.text}"
        return reply.json()

    def get(self, path: str) -> Any:
        return self.done("GET", path)

    def post(self, path: str, body: object = None) -> Any:
        return self.done("POST", path, body)

    def events(self, path: str, method: str = "GET", body: object = None) -> Iterator[Json]:
        reply = self.open(method, path, body)
        assert reply.headers["content-type"] == "text/event-stream", reply.read()
        return server_events(reply.iter_lines())

    def redeem(self, link: str, **changed: str | None) -> httpx.Response:
        reply = self.ask("POST", "/session", {"code": fragment(link)["code"]}, **changed)
        self.token = reply.json().get("token", self.token)
        return reply

    def is_signed_in(self) -> bool:
        status = self.ask("GET", "/v1/partners").status_code
        assert status in (200, 401), status
        return status == 200


def signed_in(hub: Hub, *roles: str, name: str = "ada", address: str = "", ca: Path | None = None) -> Console:
    """An admin, unless roles are given."""
    link = new_link(hub, *roles, name=name)
    console = Console(link, address, ca)
    console.redeem(link).raise_for_status()
    return console


@contextlib.contextmanager
def login_provider(callback: str, secret: str, accounts: Json) -> Iterator[str]:
    """The issuer of an oidc-provider, at which `login_hint` signs anybody in. Its clients are
    `confidential` and `public`, and `accounts` has each subject's claims."""
    command = ["node", str(SCRIPTS / "login-provider.mjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        assert node.stdin and node.stdout
        settings = {"callback": callback, "secret": secret, "accounts": accounts}
        print(json.dumps(settings), file=node.stdin, flush=True)
        if not (issuer := node.stdout.readline().strip()):
            raise PeerError("the provider did not start")
        yield issuer
