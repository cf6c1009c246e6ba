"""Each command is an action, whether a caller sends it or an agent through the broker."""

import json

import pytest

from harness.governed import ask, codes, ended, now, pending, run, start
from harness.hub import TRIAL, eventually
from harness.interpreter import Context, contents, interpreter, result
from harness.keeper import Sandboxes
from harness.partner import cause, output, state

REACH = 'env.API = "API"\negress = ["* API/*"]'
GET = """
import os, urllib.request, urllib.error
def get(path):
    try: return urllib.request.urlopen(os.environ["API"] + path).status
    except urllib.error.HTTPError as error: return error.headers["lazaret-code"]
"""
POLICY = """
permit (principal, action, resource);
forbid (principal, action == Action::"tool", resource == Agent::"py")
when { context.strings.hasTag("code") && context.strings.getTag("code") like "*touch no*" };
"""
REDACT = """#!/usr/bin/python3 -IS
import json, sys
told = json.load(sys.stdin)
if "DENY" in told["action"].get("body", ""): print('{"verdict": "deny"}')
elif "reply" in told:
    print(json.dumps({"verdict": "allow", "body": told["reply"]["body"].replace("4242", "?")}))
else: print('{"verdict": "allow"}')
"""
LABEL = '[labels.pii]\nsources = ["GET API/private/*"]\ncallers = ["alice"]\n'


def user(more='tools = ["py.*"]'):
    return f'[agents.a]\ndescription = "Runs."\ncommand = ["python3"]\n{REACH}\n{more}\n'


def through(caller, code, **members):
    task = caller.send("a", f"from tools import py, ToolError\n{GET}\n{code}", **members)
    assert state(task) == "COMPLETED", task
    return output(task).strip()


def refused(call):
    return f"try: {call}\nexcept ToolError as error: print(error.code)\n"


def test_a_policy_sees_the_code_in_every_spelling_and_a_denied_command_never_runs(governed):
    hub, alice, _ = governed('policies = ["p.cedar"]' + interpreter() + user(), files={"p.cedar": POLICY})
    py = Context(alice)
    denied = py.send("touch no", language="shell")
    assert cause(denied)[0] == "policy_denied" and codes(hub, denied) == ["policy_denied"]
    assert py.failure(command=["touch", "no"]) == "policy_denied"
    assert through(alice, refused("py.run(code='touch no', language='shell')")) == "policy_denied"
    ran = py("ls", language="shell")
    assert ran["stdout"] == ""
    [entry] = hub.log(kind="egress", task=ran["id"])
    assert (entry["url"], entry["effect"], entry["verdict"]) == ("tool:py.run", "read", "allow")
    assert "ls" not in json.dumps(entry["content"])
    assert hub.once_logged(kind="action_ended", action=entry["hash"])


def test_an_operator_sees_the_code_and_its_files_and_nothing_runs_or_leaves_meanwhile(governed):
    hub, alice, api = governed(interpreter(f"commands.ask = true\n{REACH}") + user())
    py = Context(alice)
    knock = "(while :; do curl -s $API/knock; echo >>.knocks; sleep 0.05; done) >/dev/null &"
    task = py.send(knock, wait=False, language="shell", files=[{"name": "f", "text": "content"}])
    [approval] = pending(hub, task)
    shown = json.dumps(ask(hub, "approval", "show", approval["id"]))
    assert "knock" in shown and "content" in shown and not api.seen
    hub.cli("approval", "approve", approval["id"])
    result(ended(alice, "py", task))

    task = py.send("open('no', 'w')", wait=False)
    [approval] = pending(hub, task)
    sent = len(api.seen)
    eventually(lambda: "task_waiting" in codes(hub, task))
    assert len(api.seen) == sent
    hub.cli("approval", "reject", approval["id"])
    assert cause(ended(alice, "py", task))[0] == "approval_rejected"

    task = alice.send("a", "from tools import py; print(py.run(code='1 + 1')['stdout'])", wait=False)
    hub.cli("approval", "approve", pending(hub, task)[0]["id"])
    assert output(ended(alice, "a", task)).strip() == "2"


