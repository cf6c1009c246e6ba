"""The tools that check `deploy/`, and a stand-in for the systems that would start it.

The stand-in gives a command the paths, user, capabilities and system calls that a unit or a
container names, on a read-only root. It has none of their cgroups, devices or networks.
"""

import contextlib
import ctypes
import errno
import functools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import httpx

from harness.hub import BINARY, CHECKOUT, eventually
from harness.installed import CACHE, python_environment

Json = dict[str, Any]
DEPLOY = CHECKOUT / "deploy"
CHART = DEPLOY / "helm/lazaret"
VALIDATOR = """\
attrs==26.1.0
importlib_resources==7.1.0
jsonschema==4.26.0
jsonschema-specifications==2025.9.1
kubernetes-validate==1.37.0
packaging==26.4
PyYAML==6.0.5
referencing==0.37.0
rpds-py==2026.9.1
typing_extensions==4.16.0
"""
# setpriv changes user under the filter, which systemd and runc do before it.
OF_SETPRIV = {"capset", "setgroups", "setresgid", "setresuid"}
PR_SET_MDWE = 65


def run(*command: object, stdin: str = "", **options: Any) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=120, **options)


def printed(done: subprocess.CompletedProcess[str]) -> str:
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def conda_program(environment: str, package: str, name: str) -> Path | None:
    script = 'source interop-tests/setup.sh; conda_environment "$@"'
    subprocess.run(["bash", "-euc", script, "-", environment, package], cwd=CHECKOUT, check=True)
    path = CACHE / environment / "bin" / name
    return path if path.exists() else None


@functools.cache
def validator() -> Path:
    """The programs of an environment that has Kubernetes' schemas, and reads YAML."""
    with tempfile.NamedTemporaryFile("w") as pins:
        print(VALIDATOR, end="", file=pins, flush=True)
        return python_environment("kubernetes", Path(pins.name)) / "bin"


def documents(text: str) -> list[Json]:
    script = "import json, sys, yaml; json.dump(list(yaml.safe_load_all(sys.stdin)), sys.stdout)"
    return [one for one in json.loads(printed(run(validator() / "python", "-c", script, stdin=text))) if one]


def service(*files: Path) -> dict[str, list[str]]:
    """Each value of each directive, in order."""
    directives: dict[str, list[str]] = {}
    for file in files:
        for key, value in re.findall(r"^(\w+)=(.*)$", file.read_text(), re.MULTILINE):
            directives.setdefault(key, []).append(value)
    return directives


@functools.cache
def systemd_calls(name: str) -> frozenset[str]:
    if not name.startswith("@"):
        return frozenset([name])
    lines = printed(run("systemd-analyze", "syscall-filter", name)).splitlines()[1:]
    return frozenset().union(*(systemd_calls(line.strip()) for line in lines if line and "#" not in line))


def allowed_by_unit(filters: Iterable[str]) -> set[str]:
    allowed: set[str] = set()
    for line in filters:
        named = set().union(*map(systemd_calls, line.lstrip("~").split()))
        allowed = allowed - named if line.startswith("~") else allowed | named
    return allowed


def allowed_by_profile(path: Path) -> set[str]:
    return {name for rule in json.loads(path.read_text())["syscalls"] for name in rule["names"]}


def write_filter(allowed: set[str], file: IO[bytes]) -> None:
    allow, refuse = 0x7FFF0000, 0x50000 | errno.ENOSYS
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(refuse))
    for name in allowed | OF_SETPRIV:
        if (number := library.seccomp_syscall_resolve_name(name.encode())) >= 0:
            assert library.seccomp_rule_add(context, allow, number, 0) == 0
    assert library.seccomp_export_bpf(context, file.fileno()) == 0
    library.seccomp_release(context)
    file.seek(0)


def project(volume: Path, files: dict[str, str], mode: int, group: int = 0) -> Path:
    """Writes or replaces a ConfigMap's or a Secret's volume as the kubelet does, through `..data`."""
    volume.mkdir(parents=True, exist_ok=True)
    edition = volume / f"..{os.urandom(4).hex()}"
    for name, text in files.items():
        (edition / name).parent.mkdir(parents=True, exist_ok=True)
        (edition / name).write_text(text)
        (edition / name).chmod(mode)
        os.chown(edition / name, 0, group)
    (volume / "..new").symlink_to(edition.name)
    (volume / "..new").replace(volume / "..data")
    for top in {name.split("/")[0] for name in files}:
        if not (volume / top).is_symlink():
            (volume / top).symlink_to(f"..data/{top}")
    return volume


