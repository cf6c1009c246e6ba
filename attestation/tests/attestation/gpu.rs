//! Simulated GPUs against the verifier and its policy, one check at a time.

use chrono::{DateTime, Utc};
use lazaret_attestation::{
    Binding, NamedBytes, Role,
    gpu::{self, Findings, Policy},
};
use lazaret_attester::simulated::gpu::{Fault, Gpu, bundle};

pub(crate) const BINDING: Binding<'static> = Binding {
    role: Role::Caller,
    hub: "did:web:hub.example",
    nonce: "nonce",
    subject: "did:key:subject",
    key: "did:key:tee",
    gpu_evidence: None,
};

const BASE: [&str; 4] = [
    "architectures = ['hopper', 'blackwell']",
    "modes = ['spt']",
    "min_driver = '580.95.05'",
    "min_vbios = ['96.00.74.00.1A', '97.00.88.00.0F']",
];

pub(crate) fn now() -> DateTime<Utc> {
    "2026-06-01T00:00:00Z".parse().unwrap()
}

/// The base policy, with these lines in place of its own for the same keys.
fn parse_policy(lines: &str) -> Result<Policy, toml::de::Error> {
    let kept = BASE.into_iter().filter(|line| !lines.contains(line.split(' ').next().unwrap()));
    toml::from_str(&kept.chain([lines]).collect::<Vec<_>>().join("\n"))
}

pub(crate) fn named(files: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Vec<NamedBytes> {
    files.into_iter().map(|file| NamedBytes::new("file", file)).collect()
}

/// The codes of the findings' reasons, then those of the policy's objections.
pub(crate) fn codes(findings: &Findings, policy: &str) -> Vec<&'static str> {
    let objections = parse_policy(policy).unwrap().objections(Some(findings), true);
    findings.reasons.iter().chain(&objections).map(|reason| reason.code.as_str()).collect()
}

fn verify(gpus: &[Gpu]) -> Findings {
    gpu::verify(&bundle(gpus, &BINDING, true, now()).unwrap(), &BINDING, &[], now())
}

#[test]
fn sound_gpus_pass_only_where_the_simulated_root_is_trusted() {
    let findings = verify(&[Gpu::hopper(), Gpu::hopper().unit(1), Gpu::blackwell()]);
    assert!(codes(&findings, "").is_empty(), "{findings:?}");
    assert!(findings.simulated && findings.unchecked.is_empty());
    let claims = serde_json::to_value(&findings.claims).unwrap();
    assert_eq!(claims[0]["driver"], "580.95.05");
    assert_eq!(claims[1]["vbios"], "96.00.74.00.1A");
    assert_eq!(claims[2]["architecture"], "blackwell");
    assert!(findings.claims.iter().all(|claims| claims.measurements_match));

    let objections = parse_policy("").unwrap().objections(Some(&findings), false);
    assert_eq!(objections[0].code.as_str(), "simulated_root");
}

#[test]
fn each_fault_is_refused_for_its_own_reason() {
    for (fault, code) in [
        (Fault::ForeignRoot, "untrusted_root"),
        (Fault::RootOfRims, "untrusted_root"),
        (Fault::CertificateExpired, "certificate_time"),
        (Fault::CertificateForged, "chain_signature"),
        (Fault::IssuerNotCa, "chain_signature"),
        (Fault::PathTooLong, "chain_signature"),
        (Fault::ExtraIssuer, "evidence_unsupported"),
        (Fault::NotAGpu, "evidence_unsupported"),
        (Fault::LeafIsCa, "report_signature"),
        (Fault::LeafMayNotSign, "report_signature"),
        (Fault::UnknownExtension, "chain_signature"),
        (Fault::OcspUnknownExtension, "ocsp_invalid"),
        (Fault::ReportForged, "report_signature"),
        (Fault::OtherFwid, "fwid_mismatch"),
        (Fault::Measurement(0), "rim_mismatch"),
        (Fault::Measurement(35), "rim_mismatch"),
        (Fault::Measurement(40), "rim_mismatch"),
        (Fault::MeasurementMissing(20), "rim_mismatch"),
        (Fault::RimForeignRoot, "untrusted_root"),
        (Fault::RimExpired, "certificate_time"),
        (Fault::RimForged, "rim_signature"),
        (Fault::RimPartlySigned, "rim_signature"),
        (Fault::RimOverlap, "rim_invalid"),
        (Fault::RimEmpty, "rim_invalid"),
        (Fault::DeviceRevoked, "certificate_revoked"),
        (Fault::RimSignerRevoked, "certificate_revoked"),
        (Fault::OcspUnknown, "ocsp_invalid"),
        (Fault::OcspExpired, "ocsp_invalid"),
        (Fault::OcspForged, "ocsp_invalid"),
        (Fault::OcspResponderUnauthorized, "ocsp_invalid"),
        (Fault::OcspResponderForged, "ocsp_invalid"),
        (Fault::OcspResponderExpired, "ocsp_invalid"),
    ] {
        for gpu in [Gpu::hopper(), Gpu::blackwell()] {
            let reasons = verify(&[gpu.fault(fault)]).reasons;
            let found: Vec<_> = reasons.iter().map(|reason| reason.code.as_str()).collect();
            assert_eq!(found, [code], "{fault:?}: {reasons:?}");
        }
    }
    assert_eq!(codes(&verify(&[Gpu::blackwell().fault(Fault::Debug)]), ""), ["debug"]);
}

