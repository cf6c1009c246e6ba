//! What the configuration says about appraisal beyond its policies: where collateral comes from,
//! for whom else the hub appraises, and whose appraisals it takes.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{Config, PLAIN_URL, Span, is_plain, is_source_of_keys};
use crate::refusal::Result;

/// Each URL is the vendor's own unless it is given.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct CollateralConfig {
    /// Fetch nothing.
    pub(crate) offline: bool,
    /// How often revocations and ratings are fetched again while they are still in date.
    pub(crate) refresh: Span,
    pub(crate) amd: Option<Url>,
    pub(crate) intel: Option<Url>,
    pub(crate) nvidia_rim: Option<Url>,
    pub(crate) nvidia_ocsp: Option<Url>,
    /// For the URL of a cloud's keys, a file or another URL that stands for it.
    pub(crate) cloud_keys: BTreeMap<String, String>,
}

/// Another verifier, whose EAR tokens count in place of evidence.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct VerifierConfig {
    /// As its tokens write it.
    pub(crate) issuer: String,
    /// The URL or file of its JWK Set.
    pub(crate) keys: String,
    /// For policies here, the id of the verifier's own that stands for each.
    pub(crate) policies: BTreeMap<String, String>,
    /// The submodule of its tokens that is about the confidential VM.
    #[serde(default = "cpu")]
    pub(crate) cpu_submodule: String,
    /// Those that are about GPUs, if it appraises them apart.
    #[serde(default)]
    pub(crate) gpu_submodules: Vec<String>,
}

fn cpu() -> String {
    "cpu".into()
}

impl Default for CollateralConfig {
    fn default() -> Self {
        let (offline, amd, intel, nvidia_rim, nvidia_ocsp, cloud_keys) = Default::default();
        Self {
            offline,
            refresh: Span(Duration::from_hours(6)),
            amd,
            intel,
            nvidia_rim,
            nvidia_ocsp,
            cloud_keys,
        }
    }
}

impl Config {
    pub(super) fn check_verifying(&self) -> Result<()> {
        let mistake = |keys: &[&str], message: &str| Err(self.source.mistake(keys, message));
        let CollateralConfig { refresh, amd, intel, nvidia_rim, nvidia_ocsp, .. } =
            &self.collateral;
        if refresh.0 < Duration::from_secs(1) {
            return mistake(&["collateral", "refresh"], "it must be 1s or more");
        }
        for (key, url) in [
            ("amd", amd),
            ("intel", intel),
            ("nvidia_rim", nvidia_rim),
            ("nvidia_ocsp", nvidia_ocsp),
        ] {
            if !url.iter().all(is_plain) {
                return mistake(&["collateral", key], PLAIN_URL);
            }
        }
        if let Some(unknown) =
            self.appraise_for_others.iter().find_map(|name| self.policy(name).err())
        {
            return mistake(&["appraise_for_others"], &unknown.message);
        }
        if !self.collateral.cloud_keys.values().all(|place| is_source_of_keys(place)) {
            return mistake(
                &["collateral", "cloud_keys"],
                "each must be a file or an https:// URL",
            );
        }
        for (name, VerifierConfig { issuer, keys, policies, cpu_submodule, gpu_submodules }) in
            &self.verifiers
        {
            if !is_source_of_keys(keys) {
                return mistake(
                    &["verifiers", name, "keys"],
                    "it must be a file or an https:// URL",
                );
            }
            if self.verifiers.values().filter(|other| other.issuer == *issuer).count() > 1 {
                return mistake(
                    &["verifiers", name, "issuer"],
                    "another verifier has the same issuer",
                );
            }
            if gpu_submodules.contains(cpu_submodule) {
                return mistake(
                    &["verifiers", name, "gpu_submodules"],
                    "the CPU's submodule cannot vouch for a GPU",
                );
            }
            if policies.is_empty() {
                return mistake(
                    &["verifiers", name, "policies"],
                    "name a policy that this verifier may vouch for",
                );
            }
            if let Some(unknown) = policies.keys().find_map(|name| self.policy(name).err()) {
                return mistake(&["verifiers", name, "policies"], &unknown.message);
            }
        }
        Ok(())
    }
}
