"""Two replicas on one PostgreSQL: each serves what the other has, and goes on when it is lost."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import Cluster, Through, to
from harness.governed import Api, ask, ended, pending, pointed_at, run, shell, start
from harness.hub import eventually
from harness.keeper import DONE, PROCESS, Sandboxes, said
from harness.partner import HTTP, cause, envelope, message, output, refusal, state
from harness.postgres import Postgres, free_port
from harness.stored import CONFIG, sql
from harness.submitting import PROFILES, Owner, answer, approve

pytestmark = pytest.mark.own_store
AGENTS = (
    CONFIG
    + shell("again", "retries = 2\npool = 0")
    + shell("rationed", 'pool = 0\nbudget = { actions = "3/h" }')
    + shell("slow", 'pool = 0\nbudget = { requests = "3/h" }')
    + PROCESS.keeper("keeper", 'calls = ["a"]')
    + PROFILES
)


class Pair:
    def __init__(self, cluster, api):
        self.cluster, self.api = cluster, api
        self.one, self.two = cluster.replica().start(), cluster.replica().start()
        self.one.cli("secret", "set", "api", stdin="first-value")

    def admit(self, *options):
        """One partner, as it is seen at each replica."""
        self.partner = self.one.admit("a", "again", "rationed", "slow", "keeper", options=options)
        return Through(self.partner, self.one), Through(self.partner, self.two)


@pytest.fixture(scope="module")
def pair(postgres, tmp_path_factory):
    with Api() as api:
        config = f'allow_private_untrusted = ["{api.address}"]\n{pointed_at(api, AGENTS)}'
        with Cluster(tmp_path_factory.mktemp("pair"), config, postgres.new_database()) as cluster:
            yield Pair(cluster, api)


@pytest.fixture
def frail(new_cluster):
    """A pair for one test, with a short lease."""
    with Api() as api:
        yield Pair(new_cluster(pointed_at(api, AGENTS), 'lease = "5s"'), api)
        api.open.set()


def once_taken_over(caller, agent, task):
    eventually(lambda: "result" in caller.rpc(agent, "GetTask", id=task["id"]).json())
    return ended(caller, agent, task)


def test_any_replica_serves_a_task_its_stream_and_its_approval(pair):
    here, there = pair.admit()
    task = start(here, "a", "echo before; try /pay -d 1")
    [approval] = pending(pair.two, task)
    events = there.stream("a", "SubscribeToTask", id=task["id"])
    assert state(next(events)["task"]) == "WORKING"
    assert [one["id"] for one in there.result("a", "ListTasks")["tasks"]] == [task["id"]]
    pair.two.cli("approval", "approve", approval["id"])
    assert state(list(events)[-1]["statusUpdate"]) == "COMPLETED"
    assert output(ended(there, "a", task)).split() == ["before", "200"]
    assert ended(here, "a", task) == ended(there, "a", task)

    endless = start(here, "a", "sleep 100")
    _, stranger = pair.admit()
    for method in ("GetTask", "CancelTask"):
        assert stranger.error("a", method, id=endless["id"]) == -32001
    assert state(there.result("a", "CancelTask", id=endless["id"])) == "CANCELED"


def test_a_contexts_sandbox_is_found_from_either_replica(pair):
    here, there = pair.admit()
    task = here.send("keeper", "echo kept > /tmp/f")
    assert said(there.send("keeper", "cat /tmp/f", taskId=task["id"], **DONE))["out"] == "kept\n"
    later = there.send("keeper", "cat /tmp/f", contextId=task["contextId"])
    assert (said(later)["out"], len(said(later)["heard"])) == ("kept\n", 3)
    sandbox = Sandboxes(pair.two)
    assert sandbox.sh(sandbox.of(later), "cat /tmp/f") == "kept\n"
    assert sandbox("kill", sandbox.of(later))["sandbox"]["state"] == "gone"


def test_a_narrowed_token_stays_narrow_when_its_request_is_passed_on(pair):
    here, there = pair.admit()
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "subject_token": here.post("/token").json()["access_token"],
        "scope": "keeper",
    }
    token = HTTP.post(f"http://127.0.0.1:{pair.two.port}/token", data=form).json()["access_token"]
    narrow, context = (
        Through(pair.partner.bearer(token), pair.two),
        here.send("keeper", "true", **DONE)["contextId"],
    )
    look = "curl -s http://lazaret.internal/agents/a/.well-known/agent-card.json"
    seen = [said(one.send("keeper", look, contextId=context, **DONE))["out"] for one in (there, narrow)]
    assert ["call_not_granted" in text for text in seen] == [False, True]


def test_a_request_or_a_message_sent_to_both_at_once_counts_once(pair):
    here, there = pair.admit()
    with ThreadPoolExecutor(4) as threads:
        for number in range(10):
            signed = here.request("/agents/a/", envelope("ListTasks", {}))
            replies = threads.map(HTTP.send, [to(hub, signed) for hub in (pair.one, pair.two) * 2])
            assert sorted(reply.status_code for reply in replies) == [200, 401, 401, 401]
            same = message(f"curl -s $API/once -d {number}")
            list(threads.map(lambda one, same=same: one.rpc("a", "SendMessage", message=same), (here, there)))
            assert (
                len({one.result("a", "SendMessage", message=same)["task"]["id"] for one in (here, there)})
                == 1
            )
    assert [one for one in pair.api.sent() if "/once" in one] == [f"/once {n}" for n in range(10)]


def test_what_the_operator_changes_is_in_force_everywhere_when_the_command_returns(pair):
    here, there = pair.admit()
    use = 'try /use -H "Authorization: $TOKEN"'
    for value in ("second-value", "third-value"):
        pair.one.cli("secret", "set", "api", stdin=value)
        run(there, "a", use)
        assert pair.api.seen[-1].headers["authorization"] == value
    token = here.post("/token").json()["access_token"]
    bearer = Through(pair.partner.bearer(token), pair.two)
    task = start(bearer, "a", "sleep 100")
    pair.one.cli("partner", "revoke", pair.partner.did)
    assert {refusal(one.rpc("a", "ListTasks"))[1] for one in (here, there, bearer)} == {"credential_revoked"}
    eventually(lambda: sql(pair.one, f"SELECT ended FROM tasks WHERE id = '{task['id']}'") == "1")


def test_quotas_budgets_and_rates_are_the_clusters(pair):
    both = pair.admit("--quota", "5/h")
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda one: one.rpc("a", "SendMessage", message=message("true")), both * 4)
        assert sorted(reply.status_code for reply in replies) == [200] * 5 + [429] * 3
        both = pair.admit()
        tasks = threads.map(lambda one: run(one, "rationed", "try /a -d 1; try /b -d 2"), both * 2)
        answers = [output(task) for task in tasks]

    def ask_again():
        answers.extend(output(run(one, "rationed", "try /a -d 1")) for one in both)
        return "".join(answers).count("200") >= 3

    # What a refused action has reserved may keep another out, but only until it is given back.
    eventually(ask_again)
    assert "".join(answers).count("200") == 3
    assert [one.rpc("slow", "ListTasks").status_code for one in both * 2] == [200, 200, 200, 429]


def test_a_webhook_that_is_set_at_another_replica_is_told_once(pair):
    here, there = pair.admit()
    task = start(here, "a", "try /pay -d 2")
    there.result("a", "CreateTaskPushNotificationConfig", taskId=task["id"], url=f"{pair.api.url}/hook")
    pair.one.cli("approval", "approve", pending(pair.one, task)[0]["id"])
    eventually(
        lambda: sql(pair.one, "SELECT count(*) FROM outbox") == "0" and "COMPLETED" in str(pair.api.sent())
    )
    assert str(pair.api.sent()).count("TASK_STATE_COMPLETED") == 1


def test_code_that_is_submitted_to_one_runs_at_the_other(pair):
    owner = Owner(pair.one)
    assert Through(owner, pair.one).post("/submissions", owner.parcel()).is_success
    approve(pair.two, ask(pair.two, "agent", "show", "tool")["pending"])
    for hub in (pair.one, pair.two):
        eventually(lambda hub=hub: answer(Through(owner, hub)) == "ran")


def test_a_key_that_one_rotates_is_used_by_the_other(pair):
    pair.one.cli("key", "rotate", "tokens")
    here, there = pair.admit()
    for issuer, verifier in ((here, pair.two), (there, pair.one)):
        bearer = pair.partner.bearer(issuer.post("/token").json()["access_token"])
        assert Through(bearer, verifier).rpc("a", "ListTasks").status_code == 200
    assert ask(pair.one, "key", "list") == ask(pair.two, "key", "list")


def test_there_is_one_log(pair):
    both = pair.admit()
    with ThreadPoolExecutor(8) as threads:
        tasks = list(threads.map(lambda one: run(one, "a", "true")["id"], both * 10))
    kept = pair.two.write("kept", pair.one.cli("log", "checkpoint").stdout)
    first, second = pair.one.log(), pair.two.log()
    assert first == second[: len(first)] and {entry.get("task") for entry in first} >= set(tasks)
    bundle = pair.two.write("bundle", pair.two.cli("log", "export").stdout)
    pair.two.cli("log", "verify", bundle, "--hub", pair.one.did, "--checkpoint", kept)
    assert len({entry["replica"] for entry in pair.one.log(kind="hub_started")}) == 2


def test_a_lost_replicas_tasks_fail_or_run_again_without_repeating_an_effect(frail):
    here, there = frail.admit()
    plain = start(here, "a", "try /plain -d 1; get /gate")
    safe = start(here, "again", "try /safe -d 1; get /gate >/dev/null")
    eventually(lambda: len(frail.api.sent("GET")) == 2)
    frail.one.kill()
    assert refusal(there.rpc("a", "CancelTask", id=plain["id"])) == (503, "replica_away")
    frail.api.open.set()
    assert cause(once_taken_over(there, "a", plain))[0] == "interrupted"
    assert output(once_taken_over(there, "again", safe)) == "200 1\n"
    assert sorted(frail.api.sent()) == ["/plain 1", "/safe 1"]
    assert len(ask(frail.two, "replica", "list")) == 1


def test_a_replica_that_comes_back_after_its_lease_finishes_nothing_and_starts_afresh(frail):
    here, there = frail.admit()
    task = start(here, "a", "get /gate; try /late -d 1")
    eventually(lambda: frail.api.seen)
    frail.one.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: sql(frail.one, "SELECT ended FROM tasks") == "1")
        failed = ended(there, "a", task)
        frail.api.open.set()
    finally:
        frail.one.process.send_signal(signal.SIGCONT)
    eventually(lambda: len([one for one in ask(frail.two, "replica", "list") if one["address"]]) == 2)
    assert state(failed) == "FAILED" and once_taken_over(here, "a", task) == failed
    assert state(run(here, "a", "true")) == "COMPLETED" and frail.api.sent() == []


def test_a_copy_of_a_replicas_folder_and_other_keys_are_refused(frail):
    copy = frail.cluster.replica()
    shutil.copy(frail.one.folder / ".lazaret/replica", copy.folder / ".lazaret")
    assert "replica_duplicated" in copy.cli("serve", status=1).stderr
    for name in ("replica", "keys"):
        (copy.folder / ".lazaret" / name).unlink()
    assert "keys" in copy.cli("serve", status=2).stderr
    assert not list(copy.folder.glob(".lazaret/keys/*.pem"))


def test_without_its_database_a_replica_refuses_work_and_then_recovers(new_cluster, postgres, tmp_path):
    with Postgres(tmp_path) as server, Api() as api:
        pair = Pair(new_cluster(pointed_at(api, AGENTS), 'lease = "5s"', server.new_database()), api)
        here, there = pair.admit()
        bearer = Through(pair.partner.bearer(here.post("/token").json()["access_token"]), pair.two)
        task = start(here, "a", "get /gate >/dev/null; echo done")
        eventually(lambda: api.seen)
        server.stop(signal.SIGQUIT)
        api.open.set()
        eventually(lambda: there.status("/healthz") == 503)
        for caller in (here, there, bearer):
            sent = caller.rpc("a", "SendMessage", message=message("curl $API/never -d 1"))
            assert refusal(sent) == (503, "store_unavailable")
        server.start()
        eventually(lambda: here.status("/healthz") == there.status("/healthz") == 200)
        assert state(once_taken_over(there, "a", task)) in ("COMPLETED", "FAILED")
        assert state(run(bearer, "a", "true")) == "COMPLETED" and api.sent() == []
        assert pair.one.log(kind="hub_started")[2:] == []
        pair.cluster.__exit__()


@pytest.mark.parametrize(
    "line, words",
    [
        ('database = "mysql://hub:hunter2@127.0.0.1/hub"', "postgres://"),
        ('database = "postgres://hub:hunter2@127.0.0.1:CLOSED/hub"', "database_unusable"),
        ("cluster.workers = true", "listen"),
        ('cluster.lease = "1s"', "from 2s"),
        ('objects.url = "https://bucket.example"', "s3://"),
        ('objects = { url = "s3://b", endpoint = "http://s3.example" }', "in clear"),
    ],
)
def test_a_mistake_is_named_and_no_password_is_shown(new_hub, line, words):
    told = new_hub(line.replace("CLOSED", str(free_port()))).cli("serve", status=None)
    assert told.returncode and words in told.stderr and "hunter2" not in told.stderr