class Network:
    """Names for addresses on loopback, so that each hub can keep the usual ports."""

    def __init__(self, folder: Path) -> None:
        self.hosts, self.prefix = folder / "hosts", f"127.{random.randint(1, 254)}.{random.randint(1, 254)}"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.count = 0

    def address(self, *names: str, at: str = "") -> str:
        self.count += 1
        at = at or f"{self.prefix}.{self.count}"
        with self.hosts.open("a") as hosts:
            hosts.writelines(f"{at} {name}\n" for name in names)
        return at


@dataclass
class Box:
    """`mounts` gives each path its source, and whether it can be written to."""

    folder: Path
    network: Network
    user: int
    workdir: str
    mounts: dict[str, tuple[Path, bool]]
    env: dict[str, str] = field(default_factory=dict)
    capabilities: Sequence[str] = ()
    calls: set[str] | None = None
    deny_write_execute: bool = False
    hostname: str = "box"
    process: subprocess.Popen[bytes] | None = None
    pid: int = 0

    def _spawn(self, command: Sequence[object], **options: Any) -> tuple[subprocess.Popen[bytes], int]:
        words: list[object] = [shutil.which("bwrap"), "--unshare-uts", "--hostname", self.hostname]
        for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl"):
            words += ["--dir", Path(path).parent, "--ro-bind-try", path, path]
        words += ["--dev", "/dev", "--bind", "/proc", "/proc", "--tmpfs", "/usr/local/bin"]
        own = {"/usr/local/bin/lazaret": (BINARY, False), "/etc/hosts": (self.network.hosts, False)}
        for path, (source, is_writable) in sorted((own | self.mounts).items()):
            words += ["--dir", Path(path).parent, "--bind" if is_writable else "--ro-bind", source, path]
        kept = "".join(f",+{name.lower().removeprefix('cap_')}" for name in self.capabilities)
        as_user = [f"--reuid={self.user}", f"--regid={self.user}", "--clear-groups", "--inh-caps=-all"]

        def harden() -> None:
            if self.deny_write_execute:
                ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (1, 0, 0, 0)))

        with tempfile.TemporaryFile() as program:
            told, telling = os.pipe()
            if self.calls is not None:
                write_filter(self.calls, program)
                words += ["--seccomp", program.fileno()]
            words += ["--info-fd", telling, "--remount-ro", "/", "--chdir", self.workdir]
            words += ["setpriv", *as_user, f"--bounding-set=-all{kept}", *command]
            process = subprocess.Popen(
                [str(word) for word in words],
                env={"PATH": "/usr/local/bin:/usr/bin:/bin", **self.env},
                pass_fds=[telling, *([program.fileno()] if self.calls is not None else [])],
                preexec_fn=harden,
                **options,
            )
        os.close(telling)
        with open(told) as info:
            return process, json.load(info)["child-pid"]

    def run(self, *command: object, status: int = 0) -> str:
        """Its standard output, or if it is meant to fail its standard error."""
        process, _ = self._spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=60)
        assert process.returncode == status, f"{command} exited {process.returncode}: {errors.decode()}"
        return (errors if status else output).decode()

    def start(self, *command: object) -> "Box":
        with (self.folder / "output").open("a") as output:
            self.process, self.pid = self._spawn(command, stdout=output, stderr=output)
        return self

    def output(self) -> str:
        return (self.folder / "output").read_text()

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def wait_for(self, url: str, status: int = 200) -> None:
        def answers() -> bool:
            assert self.is_running(), self.output()
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(url, trust_env=False, verify=False).status_code == status
            return False

        eventually(answers)

    def wait_until_at_work(self) -> None:
        eventually(lambda: not self.is_running() or "is at work" in self.output())
        assert self.is_running(), self.output()

    def stop(self) -> int | None:
        """At once: the second signal cuts the drain short."""
        if self.is_running():
            os.kill(self.pid, signal.SIGTERM)
            os.kill(self.pid, signal.SIGINT)
        return self.process.wait(60) if self.process else None


