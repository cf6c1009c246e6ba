//! What a report or quote says about its guest and platform.

use std::fmt;

use lazaret_attester::Kind;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::cloud::TokenClaims;

/// Bytes that are written in lower-case hex.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hex<const N: usize>(pub [u8; N]);

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl<const N: usize> fmt::Debug for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<const N: usize> Serialize for Hex<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Failing inside the visitor lets TOML point at the string rather than at its array.
        struct Digits<const N: usize>;

        impl<const N: usize> de::Visitor<'_> for Digits<N> {
            type Value = Hex<N>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "a string of {} hex digits", 2 * N)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                let mut bytes = [0; N];
                match hex::decode_to_slice(text, &mut bytes) {
                    Ok(()) => Ok(Hex(bytes)),
                    Err(hex::FromHexError::InvalidHexCharacter { c, .. }) => {
                        Err(E::invalid_value(de::Unexpected::Char(c), &self))
                    }
                    Err(_) => Err(E::invalid_length(text.len(), &self)),
                }
            }
        }
        deserializer.deserialize_str(Digits)
    }
}

/// The claims of any platform. In JSON, `kind` tells them apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Claims {
    /// From an SEV-SNP report.
    SevSnp(Box<SnpClaims>),
    /// From a TDX quote.
    Tdx(Box<TdxClaims>),
    /// From a cloud's token.
    #[serde(rename = "cloud-token")]
    Token(Box<TokenClaims>),
}

impl Claims {
    /// Which platform made them.
    pub fn kind(&self) -> Kind {
        match self {
            Self::SevSnp(_) => Kind::SevSnp,
            Self::Tdx(_) => Kind::Tdx,
            Self::Token(token) if matches!(**token, TokenClaims::Maa(_)) => Kind::Maa,
            Self::Token(_) => Kind::ConfidentialSpace,
        }
    }

    /// The launch measurement or the MRTD, in hex. In Confidential Space, the image's digest.
    pub fn measurement(&self) -> String {
        match self {
            Self::SevSnp(claims) => claims.measurement.to_string(),
            Self::Tdx(claims) => claims.measurement.to_string(),
            Self::Token(token) => match &**token {
                TokenClaims::Maa(claims) => claims.paravisor.to_string(),
                TokenClaims::ConfidentialSpace(claims) => claims.image_digest.clone(),
            },
        }
    }

    /// The 64 bytes that the guest chose.
    pub fn report_data(&self) -> &Hex<64> {
        match self {
            Self::SevSnp(claims) => &claims.report_data,
            Self::Tdx(claims) => &claims.report_data,
            Self::Token(token) => token.report_data(),
        }
    }
}

/// What an SEV-SNP report says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SnpClaims {
    /// `Milan`, `Genoa` or `Turin`, once the chain has led to that product's root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub product: Option<&'static str>,
    /// The report's format, from 2 to 5.
    pub report_version: u32,
    /// `vcek` for a chip's key, `vlek` for a cloud provider's.
    pub signing_key: &'static str,
    /// The cloud provider that the VLEK was issued to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vlek_provider: Option<String>,
    /// The launch digest.
    pub measurement: Hex<48>,
    /// Chosen by the guest.
    pub report_data: Hex<64>,
    /// Chosen by the host at launch.
    pub host_data: Hex<32>,
    /// Zero where the host masks it.
    pub chip_id: Hex<64>,
    /// The privilege level that the report was requested for.
    pub vmpl: u32,
    /// Whether the host may debug the guest.
    pub debug: bool,
    /// The guest policy's bits.
    #[serde(serialize_with = "bits")]
    pub policy: u64,
    /// The bits of `PLATFORM_INFO`.
    #[serde(serialize_with = "bits")]
    pub platform_info: u64,
    /// The firmware that is running.
    pub firmware: FirmwareVersion,
    /// The oldest firmware that the host can roll back to.
    pub committed_firmware: FirmwareVersion,
    /// The mitigations that the firmware has verified, from version 5 on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mitigations: Option<Mitigations>,
    /// The digest of the key that signed the guest's ID block, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_key: Option<Hex<48>>,
    /// The digest of the key that signed the ID key, if one did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub author_key: Option<Hex<48>>,
    /// From the ID block.
    pub guest_svn: u32,
    /// From the ID block.
    pub family_id: Hex<16>,
    /// From the ID block.
    pub image_id: Hex<16>,
    /// The security versions.
    pub tcb: SnpTcbs,
}

/// The SEV-SNP firmware's major, minor and build numbers, written as `1.55.29`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FirmwareVersion(pub [u8; 3]);

