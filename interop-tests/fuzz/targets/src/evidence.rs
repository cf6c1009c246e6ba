//! SEV-SNP's and TDX's evidence and collateral, the event log, and Azure's vTPM.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, SHA384, digest};
use lazaret_attestation::cloud::open_vtpm;
use lazaret_attestation::{
    Binding, Claims, Evidence, Kind, NamedBytes, Policy, Role, appraise, inspect,
};
use lazaret_attester::Vtpm;
use lazaret_attester::simulated::{Platform, SNP_MEASUREMENT, TDX_MRTD, TDX_RTMRS};
use serde_json::json;

use crate::{NOW, Parser, Seeds, after, rsa_modulus, rsa_signature, texts, words};

pub(crate) const PARSERS: &[Parser] = &[
    (|| texts(GOOD.iter().map(|(evidence, _)| json!(evidence))), envelope),
    (|| parts(0), |input| one_part(0, input)),
    (|| parts(1), |input| one_part(1, input)),
    (|| vec![vec![0x50, 0, 0, 1], vec![0x40, 0x82, 0, 1]], signed_report),
    (|| vec![event_log()], replayed),
    (paravisors, paravisor),
    (|| vec![tpm_quote()], signed_tpm_quote),
];

pub(crate) const BINDING: Binding<'static> = Binding {
    role: Role::Caller,
    hub: "did:example:hub",
    nonce: "nonce",
    subject: "did:example:partner",
    key: "did:example:tee",
    gpu_evidence: None,
};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let [rtmr0, rtmr1, rtmr2, _] = TDX_RTMRS;
    let tdx =
        format!("mrtd = '{TDX_MRTD}', rtmr0 = '{rtmr0}', rtmr1 = '{rtmr1}', rtmr2 = '{rtmr2}'");
    let measurements =
        format!("snp.measurements = ['{SNP_MEASUREMENT}']\ntdx.measurements = [{{ {tdx} }}]");
    toml::from_str(&format!("roots = ['simulated']\n{measurements}")).unwrap()
});

static GOOD: LazyLock<[(Evidence, Claims); 2]> = LazyLock::new(|| {
    [Platform::snp(), Platform::tdx()].map(|platform| {
        let evidence = platform.evidence(BINDING.report_data(), NOW).unwrap();
        let claims = appraise(&evidence, &BINDING, &[&POLICY], NOW).unwrap().claims().clone();
        (evidence, claims)
    })
});

/// No change to evidence changes what is admitted.
fn admitted(evidence: &Evidence) -> Option<()> {
    let appraisal = appraise(evidence, &BINDING, &[&POLICY], NOW).ok()?;
    assert!(appraisal.simulated() && GOOD.iter().any(|(_, claims)| claims == appraisal.claims()));
    Some(())
}

fn envelope(input: &[u8]) -> Option<()> {
    // Nothing here is under a vendor's root.
    assert!(inspect(input, &[], None, NOW).to_string().starts_with("reject"));
    let evidence = Evidence::from_json(input).ok()?;
    assert_eq!(Evidence::from_json(&serde_json::to_vec(&evidence).unwrap()).unwrap(), evidence);
    admitted(&evidence)
}

fn files(platform: usize) -> Seeds {
    let (evidence, _) = &GOOD[platform];
    [evidence.report()].into_iter().chain(evidence.collateral()).map(Vec::from).collect()
}

fn parts(platform: usize) -> Seeds {
    (0..).zip(files(platform)).flat_map(|(place, file)| after(place, [file])).collect()
}

/// The first byte says whether the rest takes the place of the report, or of which collateral.
fn one_part(platform: usize, input: &[u8]) -> Option<()> {
    let ((place, file), mut files) = (input.split_first()?, files(platform));
    *files.get_mut(usize::from(*place))? = file.into();
    admitted(&Evidence::new(GOOD[platform].0.kind(), files.remove(0)).with_collateral(files))
}

/// Two bytes give a platform and an offset, at which the rest is written before the report is
/// signed. The starting policy of whatever is accepted accepts it too.
fn signed_report(input: &[u8]) -> Option<()> {
    let (place, bytes) = input.split_first_chunk()?;
    let offset = usize::from(u16::from_le_bytes(*place) & 0x3ff);
    let (platform, signed) =
        if place[1] < 0x80 { (Platform::snp(), 0x2a0) } else { (Platform::tdx(), 632) };
    (offset + bytes.len() <= signed).then_some(())?;
    let evidence = platform.patch(offset, bytes).evidence([0; 64], NOW).ok()?;
    let envelope = serde_json::to_vec(&evidence).unwrap();
    let report = inspect(&envelope, &[], Some(&POLICY), NOW);
    assert_eq!(report.to_string().starts_with("accept"), report.accepted());
    let config: toml::Table = report.starting_policy()?.parse().unwrap();
    let policy = config["attestation"]["known-good"].clone().try_into().unwrap();
    assert!(inspect(&envelope, &[], Some(&policy), NOW).accepted());
    Some(())
}

