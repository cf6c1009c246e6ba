"""Agents call the tools of MCP servers that are written with the official SDK."""

import json
import shutil

import pytest
import stock

from harness.extension import POLICIES, connect
from harness.governed import codes, ended, pending
from harness.hub import CHECKOUT, eventually
from harness.images import Layout
from harness.keeper import GVISOR, MICROVM, PROCESS
from harness.partner import output
from harness.upstream import Upstream

AGENTS = CHECKOUT / "interop-tests/agents"
VENV = stock.CACHE / "mcp"
PYTHON = VENV / "bin/python"
TOKEN = "only-the-server-sees-this"
SHELL = '[agents.a]\ndescription = "Runs the message as a script."\ncommand = ["sh"]\n'
COUNTER = f'[mcp.sh]\ncommand = ["sh", "/agent/mcp_server.sh"]\nfiles = "{AGENTS}"\n'


@pytest.fixture(scope="module")
def origin(needs):
    stock.installed(needs, PYTHON)
    with stock.running(PYTHON, "-W", "ignore", AGENTS / "mcp_server.py") as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


@pytest.fixture(scope="module")
def api():
    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def hub(module_hub, origin, api):
    hub = module_hub(f"""
allow_private = ["127.0.0.1"]

[mcp.shop]
url = "{origin}/mcp"
credential = {{ secret = "token" }}

[mcp.old]
url = "{origin}/legacy"

[labels.private]
sources = ["tool:old.note"]
sinks = ["tool:boxed.*"]
callers = ["*"]

[mcp.boxed]
command = ["{PYTHON}", "/agent/mcp_server.py", "stdio"]
files = "{AGENTS}"
mounts = ["{VENV}"]
egress = ["GET {api.url}/allowed"]
secrets.TOKEN = {{ secret = "token", hosts = ["{api.url}"] }}

{SHELL}
files = "{AGENTS}"
mounts = ["{VENV}"]
tools = [{{ tool = "shop.add", effect = "read" }}, "shop.e*", "shop.header", "shop.route", "old.*", "boxed.*"]
""")
    hub.cli("secret", "set", "token", stdin=TOKEN)
    hub.cli("mcp", "pin")
    return hub.start()


@pytest.fixture(scope="module")
def alice(hub):
    return hub.admit("a")


def sh(caller, script):
    return output(caller.send("a", f"exec 2>&1\n{script}\ntrue"))


def test_the_official_client_works_in_the_sandbox(hub, alice):
    modern, legacy = json.loads(sh(alice, f"{PYTHON} /agent/mcp_user.py"))
    assert modern["tools"]["shop.add"] == "Adds two numbers." and "shop.delete_all" not in modern["tools"]
    assert set(legacy["tools"]) == {"add", "echo", "header", "route"}
    for said in modern, legacy:
        assert said["added"] == {"sum": 1.75} and not said["routed"]
        assert said["denied"]["isError"] and said["denied"]["_meta"]["lazaret/code"] == "tool_not_allowed"
        assert said["denied"]["content"][0]["text"].startswith("tool_not_allowed: ")
    assert len(hub.log(code="tool_not_allowed")) == 2


def test_tools_are_python_functions(alice):
    script = """
import inspect, tools
from tools import shop
print(shop.add(a=1, b=2), inspect.signature(shop.add), shop.__all__, shop.add.__doc__, sep="\\n")
print(shop.echo(value=[2**70, 0.1, "é", None]))
for name in "shop.delete_all", "shop.add":
    try:
        tools.call(name)
    except tools.ToolError as error:
        print(error.code)
"""
    assert sh(alice, f"python3 -S <<'END'{script}END").splitlines() == [
        "{'sum': 3.0}",
        "(*, a: float, b: float = 1.5)",
        "['add', 'echo', 'header', 'route']",
        *["Adds two numbers.", "", "Arguments:", "    a: The first."],
        json.dumps([2**70, 0.1, "é", None]),
        "tool_not_allowed",
        "tool_error",
    ]


def test_tools_are_a_shell_command(alice):
    assert "shop.add\tAdds two numbers.\n" in sh(alice, "tool --list")
    assert "The first." in sh(alice, "tool shop.add --help")
    assert sh(alice, """echo '{"value": 1}' | tool shop.echo - 2>/dev/null""") == "1\n"
    assert json.loads(sh(alice, """tool --json shop.add '{"a": 1}'"""))["structuredContent"] == {"sum": 2.5}
    for words, status, hint in [
        ("--help", 0, "usage:"),
        ("", 2, "usage:"),
        ("shop.add '[1]'", 2, "one JSON object"),
        ("shop.delete_all --help", 2, "there is no tool"),
        ("shop.delete_all", 1, "tool_not_allowed: "),
        ("shop.add", 1, "Field required"),
    ]:
        said = sh(alice, f"tool {words}; echo $?")
        assert hint in said and said.endswith(f"\n{status}\n")


