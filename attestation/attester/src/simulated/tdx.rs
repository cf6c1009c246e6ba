//! A simulated TDX quote, with its PCK chain, CRLs, TCB info and QE identity. Layouts are those of
//! Intel's DCAP quote format and Provisioning Certification Service.

use aws_lc_rs::digest::{SHA256, digest};
use chrono::{DateTime, SecondsFormat, Utc};
use der::{Encode, Tag};
use serde_json::{Value, json};

use super::{
    Fault, Made, Platform, TDX_MRTD, TDX_RTMRS,
    pki::{self, Der, LEAF_SERIAL, Party, Period, TCB_SIGNER_SERIAL, oid, sequence, tagged},
    put,
};
use crate::{Evidence, Kind, test_root};

const ROOT_NAME: &str = "Simulated TDX Root";
const INTEL_QE_VENDOR: u128 = 0x939a7233_f79c_4ca9_940a_0db3957f0607;
const SGX_EXTENSION: &str = "1.2.840.113741.1.13.1";

const FMSPC: [u8; 6] = *b"SIMTDX";
const CPU_SVN: [u8; 16] = [4, 4, 2, 2, 4, 1, 0, 5, 0, 0, 0, 0, 0, 0, 0, 0];
const PCE_SVN: u16 = 13;
/// The module's SVN, its major version, then the loader's SVN.
const TEE_TCB_SVN: [u8; 16] = [MODULE_SVN, 1, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const MODULE_SVN: u8 = 11;
const QE_SIGNER: [u8; 32] = [0x51; 32];
const QE_PRODUCT: u16 = 2;
const QE_SVN: u16 = 8;
const QE_ATTRIBUTES: [u8; 16] = [0x11, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const TCB_DATE: &str = "2026-01-01T00:00:00Z";

pub(super) fn evidence(
    platform: &Platform,
    report_data: &[u8; 64],
    now: DateTime<Utc>,
) -> Made<Evidence> {
    let (root, root_der) = if platform.has(Fault::ForeignRoot) {
        let root = Party::p256("Foreign Root")?.renamed(ROOT_NAME);
        let der = root.certify_self(now)?;
        (root, der)
    } else {
        (Party::p256(ROOT_NAME)?, test_root::TDX.to_vec())
    };
    let ca = Party::p256("Simulated PCK Platform CA")?;
    let pck = Party::p256("Simulated PCK Certificate")?;
    let signer = Party::p256("Simulated TCB Signing")?;

    let ca_der = root.certify_intermediate(&ca, platform, now)?;
    let pck_der = ca.certify(
        &pck,
        LEAF_SERIAL,
        Period::certificate(now, platform.has(Fault::CertificateExpired))?,
        &[pki::basic_constraints(false)?, sgx_extension()?],
        platform.has(Fault::CertificateForged),
    )?;
    let signer_der = root.certify(
        &signer,
        TCB_SIGNER_SERIAL,
        Period::certificate(now, false)?,
        &[pki::basic_constraints(false)?],
        platform.has(Fault::TcbSignerForged),
    )?;

    let crl_period = Period::crl(platform, now)?;
    let revoked = platform.has(Fault::CertificateRevoked).then_some(LEAF_SERIAL);
    let tcb_info = tcb_info(platform, now)?.to_string();
    let qe_identity = qe_identity(platform, now)?.to_string();
    let collateral = json!({
        "pck_crl_issuer_chain": pem_chain(&[&ca_der, &root_der]),
        "root_ca_crl": hex::encode(root.root_crl(platform, crl_period, false)?),
        "pck_crl": hex::encode(ca.crl(revoked, crl_period, platform.has(Fault::CrlForged))?),
        "tcb_info_issuer_chain": pem_chain(&[&signer_der, &root_der]),
        "tcb_info_signature": hex::encode(signer.sign_fixed(tcb_info.as_bytes())?),
        "tcb_info": tcb_info,
        "qe_identity_issuer_chain": pem_chain(&[&signer_der, &root_der]),
        "qe_identity_signature": hex::encode(signer.sign_fixed(qe_identity.as_bytes())?),
        "qe_identity": qe_identity,
    });

    let mut quote = signed_part(platform, report_data)?;
    let chain = pem_chain(&[&pck_der, &ca_der, &root_der]);
    quote.extend(sized(&signature_data(platform, &quote, &pck, &chain)?)?);
    Ok(Evidence::new(Kind::Tdx, quote).with_collateral([collateral.to_string().into_bytes()]))
}

/// The quote's header and body.
fn signed_part(platform: &Platform, report_data: &[u8; 64]) -> Made<Vec<u8>> {
    const SEPT_VE_DISABLE: u64 = 1 << 28;
    let attributes = SEPT_VE_DISABLE | u64::from(platform.has(Fault::Debug));
    let mut body = vec![0; 584];
    put(&mut body, 0, &TEE_TCB_SVN)?;
    put(&mut body, 120, &attributes.to_le_bytes())?;
    put(&mut body, 128, &[0xe7, 0x02, 0x06])?; // XFAM
    put(&mut body, 136, &platform.measurement_or(TDX_MRTD)?)?;
    put(&mut body, 328, &hex::decode(TDX_RTMRS.concat())?)?;
    put(&mut body, 520, report_data)?;

    let mut quote = vec![0; 48];
    put(&mut quote, 0, &[4, 0, 2, 0, 0x81])?; // version, ECDSA P-256 key, TDX
    put(&mut quote, 12, &INTEL_QE_VENDOR.to_be_bytes())?;
    if platform.has(Fault::ServiceTd) {
        // Only the TD 1.5 body (type 3, in a version 5 quote) has MRSERVICETD.
        body.extend(TEE_TCB_SVN.iter().chain(&[0x5e; 48]));
        put(&mut quote, 0, &[5])?;
        body = typed(3, &body)?;
    }
    quote.extend(body);
    platform.apply_patches(&mut quote)?;
    Ok(quote)
}

/// The attestation key signs the quote, the quoting enclave's report names that key, and the PCK
/// signs that report.
fn signature_data(platform: &Platform, signed: &[u8], pck: &Party, chain: &str) -> Made<Vec<u8>> {
    let key = Party::p256("Simulated Attestation Key")?;
    let vouched_for = if platform.has(Fault::OtherAttestationKey) { pck } else { &key };
    let auth_data: Vec<u8> = (0..32).collect();
    let key_hash = digest(&SHA256, &[vouched_for.coordinates()?, auth_data.clone()].concat());
    let svn = QE_SVN - u16::from(platform.has(Fault::QeOutOfDate));

    let mut report = vec![0; 384];
    put(&mut report, 0, &CPU_SVN)?;
    put(&mut report, 48, &QE_ATTRIBUTES)?;
    put(&mut report, 128, if platform.has(Fault::OtherQe) { &[0xee; 32] } else { &QE_SIGNER })?;
    put(&mut report, 256, &QE_PRODUCT.to_le_bytes())?;
    put(&mut report, 258, &svn.to_le_bytes())?;
    put(&mut report, 320, key_hash.as_ref())?;
    for (fault, offset, byte) in [
        (Fault::QeOtherMiscselect, 16, 1),
        (Fault::QeDebug, 48, 0x13),
        (Fault::QeOtherAttributes, 48, 0x31),
        (Fault::QeOtherProduct, 256, 1),
    ] {
        if platform.has(fault) {
            put(&mut report, offset, &[byte])?;
        }
    }

    let signature = pck.sign_fixed(&report)?;
    let auth_len = u16::try_from(auth_data.len())?.to_le_bytes().to_vec();
    let certification = [report, signature, auth_len, auth_data, typed(5, chain.as_bytes())?];
    Ok([key.sign_fixed(signed)?, key.coordinates()?, typed(6, &certification.concat())?].concat())
}

fn sized(data: &[u8]) -> Made<Vec<u8>> {
    Ok([&u32::try_from(data.len())?.to_le_bytes(), data].concat())
}

fn typed(data_type: u16, data: &[u8]) -> Made<Vec<u8>> {
    Ok([data_type.to_le_bytes().to_vec(), sized(data)?].concat())
}

fn pem_chain(certificates: &[&Der]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let block =
        |der: &&Der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), config);
    certificates.iter().map(block).collect()
}

