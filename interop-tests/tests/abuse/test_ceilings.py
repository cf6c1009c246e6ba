"""Limits that ordinary use stays far below: the refusal at each, and that the hub goes on serving."""

import base64
import collections
import time

import httpx
import pytest
from bare_http import head
from google.rpc import error_details_pb2, status_pb2

from harness import puppet
from harness.bindings import SERVICE
from harness.console import NO_AUTHORITIES, on_socket
from harness.delegating import delegator, receipt
from harness.governed import TOOLS, Api, now, pointed_at, run, shell
from harness.images import layer
from harness.partner import HTTP, Caller, envelope, message, output, presenting, refusal, state
from harness.stored import sql
from harness.submitting import MANIFEST, PROFILES, Owner
from harness.website import Member, attempt

ASK = puppet.steps({"state": "INPUT_REQUIRED"})
PATIENT = 'limits.timeout = "30m"'


@pytest.fixture(scope="module")
def api():
    with Api() as server:
        yield server


@pytest.fixture(scope="module")
def hub(capped, api):
    hub = capped(pointed_at(api, 'submissions = { quota = "10kB", names = 1 }'))
    writer = shell("writer", PATIENT).replace("API/", f"{api.url}/").replace('"API"', f'"{api.url}"')
    asker = puppet.sandboxed("asker", 'sandbox_per = "caller"')
    hub.configure(hub.config + PROFILES + writer + asker + delegator("parent", "asker", more=PATIENT))
    hub.cli("reload")
    return hub


def completed(caller, agent, script):
    """Runs a task that may take longer than one request is given."""
    task = caller.send(agent, script, wait=False)
    while state(task := now(caller, agent, task)) in ("SUBMITTED", "WORKING"):
        time.sleep(0.5)
    assert state(task) == "COMPLETED", task
    return task


def test_a_compressed_grpc_request_is_unimplemented(hub, alice):
    caller = alice.changed({"content-type": "application/grpc", "grpc-encoding": "gzip"})
    said = caller.post(f"/agents/echo/{SERVICE}/ListTasks", b"\1" + bytes(4)).headers
    status = status_pb2.Status.FromString(base64.b64decode(said["grpc-status-details-bin"] + "=="))
    code = error_details_pb2.ErrorInfo.FromString(status.details[0].value).metadata["code"]
    assert (said["grpc-status"], code) == ("12", "compressed_request") and hub.serves()


