"""Each way of installing, on a throwaway copy of this machine that has no checkout and no cargo."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness.hub import BINARY, CHECKOUT
from harness.installed import CACHE, unpack

pytestmark = pytest.mark.own_store
PROFILE = "/etc/apparmor.d/lazaret"
DISABLED = "/etc/apparmor.d/disable/lazaret"
UNITS = ["lazaret-hub.service", "lazaret-worker.service", "lazaret.service"]
BUILT_FROM = [
    CHECKOUT,
    CACHE,
    Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo"),
    Path(os.environ.get("CARGO_TARGET_DIR") or CHECKOUT / "target"),
]


def run(*command, status=0, **options):
    """Its standard output, or if it is meant to fail its standard error."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == status, f"{command} exited {done.returncode}: {done.stdout}{done.stderr}"
    return done.stderr if status else done.stdout


class Release:
    def __init__(self, binary, folder, *options, **how):
        run(CHECKOUT / "deploy/package", "--binary", binary, *options, folder, **how)
        self.sums = (folder / "SHA256SUMS").read_text()
        (self.archive,), (self.deb,) = folder.glob("*.tar.gz"), folder.glob("*.deb")


class Machine:
    """Overlays on /usr, /etc and /var, and folders of its own for /sys and /run, so that nothing
    done in it reaches this machine's files, AppArmor or systemd."""

    def __init__(self, folder):
        self.folder, self.mounts = folder, []
        for top in "usr", "etc", "var":
            layers = [folder / top, folder / f"{top}.work"]
            for layer in layers:
                layer.mkdir()
            self.mounts += ["--overlay-src", f"/{top}", "--overlay", *layers, f"/{top}"]
        for top in map(Path, ("/bin", "/sbin", "/lib", "/lib64")):
            self.mounts += ["--symlink", top.readlink(), top] if top.is_symlink() else []
        for top in "run", "sys", "home":
            (folder / top).mkdir()
            self.mounts += ["--bind", folder / top, f"/{top}"]
        # An inner one first, or its mount point would show in the outer.
        for path in sorted(BUILT_FROM, reverse=True):
            self.mounts += ["--tmpfs", path] if path.parts[1] in ("usr", "var") and path.exists() else []
        self.mounts += ["--dev", "/dev", "--bind", "/proc", "/proc", "--perms", "1777", "--tmpfs", "/tmp"]
        (folder / "home/user").mkdir()
        os.chown(folder / "home/user", 65534, 65534)

    def run(self, *command, given=None, status=0):
        """Runs as root, with the file `given` at /given."""
        mounts = [*self.mounts, *(["--ro-bind", given, "/given"] if given else []), "--chdir", "/home/user"]
        environment = {"PATH": "/usr/local/sbin:/usr/sbin:/usr/bin", "HOME": "/home/user"}
        return run(
            shutil.which("bwrap"), "--die-with-parent", *mounts, *command, env=environment, status=status
        )

    def as_user(self, *command, **options):
        user = ["--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=-all", "--no-new-privs"]
        return self.run("setpriv", *user, *command, **options)

    def sh(self, script, **options):
        return self.run("sh", "-ec", script, **options)

    def install(self, deb):
        return self.run("dpkg", "--force-confold", "--install", "/given", given=deb)

    def has(self, *paths):
        found = self.run(
            "sh", "-c", 'for it; do [ ! -e "$it" -a ! -L "$it" ] || echo "$it"; done', "-", *paths
        )
        return found.splitlines()

    def stand_in(self, program, status=0):
        """Replaces a program with one that only notes how it is called."""
        script = f"#!/bin/sh\necho {program} $* >>/run/calls\nexit {status}\n"
        self.run(
            "sh", "-ec", 'printf %s "$1" >"$2"; chmod +x "$2"', "-", script, f"/usr/local/sbin/{program}"
        )

    def calls(self):
        """Those since it was last asked."""
        return self.sh("touch /run/calls; cat /run/calls; rm /run/calls").splitlines()

    def runs_the_demo(self, binary):
        assert self.has(*(it for path in BUILT_FROM for it in path.glob("*"))) == []
        shown = self.as_user(binary, "demo")
        for step in "in a sandbox", "credential_required", "shipped", "verified 1 hop":
            assert step in shown

    def runs_the_demo_from(self, archive):
        self.as_user("tar", "-xf", "/given", given=archive)
        self.runs_the_demo(f"./{archive.name.removesuffix('.tar.gz')}/lazaret")


@pytest.fixture(scope="module")
def packaging(needs):
    needs(shutil.which("dpkg-shlibdeps"), "dpkg-dev")


@pytest.fixture
def machine(needs, tmp_path_factory):
    needs(os.geteuid() == 0 and shutil.which("bwrap") and shutil.which("setpriv"), "root, bwrap and setpriv")
    needs("--overlay" in run("bwrap", "--help"), "bubblewrap 0.11")
    machine = Machine(tmp_path_factory.mktemp("machine"))
    # Whatever this machine has of them, that one starts without. Slim images also drop documentation.
    machine.sh("rm -rf /etc/apparmor.d /etc/dpkg/dpkg.cfg.d /etc/lazaret /var/lib/lazaret")
    yield machine
    shutil.rmtree(machine.folder)