def test_the_codes_own_requests_are_governed_and_its_clock_stops_for_an_approval(governed):
    rules = 'env.API = "API"\negress = [{ rule = "GET API/ask", ask = true }]'
    hub, alice, api = governed(interpreter(rules))
    py = Context(alice)
    assert py.says(f"{GET}\nget('/other')") == "'no_rule'"
    task = py.send("get('/ask')", wait=False, timeout=5)
    [approval] = pending(hub, task)
    assert Context(alice)("sleep 600", language="shell", timeout=6)["timed_out"]
    hub.cli("approval", "approve", approval["id"])
    ran = result(ended(alice, "py", task))
    assert (ran["stdout"], ran["timed_out"], api.sent("GET")) == ("200\n", False, ["/ask"])


@pytest.mark.parametrize("moment", ["before_action", "after_action"])
def test_hooks_deny_and_redact(governed, moment):
    hook = f'[hooks.h]\non = ["{moment}"]\ncommand = ["./hook"]\n'
    _, alice, _ = governed(hook + interpreter(), files={"hook": REDACT})
    py = Context(alice)
    denied = py.send("print('DENY')")
    assert cause(denied)[0] == "hook_denied" and not output(denied)
    code = "card = str(42 * 101); print(card); _ = open('card', 'w').write(card)"
    events = list(alice.stream("py", message=py.message(code)))
    ran = result(now(alice, "py", events[0]["task"]))
    shown = "?" if moment == "after_action" else "4242"
    assert (ran["stdout"], contents(ran), ran["exit_code"]) == (f"{shown}\n", {"card": shown.encode()}, 0)
    assert ('"4242' in json.dumps(events)) == (moment == "before_action")


def test_budgets_count_commands_their_cost_and_their_processor_time(governed):
    priced = interpreter('commands.cost = 1\nbudget.cost = "2/d"', name="priced")
    cpu = 'task_budget.cpu = "2s"'
    hub, alice, _ = governed(priced + interpreter(cpu) + user(f'tools = ["py.run"]\n{cpu}'))
    py = Context(alice, agent="priced")
    assert [py.says("1"), py.says("2"), py.failure("3")] == ["1", "2", "budget_spent"]
    py = Context(alice)
    py("kept = 1")
    assert py.failure("while True: pass") == "budget_spent" and py.says("kept") == "1"
    task = alice.send("a", "from tools import py; py.run(code='while True: pass')")
    assert state(task) == "FAILED"
    assert [one["failure"] for one in hub.once_logged(kind="action_ended", task=task["id"])] == [
        "budget_spent"
    ]


def test_labels_stay_through_a_rollback_and_go_with_a_fork(governed):
    _, alice, _ = governed(LABEL + interpreter(REACH))
    py = Context(alice)
    assert py.says(f"{GET}\nget('/x')") == "200"
    clean = py.checkpoint()
    py("get('/private/1')")
    fork = py.fork()
    py(operation="rollback", checkpoint=clean)
    assert [context.says("get('/x')") for context in (py, fork)] == ["'label_forbids'"] * 2


def test_labels_pass_between_an_agent_and_its_interpreter_both_ways(governed):
    _, alice, _ = governed(LABEL + interpreter(REACH) + user())
    inside = f"lambda path: py.run(code={GET!r} + f'print(get({{path!r}}))')['stdout'].strip()"
    assert through(alice, f"get('/private/1'); print(({inside})('/x'))") == "label_forbids"
    assert through(alice, f"({inside})('/private/1'); print(get('/x'))") == "label_forbids"
    assert through(alice, f"print(({inside})('/x'), get('/x'))") == "200 200"


def test_an_agent_has_contexts_of_its_own_for_each_caller(governed):
    shell = '[agents.sh]\ndescription = "Runs."\ncommand = ["sh"]\ntools = ["py.run"]\n'
    hub, alice, _ = governed(interpreter() + user() + shell)
    code = """
ran = py.run(code="n = [1]; open('a.bin', 'wb').write(b'\\\\xff'); 1 / 0")
print(ran["exit_code"], "ZeroDivisionError" in ran["stderr"], ran["files"][0]["base64"])
py.checkpoint()
copy = py.fork()["context_id"]
py.run(code="n.append(2)", context_id=copy)
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(4).map(lambda _: py.run(code="n.append(3)"), range(4)))
print(*(py.run(code="len(n)", context_id=name)["stdout"].strip() for name in (copy, "main")))
py.rollback()"""
    assert through(alice, code, contextId="c") == "1 True /w==\n2 5"
    look = "print(py.run(code='n')['stdout'])"
    assert through(alice, look, contextId="c") == "[1]"
    assert through(alice, look, contextId="d") == through(hub.admit("a"), look, contextId="c") == ""
    assert all(Context(alice, name)("n")["new_context"] for name in ("c", "main"))
    assert through(alice, refused("py.run(code='1', language='perl')")) == "invalid_params"

    task = run(alice, "sh", """tool py.run '{"code": "6 * 7"}' | head -1; tool py.fork 2>&1 | cut -d: -f1""")
    assert output(task) == "42\ntool_not_allowed\n"
    assert len(hub.log(kind="sandbox", task=task["id"])) == 2

    task = start(alice, "sh", """tool py.run '{"code": "while True: pass"}'""", contextId="e")
    eventually(lambda: len(hub.log(kind="sandbox", task=task["id"])) == 2)
    alice.result("sh", "CancelTask", id=task["id"])
    assert output(run(alice, "sh", """tool py.run '{"code": "1"}' | head -1""", contextId="e")) == "1\n"