def test_a_tasks_messages_are_weighed_together_and_it_outlives_a_refusal(hub):
    def weighing(mebibytes):
        """An empty object in a list counts for 705 bytes."""
        return [{"data": [{}] * ((mebibytes << 20) // 705)}]

    alice = hub.admit("asker").bearer()
    task = alice.send("asker", parts=weighing(4), **ASK)["id"]
    refused = alice.rpc("asker", "SendMessage", message=message(taskId=task, parts=weighing(126)))
    assert refusal(refused) == (413, "history_too_large")
    assert state(alice.send("asker", taskId=task)) == "COMPLETED" and hub.serves()


def test_a_partners_archives_and_names_have_a_quota_of_its_own(hub):
    first, second = Owner(hub), Owner(hub)
    assert refusal(first.upload(layer({"large": bytes(10_000)}))) == (403, "submission_quota")
    assert first.upload().status_code == 200
    other = MANIFEST | {"name": "other"}
    assert refusal(first.upload(manifest=other)) == (403, "submission_quota")
    assert second.upload(manifest=other).status_code == 200 and hub.serves()


@pytest.mark.long
@pytest.mark.parametrize("most", [250, 10_000])
def test_only_so_many_credentials_are_lodged(hub, site, most):
    issuer, first, last, late = (Member(hub, site) for _ in range(4))
    hub.cli("issuer", "trust", issuer.did, "--agent", "echo", "--depth", 1)
    giver = issuer.issue(Member(hub, site), "--depth", 1, agents=("echo",)) if most == 250 else issuer
    for holder in first, last, late:
        giver.issue(holder, agents=("echo",))
    assert first.post("/credential").status_code == 200
    # Copies of that row leave one place, which spares the test thousands of signatures.
    sql(
        hub,
        f"""WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {most - 2})
        INSERT INTO lodged SELECT holder || n, partner, first_id, expires_at, ''
        FROM lodged, copies WHERE holder = '{first.did}'""",
    )
    assert last.post("/credential").status_code == 200
    refused = late.post("/credential")
    assert refusal(refused) == (429, "too_many_lodged") and int(refused.headers["retry-after"]) > 0
    assert attempt(Caller(hub.url, keys=late.keys)) == "credential_required"
    assert attempt(late) == "admitted" and hub.serves()


@pytest.mark.long
def test_an_operators_body_is_read_only_so_far(hub):
    door = httpx.HTTPTransport(uds=str(hub.folder / ".lazaret/operator.sock"), verify=NO_AUTHORITIES)
    with httpx.Client(transport=door, trust_env=False, timeout=60) as client:
        # In pieces, because httpx copies all that is left of one after each write.
        full = [b"x" * (64 << 10)] * 2048
        replies = [client.post("http://hub/v1/partners", content=body) for body in (full, [*full, b"x"])]
    assert [refusal(reply) for reply in replies] == [(400, "invalid_params"), (400, "unreadable_body")]
    assert on_socket(hub, "GET", "/v1/partners").status_code == 200 and hub.serves()


@pytest.mark.long
def test_json_ld_proofs_that_come_faster_than_they_are_checked_are_turned_away(hub, alice, connect):
    slow = alice.credential | {"proof": alice.credential["proof"] | {"cryptosuite": "eddsa-rdfc-2022"}}
    slow["credentialSubject"] = slow["credentialSubject"] | {"name": [f"n{n}" for n in range(500)]}
    stranger = Caller(hub.url, presenting(slow))
    request = stranger.request("/agents/echo/", envelope("ListTasks", {}))
    # Each lacks its last byte, so that all can arrive at once.
    wires = [connect(hub, head(request) + request.content[:-1]) for _ in range(200)]
    for wire in wires:
        wire.socket.sendall(request.content[-1:])
    assert hub.serves()
    replies = [wire.reply() for wire in wires]
    counts = collections.Counter((*refusal(it), "retry-after" in it.headers) for it in replies)
    checked, turned_away = (401, "invalid_proof", False), (503, "too_many_checks", True)
    assert counts.keys() == {checked, turned_away} and counts[checked] >= 64
    assert attempt(stranger) == "invalid_proof"


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_task_makes_10_000_writes_and_can_then_only_read(hub, api):
    alice = hub.admit("writer")
    task = completed(alice, "writer", TOOLS + "try '/[1-10001]' -d 1 | uniq -c; try /read")
    assert output(task).split() == ["10000", "200", "1", "403", "too_many_writes", "200"]
    assert len(api.sent()) == 10_000
    assert output(run(alice, "writer", "try /next -d 1")) == "200 \n" and hub.serves()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_tree_with_too_many_entries_has_no_receipt(hub):
    def tree(children, turns):
        """Each turn has two entries at least: the parent's call, and the child's admission."""
        script = f"""
for _ in range({children}):
    task = send("asker", "", **{ASK})["id"]
    for _ in range({turns - 2}):
        assert send("asker", "", taskId=task, **{ASK})["id"] == task
    send("asker", "", taskId=task)
"""
        return completed(alice, "parent", script)

    alice = hub.admit("parent", "asker")
    path = tree(32, 256)["metadata"]["urn:lazaret:provenance:v1"]["receipt"].removeprefix(hub.url)
    assert refusal(HTTP.send(alice.request(path, method="GET"))) == (413, "receipt_too_large")
    assert len(receipt(alice, tree(2, 3))["calls"]) == 2 and hub.serves()
