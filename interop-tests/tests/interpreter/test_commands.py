"""What an interpreter runs, and what its caller gets back."""

import base64
import json

import pytest

from harness.governed import ended, now
from harness.hub import eventually
from harness.interpreter import Context, contents, interpreter, result
from harness.partner import Caller, message, output, refusal, state
from harness.submitting import card

SMALL = 'limits = { output = "64KiB", disk = "4MiB", memory = "128MiB", timeout = "40s" }'


@pytest.fixture(scope="module")
def hub(module_hub):
    agents = interpreter() + interpreter(SMALL, name="small") + interpreter("public = true", name="open")
    return module_hub(agents).start()


@pytest.fixture(scope="module")
def alice(hub):
    return hub.admit("py", "small")


@pytest.fixture
def py(alice):
    return Context(alice)


def test_text_alone_is_python_and_its_variables_last(hub, alice):
    first = result(alice.send("py", "x = 20\r\nx + 1"))
    assert (first["stdout"], first["exit_code"], first["new_context"]) == ("21\n", 0, True)
    second = result(alice.send("py", "print('é', x)", contextId=first["context_id"]))
    assert second["stdout"] == "é 20\n" and "new_context" not in second
    assert "NameError" in result(alice.send("py", "x"))["stderr"]
    assert "NameError" in Context(hub.admit("py"), first["context_id"])("x")["stderr"]


def test_the_card_has_a_working_example_of_each_operation(hub, alice, py):
    skills = card(hub, "py").json()["skills"][1:]
    assert [skill["id"] for skill in skills] == ["run", "checkpoint", "fork", "rollback", "drop"]
    for skill in skills:
        py(**json.loads(skill["examples"][0]))


def test_a_failure_is_a_result_with_the_callers_own_traceback(py):
    ran = py("kept = 1\ndef half(n):\n    return n / 0\nprint('before')\nhalf(1)")
    assert (ran["exit_code"], ran["stdout"]) == (1, "before\n")
    assert "return n / 0" in ran["stderr"] and "kernel" not in ran["stderr"]
    assert ran["stderr"].endswith("ZeroDivisionError: division by zero\n")
    assert "SyntaxError" in py("def (")["stderr"]
    assert py("import sys; sys.exit(3)")["exit_code"] == 3
    assert "EOFError" in py("input()")["stderr"]
    assert py.says("kept") == "1"
    ran = py("import os; os._exit(9)")
    assert (ran["exit_code"], ran["variables_lost"]) == (9, True)
    assert "NameError" in py("kept")["stderr"]


def test_python_as_people_write_it_in_notebooks(py):
    assert py.says("import asyncio\nawait asyncio.sleep(0, 'waited')") == "'waited'"
    assert py.says("!echo one\nif True:\n    !echo two\n3") == "one\ntwo\n3"
    assert py("!exit 4")["exit_code"] == 4
    assert py.says("%matplotlib inline\n!true\nprint('''\n![a](b)''', 1\n!= 2)") == "![a](b) True"
    pool = "import multiprocessing\ndef double(n): return 2 * n\nwith multiprocessing.Pool(2) as pool:"
    assert py.says(pool + " print(pool.map(double, [1, 2]))") == "[2, 4]"
    assert py.says("import os\nif os.fork(): os.wait()") == "" and py.says("double(4)") == "8"


def test_javascript_shell_and_commands(py):
    script = "import os from 'node:os';\nrequire('fs').writeFileSync('a.txt', await os.EOL); console.log(1)"
    ran = py(script, language="javascript")
    assert (ran["stdout"], contents(ran)) == ("1\n", {"a.txt": b"\n"})
    ran = py("throw new Error('no')", language="js")
    assert ran["exit_code"] == 1 and "Error: no" in ran["stderr"]
    ran = py("echo $((1 + 1))\r\necho wrong >&2; exit 5", language="shell")
    assert (ran["stdout"], ran["stderr"], ran["exit_code"]) == ("2\n", "wrong\n", 5)
    assert py(command=["tr", "a-z;", "A-Z$"], stdin="a; b")["stdout"] == "A$ B"
    assert py("kill -TERM $$", language="shell")["exit_code"] == 143
    ran = py(command=["absent"])
    assert ran["exit_code"] == 127 and "cannot run absent" in ran["stderr"]


