//! Azure's vTPM evidence: made here with a key in software, and recorded on real VMs.

use std::{fs, sync::LazyLock};

use aws_lc_rs::{
    digest::{SHA256, digest},
    rand::SystemRandom,
    rsa::KeySize,
    signature::{KeyPair, RSA_PKCS1_SHA256, RsaKeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use lazaret_attestation::{
    Code, Evidence, Kind, Measured, Reason, appraise,
    cloud::{AzurePolicy, Judgement, VtpmClaims, open_vtpm},
    inspect, vendor,
};
use lazaret_attester::{
    Vtpm,
    simulated::{Fault, Platform},
};
use serde_json::{Value, json};

use crate::simulation::{self, ACCEPTED, BINDING, files, flipped, now, parse, starting};

pub(crate) const DATA: [u8; 64] = [0xd7; 64];
static KEY: LazyLock<RsaKeyPair> =
    LazyLock::new(|| RsaKeyPair::generate(KeySize::Rsa2048).unwrap());

pub(crate) fn sign(key: &RsaKeyPair, message: &[u8]) -> Vec<u8> {
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature).unwrap();
    signature
}

/// What stands between the DER headers and the exponent.
pub(crate) fn modulus(key: &RsaKeyPair) -> &[u8] {
    &key.public_key().as_ref()[9..][..key.public_modulus_len()]
}

pub(crate) fn runtime_claims(modulus: &[u8], user_data: &[u8; 64]) -> Value {
    json!({
        "keys": [{ "kid": "HCLAkPub", "kty": "RSA", "e": "AQAB", "n": URL_SAFE_NO_PAD.encode(modulus) }],
        "vm-configuration": { "console-enabled": false, "secure-boot": true, "vmUniqueId": "vm-1" },
        "user-data": hex::encode_upper(user_data),
    })
}

/// The paravisor's report, and the simulated hardware's evidence for it.
pub(crate) fn paravisor(platform: &Platform, claims: &Value) -> (Vec<u8>, Evidence) {
    let claims = claims.to_string().into_bytes();
    let mut hash = [0; 64];
    hash[..32].copy_from_slice(digest(&SHA256, &claims).as_ref());
    let hardware = platform.evidence(hash, now()).unwrap();
    let snp = hardware.kind() == Kind::SevSnp;
    let mut report = b"HCLA".to_vec();
    report.resize(32, 0);
    report.extend(if snp { hardware.report() } else { &[0x81; 1024] });
    report.resize(1216, 0);
    let length = claims.len() as u32;
    report.extend(
        [length + 20, 1, if snp { 2 } else { 4 }, 1, length].map(u32::to_le_bytes).concat(),
    );
    ([report, claims].concat(), hardware)
}

#[derive(Clone)]
struct Parts {
    kind: Kind,
    report: Vec<u8>,
    vtpm: Vtpm,
}

impl Parts {
    fn new(platform: &Platform, change: impl Fn(&mut Value)) -> Self {
        Self::bound(platform, &DATA, change)
    }

    fn bound(platform: &Platform, data: &[u8; 64], change: impl Fn(&mut Value)) -> Self {
        let mut claims = runtime_claims(modulus(&KEY), data);
        change(&mut claims);
        let (report, hardware) = paravisor(platform, &claims);
        let (kind, td_quote) = match hardware.kind() {
            Kind::SevSnp => (Kind::AzureSnp, Vec::new()),
            _ => (Kind::AzureTdx, hardware.report().to_vec()),
        };
        let pcrs: Vec<u8> = (0..24).flat_map(|index| [index; 32]).collect();
        let quote = [
            &b"\xffTCG\x80\x18\0\0\0\x20"[..],
            digest(&SHA256, data).as_ref(),
            &[0; 25],
            &[0, 0, 0, 1, 0, 0x0b, 3, 0xff, 0xff, 0xff, 0, 32],
            digest(&SHA256, &pcrs).as_ref(),
        ]
        .concat();
        Self { kind, report, vtpm: Vtpm { signature: sign(&KEY, &quote), quote, pcrs, td_quote } }
    }

    fn snp() -> Self {
        Self::new(&Platform::snp(), |_| ())
    }

    fn tdx() -> Self {
        Self::new(&Platform::tdx(), |_| ())
    }

    fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut parts = self.clone();
        change(&mut parts);
        parts
    }

    fn open(self) -> Result<(Evidence, VtpmClaims), Reason> {
        open_vtpm(&Evidence::new(self.kind, self.report).with_vtpm(self.vtpm))
    }

    #[track_caller]
    fn assert_refused(self, code: Code, says: &str) {
        let reason = self.open().unwrap_err();
        assert!(reason.code == code && reason.message.contains(says), "{reason}");
    }
}

