"""The operator cannot rewrite the log unseen: public proofs, earlier checkpoints and witnesses."""

import base64
import datetime
import json
import os
import pty
import shutil
import subprocess
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from harness.delegating import reaching, receipt
from harness.forging import Rewritten, sha256
from harness.governed import ask
from harness.hub import AGENTS, BINARY, CHECKOUT, eventually
from harness.partner import HTTP, refusal


def verdict(hub, bundle, *options):
    done = hub.cli("--json", "log", "verify", hub.write("b", bundle), "--hub", hub.did, *options, status=None)
    said = json.loads(done.stdout)
    assert done.returncode == ("reasons" in said)
    return said.get("reasons", [said["verdict"]])[0]


def hide_a_task(entry):
    if entry["kind"] == "admission":
        entry["agent"] = "nobody"


def published(hub):
    """Waits until all that is logged is served."""
    note = hub.cli("log", "checkpoint").stdout
    eventually(lambda: HTTP.get(f"{hub.url}/log/checkpoint").text == note)
    return note


def test_gos_own_packages_verify_the_checkpoints_tiles_and_proofs(new_hub, needs, tmp_path):
    program = tmp_path / "tlog"
    go = needs(shutil.which("go"), "Go")
    subprocess.run([go, "build", "-o", program, CHECKOUT / "interop-tests/go/tlog.go"], check=True)
    hub = new_hub().start()
    alice, key = hub.admit("echo"), hub.cli("log", "key").stdout.strip()
    earlier = hub.write("earlier", hub.cli("log", "checkpoint").stdout)
    hub.stop()
    hub.cli("measure-log", "--entries", 600, "--at-once", 64)
    hub.start()
    tree = receipt(alice, alice.send("echo"))
    size = published(hub).split("\n")[1]

    def check(key=key, earlier=earlier):
        command = [program, hub.url, key, earlier, hub.write("receipt", json.dumps(tree))]
        return subprocess.run(command, capture_output=True, text=True)

    assert check().stdout.split() == [size, "3"], check().stderr
    assert "no verifiable signatures" in check(key=new_hub().cli("log", "key").stdout.strip()).stderr
    fork = Rewritten(hub, lambda entry: entry.update(v=2), size=3).checkpoint()
    assert "invalid transparency proof" in check(earlier=hub.write("fork", fork)).stderr
    tree["entries"][0]["entry"] += " "
    assert "invalid transparency proof" in check().stderr


def test_only_what_the_log_has_is_served_and_only_if_it_is_public(new_hub):
    hub = new_hub().start()
    size = int(published(hub).split("\n")[1])
    assert len(HTTP.get(f"{hub.url}/log/tile/0/000.p/{size}").content) == 32 * size
    for path in (
        "tile/0/000",
        f"tile/0/000.p/{size + 1}",
        "tile/63/000.p/1",
        "consistency/99",
        "consistency/x",
    ):
        assert HTTP.get(f"{hub.url}/log/{path}").status_code == 404
    hub.configure(AGENTS + "[log]\npublic = false")
    eventually(lambda: HTTP.get(f"{hub.url}/log/checkpoint").status_code == 404)
    for path in "tile/0/000.p/1", "tile/entries/000.p/1", "consistency/1":
        assert HTTP.get(f"{hub.url}/log/{path}").status_code == 404


def test_an_earlier_checkpoint_shows_a_fork_or_a_truncation(hub, alice):
    alice.send("echo")
    note = hub.cli("log", "checkpoint").stdout
    kept = ("--checkpoint", hub.write("kept", "\ufeff" + note.replace("\n", "\r\n").strip()))
    alice.send("echo")
    whole, forked = hub.cli("log", "export").stdout, Rewritten(hub, hide_a_task).bundle()
    short = Rewritten(hub, size=int(note.split("\n")[1]) - 1).bundle()
    assert [verdict(hub, one) for one in (whole, forked, short)] == ["accept"] * 3
    assert [verdict(hub, one, *kept) for one in (whole, forked, short)] == [
        "accept",
        "log_forked",
        "log_truncated",
    ]
    verify = ("log", "verify", hub.write("whole", whole), "--hub", hub.did)
    assert "not checked: truncation" in hub.cli(*verify).stderr
    assert "truncation" not in hub.cli(*verify, *kept).stderr


