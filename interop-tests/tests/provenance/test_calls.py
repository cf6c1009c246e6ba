"""One sandboxed agent calls another on the same hub, and gets no more than its own caller has."""

import json
import signal
import sys

import httpx
import pytest
import stock

from harness.attesting import Exchange
from harness.delegating import PROVENANCE, children, delegator, receipt, through, verify
from harness.governed import Api, ask, codes, ended, now, pending, pointed_at
from harness.hub import CHECKOUT, TRIAL, eventually
from harness.partner import Caller, cause, message, output, state

API = '"* API/*"'
FAMILY = (
    delegator("lead", "middle", "leaf", "private", "open", more="limits.calls = 3", egress=API)
    + delegator("middle", "leaf", "lead", "other", egress=API)
    + delegator("shallow", "middle", "leaf", more="limits.depth = 1")
    + delegator("front", "private", "open", more="public = true")
    + "".join(delegator(name, egress=API) for name in ("leaf", "other", "private"))
    + delegator("open", more="public = true")
)


@pytest.fixture(scope="module")
def api():
    with Api() as server:
        yield server


@pytest.fixture(scope="module")
def hub(module_hub, api):
    return module_hub(pointed_at(api, FAMILY)).start()


@pytest.fixture
def alice(hub):
    return hub.admit("lead", "middle", "shallow", "leaf", "other")


def says(caller, agent, script):
    task = caller.send(agent, script)
    assert state(task) == "COMPLETED", task["status"]
    return output(task).strip()


def started(hub, task, count=1):
    return eventually(lambda: len(found := children(hub, task)) == count and found)


@pytest.mark.parametrize(
    ("sdk", "client", "binding"),
    [
        ("1.x", "python_1.py", "JSONRPC"),
        ("1.x", "python_1.py", "HTTP+JSON"),
        ("0.3", "python_0_3.py", "JSONRPC"),
    ],
)
def test_a_stock_client_calls_from_inside_a_sandbox(governed, needs, sdk, client, binding):
    python = stock.SERVERS[sdk][0]
    command = [str(python), f"/agent/{client}", "http://lazaret.internal/agents/actor/", binding]
    mounts = sorted({str(python.parents[1]), sys.base_prefix} - {"/usr"})
    hub, alice, _ = governed(f"""
[agents.actor]
{stock.sandboxed(needs, "1.x")}
[agents.client]
description = "Makes the calls in its message."
command = {json.dumps(command)}
files = "{CHECKOUT / "interop-tests/clients"}"
mounts = {json.dumps(mounts)}
calls = ["actor"]
pool = 0
""")
    part = {"text": "spell żółw"}
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [part]}
    if sdk == "0.3":
        message |= {"role": "user", "parts": [{"kind": "text", **part}]}
    method = "message/stream" if sdk == "0.3" else "SendStreamingMessage"
    task = alice.send("client", json.dumps({"method": method, "params": {"message": message}}))
    assert state(task) == "COMPLETED", hub.stderr()
    *events, end = map(json.loads, output(task).splitlines())
    assert end == {} and len(events) > 4 and "completed" in json.dumps(events[-1]).lower()
    assert verify([hub], receipt(alice, task))["hops"] == 2
    eventually(lambda: ask(hub, "sandbox", "list") == [])


def test_each_hop_commits_to_the_action_that_started_it(hub, alice):
    task = alice.send("lead", through("middle", "leaf"))
    assert output(task) == "done\n"
    [middle] = children(hub, task)
    [action] = hub.log(kind="egress", task=task["id"])
    [admission] = hub.log(kind="admission", task=middle["task"])
    assert (action["url"], action["effect"], admission["parent"]) == ("agent:middle", "send", action["hash"])
    assert admission["caller"] == {"kind": "agent", "authority": "hub", "subject": "lead"}
    assert (admission["partner"], admission["credential"]) == (alice.did, None)
    assert admission["terms"]["origin"]["subject"] == alice.did and admission["terms"]["scope"] == ["leaf"]
    [outcome] = hub.log(kind="outcome", task=task["id"])
    assert outcome["calls"] == [{"task": middle["task"], "agent": "middle", "entry": admission["hash"]}]
    drawn = hub.cli("task", "show", task["id"]).stdout
    assert f"\n└─ middle {middle['task']} (completed)\n" in drawn and "\n   └─ leaf " in drawn


