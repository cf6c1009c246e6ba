//! What the verifier learns about GPUs, before any policy is applied.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Hex, Reason, reason::add_new};

/// A generation of GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Architecture {
    /// H100 and H200.
    Hopper,
    /// B200 and its kin.
    Blackwell,
}

impl Architecture {
    /// From a name that starts with the chip's, such as `GH100`.
    pub(super) fn of_chip(name: &str) -> Option<Self> {
        match name.as_bytes() {
            [b'G', b'H', b'0'..=b'9', ..] => Some(Self::Hopper),
            [b'G', b'B', b'0'..=b'9', ..] => Some(Self::Blackwell),
            _ => None,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Hopper => "hopper",
            Self::Blackwell => "blackwell",
        }
    }
}

/// How a GPU is given to its confidential VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// One GPU is passed through.
    Spt,
    /// Several are passed through, with encrypted links.
    Mpt,
    /// Protected PCIe: several, with links that pass through switches in clear.
    Ppcie,
    /// The driver is too old to say.
    Unstated,
}

impl Mode {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Spt => "spt",
            Self::Mpt => "mpt",
            Self::Ppcie => "ppcie",
            Self::Unstated => "unstated",
        }
    }
}

/// A driver's version, such as `580.95.05`. Versions compare by number.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DriverVersion {
    numbers: [u16; 3],
    /// NVIDIA's names for manifests keep the leading zeros.
    text: String,
}

impl DriverVersion {
    pub(super) fn numbers(&self) -> [u16; 3] {
        self.numbers
    }
}

impl FromStr for DriverVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.len() <= 17 && text.bytes().all(|c| c == b'.' || c.is_ascii_digit());
        let parts: Option<Vec<u16>> = text.split('.').map(|part| part.parse().ok()).collect();
        let numbers = match parts.as_deref() {
            Some(&[major, minor]) if is_plain => [major, minor, 0],
            Some(&[major, minor, patch]) if is_plain => [major, minor, patch],
            _ => return Err(format!("{text:?} is no driver version like \"580.95.05\"")),
        };
        Ok(Self { numbers, text: text.to_owned() })
    }
}

impl fmt::Display for DriverVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for DriverVersion {
    fn eq(&self, other: &Self) -> bool {
        self.numbers == other.numbers
    }
}

impl Eq for DriverVersion {}

impl PartialOrd for DriverVersion {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for DriverVersion {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.numbers.cmp(&other.numbers)
    }
}

/// A VBIOS version, such as `96.00.9F.00.01`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VbiosVersion(pub(super) [u8; 5]);

impl FromStr for VbiosVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 5];
        if text.split('.').all(|part| part.len() == 2)
            && hex::decode_to_slice(text.replace('.', ""), &mut bytes).is_ok()
        {
            return Ok(Self(bytes));
        }
        Err(format!("{text:?} is no VBIOS version like \"96.00.9F.00.01\""))
    }
}

impl fmt::Display for VbiosVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02X}")).join("."))
    }
}

macro_rules! serialized_as_text {
    ($($version:ty),+) => {$(
        impl TryFrom<String> for $version {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$version> for String {
            fn from(version: $version) -> Self {
                version.to_string()
            }
        }
    )+};
}
serialized_as_text!(DriverVersion, VbiosVersion);

/// What one GPU's signed report and certificates say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Claims {
    /// From the certificate, never from the bundle's unsigned label.
    pub architecture: Architecture,
    /// The certificate's name, such as `GH100 A01 GSP FMC LF`.
    pub model: String,
    /// The SHA-256 of the chip's own public key, which outlasts firmware updates.
    pub device: Hex<32>,
    /// The driver's version.
    pub driver: DriverVersion,
    /// The VBIOS's version.
    pub vbios: VbiosVersion,
    /// How the GPU is passed through.
    pub mode: Mode,
    /// The nonce of the SPDM request.
    pub nonce: Hex<32>,
    /// Whether the measurements match both manifests, which shows secure boot on and debug off.
    pub measurements_match: bool,
}

/// Something that the verifier had nothing to check against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unchecked {
    /// There was no binding, so the report may be old or another's.
    GpuNonce,
    /// The driver is too old to report a firmware id.
    Fwid,
    /// The driver's manifest was not given.
    DriverRim,
    /// The VBIOS's manifest was not given.
    VbiosRim,
    /// An OCSP response was not given.
    Ocsp,
    /// Traffic passes in clear through switches, whose reports are not verified.
    Switches,
}

/// The GPUs are authentic and sound, as far as was checked, exactly when `reasons` is empty.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    /// One for each GPU whose chain and signature verified.
    pub claims: Vec<Claims>,
    /// The first failure of each code.
    pub reasons: Vec<Reason>,
    /// Sorted, without repeats.
    pub unchecked: Vec<Unchecked>,
    /// Whether any GPU is under the test root, and so proves nothing.
    pub simulated: bool,
}

impl Findings {
    pub(super) fn refuse(&mut self, reasons: impl IntoIterator<Item = Reason>) {
        add_new(&mut self.reasons, reasons);
    }

    pub(super) fn skip(&mut self, unchecked: Unchecked) {
        if let Err(place) = self.unchecked.binary_search(&unchecked) {
            self.unchecked.insert(place, unchecked);
        }
    }
}
