//! The layout of the report that Azure's paravisor, the HCL, keeps in its vTPM.

use aws_lc_rs::digest::{Algorithm, SHA256, SHA384, SHA512, digest};

use crate::Kind;

const HARDWARE_REPORT: usize = 32;
const SNP_REPORT_BYTES: usize = 1184;
const TD_REPORT_BYTES: usize = 1024;
/// Five 32-bit fields, then the claims. The place is the same for both kinds of hardware.
const RUNTIME_DATA: usize = HARDWARE_REPORT + SNP_REPORT_BYTES;

/// The parts of a paravisor's report, unchecked.
#[derive(Clone, Copy, Debug)]
pub struct HclReport<'a> {
    /// [`Kind::AzureSnp`] or [`Kind::AzureTdx`].
    pub kind: Kind,
    /// The SEV-SNP report or the TD report.
    pub hardware: &'a [u8],
    /// The runtime claims, in JSON.
    pub claims: &'a [u8],
    hash: &'static Algorithm,
}

impl<'a> HclReport<'a> {
    /// Splits a report, which may be padded. A VM that is not confidential has one that gives `None`.
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let field = |index: usize| {
            Some(u32::from_le_bytes(*bytes.get(RUNTIME_DATA + 4 * index..)?.first_chunk()?))
        };
        let (version, hardware, hash, length) = (field(1)?, field(2)?, field(3)?, field(4)?);
        if !bytes.starts_with(b"HCLA") || version != 1 {
            return None;
        }
        let (kind, size) = match hardware {
            2 => (Kind::AzureSnp, SNP_REPORT_BYTES),
            4 => (Kind::AzureTdx, TD_REPORT_BYTES),
            _ => return None,
        };
        let hash = match hash {
            1 => &SHA256,
            2 => &SHA384,
            3 => &SHA512,
            _ => return None,
        };
        let hardware = bytes.get(HARDWARE_REPORT..HARDWARE_REPORT + size)?;
        let claims = bytes.get(RUNTIME_DATA + 20..)?.get(..length as usize)?;
        Some(Self { kind, hardware, claims, hash })
    }

    /// The report data by which the hardware vouches for the claims: their hash, then zeros.
    pub fn claims_hash(&self) -> [u8; 64] {
        let hash = digest(self.hash, self.claims);
        std::array::from_fn(|index| hash.as_ref().get(index).copied().unwrap_or(0))
    }
}
