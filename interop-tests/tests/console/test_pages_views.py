"""What each of the console's views shows, and that its actions take effect."""

import base64
import re
import subprocess

import pytest
from playwright.sync_api import expect

from harness.attesting import Exchange
from harness.browser import HOSTILE
from harness.delegating import delegator, peer, reaching, through
from harness.governed import ask, ended, pending, run, shell, start
from harness.hub import CHECKOUT, TRIAL
from harness.partner import Key, message, output, refusal
from harness.upstream import Upstream

ASKS = '{ rule = "POST API/*", ask = true }'


def test_the_overview_charts_what_happens(new_hub, open_console, api):
    hub = new_hub().start()
    alice = hub.admit("shell")
    for script in "true", "true", "false", f"curl -s {api.url}; true":
        alice.send("shell", script)
    alice.rpc("echo", "SendMessage", message=message())
    console = open_console(hub)
    tasks = console.card("Tasks ended")
    expect(tasks).to_contain_text("Completed 3Failed 1")
    expect(console.card("Refusals and blocks")).to_contain_text("Callers refused 1Actions blocked 1")
    expect(console.card("Latency")).to_contain_text(re.compile(r"Median [\d.]+ m?s"))
    expect(tasks.locator(".bar").first).to_be_visible()
    expect(console.card("This hub")).to_contain_text(hub.did)

    console.button("60 min").click()
    expect(console.page).to_have_url(re.compile("minutes=60$"))
    plot = tasks.get_by_role("slider")
    plot.press("Home")
    expect(plot).to_have_attribute("aria-valuetext", re.compile(r"\d\d:\d\d:00, Completed —, Failed —"))
    plot.hover()
    expect(plot).not_to_have_attribute("aria-valuenow", "0")


def test_the_overview_names_its_replica_and_does_without_the_store(hub, open_console):
    console = open_console(hub)
    status = ask(hub, "status") | {"stored": None, "replica": "hub-2", "gpus": {"leased": 3, "free": 1}}
    status["latest"] |= {"gpus": 4, "gpus_leased": 3}
    console.page.route("**/v1/status*", lambda route: route.fulfill(json=status))
    console.page.reload()
    expect(console.main.get_by_role("alert")).to_contain_text("The store cannot be read")
    expect(console.main).to_contain_text("those of the replica hub-2 alone")
    expect(console.main.get_by_role("link", name="Approvals waiting")).to_contain_text("Unknown")
    expect(console.card("GPU use")).to_contain_text("Leased 3Present 4")


def test_an_agent_is_tried_with_its_output_errors_and_denials(governed, open_console):
    hub, _, api = governed(shell("a", egress='"GET API/gate"'))
    console = open_console(hub)
    main = console.main
    console.visit("agents/a")
    expect(console.card("May reach")).to_contain_text(f"GET {api.url}/gate")
    expect(console.card("Agent Card")).to_contain_text("JSONRPC 1.0")
    script = (
        "echo 'é<b>'; printf '\\033[2J' >&2\ncurl -so /out/x $API/gate; curl -so /dev/null $API/no; exit 3"
    )
    main.get_by_label("Message").fill(script)
    console.button("Run").dblclick()
    expect(main.get_by_role("group", name="Artifact: stdout")).to_have_text("é<b>")
    expect(main.get_by_role("group", name="Standard error")).to_have_text(r"\u{1b}[2J")
    expect(console.card("Try it").get_by_role("status")).to_contain_text("Working")
    api.open.set()
    expect(console.card("Try it")).to_contain_text(f"Denied GET {api.url}/no")
    expect(console.card("Try it").get_by_role("status")).to_contain_text("Failed")

    for text in script, "it's $(true) `x` \\ *", "\\'\u202e":
        main.get_by_label("Message").fill(text)
        shown = main.locator(".command code").text_content()
        words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {shown}"], text=True)
        assert words.split("\0") == ["lazaret", "run", "a", text, ""]
    console.card("Try it").get_by_role("link").click()
    expect(console.card("Timeline")).to_contain_text("The task ended as failed")
    assert len(ask(hub, "task", "list")) == 1


