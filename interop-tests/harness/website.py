"""A partner's own web site, and the issuer whose documents it serves."""

import json
import uuid
from pathlib import Path

from harness.hub import Hub
from harness.partner import Caller, Json, Key, new_key, presenting, refusal
from harness.upstream import Certificates, Seen, Upstream

LOOPBACK = 'allow_private_untrusted = ["127.0.0.1", "::1"]'


class Website(Upstream):
    """A page is JSON, bytes, a file, a status, or a string to redirect to."""

    def __init__(self, made: Certificates) -> None:
        super().__init__(made)
        self.ca = made.ca
        self.pages: dict[str, object] = {}
        self.open.set()

    def answer(self, request: Seen) -> tuple[int, object]:
        self.open.wait(60)
        page = self.pages.get(request.path, 404)
        if isinstance(page, int):
            return page, None
        return 302 if isinstance(page, str) else 200, page.read_bytes() if isinstance(page, Path) else page

    def new_did(self) -> tuple[str, str]:
        """A did:web that nobody has, and the path of its document."""
        name = uuid.uuid4().hex
        return f"did:web:localhost%3A{self.port}:{name}", f"/{name}/did.json"

    def fetches(self, path: str) -> int:
        return sum(request.path == path for request in self.seen)


def attempt(caller: Caller, agent: str = "echo") -> str:
    """`admitted`, or the code of the refusal."""
    response = caller.rpc(agent, "ListTasks")
    return "admitted" if "result" in response.json() else refusal(response)[1]


class Member(Caller):
    """Somebody with a key, who holds and issues credentials with `lazaret` alone.

    Given a site, it has a did:web. Its status list is on `lists`.
    """

    def __init__(self, hub: Hub, lists: Website, site: Website | None = None) -> None:
        self.hub, self.lists, self.name = hub, lists, uuid.uuid4().hex
        self.key_file = hub.folder / f"{self.name}.pem"
        self.did = new_key(self.key_file)
        self.key, self.file = Key(self.key_file), Path()
        self.list_file, self.list_path = hub.folder / f"{self.name}.list", f"/{self.name}.list"
        if site:
            made = hub.cli("id", "document", self.key_file, f"localhost:{site.port}/{self.name}")
            self.document: Json = json.loads(made.stdout)
            self.did, self.document_path = self.document["id"], f"/{self.name}/did.json"
            self.key.id, site.pages[self.document_path] = f"{self.did}#key-1", self.document
        super().__init__(hub.url, {}, [self.key])

    def hold(self, text: str) -> "Member":
        self.file = self.hub.write(f"{uuid.uuid4().hex}.credential", text)
        self.headers = presenting(json.loads(text) if text[0] in "[{" else text.strip())
        return self

    @property
    def flags(self) -> tuple[object, ...]:
        return "--key", self.key_file, "--credential", self.file

    @property
    def credential_id(self) -> str:
        shown = self.hub.cli("credential", "inspect", self.file, "--json").stdout
        return str(json.loads(shown)["links"][-1]["id"])

    def issue(
        self, holder: "Member", *options: object, agents: tuple[str, ...] = ("echo", "shell")
    ) -> "Member":
        """Passes on its own credential if it holds one, and else issues a first."""
        if not self.list_file.exists():
            where = "--url", self.lists.url + self.list_path, "--key", self.key_file, "--issuer", self.did
            self.hub.cli("status-list", "new", self.list_file, *where)
            self.lists.pages[self.list_path] = self.list_file
        source = ("--from", self.file) if self.headers else ("--issuer", self.did, "--hub", self.hub.did)
        signing = "--key", self.key_file, "--status-list", self.list_file
        issued = self.hub.cli(
            "credential", "issue", holder.did, *signing, *source, *options, "--agent", *agents
        )
        return holder.hold(issued.stdout)

    def revoke(self, credential: object) -> None:
        self.hub.cli("status-list", "revoke", self.list_file, credential, "--key", self.key_file)

    def bearer(self) -> Caller:
        return Caller(self.url, {"authorization": f"Bearer {self.post('/token').json()['access_token']}"})