pub(crate) fn codes(judgement: Judgement) -> Result<Measured, Vec<Code>> {
    judgement.map_err(|reasons| reasons.iter().map(|reason| reason.code).collect())
}

#[test]
fn the_claims_agree_with_what_the_hardwares_verifier_reads() {
    let version_5 = Platform::tdx().fault(Fault::ServiceTd);
    for platform in [Platform::snp(), Platform::tdx(), version_5] {
        let (hardware, claims) =
            Parts::new(&platform.measurement([0x6d; 48]), |_| ()).open().unwrap();
        assert_eq!((claims.report_data.0, claims.paravisor.0), (DATA, [0x6d; 48]));
        assert_eq!(
            (claims.pcrs[23].0, claims.secure_boot, claims.console),
            ([23; 32], true, false)
        );
        let read = inspect(hardware.report(), &[], None, now()).claims.unwrap();
        assert_eq!(
            (read.kind(), read.measurement()),
            (hardware.kind(), claims.paravisor.to_string())
        );
    }
}

#[test]
fn any_flipped_bit_in_the_claims_quote_or_registers_is_refused() {
    let (snp, tdx) = (Parts::snp(), Parts::tdx());
    for bit in (0x70 * 8..0xb0 * 8).chain(1236 * 8..snp.report.len() * 8) {
        let parts = snp.with(|parts| parts.report = flipped(&parts.report, bit));
        parts.assert_refused(Code::RuntimeClaimsMismatch, "");
    }
    for bit in 568 * 8..632 * 8 {
        let parts = tdx.with(|parts| parts.vtpm.td_quote = flipped(&parts.vtpm.td_quote, bit));
        parts.assert_refused(Code::RuntimeClaimsMismatch, "");
    }
    let fields: [fn(&mut Vtpm) -> &mut Vec<u8>; 3] =
        [|v| &mut v.quote, |v| &mut v.signature, |v| &mut v.pcrs];
    for field in fields {
        for bit in 0..field(&mut snp.vtpm.clone()).len() * 8 {
            let parts = snp.with(|parts| field(&mut parts.vtpm)[bit / 8] ^= 1 << (bit % 8));
            parts.assert_refused(Code::TpmQuote, "");
        }
    }
}

#[test]
fn whatever_else_the_key_signs_is_no_quote() {
    let snp = Parts::snp();
    let signed = |quote: Vec<u8>| {
        snp.with(|parts| (parts.vtpm.signature, parts.vtpm.quote) = (sign(&KEY, &quote), quote))
    };
    // The magic, the type, the bank and the selection.
    for byte in [0, 5, 72, 74] {
        signed(flipped(&snp.vtpm.quote, byte * 8)).assert_refused(Code::TpmQuote, "no TPM quote");
    }
    for length in (0..snp.vtpm.quote.len()).chain([200]) {
        let mut quote = snp.vtpm.quote.clone();
        quote.resize(length, 0);
        signed(quote).assert_refused(Code::TpmQuote, "no TPM quote");
    }
}

#[test]
fn the_claims_must_be_the_paravisors_and_fit_the_quote() {
    let changed = |pointer: &str, value: Value| {
        Parts::new(&Platform::snp(), |claims| *claims.pointer_mut(pointer).unwrap() = value.clone())
    };
    changed("/user-data", "00".repeat(64).into())
        .assert_refused(Code::TpmQuote, "another exchange");
    changed("/user-data", "d7".into()).assert_refused(Code::EvidenceMalformed, "claims");
    changed("/keys/0/kid", "HCLEkPub".into()).assert_refused(Code::TpmQuote, "no attestation key");
    Parts::new(&Platform::snp().patch(0x30, &[2]), |_| ())
        .assert_refused(Code::VmplMismatch, "VMPL 0");
}