impl fmt::Display for FirmwareVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, build] = self.0;
        write!(f, "{major}.{minor}.{build}")
    }
}

impl Serialize for FirmwareVersion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for FirmwareVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let numbers: Option<Vec<u8>> = text.split('.').map(|part| part.parse().ok()).collect();
        numbers.and_then(|numbers| numbers.try_into().ok()).map(Self).ok_or_else(|| {
            let expected = "a version in decimal, such as \"1.55.29\"";
            de::Error::invalid_value(de::Unexpected::Str(&text), &expected)
        })
    }
}

/// The two mitigation vectors of an SEV-SNP report. AMD's bulletins say what each bit means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Mitigations {
    /// When the guest was launched.
    #[serde(serialize_with = "bits")]
    pub launch: u64,
    /// Now.
    #[serde(serialize_with = "bits")]
    pub current: u64,
}

/// The four TCB versions in an SEV-SNP report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SnpTcbs {
    /// The one that the signing key is derived from.
    pub reported: SnpTcb,
    /// The one that is running.
    pub current: SnpTcb,
    /// The lowest that the host can roll back to.
    pub committed: SnpTcb,
    /// The one that was running when the guest was launched.
    pub launch: SnpTcb,
}

/// The security patch level of each SEV-SNP component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SnpTcb {
    /// The first mutable code, from Turin on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fmc: Option<u8>,
    /// The secure processor's boot loader.
    pub bootloader: u8,
    /// The secure processor's operating system.
    pub tee: u8,
    /// The SNP firmware.
    pub snp: u8,
    /// The cores' microcode.
    pub microcode: u8,
}

impl SnpTcb {
    /// Each level by its name. A product without an FMC has level 0.
    pub(crate) fn components(self) -> [(&'static str, u8); 5] {
        [
            ("fmc", self.fmc.unwrap_or(0)),
            ("bootloader", self.bootloader),
            ("tee", self.tee),
            ("snp", self.snp),
            ("microcode", self.microcode),
        ]
    }

    /// The components that are lower here than in `other`, each with both levels.
    pub(crate) fn below(self, other: Self) -> impl Iterator<Item = (&'static str, u8, u8)> {
        let pairs = self.components().into_iter().zip(other.components());
        let levels = pairs.map(|((name, ours), (_, theirs))| (name, ours, theirs));
        levels.filter(|(_, ours, theirs)| ours < theirs)
    }
}

/// What a TDX quote says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TdxClaims {
    /// The quote's format, 4 or 5.
    pub quote_version: u16,
    /// The MRTD, which covers only the guest's firmware.
    pub measurement: Hex<48>,
    /// RTMR0 to RTMR3.
    pub rtmr: [Hex<48>; 4],
    /// Chosen by the guest.
    pub report_data: Hex<64>,
    /// Chosen by the host at launch.
    pub mr_config_id: Hex<48>,
    /// Whether the host may debug the guest.
    pub debug: bool,
    /// The TD attributes' bits.
    #[serde(serialize_with = "bits")]
    pub td_attributes: u64,
    /// The CPU features that the guest may use.
    pub xfam: Hex<8>,
    /// The hashes of the service TDs that are or were bound to the guest.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub service_tds: Vec<Hex<48>>,
    /// The TDX module's security versions.
    pub tee_tcb_svn: Hex<16>,
    /// The platform's family, from its PCK certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fmspc: Option<Hex<6>>,
    /// Intel's rating, once the quote and its collateral have verified.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tcb: Option<TdxTcb>,
    /// The replay of the event log, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_log: Option<EventLog>,
}

/// Intel's rating of the platform, the TDX module and the quoting enclave together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TdxTcb {
    /// In Intel's spelling, such as `UpToDate`.
    pub status: String,
    /// The security advisories that apply.
    pub advisories: Vec<String>,
    /// Each component that Intel has a newer level for, with both levels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lagging: Vec<String>,
    /// The edition of Intel's data that gave this rating.
    pub evaluation_data_number: u32,
}

/// The result of replaying a CC event log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EventLog {
    /// How many events extend a register.
    pub events: usize,
    /// For each RTMR, whether the log gives the quote's value.
    pub replay_matches_rtmr: [bool; 4],
}

/// As text, because many JSON readers round a 64-bit number.
fn bits<S: Serializer>(value: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{value:#x}"))
}

impl<const N: usize> schemars::JsonSchema for Hex<N> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Hex".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "pattern": format!("^[0-9a-fA-F]{{{}}}$", 2 * N) })
    }
}
