"""Who may use each route of the operator's API, what they can learn there, and what the log says."""

import base64
import json
import re
from urllib.parse import quote

import jsonschema
import pytest
import rdflib
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from harness.console import ROLES, Console, on_socket, signed_in
from harness.governed import ask, ended, pending, run, shell, start
from harness.hub import lazaret
from harness.keeper import PROCESS, Sandboxes
from harness.partner import Key, output, refusal

DECIDED = {
    "viewer auditor approver admin": """
        GET status metrics openapi.json agents agents/*/card partners partners/*/standing issuers credentials
        GET tasks tasks/* tasks/*/timeline tasks/*/effects usage approvals labels/* spending sandboxes
        GET sandboxes/*/checkpoints log/key submissions keys collateral replicas workers
    """,
    "auditor admin": "GET log/checkpoint log/bundle log/entries",
    "approver admin": """
        GET tasks/*/events tasks/*/receipt approvals/*
        POST approvals/*/approve approvals/*/reject
    """,
    "admin": """
        GET secrets console/sessions
        POST agents/*/run reload partners partners/revoke issuers issuers/revoke credentials/revoke
        POST tasks/*/undo submissions/*/stop secret-checks console/sign-out
        POST sandboxes sandboxes/*/checkpoints sandboxes/*/pause sandboxes/*/resume sandboxes/*/fork
        POST sandboxes/*/diff sandboxes/*/rollback sandboxes/*/kill sandboxes/*/archive
        PUT workers/*/state
        DELETE sandboxes/* sandboxes/*/checkpoints/*
    """,
    "": """
        GET sandboxes/*/files/* submissions/* submissions/*/archives/* submissions/*/granted
        GET keys/master collateral/export mcp/*/tools
        POST partners/erase tasks/*/replay tasks/*/erase labels/store/clear sandboxes/*/exec
        POST submissions/*/approve submissions/*/reject submissions/*/release keys/rotate keys/withdraw
        POST collateral collateral/fetch collateral/forget join-tokens backup backup-with-keys console/links
        PUT sandboxes/*/files/* secrets/* keys/master
        DELETE secrets/*
    """,
}
EXPECTED = {
    (method, f"/v1/{path}"): roles.split()
    for roles, lines in DECIDED.items()
    for method, *paths in map(str.split, lines.strip().splitlines())
    for path in paths
}
FORBIDDEN = (403, "role_forbids")
ASKS = '"* API/*", { rule = "POST API/pay", effect = "financial", ask = true }'


def question(**asked):
    return f"?q={quote(json.dumps(asked))}"


def test_every_route_has_been_decided():
    documented = {
        (method.upper(), re.sub(r"\{\w+\}", "*", path)): operation["x-roles"]
        for path, item in json.loads(lazaret("openapi").stdout)["paths"].items()
        for method, operation in item.items()
    }
    assert documented == EXPECTED


@pytest.mark.parametrize("role", [None, *ROLES])
def test_every_route_is_held_to_its_roles(hub, role):
    console = signed_in(hub, role or "admin")
    console = console if role else Console(console.origin)
    for (method, pattern), roles in EXPECTED.items():
        path = pattern.replace("*", "absent")
        # It is not JSON, so that a route which lets it in does nothing.
        reply = console.ask(method, path, None if method == "GET" else b"[")
        if role in roles:
            assert reply.status_code not in (401, 403, 405) and "lists the routes" not in reply.text, path
        else:
            assert refusal(reply) == (FORBIDDEN if role else (401, "not_signed_in")), path
        if method == "GET":
            assert console.ask("HEAD", path).status_code == reply.status_code, path


def test_no_other_spelling_or_header_gets_round_a_role(hub):
    viewer = signed_in(hub, "viewer")
    for path in ("/v1/secrets/", "//v1/secrets", "/v1/%73ecrets", "/V1/secrets", "/v1/status/%2e%2e/secrets"):
        assert viewer.ask("GET", path).status_code in (403, 404), path
    reply = viewer.ask("GET", "/v1/partners", **{"x-http-method-override": "POST"})
    assert isinstance(reply.json(), list)


def test_roles_add_up(hub):
    both = signed_in(hub, "auditor", "approver")
    paths = ("/v1/log/entries", "/v1/approvals/absent", "/v1/secrets")
    assert [both.ask("GET", path).status_code for path in paths] == [200, 404, 403]


