"""`image build`, the QEMU arguments that it shows, `doctor`, and mistakes in the configuration."""

import json
import re
import socket
import subprocess

import pytest

from harness.confidential import HARDWARE, qemu, table
from harness.images import Layout, agent

pytestmark = pytest.mark.timeout(600)
AGENT = 'command = ["sh", "/agent/main.sh"]\nfiles = "code"\ntier = "confidential"\n'
GPU = 'gpus = 1\ndriver.command = ["true"]\n'
GPU_TABLES = """
[confidential.policy]
gpu = { architectures = ["hopper"], modes = ["spt"], min_driver = "580.0", vbios = ["96.00.74.00.1A"] }
[gpus]
devices = ["ffff:ff:1f.7"]
window = "128GiB"
"""


@pytest.fixture
def build(new_hub, tmp_path, needs):
    needs(qemu().exists(), "the QEMU that interop-tests/run unpacks")
    layout = Layout(tmp_path / "image")
    layout.image()

    def build(platform="snp", more="", tables="", code="echo one"):
        hub = new_hub(agent(layout.folder, AGENT + more) + table(platform, simulated=False) + tables)
        hub.write("code/main.sh", code)
        built = json.loads(hub.cli("image", "build", "a", "--into", "guest", "--json").stdout)
        assert json.loads((hub.folder / "guest/guest.json").read_text()) == built
        assert "not empty" in hub.cli("image", "build", "a", "--into", "guest", status=2).stderr
        return built, hub.folder / "guest"

    return build


@pytest.mark.parametrize("platform", ["snp", "tdx"])
def test_two_hubs_build_the_same_guest_and_other_code_measures_otherwise(build, platform):
    (first, one), (second, other) = build(platform), build(platform, 'env.NOT_MEASURED = "1"')
    assert first == second
    assert all(file.read_bytes() == (other / file.name).read_bytes() for file in one.iterdir())
    assert build(platform, code="echo two")[0]["reference"] != first["reference"]


@pytest.mark.parametrize("cpus, vcpu", [(1, "EPYC-v4"), (2, "EPYC-Milan"), (7, "EPYC-Genoa")])
def test_the_snp_measurement_is_sev_snp_measures(build, cpus, vcpu):
    built, folder = build(more=f"limits.cpus = {cpus}", tables=f'vcpu = "{vcpu}"')
    tool = qemu().parents[2] / "measure/bin/sev-snp-measure"
    options = f"--mode snp --vcpus {cpus} --vcpu-type {vcpu} --ovmf firmware --kernel linux --initrd initrd"
    command = [tool, *options.split(), "--append", built["command_line"]]
    printed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    assert built["reference"]["measurement"] == printed.strip()


def started(arguments, folder):
    """What QEMU says as it stops. Its descriptors 4 and 5 are no IOMMU and no GPU."""
    ours, theirs = socket.socketpair()
    command = [str(qemu()), "-S", *(word.replace("/machine/", f"{folder}/") for word in arguments)]
    script = 'exec "$@" 3<&0 4</dev/null 5</dev/null </dev/null'
    with ours, theirs:
        done = subprocess.run(
            ["sh", "-c", script, "-", *command], stdin=theirs, capture_output=True, timeout=60
        )
    assert done.returncode == 1
    return [line for line in done.stderr.decode().splitlines() if "warning" not in line]


@pytest.mark.skipif(HARDWARE, reason="this machine has the hardware")
@pytest.mark.parametrize("platform", ["snp", "tdx"])
def test_qemu_accepts_the_real_arguments_and_stops_only_for_the_hardware(build, platform):
    built, folder = build(platform, GPU, GPU_TABLES)
    arguments = built["qemu"]
    said = started(arguments, folder)
    assert re.search("not supported by KVM|(access|open).*(KVM kernel module|/dev/sev)", said[0]), said

    # QEMU reads a TEE's object before it opens KVM, so a mistake in that would have come first.
    wrong = [
        word.replace("kernel-hashes", "kernel-hash").replace("mrconfigid", "mrconfig") for word in arguments
    ]
    assert "parameter" in started(wrong, folder)[0].lower()

    # Devices come after KVM. Without the TEE, it gets as far as the last of them, the GPU.
    plain = [word.replace(",confidential-guest-support=tee", "") for word in arguments]
    plain[plain.index("-accel") + 1], plain[plain.index("-cpu") + 1] = "tcg", "max,phys-bits=46"
    tee = next(at for at, word in enumerate(plain) if "sev-snp-guest" in word or "tdx-guest" in word)
    del plain[tee - 1 : tee + 1]
    said = started(plain, folder)[-1]
    assert "vfio-pci,id=gpu0f0,fd=5" in said and "iommufd" in said and "ioctl" in said, said


