//! The versioned JSON envelope in which evidence travels.

use std::fmt;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Error;

/// The format of a report, and so where its 64 bytes of report data sit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// An AMD SEV-SNP report, with the bytes in `REPORT_DATA`.
    SevSnp,
    /// An Intel TDX quote, with the bytes in `REPORTDATA`.
    Tdx,
    /// An Azure paravisor's report on SEV-SNP, with the bytes in its claims' `user-data`.
    AzureSnp,
    /// An Azure paravisor's report on TDX, with the bytes in its claims' `user-data`.
    AzureTdx,
    /// A Google Confidential Space token, with the bytes in `eat_nonce`.
    ConfidentialSpace,
    /// An Azure Attestation token, with the bytes in the paravisor's `user-data`.
    Maa,
}

impl Kind {
    /// The name used in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::SevSnp => "sev-snp",
            Self::Tdx => "tdx",
            Self::AzureSnp => "azure-snp",
            Self::AzureTdx => "azure-tdx",
            Self::ConfidentialSpace => "confidential-space",
            Self::Maa => "maa",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A report or quote, with the collateral that the attester sends along. Nothing in it is
/// trustworthy until a verifier has appraised it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Evidence {
    version: Version,
    kind: Kind,
    report: Blob,
    #[serde(default)]
    collateral: Vec<Blob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gpus: Option<Blob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    vtpm: Option<Box<Vtpm>>,
}

/// What goes with an Azure paravisor's report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vtpm {
    /// The TPM's quote, a `TPMS_ATTEST`.
    #[serde(with = "bytes")]
    pub quote: Vec<u8>,
    /// Its RSASSA-PKCS1-v1_5 signature, with SHA-256.
    #[serde(with = "bytes")]
    pub signature: Vec<u8>,
    /// PCR 0 to 23 of the SHA-256 bank, end to end.
    #[serde(with = "bytes")]
    pub pcrs: Vec<u8>,
    /// On TDX, the quote of the TD report, which only its own machine could check.
    #[serde(default, with = "bytes", skip_serializing_if = "Vec::is_empty")]
    pub td_quote: Vec<u8>,
}

impl Vtpm {
    /// What the TPM's quote holds in place of the report data, since a TPM need not take 64 bytes.
    pub fn qualifying_data(report_data: &[u8; 64]) -> Vec<u8> {
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, report_data).as_ref().to_vec()
    }
}

impl Evidence {
    /// Wraps a raw report or quote.
    pub fn new(kind: Kind, report: Vec<u8>) -> Self {
        Self {
            version: Version,
            kind,
            report: Blob(report),
            collateral: Vec::new(),
            gpus: None,
            vtpm: None,
        }
    }

    /// Adds collateral files: certificates, CRLs, Intel's collateral or an event log.
    #[must_use]
    pub fn with_collateral(mut self, files: impl IntoIterator<Item = Vec<u8>>) -> Self {
        self.collateral.extend(files.into_iter().map(Blob));
        self
    }

    /// Drops the collateral files for which `keep` is false.
    #[must_use]
    pub fn retaining(mut self, mut keep: impl FnMut(&[u8]) -> bool) -> Self {
        self.collateral.retain(|file| keep(&file.0));
        self
    }

    /// Adds the evidence of the machine's GPUs, which the binding must have covered.
    #[must_use]
    pub fn with_gpus(self, gpus: Vec<u8>) -> Self {
        Self { gpus: Some(Blob(gpus)), ..self }
    }

    /// The evidence of the machine's GPUs.
    pub fn gpus(&self) -> Option<&[u8]> {
        self.gpus.as_ref().map(|blob| blob.0.as_slice())
    }

    /// Adds what Azure's vTPM gave.
    #[must_use]
    pub fn with_vtpm(self, vtpm: Vtpm) -> Self {
        Self { vtpm: Some(Box::new(vtpm)), ..self }
    }

    /// What Azure's vTPM gave.
    pub fn vtpm(&self) -> Option<&Vtpm> {
        self.vtpm.as_deref()
    }

    /// Reads an envelope. An unknown version is reported before anything else about it.
    pub fn from_json(json: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            #[serde(rename = "version")]
            _version: Version,
        }
        serde_json::from_slice::<Versioned>(json)
            .and_then(|_| serde_json::from_slice(json))
            .map_err(|error| Error::Envelope(error.to_string()))
    }

    /// The report's format.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The report, quote or token, as it was signed.
    pub fn report(&self) -> &[u8] {
        &self.report.0
    }

    /// The collateral files.
    pub fn collateral(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.collateral.iter().map(|blob| blob.0.as_slice())
    }
}

/// The only version there is. Any other number fails to deserialize.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Version;

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(1)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u64::deserialize(deserializer)? {
            1 => Ok(Self),
            other => Err(de::Error::custom(format_args!(
                "evidence version {other} is not supported: this build reads version 1"
            ))),
        }
    }
}

/// Bytes that travel as standard, padded base64.
#[derive(Clone, PartialEq, Eq)]
struct Blob(Vec<u8>);

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        STANDARD
            .decode(String::deserialize(deserializer)?)
            .map(Self)
            .map_err(|error| de::Error::custom(format_args!("not standard base64: {error}")))
    }
}

/// A plain field that travels as a [`Blob`].
mod bytes {
    use super::{Blob, Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        Blob(bytes.to_vec()).serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        Blob::deserialize(from).map(|blob| blob.0)
    }
}