fn sgx_extension() -> Made<Der> {
    let entry = |arc: &str, value| sequence(&[oid(&format!("{SGX_EXTENSION}.{arc}"))?, value]);
    let octets = |bytes: &[u8]| tagged(Tag::OctetString, bytes);

    let mut tcb = Vec::new();
    for (component, svn) in (1..).zip(CPU_SVN) {
        tcb.push(entry(&format!("2.{component}"), svn.to_der()?)?);
    }
    tcb.push(entry("2.17", PCE_SVN.to_der()?)?);
    tcb.push(entry("2.18", octets(&CPU_SVN)?)?);
    let entries = [
        entry("1", octets(&[0x5c; 16])?)?, // PPID
        entry("2", sequence(&tcb)?)?,
        entry("3", octets(&[0, 0])?)?, // PCE id
        entry("4", octets(&FMSPC)?)?,
        entry("5", tagged(Tag::Enumerated, &[1])?)?, // SGX type: scalable
    ];
    pki::extension(SGX_EXTENSION, &sequence(&entries)?)
}

fn tcb_info(platform: &Platform, now: DateTime<Utc>) -> Made<Value> {
    let period = Period::document(now, platform.has(Fault::TcbInfoExpired))?;
    let components = |svns: [u8; 16]| svns.map(|svn| json!({ "svn": svn }));
    let (signer, attributes, mask) = ("00".repeat(48), "00".repeat(8), "FF".repeat(8));
    let mut cpu_svn = CPU_SVN;
    put(&mut cpu_svn, 15, &[u8::from(platform.has(Fault::SgxComponentBehind))])?;
    Ok(json!({
        "id": if platform.has(Fault::SgxTcbInfo) { "SGX" } else { "TDX" },
        "version": 3,
        "issueDate": timestamp(period.from),
        "nextUpdate": timestamp(period.until),
        "fmspc": hex::encode(if platform.has(Fault::OtherFmspc) { [0; 6] } else { FMSPC }),
        "pceId": if platform.has(Fault::OtherPceId) { "0001" } else { "0000" },
        "tcbType": 0,
        "tcbEvaluationDataNumber": 1,
        "tdxModule": { "mrsigner": signer, "attributes": attributes, "attributesMask": mask },
        "tdxModuleIdentities": [{
            "id": "TDX_01",
            "mrsigner": signer,
            "attributes": attributes,
            "attributesMask": mask,
            "tcbLevels": svn_levels(MODULE_SVN.into()),
        }],
        "tcbLevels": [{
            "tcb": {
                "sgxtcbcomponents": components(cpu_svn),
                "pcesvn": PCE_SVN + u16::from(platform.has(Fault::PceBehind)),
                "tdxtcbcomponents": components(TEE_TCB_SVN),
            },
            "tcbDate": TCB_DATE,
            "tcbStatus": platform.tcb_status,
            "advisoryIDs": platform.advisories,
        }],
    }))
}

