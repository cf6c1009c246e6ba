//! An operator's statement of which evidence to accept. Whatever it does not name is refused.

mod assessment;
mod digest;
mod floor;
mod reference;
mod settings;
mod snp;
mod starting;
mod tdx;
mod values;

use std::{collections::BTreeSet, fmt};

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

pub use self::reference::Measured;
use self::{assessment::Assessment, digest::Digest, snp::Snp, tdx::Tdx, values::not_empty};
pub(crate) use self::{
    assessment::{assess, no_gpu_table},
    starting::starting_policy,
};
use crate::{
    Claims, Code, Evidence, Kind, Reason,
    cloud::{AzurePolicy, ConfidentialSpacePolicy, MaaPolicy, TokenClaims},
    findings::Findings,
    gpu,
    reason::require,
};

/// The table `[attestation.NAME]`. It can only be deserialized, so one that exists is valid.
///
/// ```
/// let text = format!("snp.measurements = ['{}']", "6d".repeat(48));
/// assert!(toml::from_str::<lazaret_attestation::Policy>(&text).is_ok());
/// assert!(toml::from_str::<lazaret_attestation::Policy>("roots = ['amd']").is_err());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy(Table);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct Table {
    #[serde(default = "vendor_roots", deserialize_with = "not_empty")]
    roots: BTreeSet<Root>,
    #[serde(default = "beyond_firmware", deserialize_with = "not_empty")]
    accept_measured: BTreeSet<Measured>,
    snp: Option<Snp>,
    tdx: Option<Tdx>,
    azure: Option<AzurePolicy>,
    maa: Option<MaaPolicy>,
    confidential_space: Option<ConfidentialSpacePolicy>,
    gpu: Option<gpu::Policy>,
}

/// Who vouches for a platform.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum Root {
    Amd,
    Intel,
    Simulated,
    /// A cloud's own keys, which a policy trusts by having a table for that cloud's tokens.
    #[serde(skip)]
    Cloud,
}

/// A time at which a policy stops accepting something.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Deadline {
    /// The first moment of refusal.
    pub at: DateTime<Utc>,
    /// What ends then, such as `the grace period for the TDX status OutOfDate`.
    pub description: String,
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Failing inside a visitor lets TOML give the table's line.
        struct Complete;

        impl<'de> de::Visitor<'de> for Complete {
            type Value = Policy;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an attestation policy table")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Policy, A::Error> {
                let table = Table::deserialize(de::value::MapAccessDeserializer::new(map))?;
                table.validate().map_err(de::Error::custom)?;
                Ok(Policy(table))
            }
        }
        deserializer.deserialize_map(Complete)
    }
}

impl Table {
    fn validate(&self) -> Result<(), &'static str> {
        let named =
            [self.snp.as_ref().map(Snp::names_images), self.tdx.as_ref().map(Tdx::names_images)];
        let clouds =
            self.azure.is_some() || self.maa.is_some() || self.confidential_space.is_some();
        // On Azure those tables may hold only rules for the hardware below the paravisor.
        if (named.contains(&Some(false)) && self.azure.is_none())
            || !(named.contains(&Some(true)) || clouds)
        {
            return Err("an attestation policy must name measurements: set `snp.measurements` or \
                        `tdx.measurements`, or a table for a cloud");
        }
        self.snp.as_ref().map_or(Ok(()), Snp::validate)
    }
}

fn vendor_roots() -> BTreeSet<Root> {
    BTreeSet::from([Root::Amd, Root::Intel])
}

fn beyond_firmware() -> BTreeSet<Measured> {
    BTreeSet::from([Measured::Boot, Measured::Workload])
}

impl Policy {
    /// A SHA-256 of what the policy accepts. Order, repeats, the case of hex digits and defaults
    /// written out do not change it.
    pub fn digest(&self) -> [u8; 32] {
        // No `..` in this pattern or the tables': a new key must not be left out unnoticed.
        let Table { roots, accept_measured, snp, tdx, azure, maa, confidential_space, gpu } =
            &self.0;
        let mut digest = Digest::new();
        digest.each("roots", roots.iter().map(|root| root.name()));
        if *accept_measured != beyond_firmware() {
            digest.each("accept_measured", accept_measured);
        }
        snp.iter().for_each(|snp| snp.digest(&mut digest));
        tdx.iter().for_each(|tdx| tdx.digest(&mut digest));
        let mut add = |key: &str, value: &dyn fmt::Display| digest.add(key, value);
        azure.iter().for_each(|table| table.digest(&mut add));
        maa.iter().for_each(|table| table.digest(&mut add));
        confidential_space.iter().for_each(|table| table.digest(&mut add));
        gpu.iter().for_each(|table| table.describe(&mut add));
        digest.finish()
    }

    /// Whether `roots` names the simulated root, under which anyone can make evidence.
    pub fn trusts_simulated(&self) -> bool {
        self.0.roots.contains(&Root::Simulated)
    }

