"""What an operator must approve: held exactly, spent once, and checked again when it goes."""

import json
import time

import pytest

from harness import keeper, puppet
from harness.governed import GIVE_UP, TOOLS, Api, ask, codes, ended, now, pending, shell, start
from harness.hub import eventually
from harness.partner import cause, output, state

ASKS = '"* API/*", { rule = "POST API/pay", effect = "financial", ask = true }'


def states(hub, task):
    return [entry["state"] for entry in hub.log(kind="approval", task=task["id"])]


def test_a_request_is_held_shown_announced_and_sent_once(governed):
    with Api() as office:
        secret = 'secrets.TOKEN = { secret = "s", hosts = ["API"] }\nlimits.timeout = "4s"'
        config = f'[approvals]\nwebhook = "{office.url}/new"\n{shell("a", secret, ASKS)}'
        hub, alice, api = governed(config, office)
        hub.cli("secret", "set", "s", stdin="hunter2")
        body = "$(printf 'sum=5\\n\\033[2Jstate  approved')"
        pay = f"""try '/pay?to=b' -H "Authorization: $TOKEN" -d "{body}"\n"""
        task = start(alice, "a", pay * 2)
        [first] = pending(hub, task)
        held = time.monotonic()
        announced = json.loads(eventually(lambda: office.seen)[0].body)
        assert announced["approval"]["id"] == first["id"] and "sum=5" not in str(announced)
        assert "signature-input" in office.seen[0].headers

    shown = hub.cli("approval", "show", first["id"]).stdout
    assert f"| POST {api.url}/pay?to=b\n" in shown and "| sum=5\n| \\u{1b}[2Jstate" in shown
    assert "hunter2" not in shown and "financial" in shown
    assert "sum=5" not in str(hub.log())
    # Longer than the task's whole time limit.
    time.sleep(max(0, held + 4.2 - time.monotonic()))
    waiting = now(alice, "a", task)
    assert (state(waiting), cause(waiting)[0], api.seen) == ("WORKING", "awaiting_approval", [])

    hub.cli("approval", "approve", first["id"])
    assert "approval_closed" in hub.cli("approval", "approve", first["id"], status=1).stderr
    [second] = pending(hub, task)
    hub.cli("approval", "reject", second["id"], "--note", "once is enough")
    assert output(ended(alice, "a", task)) == "200 \n403 approval_rejected\n"
    assert [one.headers["authorization"] for one in api.seen] == ["hunter2"]
    assert states(hub, task) == ["pending", "approved", "spent", "pending", "rejected"]
    assert hub.log(kind="egress", task=task["id"])[0]["approval"] == first["id"]
    assert ask(hub, "approval", "show", first["id"])["held"] is None


@pytest.mark.parametrize(
    ("again", "is_same"),
    [
        ("/pay -d 5 -H 'X-Request-Id: 2' -H 'X-Mine: 2'", True),
        ("/pay -d 6", False),
        ("'/pay?x' -d 5", False),
        ("/pay -d 5 -H 'X-Account: other'", False),
        ("/PAY/ -d 5", False),
    ],
)
def test_only_the_same_request_finds_its_approval_after_a_timeout(governed, again, is_same):
    hub, alice, api = governed(f'approvals.volatile = ["X-Mine"]\n{shell("a", egress=ASKS)}')
    pay = "give_up curl -s $API/pay -d 5 -H 'X-Request-Id: 1'"
    task = start(alice, "a", f"{GIVE_UP} {pay}; get /gate >/dev/null; try {again}")
    [first] = pending(hub, task)
    api.cue.set()
    eventually(lambda: "/gate" in api.sent("GET"))
    hub.cli("approval", "approve", first["id"])
    api.open.set()
    if not is_same:
        hub.cli("approval", "reject", pending(hub, task)[0]["id"])
    last = "200 \n" if is_same else "403 approval_rejected\n"
    assert output(ended(alice, "a", task)) == f"143\n{last}" and len(api.sent()) == is_same


def test_an_approval_belongs_to_one_task_and_ends_with_it(governed):
    hub, alice, api = governed(shell("a", egress=ASKS))
    first = start(alice, "a", f"{GIVE_UP} give_up curl -s $API/pay -d 5; get /gate")
    [approval] = pending(hub, first)
    api.cue.set()
    eventually(lambda: "/gate" in api.sent("GET"))
    hub.cli("approval", "approve", approval["id"])
    second = start(alice, "a", "try /pay -d 5")
    pending(hub, second)
    for task in (first, second):
        alice.result("a", "CancelTask", id=task["id"])
    assert ask(hub, "approval", "list") == [] and api.sent() == []
    assert states(hub, first) == ["pending", "approved", "void"]


def test_an_approval_expires_to_a_denial(governed):
    hub, alice, api = governed(f'approvals.expires = "300ms"\n{shell("a", egress=ASKS)}')
    task = ended(alice, "a", start(alice, "a", "try /pay -d 5; try /pay -d 5"))
    assert output(task) == "403 approval_expired\n" * 2 and api.seen == []
    assert states(hub, task) == ["pending", "expired"]


