"""An operator's day in the browser, with markup in every name and text that can hold it."""

import json
import shlex

from playwright.sync_api import expect

from harness.browser import HOSTILE
from harness.delegating import delegator
from harness.governed import Api, ended, pointed_at
from harness.partner import Partner, message, refusal, state

# With an override of the direction, a space of no width and a terminal's escape.
NAME = f"{HOSTILE}\u202e\u200b\x1b[31m"
SHOWN = HOSTILE + r"\u{202e}\u{200b}\u{1b}[31m"
RULES = '"GET API/gate", { rule = "POST API/pay*", effect = "financial", ask = true }'
SCRIPT = f"""
print("first", {NAME!r}, flush=True)
api("/gate")
print("second", flush=True)
api("/pay?to=%3Cscript%3E&x='onerror=alert(3)", {NAME!r})
print(call("helper", "print('helped')"))
"""


def test_a_partner_is_admitted_watched_approved_traced_and_revoked(new_hub, open_console):
    with Api() as api:
        agents = delegator("lead", "helper", egress=RULES) + delegator("helper")
        hub = new_hub(pointed_at(api, agents.replace('"Runs the message."', json.dumps(NAME)))).start()
        console = open_console(hub, name=NAME)
        page, main, dialog = console.page, console.main, console.dialog
        expect(page.get_by_role("banner")).to_contain_text(SHOWN)
        assert "code" not in page.url
        console.section("Agents")
        expect(console.row("lead")).to_contain_text(SHOWN)

        console.section("Partners")
        did = hub.cli("id", "new", "partner.pem").stdout.strip()
        console.button("Admit a partner").click()
        dialog.get_by_label("DID").fill(did)
        dialog.get_by_label("Name").fill(NAME)
        dialog.get_by_label("lead").check()
        dialog.get_by_label("helper").check()
        console.confirm("Admit")
        with page.expect_download() as download:
            dialog.get_by_role("button", name="Download").click()
        partner = Partner(hub.url, hub.folder / "partner.pem", download.value.path())
        console.confirm("Done")
        expect(console.row(SHOWN)).to_contain_text("Active")

        task = partner.send("lead", SCRIPT, wait=False)
        console.section("Tasks")
        console.row(SHOWN).get_by_role("link", name=task["id"][:8]).click()
        said = main.get_by_role("group", name="Artifact: stdout")
        expect(said).to_have_text(f"first {SHOWN}")
        expect(console.card("Timeline")).to_contain_text(f"Admitted a message from {SHOWN} to lead")
        api.open.set()
        expect(said).to_contain_text("second")
        expect(main).to_contain_text("Waiting for an approval")

        expect(console.nav.get_by_role("link", name="Approvals")).to_contain_text("1 waiting")
        console.section("Approvals")
        console.row(SHOWN).get_by_role("link", name="POST").click()
        expect(main.get_by_role("group", name="Body")).to_have_text(SHOWN)
        expect(main.get_by_role("group", name="Method and URL")).to_contain_text(f"POST {api.url}/pay?to=")
        main.get_by_label("Note").fill(NAME)
        assert api.sent() == []
        console.button("Approve").click()
        expect(console.card("Note")).to_contain_text(SHOWN)
        assert state(ended(partner, "lead", task)) == "COMPLETED"
        assert [seen.body.decode() for seen in api.seen if seen.method == "POST"] == [NAME]

        main.get_by_role("link", name=task["id"][:8]).click()
        expect(console.card("Timeline")).to_contain_text(f"with the note {SHOWN}")
        console.check()
        main.get_by_role("link", name="Delegation graph").click()
        tree = main.get_by_role("group", name="Tree of tasks")
        expect(tree.get_by_role("button")).to_have_count(2)
        expect(tree).to_contain_text(HOSTILE[:20])
        expect(console.card("Chosen hop")).to_contain_text("Credential verified")
        tree.get_by_role("button", name="helper").click()
        expect(console.card("Chosen hop")).to_contain_text("Called on the same hub")

        console.card("Chosen hop").get_by_role("link", name=SHOWN).click()
        console.button("Revoke partner").click()
        expect(dialog).to_contain_text(SHOWN)
        assert shlex.split(dialog.locator(".command").inner_text()) == ["lazaret", "partner", "revoke", did]
        assert state(partner.send("helper", "pass")) == "COMPLETED"
        console.confirm("Revoke")
        expect(main.get_by_role("alert")).to_contain_text("Revoked")
        assert refusal(partner.rpc("lead", "SendMessage", message=message()))[1].endswith("_revoked")

        console.section("Log")
        expect(console.card("Entries")).to_contain_text(f"Revoked partner {SHOWN}")
        asked = [entry for entry in hub.log(kind="operator", method="POST") if "operator" in entry]
        assert [entry["path"].rsplit("/")[-1] for entry in asked] == ["partners", "approve", "revoke"]
        assert {entry["operator"]["name"] for entry in asked} == {NAME}
