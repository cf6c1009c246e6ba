//! All that the operator needs to decide on a version.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::Utc;
use lazaret_image::Digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::decisions::no_such_version;
use super::record::Version;
use super::{Grant, Line, Listed, Submissions, changes, shelf};
use crate::config::Config;
use crate::refusal::{Kind, Result};
use crate::store::{Partner, Role};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Review {
    #[serde(flatten)]
    pub(crate) agent: Listed,
    /// What the operator calls the signer.
    pub(crate) partner: Option<String>,
    /// The partners, issuers and providers whose terms name this agent.
    pub(crate) callers: Vec<String>,
    /// The last that was given.
    pub(crate) grant: Option<Grant>,
    /// The version that the rest is about: the pending one, or else the last approved.
    #[schemars(with = "Option<String>")]
    pub(crate) digest: Option<Digest>,
    /// As it was signed.
    pub(crate) statement: Option<String>,
    pub(crate) asks: Vec<Line>,
    /// How a pending version's differ from the last approved.
    pub(crate) files: Vec<Line>,
}

impl Submissions {
    pub(crate) async fn review(&self, name: &str, config: &Config) -> Result<Review> {
        self.fetch_code().await?;
        let record = self.now().holder(name)?.clone();
        let (pending, approved) = (&record.versions.pending, &record.versions.approved);
        let version = pending.as_ref().or(approved.as_ref().map(|approved| &approved.version));
        // A version that is damaged or gone must not hide the one that would replace it.
        let before = approved.as_ref().and_then(|it| Some((it.version.read().ok()?, &it.grant)));
        let before = before.as_ref().map(|(statement, grant)| (statement, *grant));
        let asks = version.map(|version| changes::of_statements(&version.read()?, before));
        let files = pending.as_ref().map(|pending| {
            let old = approved.as_ref().and_then(|it| self.inventory(&it.version, config).ok());
            self.inventory(pending, config)
                .map(|new| changes::of_files(&new, &old.unwrap_or_default()))
        });

        let (partners, issuers) = tokio::try_join!(
            self.store.partners(Role::Partner),
            self.store.partners(Role::Issuer)
        )?;
        let may_call = |terms: &&Arc<Partner>| {
            terms.revoked.is_none()
                && Utc::now() < terms.expires
                && terms.agents.contains(&record.name)
        };
        let callers = partners.iter().chain(&issuers).filter(may_call);
        let callers = callers.map(|terms| terms.name.as_ref().unwrap_or(&terms.did).clone());
        let providers = config.providers.iter().filter(|(_, it)| it.agents.contains(&record.name));
        let owner = partners.iter().find(|terms| terms.did == record.owner.as_str());
        Ok(Review {
            agent: self.listed(&record),
            partner: owner.and_then(|terms| terms.name.clone()),
            callers: callers.chain(providers.map(|(name, _)| format!("provider:{name}"))).collect(),
            grant: approved.as_ref().map(|approved| approved.grant.clone()),
            digest: version.map(|version| version.digest),
            statement: version.map(|version| version.statement.clone()),
            asks: asks.transpose()?.unwrap_or_default(),
            files: files.transpose()?.unwrap_or_default(),
        })
    }

    fn inventory(&self, version: &Version, config: &Config) -> Result<BTreeMap<String, String>> {
        let Some(files) = version.read()?.files else { return Ok(BTreeMap::new()) };
        tokio::task::block_in_place(|| {
            let code = self.shelf.code(version.digest, files)?;
            let unpacked = self.shelf.unpack(&code, config.upload_bounds())?;
            shelf::inventory(&unpacked.path())
        })
    }

    /// The archive of the version with this digest.
    pub(crate) fn archive(&self, name: &str, digest: Digest) -> Result<Vec<u8>> {
        let record = self.now().holder(name)?.clone();
        let version = record.kept().find(|version| version.digest == digest);
        let files = version.ok_or_else(|| no_such_version(name, digest))?.read()?.files;
        let files = files.ok_or_else(|| {
            Kind::Failed.refuse("no_files", "that version is an image or a URL, and has no files")
        })?;
        tokio::task::block_in_place(|| self.shelf.code(digest, files))
    }
}
