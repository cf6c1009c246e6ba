"""Cedar policies: loading them, and what they do to admissions and to agents' requests."""

import json
import re

import pytest

from harness.attesting import Exchange
from harness.hub import TRIAL, eventually
from harness.keeper import PROCESS
from harness.partner import HTTP, Caller, message, output, refusal, state
from harness.providers import Issuer, bearer
from harness.upstream import certificates
from harness.website import LOOPBACK, Member, Website

SNP = re.search(r'snp.measurements = \["(\w+)"', TRIAL)[1]
ADMIT = '(principal, action == Action::"admit", resource)'
ACT = '(principal, action in Action::"act", resource)'
REQUEST = '(principal, action == Action::"http", resource)'
TOOL = '(principal, action == Action::"tool", resource)'
CONFIG = f"""
policies = ["policy.cedar"]

[agents]
echo = {{ description = "Echo.", command = ["cat"] }}
vault = {{ description = "Echo.", command = ["cat"], tags = ["internal"], public = true }}
guarded = {{ description = "Echo.", command = ["cat"], attestation = "trial" }}
shell = {{ description = "Runs the message as a script.", command = ["sh"] }}

{TRIAL}
"""
POLICY = f"""
@id("internal") @reason("it serves only Acme")
forbid{ADMIT} when {{ resource.tags.contains("internal") }} unless {{ principal.partner_name == "acme" }};

@id("snp-only")
forbid(principal, action == Action::"admit", resource == Agent::"guarded") unless {{
    principal.attested && principal.attestation.simulated && principal.attestation.platform == "sev-snp" &&
    principal.attestation.measurement == "{SNP}" && principal.attestation.policies.contains("trial")
}};
"""


def under(make, policy, config=CONFIG):
    hub = make(config)
    hub.write("policy.cedar", policy)
    return hub


@pytest.fixture(scope="module")
def hub(module_hub):
    return under(module_hub, POLICY).start()


def listed(caller):
    agents = HTTP.send(caller.request("/acp/agents", method="GET")).json()["agents"]
    return {agent["name"] for agent in agents}


