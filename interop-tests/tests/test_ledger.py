"""No write happens twice, and a reversible one can be taken back."""

import json
import socket

import pytest

from harness import keeper
from harness.governed import GIVE_UP, address, ask, codes, ended, run, shell, start
from harness.hub import eventually
from harness.partner import cause, output, state

RETRIED = shell("a", "retries = 1")
# Whether this is the task's first attempt, which only the server can tell.
FIRST = """[ "$(get /count | cut -d, -f1)" = '{"id": 1' ] && first=1 || first=\n"""


def effects(hub, task):
    return [(one["what"].rsplit("/", 1)[1], one["state"]) for one in ask(hub, "task", "effects", task["id"])]


def test_each_class_is_logged_and_an_unclassified_write_is_irreversible(governed):
    names = ["read", "reversible", "send", "physical"]
    rules = "".join(f', {{ rule = "POST API/{name}", effect = "{name}" }}' for name in names)
    hub, alice, _ = governed(shell("a", egress=f'"* API/*"{rules}'))
    posts = "".join(f"try /{name} -d 1;" for name in [*names, "other"])
    task = run(alice, "a", f"{posts} try /x; try /x -H 'X-HTTP-Method-Override: DELETE'")
    logged = [entry["effect"] for entry in hub.log(kind="egress", task=task["id"])]
    assert logged == ["read", "reversible", "send", "financial", "irreversible", "read", "irreversible"]
    assert [name for name, _ in effects(hub, task)] == ["reversible", "send", "physical", "other", "x"]


def test_a_key_finds_its_reply_and_without_one_each_occurrence_counts(governed):
    _, alice, api = governed(shell("a"))
    keyed = "-H 'Idempotency-Key: k'"
    script = f"get /k -d 1 {keyed}; get /k -d 1 {keyed}; try /k -d 2 {keyed}; try /n -d 1; try /n -d 1"
    first = '{"id": 1, "path": "/k"}'
    assert output(run(alice, "a", script)) == f"{first}{first}409 idempotency_key_reused\n200 \n200 \n"
    assert output(run(alice, "a", f"try /k -d 1 {keyed}")) == "200 \n"
    assert api.sent() == ["/k 1", "/n 1", "/n 1", "/k 1"]


def test_what_certainly_did_not_happen_can_be_sent_again(governed):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub, alice, api = governed(shell("a", egress=f'"* API/*", "* http://{address(closed)}/*"'), closed)
        twice = "for n in 1 2; do try $1 -d 1 -H 'Idempotency-Key: k'; done"
        task = run(alice, "a", f"twice() {{ {twice}; }}; twice /status/429; API={address(closed)}; twice /")
    assert output(task) == "429 \n" * 2 + "502 connect_failed\n" * 2 and len(api.seen) == 2
    eventually(lambda: effects(hub, task) == [])


def test_a_reply_that_the_agent_did_not_wait_for_is_given_to_its_next_try(governed):
    _, alice, api = governed(shell("a"))
    task = start(alice, "a", f"{GIVE_UP} give_up curl -s $API/gate -d 1; try /waiting; try /gate -d 1")
    eventually(api.sent)
    api.cue.set()
    eventually(lambda: "/waiting" in api.sent("GET"))
    api.open.set()
    assert output(ended(alice, "a", task)) == "143\n200 \n200 1\n" and api.sent() == ["/gate 1"]


def test_a_write_whose_connection_broke_is_not_sent_again(governed):
    _, alice, api = governed(shell("a"))
    task = run(alice, "a", "try /drop -d 1 $API/drop -o /dev/null")
    assert output(task) == "502 exchange_failed\n409 outcome_unknown\n" and len(api.seen) == 1


def test_a_replay_that_is_refused_is_still_a_replay_the_next_time(governed):
    _, alice, api = governed(shell("a", 'retries = 1\ntask_budget.actions = "3/4s"'))
    wait = "until try /pay -d 1 | grep 200; do sleep 0.5; done"
    assert output(run(alice, "a", f"{FIRST} {wait}; [ ! $first ]")) == "200 1\n" and api.sent() == ["/pay 1"]


def test_a_retry_gets_the_recorded_replies_and_then_goes_on(governed):
    hub, alice, api = governed(RETRIED)
    script = (
        'get /pay -d 1 -H "Idempotency-Key: $(date +%N)"; get /pay -d 1; [ $first ] && exit 9; try /next -d 1'
    )
    task = run(alice, "a", FIRST + script)
    assert output(task) == '{"id": 2, "path": "/pay"}{"id": 3, "path": "/pay"}200 \n'
    assert api.sent() == ["/pay 1", "/pay 1", "/next 1"] and codes(hub, task).count("replayed") == 2


def test_retries_run_out_and_are_off_unless_written(governed):
    hub, alice, _ = governed(RETRIED + shell("b"))
    for agent, attempts in [("a", 2), ("b", 1)]:
        task = run(alice, agent, "exit 3")
        assert cause(task)[0] == "agent_failed" and len(hub.log(kind="sandbox", task=task["id"])) == attempts


