"""Confidential VMs in a real QEMU, whose host the tests play: what gets work, and what gets nothing."""

import base64
import hashlib
import json
import os
import time

import pytest

from harness.confidential import HARDWARE, PLATFORMS, Host, qemu, table
from harness.governed import settled
from harness.images import Layout, agent, layer
from harness.keeper import Sandboxes, Tier, prepared, said
from harness.partner import cause, output, state
from harness.upstream import Upstream

pytestmark = pytest.mark.timeout(900)
GUEST = "urn:lazaret:guest:v1"
MARK = b"a block that no task has read yet"
SMALL = 'tier = "confidential"\npool = 0\nlimits.memory = "64MiB"\nlimits.timeout = "3m"'


class World:
    def __init__(self, platform, new_hub, host, api, image):
        self.platform, self.host, self.api = platform, host, api
        more = f"""command = ["sh"]\n{SMALL}\nenv.API = "{api.url}"\negress = ["GET {api.url}/*"]
secrets.TOKEN = {{ secret = "s", hosts = ["{api.url}"] }}"""
        self.hub = new_hub(
            f'allow_private = ["{api.address}"]{agent(image, more)}{table(platform, host.program)}'
        )
        self.hub.start().cli("secret", "set", "s", stdin="hunter2")
        self.alice = self.hub.admit("a")

    def start(self, text, tamper=lambda _: None):
        self.host.tamper = tamper
        return self.alice.send("a", text, wait=False)

    def finish(self, task):
        task = settled(self.alice, task)
        launch = self.host.launches[-1]
        assert launch.ended.wait(60)
        return task, launch

    def refuses(self, tamper, told=""):
        """Checks that the VM gets nothing at all, and that the operator is told."""
        before = len(self.hub.stderr())
        task, launch = self.finish(self.start("echo $TOKEN", tamper))
        assert (state(task), cause(task)[0]) == ("FAILED", "sandbox_not_attested"), self.hub.stderr()
        assert launch.challenge and launch.from_hub == b""
        assert GUEST not in task["metadata"] and not self.hub.log(kind="sandbox", task=task["id"])
        self.hub.once_said(told, after=before)

    def rejects(self, tamper):
        """The same for a VM that gives evidence. Returns the reasons in the log."""
        self.refuses(tamper)
        entry = self.hub.log(kind="guest_appraisal")[-1]
        assert entry["verdict"] == "reject"
        return entry["reasons"]


@pytest.fixture(scope="module", params=PLATFORMS)
def world(request, module_hub, tmp_path_factory, needs):
    needs(qemu().exists(), "the QEMU that interop-tests/run unpacks")
    layout, host = Layout(tmp_path_factory.mktemp("image")), Host(tmp_path_factory.mktemp("host"))
    layout.image(layer({"unread": bytes(1 << 20) + MARK + bytes(1 << 20)}))
    with Upstream() as api:
        world = World(request.param, module_hub, host, api, layout.folder)
        yield world
        world.hub.stop()
    host.close()


def rewrite(launch, name, change):
    """Changes a file or the command line. For SEV-SNP, QEMU would give the firmware its new hash."""
    if name == "command line":
        old, new = (
            text.encode() + b"\0" for text in (launch.value("-append"), change(launch.value("-append")))
        )
        launch.replace(old[:-1].decode(), new[:-1].decode())
    else:
        old = (launch.folder / name).read_bytes()
        (launch.folder / name).write_bytes(new := change(old))
    if (hashes := launch.folder / "hashes").exists():
        hashes.write_bytes(hashes.read_bytes().replace(*(hashlib.sha256(one).digest() for one in (old, new))))


def corrupt(launch):
    with (launch.folder / "image").open("r+b") as disk:
        disk.seek(disk.read().index(MARK))
        disk.write(b"A")


