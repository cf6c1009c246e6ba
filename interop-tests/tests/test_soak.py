"""A steady mix of work, after which the hub must hold no more than it did once it was warm.

SOAK_MINUTES sets the length. With less than 10, caches are still filling after the warm-up. The slack for
memory is for SQLite's page caches, which fill more slowly still, so a leak under about 1 KiB a task can pass.
"""

import base64
import contextlib
import os
import time
from pathlib import Path

import pytest

from harness.governed import Api, ended, pointed_at, run, shell
from harness.interpreter import Context, interpreter
from harness.partner import HTTP, Caller, Key, cause, message, output, refusal, state
from harness.puppet import DONE, ECHO, echoed, sandboxed, steps
from harness.stored import sql

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "20"))
ROUND = 3
EXCHANGE = {
    "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
    "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
}
CONFIG = (
    shell("shell", 'secrets.TOKEN = { secret = "api", hosts = ["API"] }', '"* API/open/*"')
    + shell("brief", 'limits.timeout = "200ms"')
    + sandboxed("server", 'sandbox_per = "caller"')
    + sandboxed("contexts", 'pool = 0\nlimits.idle = "500ms"')
    + interpreter('limits.idle = "500ms"\nlimits.saved = "2s"')
)
# The log and the stored tasks.
KEPT = {"log_entries", "log_leaves", "kept", "tasks", "task_items", "message_ids", "effects"}
# What has been spent is remembered for longer than the warm-up, so only what is past its bounds counts.
SPENT = {
    "spent": "count(*) FILTER (WHERE stale_at < 1000000 * unixepoch('now', '-11 minutes'))",
    "spent_lately": "max(0, count(*) - 8192)",
}
# How far a figure's least value in the last window may be above that in the early one. Work that is
# still ending raises single samples, and only a leak raises them all. Anything else may not rise.
SLACK = {"anonymous KiB": 2048, "threads": 2, "descriptors": 4, "other rows": 10, "write-ahead KiB": 1024}


def commands(caller, number):
    raw = base64.b64encode(os.urandom(20_000)).decode()
    task = caller.send("shell", parts=[{"text": "cp /in/a /out/b"}, {"raw": raw, "filename": "a"}])
    assert task["artifacts"][-1]["parts"][0]["raw"] == raw
    assert caller.result("shell", "GetTask", id=task["id"]) == task
    assert caller.result("shell", "ListTasks", pageSize=5)["tasks"]
    assert state(caller.send("shell", "echo gone wrong; exit 3")) == "FAILED"
    assert cause(caller.send("brief", "sleep 60"))[0] == "time_limit"
    script = 'try /open/a -H "Authorization: $TOKEN" -d 5; try /shut'
    assert [line.split()[0] for line in output(run(caller, "shell", script)).splitlines()] == ["200", "403"]


def servers(caller, number):
    asking = caller.send("server", **steps(ECHO, {"state": "INPUT_REQUIRED", "text": "Which?"}))
    assert echoed(caller.send("server", taskId=asking["id"]))["instance"] == echoed(asking)["instance"]
    assert caller.error("server", "SendMessage", message=message(**steps({"error": -32005}))) == -32005
    if number % 3 == 0:
        assert state(caller.send("contexts")) == "COMPLETED"
    elif number % 3 == 1:
        assert state(caller.send("contexts", **steps(ECHO, {"exit": 1}))) == "FAILED"
    else:
        assert Context(caller).sh(f"echo {number} | tee kept") == str(number)


def dropped_streams(caller, number):
    def dropped(agent, sent):
        with contextlib.closing(caller.stream(agent, message=sent)) as events:
            task = next(events)["task"]
            assert any("artifactUpdate" in event for event in events)
            return task

    left = dropped("server", message(**steps(ECHO, {"sleep": 0.05}, DONE)))
    canceled = dropped("shell", message("echo begun; sleep 60"))
    with contextlib.closing(caller.stream("shell", "SubscribeToTask", id=canceled["id"])) as events:
        assert state(next(events)["task"]) == "WORKING"
    assert state(caller.result("shell", "CancelTask", id=canceled["id"])) == "CANCELED"
    assert state(ended(caller, "server", left)) == "COMPLETED"