@pytest.fixture(scope="module")
def release(packaging, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    yield Release(BINARY, folder, "--fast")
    shutil.rmtree(folder)


def compiled(path, says, *options):
    source = f'#include <stdio.h>\nint main(void) {{ puts("{says}"); }}'
    run("cc", "-o", path, "-xc", "-", "-xnone", *options, input=source)
    return path


@pytest.fixture(scope="module")
def small(packaging, tmp_path_factory):
    """A release of a later version, whose program only prints that version, and so packs at once."""
    folder = tmp_path_factory.mktemp("small")
    release = Release(compiled(folder / "lazaret", "lazaret 99.0.0-rc.1"), folder)
    release.binary = folder / "lazaret"
    return release


def test_the_archive_runs_the_demo(release, machine):
    machine.runs_the_demo_from(release.archive)


def test_the_package_runs_the_demo_and_is_upgraded_and_removed(release, small, machine):
    machine.install(release.deb)
    machine.runs_the_demo("lazaret")
    assert machine.sh("dpkg --verify lazaret") == ""
    assert machine.sh(f"cat {PROFILE}") == machine.as_user("lazaret", "doctor", "--print", "apparmor")
    started = machine.sh("cd /usr/lib/systemd/system; grep -h ^ExecStart= " + " ".join(UNITS))
    assert [line.split()[0] for line in started.splitlines()] == ["ExecStart=/usr/bin/lazaret"] * 3
    assert machine.sh("find /etc/systemd -name 'lazaret*'") == ""
    complete = "source /usr/share/bash-completion/completions/lazaret; complete -p lazaret"
    assert "-F" in machine.as_user("bash", "-ec", complete)

    kept = ["/var/lib/lazaret/hub/.lazaret/keys", "/etc/lazaret/hub"]
    enabled = "/etc/systemd/system/multi-user.target.wants/lazaret.service"
    machine.run("install", "-d", "-o", "lazaret", *kept)
    machine.sh(f"systemctl --root=/ enable lazaret; echo '# Edited.' >>{PROFILE}")
    machine.install(small.deb)
    assert machine.sh("lazaret --version") == "lazaret 99.0.0-rc.1\n"
    assert machine.sh(f"tail -n 1 {PROFILE}") == "# Edited.\n"

    machine.sh("dpkg --remove lazaret")
    assert machine.has("/usr/bin/lazaret", PROFILE, enabled, *kept) == [PROFILE, enabled, *kept]
    machine.sh("dpkg --purge lazaret")
    assert machine.has(PROFILE, DISABLED, enabled, "/usr/share/doc/lazaret", *kept) == kept
    machine.sh("id lazaret; id lazaret-worker")


def test_the_package_depends_on_what_the_binary_links(release):
    depends = run("dpkg-deb", "--field", release.deb, "Depends")
    assert re.findall(r"(\S+) \(>= ", depends) == ["libc6", "libgcc-s1"]


def test_a_release_is_the_same_whoever_makes_it_and_when(small, tmp_path):
    environment = os.environ | {"TZ": "Asia/Tokyo", "TMPDIR": str(tmp_path)}
    again = Release(small.binary, tmp_path / "für später", umask=0o077, cwd="/", env=environment)
    assert again.sums == small.sums
    files = again.archive, again.deb
    assert again.sums == "".join(
        f"{hashlib.sha256(it.read_bytes()).hexdigest()}  {it.name}\n" for it in files
    )
    assert run("dpkg-deb", "--field", again.deb, "Version") == "99.0.0~rc.1\n"
    with tarfile.open(again.archive) as archive:
        assert {(it.uid, it.mode) for it in archive} == {(0, 0o644), (0, 0o755)}
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "docs/install.md", "completions/_lazaret", "deploy/apparmor/lazaret"} <= names
    assert {f"deploy/systemd/{unit}" for unit in UNITS} <= names


