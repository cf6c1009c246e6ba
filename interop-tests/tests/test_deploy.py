"""Each file in deploy/ is checked by its own tool, and what it would start is started in a stand-in."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import httpx
import pytest

from harness.deploying import (
    CHART,
    DEPLOY,
    Site,
    allowed_by_profile,
    conda_program,
    documents,
    printed,
    project,
    run,
    service,
    validator,
)
from harness.hub import BINARY, CHECKOUT, eventually, lazaret
from harness.postgres import PROGRAMS, Postgres

pytestmark = pytest.mark.own_store
UNITS = DEPLOY / "systemd"
VERSION = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
SHELL = '[agents.shell]\ndescription = "Runs the message as a script."\ncommand = ["sh"]\n'
# A child, a socket and a thread: more than a shell alone would ask of a filter.
SCRIPT = "python3 -c 'import socket, threading; socket.socket(); threading.Thread().start()' && id -u"
POOLS = ["gpu", "kata", "kvm", "process", "snp", "tdx"]
EVERYTHING = {
    "tlsSecret": "tls",
    "database": {"caSecret": "database-ca"},
    "keys": {"secret": "", "claim": "keys"},
    "objects": {
        "url": "s3://lazaret/hub",
        "endpoint": "http://objects.example.com",
        "region": "north",
        "plainHttp": True,
        "credentialsSecret": "objects",
    },
    "runtimeClass": {"create": True},
    "workers": {
        "pools": {name: {"enabled": True} for name in POOLS}
        | {"gpu": {"enabled": True, "gpus": ["0000:41:00.0"]}}
    },
}
WATCHED = {
    "metrics": {"enabled": True, "tokenSecret": "scrape", "annotations": True},
    "traces": {"endpoint": "https://otlp.example.com", "sample": 0.25, "tokenSecret": "otlp"},
    "logs": {"format": "json"},
    "console": {"enabled": True, "publicUrl": "https://console.example.com", "tlsSecret": "tls"},
    "networkPolicy": {"metrics": [{"ipBlock": {"cidr": "10.0.9.0/24"}}]},
}
PASSWORDS = {"POSTGRES_PASSWORD": "of the superuser", "LAZARET_DATABASE_PASSWORD": "it's the hub's"}


@pytest.fixture
def site(needs, tmp_path):
    needs(os.geteuid() == 0 and shutil.which("bwrap") and shutil.which("setpriv"), "root, bwrap and setpriv")
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def database(needs, tmp_path):
    """A server that asks the user `lazaret` for a password."""
    needs(PROGRAMS.exists(), "PostgreSQL")
    server = Postgres(tmp_path / "postgres", "fsync=off")
    (server.data / "pg_hba.conf").write_text(
        "host all hub samenet trust\nhost all lazaret samenet scram-sha-256\n"
    )
    with server:
        script = [PROGRAMS / "psql", "-v", "ON_ERROR_STOP=1", "-f", DEPLOY / "compose/postgres.sql"]
        printed(run(*script, server.url("postgres"), env=PASSWORDS))
        yield server


def ask(hub, agent, text):
    return hub.run("lazaret", "run", agent, text).strip()


def at(address, config):
    return config.replace('"0.0.0.0:', f'"{address}:')


# systemd


@pytest.fixture(scope="module")
def systemd(needs):
    return needs(shutil.which("systemd-analyze"), "systemd-analyze")


@pytest.mark.parametrize(
    ("unit", "drop_in", "exposure"),
    [
        ("lazaret-hub.service", None, 14),
        ("lazaret.service", None, 37),
        ("lazaret-worker.service", None, 37),
        ("lazaret-worker.service", "qemu.conf", 40),
        ("lazaret-worker.service", "root.conf", 60),
    ],
)
def test_systemd_accepts_each_unit_and_finds_it_no_more_exposed(systemd, tmp_path, unit, drop_in, exposure):
    path = tmp_path / unit
    path.write_text((UNITS / unit).read_text().replace("/usr/local/bin/lazaret", str(BINARY)))
    if drop_in:
        (tmp_path / f"{unit}.d").mkdir()
        shutil.copy(UNITS / "drop-ins" / drop_in, tmp_path / f"{unit}.d")
    verified = run(systemd, "verify", path)
    # An unknown directive is only a warning.
    assert (verified.returncode, [line for line in verified.stderr.splitlines() if "lazaret" in line]) == (
        0,
        [],
    )
    printed(run(systemd, "security", "--offline=true", f"--threshold={exposure}", path))


def test_the_units_users_are_made(systemd, tmp_path):
    (tmp_path / "etc").mkdir()
    printed(
        run("systemd-sysusers", f"--root={tmp_path}", "-", stdin=(UNITS / "lazaret.sysusers").read_text())
    )
    made = {line.split(":")[0] for line in (tmp_path / "etc/passwd").read_text().splitlines()}
    assert made == {service(unit)["User"][0] for unit in UNITS.glob("*.service")}


def test_a_hub_runs_sandboxes_under_its_unit_but_not_under_the_tight_one(systemd, site):
    listen = f"{site.network.address()}:7420"
    config = f'listen = "{listen}"\n{SHELL}'
    hub = site.unit("alone", service(UNITS / "lazaret.service"), config, {})
    hub.wait_for(f"http://{listen}/healthz")
    assert ask(hub, "shell", SCRIPT) == "1000"
    assert hub.stop() == 0

    tight = site.unit("tight", service(UNITS / "lazaret-hub.service"), config, {})
    assert tight.process.wait(60) != 0
    assert "seccomp filter" in tight.output()


@pytest.mark.parametrize("drop_ins", [[], ["root.conf"]], ids=["unprivileged", "root"])
def test_a_hub_and_a_worker_run_a_task_under_their_units(systemd, site, database, drop_ins):
    address = site.network.address()
    config = f"""
