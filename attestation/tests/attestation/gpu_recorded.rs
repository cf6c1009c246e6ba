//! Real GPUs' evidence in `../shared/evidence` beside the checkout, read in place.

use std::{fs, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use chrono::{DateTime, Utc};
use lazaret_attestation::{
    NamedBytes,
    gpu::{self, Findings, Unchecked},
};
use lazaret_attester::simulated::gpu::Gpu;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

use crate::gpu::named;

struct Case {
    name: String,
    expected: Value,
    at: DateTime<Utc>,
    report: Vec<u8>,
    files: Vec<NamedBytes>,
}

impl Case {
    fn file(&self, name: &str) -> Vec<u8> {
        self.files.iter().find(|file| file.name == name).unwrap().bytes.clone()
    }

    fn inspect(&self, report: &[u8], files: Vec<Vec<u8>>) -> Findings {
        gpu::inspect(report, &named(files), self.at)
    }

    fn chain(&self) -> Vec<Vec<u8>> {
        let blocks = pem::parse_many(self.file("cert_chain.pem")).unwrap();
        blocks.into_iter().map(pem::Pem::into_contents).collect()
    }
}

fn cases(prefix: &str) -> Vec<Case> {
    let Some(folder) = lazaret_testkit::shared("evidence") else { return Vec::new() };
    let names = |folder: &Path| {
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap())
    };
    let read_case = |name: String| {
        let read = |file: &str| fs::read(folder.join(&name).join(file)).unwrap();
        let expected: Value = serde_json::from_slice(&read("expected.json")).unwrap();
        let files = names(&folder.join(&name))
            .filter(|file| file != "report.bin" && file != "expected.json")
            .map(|file| NamedBytes::new(&file, read(&file)));
        let at = expected["verify_at"].as_str().unwrap().parse().unwrap();
        Case { at, expected, report: read("report.bin"), files: files.collect(), name }
    };
    let cases: Vec<_> = names(&folder).filter(|it| it.starts_with(prefix)).map(read_case).collect();
    assert!(!cases.is_empty(), "{} has no {prefix}* case", folder.display());
    cases
}

/// The cases say which manifest failed. The codes leave that to the message.
fn code_of(listed: &Value) -> &str {
    let listed = listed.as_str().unwrap();
    match listed.trim_start_matches("driver_").trim_start_matches("vbios_") {
        "rim_measurement_mismatch" => "rim_mismatch",
        "rim_certificate_time" => "certificate_time",
        same => same,
    }
}

#[test]
fn cases_get_their_verdicts_and_claims() {
    for Case { name, expected, at, report, files } in cases("gpu-") {
        let findings = gpu::inspect(&report, &files, at);
        let accepted = findings.reasons.is_empty();
        assert_eq!(accepted, expected["verdict"] == "accept", "{name}: {findings:?}");
        let listed: Vec<_> = expected["reasons"].as_array().unwrap().iter().map(code_of).collect();
        for reason in &findings.reasons {
            assert!(listed.contains(&reason.code.as_str()), "{name}: {reason}");
            assert!(reason.code.as_str() != "rim_mismatch" || reason.message.contains("[9]"));
        }
        let claims = serde_json::to_value(&findings.claims[0]).unwrap();
        assert_eq!(claims["nonce"], expected["report_data"], "{name}");
        assert_eq!(claims["driver"], expected["tcb"]["driver"], "{name}");
        assert_eq!(claims["vbios"], expected["tcb"]["vbios"], "{name}");
        assert_eq!(claims["measurements_match"], name.ends_with("both-rims"), "{name}");
        assert!(!findings.simulated && gpu::is_evidence(&report), "{name}");
        assert!(!accepted || findings.unchecked.contains(&Unchecked::Ocsp), "{name}");
    }
}

