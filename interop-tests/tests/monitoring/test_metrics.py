"""Each metric moves when its event happens, and the dashboard and the rules agree with the hub."""

import json
import re
import signal
import time

import pytest
import yaml

from harness.attesting import Exchange
from harness.cluster import Through
from harness.governed import Api, address, ask, ended, pending, pointed_at, run, shell, start
from harness.hub import CHECKOUT, TRIAL, eventually
from harness.keeper import PROCESS, Sandboxes
from harness.monitoring import MONITORING, Metrics, prometheus, promtool
from harness.partner import HTTP, Caller, message, refusal
from harness.postgres import PROGRAMS, Postgres, free_port

TOKEN = "for-prometheus-only"
JUDGE = """#!/bin/sh
case $(cat) in
*DENY*) echo '{"verdict": "deny"}' ;;
*BOOM*) exit 1 ;;
*) sleep 0.2; echo '{"verdict": "allow"}' ;;
esac
"""
CONFIG = (
    shell("a", 'pool = 0\nsecrets.TOKEN = { secret = "api", hosts = ["API"] }', '"GET API/*"')
    + shell("warm", "pool = 2")
    + shell("asks", "pool = 0", '{ rule = "POST API/pay", effect = "financial", ask = true }')
    + shell("hooked", "pool = 0")
    + shell("loops", 'pool = 0\ntask_budget = { repeats = "2/m", spike = "10kB/m" }')
    + shell("rationed", 'pool = 0\nbudget.actions = "4/h"')
    + shell("taped", "pool = 0\nrecord = true", '"GET API/*", "tcp://TUNNEL"')
    + shell("guarded", 'pool = 0\nattestation = "trial"')
    + PROCESS.keeper("keeper")
    + '[hooks.judge]\non = ["task_start"]\nagents = ["hooked"]\ncommand = ["./judge"]\n'
    + TRIAL
)
AGENTS = re.findall(r"^\[agents\.(\w+)\]", CONFIG, re.MULTILINE)
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
# Keeps the log's head from moving, and lets all else be written.
STALL = """
CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'stalled'; END $$;
CREATE TRIGGER stall BEFORE INSERT OR UPDATE ON log_head FOR EACH ROW EXECUTE FUNCTION stall();
"""
# A family that only a host with GPUs has.
UNSEEN = {"lazaret_gpus": {"state"}}


@pytest.fixture(scope="module")
def metrics():
    return Metrics(TOKEN)


@pytest.fixture(scope="module")
def tunnel():
    with Api() as server:
        yield server


@pytest.fixture(scope="module")
def console():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def hub(module_hub, metrics, tunnel, console):
    with Api() as api:
        config = pointed_at(api, CONFIG.replace("TUNNEL", tunnel.address), tunnel)
        hub = module_hub(f'{config}{metrics.table}[operators]\nlisten = "{console}"\n')
        hub.write("judge", JUDGE).chmod(0o755)
        hub.start()
        hub.cli("secret", "set", "scrape", stdin=TOKEN)
        hub.cli("secret", "set", "api", stdin="hunter2")
        yield hub


@pytest.fixture(scope="module")
def alice(hub):
    return hub.admit(*AGENTS, options=("--name", "Alice-Incorporated"))


@pytest.fixture(scope="module")
def events(hub, alice, metrics, tunnel, console):
    """Makes a kind of event happen, once, and checks what is counted."""
    world, done = World(hub, alice, metrics, tunnel, console), set()

    def happen(*kinds):
        for kind in kinds:
            if kind not in done:
                getattr(world, kind)()
                done.add(kind)

    return happen