def test_output_arrives_as_it_is_written(py):
    code = "import sys, time\nprint('out'); print('err', file=sys.stderr); time.sleep(600)"
    events, seen = py.caller.stream("py", message=py.message(code)), {}
    task = next(events)["task"]
    while seen != {"stdout": "out\n", "stderr": "err\n"}:
        if artifact := next(events).get("artifactUpdate", {}).get("artifact"):
            seen[artifact["artifactId"]] = seen.get(artifact["artifactId"], "") + artifact["parts"][0]["text"]
    assert state(py.caller.result("py", "CancelTask", id=task["id"])) == "CANCELED"
    # Canceling stops the code, and keeps the context.
    assert py.says("sys.version_info[0]") == "3"


def test_files_go_in_and_only_new_or_changed_ones_come_back(py):
    upload = {"raw": base64.b64encode(b"\xff1").decode(), "filename": "data/é b.bin"}
    code = "open('plot.png', 'wb').write(open('data/é b.bin', 'rb').read())"
    ran = result(py.caller.send("py", contextId=py.name, parts=[{"text": code}, upload]))
    assert contents(ran) == {"plot.png": b"\xff1"} and ran["parts"]["plot.png"]["mediaType"] == "image/png"
    assert ran["files"] == [{"name": "plot.png", "media_type": "image/png", "size": 2}]
    # So quick a change can leave the file's size and time as they were.
    for digit in "23456":
        sent = [{"name": "n.txt", "text": "1"}]
        assert contents(py(f"open('n.txt', 'r+').write('{digit}')", files=sent)) == {"n.txt": digit.encode()}
    passed_over = "mkdir node_modules; touch .hidden node_modules/x; ln -s /etc/passwd link; mkfifo pipe"
    ran = py(f"{passed_over}; rm n.txt", language="shell")
    assert (ran["files"], ran["removed"]) == ([], ["n.txt"])
    ran = py(fetch=["/tmp/plot.png", "link", "pipe"])
    assert list(ran["parts"]) == ["plot.png"] and "there is no file link" in ran["stderr"]


def test_a_timeout_is_a_result_and_ends_what_ignores_it(py):
    py("kept = 1")
    ran = py("print('started')\nwhile True: pass", timeout=2)
    assert (ran["timed_out"], ran["timeout"], ran["stdout"]) == (True, 2, "started\n")
    assert "KeyboardInterrupt" in ran["stderr"] and py.says("kept") == "1"
    ran = py("sleep 600 & sleep 600", language="shell", timeout=2)
    assert ran["timed_out"] and py.sh("cat /proc/[0-9]*/comm | grep -c sleep || true") == "0"
    py("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)")
    ran = py("while True: pass", timeout=1)
    assert (ran["timed_out"], ran["exit_code"], ran["variables_lost"]) == (True, 137, True)


def test_a_caller_cannot_ask_for_more_time_than_the_operator_gives(new_hub):
    hub = new_hub(interpreter('limits.timeout = "4s"')).start()
    ran = Context(hub.admit("py"))("sleep 600", language="shell", timeout=500)
    assert (ran["timed_out"], ran["timeout"]) == (True, 4)


def test_code_that_stops_or_kills_the_interpreter_loses_only_its_own_context(py, alice):
    other = Context(alice)
    other("kept = 1")
    ran = py("kill -STOP $PPID", language="shell", timeout=3)
    assert (ran["timed_out"], ran["context_lost"]) == (True, True)
    assert py("1")["new_context"]
    assert py.failure("kill -KILL $PPID", language="shell") == "agent_failed"
    assert py("1")["new_context"] and other.says("kept") == "1"


def test_output_and_files_are_held_to_their_limits(alice):
    small = Context(alice, agent="small")
    ran = small("print('x' * 1_000_000)")
    assert (len(ran["stdout"]), ran["truncated"], ran["exit_code"]) == (65536, True, 0)
    ran = small("head -c 100000 /dev/zero >big; echo 1 >little", language="shell")
    assert (list(ran["parts"]), ran["left_out"]) == (["little"], ["big"])
    ran = small("for n in $(seq 600); do : >f$n; done", language="shell")
    assert (len(ran["files"]), len(ran["left_out"]), ran["truncated"]) == (256, 256, True)
    assert small.failure("x = b'x' * (1 << 30)") == "memory_limit"
    assert small("1")["new_context"]