def test_a_task_cannot_wear_its_operator_down(governed):
    hub, alice, _ = governed(f'approvals.expires = "1ms"\n{shell("a", egress=ASKS)}')
    task = ended(alice, "a", start(alice, "a", "for n in $(seq 17); do try /pay -d $n; done"))
    assert codes(hub, task) == ["approval_expired"] * 16 + ["too_many_approvals"]


@pytest.mark.parametrize("change", ["label", "rule", "policy", "secret", "binding"])
def test_what_has_changed_while_it_waited_still_stops_it(governed, change):
    label = '[labels.l]\nsources = ["GET API/private"]\ncallers = ["*"]\n'
    secret = 'secrets.TOKEN = { secret = "s", hosts = ["API"] }'
    hub, alice, api = governed(label + shell("a", secret, ASKS))
    hub.cli("secret", "set", "s", stdin="hunter2")
    read = "get /gate; get /private" if change == "label" else ""
    task = start(alice, "a", f'({read or ":"}) >/dev/null & try /pay -d 5 -H "Authorization: $TOKEN"')
    [approval] = pending(hub, task)
    api.open.set()
    if change == "label":
        eventually(lambda: "/private" in api.sent("GET"))
    elif change == "secret":
        hub.cli("secret", "remove", "s")
    elif change == "binding":
        hub.configure(hub.config.replace("secrets.TOKEN", "secrets.OTHER"))
        hub.cli("reload")
    else:
        hub.write("no.cedar", "forbid (principal, action, resource) when { context has effect };")
        edited = hub.config.replace('"* http', '"GET http').replace('"POST http', '"PUT http')
        hub.configure(edited if change == "rule" else f'policies = ["no.cedar"]\n{hub.config}')
        hub.cli("reload")
    hub.cli("approval", "approve", approval["id"])
    code = {"label": "label_forbids", "rule": "rule_withdrawn", "policy": "policy_denied"}
    code["binding"] = code["rule"]
    assert output(ended(alice, "a", task)) == f"403 {code.get(change, 'secret_missing')}\n"
    assert api.sent() == [] and "spent" not in states(hub, task)


def test_a_revoked_partners_request_cannot_be_approved(governed):
    hub, alice, api = governed(shell("a", egress=ASKS))
    task = start(alice, "a", "try /pay -d 5")
    [approval] = pending(hub, task)
    hub.cli("partner", "revoke", alice.did)
    hub.cli("approval", "approve", approval["id"], status=None)
    eventually(lambda: "void" in states(hub, task))
    assert api.seen == []


def test_an_approval_outlasts_the_hub_for_a_task_that_is_retried(governed):
    hub, alice, api = governed(shell("a", "retries = 1", ASKS))
    task = start(alice, "a", "try /pay -d 5")
    [approval] = pending(hub, task)
    hub.kill()
    hub.cli("approval", "approve", approval["id"])
    hub.start()
    assert output(ended(alice, "a", task)) == "200 \n" and api.sent() == ["/pay 5"]
    assert states(hub, task) == ["pending", "approved", "spent"]


def test_an_author_can_approve_with_no_hub_serving(governed):
    hub, _, api = governed(shell("a", egress=ASKS))
    hub.stop()
    with hub.spawn("run", "a", f"{TOOLS}get /pay -d 5") as running:
        assert "approval" in running.stderr.readline()
        hub.cli("approval", "approve", eventually(lambda: ask(hub, "approval", "list"))[0]["id"])
        assert '"id": 1' in running.stdout.read()
    assert running.returncode == 0 and api.sent() == ["/pay 5"]


def test_a_server_that_may_ask_works_on_one_task_at_a_time_with_its_clock_stopped(governed):
    more = f'env.API = "API"\negress = [{ASKS}]\nsandbox_per = "caller"\nlimits.timeout = "5s"'
    hub, alice, api = governed(keeper.PROCESS.keeper(more=more))
    first = start(alice, "a", "try /pay -d 5", **keeper.DONE)
    [approval] = pending(hub, first)
    second = start(alice, "a", "try /pay -d 5", **keeper.DONE)
    time.sleep(5.2)
    assert [state(now(alice, "a", task)) for task in (first, second)] == ["WORKING", "SUBMITTED"]
    hub.cli("approval", "approve", approval["id"])
    assert keeper.said(ended(alice, "a", first))["out"] == "200 \n"
    pending(hub, second)
    assert api.sent() == ["/pay 5"]


def test_a_server_cannot_work_beside_another_task_by_saying_that_it_waits(governed):
    hub, alice, api = governed(puppet.sandboxed("p", f'egress = [{ASKS}]\nsandbox_per = "caller"'))
    feint = puppet.steps({"state": "AUTH_REQUIRED"}, {"fetch": f"{api.url}/gate"}, puppet.DONE)
    first = alice.send("p", wait=False, **feint)
    eventually(lambda: api.seen)
    second = alice.send("p", wait=False)
    assert state(now(alice, "p", second)) == "SUBMITTED"
    api.open.set()
    ended(alice, "p", second)
    steps = [(entry["kind"], entry["task"]) for entry in hub.log() if entry["kind"] in ("sandbox", "outcome")]
    assert [task for kind, task in steps if kind == "sandbox"] == [first["id"], second["id"]]
