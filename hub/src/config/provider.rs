//! What the configuration says about an identity provider: who vouches for callers, and what those
//! callers may use.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lazaret_identity::Did;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{Config, Quota, is_plain, is_safe, is_source_of_keys};
use crate::refusal::Result;
use crate::text;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct ProviderConfig {
    /// An OpenID issuer, exactly as its tokens write it.
    pub(crate) oidc: Option<String>,
    /// A SPIFFE trust domain.
    pub(crate) spiffe: Option<String>,
    /// The URL or file of a JWK Set.
    pub(crate) keys: Option<String>,
    /// What tokens must name, where it is not the hub's URL.
    pub(crate) audience: Option<String>,
    /// What a token's claims must be or contain.
    pub(crate) claims: BTreeMap<String, String>,
    /// Only tokens that are bound to a key count.
    pub(crate) bound_tokens: bool,
    pub(crate) client_ca: Option<PathBuf>,
    pub(crate) crl: Option<PathBuf>,
    /// Names, each of which may end in `*`.
    subjects: Vec<String>,
    pub(crate) agents: Vec<String>,
    pub(crate) quota: Option<Quota>,
    /// Subjects that are partners, and call on those partners' terms.
    #[schemars(with = "BTreeMap<String, String>")]
    pub(crate) partners: BTreeMap<String, Did>,
}

impl ProviderConfig {
    /// Whether a subject may call on the provider's own terms.
    fn lists(&self, subject: &str) -> bool {
        self.subjects.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => subject.starts_with(start),
            None => subject == pattern,
        })
    }

    pub(crate) fn accepts(&self, subject: &str) -> bool {
        self.lists(subject) || self.partners.contains_key(subject)
    }

    /// Whether some caller of this provider could use the agent.
    pub(crate) fn may_reach(&self, agent: &str) -> bool {
        !self.partners.is_empty() || self.agents.iter().any(|name| name == agent)
    }

    pub(crate) fn issues_tokens(&self) -> bool {
        self.oidc.is_some() || self.keys.is_some()
    }

    pub(super) fn check(&self, name: &str, config: &Config) -> Result<()> {
        match self.mistake(name, config) {
            Some((key, message)) => Err(config.source.mistake(&["providers", name, key], message)),
            None => Ok(()),
        }
    }

    fn mistake(&self, name: &str, config: &Config) -> Option<(&'static str, String)> {
        if let Some(unknown) = self.agents.iter().find_map(|agent| config.knows(agent).err()) {
            return Some(("agents", unknown.message));
        }
        let is_issuer =
            |text: &String| Url::parse(text).is_ok_and(|url| is_plain(&url) && is_safe(&url));
        let is_domain = |domain: &String| {
            !domain.is_empty()
                && domain
                    .bytes()
                    .all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_'))
        };
        let is_pattern = |text: &String| {
            !text.is_empty() && !text.strip_suffix('*').unwrap_or(text).contains('*')
        };
        let in_domain = |text: &String| {
            self.spiffe
                .iter()
                .all(|domain| text == "*" || text.starts_with(&format!("spiffe://{domain}/")))
        };
        let (oidc, spiffe, ca) =
            (self.oidc.is_some(), self.spiffe.is_some(), self.client_ca.is_some());
        let token_rules = self.audience.is_some() || !self.claims.is_empty() || self.bound_tokens;
        let rules = [
            (!text::is_name(name), "", text::NAME_RULE),
            (!(oidc || spiffe || ca), "", "give `oidc`, `spiffe` or `client_ca`"),
            (
                oidc && (spiffe || ca),
                "oidc",
                "it goes with neither `spiffe` nor `client_ca`; write two providers",
            ),
            (!self.oidc.iter().all(is_issuer), "oidc", "it must be the issuer's https:// URL"),
            (
                !self.spiffe.iter().all(is_domain),
                "spiffe",
                "write the trust domain alone, as in \"example.org\"",
            ),
            (
                spiffe && !ca && self.keys.is_none(),
                "spiffe",
                "add `keys` for JWT-SVIDs, or `client_ca` for X.509-SVIDs",
            ),
            (self.keys.is_some() && !(oidc || spiffe), "keys", "it needs `oidc` or `spiffe`"),
            (
                !self.keys.iter().all(|place| is_source_of_keys(place)),
                "keys",
                "it must be a file or an https:// URL",
            ),
            (
                token_rules && !self.issues_tokens(),
                "",
                "`audience`, `claims` and `bound_tokens` are for tokens, and this provider has none",
            ),
            (self.audience.as_deref() == Some(""), "audience", "it cannot be empty"),
            (self.claims.values().any(String::is_empty), "claims", "a value cannot be empty"),
            (
                ca && !self.claims.is_empty(),
                "claims",
                "a certificate has no claims; write two providers",
            ),
            (self.crl.is_some() && !ca, "crl", "it needs `client_ca`"),
            (
                ca && config.tls.is_none(),
                "client_ca",
                "the hub sees client certificates only when it ends TLS itself; add `tls`",
            ),
            (
                ca && config.behind_proxy,
                "client_ca",
                "behind a proxy, the hub would take the proxy's certificate for every caller's",
            ),
            (
                self.subjects.is_empty() && self.partners.is_empty(),
                "",
                "say who may call, with `subjects` or `partners`; `subjects = [\"*\"]` is everyone",
            ),
            (
                !self.subjects.iter().all(is_pattern),
                "subjects",
                "each is a name, with `*` only at its end",
            ),
            (
                !self.subjects.iter().all(in_domain),
                "subjects",
                "each must start with spiffe://, the trust domain and a slash",
            ),
            (
                !self.partners.keys().all(in_domain),
                "partners",
                "each must start with spiffe://, the trust domain and a slash",
            ),
            (
                self.subjects.is_empty() != self.agents.is_empty(),
                "agents",
                "`subjects` and `agents` go together: those subjects may call those agents",
            ),
            (
                self.subjects.is_empty() && self.quota.is_some(),
                "quota",
                "it is for `subjects`; a partner has its own",
            ),
        ];
        rules
            .into_iter()
            .find(|(broken, ..)| *broken)
            .map(|(_, key, message)| (key, message.into()))
    }
}
