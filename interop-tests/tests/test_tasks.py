"""The task operations over JSON-RPC, and whom they reach."""

import base64
import concurrent.futures
import contextlib
import json
import random
import socket

import pytest

from harness.hub import eventually
from harness.partner import HTTP, Caller, cause, envelope, message, output, refusal, state


@pytest.fixture(scope="module", autouse=True)
def quiet(hub):
    """A stream that is opened first, so that other tests run until its first sign of life."""
    body = envelope("SendStreamingMessage", {"message": message("sleep 50")})
    with contextlib.closing(
        HTTP.send(Caller(hub.url).request("/agents/open/", body), stream=True)
    ) as response:
        yield response


def test_a_command_gets_text_files_and_the_message_and_returns_files(alice):
    script = "cat /in/a.txt /in/message.json; mkdir /out/d; printf '\\377' >/out/d/b.png; echo private >&2"
    parts = [{"text": script}, {"raw": base64.b64encode(b"A\n").decode(), "filename": "a.txt"}, {"data": [3]}]
    task = alice.send("shell", parts=parts)
    first, whole = output(task).split("\n", 1)
    assert (state(task), first, json.loads(whole)["parts"]) == ("COMPLETED", "A", parts)
    assert task["artifacts"][1]["parts"] == [{"raw": "/w==", "filename": "d/b.png", "mediaType": "image/png"}]
    assert alice.result("shell", "GetTask", id=task["id"]) == task


def test_a_failure_gives_the_exit_code_and_only_the_operator_sees_standard_error(hub, alice):
    task = alice.send("shell", "printf 'se%s\\033[2J' cret >&2; exit 3")
    assert (state(task), cause(task)) == ("FAILED", ("agent_failed", "the agent exited with code 3"))
    assert "secret" not in json.dumps(task)
    hub.once_said("secret")
    assert "\x1b" not in hub.stderr()


@pytest.mark.parametrize(
    ("limit", "script", "code"),
    [
        ('timeout = "200ms"', "sleep 600", "time_limit"),
        ('memory = "32MiB"', "head -c 200m /dev/zero | tail; sleep 20", "memory_limit"),
        ("processes = 8", "for i in $(seq 50); do sleep 20 & done; wait", "process_limit"),
        ('disk = "1MiB"', "head -c 9m /dev/zero >/tmp/big; sleep 20", "disk_limit"),
        ('output = "1KiB"', "head -c 9000 /dev/zero", "output_limit"),
    ],
)
def test_each_limit_ends_the_task_and_is_named(new_hub, limit, script, code):
    hub = new_hub(f'[agents.a]\ndescription = "A."\ncommand = ["sh"]\npublic = true\nlimits.{limit}').start()
    task = Caller(hub.url).send("a", script)
    assert (state(task), cause(task)[0]) == ("FAILED", code)
    assert f"limits.{limit.split()[0]}" in cause(task)[1]


def test_a_sandbox_holds_nothing_of_the_hub_or_an_earlier_task(new_hub):
    hub = new_hub('[agents.a]\ndescription = "A."\ncommand = ["sh"]\nfiles = "."\npublic = true')
    hub.write(".env", "KEY=1")
    hub.write("code.txt", "")
    caller = Caller(hub.start().url)
    caller.send("a", "touch /tmp/left")
    seen = output(caller.send("a", f"ls -A /agent /tmp {hub.folder} 2>&1; env"))
    assert "code.txt" in seen and "No such file" in seen
    assert not any(name in seen for name in (".lazaret", ".env", "lazaret.toml", "left", "PYTEST"))


def test_output_streams_while_the_task_runs_and_survives_a_disconnect(new_hub, gated, api):
    alice = new_hub(gated).start().admit("gated")
    events = alice.stream("gated", message=message("echo one; curl -s $GATE >/dev/null; echo two"))
    task, working, chunk = next(events)["task"], next(events)["statusUpdate"], next(events)["artifactUpdate"]
    assert (state(task), state(working), chunk["artifact"]["parts"]) == (
        "SUBMITTED",
        "WORKING",
        [{"text": "one\n"}],
    )
    events.close()

    subscribers = [alice.stream("gated", "SubscribeToTask", id=task["id"]) for _ in range(2)]
    assert [output(next(events)["task"]) for events in subscribers] == ["one\n"] * 2
    api.open.set()
    first, second = map(list, subscribers)
    assert first == second and state(first[-1]["statusUpdate"]) == "COMPLETED"
    assert first[0]["artifactUpdate"]["append"] and first[-2]["artifactUpdate"]["lastChunk"]
    assert output(alice.result("gated", "GetTask", id=task["id"])) == "one\ntwo\n"
    assert alice.error("gated", "SubscribeToTask", id=task["id"]) == -32004


