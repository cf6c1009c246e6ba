//! Reads bundles and bare reports, and sorts collateral by what it holds. Nothing is trusted here.

use serde::{Deserialize, de::IgnoredAny};

use super::{ocsp, read_rim_answer, spdm};
use crate::{
    Code, NamedBytes, Reason,
    collateral::MAX_BYTES,
    encoding::{as_text, from_hex_or_base64},
    reason::require,
    x509::Certificate,
};

pub(super) const MAX_GPUS: usize = 16;
/// These bound the signatures that one bundle can make the verifier check.
const MAX_RIMS: usize = 8;
const MAX_FILES: usize = 96;
const MAX_CERTIFICATES: usize = 24;

/// One GPU's report, with the certificates that came for it.
pub(super) struct Submitted {
    pub(super) report: Vec<u8>,
    pub(super) certificates: Vec<Certificate>,
}

#[derive(Default)]
pub(super) struct Inputs {
    pub(super) gpus: Vec<Submitted>,
    pub(super) rims: Vec<NamedBytes>,
    pub(super) responses: Vec<NamedBytes>,
}

/// What `nvattest collect-evidence` prints, with room for collateral.
#[derive(Deserialize)]
struct Bundle {
    evidences: Vec<Entry>,
    #[serde(default)]
    collateral: Vec<String>,
}

/// Its `arch` and `nonce` are unsigned, and so are not read.
#[derive(Deserialize)]
struct Entry {
    evidence: String,
    certificate: String,
}

/// Whether a file looks like a GPU's report (raw, hex or base64) or a bundle, sound or not.
pub fn is_evidence(file: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Marked {
        #[serde(rename = "evidences")]
        _evidences: IgnoredAny,
    }
    let text = as_text(file);
    match text.first() {
        Some(b'{') => serde_json::from_slice::<Marked>(text).is_ok(),
        Some(b'[') => serde_json::from_slice::<Vec<Entry>>(text).is_ok(),
        _ => decoded(file).starts_with(&spdm::REQUEST),
    }
}

/// Whether a file looks like a manifest, the RIM service's answer or an OCSP response.
pub fn is_collateral(file: &[u8]) -> bool {
    as_rim(file).is_some() || ocsp::is_response(&decoded(file))
}

impl Inputs {
    pub(super) fn of_bundle(bundle: &[u8], files: &[NamedBytes]) -> Result<Self, Reason> {
        check_size(bundle)?;
        let text = as_text(bundle);
        let parsed = if text.starts_with(b"[") {
            serde_json::from_slice(text).map(|evidences| Bundle { evidences, collateral: vec![] })
        } else {
            serde_json::from_slice(text)
        };
        let Bundle { evidences, collateral } = parsed.map_err(|error| {
            let message = format!("the GPUs' evidence is not what nvattest prints: {error}");
            Reason::new(Code::EvidenceMalformed, message)
        })?;
        require!(
            (1..=MAX_GPUS).contains(&evidences.len()) && collateral.len() <= MAX_FILES,
            EvidenceMalformed,
            "a bundle holds 1 to {MAX_GPUS} GPUs and at most {MAX_FILES} collateral files"
        );

        let mut inputs = Self::default();
        let sent = collateral.iter().enumerate().map(|(index, file)| {
            NamedBytes::new(format!("the bundle's collateral[{index}]"), decoded(file.as_bytes()))
        });
        let shared = inputs.add_files(&[sent.collect(), files.to_vec()].concat())?;
        for Entry { evidence, certificate } in evidences {
            let mut certificates = shared.clone();
            add_certificates(&mut certificates, "a GPU's chain", &decoded(certificate.as_bytes()))?;
            inputs.gpus.push(Submitted { report: decoded(evidence.as_bytes()), certificates });
        }
        Ok(inputs)
    }

    /// A bundle or a bare report.
    pub(super) fn of_file(file: &[u8], files: &[NamedBytes]) -> Result<Self, Reason> {
        if matches!(as_text(file), [b'{' | b'[', ..]) {
            return Self::of_bundle(file, files);
        }
        check_size(file)?;
        let mut inputs = Self::default();
        let certificates = inputs.add_files(files)?;
        inputs.gpus.push(Submitted { report: decoded(file), certificates });
        Ok(inputs)
    }

    /// Returns the certificates among the files.
    fn add_files(&mut self, files: &[NamedBytes]) -> Result<Vec<Certificate>, Reason> {
        require!(
            files.len() <= 2 * MAX_FILES
                && files.iter().map(|file| file.bytes.len()).sum::<usize>() <= MAX_BYTES,
            CollateralUnrecognized,
            "the GPUs' collateral is over the limit of {} files and {MAX_BYTES} bytes",
            2 * MAX_FILES
        );
        let mut certificates = Vec::new();
        for NamedBytes { name, bytes } in files {
            let (list, bytes) = match (as_rim(bytes), decoded(bytes)) {
                (Some(rim), _) => (&mut self.rims, rim),
                (None, der) if ocsp::is_response(&der) => (&mut self.responses, der),
                (None, other) => {
                    add_certificates(&mut certificates, name, &other)?;
                    continue;
                }
            };
            if list.iter().all(|known| known.bytes != bytes) {
                list.push(NamedBytes::new(name, bytes));
            }
        }
        require!(
            self.rims.len() <= MAX_RIMS,
            CollateralUnrecognized,
            "there are more than {MAX_RIMS} manifests"
        );
        Ok(certificates)
    }
}

fn check_size(evidence: &[u8]) -> Result<(), Reason> {
    require!(
        evidence.len() <= MAX_BYTES,
        EvidenceMalformed,
        "the GPUs' evidence has {} bytes; the limit is {MAX_BYTES}",
        evidence.len()
    );
    Ok(())
}

pub(super) fn as_rim(file: &[u8]) -> Option<Vec<u8>> {
    let text = as_text(file);
    match text.first()? {
        b'<' => Some(text.to_vec()),
        b'{' => read_rim_answer(text).ok(),
        _ => None,
    }
}

pub(super) fn add_certificates(
    certificates: &mut Vec<Certificate>,
    name: &str,
    file: &[u8],
) -> Result<(), Reason> {
    let blocks = pem::parse_many(as_text(file)).unwrap_or_default();
    let ders: Vec<_> = blocks.iter().map(pem::Pem::contents).collect();
    for der in if ders.is_empty() { vec![file] } else { ders } {
        require!(
            certificates.len() < MAX_CERTIFICATES,
            CollateralUnrecognized,
            "{name} is over the limit of {MAX_CERTIFICATES} certificates"
        );
        certificates.push(Certificate::parse(der).ok_or_else(|| {
            let message = format!("{name} is no certificate (PEM or DER), RIM or OCSP response");
            Reason::new(Code::CollateralUnrecognized, message)
        })?);
    }
    Ok(())
}

/// Undoes hex or base64. Anything else stays as it is.
pub(super) fn decoded(file: &[u8]) -> Vec<u8> {
    from_hex_or_base64(as_text(file)).unwrap_or_else(|| file.to_vec())
}
