"""One trace from a caller through sandboxes, agents, replicas and hubs, as a real collector receives it."""

import json
import os
import socket

import pytest

from harness import puppet
from harness.cluster import Through
from harness.delegating import delegator, peer, reaching, through
from harness.governed import Api, address, run, shell
from harness.hub import eventually
from harness.keeper import DONE, PROCESS
from harness.monitoring import Metrics, Spans, collector
from harness.partner import message, output, state

CALLERS = "00f067aa0ba902b7"
CHOSEN = "c0ffeec0ffeec0ff"
SHOW = "print(os.environ.get('TRACEPARENT', ''))"
# Calls the agent `far` with a `traceparent` of the agent's own making.
CLAIM = """
trace = {trace!r} or os.environ["TRACEPARENT"].split("-")[1]
urllib.request.install_opener(opener := urllib.request.build_opener())
opener.addheaders = [("traceparent", f"00-{{trace}}-{span}-01"), ("tracestate", "leak=1")]
call("far", "hello")
"""
# An A2A server that answers with the header that it was sent.
TELLER = """
import os, puppet
class Handler(puppet.Handler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.answer({"result": {"message": puppet.said(self.headers["traceparent"] or "")}})
server = puppet.Puppet(int(os.environ["PORT"]), polled=True)
server.RequestHandlerClass = Handler
server.serve_forever()
"""


def traced(caller, trace="", flags="01"):
    trace = trace or os.urandom(16).hex()
    return caller.changed({"traceparent": f"00-{trace}-{CALLERS}-{flags}", "tracestate": "a=1"}), trace


def to(receiver, more=""):
    return f'\n[traces]\nendpoint = "http://{receiver}"\n{more}\n'


def path_to(spans, traceparent, trace):
    """The names of the spans from the caller's down to the one that an agent was given."""
    version, given, span, flags = traceparent.strip().split("-")
    assert (version, given, flags) == ("00", trace, "01")
    chain = spans.chain(span, CALLERS)
    assert {one["trace"] for one in chain} == {trace}
    return [one["name"].removeprefix("invoke_agent ") for one in chain]


@pytest.fixture(scope="module")
def spans():
    with Spans() as spans:
        yield spans


@pytest.fixture(scope="module")
def receiver(spans, tmp_path_factory):
    with collector(tmp_path_factory.mktemp("collector"), spans) as at:
        yield at


@pytest.fixture(scope="module")
def far():
    with puppet.remote() as server:
        yield server


@pytest.fixture(scope="module")
def api():
    with Api() as server:
        yield server


def agents(far):
    remote = f'[agents.far]\ndescription = "Is elsewhere."\nurl = "{far.url}"\n'
    return delegator("lead", "helper", "far") + delegator("helper") + remote


def place(far):
    return f"127.0.0.1:{far.server_address[1]}"


@pytest.fixture(scope="module")
def hub(module_hub, receiver, far, api):
    secret = f'secrets.KEY = {{ secret = "s", hosts = ["{api.url}"], query = "key" }}'
    teller = puppet.sandboxed("teller", "pool = 0").replace(
        '"/agent/puppet.py"', json.dumps(f"import sys; sys.path.append('/agent')\n{TELLER}")
    )
    config = (
        reaching(receiver, place(far), api.address)
        + agents(far)
        + shell("a", secret, f'"* {api.url}/ok"').replace('"API"', f'"{api.url}"')
        + shell("early", "prestart = true", "")
        + teller.replace('"-S"', '"-Sc"')
    )
    hub = module_hub(config + to(receiver, 'service = "front"')).start()
    hub.cli("secret", "set", "s", stdin="hunter2")
    return hub


@pytest.fixture(scope="module")
def alice(hub):
    return hub.admit("lead", "helper", "far", "a", "early", "teller")


@pytest.fixture(scope="module")
def unexported(module_hub, far):
    return module_hub(reaching(place(far)) + agents(far)).start().admit("lead", "helper", "far")


def test_a_trace_goes_from_the_caller_to_a_command_and_the_agent_that_it_calls(alice, spans):
    caller, trace = traced(alice)
    task = caller.send("lead", f"{SHOW}; {through('helper', last=SHOW)}")
    first, second = output(task).split()
    assert path_to(spans, first, trace) == ["lead"]
    assert path_to(spans, second, trace) == ["lead", "helper"]
    [lead] = spans.chain(first.split("-")[2], CALLERS)
    assert lead["nanoseconds"] > 0 and lead["service.instance.id"]
    assert lead.items() >= {
        ("service.name", "front"),
        ("kind", "SPAN_KIND_SERVER"),
        ("gen_ai.agent.name", "lead"),
        ("lazaret.task", task["id"]),
        ("lazaret.partner", alice.did),
        ("lazaret.state", "completed"),
    }
    assert (
        eventually(lambda: [it["parent"] for it in spans.all if it["name"] == "sandbox"].count(lead["id"]))
        == 1
    )


