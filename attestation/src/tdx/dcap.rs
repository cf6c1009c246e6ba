//! Calls `dcap-qvl` on a quote and Intel's collateral, and gives its failures stable codes.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use dcap_qvl::{QuoteCollateralV3, quote::Quote, verify::QuoteVerifier};
use lazaret_attester::test_root;
use serde::Deserialize;

use super::{Pck, lag};
use crate::{
    Code, Reason, TdxTcb,
    memo::Memo,
    policy::Root,
    reason::require,
    x509::{Crl, check_period},
};

/// The library's errors are text, and the first of these that one contains gives its code. Text
/// that matches none is still a refusal, as `quote_invalid`.
const CODES: &[(&str, Code)] = &[
    ("CertRevoked", Code::CertificateRevoked),
    ("CertExpired", Code::CertificateTime),
    ("CertNotValidYet", Code::CertificateTime),
    ("CrlExpired", Code::CollateralTime),
    ("CrlSignature", Code::CrlSignature),
    ("root CA CRL", Code::CrlSignature),
    ("UnknownRevocationStatus", Code::CollateralMismatch),
    ("certificate chain", Code::ChainSignature),
    ("Signature is invalid for tcb_info", Code::CollateralSignature),
    ("Signature is invalid for qe_identity", Code::CollateralSignature),
    ("Signature is invalid for qe_report", Code::QeReport),
    ("QE report hash mismatch", Code::QeReport),
    ("ISV enclave report signature", Code::ReportSignature),
    ("No matching TCB level", Code::NoMatchingTcbLevel),
    ("is below minimum required", Code::NoMatchingTcbLevel),
    ("TCB status is invalid: Revoked", Code::TcbRevoked),
    ("TDX module", Code::ModuleIdentity),
    ("non-TDX TCB info", Code::CollateralMismatch),
    ("QE ", Code::QeIdentity),
    ("TD migration", Code::Migratable),
    ("Reserved bits in TD attributes", Code::ReservedBits),
    ("SEPT_VE_DISABLE", Code::SeptVeDisableClear),
    ("SERVTD_EXT", Code::ServiceTdBound),
];

/// Authenticates the quote and returns Intel's rating, whatever that is.
///
/// Debugging and service TDs are let through so that the rating is known for such guests too. The
/// caller refuses them.
pub(super) fn verify(
    bytes: &[u8],
    quote: &Quote,
    pck: &Pck,
    collateral: Option<&QuoteCollateralV3>,
    at: DateTime<Utc>,
) -> Result<TdxTcb, Reason> {
    let collateral = collateral.ok_or_else(|| {
        let fmspc = hex::encode(pck.extension.fmspc);
        let message = format!(
            "the quote needs Intel's collateral for FMSPC {fmspc}: TCB info, QE identity and CRLs \
             in one JSON file"
        );
        Reason::new(Code::CollateralMissing, message)
    })?;
    let edition = Edition::read(collateral)?;
    edition.check_applies(pck, at)?;

    let verifier = match pck.root {
        Root::Simulated => QuoteVerifier::new(test_root::TDX.to_vec()),
        _ => QuoteVerifier::new_prod(),
    };
    let collateral =
        QuoteCollateralV3 { pck_certificate_chain: Some(pck.pem.clone()), ..collateral.clone() };
    // No certificate is valid at zero, so a time before 1970 fails too.
    let now = u64::try_from(at.timestamp()).unwrap_or(0);
    let lagging = || lag::describe(quote, &pck.extension, &collateral);
    let verified =
        verifier.allow_debug(true).allow_service_td(true).verify(bytes, &collateral, now);
    let verified = verified.map_err(|error| {
        let reason = classify(&format!("{error:#}"));
        // Levels are compared last, so by then the collateral is known to be Intel's.
        match reason.code {
            Code::NoMatchingTcbLevel | Code::TcbRevoked => {
                Reason::new(reason.code, [vec![reason.message], lagging()].concat().join("; "))
            }
            _ => reason,
        }
    })?;
    Ok(TdxTcb {
        lagging: if verified.status == "UpToDate" { Vec::new() } else { lagging() },
        status: verified.status,
        advisories: verified.advisory_ids,
        evaluation_data_number: edition.number(),
    })
}

fn classify(error: &str) -> Reason {
    let listed = CODES.iter().find(|(text, _)| error.contains(text));
    let code = listed.map_or(Code::QuoteInvalid, |(_, code)| *code);
    Reason::new(code, format!("the quote does not verify: {error}"))
}

/// The part of the TCB info or QE identity that says when and where it applies.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Scope {
    issue_date: DateTime<Utc>,
    next_update: DateTime<Utc>,
    tcb_evaluation_data_number: u32,
    #[serde(default)]
    fmspc: String,
    #[serde(default)]
    pce_id: String,
}

/// The dates and numbers of one set of collateral, which serves many quotes.
struct Edition {
    tcb_info: Scope,
    qe_identity: Scope,
    crls: [Crl; 2],
}

impl Edition {
    fn read(collateral: &QuoteCollateralV3) -> Result<Arc<Self>, Reason> {
        static PARSED: Memo<Arc<Edition>> = Memo::new(64, 64 << 10);
        let unreadable = |message: String| Reason::new(Code::CollateralUnrecognized, message);
        let scope = |what: &str, json: &str| {
            serde_json::from_str(json)
                .map_err(|error| unreadable(format!("{what} cannot be read: {error}")))
        };
        let crl = |what: &str, der: &[u8]| {
            Crl::parse(der).ok_or_else(|| unreadable(format!("the collateral's {what} is no CRL")))
        };
        let QuoteCollateralV3 { tcb_info, qe_identity, root_ca_crl, pck_crl, .. } = collateral;
        PARSED.get_or(&[tcb_info.as_bytes(), qe_identity.as_bytes(), root_ca_crl, pck_crl], || {
            Ok(Arc::new(Self {
                tcb_info: scope("the TCB info", tcb_info)?,
                qe_identity: scope("the QE identity", qe_identity)?,
                crls: [crl("root_ca_crl", root_ca_crl)?, crl("pck_crl", pck_crl)?],
            }))
        })
    }

    /// The older document counts, since either can hide a flaw.
    fn number(&self) -> u32 {
        self.tcb_info.tcb_evaluation_data_number.min(self.qe_identity.tcb_evaluation_data_number)
    }

    /// The library checks neither the PCE id nor when a CRL starts, and its other messages give no
    /// dates. These fields are not authenticated yet, which is safe because they can only refuse.
    fn check_applies(&self, pck: &Pck, at: DateTime<Utc>) -> Result<(), Reason> {
        for (what, scope) in
            [("the TCB info", &self.tcb_info), ("the QE identity", &self.qe_identity)]
        {
            check_period(Code::CollateralTime, what, scope.issue_date, scope.next_update, at)?;
        }
        let Scope { fmspc, pce_id, .. } = &self.tcb_info;
        let (our_fmspc, our_pce_id) =
            (hex::encode(pck.extension.fmspc), hex::encode(&pck.extension.pce_id));
        require!(
            fmspc.eq_ignore_ascii_case(&our_fmspc) && pce_id.eq_ignore_ascii_case(&our_pce_id),
            CollateralMismatch,
            "the platform has FMSPC {our_fmspc} and PCE id {our_pce_id}, and the TCB info is for \
             {fmspc} and {pce_id}"
        );
        self.crls.iter().try_for_each(|crl| crl.check_dates(Code::CollateralTime, at))?;
        pck.certificates.iter().try_for_each(|certificate| certificate.check_dates(at))
    }
}