listen = "{address}:7420"
database = "postgres://lazaret@127.0.0.1:{database.port}/lazaret"
cluster = {{ listen = "{address}:7421", workers = true }}
{SHELL}"""
    password = {"PGPASSWORD": PASSWORDS["LAZARET_DATABASE_PASSWORD"]}
    hub = site.unit("hub", service(UNITS / "lazaret-hub.service"), config, password)
    hub.wait_for(f"http://{address}:7420/healthz")
    unit = service(UNITS / "lazaret-worker.service", *(UNITS / "drop-ins" / name for name in drop_ins))
    token = {"LAZARET_JOIN_TOKEN": hub.run("lazaret", "worker", "token")}
    site.unit("worker", unit, f'worker.hubs = ["{address}:7421"]', token).wait_until_at_work()
    assert ask(hub, "shell", SCRIPT) == "1000"


# The image and Compose


def test_the_images_context_has_all_that_the_build_reads():
    lines = (CHECKOUT / ".dockerignore").read_text().splitlines()
    kept = [CHECKOUT / line[1:] for line in lines if line.startswith("!")]
    workspace = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]
    read = {CHECKOUT / name for name in [*workspace["members"], "Cargo.toml", "Cargo.lock"]}
    for source in {
        path for member in workspace["members"] for path in (CHECKOUT / member / "src").rglob("*.rs")
    }:
        built = source.read_text().split("#[cfg(test)]\nmod tests {")[0]
        names = re.findall(r'include_(?:str|bytes)!\(\s*"([^"]+)"', built)
        read |= {(source.parent / name).resolve() for name in names}
    assert DEPLOY / "starter/lazaret.toml" in read
    assert [path for path in read if not any(map(path.is_relative_to, kept))] == []
    assert f"FROM rust:{workspace['package']['rust-version']}-" in (DEPLOY / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def compose(needs):
    program = needs(conda_program("compose", "docker-compose=5.5.1", "docker-compose"), "Docker Compose")
    command = [program, "--env-file", os.devnull, "--file", DEPLOY / "compose/compose.yaml", "config"]
    return lambda **env: run(*command, "--format", "json", env=env)


def test_compose_keeps_the_worker_from_the_database_the_keys_and_the_outside(compose):
    assert "put it in .env" in compose().stderr
    whole = json.loads(printed(compose(**PASSWORDS)))
    hub, worker, postgres = (whole["services"][name] for name in ("hub", "worker", "postgres"))
    assert not worker["networks"].keys() & postgres["networks"].keys()
    assert all(whole["networks"][name]["internal"] for name in worker["networks"] | postgres["networks"])
    assert list(worker["environment"]) == ["LAZARET_JOIN_TOKEN"]
    assert not {one["source"] for one in worker["volumes"]} & {one["source"] for one in hub["volumes"]}
    assert [port["host_ip"] for port in hub["ports"]] == ["127.0.0.1"]
    assert hub["security_opt"] == ["no-new-privileges:true"]
    for one in whole["services"].values():
        assert one["read_only"] and one["cap_drop"] == ["ALL"] and not one.keys() & {"privileged", "cap_add"}


def test_composes_hub_and_worker_run_a_task(compose, site, database):
    address = site.network.address("hub")
    site.network.address("postgres", at=database.host)
    dockerfile = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    # The image's own step makes what Docker would copy into the new volumes.
    image = {"/var/lib/lazaret": (site.folder("image"), True)}
    step = re.search(r"&& (install -d .*)", dockerfile)[1]
    site.box("build", 0, "/", image, capabilities=["all"]).run("sh", "-euc", step)

    def up(name, **env):
        one, mounts = json.loads(printed(compose(**PASSWORDS, **env)))["services"][name], {}
        for volume in one["volumes"]:
            if volume["type"] == "bind":
                source = Path(shutil.copytree(volume["source"], site.top / name / "etc"))
                lazaret("policy", "check", cwd=source)
                (source / "lazaret.toml").write_text(at(address, (source / "lazaret.toml").read_text()))
            else:
                source = site.folder(f"image/{Path(volume['target']).name}", 0o1777)
            mounts[volume["target"]] = (source, not volume.get("read_only"))
        workdir = one.get("working_dir") or re.findall(r"^WORKDIR (.*)", dockerfile, re.MULTILINE)[-1]
        env = one["environment"] | {"PGPORT": str(database.port)}
        box = site.box(name, int(one["user"].split(":")[0]), workdir, mounts, env)
        for option in one["security_opt"]:
            if option.startswith("seccomp="):
                box.calls = allowed_by_profile(DEPLOY / "compose" / option.removeprefix("seccomp="))
        return box.start("lazaret", *one["command"]), one

    hub, written = up("hub")
    hub.wait_for(f"http://{address}:7420/healthz")
    assert (
        hub.run(*(word.replace("127.0.0.1", address) for word in written["healthcheck"]["test"][1:]))
        == "ok\n"
    )
    worker, _ = up("worker", LAZARET_JOIN_TOKEN=hub.run("lazaret", "worker", "token").strip())
    worker.wait_until_at_work()
    assert ask(hub, "echo", "hello") == "hello"
    assert database.sql("SELECT rolsuper FROM pg_roles WHERE rolname = 'lazaret'") == "f"


# Helm


@pytest.fixture(scope="module")
def helm(needs):
    program = needs(conda_program("helm", "kubernetes-helm=4.2.0", "helm"), "Helm")

    def call(*command, **values):
        files = ["--values", DEPLOY / "helm/example.yaml", "--values", "-"]
        return run(program, *command, CHART, "--namespace", "agents", *files, stdin=json.dumps(values))

    return call


@pytest.fixture(scope="module")
def render(helm):
    def make(**values):
        made = documents(printed(helm("template", "lazaret", **values)))
        return {(one["kind"], one["metadata"]["name"]): one for one in made}

    return make


@pytest.fixture(scope="module")
def chart(render):
    return render(**EVERYTHING)


def of_kind(chart, wanted):
    return [one for (kind, _), one in chart.items() if kind == wanted]


def pods(chart):
    """The templates, by their pool's name or as `hub`."""
    templates = [
        one["spec"]["template"] for one in of_kind(chart, "StatefulSet") + of_kind(chart, "DaemonSet")
    ]
    return {one["metadata"]["labels"].get("lazaret/pool", "hub"): one for one in templates}


