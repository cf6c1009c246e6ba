"""With `--log-format json`, all of a hub's standard error is JSON that is harmless and holds no secret."""

import base64
import json
import re
import socket

import pytest

from harness.delegating import reaching
from harness.governed import address, run, shell
from harness.hub import eventually
from harness.monitoring import Metrics
from harness.partner import cause, output
from harness.postgres import PROGRAMS, Postgres
from harness.upstream import Upstream, certificates

VERBOSE = ["env", "LAZARET_LOG_FORMAT=json", "sh", "-c", 'exec "$0" --log-level debug "$@"']
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
SECRETS = {name: f"{name}-7c1e51b0-private" for name in ("api", "hook", "otlp", "scrape")}


class Echo(Upstream):
    """Repeats all that it was sent, as a careless server's error would."""

    def answer(self, request):
        return 400, f"{request.path} {request.headers}".encode()


def lines(text):
    assert not CONTROL.search(text)
    parsed = [json.loads(line) for line in text.split("\n")[:-1]]
    assert parsed and all(line.keys() >= {"timestamp", "level", "message"} for line in parsed)
    return parsed


def test_no_secret_and_no_control_character_is_written_whatever_fails(new_hub, tmp_path):
    with Echo() as echo, Upstream(certificates(tmp_path)) as untrusted, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = [echo.url, f"https://{untrusted.address}", f"http://{address(closed)}"]
        hosts, metrics = f'secret = "api", hosts = {json.dumps(urls)}', Metrics(SECRETS["scrape"])
        placed = f'secrets.HEADER = {{ {hosts} }}\nsecrets.QUERY = {{ {hosts}, query = "key" }}'
        hub = new_hub(
            reaching(echo.address, untrusted.address, address(closed))
            + shell("a", placed, ", ".join(f'"* {url}/*"' for url in urls))
            + "".join(
                shell(f"hooked{number}", egress="")
                + f'[hooks.h{number}]\non = ["task_start"]\nagents = ["hooked{number}"]\n'
                + f'url = "{url}/hook"\ncredential = {{ secret = "hook" }}\n'
                for number, url in enumerate(urls)
            )
            + f'[traces]\nendpoint = "{echo.url}"\ncredential = {{ secret = "otlp" }}\n'
            + metrics.table
        )
        hub.launcher = VERBOSE
        hub.start()
        for name, value in SECRETS.items():
            hub.cli("secret", "set", name, stdin=value)
        partner = hub.admit("a", "hooked0", "hooked1", "hooked2")
        token = partner.token()
        alice = partner.bearer(token)

        ways = ['/ -H "Authorization: Bearer $HEADER"', '/?key="$QUERY"', '/ -u "user:$HEADER"']
        script = "".join(f"API={url} try {way}\n" for url in urls for way in ways)
        answers = output(run(alice, "a", script)).splitlines()
        assert [line[0] for line in answers] == ["4"] * 3 + ["5"] * 6, answers
        hostile = r"printf 'FORGED\033[2J\r\n{\"level\":\"ERROR\"}\n\302\233\342\200\256\177\377\n' >&2"
        run(alice, "a", f'API={echo.url} get "/?key=$QUERY" -u "user:$HEADER" >&2; {hostile}; exit 1')
        assert {cause(alice.send(f"hooked{number}"))[0] for number in range(3)} == {"hook_failed"}
        assert partner.bearer(token + "x").rpc("a", "ListTasks").status_code == 401
        assert metrics.get(authorization=f"Bearer {SECRETS['scrape']}x").status_code == 401
        eventually(lambda: "spans are being dropped" in hub.stderr() and "FORGED" in hub.stderr())
        exposed = metrics.text()
        hub.stop()

    basic = base64.b64encode(f"user:{SECRETS['api']}".encode()).decode()
    heard = str([(one.path, one.headers["authorization"]) for one in echo.seen])
    assert all(word in heard for word in (basic, f"key={SECRETS['api']}", SECRETS["hook"], SECRETS["otlp"]))
    private = [*SECRETS.values(), basic, token.split(".")[-1], partner.credential["proof"]["proofValue"]]
    assert [word for word in private if word in hub.stderr() + exposed] == []
    [ended, *_] = [line for line in lines(hub.stderr()) if line["message"] == "a task has ended"]
    assert (ended["level"], ended["agent"], len(ended["trace_id"])) == ("DEBUG", "a", 32)


def test_a_mistake_that_ends_the_start_is_json_too(new_hub):
    done = new_hub('"\\u001b[2J" = 1').cli("--log-format", "json", "serve", status=2)
    [line] = lines(done.stderr)
    assert line["level"] == "ERROR" and line["code"]


@pytest.mark.own_store
def test_the_databases_password_is_not_written_when_it_is_wrong_or_the_server_goes(new_hub, needs, tmp_path):
    needs(PROGRAMS.exists(), "PostgreSQL")
    server, hub = Postgres(tmp_path, "fsync=off"), new_hub("")
    rules = "host all hub samenet trust\nhost all guarded samenet scram-sha-256\n"
    (server.data / "pg_hba.conf").write_text(rules)
    hub.launcher = VERBOSE
    with server:
        server.sql("CREATE USER guarded PASSWORD 'hunter2'; CREATE DATABASE d OWNER guarded")
        hub.database = server.url("d").replace("hub@", "guarded:hunter2x@")
        hub.configure("")
        refused = hub.cli("--log-format", "json", "--log-level", "debug", "serve", status=None).stderr
        assert lines(refused)[-1]["code"] == "database_unusable"
        hub.database = hub.database.replace("hunter2x", "hunter2")
        hub.start()
        server.stop()
        eventually(lambda: {"WARN", "ERROR"} & set(re.findall(r'"level":"(\w+)"', hub.stderr())))
        hub.kill()
    assert lines(hub.stderr()) and "hunter2" not in refused + hub.stderr()