def tokens_and_refusals(partner):
    narrowed = HTTP.post(
        f"{partner.url}/token", data=EXCHANGE | {"subject_token": partner.token(), "scope": "server"}
    )
    bearer = partner.bearer(narrowed.json()["access_token"])
    assert state(bearer.send("server")) == "COMPLETED"
    assert refusal(bearer.rpc("shell", "ListTasks")) == (403, "agent_not_granted")
    for stranger in Caller(partner.url), Caller(partner.url, keys=[Key()]), partner.bearer("not.a.token"):
        assert stranger.rpc("shell", "ListTasks").status_code == 401
    assert partner.post("/agents/shell/", b"{").json()["error"]["code"] == -32700


def sample(hub):
    process, folder = Path(f"/proc/{hub.process.pid}"), hub.folder / ".lazaret"
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    cgroups = next(folder.glob("sandboxes/*/cgroups")).read_text().splitlines()
    sizes = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(FileNotFoundError):
                sizes[Path(parent, name)] = os.lstat(Path(parent, name)).st_size if name in files else 0
    others = [size for path, size in sizes.items() if not path.name.startswith(("lazaret.db", "index.db"))]
    tables = set(sql(hub, "SELECT name FROM sqlite_schema WHERE type = 'table'").split()) - KEPT
    rows = "+".join(f"(SELECT {SPENT.get(table, 'count(*)')} FROM {table})" for table in tables)
    return {
        "anonymous KiB": int(status["RssAnon"].split()[0]),
        "descriptors": len(os.listdir(process / "fd")),
        "threads": int(status["Threads"]),
        "processes": len(hub.descendants()),
        "cgroups": sum(1 for cgroup in cgroups for _ in os.walk(cgroup)),
        "mounts": len((process / "mountinfo").read_text().splitlines()),
        "other files": len(others),
        "other KiB": sum(others) // 1024,
        "write-ahead KiB": sum(size for path, size in sizes.items() if path.name.endswith("-wal")) // 1024,
        "other rows": int(sql(hub, f"SELECT {rows}")),
    }


@pytest.mark.long
@pytest.mark.own_store
@pytest.mark.timeout(SECONDS + 300)
def test_a_soak_leaves_the_hub_as_it_was(new_hub, capsys):
    with Api() as api:
        hub = new_hub(pointed_at(api, CONFIG))
        hub.cli("secret", "set", "api", stdin="hunter2-and-more")
        hub.start()
        partners = [hub.admit("shell", "brief", "server", "contexts", "py") for _ in range(2)]
        start, fifths, number = time.monotonic(), [[] for _ in range(5)], 0
        while (begun := time.monotonic() - start) < SECONDS:
            partner = partners[number % 2]
            for work in commands, servers, dropped_streams:
                work(partner if number % 4 < 2 else partner.bearer(), number)
            tokens_and_refusals(partner)
            time.sleep(max(1, start + begun + ROUND - time.monotonic()))
            fifths[int(5 * begun / SECONDS)].append(sample(hub))
            number += 1
    assert len(api.sent()) == number
    least = {name: [min(one[name] for one in fifth) for fifth in fifths] for name in fifths[0][0]}
    with capsys.disabled():
        print(f"\n{number} rounds, {sql(hub, 'SELECT count(*) FROM tasks')} tasks. The least in each fifth:")
        for name, values in least.items():
            print(f"{name:16}", *(f"{value:8}" for value in values))
    # The first two fifths are the warm-up.
    assert {name: them for name, them in least.items() if them[4] > them[2] + SLACK.get(name, 0)} == {}
