//! Verifies a TDX quote. `dcap-qvl` checks the signatures and finds the TCB level; what it leaves
//! to its caller, or reports without the facts, is checked here.

mod dcap;
mod event_log;
mod lag;

use std::{collections::BTreeSet, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use chrono::{DateTime, Utc};
use dcap_qvl::{
    INTEL_QE_VENDOR_ID, QuoteCollateralV3,
    intel::{PckExtension, parse_pck_extension},
    quote::{Quote, TDAttributes, TDReport10},
};
use lazaret_attester::test_root;

pub(crate) use self::event_log::is_event_log;
use crate::{
    Claims, Code, Hex, Reason, TdxClaims, TdxTcb, Unchecked, collateral::Collateral,
    findings::Findings, memo::Memo, policy::Root, reason::require, x509::Certificate,
};

/// The SHA-256 of the root that `dcap-qvl` pins, which it does not export.
const INTEL_ROOT: &str = "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3";

const TEE_TYPE_TDX: u32 = 0x81;
const KEY_TYPE_P256: u16 = 2;

const ATTRIBUTE_DEBUG: u64 = 1;
const ATTRIBUTE_PROFILING: u64 = 0b111 << 4;
const ATTRIBUTE_SERVTD_EXT: u64 = 1 << 17;
const ATTRIBUTE_SEPT_VE_DISABLE: u64 = 1 << 28;
const ATTRIBUTE_MIGRATABLE: u64 = 1 << 29;

pub(crate) fn verify(
    bytes: &[u8],
    collateral: &Collateral<'_>,
    at: DateTime<Utc>,
) -> Result<Findings, Reason> {
    let quote = parse(bytes)?;
    let body = td_report(&quote)?;
    let mut claims = claims(&quote, body);
    let mut root = Root::Intel;
    let mut reasons = attribute_objections(body);
    reasons.extend(check_service_tds(&claims, &BTreeSet::new()).err());

    let rating = Pck::find(&quote, collateral.intel.as_ref()).and_then(|pck| {
        root = pck.root;
        claims.fmspc = Some(Hex(pck.extension.fmspc));
        dcap::verify(bytes, &quote, &pck, collateral.intel.as_ref(), at)
    });
    match rating {
        Ok(tcb) => {
            reasons.extend(check_status(&tcb).err());
            claims.tcb = Some(tcb);
        }
        Err(reason) => reasons.push(reason),
    }

    let mut unchecked = Vec::new();
    match collateral.event_log.map(event_log::replay) {
        None => unchecked.push(Unchecked::EventLog),
        Some(Err(reason)) => reasons.push(reason),
        Some(Ok(replay)) => {
            claims.event_log = Some(replay.summary(&claims.rtmr));
            reasons.extend(replay.check(&claims.rtmr).err());
        }
    }

    let claims = Claims::Tdx(Box::new(claims));
    let mut findings = Findings::new(claims, root, unchecked);
    findings.refuse(reasons);
    Ok(findings)
}

/// Withdraws the objections that a policy's `tdx` table decides instead. They are raised in the
/// first place so that a caller who applies no policy refuses.
pub(crate) fn leave_to_policy(findings: &mut Findings) {
    // Without a rating, the same codes can stand for a quote that did not verify.
    if matches!(&findings.claims, Claims::Tdx(claims) if claims.tcb.is_some()) {
        let decided = [Code::TcbOutOfDate, Code::TcbStatus, Code::ServiceTdBound];
        findings.reasons.retain(|reason| !decided.contains(&reason.code));
    }
}

/// The library's decoding errors carry no cause, so the causes are told apart here.
fn parse(bytes: &[u8]) -> Result<Quote, Reason> {
    if let [low, high, 2 | 3, 0, ..] = *bytes {
        // Version 3 is SGX only, and gets its own code once it is read.
        let version = u16::from_le_bytes([low, high]);
        require!(
            matches!(version, 3..=5),
            EvidenceUnsupported,
            "the quote has version {version}; versions 4 and 5 are supported"
        );
    }
    Quote::parse(bytes).map_err(|_| {
        let message = format!(
            "these {} bytes are no whole TDX quote: it is cut short, or a type or length in it is \
             wrong",
            bytes.len()
        );
        Reason::new(Code::EvidenceMalformed, message)
    })
}

/// The library verifies SGX quotes too, and a version 5 quote names its type twice.
fn td_report(quote: &Quote) -> Result<&TDReport10, Reason> {
    let header = &quote.header;
    let body = quote.report.as_td10().filter(|_| !header.is_sgx()).ok_or_else(|| {
        Reason::new(Code::SgxQuote, "the quote is from an SGX enclave, not from a TDX guest")
    })?;
    require!(
        header.tee_type == TEE_TYPE_TDX
            && header.attestation_key_type == KEY_TYPE_P256
            && header.qe_vendor_id == INTEL_QE_VENDOR_ID,
        EvidenceUnsupported,
        "the quote has TEE type {:#x}, key type {} and vendor {}; only TDX (0x81) with ECDSA \
         P-256 (2) from Intel's quoting enclave is supported",
        header.tee_type,
        header.attestation_key_type,
        Hex(header.qe_vendor_id)
    );
    Ok(body)
}

fn claims(quote: &Quote, body: &TDReport10) -> TdxClaims {
    let td_attributes = u64::from_le_bytes(body.td_attributes);
    let at_launch = quote.report.as_td15().map(|body| body.mr_service_td);
    let since = quote.report.as_td15_ex().map(|body| body.cur_service_td_hash);
    let bound = at_launch.into_iter().chain(since).filter(|hash| *hash != [0; 48]);
    TdxClaims {
        service_tds: BTreeSet::from_iter(bound.map(Hex)).into_iter().collect(),
        quote_version: quote.header.version,
        measurement: Hex(body.mr_td),
        rtmr: [body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3].map(Hex),
        report_data: Hex(body.report_data),
        mr_config_id: Hex(body.mr_config_id),
        debug: td_attributes & ATTRIBUTE_DEBUG != 0,
        td_attributes,
        xfam: Hex(body.xfam),
        tee_tcb_svn: Hex(body.tee_tcb_svn),
        fmspc: None,
        tcb: None,
        event_log: None,
    }
}

/// The platform's certificate chain, not yet verified.
struct Pck {
    pem: String,
    certificates: Vec<Certificate>,
    extension: PckExtension,
    /// Which pinned root to verify against. A chain that only claims one then fails.
    root: Root,
}

impl Pck {
    /// The quote's own chain comes first: the one in the collateral may be another machine's.
    fn find(quote: &Quote, collateral: Option<&QuoteCollateralV3>) -> Result<Arc<Self>, Reason> {
        static PARSED: Memo<Arc<Pck>> = Memo::new(512, 8 << 10);
        let in_quote = quote.raw_cert_chain().ok().map(|pem| String::from_utf8_lossy(pem).into());
        let pem: String =
            in_quote.or_else(|| collateral?.pck_certificate_chain.clone()).ok_or_else(|| {
                let message =
                    "neither the quote nor the collateral holds the PCK certificate chain";
                Reason::new(Code::CollateralMissing, message)
            })?;
        PARSED.get_or(&[pem.as_bytes()], || Self::parse(pem.clone()).map(Arc::new))
    }

    fn parse(pem: String) -> Result<Self, Reason> {
        let malformed =
            || Reason::new(Code::EvidenceMalformed, "the PCK certificate chain cannot be read");
        let blocks = pem::parse_many(&pem).map_err(|_| malformed())?;
        let certificates = blocks.iter().map(|block| Certificate::parse(block.contents()));
        let certificates = certificates.collect::<Option<Vec<_>>>().ok_or_else(malformed)?;
        let leaf = certificates.first().ok_or_else(malformed)?;
        let extension = parse_pck_extension(leaf.der()).map_err(|_| malformed())?;

        let root = match certificates.iter().find(|certificate| certificate.is_self_issued()) {
            Some(root) if root.der() == test_root::TDX => Root::Simulated,
            Some(root) if hex::encode(digest(&SHA256, root.der())) != INTEL_ROOT => {
                let name = root.name();
                let message = format!("the PCK chain ends in {name:?}, not in Intel's pinned root");
                return Err(Reason::new(Code::UntrustedRoot, message));
            }
            _ => Root::Intel,
        };
        Ok(Self { pem, certificates, extension, root })
    }
}

/// The library returns `Ok` for every status but `Revoked`.
pub(crate) fn check_status(tcb: &TdxTcb) -> Result<(), Reason> {
    let TdxTcb { status, advisories, lagging, .. } = tcb;
    let code = match status.as_str() {
        "UpToDate" => return Ok(()),
        "OutOfDate" | "OutOfDateConfigurationNeeded" => Code::TcbOutOfDate,
        _ => Code::TcbStatus,
    };
    let mut message = format!("Intel rates the TCB as {status}, not UpToDate");
    message.extend(lagging.iter().map(|component| format!("; {component}")));
    if !advisories.is_empty() {
        message += &format!(" (see {})", advisories.join(", "));
    }
    Err(Reason::new(code, message))
}

pub(crate) fn check_service_tds(
    claims: &TdxClaims,
    allowed: &BTreeSet<Hex<48>>,
) -> Result<(), Reason> {
    require!(
        claims.td_attributes & ATTRIBUTE_SERVTD_EXT == 0,
        ServiceTdBound,
        "the TD attributes {:#x} let the host bind another service TD",
        claims.td_attributes
    );
    for hash in &claims.service_tds {
        require!(
            allowed.contains(hash),
            ServiceTdBound,
            "the service TD {hash} is bound to the guest, and is not in a policy's `tdx.service_tds`"
        );
    }
    Ok(())
}

fn attribute_objections(body: &TDReport10) -> Vec<Reason> {
    let attributes = u64::from_le_bytes(body.td_attributes);
    let set = |mask: u64| attributes & mask != 0;
    let reserved = !TDAttributes::parse(body.td_attributes).is_ok_and(|bits| bits.reserved == 0);
    let checks = [
        (set(ATTRIBUTE_DEBUG), Code::Debug, "let the host debug the guest and read its memory"),
        (set(ATTRIBUTE_PROFILING), Code::Debug, "let the host profile the guest"),
        (set(ATTRIBUTE_MIGRATABLE), Code::Migratable, "let the guest be migrated"),
        (reserved, Code::ReservedBits, "have reserved bits set"),
        (!set(ATTRIBUTE_SEPT_VE_DISABLE), Code::SeptVeDisableClear, "lack SEPT_VE_DISABLE"),
    ];
    let failed = checks.into_iter().filter(|(failed, ..)| *failed).map(|(_, code, problem)| {
        Reason::new(code, format!("the TD attributes {attributes:#x} {problem}"))
    });
    failed.collect()
}