def test_a_task_runs_after_attestation_and_its_host_sees_none_of_it(world):
    hub, words = world.hub, f"words{os.urandom(8).hex()}"
    script = f'echo {words} $TOKEN; wget -qO /dev/null --header "Authorization: $TOKEN" $API/{words}'
    task, launch = world.finish(world.start(script))
    assert state(task) == "COMPLETED", (task["status"], hub.stderr())
    echoed, handle = output(task).split()
    assert echoed == words and world.api.seen[-1].headers["authorization"] == "hunter2"

    recording = launch.challenge + launch.proof + launch.from_hub + launch.from_guest
    assert len(launch.from_hub) > len(script) and launch.from_guest
    for secret in (words, handle, "hunter2", "CERTIFICATE", "TOKEN"):
        assert secret.encode() not in recording + " ".join(launch.arguments).encode()

    proved, [bound] = task["metadata"][GUEST], hub.log(kind="sandbox", task=task["id"])
    [appraisal] = hub.log(kind="guest_appraisal", hash=bound["appraisal"])
    assert (proved["entry"], proved["sandbox"]) == (appraisal["hash"], bound["sandbox"])
    assert (appraisal["verdict"], bound["tier"]) == ("accept", "confidential")
    labels = [one.get("simulated", False) for one in (proved, bound, appraisal, hub.log(kind="outcome")[-1])]
    assert labels == [not HARDWARE] * 4

    # The partner's own check, against a guest that it has built for itself.
    policy = hub.write("policy.toml", hub.cli("image", "build", "a").stdout)

    def check(task, did=hub.did, policy=policy, status=0):
        file = hub.write("task.json", json.dumps(task))
        return hub.cli("attest", "guest", file, "--hub", did, "--policy", policy, status=status)

    if HARDWARE == "snp":
        hub.write("policy.toml", policy.read_text() + "[snp]\nallow_missing_floor = true\n")
    assert proved["measurement"] in check(task).stdout
    assert "binding_mismatch" in check(task, world.alice.did, status=1).stderr
    other = hub.write("other.toml", policy.read_text().replace(proved["measurement"], "0" * 96))
    assert "measurement_mismatch" in check(task, policy=other, status=1).stderr
    assert "launch_identity" in check({"metadata": {GUEST: {**proved, "keys": ""}}}, status=1).stderr
    assert "no_evidence" in check({"metadata": {}}, status=1).stderr


def test_another_kernel_or_command_line_gets_nothing(world):
    def kernel(launch):
        # In its real-mode code, which firmware does not run.
        rewrite(launch, "linux", lambda image: image[:0x1800] + bytes([image[0x1800] ^ 1]) + image[0x1801:])

    def command_line(launch):
        rewrite(launch, "command line", lambda text: text.replace("sysrq=0", "sysrq=1"))

    assert world.rejects(kernel) == world.rejects(command_line) == ["measurement_mismatch"]


def test_a_vm_that_is_open_to_debugging_gets_nothing(world):
    real = {"snp": ("policy=0x30000", "policy=0xb0000"), "tdx": ('"id":"tee"', '"id":"tee","attributes":1')}
    change = real[world.platform] if HARDWARE else ("debug,string=off", "debug,string=on")
    assert any("debug" in reason for reason in world.rejects(lambda launch: launch.replace(*change)))


def test_a_vm_obeys_only_the_hub_that_its_launch_names(world):
    hash_of, mine = hashlib.sha256 if world.platform == "snp" else hashlib.sha384, os.urandom(32)
    written = (lambda name: base64.b64encode(name).decode()) if HARDWARE else bytes.hex
    first = world.host.launches[0]
    named = " ".join(first.arguments)
    windows = (first.challenge[at : at + 32] for at in range(len(first.challenge)))
    key = next(one for one in windows if written(hash_of(one).digest()) in named)

    def speak_with_my_key(launch):
        launch.change_challenge = lambda frame: frame.replace(key, mine)

    def launch_for_my_key(launch):
        speak_with_my_key(launch)
        launch.replace(*(written(hash_of(one).digest()) for one in (key, mine)))

    world.refuses(speak_with_my_key, "launched for another hub's key")
    assert world.rejects(launch_for_my_key) == ["launch_identity"]