def test_terms_are_checked_renewed_and_revoked(new_hub, open_console):
    hub = new_hub(TRIAL + shell("a", egress="")).start()
    alice = hub.admit("a", options=("--name", "alice", "--expires", "1d", "--attestation", "trial"))
    console = open_console(hub)
    main, dialog = console.main, console.dialog
    console.visit(f"partners/{alice.did}")
    expect(main).to_contain_text("Expires soon")
    console.button("Renew").click()
    expect(dialog.get_by_label("Attestation policy")).to_have_value("trial")
    dialog.get_by_label("Attestation policy").select_option("")
    dialog.get_by_label("Quota").fill("lots")
    console.confirm("Renew")
    expect(dialog.get_by_role("alert")).to_contain_text("lots")
    dialog.get_by_label("Quota").fill("2/d")
    console.confirm("Renew")
    console.confirm("Done")
    expect(main).not_to_contain_text("Expires soon")
    alice.send("a", "true")
    console.page.reload()
    expect(main.get_by_role("meter")).to_have_attribute("aria-valuenow", "50")

    console.row(alice.credential["id"]).get_by_role("button").click()
    console.confirm("Revoke")
    expect(console.row(alice.credential["id"])).to_contain_text("Revoked")
    assert refusal(alice.rpc("a", "SendMessage", message=message()))[1] == "credential_revoked"

    console.section("Partners")
    console.button("Trust an issuer").click()
    dialog.get_by_label("DID").fill(Key().did)
    dialog.get_by_label("Name").fill(HOSTILE)
    dialog.get_by_label("a", exact=True).check()
    console.confirm("Trust")
    console.card("Trusted issuers").get_by_role("link", name=HOSTILE).click()
    console.button("Revoke issuer").click()
    console.confirm("Revoke")
    expect(main.get_by_role("alert")).to_contain_text("Revoked")
    assert [(it["name"], bool(it["revoked"])) for it in ask(hub, "issuer", "list")] == [(HOSTILE, True)]


def test_attestation_is_shown_check_by_check_and_simulated_earns_no_tick(new_hub, open_console):
    hub = new_hub(TRIAL + shell("guarded", 'attestation = "trial"', "")).start()
    alice = hub.admit("guarded")
    Exchange(hub, alice, subject="somebody else").submit()
    task = Exchange(hub, alice).attested().send("guarded", "true")
    console = open_console(hub, "viewer")
    console.visit(f"partners/{alice.did}")
    accepted, rejected = (console.card("Attestation").get_by_role("group").nth(at) for at in (0, 1))
    expect(accepted).to_contain_text("SIMULATED: this proves nothing")
    expect(accepted.locator("li strong")).to_have_text(["Passed (simulated)"] * 11)
    rejected.get_by_text("Rejected").click()
    expect(rejected.locator("li strong")).to_have_text([*["Unproven"] * 9, "Failed", "Unproven"])
    expect(rejected.get_by_text("binding_mismatch")).to_be_visible()
    expect(console.card("Attestation").locator(".good")).to_have_count(0)

    console.visit(f"tasks/{task['id']}/graph")
    expect(console.main.locator(".heading")).to_contain_text("SIMULATED")
    expect(console.main.locator(".finding.warn")).to_have_text("SIMULATED attestation")
    expect(console.main.locator(".finding.good")).to_have_text("Credential verified")