def test_export_and_verify_show_their_progress_on_a_terminal(hub):
    for verb, command in ("exporting", ["export"]), ("verifying", ["verify", "shown", "--hub", hub.did]):
        ours, theirs = pty.openpty()
        options = {"cwd": hub.folder, "env": {"TERM": "xterm"}, "stdout": subprocess.PIPE, "stderr": theirs}
        done = subprocess.run([BINARY, "log", *command], check=True, **options)
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            assert f"{verb} [".encode() in terminal.read(4096)
        hub.write("shown", done.stdout.decode())


@pytest.mark.own_store
def test_a_new_log_under_the_old_keys_is_not_taken_for_the_old(new_hub, hub):
    other = new_hub().start()
    kept = other.write("kept", other.cli("log", "checkpoint").stdout)
    other.stop()
    for path in (other.folder / ".lazaret").glob("lazaret.db*"):
        path.unlink()
    assert verdict(other, other.cli("log", "export").stdout, "--checkpoint", kept) == "log_replaced"
    assert verdict(other, hub.cli("log", "export").stdout) == "other_hub"
    assert ask(other, "log", "query") == []


def test_an_export_of_one_period_proves_that_it_has_no_gap(new_hub):
    def now():
        return datetime.datetime.now(datetime.UTC).isoformat()

    hub = new_hub().start()
    alice, kept = hub.admit("echo"), hub.write("kept", hub.cli("log", "checkpoint").stdout)
    before = alice.send("echo")
    # An export takes in two seconds more at each end.
    time.sleep(2.1)
    since, task, until = now(), alice.send("echo"), now()
    time.sleep(2.1)
    after = alice.send("echo")
    period = ("log", "export", "--since", since, "--until", until)
    bundle = hub.cli(*period).stdout
    counts = [sum(one["id"] in line for line in bundle.splitlines()) for one in (before, task, after)]
    assert counts == [1, len(hub.log(task=task["id"])), 1]
    assert "no entry is missing" in hub.cli("log", "verify", hub.write("b", bundle), "--hub", hub.did).stdout
    assert verdict(hub, bundle, "--checkpoint", kept) == "consistency_unproved"
    assert verdict(hub, hub.cli(*period, "--checkpoint", kept).stdout, "--checkpoint", kept) == "accept"

    header, *lines = bundle.splitlines()
    assert verdict(hub, "\n".join([header, *lines[:2], *lines[3:]])) == "entry_misplaced"
    for edge, wider in ("since", "2020-01-01T00:00:00Z"), ("until", None):
        claimed = json.loads(header)
        claimed["period"][edge] = wider
        assert verdict(hub, "\n".join([json.dumps(claimed), *lines])) == "period_gap"
    assert verdict(hub, hub.cli("log", "export", "--during", "2001").stdout) == "accept"


@pytest.fixture
def pair(new_hub):
    """Two serving hubs that witness each other."""
    hubs = new_hub().start(), new_hub().start()
    for hub, other in hubs, hubs[::-1]:
        log, witness = (other.cli("log", "key", *more).stdout.strip() for more in ((), ("--witness",)))
        table = f'[log]\nwitness_for = ["{log}"]\nwitness_every = "1s"\n'
        table += f'witnesses.other = {{ url = "{other.url}/witness", key = "{witness}" }}'
        hub.configure(reaching(other) + AGENTS + table)
    for hub in hubs:
        eventually(lambda hub=hub: HTTP.get(f"{hub.url}/log/checkpoint").text.count("\n— ") == 2)
    return hubs


