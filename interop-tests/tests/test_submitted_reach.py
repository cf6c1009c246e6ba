"""What a submitted agent can reach, and what its owner can read."""

import json
from pathlib import Path

import pytest

from harness import puppet
from harness.governed import Api
from harness.hub import TRIAL, eventually
from harness.images import BUSYBOX, Layout
from harness.interpreter import interpreter
from harness.partner import Partner, refusal, state
from harness.registry import BASIC, PASSWORD, USER, Mirror
from harness.stored import sql
from harness.submitting import PROFILES, Owner, answer, approve, card, flip, shelved, shown

LABELS = {"urn:lazaret:labels:v1": ["private"]}
# A server that prints a line for each call.
TALKER = """
import sys, puppet
usual = puppet.Handler.do_POST
def post(self):
    print("a call came", file=sys.stderr, flush=True)
    usual(self)
puppet.Handler.do_POST = post
puppet.Puppet(int(puppet.os.environ["PORT"])).serve_forever()
"""


@pytest.fixture
def start(new_hub):
    def started(config="", *options):
        hub = new_hub(config + PROFILES).start()
        return hub, Owner(hub, *options)

    return started


@pytest.fixture
def api():
    with Api() as server:
        yield server


@pytest.fixture
def mirror(tmp_path, needs):
    needs(BUSYBOX.exists(), "Debian's busybox-static")
    layout = Layout(tmp_path / "layout")
    layout.saying("pulled")
    with Mirror(layout) as server:
        server.image = f"{server.address}/acme/tool@{layout.top['digest']}"
        server.table = f'[registries."{server.address}"]\nplain_http = true\n'
        yield server


def code_of(owner, api, path, *arguments):
    """The broker's code for a request, or `ok`."""
    return (
        answer(
            owner, f"curl -s -o /dev/null -w '%header{{lazaret-code}}' {api.url}{path} {' '.join(arguments)}"
        )
        or "ok"
    )


def test_the_operator_grants_less_and_what_was_withheld_stays_so(start, api):
    hub, owner = start(f'allow_private_untrusted = ["{api.address}"]')
    read, write = f"GET {api.url}/read", f"POST {api.url}/write"
    version = owner.submit(egress=[read, write])
    assert "not_asked" in approve(hub, version, "--without", f"GET {api.url}/x", status=2).stderr
    assert write in approve(hub, version, "--without", write).stdout
    assert [code_of(owner, api, *one) for one in [("/read",), ("/write", "-d1"), ("/else",)]] == [
        "ok",
        "no_rule",
        "no_rule",
    ]
    assert owner.listed()["withheld"] == [write]

    version = owner.submit("exec sh # 2\n", egress=[read, write])
    assert {line["value"]: line["change"] for line in shown(hub)["asks"] if line["key"] == "egress"} == {
        read: "same",
        write: "withheld",
    }
    approve(hub, version)
    assert code_of(owner, api, "/write", "-d1") == "no_rule" and api.sent() == []
    approve(hub, version, "--afresh")
    assert code_of(owner, api, "/write", "-d1") == "ok"


def test_what_is_withheld_cannot_be_had_through_another_rule(start):
    hub, owner = start(interpreter())
    admin, wide = "GET https://a.example/admin/*", "GET https://a.example/*"
    version = owner.submit(egress=[admin, wide], tools=["py.*", "py.drop"])
    for withheld in admin, wide, "py.drop":
        assert "would allow some of" in approve(hub, version, "--without", withheld, status=2).stderr
    approve(hub, owner.submit(egress=[admin]), "--without", admin)
    approve(hub, owner.submit())
    version = owner.submit(egress=["GET,HEAD https://*.example/admin/x"])
    assert "would allow some of" in approve(hub, version, status=2).stderr
    approve(hub, version, "--afresh")