def test_the_graph_tells_what_was_checked_from_what_another_hub_says(new_hub, open_console):
    b = new_hub(delegator("worker", "helper") + delegator("helper") + delegator("open", more="public = true"))
    a = new_hub("")
    far = peer(a, "far", b.start(), "worker", "helper")
    plain = f'[agents.plain]\ndescription = "Gives no receipt."\nurl = "{b.url}/agents/open/"\n'
    a.configure(reaching(b) + delegator("lead", "far", "plain") + far + plain)
    task = (
        a.start()
        .admit("lead", "far", "plain")
        .send("lead", through("far", "helper") + "\n" + through("plain"))
    )
    console = open_console(a, "viewer")
    console.visit(f"tasks/{task['id']}/graph")
    nodes, hop = console.main.locator(".node"), console.card("Chosen hop")
    expect(nodes.locator(".name")).to_have_text(["lead", "far", "worker", "helper", "plain"])
    edges = ["Credential verified", "Same hub", "Receipt verified", "Same hub", "Same hub"]
    expect(console.main.locator(".edge")).to_have_text(edges)
    expect(nodes.locator(".finding.good")).to_have_text(["Credential verified", "Receipt verified"])

    nodes.first.focus()
    for keys, words in (
        (["ArrowDown", "ArrowRight"], "NO RECEIPT"),
        (["ArrowLeft", "ArrowDown"], "Credential verified, it says"),
    ):
        for key in keys:
            console.page.keyboard.press(key)
        expect(hop).to_contain_text(words)
    expect(nodes.nth(2)).to_be_focused()
    expect(hop).to_contain_text(b.did)

    # The other hub chooses the facts in its receipt, and their types.
    tree = ask(a, "task", "show", task["id"])
    tree["calls"][0]["facts"]["peer"] |= {"receipt": "invalid", "why": HOSTILE}
    theirs = tree["calls"][0]["calls"][0]["facts"]
    odd = {"href": "javascript:alert(1)", "toString": 1}
    theirs |= dict.fromkeys([*theirs, "peer", "labels"], odd) | {
        "agent": HOSTILE,
        "sandboxes": [odd, None, 1],
    }
    console.page.route(f"**/v1/tasks/{task['id']}", lambda route: route.fulfill(json=tree))
    console.page.reload()
    expect(console.main.locator(".edge.bad")).to_have_text("FALSE RECEIPT")
    expect(nodes.locator(".finding.good")).to_have_text(["Credential verified"])
    nodes.nth(2).click()
    expect(hop).to_contain_text(HOSTILE)

    other = open_console(b, "viewer")
    other.visit(f"tasks/{b.log(kind='admission', agent='worker')[0]['task']}/graph")
    expect(other.card("Chosen hop")).to_contain_text("Receipt acknowledged")
    expect(other.card("Chosen hop")).to_contain_text("On behalf of")


def test_an_answer_goes_to_the_approval_that_is_shown_whatever_the_list_does(governed, open_console):
    hub, alice, api = governed(shell("a", egress=ASKS))
    first = start(alice, "a", "try /first -d 1")
    [earlier] = pending(hub, first)
    second = start(alice, "a", r"printf '\377\000A' | get /second -H 'X-Why: <i>' --data-binary @-")
    console = open_console(hub, "approver")
    main = console.main
    console.section("Approvals")
    main.get_by_role("link", name="/second").click()
    expect(main.get_by_role("group", name="Body")).to_have_text(base64.b64encode(b"\xff\0A").decode())
    expect(main.get_by_role("group", name="Bytes")).to_have_text("0000 ff 00 41 ..A")
    expect(main.get_by_role("group", name="Headers")).to_contain_text("x-why: <i>")

    hub.cli("approval", "reject", earlier["id"])
    pending(hub, start(alice, "a", "{ yes | head -c 150000; echo END; } | try /third --data-binary @-"))
    main.get_by_label("Note").fill("not today")
    console.button("Reject").dblclick()
    assert "not today" in output(ended(alice, "a", second))
    expect(console.button("Approve")).to_have_count(0)
    assert api.sent() == []

    console.visit("approvals?all=true")
    expect(main.locator("td:last-child")).to_have_text(["Pending", "Rejected", "Rejected"])
    main.get_by_role("link", name="/third").click()
    expect(main).to_contain_text("Only the first 100000 of 150004 characters are shown")
    console.button("Show all").click()
    expect(main.get_by_role("group", name="Body")).to_contain_text("END")
    hub.cli("approval", "reject", console.page.url.rsplit("/")[-1])
    expect(main).to_contain_text("It was not carried out")
    expect(console.button("Approve")).to_have_count(0)


