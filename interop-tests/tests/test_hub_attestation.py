"""A hub proves itself to its partners, on the simulated platform."""

import base64
import hashlib
import json
import ssl
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from harness.extension import EVIDENCE, POLICIES, connect, evidence, extension_of
from harness.hub import TRIAL, eventually
from harness.partner import Caller, Key, message, output, refusal
from harness.upstream import Upstream, certificates
from harness.vendors import CRL, Nvidia, amd_crl

TLS = 'tls = { certificate = "tls/server.pem", key = "tls/server.key" }\n'
AGENT = '[agents.echo]\ndescription = "Echo."\ncommand = ["cat"]\n'


def tee(platform="simulated"):
    return f'tee.platform = "{platform}"\n'


def start(make, config):
    hub = make(TLS + config + AGENT)
    hub.ca = certificates(hub.folder / "tls").ca
    hub.alice = hub.start().admit("echo")
    return hub


@pytest.fixture(scope="module")
def hub(module_hub):
    return start(module_hub, tee())


def flags(hub, policy="snp", ca=None):
    return *hub.alice.flags, "--ca", ca or hub.ca, "--hub-policy", hub.write("policy.toml", POLICIES[policy])


def client(hub):
    context = ssl.create_default_context(cafile=hub.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return httpx.Client(base_url=hub.url, verify=context, trust_env=False)


def test_a_hub_that_passes_gets_the_task_and_is_labelled_simulated(hub):
    done = hub.cli("call", f"{hub.url}/agents/echo/", "hi", *flags(hub))
    assert done.stdout == "hi" and "the hub runs on sev-snp (simulated" in done.stderr
    assert hub.cli("token", hub.url, *flags(hub)).stdout.count(".") == 2
    with client(hub) as http:
        own, agents = (
            extension_of(http.get(f"{path}/.well-known/agent-card.json").json())["params"]
            for path in ("", "/agents/echo")
        )
    assert own == {"hub": {"platform": "simulated", "evidenceUrl": hub.url + EVIDENCE}}
    assert agents["hub"] == own["hub"] and agents["caller"]["demand"] == "by-partner"


@pytest.mark.parametrize("platform", ["simulated", "simulated-tdx", "simulated-gpu"])
def test_a_hub_sends_the_collateral_that_its_vendors_have_now(new_hub, platform):
    with Nvidia() as vendors:
        vendors.pages[CRL] = amd_crl(-5), {}
        hub = start(new_hub, f'{tee(platform)}{vendors.config}refresh = "1s"\n')
        with client(hub) as http:
            sent = http.post(EVIDENCE, json={"nonce": "n" * 64}).json()["evidence"]["collateral"]
        assert vendors.seen
        if platform != "simulated-tdx":
            assert base64.b64encode(vendors.pages[CRL][0]).decode() in sent
        if platform == "simulated-gpu":
            assert len(sent) == 4 + 2 + len(vendors.known)
            return
        demand = *flags(hub)[:-1], hub.write("trial.toml", TRIAL)
        hub.cli("token", hub.url, *demand)
        if platform == "simulated":
            vendors.pages[CRL] = amd_crl(-1, revoked=True), {}
            eventually(
                lambda: "certificate_revoked" in hub.cli("token", hub.url, *demand, status=None).stderr
            )


@pytest.mark.parametrize("body", [b"", b"{}", b'{"nonce": "short"}', json.dumps({"nonce": "n" * 129})])
def test_a_bad_nonce_is_named(hub, body):
    with client(hub) as http:
        assert refusal(http.post(EVIDENCE, content=body)) == (400, "invalid_nonce")


@pytest.mark.parametrize("policy, cause", [("other", "measurement"), ("production", "simulated")])
def test_a_hub_that_fails_the_policy_is_sent_nothing(hub, policy, cause):
    before = hub.log()
    for command in ("call", f"{hub.url}/agents/echo/", "hi"), ("token", hub.url), ("connect", hub.url):
        stderr = hub.cli(*command, *flags(hub, policy), status=1).stderr
        assert "the hub's evidence was rejected" in stderr and cause in stderr
    assert hub.log() == before


class StandIn(Upstream):
    """Ends TLS under a key of its own, and answers a challenge with `prove`."""

    def __init__(self, hub, folder, prove):
        self.made, self.hub, self.prove = certificates(folder), hub, prove
        super().__init__(self.made)

    def answer(self, request):
        if request.path == EVIDENCE:
            return 200, self.prove(json.loads(request.body)["nonce"])
        if request.path == "/token":
            return 200, {"access_token": "t", "token_type": "Bearer", "expires_in": 1, "scope": ""}
        return 200, {"did": self.hub.did, "url": self.url, "keys": ""}

    def outcome(self):
        done = self.hub.cli("token", self.url, *flags(self.hub, ca=self.made.ca), status=None)
        return "binding_mismatch" in done.stderr, any("lazaret-credential" in r.headers for r in self.seen)


def test_a_relay_with_another_tls_key_gets_no_credential(hub, tmp_path):
    with (
        client(hub) as http,
        StandIn(hub, tmp_path, lambda nonce: http.post(EVIDENCE, json={"nonce": nonce}).json()) as relay,
    ):
        assert relay.outcome() == (True, False)


@pytest.mark.parametrize(
    "wrong", [{}, {"role": "caller"}, {"hub": Key().did}, {"nonce": "0" * 64}, {"key": "sha256:00"}], ids=list
)
def test_evidence_counts_only_for_this_role_hub_nonce_and_key(hub, tmp_path, wrong):
    def prove(nonce):
        key = x509.load_pem_x509_certificate((tmp_path / "server.pem").read_bytes()).public_key()
        name = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()
        right = {"role": "hub", "hub": hub.did, "nonce": nonce, "subject": hub.did, "key": f"sha256:{name}"}
        return {"evidence": evidence(**right | wrong)}

    with StandIn(hub, tmp_path, prove) as other:
        assert other.outcome() == (bool(wrong), not wrong)


def test_connect_refuses_a_later_connection_with_another_trusted_key(new_hub):
    hub = start(new_hub, tee())
    later = certificates(hub.folder / "later")
    both = hub.write("both.pem", hub.ca.read_text() + later.ca.read_text())
    with connect(hub, hub.url, *flags(hub, ca=both)) as url:
        assert output(Caller(url).send("echo", "hi")) == "hi"
        hub.stop()
        hub.configure(hub.config.replace("tls/", "later/"))
        hub.start()
        assert "TLS key has changed" in Caller(url).rpc("echo", "SendMessage", message=message()).text
    assert len(hub.log(kind="admission")) == 1


def test_connect_checks_again_and_stops_when_the_hub_no_longer_passes(new_hub):
    hub = start(new_hub, tee())
    with connect(hub, hub.url, *flags(hub), "--hub-proof-lifetime", "4s") as url:
        assert output(Caller(url).send("echo", "hi")) == "hi"
        hub.configure(TLS + tee("simulated-tdx") + AGENT)
        eventually(lambda: "evidence was rejected" in Caller(url).rpc("echo", "ListTasks").text)


def test_nothing_falls_back_to_a_hub_that_proves_nothing(new_hub):
    hub = start(new_hub, "")
    assert "hub_not_attested" in hub.cli("token", hub.url, *flags(hub), status=1).stderr
    plain = hub.url.replace("https", "http")
    assert "bound to its TLS key" in hub.cli("token", plain, *flags(hub), status=2).stderr
    assert "`tee` needs `tls`" in new_hub(tee() + AGENT).cli("serve", status=2).stderr
    assert "`simulated`" in new_hub(tee("simulate") + AGENT).cli("serve", status=2).stderr


@pytest.mark.skipif(any(Path("/dev").glob("*[-_]guest")), reason="this machine is a TEE")
def test_auto_does_not_start_without_hardware(new_hub):
    hub = new_hub(TLS + tee("auto") + AGENT)
    certificates(hub.folder / "tls")
    assert 'tee.platform = "auto"' in hub.cli("serve", status=2).stderr


def test_call_attests_again_at_half_life_and_loses_no_output(new_hub, gated, api):
    hub = new_hub(f'attestation_lifetime = "10s"\n{gated}attestation = "trial"\n{TRIAL}').start()
    script = "echo before; curl -s $GATE >/dev/null; echo after"
    options = *hub.admit("gated").flags, "--attest", "simulated"
    with hub.spawn("call", f"{hub.url}/agents/gated/", script, *options) as call:
        assert "attested" in call.stderr.readline()
        assert "attested again, before expiry" in call.stderr.readline()
        api.open.set()
        assert call.communicate()[0] == "before\nafter\n" and call.returncode == 0
