"""Budgets for a task, an agent and a partner, their breakers, and the report of what was used."""

import pytest

from harness import keeper
from harness.governed import ask, codes, ended, now, pending, run, shell, start
from harness.hub import eventually
from harness.partner import cause, message, output, refusal, state

PRICED = '"* API/*", { rule = "POST API/dear", cost = 0.4 }'
BURN = "while :; do :; done"


def refused(caller, agent="a"):
    return refusal(caller.rpc(agent, "SendMessage", message=message("true")))


def test_a_spent_budget_is_a_named_429_and_nothing_is_sent(governed):
    budget = 'task_budget = { actions = [5, "100/h"], bytes_out = "4kB", cost = 1.0 }'
    _, alice, api = governed(shell("a", budget, PRICED))
    spent = "429 budget_spent\n"
    assert output(run(alice, "a", "for n in $(seq 6); do try /x; done")) == "200 \n" * 5 + spent
    assert (
        output(run(alice, "a", "for n in 1 2 3; do try /dear -d $n; done; try /x"))
        == f"200 \n200 \n{spent}200 \n"
    )
    big = "$(head -c 2500 /dev/zero | tr '\\0' x)"
    task = run(alice, "a", f"try /x -d {big}; try /?{big}; try /x -H X:{big}; get /x -d {big}")
    assert output(task).startswith(f"200 \n{spent}{spent}") and "bytes_out = 4kB" in output(task)
    assert len(api.seen) == 9


def test_requests_that_come_together_cannot_pass_a_budget(governed):
    _, alice, api = governed(shell("a", "task_budget.cost = 2.0", PRICED))
    run(alice, "a", "for n in $(seq 20); do try /dear -d $n & done; wait")
    assert len(api.seen) == 5


def test_a_partners_and_an_agents_budgets_span_tasks_and_restarts(governed):
    budgets = '[budgets]\npartner.actions = "2/h"\npartners.alice.actions = "3/h"\n'
    hub, alice, _ = governed(budgets + shell("a", 'budget.actions = "6/d"'))
    twice, bob, carol = "try /x; try /x", hub.admit("a"), hub.admit("a")
    assert output(run(alice, "a", twice)) == "200 \n" * 2
    hub.kill()
    hub.start()
    assert output(run(alice, "a", twice)) == "200 \n429 budget_spent\n"
    said = output(run(bob, "a", f"{twice}; get /x -i"))
    assert said.startswith("200 \n200 \n") and "partner's budget" in said and "retry-after: 3" in said.lower()
    assert "agent's budget" in output(run(carol, "a", "try /x; get /x"))


def test_a_spent_budget_can_ask_instead(governed):
    hub, alice, api = governed(shell("a", 'task_budget = { actions = 1, when_spent = "ask" }'))
    task = start(alice, "a", "try /1; try /2; try /3")
    hub.cli("approval", "approve", pending(hub, task)[0]["id"])
    [next_one] = pending(hub, task)
    assert next_one["code"] == "budget_spent" and api.sent("GET") == ["/1", "/2"]


def test_a_spike_freezes_all_egress_until_an_operator_lifts_it(governed):
    hub, alice, api = governed(shell("a", 'task_budget.spike = "10kB/m"'))
    big = "head -c 6000 /dev/zero | try /big --data-binary @-"
    task = start(alice, "a", f"{big}; {big}; try /small; try /after")
    [second] = pending(hub, task)
    assert second["code"] == "egress_frozen"
    hub.cli("approval", "reject", second["id"])
    [small] = pending(hub, task)
    assert len(api.seen) == 1
    hub.cli("approval", "approve", small["id"])
    assert output(ended(alice, "a", task)) == "200 \n403 approval_rejected\n200 \n200 \n"


def test_a_loop_is_broken_and_other_work_goes_on(governed):
    hub, alice, _ = governed(shell("a", 'task_budget.repeats = "2/m"'))
    task = run(alice, "a", "for n in 1 2 3; do try /same; try /page?$n; done")
    assert codes(hub, task) == ["allowed"] * 4 + ["loop_detected", "allowed"]