class World:
    def __init__(self, hub, alice, metrics, tunnel, console):
        self.hub, self.alice, self.metrics, self.tunnel, self.console = hub, alice, metrics, tunnel, console
        self.moving = metrics.moving

    def start(self):
        assert self.metrics("recovery_seconds_count", **{"from": "start"}) == 1
        assert 0 < self.metrics("recovery_seconds_sum") < time.time() + 1 - self.metrics("start_time_seconds")
        assert self.metrics("build_info", version=self.hub.cli("--version").stdout.split()[1]) == 1
        assert (self.metrics("store_up"), self.metrics("pool_size", agent="warm")) == (1, 2)
        eventually(lambda: self.metrics("pool_ready", agent="warm") == 2)

    def tasks(self):
        before = self.metrics("task_duration_seconds_sum", agent="a")
        ends = {f"tasks_total agent=a state={state}": 1 for state in ("completed", "failed", "canceled")}
        with self.moving(ends | {"task_duration_seconds_count agent=a": 3, "tasks_live": 0}):
            with self.moving({"sandbox_start_seconds_count tier=process": 2}):
                run(self.alice, "a", "sleep 0.2")
                run(self.alice, "a", "exit 1")
            with self.moving({"tasks_live": 1}):
                endless = start(self.alice, "a", "sleep 100")
            self.alice.result("a", "CancelTask", id=endless["id"])
        assert self.metrics("task_duration_seconds_sum", agent="a") >= before + 0.2

    def sandboxes(self):
        sandbox = Sandboxes(self.hub)
        name = sandbox.spawn("keeper")
        sandbox.sh(name, "head -c 2000000 /dev/urandom > /tmp/f")
        saved = "snapshot_size_bytes_count tier=process holds=workspace"
        with self.moving({saved: 1, "sandboxes state=paused": 1}):
            sandbox("pause", name)
        assert 2e6 <= self.metrics("snapshot_size_bytes_sum") < 2.2e6
        with self.moving({"sandbox_resume_seconds_count tier=process": 1, "sandbox_start_seconds_count": 0}):
            sandbox("resume", name)

    def quotas(self):
        with self.moving({"partners": 1}):
            bob = self.hub.admit("rationed", options=("--quota", "2/h", "--expires", "1h"))
        assert 3000 < self.metrics("partner_expiry_seconds") - time.time() <= 3600
        partners, agents = "quota_use_ratio whose=partner of=tasks", "quota_use_ratio whose=agent of=actions"
        with self.moving({partners: 0.5, agents: 0.75}):
            run(bob, "rationed", "try /1; try /2; try /3")
        with self.moving({partners: 0.5, agents: 0.25, "egress_blocks_total code=budget_spent": 1}):
            run(bob, "rationed", "try /4; try /5")

    def refusals(self):
        _, code = refusal(Caller(self.hub.url).rpc("a", "ListTasks"))
        with self.moving({f"refusals_total code={code}": 3, "refusals_total": 3}):
            for _ in range(3):
                Caller(self.hub.url).rpc("a", "ListTasks")

    def actions(self):
        steps = {
            "actions_total agent=a effect=read": 3,
            "secret_uses_total secret=api": 2,
            "egress_blocks_total agent=a code=no_rule": 2,
        }
        with self.moving(steps):
            script = (
                'for n in 1 2; do for X in GET PUT; do try /$n -X $X -H "Authorization: $TOKEN"; done; done'
            )
            run(self.alice, "a", f"try /plain; {script}")

    def hooks(self):
        verdicts = ("allow", "deny", "failed")
        with self.moving({f"hook_duration_seconds_count hook=judge verdict={one}": 1 for one in verdicts}):
            for word in ("true", "DENY", "BOOM"):
                self.alice.send("hooked", word)
        assert self.metrics("hook_duration_seconds_sum", verdict="allow") >= 0.2

    def approvals(self):
        states = {"pending": 2, "approved": 1, "spent": 1, "rejected": 1, "expired": 0, "void": 0}
        with self.moving({f"approvals_total state={state}": count for state, count in states.items()}):
            with self.moving({"approvals_pending": 1}):
                task = start(self.alice, "asks", "try /pay -d 1; try /pay -d 2")
            assert self.metrics("approval_wait_seconds") > 0
            for answer in ("approve", "reject"):
                self.hub.cli("approval", answer, pending(self.hub, task)[0]["id"])
            ended(self.alice, "asks", task)

    def loops(self):
        with self.moving({"loop_interventions_total breaker=loop_detected": 2}):
            run(self.alice, "loops", "try /same; " * 4)

    def appraisals(self):
        accepted = "appraisals_total of=caller platform=sev-snp verdict=accept simulated=true"
        with self.moving({accepted: 1, "appraisals_total verdict=reject": 1}):
            Exchange(self.hub, self.alice).attested()
            assert Exchange(self.hub, self.alice, nonce="another").submit().is_error

    def replays(self):
        with self.moving({"recordings_total complete=true": 2, "recordings_total complete=false": 0}):
            same, random = (run(self.alice, "taped", it) for it in ("get /1", "od -N8 /dev/urandom"))
        with self.moving({"recordings_total complete=true": 0, "recordings_total complete=false": 1}):
            run(self.alice, "taped", f'curl -sp --noproxy "" http://{address(self.tunnel.socket)}/')
        for task, result, status in ((same, "same", 0), (random, "different", 1)):
            with self.moving(
                {f"replays_total result={result}": 1, "replays_total": 1, "recordings_total": 0}
            ):
                self.hub.cli("task", "replay", task["id"], status=status)

    def sign_ins(self):
        code = re.search(r"#\S*?([\w-]{20,})", self.hub.cli("console").stdout)[1]
        origin = f"http://{self.console}"
        for verdict in ("allow", "deny"):
            with self.moving({f"sign_ins_total verdict={verdict}": 1, "sign_ins_total": 1}):
                HTTP.post(f"{origin}/session", json={"code": code}, headers={"origin": origin})

    def log(self):
        eventually(lambda: self.metrics("log_entries") == len(self.hub.log()))
        eventually(lambda: self.metrics("log_lag_entries") == self.metrics("log_lag_seconds") == 0)


