"""Input that is small to send and would be costly to take."""

import base64
import collections
import concurrent.futures
import gzip
import json
import os

import pytest

from harness.bindings import SERVICE
from harness.partner import Caller, Key, envelope, message, presenting, refusal
from harness.website import Member, attempt


@pytest.fixture(scope="module")
def bomb():
    """More zeros than the hub has memory for."""
    return gzip.compress(bytes(10 << 20)) * 60


def field(number, content):
    """A protobuf field that has a length."""
    size = len(content)
    return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + content


def grpc_refusal(caller, content, compressed=False, method="SendMessage"):
    framed = bytes([compressed]) + len(content).to_bytes(4) + content
    caller = caller.changed({"content-type": "application/grpc"})
    return caller.post(f"/agents/echo/{SERVICE}/{method}", framed).headers["grpc-message"]


def flood(one, count):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda _: one(), range(count)))


def test_json_is_weighed_before_it_is_parsed(hub, alice):
    def objects(count):
        return envelope("SendMessage", {"message": message(metadata={"a": [{"": 0}] * count})})

    # The second would fit, and leave nothing for anybody else.
    for count in 200_000, 11_000:
        assert refusal(alice.post("/agents/echo/", objects(count))) == (413, "request_too_large")
    assert "result" in alice.post("/agents/echo/", objects(2000)).json()
    # A stranger's is not parsed at all, so the refusal cannot repeat its id.
    replies = [Caller(hub.url).post("/agents/echo/", objects(count)) for count in (10, 5000)]
    assert [(reply.status_code, reply.json()["id"]) for reply in replies] == [(401, 7), (401, None)]
    assert refusal(alice.post("/agents/echo/", b'{"a":' * 5000))[1] == "invalid_json"
    assert hub.serves()


def test_protobuf_is_weighed_before_it_is_parsed(hub, alice):
    empty_parts = b"\x2a\x00" * 1_000_000
    a_group = b"\x7b\x7c"
    for content in field(2, empty_parts), a_group + field(2, empty_parts):
        assert "limits.buffers" in grpc_refusal(alice, content)
    # A cancel's metadata is not weighed, and so is not parsed: this would be an error.
    assert "no-such-task" in grpc_refusal(
        alice, field(2, b"no-such-task") + field(3, b"\xff"), method="CancelTask"
    )
    assert hub.serves()


def test_a_request_is_never_inflated(hub, alice, bomb):
    packed = alice.changed({"content-encoding": "gzip", "grpc-encoding": "gzip"})
    assert refusal(packed.post("/agents/echo/", bomb))[1] == "invalid_json"
    assert "uncompressed" in grpc_refusal(packed, bomb, compressed=True)
    assert hub.serves()


def test_a_status_list_is_inflated_only_so_far(hub, site, bomb):
    issuer = Member(hub, site)
    hub.cli("issuer", "trust", issuer.did, "--agent", "echo")
    holder = issuer.issue(Member(hub, site), agents=("echo",))
    listed = json.loads(issuer.list_file.read_text())
    bits = base64.urlsafe_b64encode(bomb).decode().rstrip("=")
    listed["credentialSubject"]["encodedList"] = f"u{bits}"
    site.pages[issuer.list_path] = issuer.key.prove(listed)
    refused = holder.rpc("echo", "ListTasks")
    assert refusal(refused) == (401, "invalid_status_list") and "holds more than" in refused.text
    assert hub.serves()


def test_a_long_chain_is_refused_before_any_link_is_checked(hub, alice):
    for links, code, cause in (9, "invalid_delegation", "7 times"), (44, "invalid_credential", "32"):
        refused = alice.changed(presenting([alice.credential] * links)).rpc("echo", "ListTasks")
        assert refusal(refused) == (401, code) and cause in refused.text
    assert hub.serves()


def test_a_flood_of_nonces_is_cut_off_for_its_caller_alone(hub):
    path, flooder = "/agents/guarded/attestation/challenge", hub.admit("guarded").bearer()
    replies = flood(lambda: flooder.post(path), 610)
    refused = [reply for reply in replies if "nonce" not in reply.json()]
    assert [refusal(reply) for reply in refused] == [(429, "too_many_nonces")] * 10
    assert all(1 < int(reply.headers["retry-after"]) <= 61 for reply in refused)
    assert hub.admit("guarded").post(path).json()["nonce"] and hub.serves()


def test_a_flood_of_tokens_is_cut_off_for_its_caller_alone(hub):
    flooder = hub.admit("echo")
    replies = flood(lambda: flooder.post("/token"), 610)
    refused = [reply for reply in replies if "access_token" not in reply.json()]
    assert [refusal(reply) for reply in refused] == [(429, "too_many_tokens")] * 10
    assert all(1 < int(reply.headers["retry-after"]) <= 61 for reply in refused)
    by_form = flooder.changed({"content-type": "application/x-www-form-urlencoded"})
    refused = by_form.post("/token", b"grant_type=client_credentials")
    assert (refused.status_code, refused.json()["error"]) == (429, "temporarily_unavailable")
    assert flooder.rpc("echo", "ListTasks").status_code == 200 and hub.admit("echo").token()


def test_a_flood_of_unknown_dids_makes_the_hub_fetch_nothing(hub, site, alice):
    def invent():
        key, did = Key(), site.new_did()[0]
        key.id = f"{did}#key-1"
        issued = key.prove(alice.credential | {"issuer": did})
        return attempt(Caller(hub.url, {}, [key])), attempt(Caller(hub.url, presenting(issued), [key]))

    fetched = len(site.seen)
    assert collections.Counter(flood(invent, 100)) == {("credential_required", "untrusted_issuer"): 100}
    assert len(site.seen) == fetched and hub.serves()


def test_an_enormous_configuration_is_not_read(new_hub):
    hub = new_hub()
    os.truncate(hub.folder / "lazaret.toml", 1 << 30)
    assert "larger than 512 MiB" in hub.cli("config", "check", status=2).stderr


def test_an_enormous_bundle_of_certificates_is_not_read(new_hub):
    hub = new_hub('ca_files = ["roots.pem"]')
    os.truncate(hub.write("roots.pem", ""), 1 << 30)
    assert "larger than 512 MiB" in hub.cli("serve", status=2).stderr
