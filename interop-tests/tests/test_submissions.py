"""A submitted agent's life: approval, new versions, and each way in which it stops."""

import json
import socket
from pathlib import Path

import pytest

from harness import puppet
from harness.hub import AGENTS, eventually
from harness.partner import Caller, message, state
from harness.stored import sql
from harness.submitting import PROFILES, Owner, answer, approve, card, flip, shelved, shown

PUPPET = Path(puppet.__file__).parent
SERVER = {"protocol": "a2a", "command": ["python3", "-S", "/agent/puppet.py"]}


@pytest.fixture
def hub(new_hub):
    return new_hub(PROFILES).start()


@pytest.fixture
def owner(hub):
    return Owner(hub)


def working(caller):
    """A task that would go on for ten minutes."""
    task = caller.send("tool", "sleep 600", wait=False)["id"]
    eventually(lambda: state(caller.result("tool", "GetTask", id=task)) == "WORKING")
    return task


def outcome(hub, task):
    return eventually(lambda: hub.log(kind="outcome", task=task))[0]["code"]


def test_it_runs_only_once_approved_and_stops_when_one_byte_changes(hub, owner):
    first = owner.submit("echo one\n")
    assert (answer(owner), card(hub).status_code) == ("unknown_agent", 404)
    assert owner.listed()["state"] == "pending" and hub.runs_no_sandbox()
    assert approve(hub, first).stdout == "tool: running\n"
    assert answer(owner) == "one"

    assert owner.submit("echo one\n") == first and answer(owner) == "one"
    second = owner.submit("echo One\n")
    assert second != first and answer(owner) == "unknown_agent"
    review = shown(hub)
    assert [(line["change"], line["key"]) for line in review["files"]] == [("changed", "main.sh")]
    assert [line["key"] for line in review["asks"] if line["change"] != "same"] == ["files"]
    hub.cli("agent", "unpack", "tool", second, "read")
    assert (hub.folder / "read/main.sh").read_text() == "echo One\n"
    assert "digest_mismatch" in approve(hub, first, status=1).stderr
    approve(hub, second)
    assert answer(owner) == "One" and not shelved(hub, first).exists()


def test_it_stops_when_it_asks_for_more(hub, owner):
    approve(hub, owner.submit())
    task = working(owner)
    more = owner.submit(egress=["GET https://api.example.com/*"])
    assert answer(owner) == "unknown_agent" and outcome(hub, task) == "agent_stopped"
    [line] = [line for line in shown(hub)["asks"] if line["change"] != "same"]
    assert (line["change"], line["value"]) == ("added", "GET https://api.example.com/*")
    hub.cli("agent", "reject", "tool", more, "--note", "no egress")
    assert (owner.listed()["state"], owner.listed()["note"]) == ("rejected", "no egress")
    assert "digest_mismatch" in approve(hub, more, status=1).stderr


def test_an_approval_does_not_pass_to_a_newer_upload(hub, owner):
    reviewed, newer = owner.submit("echo good\n"), owner.submit("echo bad\n")
    assert "digest_mismatch" in approve(hub, reviewed, status=1).stderr
    assert "digest_mismatch" in hub.cli("agent", "reject", "tool", reviewed, status=1).stderr
    approve(hub, newer[:-1], status=2)
    assert answer(owner) == "unknown_agent" and owner.listed()["pending"] == newer


def test_the_approved_version_can_serve_while_the_next_waits(hub, owner):
    approve(hub, owner.submit())
    task, second = working(owner), owner.submit("echo two\n", "--keep-serving")
    assert answer(owner) == "ran"
    approve(hub, second)
    assert answer(owner) == "two" and state(owner.result("tool", "GetTask", id=task)) == "WORKING"
    hub.cli("agent", "stop", "tool")
    assert outcome(hub, task) == "agent_stopped" and answer(owner) == "unknown_agent"
    approve(hub, second)
    assert answer(owner) == "two"