#[test]
fn every_gpu_is_checked_and_counts_once() {
    let findings = verify(&[Gpu::hopper(), Gpu::hopper().unit(1).fault(Fault::Measurement(3))]);
    assert_eq!(codes(&findings, ""), ["rim_mismatch"]);
    assert!(findings.claims[0].measurements_match && !findings.claims[1].measurements_match);
    let revoked = [Gpu::hopper(), Gpu::hopper().unit(1).fault(Fault::DeviceRevoked)];
    assert_eq!(codes(&verify(&revoked), ""), ["certificate_revoked"]);
    assert_eq!(codes(&verify(&[Gpu::hopper(), Gpu::hopper()]), ""), ["evidence_malformed"]);
    assert_eq!(verify(&[]).reasons[0].code.as_str(), "evidence_malformed");
}

#[test]
fn only_inactive_indexes_and_a_disabled_decoder_are_passed_over() {
    let off = || Gpu::hopper().fault(Fault::Nvdec0Off);
    let gpu = off().fault(Fault::Measurement(35)).fault(Fault::Measurement(41));
    assert!(codes(&verify(&[gpu]), "").is_empty());
    assert_eq!(codes(&verify(&[off().fault(Fault::Measurement(34))]), ""), ["rim_mismatch"]);
}

#[test]
fn the_nonce_follows_every_field_of_the_binding_but_the_gpus_own() {
    let bundle = bundle(&[Gpu::hopper()], &BINDING, true, now()).unwrap();
    let found = |binding| codes(&gpu::verify(&bundle, &binding, &[], now()), "");
    assert!(found(Binding { gpu_evidence: Some(&bundle), ..BINDING }).is_empty());
    for other in [
        Binding { role: Role::Guest, ..BINDING },
        Binding { hub: "other", ..BINDING },
        Binding { nonce: "other", ..BINDING },
        Binding { subject: "other", ..BINDING },
        Binding { key: "other", ..BINDING },
    ] {
        assert_eq!(found(other), ["gpu_nonce"]);
    }
}