#[test]
fn missing_and_mislabelled_parts_are_refused() {
    let (snp, tdx) = (Parts::snp(), Parts::tdx());
    let mut broken = vec![
        snp.with(|parts| parts.kind = Kind::AzureTdx),
        snp.with(|parts| parts.vtpm.td_quote = tdx.vtpm.td_quote.clone()),
        snp.with(|parts| parts.report.resize(1 << 20, 0)),
    ];
    broken
        .extend([0, 1220, 1224, 1229, 1235].map(|byte| snp.with(|parts| parts.report[byte] ^= 1)));
    broken.extend(
        (0..snp.report.len()).map(|length| snp.with(|parts| parts.report.truncate(length))),
    );
    broken.extend((0..632).map(|length| tdx.with(|parts| parts.vtpm.td_quote.truncate(length))));
    broken.into_iter().for_each(|parts| parts.assert_refused(Code::EvidenceMalformed, ""));
    let alone = open_vtpm(&Evidence::new(snp.kind, snp.report)).unwrap_err();
    assert_eq!(alone.code, Code::EvidenceMalformed);
}

fn table(more: &str) -> Result<AzurePolicy, toml::de::Error> {
    toml::from_str(&format!("paravisors = ['{}']\n{more}", "6d".repeat(48)))
}

/// A table that gives each register its own number, or else `wrong` another.
fn image(registers: &[u8], wrong: u8) -> String {
    let value = |index: u8| hex::encode([index + u8::from(index == wrong); 32]);
    let keys: Vec<_> =
        registers.iter().map(|index| format!("pcr{index} = '{}'", value(*index))).collect();
    format!("{{ {} }}", keys.join(", "))
}

#[test]
fn only_all_the_boot_registers_measure_the_boot() {
    let platform = Platform::snp().measurement([0x6d; 48]);
    let claims = Parts::new(&platform, |_| ()).open().unwrap().1;
    let judge = |images: &[String]| {
        codes(table(&format!("pcrs = [{}]", images.join(", "))).unwrap().judge(&claims))
    };
    let boot = [4, 7, 8, 9, 11, 12];
    assert_eq!(codes(table("").unwrap().judge(&claims)), Ok(Measured::Firmware));
    assert_eq!(judge(&[image(&boot, 4), image(&boot, 99)]), Ok(Measured::Boot));
    for register in boot {
        let others: Vec<_> = boot.into_iter().filter(|other| *other != register).collect();
        assert_eq!(judge(&[image(&boot, register)]), Err(vec![Code::MeasurementMismatch]));
        assert_eq!(judge(&[image(&boot, register), image(&others, 99)]), Ok(Measured::Firmware));
    }
}

#[test]
fn the_table_names_the_paravisor_and_wants_secure_boot() {
    let off = |claims: &mut Value| claims["vm-configuration"]["secure-boot"] = false.into();
    let claims = Parts::new(&Platform::tdx(), off).open().unwrap().1;
    let judge = |more| codes(table(more).unwrap().judge(&claims)).unwrap_err();
    assert_eq!(judge(""), [Code::MeasurementMismatch, Code::GuestConfiguration]);
    assert_eq!(judge("allow_insecure_boot = true"), [Code::MeasurementMismatch]);
}

#[test]
fn the_table_is_strict_and_all_of_it_is_digested() {
    for more in ["pcrs = []", "pcrs = [{}]", "pcr = 1", &format!("pcrs = [{}]", image(&[16], 99))] {
        assert!(table(more).is_err(), "{more}");
    }
    assert!(toml::from_str::<AzurePolicy>("paravisors = []").is_err());
    let mut fed = Vec::new();
    let more = format!("allow_insecure_boot = true\npcrs = [{}]", image(&[4], 99));
    table(&more).unwrap().digest(&mut |key, value| fed.push(format!("{key} {value}")));
    let (paravisor, pcr) = ("6d".repeat(48), "04".repeat(32));
    assert_eq!(
        fed.join(" "),
        format!("azure.paravisors {paravisor} azure.pcrs 4={pcr} azure.allow_insecure_boot true")
    );
}