def test_a_server_in_a_sandbox_gets_a_header_and_a_prestarted_command_gets_nothing(alice, spans):
    caller, trace = traced(alice)
    said = caller.rpc("teller", "SendMessage", message=message()).text
    assert path_to(spans, said[said.index(f"00-{trace}") :][:55], trace) == ["teller"]
    assert output(caller.send("early", 'echo "[$TRACEPARENT]"')) == "[]\n"


def test_a_remote_agent_is_sent_the_hubs_own_span_and_no_tracestate(alice, spans, far):
    caller, trace = traced(alice)
    caller.send("lead", "call('far', 'hello')")
    assert path_to(spans, far.calls[-1]["headers"]["traceparent"], trace) == ["lead", "far"]
    assert "tracestate" not in far.calls[-1]["headers"]


def test_a_trace_crosses_to_another_hub(new_hub, hub, receiver, spans):
    near = new_hub("")
    near.configure(reaching(hub, receiver) + peer(near, "there", hub, "helper") + to(receiver))
    caller, trace = traced(near.start().admit("there"))
    given = output(caller.send("there", SHOW))
    assert path_to(spans, given, trace) == ["there", "helper"]
    assert [one["service.name"] for one in spans.chain(given.split("-")[2], CALLERS)] == ["lazaret", "front"]


@pytest.mark.own_store
def test_a_trace_follows_a_request_to_the_replica_that_has_its_context(new_cluster, receiver, spans):
    cluster = new_cluster(reaching(receiver) + PROCESS.keeper() + to(receiver))
    one, two = cluster.replica().start(), cluster.replica().start()
    partner = one.admit("a")
    (first, earlier), (second, trace) = traced(partner), traced(partner)
    context = Through(first, one).send("a", "true", **DONE)["contextId"]
    task = Through(second, two).send("a", "true", contextId=context, **DONE)
    [here], [there] = (
        eventually(lambda it=it: [one for one in spans.all if (one["trace"], one["parent"]) == (it, CALLERS)])
        for it in (earlier, trace)
    )
    assert (there["lazaret.task"], there["service.instance.id"]) == (task["id"], here["service.instance.id"])


def test_with_no_exporter_the_callers_context_is_only_passed_on(unexported, far):
    caller, trace = traced(unexported, flags="00")
    script = f"{SHOW}; {through('helper', last=SHOW)}; call('far', 'hello')"
    given = [*output(caller.send("lead", script)).split(), far.calls[-1]["headers"]["traceparent"]]
    assert given == [f"00-{trace}-{CALLERS}-00"] * 3
    assert output(unexported.send("lead", script)).split() == []
    assert "traceparent" not in far.calls[-1]["headers"]


@pytest.mark.parametrize("foreign", ["", "ab" * 16], ids=["own trace", "foreign trace"])
def test_what_an_agent_puts_in_its_traceparent_never_reaches_a_remote_agent(
    alice, unexported, spans, far, foreign
):
    for partner in (unexported, alice):
        caller, trace = traced(partner)
        far.calls.clear()
        caller.send("lead", CLAIM.format(trace=foreign, span=CHOSEN))
        sent = far.calls[-1]["headers"]["traceparent"]
        assert trace in sent
        assert [word for word in (CHOSEN, "ab" * 16, "leak=") if word in str(far.calls)] == []
    if foreign:
        assert path_to(spans, sent, trace) == ["lead", "far"]
    else:
        assert [one["name"] for one in spans.chain(sent.split("-")[2], CHOSEN)] == ["invoke_agent far"]


def test_a_malformed_traceparent_is_ignored(alice, unexported):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    good = f"00-{trace}-{CALLERS}-01"
    for bad in (good.upper(), f"{good}-x", f"ff{good[2:]}", good.replace(CALLERS, "0" * 16), "$(id)" * 500):
        given = output(alice.changed({"traceparent": bad}).send("a", "echo $TRACEPARENT")).strip()
        assert len(given) == len(good) and trace not in given
    assert output(unexported.changed({"traceparent": f"{good}-x"}).send("lead", SHOW)).strip() == ""


