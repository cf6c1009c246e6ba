//! Checks a TPM 2.0 quote of the whole SHA-256 bank.

use aws_lc_rs::digest::{SHA256, digest};
use lazaret_attester::Vtpm;
use lazaret_identity::Jwk;

use crate::{Code, Hex, Reason, reason::require};

/// `TPM_GENERATED_VALUE` and `TPM_ST_ATTEST_QUOTE`. The key signs other things too, but a TPM
/// signs nothing from outside that starts with the first.
const QUOTE: &[u8] = b"\xffTCG\x80\x18";
/// A `TPML_PCR_SELECTION` of PCR 0 to 23 in the SHA-256 bank.
const SELECTION: &[u8] = &[0, 0, 0, 1, 0, 0x0b, 3, 0xff, 0xff, 0xff];
/// `clockInfo` and `firmwareVersion`.
const CLOCK_AND_VERSION_BYTES: usize = 17 + 8;

/// Returns the registers that `key` vouches for in this exchange.
pub(super) fn verify(
    vtpm: &Vtpm,
    key: &Jwk,
    report_data: &[u8; 64],
) -> Result<[Hex<32>; 24], Reason> {
    let refuse = |message| Reason::new(Code::TpmQuote, message);
    require!(
        key.verifies("RS256", &vtpm.quote, &vtpm.signature),
        TpmQuote,
        "the TPM's quote is not signed by the key that the paravisor names"
    );
    let (qualifying_data, pcr_digest) = read(&vtpm.quote)
        .ok_or_else(|| refuse("the signed bytes are no TPM quote of SHA-256 PCR 0 to 23"))?;
    let pcrs = match vtpm.pcrs.as_chunks() {
        (pcrs, []) => <[[u8; 32]; 24]>::try_from(pcrs).ok(),
        _ => None,
    };
    let pcrs = pcrs
        .filter(|_| digest(&SHA256, &vtpm.pcrs).as_ref() == pcr_digest)
        .ok_or_else(|| refuse("the PCR values are not the ones that the TPM quoted"))?;
    // The key outlives a reboot, so an older quote could show registers from another boot.
    require!(
        qualifying_data == Vtpm::qualifying_data(report_data),
        TpmQuote,
        "the TPM's quote was made for another exchange than the paravisor's report"
    );
    Ok(pcrs.map(Hex))
}

/// The `extraData` and `pcrDigest` of a `TPMS_ATTEST`.
fn read(quote: &[u8]) -> Option<(&[u8], &[u8])> {
    let (_signer, rest) = sized(quote.strip_prefix(QUOTE)?)?;
    let (qualifying_data, rest) = sized(rest)?;
    let (pcr_digest, rest) = sized(rest.get(CLOCK_AND_VERSION_BYTES..)?.strip_prefix(SELECTION)?)?;
    rest.is_empty().then_some((qualifying_data, pcr_digest))
}

fn sized(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (size, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u16::from_be_bytes(*size).into())
}