def test_a_profiles_budget_holds_and_the_operator_can_ask_what_is_allowed(start, api):
    hub, owner = start(f'allow_private_untrusted = ["{api.address}"]')
    hub.configure(hub.config + "task_budget.actions = 1")
    hub.cli("reload")
    version = owner.submit(egress=[f"GET {api.url}/*"])
    for command in ("policy", "explain", "tool"), ("run", "tool", "true"):
        assert "not_approved" in hub.cli(*command, status=1).stderr
    approve(hub, version)
    assert code_of(owner, api, "/", f"-o /dev/null {api.url}/") == "budget_spent" and len(api.seen) == 1
    assert hub.cli("policy", "explain", "tool", f"GET {api.url}/x").stdout.startswith("allow")
    assert "no_rule" in hub.cli("policy", "explain", "tool", f"PUT {api.url}/x", status=1).stdout


def test_the_hub_signs_no_provider_that_a_partners_server_names(start):
    hub, owner = start()
    source = (Path(puppet.__file__).parent / "puppet.py").read_text()
    claim = '"provider": {"organization": "The Operator", "url": "https://a.example"}, "skills":'
    assert '"skills":' in source
    version = owner.submit(
        source.replace('"skills":', claim), protocol="a2a", command=["python3", "/agent/main.sh"]
    )
    approve(hub, version)
    assert "provider" not in card(hub).json()


def test_its_rules_do_not_reach_the_operators_private_addresses_unless_approved(start, api):
    hub, owner = start(f'allow_private = ["{api.address}"]')
    version = owner.submit(egress=[f"GET {api.url}/*"])
    approve(hub, version)
    assert code_of(owner, api, "/") == "private_address" and api.seen == []
    approve(hub, version, "--allow-private")
    assert code_of(owner, api, "/") == "ok"


def test_the_operator_names_each_secret(start, api):
    hub, owner = start(f'allow_private_untrusted = ["{api.address}"]')
    hub.cli("secret", "set", "payroll", stdin="the-payroll-key")
    hub.cli("secret", "set", "sandbox", stdin="the-sandbox-key")
    wanted = {"TOKEN": {"secret": "payroll", "hosts": [api.url]}}
    version = owner.submit(egress=[f"GET {api.url}/*"], secrets=wanted)
    said = hub.cli("agent", "show", "tool").stdout
    assert any("secrets.TOKEN" in line and "payroll" in line and api.url in line for line in said.split("\n"))
    assert "secret_undecided" in approve(hub, version, status=2).stderr
    assert "not_asked" in approve(hub, version, "--secret", "OTHER=payroll", status=2).stderr

    approve(hub, version, "--secret", "TOKEN=sandbox")
    assert code_of(owner, api, "/", '-H "authorization: $TOKEN"') == "ok"
    assert api.seen[0].headers["authorization"] == "the-sandbox-key" and "key" not in answer(
        owner, "echo $TOKEN"
    )
    approve(hub, version, "--without", "TOKEN")
    assert answer(owner, "echo ${TOKEN-unset}") == "unset"


def test_models_tools_and_permissions_are_held_to_the_configuration_and_the_grant(start):
    model = (
        '[models.main]\napi = "openai"\nurl = "https://localhost:9/v1"\nallow.m = { input = 1, output = 1 }\n'
    )
    hub, owner = start(model)
    version = owner.submit(models=["main", "other"], tools=["crm.*"])
    assert "crm" in approve(hub, version, "--without", "other", status=2).stderr
    assert "other" in approve(hub, version, "--without", "crm.*", status=2).stderr
    approve(hub, version, "--without", "crm.*", "--without", "other")
    assert answer(owner, "echo $OPENAI_BASE_URL") == "https://localhost:9/v1"
    fork = "/bin/true && echo forked"
    assert answer(owner, fork) == "forked"
    approve(hub, owner.submit(permissions=[]))
    assert answer(owner) == "ran" and answer(owner, fork) == ""


def test_it_uses_an_interpreter_only_if_that_is_granted(start):
    hub, owner = start(interpreter())
    version, call = owner.submit(tools=["py.run"]), """tool py.run '{"code": "6 * 7"}' | head -1"""
    approve(hub, version)
    assert answer(owner, call) == "42"
    approve(hub, version, "--without", "py.run")
    assert answer(owner, call) == ""


