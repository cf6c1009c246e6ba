//! Follows Azure's evidence from the hardware's report, through the paravisor's claims, to the
//! vTPM's registers.

use lazaret_attester::{Evidence, HclReport, Kind};
use lazaret_identity::{Jwk, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tpm_quote;
use crate::{Code, Hex, Reason, reason::require};

/// Far above a real report, which fits in one index of a TPM.
const MAX_REPORT_BYTES: usize = 16 << 10;

/// What Azure's paravisor and its vTPM say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VtpmClaims {
    /// The launch measurement or MRTD, which covers the paravisor and nothing of the customer's.
    pub paravisor: Hex<48>,
    /// Chosen by the guest.
    pub report_data: Hex<64>,
    /// PCR 0 to 23 of the SHA-256 bank.
    pub pcrs: [Hex<32>; 24],
    /// Whether UEFI secure boot is on.
    pub secure_boot: bool,
    /// Whether the serial console is on.
    pub console: bool,
    /// Azure's id for the VM.
    pub vm_id: String,
}

/// The paravisor's runtime claims, which Azure Attestation repeats in its tokens.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct RuntimeClaims {
    #[serde(default)]
    keys: Vec<Value>,
    pub(super) vm_configuration: VmConfiguration,
    pub(super) user_data: Hex<64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct VmConfiguration {
    pub(super) secure_boot: bool,
    console_enabled: bool,
    #[serde(rename = "vmUniqueId")]
    pub(super) vm_id: String,
}

/// Checks every link below the hardware's signature, and returns the SEV-SNP report or TDX quote
/// with the envelope's collateral. **The claims are worth nothing until that has been verified.**
pub fn open_vtpm(evidence: &Evidence) -> Result<(Evidence, VtpmClaims), Reason> {
    let malformed = |message: &str| Reason::new(Code::EvidenceMalformed, message);
    let hcl = HclReport::read(evidence.report())
        .filter(|hcl| hcl.kind == evidence.kind() && evidence.report().len() <= MAX_REPORT_BYTES)
        .ok_or_else(|| malformed("the report is no Azure paravisor's report of this kind"))?;
    let vtpm = evidence.vtpm().ok_or_else(|| malformed("the envelope has no `vtpm`"))?;

    // A TD report has no signature, so on TDX only the quote is read.
    let (kind, report, measurement, report_data) = match (hcl.kind, vtpm.td_quote.first()) {
        (Kind::AzureSnp, None) => (Kind::SevSnp, hcl.hardware, 0x90, 0x50),
        (Kind::AzureTdx, Some(4)) => (Kind::Tdx, &vtpm.td_quote[..], 184, 568),
        (Kind::AzureTdx, Some(5)) => (Kind::Tdx, &vtpm.td_quote[..], 190, 574),
        _ => {
            return Err(malformed(
                "`vtpm.td_quote` must be a quote of version 4 or 5, on TDX only",
            ));
        }
    };
    let (paravisor, report_data) = field::<48>(report, measurement)
        .zip(field::<64>(report, report_data))
        .ok_or_else(|| malformed("the TD quote is cut short"))?;
    require!(
        report_data == hcl.claims_hash(),
        RuntimeClaimsMismatch,
        "the hardware's report data is not the hash of the paravisor's claims"
    );
    // At any other level the guest itself could have written the claims.
    require!(
        kind != Kind::SevSnp || field(report, 0x30) == Some([0; 4]),
        VmplMismatch,
        "the report is not for VMPL 0, where the paravisor runs"
    );

    let RuntimeClaims { keys, vm_configuration, user_data } = json::parse(hcl.claims)
        .map_err(|error| malformed(&format!("the paravisor's claims are unusable: {error}")))?;
    let key = keys.iter().find(|key| key.get("kid").is_some_and(|kid| kid == "HCLAkPub"));
    let key = key
        .and_then(|key| Jwk::deserialize(key).ok())
        .ok_or_else(|| Reason::new(Code::TpmQuote, "the paravisor names no attestation key"))?;
    let claims = VtpmClaims {
        paravisor: Hex(paravisor),
        report_data: user_data,
        pcrs: tpm_quote::verify(vtpm, &key, &user_data.0)?,
        secure_boot: vm_configuration.secure_boot,
        console: vm_configuration.console_enabled,
        vm_id: vm_configuration.vm_id,
    };
    let collateral = evidence.collateral().map(<[u8]>::to_vec);
    Ok((Evidence::new(kind, report.to_vec()).with_collateral(collateral), claims))
}

fn field<const N: usize>(report: &[u8], offset: usize) -> Option<[u8; N]> {
    report.get(offset..)?.first_chunk().copied()
}
