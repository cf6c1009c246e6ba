"""A hub under a name and over HTTPS, as web DIDs need, with a website and the ANP SDK beside it."""

import contextlib
import json
import ssl
import sys
import uuid

import httpx
import stock

from harness.hub import Hub
from harness.partner import Caller
from harness.upstream import Upstream, certificates

PYTHON = stock.CACHE / "anp/bin/python"
LOOPBACK = '["127.0.0.1", "::1"]'
AGENTS = """
[agents]
echo = { description = "Répète le message.", command = ["cat"] }
shell = { description = "Runs the message as a script.", command = ["sh"] }
open = { description = "Runs the message as a script, for anyone.", command = ["sh"], public = true }
"""


class Website(Upstream):
    """Serves `pages`: documents, or functions of the request that give a status and a document."""

    def __init__(self, made):
        super().__init__(made)
        self.pages = {}

    def answer(self, request):
        page = self.pages.get(request.path)
        return page(request) if callable(page) else (404 if page is None else 200, page)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


def path_of(did):
    return "/" + "/".join(did.split(":")[3:]) + "/did.json"


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


class World:
    def __init__(self, folder, made, site, sdk, stack):
        self.folder, self.made, self.site, self.sdk, self.stack = folder, made, site, sdk, stack
        self.http = httpx.Client(
            verify=ssl.create_default_context(cafile=made.ca), trust_env=False, timeout=60
        )

    def hub(self, config, path=""):
        """Its name includes its port, which is known only once it has started."""
        base = f"""
tls = {{ certificate = "{self.made.certificate}", key = "{self.made.key}" }}
ca_files = ["{self.made.ca}"]
allow_private = {LOOPBACK}
allow_private_untrusted = {LOOPBACK}
"""
        hub = Hub(self.folder / uuid.uuid4().hex[:8], base)
        self.stack.callback(hub.stop)
        hub.start()
        hub.url = f"https://localhost:{hub.port}{path}"
        hub.configure(f'public_url = "{hub.url}"\n{base}\n{config}')
        hub.cli("reload")
        return hub

    def get(self, url):
        return self.http.get(url).raise_for_status().json()

    def wba(self, hub):
        document = self.get(f"{hub.url}/.well-known/did.json")
        return next(did for did in document["alsoKnownAs"] if did.startswith("did:wba:"))

    def identity(self, hub=None, *agents):
        """A did:wba that the SDK made, published on the website: its files' stem, and its document."""
        stem = str(self.folder / uuid.uuid4().hex[:8])
        document = self.sdk.one("create", identity=stem, port=self.site.port)
        self.site.pages[path_of(document["id"])] = document
        if hub:
            hub.cli("partner", "admit", document["id"], "--agent", *agents)
        return stem, document

    def partner(self, hub, *agents):
        admitted = hub.admit(*agents)
        return Secure(self.http, hub.url, admitted.headers, admitted.keys)


class Secure(Caller):
    def __init__(self, http, *args):
        super().__init__(*args)
        self.http = http

    def post(self, path, body=b""):
        return self.http.send(self.request(path, body))


@contextlib.contextmanager
def world(needs, folder):
    stock.installed(needs, PYTHON)
    made = certificates(folder)
    with contextlib.ExitStack() as stack:
        site = stack.enter_context(Website(made))
        sdk = stack.enter_context(
            stock.running(PYTHON, stock.HERE / "clients/anp_sdk.py", SSL_CERT_FILE=str(made.ca))
        )
        yield World(folder, made, site, stock.Client(sdk), stack)


def over_anp(caller, agent, method, **params):
    return caller.post(f"/agents/{agent}/anp", json.dumps(rpc(method, **params)).encode())