def test_a_witness_cosigns_as_c2sp_says_and_catches_a_rewrite(pair):
    hub, witness = pair
    hub.cli("run", "echo", "hi")
    note, key = hub.cli("log", "checkpoint").stdout, witness.cli("log", "key", "--witness").stdout.strip()
    (name, key_id, public), text = key.split("+", 2), note.split("\n\n")[0] + "\n"
    public, line = base64.b64decode(public), base64.b64decode(note.split(f"— {name} ")[1])
    assert public[0] == 4 and line[:4].hex() == key_id == sha256(name.encode(), b"\n", public)[:4].hex()
    signed = f"cosignature/v1\ntime {int.from_bytes(line[4:12])}\n{text}"
    Ed25519PublicKey.from_public_bytes(public[1:]).verify(line[12:], signed.encode())

    forged = Rewritten(hub, hide_a_task)
    assert verdict(hub, hub.cli("log", "export").stdout, "--witness", key) == "accept"
    assert verdict(hub, forged.bundle(), "--witness", key) == "log_forked"
    forged.header["witnessed"] = []
    assert verdict(hub, forged.bundle(), "--witness", key) == "not_witnessed"
    seen = HTTP.get(f"{witness.url}/witness/{sha256(text.split()[0].encode()).hex()}/checkpoint").text
    assert verdict(hub, forged.bundle(), "--checkpoint", hub.write("seen", seen)) == "log_forked"


def test_a_witness_never_cosigns_two_histories(pair):
    hub, witness = pair
    hub.cli("run", "echo", "hi")
    hub.stop()
    note, fork = hub.cli("log", "checkpoint").stdout, Rewritten(hub, hide_a_task).checkpoint()
    size = int(note.split("\n")[1])
    witness.kill()
    witness.start()

    def add(old, note):
        return HTTP.post(f"{witness.url}/witness/add-checkpoint", content=f"old {old}\n\n{note}")

    conflict = add(0, fork)
    assert (conflict.status_code, conflict.text) == (409, f"{size}\n")
    assert conflict.headers["content-type"] == "text/x.tlog.size"
    assert [add(size, fork).status_code, add(size + 1, note).status_code, add(size, note).status_code] == [
        422,
        400,
        200,
    ]
    assert refusal(add(size, note.replace(f"\n{size}\n", f"\n{size + 1}\n"))) == (403, "checkpoint_signature")
    [report] = witness.log(kind="witness", verdict="reject")
    assert report["checkpoints"][1] == fork


@pytest.mark.own_store
def test_a_hub_that_is_put_back_to_an_earlier_state_is_told_so(pair):
    hub, _ = pair
    state, backup = hub.folder / ".lazaret", hub.folder / "backup"
    hub.stop()
    shutil.copytree(state, backup, ignore=shutil.ignore_patterns("*.sock", "index.db*"))
    hub.cli("run", "echo", "hi")
    assert len(ask(hub, "log", "query", "--tasks")) == 1 and hub.cli("log", "checkpoint").stderr == ""
    shutil.copytree(backup, state, dirs_exist_ok=True)
    for _ in range(2):
        assert "another history" in hub.cli("log", "checkpoint").stderr
        hub.cli("run", "echo", "again")
    assert len(ask(hub, "log", "query", "--tasks")) == 2


def test_what_the_operator_does_is_logged_before_it_is_done(hub, alice):
    task = alice.send("echo")["id"]
    before = len(hub.log(kind="operator"))
    hub.cli("secret", "set", "orders", stdin="hush-hush-hush")
    hub.cli("receipt", "export", task)
    hub.cli("approval", "approve", "none", status=None)
    hub.cli("partner", "list")
    entries = hub.log(kind="operator")[before:]
    assert [f"{one['method']} {one['path']}" for one in entries] == [
        "PUT /v1/secrets/orders",
        f"GET /v1/tasks/{task}/receipt",
        "POST /v1/approvals/none/approve",
    ]
    assert {one["user"] for one in entries} == {hub.folder.stat().st_uid}
