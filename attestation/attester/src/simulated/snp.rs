//! A simulated SEV-SNP report, with its certificates and CRL. Offsets are those of
//! `ATTESTATION_REPORT` in AMD's firmware ABI.

use chrono::{DateTime, Utc};
use der::{Encode, Tag};

use super::{
    Fault, Made, Platform, SNP_MEASUREMENT,
    pki::{Der, LEAF_SERIAL, Party, Period, extension, tagged},
    put,
};
use crate::{Evidence, Kind, test_root};

const ROOT_NAME: &str = "Simulated SNP Root";
const ROOT_KEY: &[u8] = include_bytes!("../../test-root/snp-root.pk8");
const INTERMEDIATE_KEY: &[u8] = include_bytes!("../../test-root/snp-intermediate.pk8");

const SIGNED_LEN: usize = 0x2a0;
const REPORT_LEN: usize = 0x4a0;
const CHIP_ID: [u8; 64] = [0x5c; 64];

const BOOTLOADER: u8 = 4;
const TEE: u8 = 1;
const SNP: u8 = 29;
const MICROCODE: u8 = 222;

pub(super) fn evidence(
    platform: &Platform,
    report_data: &[u8; 64],
    now: DateTime<Utc>,
) -> Made<Evidence> {
    let vlek = platform.vlek_provider.is_some();
    let foreign = platform.has(Fault::ForeignRoot);
    let root = Party::rsa(ROOT_NAME, if foreign { INTERMEDIATE_KEY } else { ROOT_KEY })?;
    let issues_vleks = vlek != platform.has(Fault::IntermediateOfOtherKind);
    let intermediate =
        Party::rsa(if issues_vleks { "SEV-VLEK-Milan" } else { "SEV-Milan" }, INTERMEDIATE_KEY)?;
    let leaf = Party::p384(if vlek { "SEV-VLEK" } else { "SEV-VCEK" })?;

    let mut collateral = vec![
        intermediate.certify(
            &leaf,
            LEAF_SERIAL,
            Period::certificate(now, platform.has(Fault::CertificateExpired))?,
            &leaf_extensions(platform)?,
            platform.has(Fault::CertificateForged),
        )?,
        root.certify_intermediate(&intermediate, platform, now)?,
        if foreign { root.certify_self(now)? } else { test_root::SNP.to_vec() },
    ];
    if !platform.has(Fault::CrlMissing) {
        let period = Period::crl(platform, now)?;
        collateral.push(root.root_crl(platform, period, platform.has(Fault::CrlForged))?);
    }

    let mut report = signed_part(platform, report_data)?;
    // R and S are each 72 little-endian bytes.
    for scalar in leaf.sign_fixed(&report)?.chunks(48) {
        report.extend(scalar.iter().rev().chain(&[0; 24]));
    }
    report.resize(REPORT_LEN, 0);
    Ok(Evidence::new(Kind::SevSnp, report).with_collateral(collateral))
}

fn signed_part(platform: &Platform, report_data: &[u8; 64]) -> Made<Vec<u8>> {
    let vlek = platform.vlek_provider.is_some();
    let tcb = [BOOTLOADER, TEE, 0, 0, 0, 0, SNP, MICROCODE];
    let firmware = [29, 55, 1];
    // SMT is allowed, and bit 17 must be one.
    let policy = 0x3_0000 | u64::from(platform.has(Fault::Debug)) << 19;

    let mut report = vec![0; SIGNED_LEN];
    let mut set = |offset, bytes: &[u8]| put(&mut report, offset, bytes);
    set(0x000, &[3])?; // VERSION
    set(0x008, &policy.to_le_bytes())?;
    set(0x034, &[1])?; // SIGNATURE_ALGO: ECDSA P-384 with SHA-384
    set(0x038, &tcb)?; // CURRENT_TCB
    set(0x040, &[0x25])?; // PLATFORM_INFO: SMT, ECC, alias check complete
    set(0x048, &[u8::from(vlek) << 2])?; // SIGNING_KEY
    set(0x050, report_data)?;
    set(0x090, &platform.measurement_or(SNP_MEASUREMENT)?)?;
    set(0x160, &[0xff; 32])?; // REPORT_ID_MA: no migration agent
    set(0x180, &tcb)?; // REPORTED_TCB
    set(0x188, &[0x19, 0x01, 0x01])?; // CPUID: Milan
    set(0x1a0, if vlek { &[0; 64] } else { &CHIP_ID })?;
    set(0x1e0, &tcb)?; // COMMITTED_TCB
    set(0x1e8, &firmware)?; // current build, minor and major
    set(0x1ec, &firmware)?; // committed build, minor and major
    set(0x1f0, &tcb)?; // LAUNCH_TCB
    platform.apply_patches(&mut report)?;
    Ok(report)
}

fn leaf_extensions(platform: &Platform) -> Made<Vec<Der>> {
    let amd = |arc: &str, value: &[u8]| extension(&format!("1.3.6.1.4.1.3704.1.{arc}"), value);
    let text = |text: &str| tagged(Tag::Ia5String, text.as_bytes());
    let product = if platform.has(Fault::OtherProduct) { "Genoa" } else { "Milan-B0" };

    let mut extensions = vec![
        amd("1", &0u8.to_der()?)?,
        amd("2", &text(product)?)?,
        amd("3.1", &BOOTLOADER.to_der()?)?,
        amd("3.2", &TEE.to_der()?)?,
        amd("3.3", &SNP.to_der()?)?,
        match &platform.vlek_provider {
            Some(provider) => amd("5", &text(provider)?)?,
            None => amd("4", &CHIP_ID)?,
        },
    ];
    if !platform.has(Fault::TcbExtensionMissing) {
        extensions.push(amd("3.8", &MICROCODE.to_der()?)?);
    }
    Ok(extensions)
}