@pytest.mark.parametrize("world", PLATFORMS[:1], indirect=True)
class TestOnOnePlatform:
    def test_a_replayed_report_or_a_swapped_key_gets_nothing(self, world):
        def replay(launch):
            launch.change_proof = lambda _: world.host.launches[0].proof

        def swap(launch):
            launch.change_proof = lambda proof: proof[:1] + os.urandom(32) + proof[33:]

        assert world.rejects(replay) == world.rejects(swap) == ["binding_mismatch"]

    def test_the_hosts_acpi_code_never_runs(self, world):
        # Writes to port 0xf4 as soon as it is loaded, at which QEMU exits.
        aml = b"\x5b\x80DBGX\x01\x0a\xf4\x01\x5b\x81\x0bDBGX\x01EXIT\x08\x70\x01EXIT"

        def inject(launch):
            (launch.folder / "aml").write_bytes(aml)
            launch.arguments += ["-acpitable", f"sig=SSDT,data={launch.folder}/aml"]
            launch.arguments += ["-device", "isa-debug-exit,iobase=0xf4"]

        def let_it_run(launch):
            inject(launch)
            rewrite(launch, "command line", lambda text: text.replace("initcall_blacklist=acpi_init", "x"))

        if world.platform != "snp":
            pytest.skip("SKIPPED: TDX measures its tables instead")
        assert output(world.finish(world.start("echo ran", inject))[0]) == "ran\n"
        task, launch = world.finish(world.start("echo ran", let_it_run))
        assert (state(task), launch.proof) == ("FAILED", b"")

    def test_one_changed_block_gets_nothing_and_a_later_one_stops_the_vm(self, world):
        world.refuses(corrupt, "the disk `image` is not the one that was measured")

        task = world.start("wget -qO /dev/null $API/gate; cat /unread >/dev/null; echo went on")
        while not (world.api.seen and world.api.seen[-1].path == "/gate"):
            assert state(world.alice.result("a", "GetTask", id=task["id"])) in ("SUBMITTED", "WORKING")
            time.sleep(0.2)
        corrupt(world.host.launches[-1])
        world.api.open.set()
        task, _ = world.finish(task)
        assert (state(task), output(task)) == ("FAILED", "")


def test_a_server_waits_in_its_vm_which_nobody_can_enter_or_save(new_hub, needs):
    needs(qemu().exists(), "the QEMU that interop-tests/run unpacks")
    limits = 'limits = { memory = "128MiB", timeout = "5m", suspend = "1ms" }'
    more = f'image = "{prepared()}/image"\n{limits}'
    hub = new_hub(Tier("confidential").keeper(more=more) + table(PLATFORMS[0])).start()
    alice, sandbox = hub.admit("a"), Sandboxes(hub)
    task = settled(alice, alice.send("a", "echo 1 > /tmp/f", wait=False))
    name = sandbox.of(task)
    assert task["metadata"][GUEST]["sandbox"] == name
    for words in (
        ["exec", name, "--", "true"],
        ["copy", f"{name}:/tmp/f", "f"],
        ["copy", "lazaret.toml", f"{name}:/tmp"],
        *([verb, name] for verb in ("checkpoint", "pause", "fork", "archive", "diff")),
        ["spawn", "a"],
    ):
        assert sandbox.refusal(*words) == "sandbox_confidential", words
    assert said(alice.send("a", "cat /tmp/f", taskId=task["id"]))["out"] == "1\n"
    assert (sandbox.state(name), sandbox.on_disk()) == ("running", [])

    hub.stop()
    assert sandbox.on_disk() == [] and "ERROR" not in hub.stderr()


def test_a_real_gpu_attests_with_its_vm(new_hub):
    config = table(HARDWARE or "snp", whole=True)
    if "[agents.gpu]" not in config:
        pytest.skip("SKIPPED: this test needs a real GPU, and an agent for it: see tiers/on-hardware")
    task = json.loads(new_hub(config).cli("run", "gpu", "nvidia-smi -L", "--json").stdout)
    assert "GPU 0" in output(task) and task["metadata"][GUEST]["evidence"]["gpus"]


def test_a_layer_that_another_tier_has_made_is_never_measured(new_hub, tmp_path, needs):
    needs(qemu().exists(), "the QEMU that interop-tests/run unpacks")
    layout, more = Layout(tmp_path), 'command = ["sh"]\nsetup.command = ["sh", "-c", "echo >/made"]\n'
    layout.image(layer({"file": ""}))
    hub = new_hub(agent(layout.folder, more))
    hub.cli("run", "a", "true")
    hub.configure(agent(layout.folder, more + SMALL) + table(PLATFORMS[0]))
    hub.start()
    made = [entry["sandbox"] for entry in hub.log(kind="setup", state="finished")]
    assert [hub.log(kind="sandbox", sandbox=name)[0]["tier"] for name in made] == ["process", "confidential"]
    assert [entry.get("simulated", False) for entry in hub.log(kind="setup")] == [False, False, True, True]