fn qe_identity(platform: &Platform, now: DateTime<Utc>) -> Made<Value> {
    let period = Period::document(now, platform.has(Fault::QeIdentityExpired))?;
    Ok(json!({
        "id": if platform.has(Fault::SgxQeIdentity) { "QE" } else { "TD_QE" },
        "version": 2,
        "issueDate": timestamp(period.from),
        "nextUpdate": timestamp(period.until),
        "tcbEvaluationDataNumber": u32::from(!platform.has(Fault::QeIdentityOlder)),
        "miscselect": "00000000",
        "miscselectMask": "FFFFFFFF",
        "attributes": hex::encode_upper(QE_ATTRIBUTES),
        "attributesMask": "FBFFFFFFFFFFFFFF0000000000000000",
        "mrsigner": hex::encode_upper(QE_SIGNER),
        "isvprodid": QE_PRODUCT,
        "tcbLevels": svn_levels(QE_SVN),
    }))
}

/// `current` is up to date, and everything below it is out of date.
fn svn_levels(current: u16) -> [Value; 2] {
    let level = |svn: u16, status: &str| {
        json!({
            "tcb": { "isvsvn": svn },
            "tcbDate": TCB_DATE,
            "tcbStatus": status,
        })
    };
    [level(current, "UpToDate"), level(0, "OutOfDate")]
}

fn timestamp(at: DateTime<Utc>) -> String {
    at.to_rfc3339_opts(SecondsFormat::Secs, true)
}