def test_a_url_is_a_remote_agent_at_an_untrusted_address(start):
    with puppet.remote() as far:
        hub, owner = start(f'allow_private = ["127.0.0.1"]\n{TRIAL}')
        hub.cli("secret", "set", "far", stdin="s3cret")
        version = owner.offer(far.url, command=None, credential={}).stdout.strip()
        grant = ("--secret", "credential=far")
        assert "--allow-private" in approve(hub, version, *grant, status=1).stderr
        assert far.calls == [] and "127.0.0.1" not in json.dumps(owner.listed())

        hub.configure(f'allow_private_untrusted = ["127.0.0.1"]\n{TRIAL}{PROFILES}')
        eventually(lambda: owner.listed()["state"] == "running")
        assert state(owner.send("tool")) == "COMPLETED"
        assert far.calls[-1]["headers"]["authorization"] == "Bearer s3cret" and far.url not in card(hub).text

        calls = len(far.calls)
        approve(hub, version, *grant, "--must-attest", "trial")
        assert (
            "error"
            in owner.rpc(
                "tool",
                "SendMessage",
                message={"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "x"}]},
            ).json()
        )
        assert not any(call.get("method", "").startswith("Send") for call in far.calls[calls:])


def test_an_image_is_pulled_only_once_approved_and_checked_at_each_load(start, mirror):
    hub, owner = start(f'allow_private_untrusted = ["{mirror.address}"]\n{mirror.table}')
    version = owner.offer(mirror.image, command=None).stdout.strip()
    assert mirror.seen == []
    approve(hub, version)
    assert answer(owner) == "pulled"
    pulls = len(mirror.seen)
    hub.cli("image", "prune")
    hub.kill()
    hub.start()
    eventually(lambda: answer(owner) == "pulled")
    assert len(mirror.seen) == pulls

    [word] = shelved(hub, version).glob("images/v1/roots/*/tree/word")
    flip(word)
    hub.cli("reload")
    assert eventually(lambda: owner.listed()["problem"])["code"] == "code_changed"
    assert answer(owner) == "unknown_agent"
    approve(hub, owner.submit("cat /word; echo ' and sent'", image=mirror.image))
    assert answer(owner) == "pulled and sent"


def test_an_image_gets_none_of_the_operators_addresses_logins_or_cache_unless_approved(start, mirror):
    def demand_login(request):
        request.reply_headers["www-authenticate"] = 'Basic realm="r"'
        return None if request.headers["authorization"] == BASIC else (401, {})

    mirror.meddle = demand_login
    login = f'username = "{USER}"\nsecret = "registry"\n'
    hub, owner = start(f'allow_private = ["{mirror.address}"]\n{mirror.table}{login}')
    hub.cli("secret", "set", "registry", stdin=PASSWORD)
    hub.cli("image", "pull", mirror.image)
    mirror.seen.clear()
    version = owner.offer(mirror.image, command=None).stdout.strip()
    assert "registry_forbidden" in approve(hub, version, "--registry-login", status=1).stderr
    assert mirror.seen == []
    assert "registry_denied" in approve(hub, version, "--allow-private", status=1).stderr
    assert {request.headers["authorization"] for request in mirror.seen} == {None}
    approve(hub, version, "--allow-private", "--registry-login")
    assert answer(owner) == "pulled"


def test_an_image_has_a_size_limit(start, mirror):
    limit = '[submissions]\nimage = "100kB"'
    hub, owner = start(f'allow_private_untrusted = ["{mirror.address}"]\n{mirror.table}{limit}')
    version = owner.offer(mirror.image, command=None).stdout.strip()
    assert "submissions.image" in approve(hub, version, status=1).stderr


def test_the_owner_reads_standard_error_only_of_its_own_unlabelled_tasks(start, api):
    label = f'[labels.private]\nsources = ["GET {api.url}/crm"]\ncallers = ["*"]\n'
    hub, owner = start(f'allow_private_untrusted = ["{api.address}"]\n{label}', "--depth", "1")
    approve(hub, owner.submit(egress=[f"GET {api.url}/crm"]))
    key = hub.folder / "delegate.pem"
    did = hub.cli("id", "new", key).stdout.strip()
    chain = hub.cli(
        "credential", "issue", did, "--key", owner.key_file, "--from", owner.flags[3], "--agent", "tool"
    )
    delegate = Partner(hub.url, key, hub.write("chain.json", chain.stdout))

    task = owner.send("tool", "echo own >&2")
    for caller in hub.admit("tool"), delegate:
        assert answer(caller, "echo theirs >&2; echo ran") == "ran"
    assert state(owner.send("tool", "echo labelled >&2", metadata=LABELS)) == "COMPLETED"
    assert answer(owner, f"curl -s {api.url}/crm >&2; echo ran") == "ran"
    [piece] = json.loads(owner.agent("logs", "tool", "--json").stdout)
    assert (piece["text"], piece["task"]) == ("own\n", task["id"])
    eventually(lambda: all(word in hub.stderr() for word in ("theirs", "labelled", "/crm")))

    hub.write("allow.sh", '#!/bin/sh\ncat >/dev/null; echo \'{"verdict": "allow"}\'').chmod(0o755)
    hub.configure(hub.config + '[hooks.scan]\non = ["task_end"]\ncommand = ["./allow.sh"]')
    hub.cli("reload")
    assert answer(owner, "echo hooked >&2; echo ran") == "ran" and owner.logs() == "own\n"


def test_what_is_printed_for_an_attested_caller_is_not_kept(start):
    hub, owner = start(TRIAL)
    version = owner.submit()
    approve(hub, version, "--attestation", "trial")
    approve(hub, version)
    assert refusal(owner.rpc("tool", "ListTasks")) == (401, "attestation_required")
    call = ("call", f"{hub.url}/agents/tool/", "echo sealed >&2; echo ran", "--attest", "simulated")
    assert hub.cli(*call, *owner.flags).stdout == "ran\n" and owner.logs() == ""


def test_a_servers_output_is_kept_until_its_sandbox_has_a_label_on_disk(start):
    hub, owner = start()
    hub.write(f"{owner.folder.name}/puppet.py", (Path(puppet.__file__).parent / "puppet.py").read_text())
    approve(hub, owner.submit(TALKER, protocol="a2a", command=["python3", "-S", "/agent/main.sh"]))

    def call():
        """Its task stays in the sandbox until the hub has heard what was printed."""
        heard = hub.stderr().count("a call came")
        task = owner.send("tool", contextId="one", **puppet.steps({"state": "INPUT_REQUIRED"}))
        eventually(lambda: hub.stderr().count("a call came") > heard)
        return task

    call()
    assert owner.logs() == "a call came\n"
    # As after a restart, when only the store knows that a restored sandbox has labelled data.
    [sandbox] = json.loads(hub.cli("sandbox", "list", "--json").stdout)
    sql(hub, f"INSERT INTO labels VALUES ('sandbox', '{sandbox['name']}', 'private')")
    call()
    assert owner.logs() == "a call came\n"


def test_only_the_end_of_standard_error_is_kept(start):
    hub, owner = start()
    approve(hub, owner.submit())
    answer(owner, "echo first >&2; seq 20000 >&2")
    kept = owner.logs()
    assert kept.endswith("\n20000\n") and "first" not in kept and len(kept) <= 64 << 10


def test_no_holder_of_a_name_wakes_up_in_an_earlier_ones_sandboxes(start):
    hub, owner = start('[agents.tool]\ndescription = "Written."\ncommand = ["sh"]\n')

    def paused():
        name = json.loads(hub.cli("sandbox", "spawn", "tool", "--json").stdout)["sandbox"]["name"]
        hub.cli("sandbox", "pause", name)
        return name

    sandbox = paused()
    hub.configure(PROFILES)
    hub.cli("reload")
    version = owner.submit()
    assert "name_in_use" in approve(hub, version, status=1).stderr
    hub.cli("sandbox", "delete", sandbox)
    approve(hub, version)
    paused()
    hub.cli("agent", "release", "tool")
    assert json.loads(hub.cli("sandbox", "list", "--json").stdout) == []
