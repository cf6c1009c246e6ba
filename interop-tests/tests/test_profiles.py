"""Risk profiles, and manifests in AgentBound's format."""

import json

import pytest

from harness.hub import eventually
from harness.partner import Caller, cause, output, state

AGENT = '[agents.a]\ndescription = "Runs the message as a script."\ncommand = ["sh"]\npublic = true\n'
SERVER = '[mcp.s]\ncommand = ["cat"]\n'
STRICT = '[profiles.strict]\ntier = "gvisor"\nlimits = { memory = "128MiB", timeout = "30s" }\n'
FORKS = "/bin/true && /bin/true && echo forked"


def manifest(*permissions):
    return json.dumps({"description": "A.", "permissions": [f"mcp.ac.{name}" for name in permissions]})


def refused(hub):
    return hub.cli("serve", status=2).stderr


@pytest.mark.parametrize("table", [AGENT, SERVER])
@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ('profile = "strikt"', "the nearest is `strict`"),
        ('profile = "strict"\ntier = "process"', "the profile `strict` demands at least `gvisor`"),
        ('profile = "strict"\nlimits.memory = "129MiB"', '`limits.memory` up to "128MiB"'),
        ('profile = "strict"\nlimits.timeout = "1m"', '`limits.timeout` up to "30s"'),
        ('profile = "metered"', "which the `process` tier cannot hold"),
    ],
)
def test_a_table_cannot_undercut_its_profile(new_hub, table, keys, hint):
    said = refused(new_hub(f"{table}{keys}\n{STRICT}[profiles.metered]\nlimits.cpus = 1"))
    assert hint in said and f"| {keys.splitlines()[-1]}" in said


def test_an_agent_that_names_no_tier_gets_the_profiles(new_hub):
    assert "need an `image`" in refused(new_hub(f'{AGENT}[profiles.default]\ntier = "microvm"'))


def test_the_default_profile_limits_a_sandbox_and_an_edit_of_it_counts(new_hub):
    hub = new_hub(f'{AGENT}[profiles.default]\nlimits.output = "100B"').start()
    assert "limits.output" in cause(Caller(hub.url).send("a", "printf %200s"))[1]
    hub.configure(hub.config.replace("100B", "1kB"))
    hub.cli("reload")
    assert len(output(Caller(hub.url).send("a", "printf %200s"))) == 200


@pytest.mark.parametrize(
    ("table", "grant", "right"),
    [
        (AGENT, 'egress = ["GET http://127.0.0.1:9/"]', "network.client"),
        (SERVER + AGENT, 'tools = ["s.*"]', "network.client"),
        (AGENT, 'mounts = ["."]', "filesystem.read"),
        (AGENT, 'env.A = "1"', "system.env.read"),
        (AGENT, 'secrets.T = { secret = "t", hosts = ["localhost"] }', "system.env.read"),
        (AGENT, 'protocol = "a2a"', "network.server"),
        (AGENT, "limits.processes = 2", "system.exec"),
        (SERVER, 'egress = ["GET http://127.0.0.1:9/"]', "network.client"),
    ],
)
def test_a_grant_outside_the_manifest_is_refused(new_hub, table, grant, right):
    hub = new_hub(f'{table}manifest = "m.json"\n{grant}')
    hub.write("m.json", manifest("filesystem.write"))
    said = refused(hub)
    assert f"declare `mcp.ac.{right}`" in said and f"| {grant}" in said


def test_a_model_needs_only_the_network(new_hub):
    model = '[models.m]\napi = "openai"\nallow."*" = { input = 1, output = 1 }'
    hub = new_hub(f'{AGENT}manifest = "m.json"\nmodels = ["m"]\n{model}')
    hub.write("m.json", manifest())
    assert "`models` grants" in refused(hub)
    hub.write("m.json", manifest("network.client"))
    hub.cli("policy", "check")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (manifest("peripheral.camera"), "`mcp.ac.peripheral.camera`, which no sandbox can be given"),
        (manifest("clipboard.read"), "no sandbox can be given"),
        (manifest("network.cleint"), "the nearest is `mcp.ac.network.client`"),
        ('{"permissions": ["location"]}', "unknown permission `location`; the nearest is `mcp.ac.location`"),
        ('{"permisions": []}', "missing field `permissions`"),
        ('{"permissions": [], "permissions": []}', "appears twice"),
        ("", "not a manifest"),
        (None, "No such file"),
    ],
)
def test_a_manifest_that_cannot_be_met_is_refused(new_hub, text, hint):
    hub = new_hub(f'{AGENT}manifest = "m.json"')
    if text is not None:
        hub.write("m.json", text)
    said = refused(hub)
    assert hint in said and "m.json" in said


def test_no_process_starts_undeclared_and_an_edit_of_the_manifest_counts(new_hub):
    hub = new_hub(f'{AGENT}manifest = "m.json"\nenv.WORD = "alone"\n[profiles.default]\nlimits.processes = 9')
    (hub.folder / "m.json").write_text(manifest("system.env.read") + "\r\n", encoding="utf-16")
    anyone = Caller(hub.start().url)
    assert output(anyone.send("a", "printf $WORD")) == "alone"
    task = anyone.send("a", FORKS)
    assert state(task) == "FAILED" and "process limit of 1" in cause(task)[1]

    hub.write("m.json", manifest("system.env.read", "system.exec"))
    eventually(lambda: len(hub.log(kind="config_loaded")) == 2)
    eventually(lambda: output(anyone.send("a", FORKS)) == "forked\n")
    hub.write("m.json", manifest("system.exec"))
    hub.once_said("`env` grants what the manifest m.json does not declare")