    /// Whether `accept_measured` names this.
    pub fn accepts_measured(&self, measured: Measured) -> bool {
        self.0.accept_measured.contains(&measured)
    }

    /// Whether it has a `gpu` table, and so refuses a machine with none.
    pub fn demands_gpus(&self) -> bool {
        self.0.gpu.is_some()
    }

    /// The ends of its measurements' validity and of its grace periods, past ones too, soonest
    /// first.
    pub fn deadlines(&self) -> Vec<Deadline> {
        let snp = self.0.snp.iter().flat_map(Snp::deadlines);
        let mut deadlines: Vec<_> = snp.chain(self.0.tdx.iter().flat_map(Tdx::deadlines)).collect();
        deadlines.sort();
        deadlines
    }

    /// For a cloud's token, where to fetch its issuer's keys. `None` for other evidence.
    pub fn keys_url(&self, evidence: &Evidence) -> Result<Option<String>, Reason> {
        match (evidence.kind(), &self.0) {
            (Kind::Maa, Table { maa: Some(maa), .. }) => maa.keys_url(evidence).map(Some),
            (Kind::ConfidentialSpace, Table { confidential_space: Some(table), .. }) => {
                Ok(Some(table.keys_url().into()))
            }
            (kind @ (Kind::Maa | Kind::ConfidentialSpace), _) => Err(not_allowed(kind)),
            _ => Ok(None),
        }
    }

    /// `None` if it says nothing of GPUs.
    pub(crate) fn objections_to_gpus(&self, gpus: Option<&gpu::Findings>) -> Option<Vec<Reason>> {
        Some(self.0.gpu.as_ref()?.objections(gpus, self.trusts_simulated()))
    }

    fn assess(&self, findings: &Findings, assessment: &mut Assessment) {
        let Table {
            roots,
            accept_measured: accepted,
            snp,
            tdx,
            azure,
            maa,
            confidential_space,
            ..
        } = &self.0;
        assessment.check(check_root(roots, findings.root));
        if findings.simulated() {
            assessment.check(check_root(roots, Root::Simulated));
        }
        let named = match (&findings.claims, &findings.vtpm) {
            (Claims::SevSnp(claims), None) => snp
                .as_ref()
                .map(|snp| snp.assess_image(claims, findings.root, accepted, assessment)),
            (Claims::Tdx(claims), None) => {
                tdx.as_ref().map(|tdx| tdx.assess_image(claims, accepted, assessment))
            }
            (Claims::Token(token), _) => {
                assessment.limit_time(Some(token.expires()));
                let judgement = match &**token {
                    TokenClaims::Maa(claims) => maa.as_ref().map(|table| table.judge(claims)),
                    TokenClaims::ConfidentialSpace(claims) => {
                        confidential_space.as_ref().map(|table| table.judge(claims))
                    }
                };
                judgement.map(|judgement| assessment.adopt(judgement, accepted))
            }
            (_, Some(vtpm)) => {
                azure.as_ref().map(|table| assessment.adopt(table.judge(vtpm), accepted))
            }
        };
        match (&findings.claims, named) {
            (_, None) if findings.vtpm.is_some() => assessment.check(Err(not_allowed("Azure's"))),
            (claims, None) => assessment.check(Err(not_allowed(claims.kind()))),
            (Claims::SevSnp(claims), _) => snp
                .as_ref()
                .unwrap_or(&Snp::default())
                .assess_platform(claims, findings, assessment),
            (Claims::Tdx(claims), _) => {
                tdx.as_ref().unwrap_or(&Tdx::default()).assess_platform(claims, assessment)
            }
            (Claims::Token(_), _) => {}
        }
    }
}

fn not_allowed(kind: impl fmt::Display) -> Reason {
    Reason::new(
        Code::PlatformNotAllowed,
        format!("the policy names no measurement for {kind} evidence"),
    )
}

impl Root {
    fn name(self) -> &'static str {
        match self {
            Self::Amd => "amd",
            Self::Intel => "intel",
            Self::Simulated => "simulated",
            Self::Cloud => "cloud",
        }
    }

    /// The rule where there is no policy.
    pub(crate) fn check_is_vendor(self) -> Result<(), Reason> {
        check_root(&vendor_roots(), self)
    }
}

fn check_root(trusted: &BTreeSet<Root>, root: Root) -> Result<(), Reason> {
    require!(
        root != Root::Simulated || trusted.contains(&root),
        SimulatedRoot,
        "the evidence is simulated, which anyone can forge; it passes only under a policy whose \
         `roots` names \"simulated\""
    );
    require!(
        root == Root::Cloud || trusted.contains(&root),
        UntrustedRoot,
        "the policy's `roots` does not name {:?}",
        root.name()
    );
    Ok(())
}

impl schemars::JsonSchema for Policy {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "AttestationPolicy".into()
    }

    fn json_schema(all: &mut schemars::SchemaGenerator) -> schemars::Schema {
        Table::json_schema(all)
    }
}