KINDS = [name for name in vars(World) if not name.startswith("_")]


@pytest.mark.parametrize("kind", KINDS)
def test_events_are_counted_exactly(events, kind):
    events(kind)


def test_a_task_past_its_quota_is_a_refusal(hub, events, metrics):
    events("quotas")
    bob = hub.admit("a", options=("--quota", "1/h"))
    run(bob, "a", "true")
    before = metrics("refusals_total")
    assert bob.rpc("a", "SendMessage", message=message()).status_code == 429
    assert metrics("refusals_total") == before + 1


def test_a_task_that_a_spike_freezes_is_a_loop_intervention(hub, alice, metrics):
    frozen = {"breaker": "egress_frozen"}
    before = metrics("loop_interventions_total", **frozen)
    task = start(alice, "loops", "head -c 20000 /dev/zero | try /big --data-binary @-")
    [approval] = pending(hub, task)
    assert approval["code"] == "egress_frozen"
    hub.cli("approval", "reject", approval["id"])
    ended(alice, "loops", task)
    assert metrics("loop_interventions_total", **frozen) == before + 1


def test_promtool_has_no_complaint_and_the_manual_lists_every_family(hub, events, metrics):
    events(*KINDS)
    assert promtool("check", "metrics", stdin=metrics.text()) == ""
    families = set(re.findall(r"^# TYPE lazaret_(\w+)", metrics.text(), re.MULTILINE))
    assert set(re.findall(r"^# TYPE lazaret_(\w+)", hub.cli("metrics").stdout, re.MULTILINE)) == families
    table = (CHECKOUT / "docs/monitoring.md").read_text().split("### Families")[1].split("\n#")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*?\|", table, re.MULTILINE)))
    assert set(listed) == families | {"gpus"}


def test_prometheus_scrapes_and_the_dashboard_and_rules_name_only_what_is_there(events, metrics, tmp_path):
    events(*KINDS)
    stranger = Metrics("wrong")
    stranger.address = metrics.address
    with prometheus(tmp_path, hub=metrics, stranger=stranger) as server:
        # A scrape that takes over a second fails, and until the next there are no series.
        up = {"hub": "1", "stranger": "0"}
        eventually(lambda: {one["metric"]["job"]: one["value"][1] for one in server.query("up")} == up)
        eventually(lambda: server.query('ALERTS{alertname="LazaretAppraisalRejected", alertstate="firing"}'))
        eventually(lambda: {rule["health"] for rule in server.api("rules")["groups"][0]["rules"]} == {"ok"})
        eventually(lambda: server.query("rate(lazaret_tasks_total[1m])"))

        labels = dict(UNSEEN)
        for series in server.api("series", **{"match[]": '{__name__=~"lazaret.*|up"}'}):
            labels.setdefault(series.pop("__name__"), set()).update(series)
        targets = [target for panel in PANELS for target in panel.get("targets", [])]
        written = [f"{one['expr']} # {one['legendFormat']}" for one in targets]
        written += [f"{rule['expr']} # {rule.get('annotations')}" for rule in RULES]
        for text in written:
            text = re.sub(r"\$(job|instance)", ".*", text.replace("$__rate_interval", "1m"))
            found = server.query(text)
            has = {"job", "instance"}.union(
                *(labels[name] for name in re.findall(r"lazaret[_:][\w:]+", text))
            )
            named = re.findall(r'(\w+)=~?"|(?:by|on) \((.*?)\)|\{\{(\w+)\}\}|\$labels\.(\w+)', text)
            assert set(re.findall(r"\w+", str(named))) <= has, text
            if not found and "instance=~" in text and "lazaret_gpus" not in text:
                eventually(lambda text=text: server.query(text))

    shown = " ".join(written[: len(targets)])
    assert [
        name for name in re.findall(r"^# TYPE (\w+)", metrics.text(), re.MULTILINE) if name not in shown
    ] == []


