"""The OpenAPI document is valid, true of real replies, and covers what the console's pages ask for."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openapi_spec_validator
import pytest

from harness.attesting import Exchange
from harness.console import on_socket, signed_in
from harness.governed import ended, pending, shell, start
from harness.hub import CHECKOUT, TRIAL, lazaret
from harness.keeper import PROCESS
from harness.partner import Key, message, server_events

ASKS = '{ rule = "POST API/pay", effect = "financial", ask = true }'


@pytest.fixture(scope="module")
def document():
    return json.loads(lazaret("openapi").stdout)


def operations(document):
    return [(path, method, it) for path, item in document["paths"].items() for method, it in item.items()]


def test_it_is_valid_openapi(document):
    openapi_spec_validator.validate(document)


def test_every_route_names_a_command_that_exists(document):
    def flags_are_known(command):
        words = command.split()[1:]
        said = lazaret(*(word for word in words if word[0] != "-"), "--help").stdout
        return all(word in said for word in words)

    commands = sorted({operation["x-command"] for *_, operation in operations(document)})
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(flags_are_known, commands))


def test_the_pages_ask_only_for_routes_that_a_role_may_use(document):
    usable = [path for path, _, operation in operations(document) if operation["x-roles"]]
    scripts = " ".join(path.read_text() for path in (CHECKOUT / "hub/src/console/page").rglob("*.js"))
    used = set(re.findall(r"/v1/[\w./*-]+", re.sub(r"\$\{[^{}]*\}", "*", scripts)))
    assert used
    for path in used:
        pattern = re.escape(path).replace(r"\*", "[^/]*")
        assert any(re.fullmatch(pattern, re.sub(r"\{\w+\}", "*", it)) for it in usable) or any(
            re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", it), path) for it in usable
        ), path


def test_real_requests_and_replies_fit_their_schemas(document, governed):
    label = '[labels.pii]\nsources = ["GET API/private"]\ncallers = ["alice"]\n'
    guarded = shell("guarded", 'attestation = "trial"')
    hub, alice, _ = governed(
        label + shell("a", egress=f'"* API/*", {ASKS}') + guarded + PROCESS.keeper("k") + TRIAL
    )
    hub.cli("secret", "set", "s", stdin="value")
    Exchange(hub, alice).attested()
    signed_in(hub)
    checked = set()

    def fits(value, content):
        [schema] = [one["schema"] for one in content.values()]
        jsonschema.Draft202012Validator({**schema, "components": document["components"]}).validate(value)

    def call(line, body=None, query="", **names):
        method, path = line.split()
        operation = document["paths"][f"/v1/{path}"][method.lower()]
        if body is not None:
            fits(body, operation["requestBody"]["content"])
        reply = on_socket(hub, method, f"/v1/{path.format(**names)}{query}", body)
        assert reply.status_code == 200, (line, reply.text)
        checked.add((f"/v1/{path}", method.lower()))
        content = operation["responses"]["200"]["content"]
        if "*/*" in content:
            return None
        assert list(content) == [reply.headers["content-type"]], line
        values = list(server_events(reply.iter_lines())) if "text/event-stream" in content else [reply.json()]
        for value in values:
            fits(value, content)
        return values[0]

    task = start(alice, "a", "try /pay -d 1; try /pay -d 2; try /private")
    for answer in ("approve", "reject"):
        [held] = pending(hub, task)
        call("GET approvals/{id}", id=held["id"])
        call(f"POST approvals/{{id}}/{answer}", {"note": "seen"}, id=held["id"])
    ended(alice, "a", task)
    for path in ("", "/timeline", "/events", "/effects", "/receipt"):
        call(f"GET tasks/{{id}}{path}", id=task["id"])
    call("POST agents/{name}/run", message("echo out; echo err >&2; curl -s denied.invalid"), name="a")

    name = call("POST sandboxes", {"agent": "k"})["sandbox"]["name"]
    number = call("POST sandboxes/{name}/checkpoints", name=name)["checkpoint"]
    call("POST sandboxes/{name}/exec", {"command": ["sh", "-c", "echo a > /tmp/a; echo b"]}, name=name)
    call("POST sandboxes/{name}/diff", {"from": number}, name=name)
    call("GET sandboxes/{name}/checkpoints", name=name)
    for action in ("rollback", "pause", "resume", "kill"):
        call(f"POST sandboxes/{{name}}/{action}", name=name)

    terms = {"did": Key().did, "name": "bob", "agents": ["a"], "expires_in": 600, "quota": "5/d"}
    credential = call("POST partners", {"terms": terms})
    call("POST credentials/revoke", {"id": credential["id"]})
    call("POST issuers", terms | {"did": (issuer := Key().did), "name": "ivy"})
    call("POST issuers/revoke", issuer)
    call("POST partners/revoke", terms["did"])
    for partner in ("alice", "bob", "ivy"):
        call("GET partners/{partner}/standing", partner=partner)
    call("GET agents/{name}/card", name="a")
    call("GET labels/{kind}", kind="task")
    call("GET spending", query="?since=2020-01-01")
    call("GET approvals", query="?all=true")
    call("POST console/links", {"name": "ann", "roles": ["approver"]})
    for path, method, operation in operations(document):
        if method == "get" and operation["x-roles"] and "{" not in path and (path, method) not in checked:
            call(f"GET {path.removeprefix('/v1/')}")
    call("DELETE sandboxes/{name}", name=name)
    call("POST tasks/{id}/erase", id=task["id"])
    for path in ("reload", "secret-checks", "console/sign-out"):
        call(f"POST {path}")
    assert call("GET openapi.json") == document and len(checked) > 50

    refused = document["components"]["responses"]["Refusal"]["content"]
    for method, path in (
        ("GET", "absent"),
        ("GET", "tasks/absent"),
        ("GET", "usage?a"),
        ("POST", "partners"),
    ):
        fits(on_socket(hub, method, f"/v1/{path}").json(), refused)


@pytest.mark.parametrize(
    "method, path", [("GET", "labels/absent"), ("PATCH", "status"), ("GET", "tasks/%ff")]
)
def test_a_wrong_path_or_method_is_refused_in_the_documented_form(hub, method, path):
    reply = on_socket(hub, method, f"/v1/{path}")
    assert reply.is_client_error and reply.headers.get("content-type") == "application/json", reply.text
    assert reply.json()["error"]["details"][0]["metadata"]["code"]