def test_the_credential_reaches_the_server_and_not_the_agent(alice):
    assert sh(alice, """tool shop.header '{"name": "authorization"}'""") == f"Bearer {'*' * len(TOKEN)}\n"
    assert TOKEN not in sh(alice, "env; cat /lazaret/python/tools/*.json")


def test_each_caller_has_a_session_of_its_own(hub, alice):
    ask = """tool old.header '{"name": "mcp-session-id"}'"""
    first, again, other = (sh(caller, ask) for caller in (alice, alice, hub.admit("a")))
    assert len(first) == 33 and first == again != other


def test_a_server_gets_no_sampling_and_no_elicitation(alice):
    assert sh(alice, "tool old.pry").count("offers no sampling") == 2


def test_a_stdio_server_has_a_sandbox_for_each_caller_and_its_own_rules(hub, alice, api):
    note = """tool boxed.note '{"text": "%s"}'"""
    assert [sh(alice, note % "one"), sh(alice, note % "two")] == ["one\n", "one two\n"]
    assert sh(hub.admit("a"), note % "other") == "other\n"

    for path, status in ("allowed", "200\n"), ("forbidden", "403\n"):
        assert sh(alice, f"""tool boxed.fetch '{{"url": "{api.url}/{path}"}}'""") == status
    assert [(seen.path, seen.headers["authorization"]) for seen in api.seen] == [
        ("/allowed", f"Bearer {TOKEN}")
    ]

    assert sh(alice, "tool boxed.crash").startswith("tool_server_unreachable: ")
    assert sh(alice, note % "anew") == "anew\n"


def test_labelled_data_cannot_leave_through_a_stdio_server(hub, api):
    eve, before = hub.admit("a"), len(api.seen)
    keep = """tool old.note '{"text": "private"}' >/dev/null; tool boxed.note '{"text": "private"}'"""
    assert sh(eve, keep) == "private\n"
    # In another task, which has read nothing itself.
    assert sh(eve, f"""tool boxed.fetch '{{"url": "{api.url}/allowed"}}'""") == "403\n"
    assert len(api.seen) == before


def test_a_stdio_server_is_bounded(new_hub):
    limits = 'limits = { timeout = "4s", output = "64KiB", sandboxes = 1 }'
    hub = new_hub(f'{COUNTER}{limits}\n{SHELL}tools = ["sh.count"]\npool = 0')
    hub.cli("mcp", "pin")
    ada, bob = hub.start().admit("a"), hub.admit("a")
    assert json.loads(sh(ada, """tool sh.count '{"roots": 1}'"""))["error"]["code"] == -32601
    for word, code in ("hang", "tool_timeout"), ("flood", "tool_result_too_large"):
        said = sh(ada, f"""tool sh.count; tool sh.count '{{"{word}": 1}}'""")
        assert said.startswith(f"1\n{code}: "), "each ends the sandbox"
    assert [sh(caller, "tool sh.count") for caller in (ada, ada, bob, ada)] == ["1\n", "2\n", "1\n", "1\n"]

    hub.configure(hub.config.replace("sandboxes = 1", 'idle = "1s"'))
    hub.cli("reload")
    assert sh(ada, "tool sh.count") == "1\n"
    eventually(hub.runs_no_sandbox)


def test_a_server_that_does_not_start_is_explained(new_hub):
    hub = new_hub('[mcp.broken]\ncommand = ["sh", "-c", "echo no such module >&2; exit 3"]')
    assert "no such module" in hub.cli("mcp", "list", status=1).stderr


@pytest.mark.parametrize(
    "tier", [PROCESS, GVISOR, pytest.param(MICROVM, marks=pytest.mark.long)], ids=lambda tier: tier.name
)
def test_both_sides_work_in_an_image_with_no_python(new_hub, tmp_path, needs, tier):
    needs(tier != GVISOR or shutil.which("runsc"), "runsc")
    Layout(tmp_path).image(Env=["PATH=/bin"])
    where = f'image = "{tmp_path}"\ntier = "{tier.name}"\nlimits.memory = "128MiB"\n'
    hub = new_hub(tier.config(f'{COUNTER}{where}{SHELL}{where}tools = ["sh.count"]'))
    hub.cli("mcp", "pin")
    assert hub.cli("run", "a", "tool sh.count; tool sh.count").stdout == "1\n2\n"


