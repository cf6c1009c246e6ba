//! Verifies an SEV-SNP report: its signature, its agreement with AMD's certificate for the signing
//! key, and the guest policy. `sev` reads the fields; every check is made here.

pub(crate) mod chain;

use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use chrono::{DateTime, Utc};
use sev::{
    Generation,
    firmware::{
        guest::{AttestationReport, Version},
        host::TcbVersion,
    },
    parser::ByteParser,
};
use x509_cert::der::{
    Decode,
    asn1::{Ia5StringRef, ObjectIdentifier},
};

use self::chain::{Chain, Product, SigningKey};
use crate::{
    Claims, Code, FirmwareVersion, Hex, Mitigations, Reason, SnpClaims, SnpTcb, SnpTcbs, Unchecked,
    collateral::Collateral, findings::Findings, policy::Root, reason::require, x509::Certificate,
};

pub(crate) const REPORT_LEN: usize = 0x4a0;
const SIGNED_LEN: usize = 0x2a0;
const KEY_INFO: usize = 0x48;
const CHIP_ID: std::ops::Range<usize> = 0x1a0..0x1e0;
const ECDSA_P384_SHA384: u32 = 1;

const POLICY_MUST_BE_ONE: u64 = 1 << 17;
const POLICY_MIGRATE_MA: u64 = 1 << 18;
const POLICY_DEBUG: u64 = 1 << 19;

const PRODUCT_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.2");
const BOOTLOADER_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.1");
const TEE_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.2");
const SNP_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.3");
const MICROCODE_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.8");
const FMC_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.9");
const HARDWARE_ID: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.4");
const CLOUD_PROVIDER: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.5");

pub(crate) fn verify(
    bytes: &[u8],
    collateral: &Collateral<'_>,
    at: DateTime<Utc>,
) -> Result<Findings, Reason> {
    let version = check_format(bytes)?;
    let key = signing_key(bytes)?;
    let signed_by = |leaf: &Certificate| check_signature(bytes, leaf).is_ok();
    let chain = Chain::build(&collateral.certificates, key, signed_by);
    let report = parse(bytes, version, chain.as_ref().ok().map(Chain::product))?;
    let mut claims = claims(&report, guest_policy(bytes), key);
    let mut root = Root::Amd;
    let mut checks = Vec::new();

    match chain {
        Err(reason) => checks.push(Err(reason)),
        Ok(chain) => {
            root = chain.root();
            claims.product = Some(chain.product().name());
            checks.extend([
                check_signature(bytes, chain.leaf),
                chain.check_kind(key),
                chain.check_dates(at),
                check_product(&report, &chain),
                check_certified_tcb(claims.tcb.reported, &chain),
            ]);
            checks.extend(collateral.crls.iter().map(|crl| chain.check_crl(crl, at)));
            checks.push(match key {
                SigningKey::Vcek => check_chip_id(&claims.chip_id, &chain),
                SigningKey::Vlek => {
                    vlek_provider(chain.leaf).map(|name| claims.vlek_provider = Some(name))
                }
            });
        }
    }
    checks.push(check_tcb_order(&claims.tcb));
    checks.extend(check_guest_policy(claims.policy));

    let mut unchecked = vec![Unchecked::TcbFloor];
    unchecked.extend(collateral.crls.is_empty().then_some(Unchecked::Revocation));
    let claims = Claims::SevSnp(Box::new(claims));
    let mut findings = Findings::new(claims, root, unchecked);
    findings.refuse(checks.into_iter().filter_map(Result::err));
    Ok(findings)
}

/// Returns the report's version.
fn check_format(bytes: &[u8]) -> Result<u32, Reason> {
    require!(
        bytes.len() == REPORT_LEN,
        EvidenceMalformed,
        "an SEV-SNP report has {REPORT_LEN} bytes, and this has {}",
        bytes.len()
    );
    // `sev` would read any later version as version 5.
    let version = bytes.first_chunk().copied().map_or(0, u32::from_le_bytes);
    require!(
        matches!(version, 2..=5),
        EvidenceUnsupported,
        "the SEV-SNP report has version {version}; versions 2 to 5 are supported"
    );
    Ok(version)
}