def test_going_back_to_the_running_version_stops_nothing(hub, owner):
    approve(hub, first := owner.submit())
    owner.submit("echo two\n", "--keep-serving")
    assert owner.submit() == first and answer(owner) == "ran" and owner.listed()["pending"] is None


def test_new_files_cannot_push_a_change_out_of_sight(hub, owner):
    approve(hub, owner.submit())
    for number in range(50):
        (owner.folder / f"a{number}").touch()
    owner.submit("echo two\n")
    said = hub.cli("agent", "show", "tool").stdout
    assert "main.sh" in said.split("asks for")[0] and "and 11 more added" in said


def test_the_card_and_the_log_name_the_signer(hub, owner):
    version = owner.submit(version="2.1")
    approve(hub, version, "--tag", "acme")
    published = card(hub).json()
    [about] = [one for one in published["capabilities"]["extensions"] if "submission" in one["uri"]]
    assert (about["params"]["signer"], about["params"]["digest"]) == (owner.did, version)
    assert (published["version"], published["skills"][0]["tags"]) == ("2.1", ["acme"])
    assert hub.cli("call", f"{hub.url}/agents/tool/", "echo hi", *owner.flags).stdout == "hi\n"
    assert hub.log(kind="admission")[0]["submitted"] == about["params"]
    assert hub.cli("run", "tool", "echo operator").stdout == "operator\n"
    steps = hub.log(kind="submission", agent="tool", signer=owner.did, digest=version)
    assert [step["state"] for step in steps] == ["submitted", "approved", "loading"]
    assert (steps[0]["key"], steps[1]["profile"]) == (owner.did, "guest")


def test_the_usual_admission_decides_who_calls_it(hub, owner):
    approve(hub, owner.submit())
    hub.write(
        "rules.cedar", 'forbid (principal, action, resource == Agent::"tool") when { principal.depth == 0 };'
    )
    hub.configure(AGENTS + PROFILES)
    assert answer(Caller(hub.url)) == "credential_required"
    assert answer(hub.admit("echo")) == "agent_not_granted"
    caller = hub.admit("tool", options=("--name", "carol"))
    assert answer(caller) == "ran" and set(shown(hub)["callers"]) == {"carol", owner.did}

    hub.configure('policies = ["rules.cedar"]\n' + PROFILES)
    assert "no agent is named" in hub.cli("reload", status=2).stderr
    hub.configure(hub.config + '[submissions]\nexpected = ["tool"]')
    hub.cli("reload")
    assert answer(caller) == "policy_denied"


def test_a_withdrawn_name_stays_its_owners_until_it_is_released(hub, owner):
    version, other = owner.submit(), Owner(hub)
    approve(hub, version)
    for name in "tool", "Tool":
        assert "name_taken" in other.offer(other.write(), name=name, status=1).stderr
    assert answer(owner) == "ran"
    assert json.loads(owner.agent("withdraw", "tool", "--json").stdout)["state"] == "withdrawn"
    assert answer(owner) == "unknown_agent" and not shelved(hub, version).exists()
    assert "digest_mismatch" in approve(hub, version, status=1).stderr
    assert "name_taken" in other.offer(other.write(), status=1).stderr
    approve(hub, owner.submit())
    assert answer(owner, "echo private >&2") == "" and owner.logs() == "private\n"

    hub.cli("agent", "release", "tool")
    assert answer(owner) == "unknown_agent"
    approve(hub, other.submit("echo other\n"))
    assert answer(owner) == "other" and other.logs() == ""
    assert "unknown_agent" in owner.agent("logs", "tool", status=1).stderr