def test_a_contexts_commands_take_turns_and_programs_stay_in_the_background(py):
    py("order = []; import time")
    tasks = [py.send(f"order.append({n}); time.sleep(0.1); order.append({n})", wait=False) for n in range(3)]
    assert [state(ended(py.caller, "py", task)) for task in tasks] == ["COMPLETED"] * 3
    assert py.says("order[::2] == order[1::2], len(order)") == "(True, 6)"
    py.sh("mkfifo .gate; (read word <.gate; echo $word >late) &")
    assert contents(py("echo hi >.gate; until [ -s late ]; do sleep 0.1; done", language="shell")) == {
        "late": b"hi\n"
    }


def test_strangers_share_nothing_and_keep_nothing(hub):
    stranger = Context(Caller(hub.url), agent="open")
    stranger("x = 1")
    assert "NameError" in stranger("x")["stderr"]
    assert stranger.failure(operation="checkpoint") == "no_context"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "no code"),
        ({"code": "1", "language": "perl"}, "no language"),
        ({"code": "1", "command": ["ls"]}, "not both"),
        ({"cod": "1"}, "unknown field `cod`"),
        ({"code": "1", "timeout": -1}, "`timeout`"),
        ({"code": "1", "files": [{"name": "../x", "text": ""}]}, "not a path inside"),
        ({"code": "1", "files": [{"name": "/etc/x", "text": ""}]}, "not a path inside"),
        ({"files": [{"name": "x", "text": ""}, {"name": "./x", "text": ""}]}, "two files"),
        ({"fetch": ["../etc/passwd"]}, "not a path inside"),
        ({"files": [{"name": "x", "base64": "!"}]}, "base64"),
        ({"operation": "fork", "code": "1"}, "only `run`"),
        ({"operation": "rollback", "checkpoint": 1.5}, "whole number"),
        ({"operation": "undo"}, "no operation"),
        ({"code": "1" * (1 << 20)}, "1 MiB"),
        ({"command": ["a\0"]}, "NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments_are_refused_before_there_is_a_task(alice, arguments, words):
    response = alice.rpc("py", "SendMessage", message=message(parts=[{"data": arguments}]))
    assert refusal(response)[1] == "invalid_params" and words in response.json()["error"]["message"]


def test_the_command_line_prints_as_a_shell_would(hub, alice, tmp_path):
    call = ("call", f"{hub.url}/agents/py/", *alice.flags, "--context", "mine")
    done = hub.cli(*call, "x = open('a.txt', 'w').write('a'); x", "--output", tmp_path)
    assert done.stdout == "1\n" and (tmp_path / "a.txt").read_text() == "a"
    done = hub.cli(*call, "print(x); 1 / 0", status=1)
    assert done.stdout == "1\n" and "ZeroDivisionError" in done.stderr and "exited with 1" in done.stderr
    assert json.loads(hub.cli(*call, "--data", '{"operation": "checkpoint"}').stdout)["checkpoint"] == 1
    assert hub.cli("run", "py", "echo hi", "--data", '{"language": "shell"}').stdout == "hi\n"


def test_a_revocation_ends_the_code_and_removes_the_context(hub):
    bob = hub.admit("py")
    context = Context(bob)
    context.checkpoint()
    task = context.send("print('started')\nwhile True: pass", wait=False)
    eventually(lambda: output(now(bob, "py", task)))
    hub.cli("partner", "revoke", bob.did)
    eventually(lambda: bob.did not in hub.cli("--json", "sandbox", "list").stdout)
    assert hub.once_logged(kind="outcome", task=task["id"])[0]["state"] == "TASK_STATE_CANCELED"


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("", "needs an `image`"),
        ('profile = "low"\n[profiles.low]\ntier = "process"', "needs an `image`"),
        ('tier = "process"\ncommand = ["sh"]', "does not apply to an interpreter"),
        ('tier = "process"\ntools = ["py.run"]', "cannot use an interpreter"),
        ('tier = "process"\n[mcp.py]\ncommand = ["sh"]', "has this name too"),
        ('tier = "process"\n[agents.a]\ndescription = "A."\ncommand = ["sh"]\ntools = ["py.go"]', "run"),
        ('tier = "process"\n[agents.a]\ndescription = "A."\ncommand = ["sh"]\ncommands.ask = true', "apply"),
    ],
)
def test_it_needs_a_vm_unless_told_otherwise_and_mistakes_are_named(new_hub, table, words):
    hub = new_hub(f'[agents.py]\nprotocol = "interpreter"\n{table}')
    assert words in hub.cli("serve", status=2).stderr
