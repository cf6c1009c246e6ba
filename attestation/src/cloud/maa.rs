//! Microsoft Azure Attestation's tokens for confidential VMs, and the policy table `maa`.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use lazaret_attester::{Evidence, Kind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Digest, Judgement,
    azure_policy::{check_paravisor, check_secure_boot},
    table::{judgement, not_empty},
    token::Token,
    vtpm::RuntimeClaims,
};
use crate::{Code, Hex, Measured, Reason, reason::require};

/// What Azure Attestation says about a confidential VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MaaClaims {
    /// The attestation provider's URL.
    pub issuer: String,
    /// SEV-SNP or TDX.
    pub hardware: Kind,
    /// The launch measurement or MRTD, which covers the paravisor and nothing of the customer's.
    pub paravisor: Hex<48>,
    /// Chosen by the guest.
    pub report_data: Hex<64>,
    /// Whether UEFI secure boot is on.
    pub secure_boot: bool,
    /// Azure's id for the VM.
    pub vm_id: String,
    /// When the token ends.
    pub expires: DateTime<Utc>,
}

pub(super) fn keys_url(issuer: &str) -> String {
    format!("{issuer}/certs")
}

pub(super) fn claims(token: &Token<'_>) -> Result<MaaClaims, Reason> {
    // A token for a whole VM nests what a token for the hardware's report has at its top. Only
    // the nested runtime claims are then the paravisor's.
    let nested = token.claim::<String>("/x-ms-attestation-type")? == "azurevm";
    let at = |name: &str| format!("{}/{name}", if nested { "/x-ms-isolation-tee" } else { "" });
    let (hardware, measurement) =
        match token.claim::<String>(&at("x-ms-attestation-type"))?.as_str() {
            "sevsnpvm" => {
                token.demand(&at("x-ms-sevsnpvm-is-debuggable"), false, Code::Debug)?;
                token.demand(&at("x-ms-sevsnpvm-migration-allowed"), false, Code::Migratable)?;
                token.demand(&at("x-ms-sevsnpvm-vmpl"), 0, Code::VmplMismatch)?;
                (Kind::SevSnp, "x-ms-sevsnpvm-launchmeasurement")
            }
            "tdxvm" => {
                token.demand(&at("tdx_td_attributes_debug"), false, Code::Debug)?;
                token.demand(&at("attester_tcb_status"), "UpToDate", Code::TcbStatus)?;
                (Kind::Tdx, "tdx_mrtd")
            }
            other => {
                let message = format!("the token is for {other:?}, which is no confidential VM");
                return Err(Reason::new(Code::EvidenceUnsupported, message));
            }
        };
    token.demand(
        &at("x-ms-compliance-status"),
        "azure-compliant-cvm",
        Code::PlatformConfiguration,
    )?;
    let RuntimeClaims { vm_configuration, user_data, .. } = token.claim(&at("x-ms-runtime"))?;
    Ok(MaaClaims {
        issuer: token.claim("/iss")?,
        hardware,
        paravisor: token.claim(&at(measurement))?,
        report_data: user_data,
        secure_boot: vm_configuration.secure_boot,
        vm_id: vm_configuration.vm_id,
        expires: token.time("/exp")?,
    })
}

/// The table `maa`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct MaaPolicy {
    #[serde(deserialize_with = "not_empty")]
    issuers: BTreeSet<Issuer>,
    #[serde(deserialize_with = "not_empty")]
    paravisors: BTreeSet<Hex<48>>,
    #[serde(default)]
    allow_insecure_boot: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
struct Issuer(String);

impl TryFrom<String> for Issuer {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let of_a_host = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b':');
        match url.strip_prefix("https://") {
            Some(host) if !host.is_empty() && host.bytes().all(of_a_host) => Ok(Self(url)),
            _ => Err("an issuer is `https://` and one host in lower case, with no `/` after it"),
        }
    }
}

impl MaaPolicy {
    /// Where the keys for this token are. It refuses an issuer that the table does not name, so
    /// that a token cannot make anyone fetch from a place of its choosing.
    pub fn keys_url(&self, evidence: &Evidence) -> Result<String, Reason> {
        let issuer: String = Token::read(evidence)?.claim("/iss")?;
        self.check_issuer(&issuer).map(|()| keys_url(&issuer))
    }

    /// Always `Firmware`: nothing ties what a token says about the boot to this exchange.
    pub fn judge(&self, claims: &MaaClaims) -> Judgement {
        let checks = [
            self.check_issuer(&claims.issuer),
            check_paravisor(&self.paravisors, &claims.paravisor, "maa"),
            check_secure_boot(claims.secure_boot || self.allow_insecure_boot, "maa"),
        ];
        judgement(Measured::Firmware, checks)
    }

    /// Feeds the table to a policy's digest.
    pub fn digest(&self, add: Digest<'_>) {
        let Self { issuers, paravisors, allow_insecure_boot } = self;
        issuers.iter().for_each(|issuer| add("maa.issuers", &issuer.0));
        paravisors.iter().for_each(|paravisor| add("maa.paravisors", paravisor));
        if *allow_insecure_boot {
            add("maa.allow_insecure_boot", allow_insecure_boot);
        }
    }

    fn check_issuer(&self, issuer: &str) -> Result<(), Reason> {
        require!(
            self.issuers.iter().any(|named| named.0 == issuer),
            UntrustedRoot,
            "the policy's `maa.issuers` does not name {issuer:?}"
        );
        Ok(())
    }
}