@pytest.mark.parametrize(
    ("agents", "answer"),
    [
        (["lead", "other"], "call_not_allowed"),
        (["lead", "nobody"], "call_not_allowed"),
        (["leaf", "other"], "call_not_allowed"),
        (["lead", "private"], "call_not_granted"),
        (["lead", "open"], "done"),
        (["middle", "other"], "done"),
        (["lead", "middle", "other"], "call_not_granted"),
        (["middle", "lead", "middle"], "delegation_cycle"),
        (["shallow", "middle"], "done"),
        (["shallow", "middle", "leaf"], "delegation_too_deep"),
    ],
)
def test_a_call_must_be_within_every_list_above_it_and_the_callers_grant(hub, alice, agents, answer):
    task = alice.send(agents[0], through(*agents[1:]))
    assert output(task).strip() == answer
    if len(agents) == 2:
        assert codes(hub, task) == ["allowed" if answer == "done" else answer]


def test_an_anonymous_caller_reaches_only_public_agents_and_the_operator_all(hub):
    script = "print(call('private', 'print(1)'), call('open', 'print(2)'))"
    assert says(Caller(hub.url), "front", script) == "call_not_granted 2"
    assert hub.cli("run", "front", script).stdout == "1 2\n"


def test_a_sandbox_is_shown_only_the_agents_that_it_may_call(alice):
    listed = json.loads(says(alice, "lead", "print(fetch(AGENTS))"))["agents"]
    assert [one["name"] for one in listed] == ["leaf", "middle", "open"]
    card = "print(fetch(AGENTS + '/%s/.well-known/agent-card.json'))"
    assert "call_not_granted" in says(alice, "lead", card % "private")
    urls = {one["url"] for one in json.loads(says(alice, "lead", card % "leaf"))["supportedInterfaces"]}
    assert {url.rstrip("/") for url in urls} == {"http://lazaret.internal/agents/leaf"}


def test_a_task_sees_only_its_own_children_and_its_caller_none(hub, alice):
    own, earlier = alice.send("leaf", "1"), says(alice, "lead", "print(send('leaf', '1')['id'])")
    script = f"""
mine = send('leaf', '1')['id']
print([one['id'] for one in rpc('leaf', 'ListTasks')['tasks']] == [mine])
print(rpc('leaf', 'GetTask', id={own["id"]!r}), rpc('leaf', 'CancelTask', id={earlier!r}))
print(rpc('leaf', 'CreateTaskPushNotificationConfig', taskId=mine, url='https://localhost:9/'))
print('{PROVENANCE}' in fetch(f'{{AGENTS}}/leaf/receipts/{{mine}}'))
"""
    assert says(alice, "lead", script).split() == ["True", *["task_not_found"] * 2, "anonymous_push", "False"]
    assert [one["id"] for one in alice.result("leaf", "ListTasks")["tasks"]] == [own["id"]]


def test_fan_out_is_bounded_and_a_refused_call_takes_no_place(hub, alice):
    script = "print(send('leaf', '', taskId='none'), *[call('leaf', 'print(1)') for _ in range(4)])"
    assert says(alice, "lead", script) == "task_not_found 1 1 1 too_many_calls"


def test_children_count_against_their_partners_quota(hub):
    partner = hub.admit("lead", "leaf", options=("--quota", "2/d"))
    first, second = says(partner, "lead", "print(call('leaf', 'print(1)'), call('leaf'))").split()
    assert (first, "quota" in second) == ("1", True)