def test_processor_time_ends_a_command_and_a_servers_task_and_then_refuses_more(governed):
    agents = shell("a", 'task_budget.cpu = "200ms"') + keeper.PROCESS.keeper("k", 'budget.cpu = "300ms/h"')
    hub, alice, _ = governed(agents)
    for agent in ("a", "k"):
        code, words = cause(alice.send(agent, BURN))
        assert code == "budget_spent" and "cpu" in words
    assert state(alice.send("a", "true")) == "COMPLETED" and refused(alice, "k") == (429, "budget_spent")
    assert all(row["used"]["cpu_us"] >= 200_000 for row in ask(hub, "usage"))


def test_a_partner_has_its_own_rate_and_its_own_number_of_tasks(governed):
    hub, alice, api = governed('[budgets.partner]\nrequests = "4/h"\ntasks = 2\n' + shell("a"))
    bob = hub.admit("a")
    for _ in range(2):
        start(alice, "a", "get /gate")
    assert [refused(alice) for _ in range(3)] == [(429, "too_many_tasks")] * 2 + [(429, "rate_limited")]
    api.open.set()
    assert [state(bob.send("a", "true")) for _ in range(4)] == ["COMPLETED"] * 4


def test_one_partners_flood_leaves_another_room_and_the_next_turn(governed):
    hub, alice, api = governed("limits.tasks = 12\n" + shell("a", "concurrency = 1"))
    flood = [start(alice, "a", "get /gate") for _ in range(9)]
    assert refused(alice) == (429, "too_many_tasks")
    bob = hub.admit("a")
    quiet = start(bob, "a", "get /quiet")
    eventually(lambda: api.seen)
    assert state(now(bob, "a", quiet)) == "SUBMITTED"
    api.open.set()
    ended(alice, "a", flood[-1])
    assert api.sent("GET").index("/quiet") == 1


def test_usage_is_reported_for_each_action_and_each_partner(governed):
    hub, alice, _ = governed(shell("a", egress=PRICED))
    task, bob = (
        run(alice, "a", "head -c 5000 /dev/zero | get /dear --data-binary @-; get /status/404"),
        hub.admit("a"),
    )
    run(bob, "a", "true")
    allowed, used = (hub.once_logged(2, kind=kind, task=task["id"]) for kind in ("egress", "action_ended"))
    assert [(one["action"], one["status"], one.get("cost")) for one in used] == [
        (allowed[0]["hash"], 200, 0.4),
        (allowed[1]["hash"], 404, None),
    ]
    assert 5000 < used[0]["bytes_out"] < 5500 and 20 < used[0]["bytes_in"] < 500
    hub.stop()
    report = {row["partner"]: row["used"] for row in ask(hub, "usage")}
    assert [(report[who.did]["tasks"], report[who.did]["actions"]) for who in (alice, bob)] == [
        (1, 2),
        (1, 0),
    ]
    assert report[alice.did]["bytes_out"] == sum(one["bytes_out"] for one in used)
    table = hub.cli("usage", "--partner", alice.did).stdout
    assert "0.4000" in table and bob.did not in table


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("budget.actions = 5", "needs a period"),
        ('budget.spike = "1MB/s"', "for a `task_budget`"),
        ('task_budget.requests = "1/s"', "not a task"),
        ('task_budget.bytes_out = "5"', "needs a number and a unit"),
        ('task_budget.cost = "$5"', "not a plain number"),
        ('budget.cost = ["1/h", "2/60m"]', "the same period"),
    ],
)
@pytest.mark.own_store
def test_a_wrong_budget_is_refused_with_its_line(new_hub, written, cause):
    said = new_hub(shell("a", written, "")).cli("run", "a", "x", status=2).stderr
    assert cause in said and "line 8" in said
