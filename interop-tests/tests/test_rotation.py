"""Rotating and withdrawing the hub's keys."""

import json

import jwt
import pytest
import stock
from test_attestation_gate import Exchange

from harness import peers
from harness.hub import AGENTS, TRIAL, eventually
from harness.partner import HTTP, Key, message, output, state
from harness.providers import ADMITTED, attempt, hold

PURPOSES = ["credentials", "tokens", "ear", "cards", "log", "requests"]
CONFIG = f"""
allow_private_untrusted = ["127.0.0.1"]
{AGENTS}
[agents.guarded]
description = "Echo."
command = ["cat"]
attestation = "trial"

{TRIAL}
"""


@pytest.fixture(scope="module")
def hub(module_hub):
    return module_hub(CONFIG).start()


def listed(hub):
    return json.loads(hub.cli("key", "list", "--json").stdout)


def current(hub):
    return {key["purpose"]: key["key"] for key in listed(hub) if not key["retired"]}


def vouched(hub):
    statement = HTTP.get(f"{hub.url}/.well-known/lazaret.json").json()["keys"]
    root = Key(hub.folder / ".lazaret/keys/root.pem")
    assert root.did == hub.did
    return jwt.decode(statement, root.private.public_key(), ["EdDSA"])["keys"]


def signer(jws):
    return jwt.get_unverified_header(jws)["kid"].partition("#")[0]


def card_key_is_served(hub, card):
    protected = card["signatures"][0]["protected"]
    keys = HTTP.get(f"{hub.url}/.well-known/jwks.json").json()["keys"]
    return jwt.get_unverified_header(f"{protected}..")["kid"] in [key["kid"] for key in keys]


class Signed:
    """One of each thing that the hub signs, made with its present keys."""

    def __init__(self, hub):
        self.hub, self.partner = hub, hub.admit("echo", "shell", "guarded")
        self.token, self.exchange = self.partner.token(), Exchange(hub, self.partner)
        self.attested = self.exchange.attested()
        self.card = HTTP.get(f"{hub.url}/agents/echo/.well-known/agent-card.json").json()
        self.status_url = self.partner.credential["credentialStatus"]["statusListCredential"]
        self.bundle = hub.write(f"{self.partner.did[-8:]}.jsonl", hub.cli("log", "export").stdout)

    def failing(self):
        """The names of those that no longer count."""
        hub, log_keys = self.hub, self.hub.cli("log", "key").stdout
        counts = {
            "credential": attempt(self.partner) == ADMITTED,
            "status list": HTTP.get(self.status_url).is_success,
            "token": attempt(self.partner.bearer(self.token)) == ADMITTED,
            "ear": attempt(self.attested, "guarded") == ADMITTED,
            "card": card_key_is_served(hub, self.card),
            "checkpoint": not hub.cli(
                "log", "verify", self.bundle, "--key", log_keys, status=None
            ).returncode,
        }
        return {name for name, good in counts.items() if not good}


@pytest.mark.parametrize(
    ("purpose", "ended"),
    [
        ("credentials", {"credential", "status list", "token", "ear"}),
        ("tokens", {"token"}),
        ("ear", {"ear"}),
        ("cards", {"card"}),
        ("log", {"checkpoint"}),
        ("requests", set()),
    ],
    ids=PURPOSES,
)
def test_rotation_ends_nothing_and_withdrawal_only_what_the_key_signed(hub, purpose, ended):
    old, before = Signed(hub), current(hub)
    hub.cli("key", "rotate", purpose)
    after, new = current(hub), Signed(hub)
    assert [name for name in PURPOSES if before[name] != after[name]] == [purpose]
    assert vouched(hub)[purpose][:2] == [after[purpose], before[purpose]]
    assert old.failing() == set()

    hub.cli("key", "withdraw", before[purpose])
    assert before[purpose] not in vouched(hub)[purpose]
    assert (old.failing(), new.failing()) == (ended, set())
    statement = HTTP.get(f"{hub.url}/.well-known/lazaret.json").json()["keys"]
    assert hub.log(kind="keys_changed")[-1]["keys"] == statement