def selected(chart, labels):
    return sorted(
        name for name, pod in pods(chart).items() if labels.items() <= pod["metadata"]["labels"].items()
    )


def config_maps(chart):
    return {one["metadata"]["name"]: one["data"] for one in of_kind(chart, "ConfigMap")}


@pytest.mark.parametrize(
    ("values", "kubernetes"), [({}, "1.33"), (EVERYTHING | WATCHED, "1.33"), (EVERYTHING | WATCHED, "1.37")]
)
def test_the_chart_passes_lint_and_kubernetes_schemas(helm, tmp_path, values, kubernetes):
    printed(helm("lint", "--strict", **values))
    (tmp_path / "all.yaml").write_text(text := printed(helm("template", "a" * 53, **values)))
    said = printed(
        run(validator() / "kubernetes-validate", "--strict", "-k", kubernetes, tmp_path / "all.yaml")
    )
    assert said.count(" passed for resource ") == len(re.findall("^kind:", text, re.MULTILINE))
    assert f'image: "registry.example.com/lazaret:{VERSION}"' in text


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"image": {"repository": ""}}, "image.repository"),
        ({"database": {"url": "postgres://lazaret:secret@db/lazaret"}}, "database.passwordSecret"),
        ({"database": {"url": "postgres://db/lazaret?password=secret"}}, "database.passwordSecret"),
        ({"keys": {"secret": ""}}, "keys.secret"),
        ({"networkPolicy": {"partners": []}}, "networkPolicy.partners"),
        ({"networkPolicy": {"dns": []}}, "networkPolicy.dns"),
        ({"metrics": {"enabled": True}}, "networkPolicy.metrics"),
        ({"metrics": {"enabled": True}, "networkPolicy": {"enabled": False}}, "metrics.tokenSecret"),
        ({"console": {"enabled": True}}, "console.publicUrl"),
        ({"workers": {"pools": {"process": {"tiers": ["microvm"]}}}}, "privileged: true"),
        ({"workers": {"pools": {"gpu": {"enabled": True}}}}, "PCI addresses"),
        ({"workers": {"pools": {"process": {"runtimeClass": "kata"}}}}, "runtimeClass"),
    ],
)
def test_the_chart_refuses_values_that_are_unsafe_or_cannot_work(helm, values, advice):
    done = helm("template", "lazaret", **values)
    assert done.returncode == 1 and advice in done.stderr