@pytest.mark.parametrize(
    ("policy", "hint"),
    [
        ("forbid(principal, action);", "resource"),
        (f'forbid{ADMIT} when {{ principal.partnr == "" }};', "did you mean `partner`"),
        (f'forbid{ADMIT} when {{ principal.depth == "1" }};', "Long"),
        (f'forbid{ACT} when {{ context.host == "h" }};', "host"),
        (f'forbid{ACT} when {{ context.effect == Effect::"finance" }};', "finance"),
        ('forbid(principal, action == Action::"htp", resource);', "http"),
        ('forbid(principal, action, resource == Agent::"ecco");', 'no agent is named "ecco"'),
        ('forbid(principal == Caller::"did:key:z", action, resource);', "principal.subject"),
        ("forbid(principal == ?principal, action, resource);", "template"),
        (f"permit{ACT} when {{ false }};", "can never apply"),
        (f"@ask permit{ACT};", "belongs on a `forbid`"),
        (f'@ask("false") forbid{ACT};', "takes no value"),
        ("@ask forbid(principal, action, resource);", "an admission cannot wait"),
        (f'@id("first") forbid{ACT};', "policy.cedar:1 has this @id too"),
        (f'forbid{TOOL} when {{ context.numbers.getTag("n") > 1 }};', "hasTag"),
        (f"forbid{TOOL} when {{ context.numbers.hasTag(context.tool) }};", "in quotes"),
        (f'forbid{ADMIT} when {{ principal.kind == "\u202edid" }};', "BIDI"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(new_hub, policy, hint):
    said = under(new_hub, f'@id("first") permit{ACT};\n// é\n{policy}').cli("serve", status=2).stderr
    assert "invalid_policy" in said and "policy.cedar, line 3" in said and hint in said.split("\n")[0]


def test_a_policy_too_deep_for_the_stack_is_refused(new_hub):
    deep = f"forbid{ADMIT} when {{ {'(' * 5000}principal.attested{')' * 5000} }};"
    assert "depth" in under(new_hub, deep).cli("serve", status=2).stderr


def test_a_missing_file_or_an_empty_folder_is_refused(new_hub):
    assert "policy.cedar: No such file" in new_hub(CONFIG).cli("serve", status=2).stderr
    assert "policy.cedar is empty" in under(new_hub, "\n").cli("serve", status=2).stderr
    hub = new_hub('policies = ["more/"]')
    hub.write("more/notes.txt", "")
    assert "has no .cedar file" in hub.cli("serve", status=2).stderr


def test_a_refusal_names_the_policy_and_the_agent_is_not_listed(hub):
    acme, other = (hub.admit("echo", "vault", options=("--name", name)) for name in ("acme", "other"))
    assert state(acme.send("vault")) == state(acme.bearer().send("vault")) == "COMPLETED"
    for caller in other, other.bearer(), Caller(hub.url):
        reply = caller.rpc("vault", "SendMessage", message=message())
        assert refusal(reply) == (403, "policy_denied")
        assert "`internal` forbids this: it serves only Acme" in reply.text
    assert (listed(acme), listed(other), listed(Caller(hub.url))) == ({"echo", "vault"}, {"echo"}, set())
    assert len(hub.log(kind="refusal", code="policy_denied", agent="vault")) == 3


def test_a_policy_sees_the_attestation(hub):
    alice = hub.admit("guarded")
    assert listed(alice) == {"guarded"}
    assert state(Exchange(hub, alice).attested().send("guarded")) == "COMPLETED"
    tdx = Exchange(hub, alice, platform="simulated-tdx").attested()
    assert refusal(tdx.rpc("guarded", "SendMessage", message=message())) == (403, "policy_denied")


def test_a_policy_sees_the_issuer_the_depth_and_the_provider(new_hub, tmp_path):
    with Issuer() as oidc, Website(certificates(tmp_path)) as site:
        provider = f'[providers.corp]\noidc = "{oidc.url}"\nsubjects = ["*"]\nagents = ["echo", "guarded"]'
        reach = f'ca_files = ["{site.ca}"]\nallow_private = ["{oidc.address}"]\n{LOOPBACK}\n'
        hub = under(new_hub, "// none yet", reach + CONFIG + provider).start()
        issuer = Member(hub, site)
        hub.cli("issuer", "trust", issuer.did, "--agent", "echo", "guarded", "shell", "--depth", 1)
        holder = issuer.issue(Member(hub, site), "--depth", 1, agents=("echo", "guarded"))
        delegate = holder.issue(Member(hub, site), agents=("echo", "guarded"))
        direct = f'principal.issuer == "{issuer.did}" && principal.partner == "{issuer.did}"'
        vouched = 'principal.provider == "corp" && principal.partner == "provider:corp"'
        hub.write(
            "policy.cedar",
            f"""permit{ADMIT} when {{ {direct} && principal.depth == 0 && principal.authority == "did:key" }};
                permit{ADMIT} when {{ {vouched} && principal.subject == "ann" }};""",
        )
        hub.cli("reload")
        ann, bob = (bearer(hub.url, oidc.token(hub.url, name)) for name in ("ann", "bob"))
        answers = [caller.rpc("echo", "ListTasks").status_code for caller in (holder, ann, delegate, bob)]
        assert answers == [200, 200, 403, 403]
        assert holder.post("/agents/guarded/attestation/challenge").is_success
        assert refusal(delegate.post("/agents/guarded/attestation/challenge")) == (403, "policy_denied")


def test_an_edit_that_forbids_a_caller_ends_its_work_and_no_other(new_hub):
    hub = under(new_hub, POLICY, CONFIG.replace('["cat"], attestation', '["sh"], attestation')).start()
    alice, bob = hub.admit("shell"), hub.admit("guarded")
    attested = Exchange(hub, bob).attested()
    kept = attested.send("guarded", "sleep 600", wait=False)["id"]
    events = alice.stream("shell", message=message("sleep 600"))
    ended = next(events)["task"]["id"]

    hub.write("policy.cedar", "forbid(")
    hub.once_said("the old configuration stays: policy.cedar, line 1")
    hub.write(
        "policy.cedar", f'{POLICY} @id("out") forbid{ADMIT} when {{ principal.partner == "{alice.did}" }};'
    )
    assert "the policy `out` forbids this" in json.dumps(list(events)[-1])
    assert eventually(lambda: hub.log(task=ended, kind="outcome"))[0]["code"] == "policy_denied"
    assert state(attested.result("guarded", "GetTask", id=kept)) in ("SUBMITTED", "WORKING")


def test_a_waiting_task_keeps_its_callers_attestation_over_a_restart(new_hub):
    agent = PROCESS.keeper(more='attestation = "trial"')
    policy = f'forbid{ADMIT} unless {{ principal.attestation.platform == "sev-snp" }};'
    hub = under(new_hub, policy, f'policies = ["policy.cedar"]{agent}\n{TRIAL}').start()
    attested = Exchange(hub, hub.admit("a"), "a").attested()
    task = attested.send("a", "true")["id"]
    hub.stop()
    hub.start()
    assert state(attested.send("a", "true", taskId=task)) == "INPUT_REQUIRED"
    hub.write("policy.cedar", policy.replace("sev-snp", "tdx"))
    assert eventually(lambda: hub.log(task=task, kind="outcome"))[0]["code"] == "policy_denied"


def test_an_agents_request_is_denied_or_held(new_hub, api):
    config = f"""
        policies = ["policy.cedar"]
        allow_private = ["{api.address}"]
        profiles.reader.effect = "read"

        [agents]
        shell = {{ description = "A shell.", command = ["sh"], egress = ["* {api.url}/*"] }}
        reader = {{ description = "Sh.", command = ["sh"], egress = ["* {api.url}/*"], profile = "reader" }}
    """
    policy = f"""
        @id("no-admin") forbid{REQUEST} when {{ context.loose_path like "/admin*" }}
        unless {{ principal.partner_name == "acme" }};
        @id("payments") @ask forbid{REQUEST} when {{ context.method == "POST" && context.path == "/pay" }};
        forbid{REQUEST} when {{ context.path == "/broken" && context.port * 9223372036854775807 < 0 }};
        @id("keep") forbid{REQUEST} when {{ context.method == "DELETE" }};
    """
    hub = under(new_hub, policy, config).start()
    acme, other = (hub.admit("shell", "reader", options=("--name", name)) for name in ("acme", "other"))
    for agent, request, why in [
        ("shell", "/%41dmin", "the policy `no-admin` forbids this"),
        ("shell", "/broken", "`policy.cedar:5` cannot be evaluated"),
        ("shell", "/notes -d x -H 'X-HTTP-Method-Override: DELETE'", "`keep` forbids this"),
        ("reader", "/notes -d x", "allows no effect graver than `read`"),
    ]:
        said = output(other.send(agent, f"curl -s {api.url}{request}"))
        assert "policy_denied" in said and why in said
    assert not api.seen
    named = [name for entry in hub.log(code="policy_denied") for name in entry["policies"]]
    assert named == ["no-admin", "policy.cedar:5", "keep", "profiles.reader"]
    acme.send("shell", f"curl -s {api.url}/admin")
    other.send("reader", f"curl -s {api.url}/notes")

    task = acme.send("shell", f"curl -s {api.url}/pay -d 5", wait=False)["id"]
    [held] = eventually(lambda: json.loads(hub.cli("approval", "list", "--json").stdout))
    assert "`payments`" in held["reason"] and [seen.path for seen in api.seen] == ["/admin", "/notes"]
    hub.cli("approval", "approve", held["id"])
    eventually(lambda: state(acme.result("shell", "GetTask", id=task)) == "COMPLETED")
    assert api.seen[-1].path == "/pay"


def test_explain_agrees_with_the_hub_about_its_partners(hub):
    def explained(agent, *options):
        done = hub.cli("policy", "explain", agent, *options, "--json", status=None)
        answer = json.loads(done.stdout)
        assert done.returncode == (answer["verdict"] != "allow")
        return answer["code"]

    known = hub.admit("echo", "guarded", options=("--name", "known"))
    assert explained("echo", "--partner", "known") == "allowed"
    for agent in "vault", "shell", "guarded":
        _, code = refusal(known.rpc(agent, "SendMessage", message=message()))
        assert explained(agent, "--partner", known.did) == code
    evidence = "--partner", "known", "--attested", "trial", "--simulated", "--measurement", SNP, "--platform"
    assert explained("guarded", *evidence, "sev-snp") == "allowed"
    assert explained("guarded", *evidence, "tdx") == "policy_denied"
    assert explained("echo", "--anonymous") == "credential_required"
    hub.cli("partner", "revoke", known.did)
    assert explained("echo", "--partner", "known") == "credential_revoked"
    assert "unknown_partner" in hub.cli("policy", "explain", "echo", "--partner", "nobody", status=2).stderr