def test_without_a_binary_it_packs_the_one_that_cargo_reports(small, tmp_path):
    built = [{"executable": None}, {"executable": str(small.binary), "fresh": True}, {"success": True}]
    lines = "\n".join(json.dumps(message, separators=(",", ":")) for message in built)
    (tmp_path / "cargo").write_text(f"#!/bin/sh\necho '{lines}'\n")
    (tmp_path / "cargo").chmod(0o755)
    run(CHECKOUT / "deploy/package", tmp_path, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert (tmp_path / "SHA256SUMS").read_text() == small.sums


def test_a_wrong_call_packages_nothing(packaging, tmp_path):
    package, out = CHECKOUT / "deploy/package", tmp_path / "out"
    for wrong in [], ["--binary"], ["--other", out], [out, out]:
        assert "usage" in run(package, *wrong, status=2)
    assert "not an executable" in run(package, "--binary", tmp_path / "missing", out, status=1)
    assert "not Lazaret" in run(package, "--binary", shutil.which("tar"), out, status=1)
    assert list(out.glob("*")) == []


def test_services_are_stopped_by_removal_and_by_nothing_else(small, machine):
    machine.sh("mkdir -p /run/systemd/system")
    machine.stand_in("systemctl")
    machine.stand_in("deb-systemd-invoke")
    for _ in "install", "upgrade":
        machine.install(small.deb)
        assert set(machine.calls()) == {"systemctl daemon-reload"}
    machine.sh("dpkg --remove lazaret")
    assert sorted(machine.calls()[0].removeprefix("deb-systemd-invoke stop ").split()) == UNITS


@pytest.fixture
def apparmor_4(tmp_path):
    """A package with the file by which AppArmor 4 is known, as a conffile like the real one."""
    root = tmp_path / "apparmor"
    control = (
        "Package: apparmor-stand-in\nVersion: 4\nArchitecture: all\nMaintainer: Tests\nDescription: None\n"
    )
    abi = "etc/apparmor.d/abi/4.0"
    for name, content in {"DEBIAN/control": control, "DEBIAN/conffiles": f"/{abi}\n", abi: ""}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    run("dpkg-deb", "--build", root)
    return root.with_suffix(".deb")


def test_the_profile_is_loaded_once_apparmor_can_read_it(small, machine, apparmor_4):
    load = f"apparmor_parser --replace --skip-cache {PROFILE}"
    kernel = machine.folder / "sys/kernel/security/apparmor"
    kernel.mkdir(parents=True)
    machine.stand_in("apparmor_parser")
    machine.install(small.deb)
    assert (machine.calls(), machine.has(DISABLED)) == ([], [DISABLED])
    machine.install(apparmor_4)
    assert (machine.calls(), machine.has(DISABLED)) == ([load], [])

    machine.stand_in("apparmor_parser", status=1)
    machine.install(small.deb)
    assert machine.calls() == [load]

    machine.sh(f"ln -s {PROFILE} {DISABLED}")
    machine.install(small.deb)
    assert (machine.calls(), machine.has(DISABLED)) == ([], [DISABLED])

    (kernel / "profiles").write_text("lazaret (unconfined)\n")
    machine.sh("dpkg --remove lazaret")
    assert (kernel / ".remove").read_text() == "lazaret"


@pytest.mark.parametrize("suite", ["unstable", None])
def test_a_real_parser_compiles_the_profile_or_is_too_old_and_passes_over_it(small, machine, suite):
    name = f"apparmor-{suite or 'own'}"
    unpack(*(["--suite", suite] if suite else []), name, "apparmor")
    machine.sh(
        "mkdir /etc/apparmor.d; cp -r /given/abi /given/tunables /etc/apparmor.d",
        given=CACHE / name / "etc/apparmor.d",
    )
    machine.install(small.deb)
    base = machine.folder / "etc/apparmor.d"
    parser = [CACHE / name / "bin/apparmor_parser", "--config-file=/dev/null", "--base", base]
    parser += ["--skip-kernel-load", "--skip-cache"]
    run(*parser, base / "lazaret")
    is_new = suite or (base / "abi/4.0").exists()
    assert run(*parser, "--names", base / "lazaret") == ("lazaret\n" if is_new else "")


def test_the_check_of_libraries_names_one_outside_the_c_library(tmp_path):
    compiled(tmp_path / "libssl.so", "", "-shared", "-fPIC")
    binary = compiled(tmp_path / "program", "", f"-L{tmp_path}", "-Wl,--no-as-needed", "-lssl")
    assert "libssl.so" in run(CHECKOUT / "interop-tests/portable", "libraries", binary, status=1)


@pytest.mark.long
@pytest.mark.timeout(5400)
def test_cargo_installs_the_last_commit_and_that_binary_is_released(packaging, machine, tmp_path):
    # From outside the checkout, where cargo would read .cargo/config.toml. The package must be
    # named, since the workspace has other programs and `default-members` is not consulted.
    install = ["cargo", "install", "--locked", "--git", CHECKOUT.as_uri(), "lazaret", "--root", tmp_path]
    run(*install, cwd=tmp_path, env=os.environ | {"LIBSQLITE3_FLAGS": "-DHAVE_FDATASYNC"})
    assert os.listdir(tmp_path / "bin") == ["lazaret"]
    binary = tmp_path / "bin/lazaret"
    run(CHECKOUT / "interop-tests/portable", "libraries", binary)
    machine.as_user("install", "-D", "/given", ".cargo/bin/lazaret", given=binary)
    machine.runs_the_demo(".cargo/bin/lazaret")

    release = Release(binary, tmp_path / "release")
    machine.runs_the_demo_from(release.archive)
    machine.install(release.deb)
    machine.runs_the_demo("lazaret")