def test_a_server_can_be_made_to_attest(new_hub, origin):
    hub = new_hub("").start()
    hub.cli("id", "new", "server.pem")
    flags = "--mcp", "--for-hub", hub.did, "--key", "server.pem", "--attest", "simulated"
    with connect(hub, f"{origin}/legacy", *flags) as front:

        def demand(url, policy):
            server = f'[mcp.shop]\nurl = "{url}"\nmust_attest = "p"\n[attestation.p]\n{POLICIES[policy]}'
            hub.configure(f'allow_private = ["127.0.0.1"]\n{server}{SHELL}tools = ["shop.*"]')
            hub.cli("reload")

        demand(front, "snp")
        assert "(simulated)" in hub.cli("mcp", "pin").stdout
        ada = hub.admit("a")
        assert sh(ada, """tool shop.echo '{"value": 1}'""") == "1\n"
        assert hub.log(url="tool:shop.echo", simulated=True)
        assert hub.log(kind="agent_appraisal", agent="mcp:shop", verdict="accept")
        for url, policy in (front, "other"), (origin, "snp"):
            demand(url, policy)
            assert sh(ada, """tool shop.echo '{"value": 1}'""").startswith("tool_server_not_attested: ")


def test_a_tool_call_is_judged_approved_replayed_and_undone_like_any_action(new_hub, origin):
    undo = '{ tool = "shop.note", json = { text = "not-{request.text}" } }'
    hub = new_hub(f"""
allow_private = ["127.0.0.1"]
policies = ["small.cedar"]
mcp.shop.url = "{origin}/mcp"
{SHELL}
retries = 1
tools = [{{ tool = "shop.add", effect = "read" }}, {{ tool = "shop.note", ask = true, undo = {undo} }}]
""")
    large = 'context.numbers.hasTag("a") && context.numbers.getTag("a") > 100'
    hub.write("small.cedar", f'forbid (principal, action == Action::"tool", resource) when {{ {large} }};')
    hub.cli("mcp", "pin")
    alice = hub.start().admit("a")
    script = """tool shop.add '{"a": 101}'; tool shop.note '{"text": "once"}'; exit 1"""
    task = alice.send("a", script, wait=False)
    [approval] = pending(hub, task)
    assert '| {"text":"once"}' in hub.cli("approval", "show", approval["id"]).stdout
    hub.cli("approval", "approve", approval["id"])
    assert output(ended(alice, "a", task)).count("once") == 1
    assert codes(hub, task) == ["policy_denied", "allowed", "policy_denied", "replayed"]

    hub.cli("task", "undo", task["id"])
    task = alice.send("a", """tool shop.note '{"text": "end"}'""", wait=False)
    hub.cli("approval", "approve", pending(hub, task)[0]["id"])
    assert "once not-once end" in output(ended(alice, "a", task))


def test_a_call_that_its_agent_gave_up_on_is_found_again_and_made_once(new_hub, origin):
    hub = new_hub(f"""allow_private = ["127.0.0.1"]
mcp.shop.url = "{origin}/mcp"
{SHELL}
tools = [{{ tool = "shop.note", ask = true }}]
""")
    hub.cli("mcp", "pin")
    alice = hub.start().admit("a")
    note = """python3 -Sc 'from tools import shop; print(shop.note(text="patient"))'"""
    task = alice.send("a", f"timeout 2 {note}; echo gave up; {note}", wait=False)
    eventually(lambda: output(alice.result("a", "GetTask", id=task["id"])))
    hub.cli("approval", "approve", pending(hub, task)[0]["id"])
    assert output(ended(alice, "a", task)).count("patient") == 1 and codes(hub, task) == ["allowed"]


def test_policy_sees_a_servers_credential_and_what_a_stdio_server_does_for_an_agent(new_hub, origin, api):
    hub = new_hub(f"""allow_private = ["127.0.0.1"]
policies = ["no.cedar"]
mcp.shop = {{ url = "{origin}/mcp", credential.secret = "token" }}
[mcp.boxed]
command = ["{PYTHON}", "/agent/mcp_server.py", "stdio"]
files = "{AGENTS}"
mounts = ["{VENV}"]
env.TOKEN = "none"
egress = ["GET {api.url}/*"]
{SHELL}
tools = ["shop.add", "boxed.fetch"]
""")
    hub.write(
        "no.cedar",
        """forbid (principal, action == Action::"tool", resource) when { context.secrets.contains("token") };
forbid (principal, action == Action::"http", resource == Agent::"a")
when { context.method == "GET" && context.loose_path == "/users" };""",
    )
    hub.cli("secret", "set", "token", stdin=TOKEN)
    hub.cli("mcp", "pin")
    paths = ["other", "users", "%2575sers", "users%20", "u%C5%BFers"]
    fetches = "".join(f"""tool boxed.fetch '{{"url": "{api.url}/{path}"}}';""" for path in paths)
    sh(hub.start().admit("a"), f"""tool shop.add '{{"a": 1}}'; {fetches}""")
    judged = [entry["code"] for entry in hub.log(kind="egress") if entry["url"] != "tool:boxed.fetch"]
    assert judged == ["policy_denied", "allowed", *["policy_denied"] * 4]
