//! Sorts collateral files by what they hold, whatever their names and order. Nothing is trusted
//! here.

use std::sync::Arc;

use dcap_qvl::QuoteCollateralV3;
use lazaret_attester::{Evidence, Kind};

use crate::{
    Code, Reason, encoding,
    memo::Memo,
    reason::require,
    tdx,
    x509::{Certificate, Crl},
};

pub(crate) const MAX_BYTES: usize = 4 << 20;

/// Bounds the signatures that one piece of evidence can make the verifier check.
const MAX_ITEMS: usize = 24;

/// A collateral file, with the name that messages call it by.
#[derive(Clone, Debug)]
pub struct NamedBytes {
    /// Usually the file's path.
    pub name: String,
    /// Its content.
    pub bytes: Vec<u8>,
}

impl NamedBytes {
    /// Names some bytes.
    pub fn new(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), bytes: bytes.into() }
    }
}

#[derive(Default)]
pub(crate) struct Collateral<'a> {
    pub(crate) certificates: Vec<Certificate>,
    pub(crate) crls: Vec<Crl>,
    pub(crate) intel: Option<QuoteCollateralV3>,
    pub(crate) event_log: Option<&'a [u8]>,
}

impl<'a> Collateral<'a> {
    /// Reads what the attester sent along, then `files`.
    pub(crate) fn read(evidence: &'a Evidence, files: &'a [NamedBytes]) -> Result<Self, Reason> {
        let sent = evidence.collateral().enumerate();
        let sent =
            sent.map(|(index, bytes)| (format!("the envelope's collateral[{index}]"), bytes));
        let given = files.iter().map(|file| (file.name.clone(), file.bytes.as_slice()));

        let mut collateral = Self::default();
        let mut total = 0;
        for (index, (name, bytes)) in sent.chain(given).enumerate() {
            total += bytes.len();
            require!(
                index < MAX_ITEMS && total <= MAX_BYTES,
                CollateralUnrecognized,
                "{name} is over the limit of {MAX_ITEMS} collateral files and {MAX_BYTES} bytes"
            );
            collateral.add_file(evidence.kind(), &name, bytes)?;
        }
        Ok(collateral)
    }

    fn add_file(&mut self, kind: Kind, name: &str, bytes: &'a [u8]) -> Result<(), Reason> {
        let text = encoding::as_text(bytes);
        if tdx::is_event_log(bytes) {
            check_applies(kind, Kind::Tdx, name, "a TDX event log")?;
            return set_once(&mut self.event_log, bytes, name, "event log");
        }
        if text.starts_with(b"{") {
            let intel = parse_intel(text).map_err(|error| {
                unrecognized(name, &format!("is JSON, but not Intel's collateral: {error}"))
            })?;
            check_applies(kind, Kind::Tdx, name, "Intel's collateral")?;
            return set_once(&mut self.intel, intel, name, "set of Intel's collateral");
        }

        let blocks = pem::parse_many(text)
            .map_err(|error| unrecognized(name, &format!("is broken PEM: {error}")))?;
        if blocks.is_empty() {
            return self.add_der(kind, name, bytes);
        }
        blocks.iter().try_for_each(|block| self.add_der(kind, name, block.contents()))
    }

    fn add_der(&mut self, kind: Kind, name: &str, der: &[u8]) -> Result<(), Reason> {
        require!(
            self.certificates.len() + self.crls.len() < MAX_ITEMS,
            CollateralUnrecognized,
            "{name} is over the limit of {MAX_ITEMS} certificates and CRLs"
        );
        if let Some(certificate) = Certificate::parse(der) {
            self.certificates.push(certificate);
        } else if let Some(crl) = Crl::parse(der) {
            check_applies(kind, Kind::SevSnp, name, "a CRL outside Intel's collateral")?;
            self.crls.push(crl);
        } else {
            return Err(unrecognized(
                name,
                "is no certificate or CRL (PEM or DER), collateral JSON or CC event log",
            ));
        }
        Ok(())
    }
}

/// Every quote from one family of platforms comes with the same file.
fn parse_intel(json: &[u8]) -> serde_json::Result<QuoteCollateralV3> {
    static PARSED: Memo<Arc<QuoteCollateralV3>> = Memo::new(64, 128 << 10);
    PARSED.get_or(&[json], || serde_json::from_slice(json).map(Arc::new)).map(Arc::unwrap_or_clone)
}

fn unrecognized(name: &str, problem: &str) -> Reason {
    Reason::new(Code::CollateralUnrecognized, format!("{name} {problem}"))
}

/// Passing over a file would let its giver believe that it was checked.
fn check_applies(kind: Kind, usable_for: Kind, name: &str, what: &str) -> Result<(), Reason> {
    require!(
        kind == usable_for,
        CollateralMismatch,
        "{name} is {what}, which does not apply to {kind} evidence"
    );
    Ok(())
}

fn set_once<T: PartialEq>(
    slot: &mut Option<T>,
    value: T,
    name: &str,
    what: &str,
) -> Result<(), Reason> {
    require!(
        slot.as_ref().is_none_or(|known| *known == value),
        CollateralMismatch,
        "{name} is a second, different {what}; give only one"
    );
    *slot = Some(value);
    Ok(())
}