def test_spans_say_what_was_done_and_hold_no_payload_query_or_secret(alice, spans, api):
    caller, trace = traced(alice)
    script = (
        'get "/ok?key=$KEY&q=PRIVATE" -d PRIVATE -H "X-A: PRIVATE"; get /no?PRIVATE; echo PRIVATE >&2; exit 3'
    )
    run(caller, "a", script)
    assert "hunter2" in api.seen[-1].path
    found = spans.of(trace, 4)
    [task] = [one for one in found if one["name"] == "invoke_agent a"]
    assert (task["lazaret.state"], task["error"]) == ("failed", task["error.type"])
    assert [
        (
            one["parent"],
            one["lazaret.method"],
            one["lazaret.url"],
            one.get("http.response.status_code"),
            one["error"],
        )
        for one in sorted((one for one in found if one["name"] == "action"), key=lambda one: one["error"])
    ] == [
        (task["id"], "POST", f"{api.url}/ok", 200, ""),
        (task["id"], "GET", f"{api.url}/no", None, "no_rule"),
    ]
    sent = b"".join(request.body for request in spans.seen)
    assert b"PRIVATE" not in sent and b"hunter2" not in sent


def test_labelled_work_chooses_nothing_that_a_span_holds(governed):
    label = '[labels.pii]\nsources = ["GET API/private/*"]\nsinks = ["GET API/sink/*"]\n'
    with Spans() as direct:
        _, alice, _ = governed(shell("a") + label + to(direct.address), direct)
        caller, trace = traced(alice)
        claim = f"-H 'traceparent: 00-{trace}-{CHOSEN}-01'"
        run(caller, "a", f"get /private/1; get /LEAKED; get /sink/LEAKED {claim}")
        actions = [one for one in direct.of(trace, 5) if one["name"] == "action"]
        assert sorted(one["error"] for one in actions) == ["", "", "label_forbids"]
        sent = b"".join(request.body for request in direct.seen)
        assert b"/private/1" in sent and b"LEAKED" not in sent and bytes.fromhex(CHOSEN) not in sent


def exporting(new_hub, at, more=""):
    metrics = Metrics()
    hub = new_hub(reaching(at) + shell("a", egress="") + to(at, more) + metrics.table).start()
    return hub, hub.admit("a"), metrics


def test_the_trace_id_decides_what_is_sampled_and_all_that_is_kept_is_sent_at_a_stop(new_hub):
    with Spans() as direct:
        hub, alice, _ = exporting(new_hub, direct.address, "sample = 0.5")
        kept, left = "1" * 32, "e" * 32
        for trace, asked, given in ((left, "01", "00"), (kept, "00", "01")):
            assert output(traced(alice, trace, asked)[0].send("a", "echo $TRACEPARENT")).endswith(
                f"-{given}\n"
            )
        traced(alice, kept)[0].send("a", "sleep 100", wait=False)
        hub.stop()
        # The hub waits only so long for the receiver to have read them.
        eventually(lambda: sum(one["name"] == "invoke_agent a" for one in direct.all) == 2)
        assert {one["trace"] for one in direct.all} == {kept}


def test_the_receiver_gets_its_credential_and_a_batch_again_only_if_that_may_help(new_hub):
    with Spans() as direct:
        hub, alice, metrics = exporting(new_hub, direct.address, 'credential = { secret = "otlp" }')
        with metrics.moving({"spans_total fate=dropped": 2}):
            alice.send("a", "true")
        assert direct.seen == []
        hub.cli("secret", "set", "otlp", stdin="for-the-receiver")
        direct.statuses = [503]
        with metrics.moving({"spans_total fate=dropped": 0, "spans_total fate=exported": 2}):
            alice.send("a", "true")
        direct.statuses = [401, 401]
        with metrics.moving({"spans_total fate=dropped": 2, "spans_total fate=exported": 0}):
            alice.send("a", "true")
        sent = {(one.path, one.headers["authorization"]) for one in direct.seen}
        assert sent == {("/v1/traces", "Bearer for-the-receiver")}
        hub.once_said("spans are being dropped")


def test_a_receiver_that_is_down_or_hangs_holds_up_no_task_and_no_stop(new_hub):
    with socket.socket() as closed, Spans() as hanging:
        closed.bind(("127.0.0.1", 0))
        _, bob, down = exporting(new_hub, address(closed))
        assert state(bob.send("a", "true")) == "COMPLETED"

        hanging.open.clear()
        hub, alice, metrics = exporting(new_hub, hanging.address)
        alice.send("a", "true")
        eventually(lambda: hanging.seen)
        assert [state(alice.send("a", "true")) for _ in range(3)] == ["COMPLETED"] * 3
        assert metrics("spans_total", fate="exported") == 0
        hub.stop()

        eventually(lambda: down("spans_total", fate="dropped"))
        assert down("spans_total", fate="exported") == 0
