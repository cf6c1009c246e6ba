"""The commands that do what the console's pages do."""

import contextlib
import json
import os
import pty
import re
import subprocess
from urllib.parse import quote

import pytest

from harness.attesting import Exchange
from harness.console import Console, signed_in
from harness.governed import Api, ask, pointed_at, shell, start
from harness.hub import AGENTS, BINARY, TRIAL, eventually
from harness.partner import HTTP, Key, Partner, output

HOSTILE = "Evil\x1b]0;title\x07\x1b[2J\x9b2J\r\u202eCorp"


@pytest.fixture(scope="module")
def api():
    with Api() as server:
        yield server


@pytest.fixture(scope="module")
def hub(module_hub, api):
    odd = f'[agents.odd]\ndescription = {json.dumps(HOSTILE)}\ncommand = ["sh"]\n'
    secret = 'secrets.TOKEN = { secret = "orders", hosts = ["API"] }'
    agents = shell("a", secret, '"GET API/*", { rule = "POST API/pay", ask = true }')
    agents += shell("guarded", 'attestation = "trial"') + shell("picky", 'attestation = "other"')
    other = f'[attestation.other]\nroots = ["simulated"]\nsnp.measurements = ["{"ab" * 48}"]\n'
    hub = module_hub(pointed_at(api, agents + AGENTS + odd + other + TRIAL))
    hub.cli("secret", "set", "orders", stdin="hunter2")
    return hub.start()


def facts(text):
    return dict(re.split(r"  +", line, maxsplit=1) for line in text.split("\n\n")[0].splitlines())


def on_terminal(hub, *args):
    screen, terminal = pty.openpty()
    environment, shown = os.environ | {"NO_COLOR": "1"}, b""
    with subprocess.Popen([BINARY, *args], cwd=hub.folder, env=environment, stdout=terminal, stderr=terminal):
        os.close(terminal)
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    return shown.decode().replace("\r\n", "\n")