def test_lazaret_accepts_every_configuration_of_the_chart(chart, tmp_path):
    for name, files in config_maps(chart).items():
        (folder := tmp_path / name).mkdir()
        (folder / "lazaret.toml").write_text(files["lazaret.toml"])
        if name == "lazaret-hub":
            lazaret("policy", "check", cwd=folder)
        else:
            assert "join_token_required" in lazaret("worker", cwd=folder, status=2).stderr


def test_workers_get_no_secret_but_the_token_and_share_no_node_with_a_hub(chart):
    workers = pods(chart)
    hub = workers.pop("hub")["spec"]
    assert sorted(workers) == POOLS
    [term] = hub["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert term["matchExpressions"] == [{"key": "lazaret/pool", "operator": "DoesNotExist"}]
    for name, spec in ((name, pod["spec"]) for name, pod in workers.items()):
        assert spec["nodeSelector"] == {"lazaret/pool": name}
        assert (
            not spec["automountServiceAccountToken"]
            and spec["serviceAccountName"] != hub["serviceAccountName"]
        )
        assert not spec.keys() & {"hostNetwork", "hostPID", "hostIPC"}
        for volume in spec["volumes"]:
            assert volume.keys() <= {"name", "emptyDir", "hostPath", "configMap"}
            assert volume.get("configMap") in (None, {"name": f"lazaret-worker-{name}"})
        containers = spec["initContainers"] + spec["containers"]
        assert [variable["name"] for one in containers for variable in one.get("env", [])] == [
            "LAZARET_JOIN_TOKEN"
        ]
        assert not any("envFrom" in one for one in containers)
    assert (
        workers["kata"]["spec"]["runtimeClassName"] == of_kind(chart, "RuntimeClass")[0]["metadata"]["name"]
    )


def test_by_default_nothing_is_privileged_and_hubs_are_restricted(render):
    hub, worker = (pod["spec"] for pod in pods(render()).values())
    assert hub["securityContext"]["runAsNonRoot"]
    assert hub["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert not any("hostPath" in volume for volume in hub["volumes"])
    least = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert all(one["securityContext"] == least for one in hub["initContainers"] + hub["containers"])
    security = worker["containers"][0]["securityContext"]
    assert worker["hostUsers"] is False and least.items() <= security.items() and "privileged" not in security


def test_the_budget_and_the_services_select_the_hubs(chart):
    [budget] = of_kind(chart, "PodDisruptionBudget")
    assert selected(chart, budget["spec"]["selector"]["matchLabels"]) == ["hub"]
    assert [selected(chart, one["spec"]["selector"]) for one in of_kind(chart, "Service")] == [["hub"]] * 2


def test_the_network_policies_open_only_what_is_needed(chart):
    def named(peer):
        if "namespaceSelector" in peer:
            return peer["namespaceSelector"]["matchLabels"].values()
        return (
            [peer["ipBlock"]["cidr"]]
            if "ipBlock" in peer
            else selected(chart, peer["podSelector"]["matchLabels"])
        )

    def opened(pod, way, peers):
        policies = [one["spec"] for one in of_kind(chart, "NetworkPolicy")]
        policies = [one for one in policies if pod in named(one) and way.title() in one["policyTypes"]]
        assert policies, "a pod that no policy selects is open"
        return {
            (name, port["port"])
            for rule in (rule for policy in policies for rule in policy.get(way, []))
            for port in rule.get("ports") or [{"port": "any"}]
            for name in [name for peer in rule.get(peers, []) for name in named(peer)] or ["anyone"]
        }

    inside = {("hub", 7421), ("kube-system", 53)}
    for pool in POOLS:
        assert (opened(pool, "ingress", "from"), opened(pool, "egress", "to")) == (set(), inside)
    assert opened("hub", "ingress", "from") == {("ingress", 7420)} | {(pod, 7421) for pod in ["hub", *POOLS]}
    assert opened("hub", "egress", "to") == inside | {
        ("10.0.8.0/24", 5432),
        ("0.0.0.0/0", "any"),
        ("2000::/3", "any"),
    }


def test_metrics_traces_and_the_console_are_off_until_asked_for_and_then_open_to_few(chart, render, tmp_path):
    assert not re.search("9464|7422|traces|format=json", str(chart))

    def opened(made):
        rules = made["NetworkPolicy", "lazaret-hub"]["spec"]["ingress"][2:]
        return {rule["ports"][0]["port"]: rule["from"] for rule in rules}

    peers = WATCHED["networkPolicy"]["metrics"]
    monitor = {"podMonitor": {"enabled": True, "labels": {"release": "watch"}}}
    guarded = render(**WATCHED | {"metrics": WATCHED["metrics"] | monitor})
    assert opened(guarded) == {9464: peers}
    [found], hub = of_kind(guarded, "PodMonitor"), pods(guarded)["hub"]
    assert found["metadata"]["labels"]["release"] == "watch"
    assert selected(guarded, found["spec"]["selector"]["matchLabels"]) == ["hub"]
    [endpoint] = found["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"] == {"credentials": {"name": "scrape", "key": "token"}}
    port = int(hub["metadata"]["annotations"]["prometheus.io/port"])
    assert {"name": endpoint["port"], "containerPort": port} in hub["spec"]["containers"][0]["ports"]
    selector = guarded["Service", "lazaret-console"]["spec"]["selector"]
    assert selector["statefulset.kubernetes.io/pod-name"] == "lazaret-hub-0"

    plain = render(
        metrics={"enabled": True},
        traces={"endpoint": "https://otlp.example.com"},
        console={"enabled": True, "publicUrl": "http://127.0.0.1:7422"},
        networkPolicy={"metrics": peers, "console": peers},
    )
    assert opened(plain) == {9464: peers, 7422: peers}
    for made in (guarded, plain):
        own = '\n[secrets.own]\nenv = "OWN"\n'
        text = config_maps(made)["lazaret-hub"]["lazaret.toml"]
        (tmp_path / "lazaret.toml").write_text(text + own)
        lazaret("policy", "check", cwd=tmp_path)


def test_the_charts_pods_run_tasks_follow_their_keys_and_answer_their_probes(render, site, database):
    chart = render(
        database={"url": f"postgres://lazaret@127.0.0.1:{database.port}/lazaret"},
        workers={"pools": {"kata": {"enabled": True}}},
        tlsSecret="tls",
        **WATCHED | {"traces": {}},
    )
    apart = site.folder("keys")
    (apart / "lazaret.toml").touch()
    lazaret("key", "list", cwd=apart)

    def keys():
        return {path.name: path.read_text() for path in (apart / ".lazaret/keys").iterdir()}

    secrets = {
        "lazaret-keys": keys(),
        "scrape": {"token": "for-prometheus\n"},
        "lazaret-database": {"password": PASSWORDS["LAZARET_DATABASE_PASSWORD"]},
    }
    certify = "openssl req -x509 -newkey ed25519 -noenc -subj /CN=hub -keyout tls.key -out tls.crt"
    printed(run(*certify.split(), cwd=apart))
    secrets["tls"] = {path.name: path.read_text() for path in apart.glob("tls.*")}
    domain = chart["Service", chart["StatefulSet", "lazaret-hub"]["spec"]["serviceName"]]["metadata"]
    domain, spec, hubs = f"{domain['name']}.{domain['namespace']}.svc", pods(chart)["hub"]["spec"], {}
    probes = {
        kind: spec["containers"][0][f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness")
    }
    for name in ("lazaret-hub-0", "lazaret-hub-1"):
        address = site.network.address(f"{name}.{domain}", domain)
        files = {key: at(address, text) for key, text in config_maps(chart)["lazaret-hub"].items()}
        scheme = spec["containers"][0]["readinessProbe"]["httpGet"]["scheme"].lower()
        hubs[f"{scheme}://{address}:7420"] = site.pod(name, spec, secrets | {"lazaret-hub": files})
    for url, hub in hubs.items():
        hub.wait_for(url + probes["readiness"])
    scraped = f"http://{address}:9464/metrics"
    hub.wait_for(scraped, 401)
    token = {"authorization": "Bearer for-prometheus"}
    assert "lazaret_store_up 1" in httpx.get(scraped, headers=token, trust_env=False).text
    assert hub.run("lazaret", "console").startswith("https://console.example.com/")
    page = f"https://{address}:7422/"
    assert httpx.get(page, headers={"host": "console.example.com"}, trust_env=False, verify=False).is_success

    def start_worker(pool, **token):
        objects = config_maps(chart) | ({"lazaret-join": token} if token else {})
        worker = site.pod(f"on-{pool}", pods(chart)[pool]["spec"], objects)
        worker.wait_until_at_work()
        assert [ask(hub, "words", "to be or not") for hub in hubs.values()] == ["4", "4"]
        assert worker.stop() == 0
        (worker.folder / "output").unlink()

    token = hub.run("lazaret", "worker", "token", "--uses", 2)
    start_worker("process", token=token)
    start_worker("kata", token=token)
    start_worker("process")
    assert len(json.loads(hub.run("lazaret", "worker", "list", "--json"))) == 2

    lazaret("key", "rotate", cwd=apart)
    for hub in hubs.values():
        project(hub.mounts["/run/lazaret/keys"][0], keys(), 0o440, hub.user)
    for url in hubs:
        listed = f"{url}/.well-known/jwks.json"
        eventually(lambda at=listed: len(httpx.get(at, trust_env=False, verify=False).json()["keys"]) == 2)
    (apart / "log").write_text(hub.run("lazaret", "log", "export"))
    lazaret("log", "verify", "log", "--hub", lazaret("key", "did", cwd=apart).stdout.strip(), cwd=apart)

    database.stop()
    for url, hub in hubs.items():
        hub.wait_for(url + probes["readiness"], 503)
        hub.wait_for(url + probes["liveness"])
    database.start()
    for url, hub in hubs.items():
        hub.wait_for(url + probes["readiness"])