def test_keys_change_while_the_hub_is_stopped_and_stay_changed(new_hub):
    hub = new_hub(CONFIG).start()
    first, did, keys = Signed(hub), hub.did, current(hub)
    hub.cli("key", "rotate")
    second = Signed(hub)
    hub.kill()
    hub.cli("key", "rotate")
    assert hub.start().did == did
    assert first.failing() == second.failing() == set()

    hub.stop()
    for key in keys.values():
        hub.cli("key", "withdraw", key)
    hub.start()
    assert (len(first.failing()), second.failing()) == (6, set())
    assert not any((hub.folder / f".lazaret/keys/{purpose}.pem").exists() for purpose in PURPOSES)
    statuses = [line.split()[1] for line in hub.cli("key", "list").stdout.splitlines()[1:]]
    assert statuses == ["withdrawn"] * 6 + ["retired"] * 6 + ["current"] * 6
    assert len(hub.log(kind="keys_changed")) == 8


def test_the_new_keys_sign(hub, api):
    log_key = hub.cli("log", "key").stdout
    hub.cli("key", "rotate")
    keys, signed = current(hub), Signed(hub)
    assert signed.partner.credential["issuer"] == keys["credentials"]
    assert (signer(signed.token), signer(signed.exchange.token)) == (keys["tokens"], keys["ear"])
    assert signer(signed.card["signatures"][0]["protected"] + "..") == keys["cards"]
    assert (
        "checkpoint_signature" in hub.cli("log", "verify", signed.bundle, "--key", log_key, status=1).stderr
    )
    configuration = {"taskPushNotificationConfig": {"url": api.url}}
    signed.partner.result("echo", "SendMessage", message=message(), configuration=configuration)
    assert keys["requests"] in eventually(lambda: api.seen)[0].headers["signature-input"]


def test_an_old_card_key_is_served_in_an_official_sdk(needs, hub, alice):
    url = f"{hub.url}/agents/echo/"
    card = HTTP.get(f"{url}.well-known/agent-card.json")
    hub.cli("key", "rotate", "cards")
    assert HTTP.get(card.url, headers={"if-none-match": card.headers["etag"]}).status_code == 200
    with stock.client(needs, "python", url, **stock.credentials(hub, alice)) as client:
        assert client.all("VerifyCard", **card.json()) == []
    assert hub.cli("call", url, "hi", *alice.flags).stdout.strip() == "hi"


def test_an_old_credentials_status_list_is_still_signed_by_its_issuer_and_kept_current(hub, alice):
    def checked():
        status = HTTP.get(alice.credential["credentialStatus"]["statusListCredential"]).json()
        verdict = peers.bazaar_verify(alice.credential, status)
        return verdict.verified, verdict.flagged

    hub.cli("key", "rotate", "credentials")
    assert checked() == (True, False)
    hub.cli("partner", "revoke", alice.did)
    assert checked() == (True, True)


def test_withdrawing_a_credentials_key_ends_running_tasks_and_readmission_mends_it(hub, alice):
    task, events = hold(alice)
    hub.cli("key", "rotate")
    assert state(alice.result("shell", "GetTask", id=task)) == "WORKING"
    hub.cli("key", "withdraw", alice.credential["issuer"])
    assert "withdrawn" in json.dumps(list(events)[-1])
    renewed = hub.admit("echo", "shell", again=alice)
    eventually(lambda: state(renewed.result("shell", "GetTask", id=task)) == "CANCELED")
    assert output(renewed.send("echo", "back")) == "back"


def test_only_a_retired_key_can_be_withdrawn_and_the_root_cannot_be_rotated(hub):
    before = listed(hub)
    assert "lazaret key rotate log" in hub.cli("key", "withdraw", current(hub)["log"], status=2).stderr
    assert "unknown_key" in hub.cli("key", "withdraw", hub.did, status=1).stderr
    assert "credentials, tokens" in hub.cli("key", "rotate", "root", status=2).stderr
    assert listed(hub) == before


def test_a_missing_or_swapped_key_file_stops_the_hub(new_hub):
    hub = new_hub()
    hub.cli("key", "rotate", "tokens")
    keys = hub.folder / ".lazaret/keys"
    assert (keys / "tokens.2.pem").stat().st_mode & 0o077 == 0
    (keys / "tokens.2.pem").write_bytes((keys / "cards.pem").read_bytes())
    assert "not the key that keyring.json lists" in hub.cli("serve", status=2).stderr
    for name in "tokens.2.pem", "keyring.json":
        (keys / name).unlink()
        assert f"{name}: this key is missing" in hub.cli("serve", status=2).stderr


def test_connect_serves_cards_across_a_rotation(hub, alice):
    with stock.connected(hub.url, alice) as url:
        hub.cli("key", "rotate", "cards")
        response = HTTP.get(f"{url}/agents/echo/.well-known/agent-card.json")
        assert response.is_success, response.text