/// The samples are from three VMs, so each can pass only the checks up to its first foreign part.
#[test]
fn recorded_reports_and_quotes_are_read() {
    let folder = crate::samples::downloaded("az-cvm-vtpm", "0.8.2").join("test");
    let read = |name: &str| fs::read(folder.join(name)).unwrap();

    let report = read("hcl-report-snp.bin");
    Parts { report, ..Parts::snp() }
        .assert_refused(Code::EvidenceMalformed, "missing field `user-data`");

    let mut tdx = Parts { report: read("hcl-report-tdx.bin"), ..Parts::tdx() };
    tdx.vtpm.td_quote[568..632].copy_from_slice(&tdx.report[32 + 128..][..64]);
    tdx.assert_refused(Code::TpmQuote, "not signed by the key");

    let (quote, key) = (read("quote.bin"), pem::parse(read("akpub.pem")).unwrap());
    let n = URL_SAFE_NO_PAD.encode(&key.contents()[33..289]);
    let mut parts =
        Parts::new(&Platform::snp(), |claims| claims["keys"][0]["n"] = n.clone().into());
    parts.vtpm.signature = quote[8..264].to_vec();
    parts.vtpm.quote = quote[272..quote.len() - 776].to_vec();
    parts.vtpm.pcrs = quote[quote.len() - 768..].to_vec();
    parts.assert_refused(Code::TpmQuote, "another exchange");
}

#[test]
fn admission_takes_the_binding_from_the_paravisor_and_still_judges_the_hardware() {
    let envelope = |platform: &Platform, data: &[u8; 64]| {
        let Parts { kind, report, vtpm } = Parts::bound(platform, data, |_| ());
        Evidence::new(kind, report)
            .with_vtpm(vtpm)
            .with_collateral(files(&simulation::evidence(platform)))
    };
    let paravisor = format!("roots = ['simulated']\nazure.paravisors = ['{}']\n", "6d".repeat(48));
    let firmware = parse(&format!("{paravisor}accept_measured = ['firmware']"));
    let (snp, tdx) =
        (Platform::snp().measurement([0x6d; 48]), Platform::tdx().measurement([0x6d; 48]));
    for platform in [&snp, &tdx] {
        let good = envelope(platform, &BINDING.report_data());
        let boot =
            starting(&inspect(json!(good).to_string().as_bytes(), &[], Some(&firmware), now()));
        let completed = vendor::complete(&good, &|_| None, now()).unwrap().evidence;
        let appraisal = appraise(&completed, &BINDING, &[&boot], now()).unwrap();
        assert_eq!((appraisal.platform(), appraisal.measured()), (good.kind(), Measured::Boot));

        let refusal = |evidence: &Evidence, policy| simulation::codes(evidence, &[policy]);
        assert_eq!(refusal(&good, &firmware), ACCEPTED);
        assert_eq!(simulation::codes(&good, &[&parse(&paravisor)]), ["measured_too_little"]);
        assert_eq!(simulation::codes(&good, &[&simulation::policy("")]), ["platform_not_allowed"]);
        assert_eq!(refusal(&envelope(platform, &DATA), &boot), ["binding_mismatch"]);
        assert_eq!(refusal(&simulation::evidence(platform), &firmware), ["platform_not_allowed"]);
        for (fault, code) in [(Fault::Debug, "debug"), (Fault::ForeignRoot, "untrusted_root")] {
            assert_eq!(
                refusal(
                    &envelope(&platform.clone().fault(fault), &BINDING.report_data()),
                    &firmware
                ),
                [code]
            );
        }
    }
    // With no table for the hardware, its defaults hold.
    for (platform, code) in [
        (snp.fault(Fault::CrlMissing), "crl_missing"),
        (tdx.tcb_status("OutOfDate"), "tcb_out_of_date"),
    ] {
        assert_eq!(
            simulation::codes(&envelope(&platform, &BINDING.report_data()), &[&firmware]),
            [code]
        );
    }
}