def readable(text):
    """With whatever it holds in base64."""
    runs = re.findall(r"[\w+/-]{16,}", text, re.ASCII)
    decoded = (base64.urlsafe_b64decode(run[: len(run) // 4 * 4]) for run in runs)
    return text + b" ".join(decoded).decode(errors="replace")


def test_a_viewer_and_an_auditor_find_no_payload(governed):
    more = 'record = true\nenv.SETTING = "okapi-env"\nsecrets.TOKEN = { secret = "s", hosts = ["API"] }'
    hub, alice, _ = governed(shell("a", more, ASKS) + PROCESS.keeper("k"))
    hub.cli("secret", "set", "s", stdin="okapi-secret")
    request = "-H 'x-note: okapi-header' -H \"Idempotency-Key: okapi-key-$$$n\" -d okapi-body"
    script = f"""# okapi-message
        echo okapi-output; echo okapi-file > /out/report; echo okapi-stderr >&2
        n=1; get '/write?okapi-query' {request} -H "Authorization: $TOKEN"
        n=2; get '/pay?okapi-query' {request}
    """
    metadata = {"note": "okapi-metadata"}
    done, waiting = (start(alice, "a", script, metadata=metadata) for _ in range(2))
    [spent], [held] = pending(hub, done), pending(hub, waiting)
    hub.cli("approval", "approve", spent["id"])
    assert "okapi-output" in output(ended(alice, "a", done))
    failed = run(alice, "a", "curl -s 'http://denied.invalid/?okapi-denied'; echo okapi-stderr >&2; exit 3")
    kept, sandboxes = alice.send("k", "echo okapi-kept > /tmp/note"), Sandboxes(hub)
    [sandbox] = [one["name"] for one in sandboxes("list") if one["agent"] == "k"]
    hub.cli("sandbox", "exec", sandbox, "--", "sh", "-c", "cat; echo okapi-exec", stdin="okapi-stdin")
    sandboxes("checkpoint", sandbox)
    hub.cli("run", "a", "echo okapi-run")

    tasks = [one["id"] for one in ask(hub, "task", "list")]
    assert {task["id"] for task in (done, waiting, failed, kept)} < set(tasks)
    names = {
        "tasks": tasks,
        "approvals": [spent["id"], held["id"]],
        "agents": ["a", "k"],
        "partners": ["alice"],
        "sandboxes": [sandbox],
        "labels": ["store", "sandbox", "task", "context"],
    }
    paths = [
        "/v1/approvals?all=true",
        "/v1/spending?since=2020-01-01",
        f"/v1/log/bundle{question(deep=True)}",
    ]
    for method, pattern in EXPECTED:
        if method == "GET":
            paths += {pattern.replace("*", name) for name in names.get(pattern.split("/")[2], ["absent"])}

    def found(role):
        console = signed_in(hub, role)
        # The stream of a task that waits does not end.
        endless = [f"/v1/tasks/{task['id']}/events" for task in (waiting, kept) if role == "approver"]
        ending = [path for path in paths if path not in endless]
        return readable(" ".join(console.ask("GET", path).text for path in ending))

    salts = [task["metadata"]["urn:lazaret:provenance:v1"]["salt"] for task in (done, failed)]
    for role in ("viewer", "auditor"):
        text = found(role)
        assert held["id"] in text and sandbox in text and "/pay" in text
        assert re.findall(r"okapi-\w+", text) == []
        assert not [salt for salt in salts if salt in text]
    # The same search finds them for a role that may read them.
    text = found("approver")
    seen = set(re.findall(r"okapi-(\w+)", text))
    assert seen >= {"message", "output", "header", "query", "body"} and salts[0] in text
    assert not seen & {"secret", "env", "exec", "stdin"}


def test_the_log_says_who_did_what_and_who_was_refused(governed):
    hub, alice, api = governed(shell("a", egress=ASKS))
    task = start(alice, "a", "try /pay -d 5")
    [held] = pending(hub, task)
    path, stranger = f"/v1/approvals/{held['id']}", Key().did
    vic, ann = signed_in(hub, "viewer", name='vic "\\ <b>\n'), signed_in(hub, "approver", name="ann")
    ada = signed_in(hub)
    vic.get("/v1/approvals")
    assert refusal(vic.ask("GET", f"{path}?private")) == FORBIDDEN
    assert refusal(vic.ask("POST", f"{path}/approve")) == FORBIDDEN and api.seen == []
    assert Console(ada.origin).ask("POST", f"{path}/approve").status_code == 401
    ann.get(path)
    ann.post(f"{path}/approve")
    assert output(ended(alice, "a", task)) == "200 \n"
    ada.post("/v1/partners", {"terms": {"did": stranger, "agents": ["a"], "expires_in": 60}})
    on_socket(hub, "POST", "/v1/partners/revoke", stranger).raise_for_status()
    ann.done("DELETE", "/session")
    hub.cli("console", "sign-out", "ada")

    log = hub.log()
    asked = [one for one in log if one["kind"] == "operator"]
    theirs = [one for one in asked if "operator" in one]
    assert [(it["operator"]["name"][:3], it["method"], it["path"], it.get("verdict")) for it in theirs] == [
        ("vic", "GET", path, "deny"),
        ("vic", "POST", f"{path}/approve", "deny"),
        ("ann", "GET", path, None),
        ("ann", "POST", f"{path}/approve", None),
        ("ada", "POST", "/v1/partners", None),
    ]
    assert {one["user"] for one in theirs} == {None} and isinstance(asked[-1]["user"], int)
    [approved] = [one for one in log if one["kind"] == "approval" and one["state"] == "approved"]
    assert log.index(theirs[3]) < log.index(approved)
    sign_ins = [(one["operator"]["roles"], one["verdict"]) for one in log if one["kind"] == "sign_in"]
    assert sign_ins == [([role], "allow") for role in ("viewer", "approver", "admin")]
    links = [one["operator"]["roles"] for one in log if one["kind"] == "console_link"]
    assert links == [roles for roles, _ in sign_ins]
    assert [one["operator"]["name"] for one in log if one["kind"] == "sign_out"] == ["ann", "ada"]
    assert len(ask(hub, "log", "query", "--kind", "operator", "--verdict", "deny")) == 2

    assert len(rdflib.Graph().parse(data=hub.cli("log", "export", "--format", "prov").stdout)) > 0
    lines = hub.cli("log", "export", "--format", "ocsf").stdout.splitlines()
    events = {event["metadata"]["uid"]: event for event in map(json.loads, lines)}
    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.5.0"))
    for entry in (one for one in log if "operator" in one):
        event = events[entry["hash"]]
        name = schemas.lookup_class_name_from_uid(event["class_uid"])
        jsonschema.Draft202012Validator(schemas.get_class_schema(name, ["security_control"])).validate(event)
        assert (event.get("user") or event["actor"]["user"]).get("name") == entry["operator"]["name"]
        assert (event.get("action_id") == 2) == (entry.get("verdict") == "deny")


def test_the_console_runs_an_agent_only_as_it_is_in_force(governed):
    hook = '[hooks.judge]\non = ["config_change"]\ncommand = ["./judge"]\n'
    judge = """#!/bin/sh\ncat >/dev/null; echo '{"verdict": "deny"}'"""
    hub, _, _ = governed(shell("a", 'env.RULES = "in-force"') + hook, files={"judge": judge})
    hub.configure(hub.config.replace("in-force", "denied-edit"))
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "echo $RULES"}]}
    told = json.dumps(list(signed_in(hub, "admin").events("/v1/agents/a/run", "POST", message)))
    assert "denied-edit" not in told and "in-force" in told


def test_only_who_may_read_a_request_hears_what_a_hook_found_in_it(governed):
    hook = '[hooks.judge]\non = ["before_action"]\ncommand = ["./judge"]\n'
    judge = """#!/bin/sh\ncat >/dev/null; echo '{"verdict": "ask", "reason": "it has 4111-1111"}'"""
    hub, alice, _ = governed(shell("a") + hook, files={"judge": judge})
    [held] = pending(hub, start(alice, "a", "try /pay -d 4111-1111 -H 'Baggage: a=1'"))
    approver, auditor = signed_in(hub, "approver"), signed_in(hub, "auditor")
    assert "4111-1111" in json.dumps(approver.get("/v1/approvals"))
    for path in ("/v1/approvals", "/v1/log/entries"):
        assert "4111-1111" not in json.dumps(auditor.get(path))
    assert approver.get(f"/v1/approvals/{held['id']}")["volatile"] == ["baggage"]