class Site:
    """Makes boxes, and stops them at the end."""

    def __init__(self, folder: Path) -> None:
        self.top, self.network = folder, Network(folder)
        self.boxes: list[Box] = []

    def __enter__(self) -> "Site":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as stack:
            for box in self.boxes:
                stack.callback(box.stop)

    def folder(self, name: str, mode: int = 0o755, user: int = 0, group: int = 0) -> Path:
        """One that exists is left as it is."""
        if not (path := self.top / name).exists():
            path.mkdir(parents=True)
            os.chown(path, user, group)
            path.chmod(mode)
        return path

    def box(self, name: str, *fields: Any, **more: Any) -> Box:
        self.boxes.append(Box(self.folder(name), self.network, *fields, **more))
        return self.boxes[-1]

    def unit(self, name: str, directives: dict[str, list[str]], config: str, env: dict[str, str]) -> Box:
        """Starts a service on this configuration."""
        user = 0 if directives["User"][-1] == "root" else 60000 + len(self.boxes)
        prepare, workdir = directives["ExecStartPre"][0].split(), directives["WorkingDirectory"][0]
        written = self.folder(f"{name}/etc") / "lazaret.toml"
        written.write_text(config)
        mounts = {prepare[-2]: (written, False), "/tmp": (self.folder(f"{name}/tmp", 0o1777), True)}
        for state in directives["StateDirectory"]:
            mounts[f"/var/lib/{state}"] = (self.folder(f"{name}/{state}", 0o700, user, user), True)
        box = self.box(
            name, user, workdir, mounts, env, calls=allowed_by_unit(directives["SystemCallFilter"])
        )
        box.capabilities = " ".join(directives["CapabilityBoundingSet"]).split()
        box.deny_write_execute = "MemoryDenyWriteExecute" in directives
        box.run(*prepare)
        return box.start(*directives["ExecStart"][0].split())

    def pod(self, name: str, spec: Json, objects: dict[str, dict[str, str]]) -> Box:
        """Runs a pod's init containers and starts its main one. `objects` has ConfigMaps and Secrets."""
        of_pod, sources = spec.get("securityContext", {}), {}
        group = of_pod.get("fsGroup", 0)
        for volume in spec["volumes"]:
            place = f"{name}/{volume['name']}"
            if "hostPath" in volume:
                source = self.folder(f"{name}/node{volume['hostPath']['path']}")
            elif "emptyDir" in volume:
                source = self.folder(place, 0o777)
            else:
                shown = volume.get("configMap") or volume["secret"]
                files = objects[shown.get("name") or shown["secretName"]]
                files = {item["path"]: files[item["key"]] for item in shown.get("items", [])} or files
                source = project(self.top / place, files, shown.get("defaultMode", 0o644), group)
            sources[volume["name"]] = source

        def box_of(container: Json) -> Box:
            security, mounts = of_pod | container["securityContext"], {}
            env: dict[str, str] = {}
            for mount in container["volumeMounts"]:
                claimed = sources.get(mount["name"]) or self.folder(f"{name}/claim", 0o2775, 0, group)
                mounts[mount["mountPath"]] = (claimed, not mount.get("readOnly"))
            for variable in container.get("env", []):
                match variable:
                    case {"value": str(value)}:
                        env[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda it: env[it[1]], value)
                    case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                        env[variable["name"]] = name
                    case {"valueFrom": {"secretKeyRef": secret}}:
                        if secret["name"] in objects or not secret.get("optional"):
                            env[variable["name"]] = objects[secret["name"]][secret["key"]]
            box = self.box(name, security["runAsUser"], container["workingDir"], mounts, env, hostname=name)
            box.capabilities = (
                ["all"] if security.get("privileged") else security["capabilities"].get("add", [])
            )
            if profile := security.get("seccompProfile", {}).get("localhostProfile"):
                box.calls = allowed_by_profile(self.top / name / "node/var/lib/kubelet/seccomp" / profile)
            return box

        for container in spec["initContainers"]:
            box_of(container).run(*container["command"])
        [container] = spec["containers"]
        return box_of(container).start("lazaret", *container["args"])