@pytest.mark.parametrize("end", ["cancel", "exit", "revoke"])
def test_children_end_before_their_parent_does(hub, alice, api, end):
    before, inner = len(api.seen), "api('/here'); hang()"
    script = f"send('middle', {through('leaf', last=inner)!r}, wait=False)\n"
    task = alice.send("lead", script + ("api('/gate')" if end == "exit" else "hang()"), wait=False)
    eventually(lambda: "/here" in [one.path for one in api.seen[before:]])
    if end == "cancel":
        alice.result("lead", "CancelTask", id=task["id"])
    elif end == "revoke":
        hub.cli("partner", "revoke", alice.did)
    else:
        api.open.set()
    eventually(lambda: hub.log(kind="outcome", task=task["id"]))
    api.open.clear()
    tree = ask(hub, "task", "show", task["id"])
    ids = [one["facts"]["task"] for one in (tree["calls"][0]["calls"][0], tree["calls"][0], tree)]
    outcomes = [one for one in hub.log(kind="outcome") if one["task"] in ids]
    assert [one["task"] for one in outcomes] == ids
    assert "TASK_STATE_COMPLETED" not in [one["state"] for one in outcomes[:2]]
    assert verify([hub], json.loads(hub.cli("receipt", "export", task["id"]).stdout))["hops"] == 3


def test_a_parents_time_limit_ends_its_children(governed):
    hub, alice, _ = governed(delegator("lead", "leaf", more='limits.timeout = "5s"') + delegator("leaf"))
    task = alice.send("lead", through("leaf", last="hang()"))
    assert [cause(task)[0], children(hub, task)[0]["code"]] == ["time_limit", "parent_ended"]


def test_a_childs_actions_are_charged_to_every_task_above_it(governed):
    _, alice, api = governed(
        delegator("lead", "leaf", more="task_budget.actions = 3", egress=API) + delegator("leaf", egress=API)
    )
    script = through("leaf", last="print([api('/x') for _ in range(3)][-1])") + "; print(api('/y'))"
    assert says(alice, "lead", script).split() == ["budget_spent"] * 2
    assert api.sent("GET") == ["/x", "/x"]


def test_labels_flow_down_and_back_up(governed):
    label = '[labels.customer]\nsources = ["GET API/crm"]\ncallers = ["alice"]\n'
    hub, alice, api = governed(label + delegator("lead", "leaf", egress=API) + delegator("leaf", egress=API))
    leak = "print(api('/leak', 'x'))"
    assert says(alice, "lead", "api('/crm'); " + through("leaf", last=leak)) == "label_forbids"
    assert says(alice, "lead", f"call('leaf', \"api('/crm')\"); {leak}") == "label_forbids"
    stranger = hub.admit("lead", "leaf").send("lead", through("leaf", last="print(api('/crm'))"))
    assert (cause(stranger)[0], output(stranger), api.sent()) == ("output_withheld", "", [])


def test_a_call_is_an_action_for_policies_and_approvals(governed):
    policy = """
    @id("no-gossip") forbid(principal, action == Action::"delegate", resource)
    when { context.agent == "gossip" };
    @id("direct") forbid(principal, action == Action::"admit", resource == Agent::"aloof")
    when { principal.via.contains("lead") };
    """
    lead = delegator("lead", "gossip", "aloof", "ASKED").replace('"ASKED"', '{ agent = "payer", ask = true }')
    others = "".join(map(delegator, ["gossip", "aloof", "payer"]))
    hub, alice, _ = governed(f'policies = ["p.cedar"]\n{lead}{others}', files={"p.cedar": policy})
    task = alice.send("lead", "print(call('gossip'), call('aloof'))")
    assert output(task).split() == codes(hub, task) == ["policy_denied"] * 2
    assert says(alice, "aloof", "print(1)") == "1"
    hub.cli("policy", "explain", "aloof")
    assert "direct" in hub.cli("policy", "explain", "aloof", "--via", "lead", status=1).stdout

    task = alice.send("lead", through("payer", last="print('paid')"), wait=False)
    [approval] = pending(hub, task)
    assert "paid" in hub.cli("approval", "show", approval["id"]).stdout and children(hub, task) == []
    hub.cli("approval", "approve", approval["id"])
    assert output(ended(alice, "lead", task)) == "paid\n"
    [approved] = verify([hub], receipt(alice, task))["tree"]["summary"]["approvals"]
    assert (approved["approval"], approved["state"]) == (approval["id"], "spent")