def test_cancel_kills_the_sandbox(new_hub):
    hub = new_hub('[agents.a]\ndescription = "A."\ncommand = ["sh"]\npool = 0').start()
    alice = hub.admit("a")
    events = alice.stream("a", message=message("echo up; sleep 600"))
    task = next(events)["task"]
    next(event for event in events if "artifactUpdate" in event)
    assert not hub.runs_no_sandbox()
    assert [state(alice.result("a", "CancelTask", id=task["id"])) for _ in range(2)] == ["CANCELED"] * 2
    assert state(list(events)[-1]["statusUpdate"]) == "CANCELED"
    eventually(hub.runs_no_sandbox)
    assert alice.error("a", "CancelTask", id=alice.send("a", "true")["id"]) == -32002


@pytest.mark.parametrize("script", ["true", "sleep 600"])
def test_another_callers_task_is_not_found_on_any_path(alice, bob, script):
    task = alice.send("shell", script, wait=script == "true")
    for caller, agent in (bob, "shell"), (alice, "echo"), (Caller(alice.url), "open"):
        for method in "GetTask", "CancelTask", "SubscribeToTask":
            theirs, unknown = (caller.rpc(agent, method, id=id).text for id in (task["id"], "UNKNOWN"))
            assert theirs.replace(task["id"], "UNKNOWN") == unknown and "-32001" in theirs
        assert caller.error(agent, "SendMessage", message=message(taskId=task["id"])) == -32001
    assert bob.result("shell", "ListTasks", contextId=task["contextId"])["tasks"] == []

    intruder = bob.send("shell", "true", contextId=task["contextId"])
    for caller, own in (alice, task), (bob, intruder):
        listed = caller.result("shell", "ListTasks", contextId=task["contextId"])
        assert [found["id"] for found in listed["tasks"]] == [own["id"]] and listed["totalSize"] == 1
    assert state(alice.result("shell", "GetTask", id=task["id"])) != "CANCELED"


def test_an_anonymous_caller_reaches_a_task_only_by_its_id(hub, alice):
    nobody = Caller(hub.url)
    assert state(nobody.result("open", "GetTask", id=nobody.send("open", "true")["id"])) == "COMPLETED"
    assert nobody.error("open", "ListTasks") == -32004
    assert nobody.error("open", "GetTask", id=alice.send("open", "true")["id"]) == -32001


def test_listing_pages_and_filters(alice):
    tasks = [alice.send("shell", f"echo {n}; exit {n % 2}", contextId=f"c{n % 3}") for n in range(5)]
    newest_first, token, seen = [task["id"] for task in reversed(tasks)], "", []
    for _ in range(3):
        page = alice.result("shell", "ListTasks", pageSize=2, pageToken=token, historyLength=0)
        assert (page["totalSize"], page["pageSize"]) == (5, 2)
        assert not any("artifacts" in task or "history" in task for task in page["tasks"])
        token, seen = page["nextPageToken"], seen + [task["id"] for task in page["tasks"]]
    assert (seen, token) == (newest_first, "")

    def outputs(**filters):
        return [
            output(task)
            for task in alice.result("shell", "ListTasks", includeArtifacts=True, **filters)["tasks"]
        ]

    assert outputs(status="TASK_STATE_FAILED") == ["3\n", "1\n"]
    assert outputs(contextId="c0") == ["3\n", "0\n"]
    assert outputs(statusTimestampAfter=tasks[3]["status"]["timestamp"]) == ["4\n", "3\n"]