@pytest.mark.parametrize(("effect", "sent"), [("irreversible", 1), ("reversible", 2)])
def test_a_retry_that_departs_after_an_irreversible_write_is_stopped(governed, effect, sent):
    _, alice, api = governed(
        shell("a", "retries = 2", f'"* API/*", {{ rule = "POST API/*", effect = "{effect}" }}')
    )
    task = run(alice, "a", FIRST + 'try /pay -d "$first"; [ ! $first ]')
    assert len(api.sent()) == sent
    assert state(task) == "COMPLETED" if sent == 2 else cause(task)[0] == "ledger_departed"


def test_after_the_hub_dies_an_answered_write_is_replayed_and_an_unanswered_one_never_resent(governed):
    hub, alice, api = governed(RETRIED)
    task = start(alice, "a", "try /pay -d 1; try /gate -d 2; try /gate -d 2; try /more -d 3")
    eventually(lambda: len(api.seen) == 2 and effects(hub, task)[0][1] == "answered")
    hub.kill()
    api.open.set()
    hub.start()
    assert cause(ended(alice, "a", task))[0] == "ledger_departed" and api.sent() == ["/pay 1", "/gate 2"]
    assert codes(hub, task)[2:] == ["replayed", "outcome_unknown", "outcome_unknown", "ledger_departed"]
    assert effects(hub, task) == [("pay", "answered"), ("gate", "unknown")]
    assert [entry["state"] for entry in hub.log(kind="effect", task=task["id"])] == ["unknown"]


def test_a_rollback_does_not_let_a_server_repeat_a_write(governed):
    more = 'env.API = "API"\nenv.TASKS = "/tmp/tasks"\negress = ["* API/*"]'
    hub, alice, api = governed(keeper.PROCESS.keeper(more=more))
    sandboxes, task = keeper.Sandboxes(hub), run(alice, "a", "true")
    name = sandboxes.of(task)
    before = sandboxes("checkpoint", name)["checkpoint"]
    assert keeper.said(run(alice, "a", "try /pay -d 1", taskId=task["id"]))["out"] == "200 \n"
    sandboxes("rollback", name, "--checkpoint", before)
    again = run(alice, "a", "try /pay -d 1; try /pay -d 2", taskId=task["id"])
    assert keeper.said(again)["out"] == "200 1\n200 \n" and api.sent() == ["/pay 1", "/pay 2"]


UNDOABLE = """
"* API/*",
{ rule = "POST API/items", undo = "DELETE API/items/{reply.id}" },
{ rule = "PUT API/flags/*", undo = { request = "PUT API{path}", json = { on = "{request.was}" } } },
{ rule = "POST API/stuck", undo = "DELETE API/status/409" },
"""


def test_undo_takes_reversible_writes_back_in_reverse_and_once(governed):
    hub, alice, api = governed(shell("a", 'secrets.TOKEN = { secret = "s", hosts = ["API"] }', UNDOABLE))
    hub.cli("secret", "set", "s", stdin="hunter2")
    script = """get /items -d a -H "Authorization: $TOKEN" -H X-HTTP-Method-Override:POST
get /flags/f -X PUT -d '{"was": false}'; get /pay -d 1"""
    task = start(alice, "a", f"{script}; get /gate")
    eventually(lambda: api.sent("GET"))
    assert "task_not_ended" in hub.cli("task", "undo", task["id"], status=1).stderr
    api.open.set()
    ended(alice, "a", task)
    hub.stop()
    api.seen.clear()
    hub.cli("task", "undo", task["id"])
    assert [(one.method, one.path) for one in api.seen] == [("PUT", "/flags/f"), ("DELETE", "/items/1")]
    assert json.loads(api.seen[0].body) == {"on": False} and api.seen[1].headers["authorization"] == "hunter2"
    assert effects(hub, task) == [("items", "undone"), ("f", "undone"), ("pay", "answered")]
    assert codes(hub, task)[-2:] == ["undo", "undo"]
    assert "nothing_to_undo" in hub.cli("task", "undo", task["id"], status=1).stderr


def test_an_undo_that_fails_stops_the_rest_and_says_why(governed):
    hub, alice, _ = governed(shell("a", egress=UNDOABLE))
    task = run(alice, "a", "get /items -d a; get /stuck -d b")
    assert (
        "write 2 was not undone: the server answered 409"
        in hub.cli("task", "undo", task["id"], status=1).stderr
    )
    hub.cli("task", "undo", task["id"], 1)
    assert effects(hub, task) == [("items", "undone"), ("stuck", "answered")]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('{ rule = "POST https://h/a", efect = "read" }', "the nearest is `effect`"),
        ('{ rule = "POST https://h/a", effect = "send", undo = "DELETE https://h/a" }', "only a reversible"),
        ('{ rule = "POST https://h/a", undo = "DELETE https://{reply.host}/a" }', "must be written out"),
        ('{ rule = "POST https://h/a", undo = "DELETE https://h/{id}" }', "placeholders are"),
    ],
)
@pytest.mark.own_store
def test_a_wrong_entry_is_refused_with_its_line(new_hub, entry, cause):
    said = new_hub(shell("a", egress=entry)).cli("run", "a", "x", status=2).stderr
    assert cause in said and "line 7" in said