def test_names_do_not_collide_with_the_configurations_in_either_order(hub, owner):
    written = '[agents.{}]\ndescription = "The operator\'s."\ncommand = ["echo", "written"]\n'
    waiting = owner.submit(name="late")
    approve(hub, owner.submit())
    hub.configure(PROFILES + written.format("late"))
    hub.cli("reload")
    assert "name_taken" in approve(hub, waiting, name="late", status=2).stderr
    assert "name_taken" in owner.offer(owner.write("true"), name="late", status=1).stderr

    hub.configure(PROFILES + written.format("tool"))
    assert "name_taken" in hub.cli("reload", status=2).stderr and answer(owner) == "ran"
    hub.stop()
    assert "lazaret agent release tool" in hub.cli("serve", status=2).stderr
    hub.cli("agent", "release", "tool")
    hub.start()
    assert answer(owner) == "written"


def test_revoking_the_partner_ends_its_agents_for_good(hub, owner):
    version = owner.submit()
    approve(hub, version)
    approve(hub, owner.offer(PUPPET, name="server", **SERVER).stdout.strip(), name="server")
    waiting, caller = owner.submit(name="waiting"), hub.admit("tool", "server")
    task = working(caller)
    assert state(caller.send("server")) == "COMPLETED"
    hub.cli("sandbox", "spawn", "tool")

    hub.cli("partner", "revoke", owner.did)
    assert answer(caller) == answer(caller, name="server") == "unknown_agent"
    assert outcome(hub, task) == "agent_stopped"
    eventually(hub.runs_no_sandbox)
    eventually(lambda: hub.log(kind="submission", agent="tool", state="halted", cause="partner_revoked"))

    owner.admit()
    assert (owner.listed()["state"], answer(caller)) == ("suspended", "unknown_agent")
    assert "partner_revoked" in approve(hub, version, status=1).stderr
    assert "partner_revoked" in approve(hub, waiting, name="waiting", status=1).stderr
    approve(hub, owner.submit())
    assert answer(caller) == "ran"


def test_a_long_call_to_another_agent_keeps_no_stopped_server_alive(new_hub):
    with puppet.remote() as far:
        config = f'allow_private = ["127.0.0.1"]\n[agents.far]\ndescription = "Far."\nurl = "{far.url}"'
        hub = new_hub(config + PROFILES).start()
        owner, caller = Owner(hub), hub.admit("far")
        approve(hub, owner.offer(PUPPET, **SERVER).stdout.strip())
        request = {"message": message(**puppet.steps({"sleep": 600}))}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": request})
        with socket.create_connection(("127.0.0.1", hub.port)) as held:
            head = f"POST /agents/far/ HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {caller.token()}\r\n"
            kind = f"a2a-version: 1.0\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
            held.sendall(f"{head}{kind}\r\n\r\n{body}".encode())
            eventually(lambda: any(call["method"].startswith("Send") for call in far.calls))
            eventually(lambda: not hub.runs_no_sandbox())
            owner.agent("withdraw", "tool")
            eventually(hub.runs_no_sandbox)


def test_its_agents_last_only_as_long_as_the_partners_terms(hub, owner):
    approve(hub, owner.submit())
    caller = hub.admit("tool")
    task = working(caller)
    owner.admit("--expires", "1s")
    assert outcome(hub, task) == "agent_stopped" and shown(hub)["problem"]["code"] == "credential_expired"
    eventually(hub.runs_no_sandbox)
    owner.admit()
    eventually(lambda: answer(caller) == "ran")
    owner.admit("--no-submit")
    assert answer(caller) == "unknown_agent" and owner.listed()["problem"]["code"] == "submit_not_granted"


def test_everything_survives_a_kill_and_can_be_decided_with_no_hub_serving(hub, owner):
    approve(hub, owner.submit())
    waiting = owner.submit("echo second\n", name="second")
    answer(owner, "echo kept >&2")
    hub.kill()
    assert approve(hub, waiting, name="second").stdout == "second: approved\n"
    hub.start()
    caller = hub.admit("tool", "second")
    eventually(lambda: (answer(caller), answer(caller, name="second")) == ("ran", "second"))
    assert owner.logs() == "kept\n"
    owner.agent("withdraw", "tool")
    hub.kill()
    hub.start()
    assert answer(caller) == "unknown_agent" and owner.listed()["state"] == "withdrawn"


