"""What the log records, and what verifying it catches."""

import base64
import hashlib
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from harness.hub import eventually
from harness.partner import Caller, envelope, message
from harness.stored import sql


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def test_a_task_leaves_a_linked_trail_of_salted_hashes(hub, alice):
    body = envelope("SendMessage", {"message": message("confidential")})
    task = alice.post("/agents/echo/", body).json()["result"]["task"]
    admission, sandbox, *_, out, outcome = entries = hub.log(task=task["id"])
    kinds = list(dict.fromkeys(entry["kind"] for entry in entries))
    assert kinds == ["admission", "sandbox", "activity", "output", "outcome"]
    assert admission["caller"] == {"kind": "did", "authority": "did:key", "subject": alice.did}
    assert admission["credential"] == alice.credential["id"]
    assert (sandbox["tier"], sandbox["root"], outcome["state"]) == (
        "process",
        "unmeasured",
        "TASK_STATE_COMPLETED",
    )

    provenance = task["metadata"]["urn:lazaret:provenance:v1"]
    assert {entry["parent"] for entry in entries[1:]} == {admission["hash"]} == {provenance["entry"]}
    salt = bytes.fromhex(provenance["salt"])
    assert admission["request"] == {"hash": sha256(salt, body).hex(), "size": len(body)}
    assert (
        admission["parts"] == [out["content"]] == [{"hash": sha256(salt, b"confidential").hex(), "size": 12}]
    )
    bundle = hub.cli("log", "export").stdout
    assert "confidential" not in bundle and provenance["salt"] not in bundle


def test_the_code_digest_follows_the_code(new_hub):
    hub = new_hub('[agents.a]\ndescription = "A."\ncommand = ["sh", "/agent/a.sh"]\nfiles = "code"')
    for script in "true", "true", "true # changed":
        hub.write("code/a.sh", script)
        hub.cli("run", "a", "")
    first, same, changed = (entry["code"] for entry in hub.log(kind="sandbox"))
    assert first == same != changed


def test_the_documented_format_is_enough_to_verify_it(hub, alice):
    def root(leaves):
        if len(leaves) == 1:
            return sha256(b"\0", leaves[0])
        split = 1 << (len(leaves) - 1).bit_length() - 1
        return sha256(b"\1", root(leaves[:split]), root(leaves[split:]))

    alice.send("echo")
    header, *lines = hub.cli("log", "export").stdout.splitlines()
    texts = [(json.loads(line)["salt"], line.split('"entry":', 1)[1][:-1]) for line in lines]
    leaves = [b"\1" + sha256(bytes.fromhex(salt), text.encode()) for salt, text in texts]
    name, key_id, key = hub.cli("log", "key").stdout.strip().split("+", 2)
    text, signature = json.loads(header)["checkpoint"].split(f"\n— {name} ")
    assert text == f"{name}\n{len(leaves)}\n{base64.b64encode(root(leaves)).decode()}\n"
    signature = base64.b64decode(signature)
    assert signature[:4].hex() == key_id
    Ed25519PublicKey.from_public_bytes(base64.b64decode(key)[1:]).verify(signature[4:], text.encode())


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (lambda lines: [line.replace("COMPLETED", "FAILED") for line in lines], "entry_changed"),
        (lambda lines: lines[:2] + lines[3:], "entry_misplaced"),
        (lambda lines: lines[:-1], "entry_count"),
        (lambda lines: [*lines[:-2], lines[-1], lines[-2]], "entry_misplaced"),
        (lambda lines: [*lines[:-1], lines[-1][:40]], "invalid_bundle"),
    ],
)
def test_verify_fails_on_an_edited_bundle(hub, alice, edit, code):
    alice.send("echo")
    bundle = hub.write("edited", "\n".join(edit(hub.cli("log", "export").stdout.splitlines())))
    done = hub.cli("log", "verify", bundle, "--key", hub.cli("log", "key").stdout, "--json", status=1)
    assert json.loads(done.stdout) == {"verdict": "reject", "reasons": [code]}


def test_verify_fails_under_another_hubs_key(hub, new_hub):
    bundle, other = hub.write("whole", hub.cli("log", "export").stdout), new_hub().cli("log", "key").stdout
    assert "checkpoint_signature" in hub.cli("log", "verify", bundle, "--key", other, status=1).stderr


def test_an_edit_of_the_database_is_never_signed(new_hub):
    hub = new_hub()
    hub.cli("run", "echo", "hi")
    sql(hub, "UPDATE log_entries SET text = replace(text, 'COMPLETED', 'FAILED')")
    with pytest.raises(AssertionError, match="root_mismatch"):
        hub.log()
    other = "substr(edge, 2) || substr(edge, 1, 1)" if hub.database else "zeroblob(length(edge))"
    sql(hub, f"UPDATE log_head SET edge = {other}")
    assert "log_damaged" in hub.cli("log", "export", status=1).stderr


def test_every_refusal_is_recorded_or_counted(new_hub):
    hub = new_hub().start()
    for _ in range(300):
        Caller(hub.url).post("/token")
    skipped = 300 - len(hub.log(kind="refusal"))
    eventually(lambda: sum(entry["count"] for entry in hub.log(kind="refusals_skipped")) == skipped)