def test_a_tool_call_and_a_change_of_the_configuration_are_shown_exactly(governed, open_console):
    server = (
        f'[mcp.sh]\ncommand = ["sh", "/agent/mcp_server.sh"]\nfiles = "{CHECKOUT}/interop-tests/agents"\n'
    )
    hook = '[hooks.judge]\non = ["config_change"]\ncommand = ["./judge"]\n'
    judge = """#!/bin/sh\ncat >/dev/null; echo '{"verdict": "ask"}'"""
    hub, alice, _ = governed(shell("a"), files={"judge": judge})
    hub.stop()
    hub.configure(hub.config + 'tools = [{ tool = "sh.count", ask = true }]\n' + server + hook)
    hub.cli("mcp", "pin")
    console = open_console(hub.start())

    task = start(alice, "a", """tool sh.count '{"amount": 9007199254740993}'""")
    console.visit(f"approvals/{pending(hub, task)[0]['id']}")
    expect(console.card("The exact request")).to_contain_text("sh.count")
    expect(console.main.get_by_role("group", name="Body")).to_contain_text("9007199254740993")
    console.button("Approve").click()
    assert output(ended(alice, "a", task)) == "1\n"

    hub.configure(hub.config.replace("Runs the message.", "<b>New</b>"))
    hub.cli("reload", status=1)
    console.visit(f"approvals/{pending(hub)[0]['id']}")
    expect(console.main.get_by_role("deletion")).to_have_text('- description = "Runs the message."')
    expect(console.main.get_by_role("insertion")).to_have_text('+ description = "<b>New</b>"')
    console.button("Approve").click()
    expect(console.main).to_contain_text("Approved and used")
    console.section("Agents")
    expect(console.main).to_contain_text("<b>New</b>")


def test_a_write_is_listed_and_undone(governed, open_console):
    hub, alice, api = governed(shell("a", egress='{ rule = "POST API/drafts", undo = "DELETE API{path}" }'))
    task = run(alice, "a", "try /drafts -d 1")
    console = open_console(hub)
    console.visit(f"tasks/{task['id']}/effects")
    console.button("Undo write 1").click()
    assert api.sent("DELETE") == []
    console.confirm("Undo")
    expect(console.row("/drafts")).to_contain_text("Undone")
    assert api.sent("DELETE") == ["/drafts"]


def test_a_sandbox_goes_through_its_life(new_hub, open_console):
    hub = new_hub().start()
    console = open_console(hub)
    main, dialog = console.main, console.dialog

    def becomes(state, *actions):
        expect(main.locator(".heading .badge")).to_have_text(state)
        expect(main.locator(".heading button")).to_have_text(actions)

    running = "Running", "Checkpoint", "Pause", "Fork", "Archive", "Kill", "Delete"
    console.section("Sandboxes")
    console.button("Spawn a sandbox").click()
    console.confirm("Spawn")
    becomes(*running)
    box = console.page.url.rsplit("/")[-1]
    console.button("Checkpoint").click()
    expect(console.button("Diff: checkpoint 1")).to_be_visible()
    hub.cli("sandbox", "exec", box, "--", "touch", "/tmp/<img src=x data-injected>")
    console.button("Diff: checkpoint 1").click()
    expect(dialog).to_contain_text("Added/tmp/<img src=x data-injected>")
    console.confirm("Done")
    console.button("Roll back: checkpoint 1").click()
    console.confirm("Roll back")
    expect(dialog).to_have_count(0)
    assert hub.cli("sandbox", "exec", box, "--", "ls", "/tmp").stdout == ""

    console.button("Delete: checkpoint 1").click()
    console.confirm("Delete")
    expect(main).to_contain_text("No checkpoints")

    console.button("Pause").click()
    becomes("Paused", "Resume", "Fork", "Archive", "Delete")
    console.button("Archive").click()
    console.confirm("Archive")
    becomes("Archived", "Resume", "Delete")
    console.button("Resume").click()
    becomes(*running)
    console.button("Kill").click()
    console.confirm("Kill")
    becomes("Stopped", "Delete")
    main.get_by_role("button", name="Fork: checkpoint").first.click()
    becomes(*running)
    console.button("Delete").click()
    console.confirm("Cancel")
    assert len(ask(hub, "sandbox", "list")) == 2
    console.button("Delete").click()
    console.confirm("Delete")
    expect(console.row(box[:8])).to_contain_text("Stopped")
    assert [it["name"] for it in ask(hub, "sandbox", "list")] == [box]


@pytest.fixture(scope="module")
def worked(module_hub):
    """A hub whose tasks fill more than a page, the first of them Bob's."""
    hub = module_hub().start()
    bob, alice = (hub.admit("echo", "shell", options=("--name", name)) for name in ("bob", "alice"))
    with Upstream() as api:
        denied = bob.send("shell", f"curl -s {api.url}/denied")
    return hub, [denied, *(alice.send("echo") for _ in range(50))]