@pytest.mark.parametrize("how", ["reload", "restart"])
def test_a_changed_byte_on_the_hubs_disk_stops_it_and_nothing_else(hub, owner, how):
    version = owner.submit()
    approve(hub, version)
    approve(hub, owner.submit(name="other"), name="other")
    caller = hub.admit("tool", "other")
    flip(shelved(hub, version) / "code")
    if how == "reload":
        hub.cli("reload")
    else:
        hub.stop()
        hub.start()
    assert eventually(lambda: owner.listed()["problem"])["code"] == "code_changed"
    assert answer(caller) == "unknown_agent"
    eventually(lambda: answer(caller, name="other") == "ran")
    approve(hub, owner.submit())
    assert answer(caller) == "ran"


def test_a_changed_statement_or_a_damaged_record_runs_nothing(hub, owner):
    approve(hub, owner.submit())
    approve(hub, owner.submit(name="damaged"), name="damaged")
    hub.stop()
    versions = sql(hub, "SELECT versions FROM submissions WHERE name = 'tool'")
    signed = json.loads(versions)["approved"]["version"]["statement"]
    other = owner.statement(b"", manifest={"name": "tool", "description": "x", "command": ["id"]})
    changed = versions.replace(signed, other)
    sql(hub, f"UPDATE submissions SET versions = CASE name WHEN 'tool' THEN '{changed}' ELSE '{{' END")
    hub.start()
    assert eventually(lambda: owner.listed()["problem"])["code"] == "code_changed"
    assert (answer(owner), owner.listed("damaged")["state"]) == ("unknown_agent", "stopped")
    thief = Owner(hub)
    assert "name_taken" in thief.offer(thief.write(), name="damaged", status=1).stderr


def test_one_that_fails_or_hangs_holds_up_no_reload_and_no_other_agent(hub, owner):
    failed = approve(hub, owner.submit("echo no port today >&2; exit 3", protocol="a2a"), status=1).stderr
    assert "agent_did_not_start" in failed and "  | no port today" in failed
    assert "no port today" in owner.logs() and "no port" not in json.dumps(owner.listed())

    # It has the profile's ten minutes in which to listen.
    hanging = owner.submit("sleep 3000", protocol="a2a", name="hangs")
    with hub.spawn("agent", "approve", "hangs", hanging, "--profile", "guest") as approving:
        eventually(lambda: hub.log(kind="submission", agent="hangs", state="loading"))
        hub.cli("reload")
        approve(hub, owner.submit())
        assert answer(owner) == "ran" and approving.poll() is None
        hub.cli("partner", "revoke", owner.did)
        assert approving.communicate()[0] == "hangs: suspended\n"
    eventually(hub.runs_no_sandbox)


def test_the_profile_sets_its_limits_now_and_after_a_reload(hub, owner):
    version = owner.submit()
    assert (
        "unknown_profile" in hub.cli("agent", "approve", "tool", version, "--profile", "x", status=2).stderr
    )
    approve(hub, version)
    talk = "head -c 5000 /dev/zero | tr '\\0' a"
    assert state(owner.send("tool", talk)) == "COMPLETED"
    hub.configure('[profiles.guest]\nlimits.output = "1KiB"\n[profiles.vm]\ntier = "microvm"')
    eventually(lambda: state(owner.send("tool", talk)) == "FAILED")
    assert (
        "needs an `image`" in hub.cli("agent", "approve", "tool", version, "--profile", "vm", status=2).stderr
    )
    hub.configure("")
    assert "lazaret agent stop tool" in hub.cli("reload", status=2).stderr and answer(owner) == "ran"
    hub.stop()
    hub.start()
    assert eventually(lambda: owner.listed()["problem"])["code"] == "unknown_profile"
    assert answer(owner) == "unknown_agent"
