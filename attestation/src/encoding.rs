//! Tells what kind of evidence a file holds, and undoes the encodings that tools save it in.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use lazaret_attester::{Evidence, Kind};

use crate::{Code, Reason, cloud, collateral, reason::require, snp};

/// Leaves room for an envelope with all the collateral that it may hold.
const MAX_FILE_BYTES: usize = 2 * collateral::MAX_BYTES;

pub(crate) fn decode(file: &[u8]) -> Result<Evidence, Reason> {
    require!(
        file.len() <= MAX_FILE_BYTES,
        EvidenceMalformed,
        "the evidence has {} bytes; the limit is {MAX_FILE_BYTES}",
        file.len()
    );
    let text = as_text(file);
    if text.starts_with(b"{") {
        return Evidence::from_json(text)
            .map_err(|error| Reason::new(Code::EvidenceMalformed, error.to_string()));
    }

    if let Some(token) = cloud::as_evidence(text) {
        return Ok(token);
    }

    // A raw report or quote has a zero byte in its version, so it is never valid hex or base64.
    let mut bytes = from_hex_or_base64(text).unwrap_or_else(|| file.to_vec());
    match bytes.as_slice() {
        // A report starts with a 32-bit version; a quote with a 16-bit one and its key type.
        [1..=255, 0, 0, 0, ..] => {
            let is_padding = |byte: &u8| *byte == 0 || byte.is_ascii_whitespace();
            if bytes.iter().skip(snp::REPORT_LEN).all(is_padding) {
                bytes.truncate(snp::REPORT_LEN);
            }
            Ok(Evidence::new(Kind::SevSnp, bytes))
        }
        [1..=255, 0, 2 | 3, 0, ..] => Ok(Evidence::new(Kind::Tdx, bytes)),
        _ => Err(Reason::new(
            Code::EvidenceMalformed,
            format!(
                "these {} bytes are no SEV-SNP report or TDX quote (raw, hex or base64), and no \
                 evidence envelope",
                file.len()
            ),
        )),
    }
}

/// The file without a byte order mark or the white space around it.
pub(crate) fn as_text(file: &[u8]) -> &[u8] {
    file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file).trim_ascii()
}

pub(crate) fn from_hex_or_base64(text: &[u8]) -> Option<Vec<u8>> {
    let digits: String = str::from_utf8(text).ok()?.split_ascii_whitespace().collect();
    let unpadded = digits.trim_end_matches('=');
    hex::decode(digits.strip_prefix("0x").unwrap_or(&digits))
        .ok()
        .or_else(|| STANDARD_NO_PAD.decode(unpadded).ok())
        .or_else(|| URL_SAFE_NO_PAD.decode(unpadded).ok())
}