#[test]
fn manifests_are_named_as_nvidias_service_names_them() {
    for (prefix, ids) in [
        (
            "gpu-h100-550",
            ["NV_GPU_DRIVER_GH100_550.90.07", "NV_GPU_VBIOS_1010_0200_882_96009F0001"],
        ),
        ("gpu-black", ["NV_GPU_CC_DRIVER_GB100_575.32", "NV_GPU_VBIOS_G525_0220_886_970088000F"]),
    ] {
        for case in cases(prefix) {
            let needs = gpu::needs(&case.report, &case.files, case.at).unwrap();
            assert_eq!(needs.rims.iter().map(gpu::RimQuery::id).collect::<Vec<_>>(), ids);
            assert_eq!((needs.statuses.len(), needs.simulated), (3, false));
        }
    }
}

#[test]
fn encodings_and_order_do_not_change_the_verdict() {
    for case in cases("gpu-") {
        let pem = case.file("cert_chain.pem");
        let plain = case.inspect(&case.report, vec![pem.clone()]);
        assert!(plain.reasons.is_empty(), "{}", case.name);
        let crlf = String::from_utf8(pem.clone()).unwrap().replace('\r', "").replace('\n', "\r\n");
        let entries = json!([{ "evidence": STANDARD.encode(&case.report), "certificate": STANDARD.encode(&pem) }]);
        for (report, files) in [
            (hex::encode_upper(&case.report) + "\n", case.chain().into_iter().rev().collect()),
            (STANDARD.encode(&case.report), vec![case.file("device_root.pem"), crlf.into(), pem]),
            (json!({ "evidences": entries, "result_code": 0 }).to_string(), vec![]),
            (entries.to_string(), vec![]),
        ] {
            let findings = case.inspect(report.as_bytes(), files);
            assert!(gpu::is_evidence(report.as_bytes()));
            assert_eq!((&findings.reasons, &findings.claims), (&plain.reasons, &plain.claims));
        }
    }
}

#[test]
fn a_flipped_bit_in_a_report_certificate_or_manifest_is_refused() {
    let mut random = SmallRng::seed_from_u64(3);
    for case in cases("gpu-h100-545") {
        let rim = case.file("vbios_rim.xml").trim_ascii().to_vec();
        let parts = [vec![case.report.clone(), rim], case.chain()].concat();
        for round in 0..350 {
            let mut flipped = parts.clone();
            let part = &mut flipped[round % parts.len()];
            let index = random.random_range(0..part.len());
            part[index] ^= 1 << random.random_range(0..8);
            let findings = case.inspect(&flipped.remove(0), flipped);
            assert!(!findings.reasons.is_empty(), "round {round}, byte {index}");
        }
    }
}

#[test]
fn a_simulated_manifest_never_vouches_for_a_real_gpu() {
    for case in cases("gpu-h100-550") {
        let [rim, _] = Gpu::hopper().driver("550.90.07").rims(case.at).unwrap();
        let needs = gpu::needs(&case.report, &case.files, case.at).unwrap();
        let fetched = gpu::check_rim(rim.as_bytes(), Some(&needs.rims[0]), case.at);
        assert_eq!(fetched.unwrap_err().code.as_str(), "untrusted_root");
        let findings = case.inspect(&case.report, vec![case.file("cert_chain.pem"), rim.into()]);
        assert_eq!(findings.reasons[0].code.as_str(), "untrusted_root");
    }
}

#[test]
fn nothing_is_fetched_for_a_mix_of_real_and_simulated_gpus() {
    for case in cases("gpu-h100-545") {
        let entry = |report: &[u8], chain: &[u8]| json!({ "evidence": STANDARD.encode(report), "certificate": STANDARD.encode(chain) });
        let (gpu, real) = (Gpu::hopper(), entry(&case.report, &case.file("cert_chain.pem")));
        let simulated =
            entry(&gpu.report(&[0; 32]).unwrap(), gpu.chain(case.at).unwrap().as_bytes());
        let bundle = json!([real, simulated]).to_string();
        let refusal = gpu::needs(bundle.as_bytes(), &[], case.at).unwrap_err();
        assert!(refusal.message.contains("mixes real and simulated"), "{refusal}");
    }
}