def test_an_edit_of_the_interpreter_reaches_the_agents_that_use_it(governed):
    hub, alice, _ = governed(interpreter('env.WORD = "old"') + user())
    code = "print(py.run(command=['printenv', 'WORD'])['stdout'])"
    assert through(alice, code) == "old"
    hub.configure(hub.config.replace('"old"', '"new"'))
    hub.cli("reload")
    assert through(alice, code) == "new"


def test_a_commands_programs_are_logged_and_a_forbidden_call_costs_the_context(governed):
    hub, alice, _ = governed(interpreter() + user())
    py = Context(alice)
    py("kept = 1")
    entries = hub.log(kind="activity", task=py("mkdir made", language="shell")["id"])
    assert "/usr/bin/mkdir" in [one["path"] for entry in entries for one in entry["programs"]]
    assert {"path": "/tmp/made", "change": "created"} in [one for it in entries for one in it["files"]]
    # Its arguments name nothing, so it would do nothing even if it were let through.
    umount = "import ctypes; ctypes.CDLL(None).umount2(None, 0)"
    assert py.failure(umount) == "forbidden_call" and py("1")["new_context"]
    assert cause(alice.send("a", f"from tools import py; py.run(code={umount!r})"))[0] == "forbidden_call"
    assert [alert["agent"] for alert in hub.log(kind="alert")] == ["py", "py"]


def test_an_interpreters_own_hooks_and_budget_hold_for_an_agent_that_uses_it(governed):
    hook = '[hooks.h]\non = ["before_action"]\nagents = ["py"]\ncommand = ["./hook"]\n'
    table = interpreter(f'budget.actions = "2/d"\n{REACH}')
    _, alice, _ = governed(hook + table + user(), files={"hook": REDACT})
    assert through(alice, refused("py.run(code='# DENY')")) == "hook_denied"
    twice = GET + "get('/x'), get('/x')"
    assert through(alice, f"print(py.run(code={twice!r})['stdout'])") == "(200, 'budget_spent')"
    assert through(alice, refused("py.run(code='1')") + "print(get('/x'))") == "budget_spent\n200"


def test_an_agent_cannot_lend_its_callers_an_interpreter_that_demands_attestation(new_hub):
    config = TRIAL + interpreter('attestation = "trial"') + user().replace(REACH, "")
    assert "needs that `attestation` too" in new_hub(config).cli("policy", "check", status=2).stderr
    new_hub(config + 'attestation = "trial"').cli("policy", "check")


def test_an_agents_contexts_neither_displace_its_callers_nor_lock_it_out(governed):
    _, alice, _ = governed(interpreter("limits.contexts = 2") + user())
    py = Context(alice)
    py("kept = 1")
    assert through(alice, "for name in 'abcd': py.checkpoint(context_id=name)") == ""
    assert py.says("kept") == "1"


def test_what_a_command_leaves_running_is_charged_to_the_next(governed):
    hub, alice, _ = governed(interpreter('task_budget.cpu = "1s"'))
    py = Context(alice)
    wait = "while not os.path.exists('go'): time.sleep(0.02)"
    burn = f"{wait}\n    while time.thread_time() < 1.5: pass\n    open('burnt', 'w')"
    py(f"import os, threading, time\ndef burn():\n    {burn}\nthreading.Thread(target=burn).start()")
    Sandboxes(hub).sh(hub.log(kind="sandbox")[0]["sandbox"], "touch /tmp/go")
    eventually(lambda: "/tmp/burnt" in json.dumps(hub.log(kind="activity")))
    assert py.failure("1") == "budget_spent" and py.says("1") == "1"
