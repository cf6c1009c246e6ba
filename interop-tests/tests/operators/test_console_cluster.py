"""A console at one replica, and what is another's."""

import json
import subprocess

import httpx
import pytest

from harness.cluster import Cluster, Through
from harness.console import CSRF, Console, new_link, signed_in
from harness.governed import Api, ask, now, pending, pointed_at, shell, start
from harness.hub import eventually
from harness.keeper import PROCESS, Sandboxes
from harness.partner import output, refusal
from harness.upstream import certificates

pytestmark = pytest.mark.own_store
ASKS = '{ rule = "POST API/pay", ask = true }'
OPERATORS = (
    '[operators]\nlisten = "127.0.0.1:0"\ntls = { certificate = "../server.pem", key = "../server.key" }\n'
)


@pytest.fixture(scope="module")
def cluster(postgres, tmp_path_factory):
    with Api() as api:
        config = pointed_at(api, shell("a", egress=ASKS) + PROCESS.keeper("k") + OPERATORS)
        with Cluster(tmp_path_factory.mktemp("cluster"), config, postgres.new_database()) as cluster:
            cluster.ca = certificates(cluster.folder).ca
            for _ in range(2):
                cluster.replica().start()
            cluster.alice = cluster.replicas[0].admit("a", "k")
            yield cluster


def test_a_console_follows_and_approves_another_replicas_task(cluster):
    here, there = cluster.replicas
    task = start(Through(cluster.alice, there), "a", "echo early; try /pay -d 5")
    [held], path = pending(here, task), f"/v1/tasks/{task['id']}"
    ann, vic = (signed_in(here, role, name=role, ca=cluster.ca) for role in ("approver", "viewer"))
    assert refusal(vic.ask("GET", f"{path}/events")) == (403, "role_forbids")
    eventually(lambda: output(now(Through(cluster.alice, there), "a", task)))
    events = ann.events(f"{path}/events")
    assert "early" in json.dumps(next(events))
    assert [one["id"] for one in vic.get("/v1/tasks?live=true")] == [task["id"]]
    assert not vic.get(f"{path}/timeline")["task"]["ended"]
    mine, theirs = vic.get("/v1/status"), ask(there, "status")
    assert (mine["live"], theirs["live"], mine["stored"]["approvals_pending"]) == (0, 1, 1)
    assert mine["replica"] != theirs["replica"]

    assert ann.get(f"/v1/approvals/{held['id']}")["held"]["method"] == "POST"
    ann.post(f"/v1/approvals/{held['id']}/approve")
    rest = json.dumps(list(events))
    assert "200 " in rest and "TASK_STATE_COMPLETED" in rest
    assert "outcome" in here.cli("task", "watch", task["id"]).stdout
    reads = here.log(kind="operator", path=f"{path}/events")
    assert [one["operator"]["name"] for one in reads] == ["viewer", "approver"]


def test_a_sign_out_ends_a_stream_that_another_replica_feeds(cluster):
    here, there = cluster.replicas
    caller, ada = Through(cluster.alice, there), signed_in(here, ca=cluster.ca)
    task = start(caller, "a", "sleep 600")
    events = ada.events(f"/v1/tasks/{task['id']}/events")
    next(events)
    ada.done("DELETE", "/session")
    with pytest.raises(httpx.RemoteProtocolError):
        list(events)
    caller.result("a", "CancelTask", id=task["id"])


def test_a_console_acts_on_another_replicas_sandbox_within_its_roles(cluster):
    here, there = cluster.replicas
    name = Sandboxes(there).spawn("k")
    ada, vic = (signed_in(here, role, name=role, ca=cluster.ca) for role in ("admin", "viewer"))
    path = f"/v1/sandboxes/{name}"
    assert [one["replica"] for one in vic.get("/v1/sandboxes")] == [ask(there, "status")["replica"]]
    assert refusal(vic.ask("POST", f"{path}/kill")) == (403, "role_forbids")
    assert refusal(ada.ask("POST", f"{path}/exec", {"command": ["true"]})) == (403, "role_forbids")
    # Over HTTP/2, as a browser would ask.
    headers = (f"-Hcookie: {ada.cookie}", f"-H{CSRF}: {ada.token}", f"-Horigin: {ada.origin}")
    curl = ["curl", "-sf", "--noproxy", "*", "--http2", "--cacert", cluster.ca, "-XPOST", *headers]
    paused = json.loads(subprocess.check_output([*curl, f"{ada.origin}{path}/pause"]))
    assert paused["sandbox"]["state"] == Sandboxes(there).state(name) == "paused"
    assert len(vic.get(f"{path}/checkpoints")) == 1
    ada.done("DELETE", path)
    assert Sandboxes(there)("list") == []
    assert [one["operator"]["name"] for one in there.log(kind="operator", path=f"{path}/pause")] == ["admin"]


def test_a_link_and_a_session_are_one_replicas(cluster):
    here, there = cluster.replicas
    link, ada = new_link(here), signed_in(here, ca=cluster.ca)
    astray = Console(new_link(there), ca=cluster.ca)
    [cookie], astray.token = ada.cookies.values(), ada.token
    astray.cookies = {f"lazaret-{httpx.URL(astray.origin).port}": cookie}
    assert not astray.is_signed_in() and refusal(astray.redeem(link)) == (401, "invalid_link")


def test_signing_out_reaches_every_replica(cluster):
    here, there = cluster.replicas
    consoles = [signed_in(replica, name="leaver", ca=cluster.ca) for replica in (here, there)]
    unused = new_link(there, name="leaver")
    assert [one["name"] for one in ask(here, "console", "sessions")].count("leaver") == 2
    assert here.cli("console", "sign-out", "leaver").stdout == "ended 2 sessions\n"
    assert not any(console.is_signed_in() for console in consoles)
    assert Console(unused, ca=cluster.ca).redeem(unused).is_error