def test_each_alert_fires_and_stays_quiet_in_promtools_tests():
    promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    promtool("test", "rules", MONITORING / "alerts.test.yaml")
    tested = {one["name"] for one in yaml.safe_load((MONITORING / "alerts.test.yaml").read_text())["tests"]}
    alerts = [rule["alert"] for rule in RULES if "alert" in rule]
    assert {f"{alert} {does}" for alert in alerts for does in ("fires", "stays quiet")} <= tested


def test_nothing_that_a_caller_or_an_agent_chooses_becomes_a_label(hub, alice, metrics):
    def mischief(word):
        for caller in (alice, Caller(hub.url), alice.bearer(word)):
            caller.rpc(word, "SendMessage", message=message())
            caller.rpc("a", word)
            caller.post(f"/{word}/%0a%22")
        run(alice, "a", f"try /{word} -X {word.upper()}; curl -s http://{word}.invalid/; try /{word}")
        exchange = Exchange(hub, alice)
        exchange.body["evidence"]["kind"] = word
        assert exchange.submit().is_error
        return {(name, *labels.values()) for name, labels, _ in metrics.series() if name != "sandboxes"}

    first = mischief("hostilea")
    assert mischief("hostileb") | mischief("hostilec") == first
    assert not re.search(f"hostile|alice|did:|{alice.did[-20:]}", metrics.text(), re.IGNORECASE)


def test_metrics_have_a_listener_of_their_own_that_serves_nothing_else(hub, alice, metrics, console):
    for caller in (alice, Caller(hub.url), alice.bearer(TOKEN)):
        for path in ("/metrics", "/v1/metrics"):
            assert HTTP.send(caller.request(path, method="GET")).status_code == 404
    assert HTTP.get(f"http://{console}/v1/metrics").status_code == 401
    for path in ("/", "/healthz", "/v1/status", "/v1/metrics", "/agents/a/.well-known/agent-card.json"):
        assert metrics.get(path).status_code == 404
    assert HTTP.post(f"http://{metrics.address}/metrics").status_code == 405


def test_a_scrape_needs_the_very_token_and_none_will_do_while_it_is_unset(new_hub):
    metrics = Metrics(TOKEN)
    hub = new_hub(metrics.table).start()
    wrong = ["", "Bearer", "Bearer x", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", TOKEN]
    assert {metrics.get(authorization=one).status_code for one in [*wrong, None]} == {401}
    hub.cli("secret", "set", "scrape", stdin=TOKEN)
    assert {metrics.get(authorization=one).status_code for one in wrong} == {401}
    assert metrics.get().is_success
    hub.cli("secret", "remove", "scrape")
    assert metrics.get().status_code == 401


def test_a_token_whose_file_is_gone_scrapes_no_more(new_hub):
    metrics = Metrics(TOKEN)
    hub = new_hub(f'{metrics.table}\n[secrets.scrape]\nfile = "token"\n')
    token = hub.write("token", TOKEN)
    token.chmod(0o600)
    hub.start()
    assert metrics.get().is_success
    token.unlink()
    assert refusal(metrics.get()) == (503, "secret_unavailable")


@pytest.mark.own_store
def test_a_cluster_counts_log_lag_a_lost_replica_and_an_outage_of_its_store(new_cluster, needs, tmp_path):
    needs(PROGRAMS.exists(), "PostgreSQL")
    with Postgres(tmp_path, "fsync=off") as server:
        cluster = new_cluster(shell("a", "pool = 0", ""), 'lease = "5s"', server.new_database())
        one, metrics = cluster.replica(), Metrics(TOKEN)
        one.config += metrics.table
        one.start().cli("secret", "set", "scrape", stdin=TOKEN)
        alice, two = Through(one.admit("a"), one), cluster.replica().start()
        with metrics.moving({"recovery_seconds_count from=lost_replica": 1}):
            two.kill()
        assert metrics("recovery_seconds_sum", **{"from": "lost_replica"}) >= 5
        assert len(ask(one, "replica", "list")) == 1

        server.sql(STALL, one.database)
        run(alice, "a", "true")
        assert metrics("log_lag_entries", stage="unsigned") >= 2 and metrics("log_lag_seconds") > 0
        server.sql("DROP FUNCTION stall CASCADE", one.database)
        run(alice, "a", "true")
        eventually(lambda: metrics("log_lag_entries") == 0)

        with metrics.moving({"recovery_seconds_count from=store_outage": 1, "store_up": 0}):
            server.stop(signal.SIGQUIT)
            eventually(lambda: alice.status("/healthz") == 503)
            during = metrics.get()
            server.start()
            eventually(lambda: alice.status("/healthz") == 200)
        cluster.__exit__()
    assert "\nlazaret_store_up 0\n" in during.text and "\nlazaret_tasks_total{" in during.text
