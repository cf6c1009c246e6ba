"""The operator's own programs have a say at each moment, and silence is a no."""

import json

import pytest

from harness import puppet
from harness.governed import Api, codes, ended, now, pending, run, shell, start
from harness.hub import eventually
from harness.partner import cause, message, output, state

# Does what a word in its input tells it to, and keeps that input.
JUDGE = """#!/usr/bin/python3 -IS
import json, os, sys, time
text = sys.stdin.read()
open("heard", "a").write(text)
told, answer = json.loads(text), {"verdict": "allow"}
if "after" in told:
    text = told["after"]["text"]
if "DENY" in text: answer = {"verdict": "deny", "reason": "it says so"}
if "QUERY" in text: answer = {"verdict": "ask", "reason": "unsure"}
if "HANG" in text: time.sleep(60)
if "BABBLE" in text: answer = "yes"
if "TYPO" in text: answer["bdoy"] = ""
if "HIDE" in text and "reply" in told: answer["body"] = told["reply"]["body"].replace("HIDE", "?")
if "HIDE" in text and "artifacts" in told:
    answer["artifacts"] = json.loads(json.dumps(told["artifacts"]).replace("HIDE", "?"))
print(json.dumps(answer))
sys.exit("BOOM" in text or "PYTEST_CURRENT_TEST" in os.environ)
"""


@pytest.fixture
def hooked(governed):
    def make(moment, more="", agents=None):
        hook = f'[hooks.judge]\non = ["{moment}"]\ncommand = ["./judge"]\n{more}\n'
        return governed(hook + (agents or shell("a")), files={"judge": JUDGE})

    return make


def heard(hub):
    return [json.loads(line) for line in (hub.folder / "heard").read_text().splitlines()]


def test_before_an_action_anything_but_a_clear_yes_stops_it(hooked):
    hub, alice, api = hooked("before_action", 'timeout = "5s"\neffects = ["irreversible"]')
    words = ["fine", "DENY", "HANG", "BABBLE", "TYPO", "BOOM"]
    task = start(alice, "a", "try /DENY;" + "".join(f"try /x -d {word};" for word in [*words, "QUERY"]))
    [approval] = pending(hub, task)
    assert "unsure" in approval["reason"]
    hub.cli("approval", "approve", approval["id"])
    ended(alice, "a", task)
    assert codes(hub, task) == ["allowed", "allowed", "hook_denied", *["hook_failed"] * 4, "allowed"]
    assert api.sent() == ["/x fine", "/x QUERY"]
    told = heard(hub)[0]
    assert (told["task"], told["caller"]["partner"], told["action"]["body"]) == (
        task["id"],
        alice.did,
        "fine",
    )
    verdicts = [entry["verdict"] for entry in hub.log(kind="hook", task=task["id"])]
    assert verdicts[:7] == ["allow", "deny", None, None, None, None, "ask"]


def test_after_an_action_a_hook_redacts_withholds_or_asks(hooked):
    hub, alice, _ = hooked("after_action")
    keyed = "get /HIDE -d 1 -H 'Idempotency-Key: k';"
    task = start(alice, "a", f"{keyed * 2} try /DENY; try /BOOM; get /QUERY")
    [approval] = pending(hub, task)
    assert "/QUERY" not in output(now(alice, "a", task))
    hub.cli("approval", "approve", approval["id"])
    redacted = '{"id": 1, "path": "/?"}'
    expected = f'{redacted * 2}403 hook_denied\n403 hook_failed\n{{"id": 4, "path": "/QUERY"}}'
    assert output(ended(alice, "a", task)) == expected


def test_a_write_whose_reply_was_withheld_is_not_sent_again(hooked):
    _, alice, api = hooked("after_action")
    assert (
        output(run(alice, "a", "try /BOOM -d 1; try /BOOM -d 1")) == "403 hook_failed\n409 reply_not_kept\n"
    )
    assert len(api.seen) == 1


def test_a_hook_sees_all_that_goes_to_a_remote_agent(governed):
    with puppet.remote() as far:
        hook = '[hooks.judge]\non = ["before_action"]\ncommand = ["./judge"]\n'
        agent = f'[agents.far]\ndescription = "Elsewhere."\nurl = "{far.url}"'
        _, alice, _ = governed(hook + agent, far, files={"judge": JUDGE})
        task = alice.result("far", "SendMessage", message=message(), metadata={"aside": "DENY"})["task"]
        assert cause(task)[0] == "hook_denied" and "DENY" not in str(far.calls)