def test_a_childs_approval_holds_its_parent_too(governed):
    hub, alice, api = governed(
        delegator("lead", "leaf") + delegator("leaf", egress='{ rule = "POST API/pay", ask = true }')
    )
    task = alice.send("lead", through("leaf", last="api('/pay', '5')"), wait=False)
    [approval] = pending(hub, {"id": started(hub, task)[0]["task"]})
    eventually(lambda: "awaiting_approval" in json.dumps(now(alice, "lead", task)["status"]))
    hub.cli("approval", "approve", approval["id"])
    assert (state(ended(alice, "lead", task)), api.sent()) == ("COMPLETED", ["/pay 5"])


def test_a_retried_parent_gets_the_child_that_it_started_before(governed):
    hub, alice, api = governed(
        delegator("lead", "leaf", more="retries = 1\nlimits.calls = 1", egress=API)
        + delegator("leaf", egress=API)
    )
    script = through("leaf", last="print(api('/pay', '5'))") + "; sys.exit(json.loads(api('/n'))['id'] < 3)"
    task = alice.send("lead", script)
    assert (state(task), api.sent(), len(children(hub, task))) == ("COMPLETED", ["/pay 5"], 1)
    assert '"/pay"' in output(task) and verify([hub], receipt(alice, task))["hops"] == 2


def test_attestation_is_never_handed_down(new_hub):
    policy = 'forbid(principal, action, resource == Agent::"leaf") unless { principal.attested };'
    guarded = delegator("guarded", "leaf", more='attestation = "trial"')
    hub = new_hub(f'policies = ["p.cedar"]\n{TRIAL}{guarded}{delegator("leaf")}')
    hub.write("p.cedar", policy)
    partner = hub.start().admit("guarded", "leaf")
    assert says(Exchange(hub, partner).attested(), "guarded", through("leaf")) == "policy_denied"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (delegator("a", "bee") + delegator("be"), "`be`"),
        (delegator("a", "a"), "cannot call itself"),
        (TRIAL + delegator("a", "b") + delegator("b", more='attestation = "trial"'), "never handed down"),
        (
            '[agents.a]\ndescription = "A."\nurl = "https://localhost/a"\npeer.credential = "c"',
            "/agents/NAME/",
        ),
    ],
)
def test_a_mistake_in_calls_is_named_on_load(new_hub, config, words):
    assert words in new_hub(config).cli("run", "a", "", status=2).stderr


def test_a_tree_that_a_crash_interrupts_still_has_its_receipt(governed):
    hub, alice, _ = governed(delegator("lead", "leaf") + delegator("leaf"))
    task = alice.send("lead", through("leaf", last="hang()"), wait=False)
    started(hub, task)
    hub.kill()
    hub.start()
    verdict = verify([hub], receipt(alice, ended(alice, "lead", task)))
    assert [verdict["tree"]["calls"][0]["facts"]["state"], verdict["hops"]] == ["TASK_STATE_FAILED", 2]


def test_a_task_that_is_given_time_to_end_can_still_call(governed):
    hub, alice, api = governed(delegator("lead", "leaf", egress=API) + delegator("leaf", egress=API))
    alice.send("lead", "api('/gate'); " + through("leaf", last="api('/late', 'x')"), wait=False)
    eventually(lambda: api.seen)
    hub.process.send_signal(signal.SIGTERM)
    eventually(lambda: is_closed(alice))
    api.open.set()
    assert (hub.process.wait(60), api.sent()) == (0, ["/late x"])


def is_closed(caller):
    try:
        return "error" in caller.rpc("leaf", "SendMessage", message=message("1")).json()
    except httpx.TransportError:
        return True


def test_children_cannot_be_put_in_another_order(hub, alice):
    tree = receipt(alice, alice.send("lead", "call('leaf', '1'); call('middle', '2')"))
    first, second = tree["calls"]
    for calls, hop in ([second, first], "1.1"), ([second], "1.1"), ([first], "1.2"), ([first, first], "1.2"):
        assert verify([hub], {**tree, "calls": calls})["at"]["hop"] == hop
