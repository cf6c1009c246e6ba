//! Google Confidential Space's tokens, and the policy table `confidential_space`.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use chrono::{DateTime, Utc};
use lazaret_attester::confidential_space::AUDIENCE;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Digest, Judgement,
    table::{judgement, not_empty},
    token::Token,
};
use crate::{Code, Hex, Measured, Reason, reason::require};

const ISSUER: &str = "https://confidentialcomputing.googleapis.com";
const KEYS_URL: &str = "https://www.googleapis.com/service_accounts/v1/metadata/jwk/signer@confidentialspace-sign.iam.gserviceaccount.com";

/// What Google says about a container in Confidential Space.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ConfidentialSpaceClaims {
    /// Chosen by the container.
    pub report_data: Hex<64>,
    /// The container image's digest, as `sha256:` and hex.
    pub image_digest: String,
    /// In Google's spelling, such as `GCP_INTEL_TDX`.
    pub hardware: String,
    /// The project that runs the VM.
    pub project: String,
    /// Whether the VM's operator replaced the image's command.
    pub command_overridden: bool,
    /// The names of the environment variables that the VM's operator set.
    pub env_overrides: BTreeSet<String>,
    /// When the token ends.
    pub expires: DateTime<Utc>,
}

pub(super) fn keys_url(issuer: &str) -> Option<String> {
    (issuer == ISSUER).then(|| KEYS_URL.to_owned())
}

pub(super) fn claims(token: &Token<'_>) -> Result<ConfidentialSpaceClaims, Reason> {
    token.demand("/aud", AUDIENCE, Code::CloudToken)?;
    token.demand("/dbgstat", "disabled-since-boot", Code::Debug)?;
    // The same issuer serves plain VMs, whose owner can claim any container.
    token.demand("/swname", "CONFIDENTIAL_SPACE", Code::GuestConfiguration)?;
    token.demand("/secboot", true, Code::GuestConfiguration)?;
    let support: Option<Vec<String>> =
        token.claim("/submods/confidential_space/support_attributes")?;
    require!(
        support.iter().flatten().any(|attribute| attribute == "STABLE"),
        TcbOutOfDate,
        "Google does not rate this Confidential Space image as STABLE; move to a current one"
    );

    let nonce = token
        .claim("/eat_nonce")
        .or_else(|_| token.claim("/eat_nonce").map(|[one]: [String; 1]| one));
    let report_data =
        nonce.ok().and_then(|nonce| URL_SAFE_NO_PAD.decode(nonce).ok()?.try_into().ok());
    let report_data = report_data.map(Hex).ok_or_else(|| {
        Reason::new(Code::BindingMismatch, "the token must have one nonce: 64 bytes in base64url")
    })?;
    let command: Option<Vec<String>> = token.claim("/submods/container/cmd_override")?;
    let env: Option<BTreeMap<String, String>> = token.claim("/submods/container/env_override")?;
    Ok(ConfidentialSpaceClaims {
        report_data,
        image_digest: token.claim("/submods/container/image_digest")?,
        hardware: token.claim("/hwmodel")?,
        project: token.claim("/submods/gce/project_id")?,
        command_overridden: command.is_some_and(|command| !command.is_empty()),
        env_overrides: env.unwrap_or_default().into_keys().collect(),
        expires: token.time("/exp")?,
    })
}

/// The table `confidential_space`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct ConfidentialSpacePolicy {
    #[serde(deserialize_with = "not_empty")]
    images: BTreeSet<Image>,
    #[serde(deserialize_with = "not_empty")]
    hardware: BTreeSet<Hardware>,
    #[serde(default, deserialize_with = "not_empty")]
    projects: BTreeSet<String>,
    #[serde(default)]
    env_overrides: BTreeSet<String>,
    #[serde(default)]
    allow_command_override: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
struct Image(String);

impl TryFrom<String> for Image {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.strip_prefix("sha256:").map(hex::decode) {
            Some(Ok(digest)) if digest.len() == 32 => Ok(Self(text.to_ascii_lowercase())),
            _ => Err("an image is named by its digest: `sha256:` and 64 hex digits"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
struct Hardware(String);

impl TryFrom<String> for Hardware {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // Google also attests `GCP_SHIELDED_VM`, whose memory is not encrypted.
        match text.as_str() {
            "GCP_AMD_SEV" | "GCP_AMD_SEV_ES" | "GCP_INTEL_TDX" => Ok(Self(text)),
            _ => Err("the hardware is `GCP_AMD_SEV`, `GCP_AMD_SEV_ES` or `GCP_INTEL_TDX`"),
        }
    }
}

impl ConfidentialSpacePolicy {
    /// Where Google publishes its keys.
    pub fn keys_url(&self) -> &'static str {
        KEYS_URL
    }

    /// `Workload`, or `Boot` where the VM's operator chose the command.
    pub fn judge(&self, claims: &ConfidentialSpaceClaims) -> Judgement {
        let ConfidentialSpaceClaims { image_digest, hardware, project, .. } = claims;
        let check = |holds: bool, code, found: &str, key: &str| {
            let message =
                || format!("the policy's `confidential_space.{key}` does not allow {found}");
            holds.then_some(()).ok_or_else(|| Reason::new(code, message()))
        };
        let variable = claims.env_overrides.difference(&self.env_overrides).next();
        let checks = [
            check(
                self.images.contains(&Image(image_digest.clone())),
                Code::MeasurementMismatch,
                image_digest,
                "images",
            ),
            check(
                self.hardware.contains(&Hardware(hardware.clone())),
                Code::PlatformNotAllowed,
                hardware,
                "hardware",
            ),
            check(
                self.projects.is_empty() || self.projects.contains(project),
                Code::LaunchIdentity,
                project,
                "projects",
            ),
            variable.map_or(Ok(()), |name| {
                check(false, Code::GuestConfiguration, name, "env_overrides")
            }),
            check(
                self.allow_command_override || !claims.command_overridden,
                Code::GuestConfiguration,
                "another command than the image's",
                "allow_command_override",
            ),
        ];
        judgement(
            if claims.command_overridden { Measured::Boot } else { Measured::Workload },
            checks,
        )
    }

    /// Feeds the table to a policy's digest.
    pub fn digest(&self, add: Digest<'_>) {
        let Self { images, hardware, projects, env_overrides, allow_command_override } = self;
        images.iter().for_each(|image| add("confidential_space.images", &image.0));
        hardware.iter().for_each(|model| add("confidential_space.hardware", &model.0));
        projects.iter().for_each(|project| add("confidential_space.projects", project));
        env_overrides.iter().for_each(|name| add("confidential_space.env_overrides", name));
        if *allow_command_override {
            add("confidential_space.allow_command_override", allow_command_override);
        }
    }
}