def test_tasks_are_paged_and_filtered(worked, open_console):
    hub, tasks = worked
    console = open_console(hub, "viewer")
    console.section("Tasks")
    ids = console.main.locator("tbody code")
    expect(ids).to_have_text([task["id"][:8] for task in tasks[:0:-1]])
    console.button("Older").click()
    expect(ids).to_have_text([tasks[0]["id"][:8]])
    console.page.go_back()
    expect(ids).to_have_count(50)
    console.main.get_by_label("Partner").fill("bob")
    console.button("Filter").click()
    expect(ids).to_have_text([tasks[0]["id"][:8]])
    console.main.get_by_label("Only live tasks").check()
    expect(console.main).to_contain_text("No task matches")


def test_the_log_is_searched_from_the_address_and_paged(worked, open_console):
    hub, tasks = worked
    console = open_console(hub, "auditor", timezone_id="Asia/Tokyo")
    main, entries = console.main, console.card("Entries").get_by_role("listitem")
    console.visit("log?kind=admission")
    expect(entries).to_have_count(50)
    expect(entries.first).to_contain_text(tasks[-1]["id"][:8])
    console.button("Older").click()
    expect(entries).to_contain_text(["Admitted a message from bob to shell"])
    expect(console.button("Older")).to_be_disabled()

    console.button("Clear").click()
    main.get_by_label("Verdict").select_option("deny")
    main.get_by_label("Host").fill("127.0.0.1")
    main.get_by_label("Since").fill("2020-01-01T09:00")
    console.button("Search").click()
    expect(console.page).to_have_url(re.compile(r"since=2020-01-01T00%3A00%3A00\.000Z"))
    console.page.reload()
    expect(main.get_by_label("Since")).to_have_value("2020-01-01T09:00")
    expect(entries).to_have_count(1)
    entries.get_by_text("Denied", exact=False).first.click(position={"x": 4, "y": 8})
    expect(entries).to_contain_text(hub.log(kind="egress")[0]["hash"])
    words = main.locator(".command code").inner_text().split()
    assert "/denied" in hub.cli(*words[1:]).stdout
    main.get_by_label("Only what left the hub").check()
    console.button("Search").click()
    expect(main).to_contain_text("No entry matches")


def test_every_kind_of_entry_has_a_sentence(hub, open_console):
    source = (CHECKOUT / "hub/src/log/event.rs").read_text().split("enum Event")[1].split("\n}")[0]
    kinds = {re.sub("(?<=.)(?=[A-Z])", "_", it).lower() for it in re.findall(r"^    (\w+) \{", source, re.M)}
    console = open_console(hub)
    console.section("Log")
    assert kinds <= set(console.main.get_by_label("Kind").get_by_role("option").all_text_contents())


def test_a_change_of_a_policy_is_shown_beside_that_of_the_file(governed, open_console):
    hook = '[hooks.judge]\non = ["config_change"]\ncommand = ["./judge"]\n'
    judge = """#!/bin/sh\ncat >/dev/null; echo '{"verdict": "ask"}'"""
    policy = '@id("none") forbid (principal, action, resource);'
    hub, _, _ = governed(shell("a"), files={"judge": judge, "rules.cedar": policy})
    hub.stop()
    hub.configure('policies = ["rules.cedar"]\n' + hub.config + hook)
    console = open_console(hub.start())
    hub.write("rules.cedar", "// Nothing is forbidden.")
    hub.configure(hub.config + "# Only a comment.\n")
    hub.cli("reload", status=1)
    shown = (ask(hub, "approval", "show", one["id"]) for one in ask(hub, "approval", "list"))
    [held] = [one for one in shown if "Only a comment" in one["held"]["after"]["text"]]
    console.visit(f"approvals/{held['id']}")
    expect(console.main.get_by_role("deletion")).to_have_text(f"- {policy}")
    expect(console.main.get_by_role("insertion").first).to_have_text("+ # Only a comment.")


def test_an_issuer_that_is_a_partner_too_has_a_page_as_each(governed, open_console):
    hub, alice, _ = governed(shell("a"))
    hub.cli("issuer", "trust", alice.did, "--agent", "a", "--name", "As issuer")
    hub.cli("partner", "revoke", alice.did)
    console = open_console(hub)
    console.section("Partners")
    console.card("Trusted issuers").get_by_role("link", name="As issuer").click()
    expect(console.button("Revoke issuer")).to_be_visible()
    assert ask(hub, "partner", "show", alice.did, "--issuer")["terms"]["revoked"] is None