fn parse(
    bytes: &[u8],
    version: u32,
    product: Option<Product>,
) -> Result<AttestationReport, Reason> {
    // Version 2 has no CPUID, so `sev` tells the TCB's layout from the length of the chip id. For
    // a masked one, it reads a copy with an id as long as that of the chain's product.
    let mut copy = bytes.to_vec();
    let masked = copy.get_mut(CHIP_ID).filter(|id| version == 2 && **id == [0; 64]);
    let is_masked = masked.is_some();
    let length = product.map_or(64, chip_id_length);
    masked.into_iter().flatten().take(length).for_each(|byte| *byte = 1);

    let mut report = AttestationReport::from_bytes(&copy).map_err(|error| {
        Reason::new(Code::EvidenceMalformed, format!("the SEV-SNP report cannot be read: {error}"))
    })?;
    require!(
        report.sig_algo == ECDSA_P384_SHA384,
        EvidenceUnsupported,
        "the report's signature algorithm is {}; only 1 (ECDSA P-384) is supported",
        report.sig_algo
    );
    if is_masked {
        report.chip_id = [0; 64];
    }
    Ok(report)
}

fn chip_id_length(product: Product) -> usize {
    if product == Product::Turin { 8 } else { 64 }
}

fn signing_key(report: &[u8]) -> Result<SigningKey, Reason> {
    let key_info = report.get(KEY_INFO).copied().unwrap_or(u8::MAX);
    require!(
        key_info & 0b10 == 0,
        SigningKey,
        "the report is unsigned, because the host masks the chip key"
    );
    match key_info >> 2 & 0b111 {
        0 => Ok(SigningKey::Vcek),
        1 => Ok(SigningKey::Vlek),
        other => Err(Reason::new(
            Code::SigningKey,
            format!("the report names signing key {other}, which is no VCEK (0) or VLEK (1)"),
        )),
    }
}

/// Read from the bytes, because `sev` sets bit 17 when it gives the policy as a number.
fn guest_policy(report: &[u8]) -> u64 {
    report.get(8..).and_then(<[u8]>::first_chunk).copied().map_or(0, u64::from_le_bytes)
}

fn claims(report: &AttestationReport, policy: u64, key: SigningKey) -> SnpClaims {
    let tcb = |TcbVersion { fmc, bootloader, tee, snp, microcode }| SnpTcb {
        fmc,
        bootloader,
        tee,
        snp,
        microcode,
    };
    let firmware =
        |version: Version| FirmwareVersion([version.major, version.minor, version.build]);
    let vectors = report.launch_mit_vector.zip(report.current_mit_vector);
    SnpClaims {
        product: None,
        report_version: report.version,
        signing_key: match key {
            SigningKey::Vcek => "vcek",
            SigningKey::Vlek => "vlek",
        },
        vlek_provider: None,
        measurement: Hex(report.measurement),
        report_data: Hex(report.report_data),
        host_data: Hex(report.host_data),
        chip_id: Hex(report.chip_id),
        vmpl: report.vmpl,
        debug: policy & POLICY_DEBUG != 0,
        policy,
        platform_info: report.plat_info.into(),
        firmware: firmware(report.current),
        committed_firmware: firmware(report.committed),
        mitigations: vectors.map(|(launch, current)| Mitigations { launch, current }),
        id_key: Some(Hex(report.id_key_digest)).filter(|digest| digest.0 != [0; 48]),
        author_key: report.key_info.author_key_en().then_some(Hex(report.author_key_digest)),
        guest_svn: report.guest_svn,
        family_id: Hex(report.family_id),
        image_id: Hex(report.image_id),
        tcb: SnpTcbs {
            reported: tcb(report.reported_tcb),
            current: tcb(report.current_tcb),
            committed: tcb(report.committed_tcb),
            launch: tcb(report.launch_tcb),
        },
    }
}

fn check_signature(report: &[u8], leaf: &Certificate) -> Result<(), Reason> {
    let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, leaf.public_key());
    let verified = report.split_at_checked(SIGNED_LEN).is_some_and(|(signed, field)| {
        big_endian_signature(field).is_some_and(|signature| key.verify(signed, &signature).is_ok())
    });
    require!(
        verified,
        ReportSignature,
        "the report is not signed by the key in {:?}: it was changed, or the certificate is for \
         another chip or TCB",
        leaf.name()
    );
    Ok(())
}

/// R and S are 72 little-endian bytes each. All that P-384 leaves unused must be zero.
fn big_endian_signature(field: &[u8]) -> Option<Vec<u8>> {
    let (r, rest) = field.split_at_checked(48)?;
    let (r_padding, rest) = rest.split_at_checked(24)?;
    let (s, padding) = rest.split_at_checked(48)?;
    let padded_with_zeros = r_padding.iter().chain(padding).all(|byte| *byte == 0);
    padded_with_zeros.then(|| r.iter().rev().chain(s.iter().rev()).copied().collect())
}