/// One event for each of the first three registers.
fn event_log() -> Vec<u8> {
    let mut log = [words(&[1, 3, 0, 0, 0, 0, 0, 33]), b"Spec ID Event03\0".into()].concat();
    log.extend([words(&[0, 0x0200_0200, 1, 48 << 16 | 0x0c]), vec![0]].concat());
    for index in 1..=3 {
        log.extend([words(&[index, 13, 1]), vec![0x0c, 0], vec![7; 48], words(&[4, 0])].concat());
    }
    [log, vec![0xff; 16]].concat()
}

/// No other events replay to the same registers.
fn replayed(input: &[u8]) -> Option<()> {
    const RTMRS: usize = 376;
    static QUOTE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let register = digest(&SHA384, [[0; 48], [7; 48]].as_flattened());
        let platform = Platform::tdx().patch(RTMRS, &register.as_ref().repeat(3));
        platform.evidence([0; 64], NOW).unwrap().report().into()
    });
    let report = inspect(&QUOTE, &[NamedBytes::new("log", input)], None, NOW);
    let log = json!(report.claims?)["event_log"].take();
    (log["replay_matches_rtmr"].as_array()?[..3] == [true; 3]).then_some(())?;
    assert!(input.windows(48).filter(|digest| *digest == [7; 48]).count() >= 3);
    assert!(log["events"].as_u64().unwrap() >= 3);
    Some(())
}

const PCRS: [u8; 24 * 32] = [5; 24 * 32];

/// A paravisor's report from its runtime data on. `@` stands for the TPM's key, which is made anew
/// for each run.
fn paravisors() -> Seeds {
    let claims = json!({
        "keys": [{ "kid": "HCLAkPub", "kty": "RSA", "e": "AQAB", "n": "@" }],
        "vm-configuration": { "console-enabled": false, "secure-boot": true, "vmUniqueId": "a" },
        "user-data": "00".repeat(64),
    });
    let length = claims.to_string().len() as u32 - 1 + 342;
    vec![[[0, 1, 2, 1, length].map(u32::to_le_bytes).concat(), claims.to_string().into()].concat()]
}

fn tpm_quote() -> Vec<u8> {
    let selection = [0, 0, 0, 1, 0, 0x0b, 3, 0xff, 0xff, 0xff, 0, 32];
    let (exchange, pcrs) = (Vtpm::qualifying_data(&[0; 64]), digest(&SHA256, &PCRS));
    [&b"\xffTCG\x80\x18\0\0\0\x20"[..], &exchange, &[0; 25], &selection, pcrs.as_ref()].concat()
}

fn opened(runtime_data: &[u8], quote: &[u8]) -> Option<()> {
    let (fields, claims) = runtime_data.split_at_checked(20)?;
    let claims = crate::text(claims)?.replace('@', &rsa_modulus());
    let mut report = [b"HCLA", &[0; 1212][..], fields, claims.as_bytes()].concat();
    let hash = lazaret_attester::HclReport::read(&report)?.claims_hash();
    report[32 + 0x50..][..64].copy_from_slice(&hash);
    let signature = rsa_signature(quote);
    let vtpm = Vtpm { quote: quote.into(), signature, pcrs: PCRS.into(), td_quote: Vec::new() };
    let (_, claims) = open_vtpm(&Evidence::new(Kind::AzureSnp, report).with_vtpm(vtpm)).ok()?;
    assert!(claims.report_data.0 == [0; 64] && claims.pcrs.iter().all(|pcr| pcr.0 == [5; 32]));
    Some(())
}

fn paravisor(input: &[u8]) -> Option<()> {
    opened(input, &tpm_quote())
}

/// Whatever else the key signs, only a quote of all the registers counts.
fn signed_tpm_quote(input: &[u8]) -> Option<()> {
    opened(&paravisors()[0], input)?;
    let good = tpm_quote();
    assert!(input.starts_with(&good[..6]) && input.ends_with(&good[good.len() - 44..]));
    Some(())
}