def test_tasks_wait_their_turn_and_a_full_hub_says_so(new_hub, gated, api):
    alice = new_hub(f"limits.tasks = 2\n{gated}concurrency = 1").start().admit("gated")
    tasks = [alice.send("gated", "curl -s $GATE", wait=False) for _ in range(2)]
    eventually(lambda: api.seen)
    assert [state(alice.result("gated", "GetTask", id=task["id"])) for task in tasks] == [
        "WORKING",
        "SUBMITTED",
    ]
    full = alice.rpc("gated", "SendMessage", message=message())
    assert refusal(full) == (503, "too_many_tasks") and full.headers["retry-after"]
    api.open.set()
    eventually(lambda: alice.result("gated", "ListTasks", status="TASK_STATE_COMPLETED")["totalSize"] == 2)


def sending(**members):
    return envelope("SendMessage", {"message": message(**members)})


BAD_REQUESTS = {
    "cut short": (b'{"jsonrpc":', -32700, "EOF"),
    "not UTF-8": (b'"\xff"', -32700, "unicode"),
    "duplicate key": (b'{"id":1,"id":2}', -32700, "twice"),
    "too deep": (b"[" * 100_000, -32700, "nested"),
    "batch": (b"[]", -32600, "batches"),
    "no id": (b'{"jsonrpc":"2.0","method":"ListTasks"}', -32600, "id"),
    "old JSON-RPC": (b'{"jsonrpc":"1.0","id":1,"method":"ListTasks"}', -32600, "2.0"),
    "unknown method": (envelope("Nope", {}), -32601, "Nope"),
    "no message": (envelope("SendMessage", {}), -32602, "message"),
    "no parts": (sending(parts=[]), -32602, "parts"),
    "empty part": (sending(parts=[{}]), -32602, "text, raw, url, data"),
    "agent's role": (sending(role="ROLE_AGENT"), -32602, "ROLE_USER"),
    "long id": (sending(contextId="x" * 300), -32602, "256"),
    "negative history": (envelope("GetTask", {"id": "x", "historyLength": -1}), -32602, "historyLength"),
    "large page": (envelope("ListTasks", {"pageSize": 101}), -32602, "pageSize"),
    "made-up page": (envelope("ListTasks", {"pageToken": "x"}), -32602, "pageToken"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_gets_its_error_and_leaves_nothing(alice, name):
    body, code, hint = BAD_REQUESTS[name]
    error = alice.post("/agents/echo/", body).json()["error"]
    assert error["code"] == code and hint in error["message"], error
    assert alice.result("echo", "ListTasks")["totalSize"] == 0


def test_version_and_content_type_are_checked(alice):
    assert alice.changed({"a2a-version": "2.0"}).error("echo", "ListTasks") == -32009
    assert alice.changed({"content-type": "text/plain"}).error("echo", "ListTasks") == -32005
    assert alice.changed({"a2a-version": "1.0.1"}).result("echo", "ListTasks")["tasks"] == []
    assert refusal(alice.rpc("missing", "ListTasks")) == (404, "unknown_agent")


def test_an_oversized_body_is_refused_however_it_is_sent(new_hub):
    hub = new_hub('limits.request = "100kB"\n[agents.a]\ndescription = "A."\ncommand = ["cat"]').start()
    bearer = hub.admit("a").bearer()
    for content in b" " * 100_001, iter([b" " * 50_001] * 2):
        response = HTTP.post(f"{hub.url}/agents/a/", content=content, headers=bearer.headers)
        assert refusal(response) == (413, "request_too_large")
    assert output(bearer.send("a", "x" * 90_000)) == "x" * 90_000


def test_a_stranger_is_refused_before_a_large_body_is_read(hub, alice, bob):
    hub.cli("partner", "revoke", bob.did)
    for caller in Caller(hub.url), alice.changed(keys=[]), bob:
        headers = caller.request("/agents/echo/", bytes(9_000_000)).headers.raw
        head = b"".join(name + b": " + value + b"\r\n" for name, value in headers)
        with socket.create_connection(("127.0.0.1", hub.port), timeout=30) as connection:
            connection.sendall(b"POST /agents/echo/ HTTP/1.1\r\n" + head + b"\r\n")
            assert connection.recv(12) == b"HTTP/1.1 401"


def test_every_spelling_of_protojson_is_read(alice):
    parts = [{"text": "od -An -tx1 /in/f"}, {"raw": "-_8", "filename": "f", "media_type": "a/b"}]
    sent = {"message_id": "m", "context_id": "snake", "role": "ROLE_USER", "parts": parts}
    assert output(alice.result("shell", "SendMessage", message=sent)["task"]) == " fb ff\n"
    alice.send("shell", "true")
    assert alice.result("shell", "ListTasks", context_id="snake", page_size="1")["totalSize"] == 1
    assert alice.error("shell", "SendMessage", message=message(parts=[{"text": "a", "url": "b"}])) == -32602


def test_a_retry_gives_the_same_task_and_runs_nothing_twice(new_hub, gated, api):
    hub = new_hub(f"{gated}public = true").start()
    alice, bob, sent = hub.admit("gated"), hub.admit("gated"), message("curl -s $GATE")

    def send(caller, **changes):
        return caller.result("gated", "SendMessage", message=sent | changes)["task"]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        together = pool.map(send, [alice] * 8)
        eventually(lambda: api.seen)
        api.open.set()
        first, *others = together
    hub.kill()
    hub.start()
    assert all(
        task == first for task in [*others, send(alice), next(alice.stream("gated", message=sent))["task"]]
    )
    assert len(api.seen) == 1

    changed = sent | {"parts": [{"text": "true"}]}
    assert refusal(alice.rpc("gated", "SendMessage", message=changed))[1] == "message_id_reused"
    assert alice.result("gated", "ListTasks")["totalSize"] == 1
    assert (
        len({first["id"], *(send(caller)["id"] for caller in (bob, Caller(hub.url), Caller(hub.url)))}) == 4
    )


def test_a_reader_that_stalls_holds_up_nobody(new_hub, gated, api):
    alice = new_hub(gated).start().admit("gated")
    stalled = alice.stream("gated", message=message("curl -s $GATE >/dev/null; yes é | head -c 12000000"))
    id = next(stalled)["task"]["id"]
    reading = alice.stream("gated", "SubscribeToTask", id=id)
    next(reading)
    api.open.set()
    chunks = [event for event in reading if "artifactUpdate" in event]
    assert state(alice.result("gated", "GetTask", id=id, historyLength=0)) == "COMPLETED"
    assert (
        "".join(chunk["artifactUpdate"]["artifact"]["parts"][0]["text"] for chunk in chunks)
        == "é\n" * 4_000_000
    )
    assert [event for event in stalled if "artifactUpdate" in event] == chunks


def test_a_quiet_stream_is_kept_alive(quiet):
    assert quiet.headers["x-accel-buffering"] == "no"
    assert any(line.startswith(":") for line in quiet.iter_lines())


def test_an_8_mb_file_goes_in_and_binary_output_comes_back_as_a_file(alice):
    raw = base64.b64encode(random.Random(8).randbytes(8_000_000)).decode()
    task = alice.send("shell", parts=[{"text": "echo text first; cat /in/f"}, {"raw": raw, "filename": "f"}])
    [part] = task["artifacts"][0]["parts"]
    assert (part["filename"], base64.b64decode(part["raw"])) == (
        "stdout.bin",
        b"text first\n" + base64.b64decode(raw),
    )


def test_an_agent_cannot_flood_the_log_the_console_or_its_stream(new_hub):
    hub = new_hub().start()
    alice = hub.admit("shell")
    task = alice.send("shell", f"curl -s 'http://denied.invalid/{'x' * 4000}[1-1500]' >/dev/null; sleep 20")
    denials = hub.log(kind="egress")
    assert cause(task)[0] == "denial_limit" and len(denials) == 1000 and len(denials[0]["url"]) < 1100

    before = len(hub.stderr())
    alice.send("shell", "yes '' | head -c 1000000 >&2")
    hub.once_said("left out")
    assert len(hub.stderr()) - before < 3_000_000
    events = list(
        alice.stream(
            "shell", message=message("dd if=/dev/zero bs=1 count=20000 2>&- | stdbuf -o0 tr '\\0' x")
        )
    )
    assert len(events) < 2000
