"""`lazaret attest verify` on evidence recorded from real machines."""

import json
import random

import pytest

from harness.hub import CHECKOUT, lazaret

EVIDENCE = CHECKOUT.parent / "shared/evidence"
CASES = sorted(case.name for kind in ("snp", "tdx") for case in EVIDENCE.glob(f"{kind}-*"))


def verify(*args):
    done = lazaret("attest", "verify", *args, "--json", status=None)
    report = json.loads(done.stdout)
    assert done.returncode == (report["verdict"] == "reject")
    return report


@pytest.mark.parametrize("name", CASES or ["none"])
def test_each_recorded_case_gets_its_verdict(needs, name):
    needs(CASES, "../shared/evidence")
    files = {path.name: path for path in sorted((EVIDENCE / name).iterdir())}
    expected = json.loads(files.pop("expected.json").read_text())
    evidence = files.pop("report.bin" if name.startswith("snp") else "quote.bin")
    shuffled = random.Random(name).sample(list(files.values()), len(files))
    report = verify(evidence, *(f"--collateral={path}" for path in shuffled), "--at", expected["verify_at"])
    assert report["verdict"] == expected["verdict"]
    assert set(report["reasons"]) <= set(expected["reasons"]) and bool(report["reasons"]) == bool(
        expected["reasons"]
    )
    if report["verdict"] == "accept":
        assert expected["measurement"] in json.dumps(report["claims"])
        assert {"measurement", "report_data"} <= set(report["unchecked"])


@pytest.mark.parametrize(
    "name", ["snp-milan-v3-vlek", "snp-milan-v2-debug", "tdx-v5-td15", "tdx-v4-outofdate"]
)
def test_a_policy_is_printed_only_from_accepted_evidence_and_accepts_it(needs, tmp_path, name):
    needs(CASES, "../shared/evidence")
    files = {path.name: path for path in (EVIDENCE / name).iterdir()}
    expected = json.loads(files.pop("expected.json").read_text())
    evidence = files.pop("report.bin" if name.startswith("snp") else "quote.bin")
    args = (evidence, "--at", expected["verify_at"], "--collateral", *files.values())
    if expected["verdict"] == "reject":
        refused = lazaret("attest", "verify", *args, "--print-policy", status=1)
        assert refused.stdout == "" and expected["reasons"][0] in refused.stderr
        return
    policy = tmp_path / "policy.toml"
    policy.write_text(lazaret("attest", "verify", *args, "--print-policy").stdout)
    report = verify(*args, "--policy", policy)
    assert (report["verdict"], report["measured"]) == ("accept", "firmware" if "snp" in name else "boot")
    assert not {"measurement", "tcb_floor"} & set(report["unchecked"])


@pytest.mark.parametrize("name", sorted(case.name for case in EVIDENCE.glob("gpu-*")) or ["none"])
def test_each_recorded_gpu_case_gets_its_verdict(needs, name):
    needs(CASES, "../shared/evidence")
    files = {path.name: path for path in sorted((EVIDENCE / name).iterdir())}
    expected, evidence = json.loads(files.pop("expected.json").read_text()), files.pop("report.bin")
    report = verify(evidence, "--collateral", *files.values(), "--at", expected["verify_at"])
    # The cases name the manifest too, as in `vbios_rim_measurement_mismatch`.
    listed = " ".join(expected["reasons"]).replace("rim_measurement_", "rim_")
    assert report["verdict"] == expected["verdict"] and all(code in listed for code in report["reasons"])
    assert report["gpus"][0]["driver"] == expected["tcb"]["driver"] and "gpu_nonce" in report["unchecked"]


def test_simulated_evidence_needs_a_policy_that_names_it(tmp_path):
    evidence, policy = tmp_path / "evidence", tmp_path / "policy.toml"
    evidence.write_text(lazaret("attest", "collect", "--platform", "simulated").stdout, "utf-16")
    report = verify(evidence)
    assert report["reasons"] == ["simulated_root"]
    keys = f'roots = ["simulated"]\nsnp.measurements = ["{report["claims"]["measurement"]}"]\n'
    for text in keys, f"[attestation.mine]\n{keys}":
        policy.write_text(text)
        accepted = verify(evidence, "--policy", policy)
        assert (accepted["verdict"], accepted["simulated"]) == ("accept", True)
    assert "simulated" in lazaret("attest", "verify", evidence, "--policy", policy).stdout

    policy.write_text('roots = ["simulated"]\n')
    assert "measurement" in lazaret("attest", "verify", evidence, "--policy", policy, status=2).stderr


def test_bad_files_get_a_cause(tmp_path):
    (tmp_path / "cut").write_bytes(b"\x03\0\0\0" + bytes(100))
    assert verify(tmp_path / "cut")["reasons"] == ["evidence_malformed"]
    assert "missing" in lazaret("attest", "verify", tmp_path / "missing", status=2).stderr
    assert "2026-07-20" in lazaret("attest", "verify", tmp_path / "cut", "--at", "20260720", status=2).stderr