def test_a_webhook_is_a_hook_too_and_gets_its_credential(governed):
    class Judge(Api):
        def answer(self, request):
            verdict = "deny" if b"DENY" in request.body else "allow"
            return 500 if b"BOOM" in request.body else 200, {"verdict": verdict}

    with Judge() as judge:
        hook = (
            f'[hooks.h]\non = ["before_action"]\nurl = "{judge.url}"\nagents = ["a"]\ncredential.secret = "h"'
        )
        hub, alice, _ = governed(hook + shell("a") + shell("b"), judge)
        assert output(run(alice, "a", "try /x")) == "403 hook_failed\n" and judge.seen == []
        hub.cli("secret", "set", "h", stdin="hunter2")
        assert (
            output(run(alice, "a", "try /x; try /DENY; try /BOOM"))
            == "200 \n403 hook_denied\n403 hook_failed\n"
        )
        assert output(run(alice, "b", "try /DENY")) == "200 \n"
        assert [one.headers["authorization"] for one in judge.seen] == ["Bearer hunter2"] * 3


def test_at_a_tasks_start_nothing_runs_until_the_hook_agrees(hooked):
    hub, alice, api = hooked("task_start")
    for word, code in [("DENY", "hook_denied"), ("BOOM", "hook_failed")]:
        task = run(alice, "a", f"get /x # {word}")
        assert (state(task), cause(task)[0]) == ("REJECTED", code)
    task = start(alice, "a", "try /x # QUERY")
    [approval] = pending(hub, task)
    assert api.seen == [] and hub.log(kind="sandbox") == []
    hub.cli("approval", "approve", approval["id"])
    assert output(ended(alice, "a", task)) == "200 \n"


def test_at_a_tasks_end_no_output_is_seen_before_the_hook_has(hooked):
    hub, alice, _ = hooked("task_end", agents=shell("a") + puppet.sandboxed("p"))
    events = list(alice.stream("a", message=message("printf HI; sleep 0.1; echo DE")))
    assert "HI" not in str(events[1:]) and events[-2]["artifactUpdate"]["artifact"]["parts"] == [
        {"text": "?\n"}
    ]
    task = alice.send("a", "printf DE; echo NY")
    assert (state(task), cause(task)[0], output(task)) == ("FAILED", "hook_denied", "")

    task = start(alice, "a", "printf QUE; echo RY")
    [approval] = pending(hub, task)
    assert output(now(alice, "a", task)) == ""
    hub.cli("approval", "approve", approval["id"])
    assert output(ended(alice, "a", task)) == "QUERY\n"

    chatter = puppet.steps({"state": "WORKING", "text": "psst"}, {"state": "INPUT_REQUIRED", "text": "DENY"})
    task = alice.send("p", **chatter)
    assert cause(task)[0] == "hook_denied" and "psst" not in str(task["history"][1:])

    aside = '{"statusUpdate": {IDS, "status": {"state": "TASK_STATE_COMPLETED"}, "metadata": {"a": "psst"}}}'
    last = list(alice.stream("p", message=message(**puppet.steps({"raw": aside}))))[-1]
    assert "COMPLETED" in str(last) and "psst" not in str(last)

    task = start(alice, "a", "echo early; sleep 60")
    assert output(alice.result("a", "CancelTask", id=task["id"])) == ""
    eventually(lambda: heard(hub)[-1]["state"] == "TASK_STATE_CANCELED")


def test_a_change_of_the_configuration_is_judged_by_the_hooks_in_force(hooked):
    hub, alice, _ = hooked("config_change")
    first = hub.config
    without_hooks = first.split("[hooks")[0] + "[agents" + first.split("[agents")[1]
    hub.configure(without_hooks.replace('["sh"]', '["echo", "DENY"]'))
    assert "hook_denied" in hub.cli("reload", status=1).stderr
    hub.configure(first.replace('["sh"]', '["echo", "QUERY"]'))
    assert "approval_pending" in hub.cli("reload", status=1).stderr
    assert output(alice.send("a", "echo old")) == "old\n"
    [approval] = pending(hub)
    assert "QUERY" in hub.cli("approval", "show", approval["id"]).stdout
    hub.cli("approval", "approve", approval["id"])
    assert output(alice.send("a", "echo old")) == "QUERY\n"