def test_console_prints_only_a_link_for_its_user(hub, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    monkeypatch.setenv("USER", "grace")
    printed, other = (
        hub.cli("console"),
        ask(hub, "console", "--role", "viewer", "--role", "auditor", "--name", "vi"),
    )
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/#code=[\w-]{43}\n", printed.stdout)
    assert "whoever opens it first" in printed.stderr
    for link in (printed.stdout.strip(), other["link"]):
        Console(link).redeem(link).raise_for_status()
    rows = [line.split() for line in hub.cli("console", "sessions").stdout.splitlines()[-2:]]
    assert [(*row[:2], row[-1]) for row in rows] == [
        ("grace", "admin", "link"),
        ("vi", "viewer,auditor", "link"),
    ]
    hub.cli("console", "--role", "owner", status=2)


def test_status_list_watch_and_output_follow_a_task(hub, api):
    alice = hub.admit("a", "echo", options=("--name", "followed"))
    first, task = alice.send("echo"), start(alice, "a", "echo early; get /gate > /dev/null; echo late")
    watch, reading = hub.spawn("--json", "task", "watch", task["id"]), hub.spawn("task", "output", task["id"])
    assert reading.stdout.readline() == "early\n"
    assert json.loads(watch.stdout.readline())["entry"]["kind"] == "admission"
    said = facts(hub.cli("status").stdout)
    assert (said["hub"], said["store"]) == (hub.did, "up") and said["live tasks"].startswith("1 of ")

    def listed(*options):
        return [one["id"] for one in ask(hub, "task", "list", "--partner", "followed", *options)]

    [newest] = ask(hub, "task", "list", "--last", 1)
    assert listed() == [task["id"], first["id"]] and listed("--live") == [task["id"]] == [newest["id"]]
    assert listed("--agent", "echo") == listed("--before", newest["number"]) == [first["id"]]
    assert hub.cli("task", "list", "--live").stdout.splitlines()[1].split()[:3] == [
        task["id"],
        "a",
        "working",
    ]

    api.open.set()
    kinds = [json.loads(line)["entry"]["kind"] for line in watch.stdout]
    assert (kinds.count("egress"), kinds.count("outcome"), watch.wait(30)) == (1, 1, 0)
    assert (reading.stdout.read(), reading.wait(30)) == ("late\n", 0)
    assert hub.log(kind="operator", path=f"/v1/tasks/{task['id']}/events")
    eventually(lambda: ask(hub, "status")["live"] == 0)


def test_output_saves_files_and_fails_as_the_task_did(hub, alice, tmp_path):
    task = alice.send("shell", "echo text; echo file > /out/report")
    assert hub.cli("task", "output", task["id"], "--output", tmp_path).stdout == "text\n"
    assert (tmp_path / "report").read_text() == "file\n"
    hub.cli("task", "output", alice.send("shell", "exit 3")["id"], status=1)
    for command in ("watch", "output"):
        assert "task_not_found" in hub.cli("task", command, "absent", status=1).stderr
    assert "unknown_partner" in hub.cli("task", "list", "--partner", "absent", status=2).stderr


def test_what_is_stored_can_be_read_while_no_hub_serves(new_hub):
    hub = new_hub().start()
    task = hub.admit("echo", options=("--name", "alice", "--quota", "2/d")).send("echo", "kept")
    hub.stop()
    assert (
        task["id"] in hub.cli("task", "list").stdout
        and "outcome" in hub.cli("task", "watch", task["id"]).stdout
    )
    assert hub.cli("task", "output", task["id"]).stdout.strip() == "kept"
    assert "50% of tasks" in hub.cli("partner", "show", "alice").stdout
    assert "echo" in hub.cli("agent", "describe").stdout
    assert "not_serving" in hub.cli("status", status=1).stderr


def test_a_partner_is_shown_with_its_quota_and_each_appraisal_check_by_check(hub):
    alice = hub.admit("guarded", "picky", options=("--name", "shown", "--quota", "4/d"))
    Exchange(hub, alice).attested().send("guarded", "true")
    assert Exchange(hub, alice, "picky").submit().is_error
    assert Exchange(hub, alice, subject=Key().did).submit().is_error

    standing = ask(hub, "partner", "show", "shown")
    assert [(one["of"], one["used"], one["most"]) for one in standing["shares"]] == [("tasks", 1, 4)]
    unbound, unknown, accepted = standing["appraisals"]
    assert (accepted["accepted"], accepted["simulated"], accepted["agent"]) == (True, True, "guarded")
    assert {check["result"] for check in accepted["checks"]} == {"passed"}
    for rejected, code in ((unbound, "binding_mismatch"), (unknown, "measurement_mismatch")):
        assert [check["reasons"] for check in rejected["checks"] if check["result"] == "failed"] == [[code]]
        assert not rejected["accepted"] and "passed" not in {check["result"] for check in rejected["checks"]}

    text = hub.cli("partner", "show", alice.did).stdout
    assert (facts(text)["used"], facts(text)["status"]) == ("25% of tasks = 4/1d", "admitted")
    assert "accepted, SIMULATED" in text and re.search(
        r"failed +The policy vouches .* measurement_mismatch", text
    )
    hub.cli("partner", "revoke", alice.did)
    assert facts(hub.cli("partner", "show", "shown").stdout)["status"].startswith("revoked")
    assert "never been admitted" in hub.cli("partner", "show", Key().did, status=1).stderr


def test_admit_makes_a_new_key_and_never_replaces_one(hub, tmp_path):
    key = tmp_path / "trial.pem"
    hub.cli("partner", "admit", "--new-key", key, "--agent", "absent", status=None)
    assert not key.exists(), "a refused admission must not block the next try"
    credential = hub.cli("partner", "admit", "--new-key", key, "--agent", "echo").stdout
    assert output(Partner(hub.url, key, hub.write("trial.json", credential)).send("echo", "hi")) == "hi"
    before = key.read_text(), ask(hub, "partner", "list")
    assert hub.cli("partner", "admit", "--new-key", key, "--agent", "echo", status=None).returncode
    hub.cli("partner", "admit", Key().did, "--new-key", tmp_path / "other.pem", "--agent", "echo", status=2)
    assert (key.read_text(), ask(hub, "partner", "list")) == before and key.stat().st_mode & 0o077 == 0


def test_an_agent_is_described_and_its_card_is_the_one_that_partners_get(hub, api):
    said = facts(hub.cli("agent", "describe", "a").stdout)
    assert (said["kind"], said["tier"], said["url"]) == ("command", "process", f"{hub.url}/agents/a/")
    assert said["secrets"] == f"orders for {api.url}" and f"POST {api.url}/pay (asks first)" in said["egress"]
    table = hub.cli("agent", "describe").stdout
    assert re.search(r"^open .* anyone ", table, re.M) and re.search(
        r"^guarded .* satisfy trial ", table, re.M
    )
    assert "`echo`" in hub.cli("agent", "describe", "ecko", status=2).stderr
    card = json.loads(hub.cli("agent", "card", "open").stdout)
    served = HTTP.get(f"{hub.url}/agents/open/.well-known/agent-card.json", headers={"a2a-version": "1.0"})
    assert card["signatures"] and card | {"signatures": []} == served.json() | {"signatures": []}
    assert hub.cli("agent", "card", "absent", status=None).returncode


def test_the_latest_entries_come_newest_first_and_page_backwards(hub, alice):
    tasks = [alice.send("echo")["id"] for _ in range(5)][::-1]
    query = ("log", "query", "--partner", alice.did, "--kind", "admission", "--latest", 3)
    latest = ask(hub, *query)
    assert [row["entry"]["task"] for row in latest] == tasks[:3]
    older = ask(hub, *query, "--before", latest[-1]["index"])
    assert [row["entry"]["task"] for row in older] == tasks[3:]
    auditor, question, pages = signed_in(hub, "auditor"), {"partner": alice.did, "kind": "admission"}, []
    while question.get("before") != 0:
        page = auditor.get(f"/v1/log/entries?q={quote(json.dumps(question | {'latest': 2}))}")
        pages.append([row["entry"]["task"] for row in page["rows"]])
        question["before"] = page["next"]
        assert len(pages) < 5
    assert [page for page in pages if page] == [tasks[:2], tasks[2:4], tasks[4:]]
    for count in (0, 1001):
        hub.cli("log", "query", "--latest", count, status=2)


def test_hostile_names_and_output_cannot_act_on_a_terminal(hub):
    mallory = hub.admit("odd", options=("--name", HOSTILE))
    signed_in(hub, "viewer", name=HOSTILE).ask("POST", "/v1/reload")
    task = mallory.send("odd", f"printf %s '{HOSTILE}' | tee '/out/{HOSTILE}'")["id"]
    naming = [
        ("console", "sessions"),
        ("--json", "console", "sessions"),
        ("partner", "show", mallory.did),
        ("--json", "partner", "show", mallory.did),
        ("partner", "show", f"{HOSTILE}?"),
        ("agent", "describe"),
        ("agent", "describe", "odd"),
        ("agent", "card", "odd"),
        ("task", "output", task),
        ("task", "output", HOSTILE),
        ("--json", "task", "watch", task),
        ("log", "query", "--latest", "50"),
        ("log", "query", "--latest", "50", "--format", "csv"),
    ]
    for command in (*naming, ("task", "watch", task), ("task", "list"), ("status",)):
        shown = on_terminal(hub, *command)
        assert not re.search("[\x1b\x07\x9b\r\u202e]", shown), command
        assert "Evil" in shown or command not in naming, (command, shown)