#[test]
fn a_policy_refuses_what_it_does_not_name() {
    let hopper = Gpu::hopper;
    for (gpu, policy, expected) in [
        (hopper(), "architectures = ['blackwell']", Some("gpu_not_allowed")),
        (hopper().mode(Some(1)), "", Some("gpu_not_allowed")),
        (hopper().mode(Some(1)), "modes = ['mpt']", None),
        (hopper().mode(None), "", Some("gpu_not_allowed")),
        (hopper().mode(None), "modes = ['unstated']", None),
        (hopper().mode(Some(3)), "", Some("evidence_malformed")),
        (hopper().mode(Some(2)), "modes = ['ppcie']", Some("gpu_not_allowed")),
        (hopper().mode(Some(2)), "modes = ['ppcie']\nallow_unchecked_switches = true", None),
        (hopper().driver("580.95.04"), "", Some("tcb_below_floor")),
        (hopper().driver("580.105.01"), "", None),
        (hopper().driver("580/../x"), "", Some("evidence_malformed")),
        (hopper(), "drivers = ['580.105.01']", Some("gpu_not_allowed")),
        (hopper(), "drivers = ['580.95.05']\nvbios = ['96.00.74.00.1a']", None),
        (hopper(), "vbios = ['96.00.74.00.1B']", Some("gpu_not_allowed")),
        (hopper().vbios("96.00.73.00.FF"), "", Some("tcb_below_floor")),
        (Gpu::blackwell(), "min_vbios = ['96.00.74.00.1A']", Some("gpu_not_allowed")),
        (hopper(), "min_count = 2", Some("gpu_not_allowed")),
        (hopper().fault(Fault::FwidMissing), "", Some("fwid_mismatch")),
        (hopper().fault(Fault::FwidMissing), "allow_missing_fwid = true", None),
    ] {
        let found = codes(&verify(std::slice::from_ref(&gpu)), policy);
        assert_eq!(found.first().copied(), expected, "{gpu:?} under {policy}");
    }
    assert_eq!(codes(&verify(&[hopper(), hopper().unit(1)]), "max_count = 1"), ["gpu_not_allowed"]);
    assert_eq!(parse_policy("").unwrap().objections(None, true).len(), 1);
    assert!(parse_policy("min_count = 0").unwrap().objections(None, true).is_empty());
}

#[test]
fn a_policy_is_read_strictly() {
    for omitted in BASE {
        let rest: Vec<_> = BASE.into_iter().filter(|line| *line != omitted).collect();
        assert!(toml::from_str::<Policy>(&rest.join("\n")).is_err(), "{omitted}");
    }
    for line in [
        "architectures = ['ampere']",
        "min_driver = '580'",
        "vbios = ['96.00']",
        "min_vbios = ['96.00.74.00.1A', '96.00.74.00.1B']",
        "max_count = 17",
        "min_count = 3\nmax_count = 2",
        "allow_debug = true",
    ] {
        assert!(parse_policy(line).is_err(), "{line}");
    }
}

#[test]
fn a_policys_description_follows_its_meaning() {
    let describe = |lines| {
        let mut text = String::new();
        parse_policy(lines).unwrap().describe(|key, value| text += &format!("{key}={value};"));
        text
    };
    assert_eq!(describe(""), describe("min_driver = '580.95.5'\nmin_count = 1"));
    for change in [
        "architectures = ['hopper']",
        "modes = ['mpt']",
        "drivers = ['580.95.05']",
        "min_driver = '580.95.06'",
        "vbios = ['96.00.74.00.1A']",
        "min_vbios = ['96.00.74.00.1A']",
        "min_count = 2",
        "max_count = 2",
        "allow_missing_ocsp = true",
        "allow_missing_fwid = true",
        "allow_unchecked_switches = true",
    ] {
        assert_ne!(describe(""), describe(change), "{change}");
    }
}

#[cfg(unix)]
#[test]
fn collection_runs_nvattest_and_explains_its_failures() {
    use std::{fs, os::unix::fs::PermissionsExt};

    use lazaret_attester::gpu::{collect_with, nonce};

    let folder = tempfile::tempdir().unwrap();
    let tool = folder.path().join("nvattest");
    let collect = || collect_with(tool.as_os_str(), &BINDING);
    assert_eq!(collect().unwrap_err().code(), "gpu_tool_missing");

    fs::write(&tool, "#!/bin/sh\necho \"$@\" > \"$0.args\"\ncat \"$0.out\"\n").unwrap();
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o755)).unwrap();
    let print = |output: &[u8]| fs::write(tool.with_extension("out"), output).unwrap();
    print(&bundle(&[Gpu::hopper()], &BINDING, true, now()).unwrap());
    assert!(gpu::verify(&collect().unwrap(), &BINDING, &[], now()).reasons.is_empty());
    let arguments = fs::read_to_string(tool.with_extension("args")).unwrap();
    assert!(arguments.contains(&format!("--nonce {}", hex::encode(nonce(&BINDING)))));

    print(br#"{"result_code": 9, "result_message": "no driver", "evidences": null}"#);
    assert!(collect().unwrap_err().to_string().contains("no driver"));
    print(b"usage");
    assert_eq!(collect().unwrap_err().code(), "gpu_failed");
}