fn check_product(report: &AttestationReport, chain: &Chain<'_>) -> Result<(), Reason> {
    let product = chain.product();
    // The certificate may add a stepping, as in "Milan-B0".
    let certified = text_extension(chain.leaf, PRODUCT_NAME).unwrap_or_default();
    require!(
        certified.split('-').next() == Some(product.name()),
        ProductMismatch,
        "the certificate is for product {certified:?}, under the root for {}",
        product.name()
    );
    // Version 2 has no CPUID.
    let Some((family, model)) = report.cpuid_fam_id.zip(report.cpuid_mod_id) else { return Ok(()) };
    require!(
        matches!(
            (Generation::identify_cpu(family, model), product),
            (Ok(Generation::Milan), Product::Milan)
                | (Ok(Generation::Genoa), Product::Genoa)
                | (Ok(Generation::Turin), Product::Turin)
        ),
        ProductMismatch,
        "the report's CPU (family {family:#x}, model {model:#x}) is no {}",
        product.name()
    );
    Ok(())
}

/// The key is derived from the certified TCB, so old firmware cannot sign for a newer one.
fn check_certified_tcb(reported: SnpTcb, chain: &Chain<'_>) -> Result<(), Reason> {
    let show = |level: Option<u8>| level.map_or("missing".to_owned(), |level| level.to_string());
    let has_fmc = chain.product() == Product::Turin || reported.fmc.is_some();
    let components = [
        ("bootloader", BOOTLOADER_SPL, Some(reported.bootloader)),
        ("tee", TEE_SPL, Some(reported.tee)),
        ("snp", SNP_SPL, Some(reported.snp)),
        ("microcode", MICROCODE_SPL, Some(reported.microcode)),
    ];
    let fmc = has_fmc.then_some(("fmc", FMC_SPL, reported.fmc));
    for (name, id, reported) in components.into_iter().chain(fmc) {
        let certified = chain.leaf.extension(id).and_then(|value| u8::from_der(value).ok());
        require!(
            certified.is_some() && certified == reported,
            TcbMismatch,
            "the {name} level is {} in the report and {} in the certificate",
            show(reported),
            show(certified)
        );
    }
    Ok(())
}

fn check_tcb_order(tcb: &SnpTcbs) -> Result<(), Reason> {
    for (which, other) in [("reported", tcb.reported), ("committed", tcb.committed)] {
        if let Some((name, current, level)) = tcb.current.below(other).next() {
            let message =
                format!("the {which} {name} level {level} is above the current level {current}");
            return Err(Reason::new(Code::TcbMismatch, message));
        }
    }
    Ok(())
}

fn check_chip_id(chip_id: &Hex<64>, chain: &Chain<'_>) -> Result<(), Reason> {
    let certified = chain.leaf.extension(HARDWARE_ID).unwrap_or_default();
    let length = chip_id_length(chain.product());
    let padded = certified.iter().copied().chain(std::iter::repeat(0)).take(64);
    // A host may mask the id. The signature still ties the report to the certified chip.
    let masked = chip_id.0 == [0; 64];
    require!(
        certified.len() == length && (masked || padded.eq(chip_id.0)),
        ChipIdMismatch,
        "the report is from chip {chip_id}, and the VCEK is for {:?}",
        hex::encode(certified)
    );
    Ok(())
}

fn vlek_provider(leaf: &Certificate) -> Result<String, Reason> {
    text_extension(leaf, CLOUD_PROVIDER)
        .ok_or_else(|| Reason::new(Code::SigningKey, "the VLEK names no cloud provider"))
}

fn check_guest_policy(policy: u64) -> [Result<(), Reason>; 3] {
    [
        (POLICY_DEBUG, 0, Code::Debug, "lets the host debug the guest and read its memory"),
        (POLICY_MIGRATE_MA, 0, Code::Migratable, "lets a migration agent export the guest"),
        (POLICY_MUST_BE_ONE, POLICY_MUST_BE_ONE, Code::ReservedBits, "has bit 17 clear"),
    ]
    .map(|(mask, wanted, code, problem)| match policy & mask == wanted {
        true => Ok(()),
        false => Err(Reason::new(code, format!("the guest policy {policy:#x} {problem}"))),
    })
}

fn text_extension(certificate: &Certificate, id: ObjectIdentifier) -> Option<String> {
    Some(Ia5StringRef::from_der(certificate.extension(id)?).ok()?.as_str().to_owned())
}