def doctor(new_hub, config, status):
    said = new_hub(config).cli("doctor", "--json", status=status).stdout
    return [check for check in json.loads(said)["checks"] if check["status"] != "ok"]


@pytest.mark.skipif(HARDWARE, reason="this machine has the hardware")
@pytest.mark.parametrize("platform", ["snp", "tdx"])
def test_doctor_names_all_that_is_missing(new_hub, platform):
    tier = f'[confidential]\nplatform = "{platform}"\nfirmware = "absent.fd"\n'
    config = agent("image", AGENT) + tier + '[gpus]\ndevices = ["ffff:ff:1f.7"]'
    failed = {check["name"]: check for check in doctor(new_hub, config, 1) if check["status"] == "failure"}
    assert {"CPU feature", "host kernel", "QEMU version", "firmware", "GPUs"} <= failed.keys()
    assert all(check["fix"] for check in failed.values())
    assert "too old" in failed["QEMU version"]["detail"] and "absent.fd" in failed["firmware"]["detail"]


def test_doctor_boots_a_guest_and_says_if_it_is_simulated(new_hub, needs):
    needs(qemu().exists(), "the QEMU that interop-tests/run unpacks")
    checks = doctor(new_hub, table(HARDWARE or "snp"), 0)
    said = [check["detail"] for check in checks if check["name"] == "confidential tier"]
    assert said == [] if HARDWARE else "attested and ran a task, but it is simulated" in said[0], checks


@pytest.mark.skipif(HARDWARE, reason="this machine has the hardware")
def test_without_the_hardware_nothing_is_simulated_instead(new_hub, tmp_path):
    layout = Layout(tmp_path)
    layout.image()
    hub = new_hub(
        agent(layout.folder, 'command = ["sh"]\ntier = "confidential"') + table("snp", simulated=False)
    )
    assert "does not show `sev_snp`" in hub.cli("run", "a", "true", status=1).stderr


SNP = '[confidential]\nplatform = "snp"\n'
LISTED = '[gpus]\ndevices = ["41:00.0"]\n'


@pytest.mark.parametrize(
    "more, tables, words",
    [
        (AGENT, "", "add a [confidential] table"),
        (AGENT + "snapshot = true", SNP, "cannot be restored from a snapshot"),
        (AGENT, SNP + "emulation = true", "needs simulated = true"),
        (AGENT, SNP + f'rtmr0.a = "{"0" * 96}"', "does not apply"),
        (AGENT, SNP + 'policy.roots = ["simulated"]', "remove `roots`"),
        (AGENT, SNP + f'policy.snp.measurements = ["{"0" * 96}"]', "the hub sets `measurements` itself"),
        (AGENT, SNP + "policy.snp.vmpl = 9", "a VMPL is"),
        (AGENT + GPU, SNP + LISTED, "[confidential.policy.gpu]"),
        (GPU, LISTED, 'need tier = "microvm"'),
        (GPU + 'tier = "microvm"', "", "lists 0"),
        (GPU + 'tier = "microvm"\npool = 1', LISTED, "a warm sandbox"),
        ('gpus = 1\ntier = "microvm"', LISTED, "driver.command"),
        ("", '[gpus]\ndevices = ["gpu0"]', "gpu0"),
    ],
)
def test_a_mistake_is_named_with_its_line(new_hub, more, tables, words):
    said = new_hub(agent("image", more) + tables).cli("serve", status=2).stderr
    assert words in said and "lazaret.toml, line" in said, said
