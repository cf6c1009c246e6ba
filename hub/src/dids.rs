//! The `did:web` and `did:wba` of the hub and of each agent. Nothing is stored: they follow from the
//! public URL and the keys, so a rotation shows at once.

use std::sync::Arc;

use chrono::Utc;
use lazaret_identity::anp::{Listing, bound_did};
use lazaret_identity::vouch::Purpose;
use lazaret_identity::{Did, PublicKey, SigningKey};
use serde_json::{Map, Value};

use crate::config::Config;
use crate::refusal::{Refusal, Result};
use crate::state::{Generation, Keys};

/// The hub, or one of its agents, as others resolve it.
#[derive(Debug, Clone)]
pub(crate) struct Subject {
    keys: Arc<Keys>,
    web: Did,
    /// The host and path under which its `did:wba` documents lie.
    location: String,
    /// An agent's. The hub has none.
    description: Option<String>,
}

fn name(purpose: Purpose, generation: &Generation) -> String {
    format!("{}-{}", purpose.name(), generation.number)
}

fn public_location(config: &Config) -> Option<&str> {
    Some(config.public_url.as_ref()?.as_str().strip_prefix("https://")?.trim_end_matches('/'))
}

impl Subject {
    /// `None` unless the public URL is HTTPS and has a host name.
    pub(crate) fn hub(config: &Config, keys: &Arc<Keys>) -> Option<Self> {
        let root = public_location(config)?;
        // The official SDK follows a DID to its successor only if a path comes before the key.
        let location = format!("{root}/anp");
        Some(Self { keys: keys.clone(), web: Did::web(root).ok()?, location, description: None })
    }

    pub(crate) fn agent(config: &Config, keys: &Arc<Keys>, agent: &str) -> Option<Self> {
        let location = format!("{}/agents/{agent}", public_location(config)?);
        let description = Some(format!("https://{location}/ad.json"));
        Some(Self { keys: keys.clone(), web: Did::web(&location).ok()?, location, description })
    }

    pub(crate) fn wba(&self) -> Result<Did> {
        self.bound_to(self.keys.current(Purpose::Requests).public())
    }

    /// The key for requests, signing as the `did:wba`.
    pub(crate) fn request_key(&self) -> Result<SigningKey> {
        let key = SigningKey::clone(&self.keys.current(Purpose::Requests));
        let did = self.bound_to(key.public())?;
        key.known_as(&did.key_id()).map_err(Refusal::internal)
    }

    /// The key for cards, signing as the `did:wba`.
    pub(crate) fn description_key(&self) -> Result<SigningKey> {
        let current = self.keys.generation(Purpose::Cards);
        let id = format!("{}#{}", self.wba()?, name(Purpose::Cards, &current));
        SigningKey::clone(&current.key).known_as(&id).map_err(Refusal::internal)
    }

    /// The document that belongs at `url`, if one of the subject's DIDs leads there.
    pub(crate) fn document_at(&self, url: &str) -> Result<Option<Map<String, Value>>> {
        let is_there = |did: &Did| did.document_url().as_deref() == Some(url);
        if is_there(&self.web) {
            let listing = self.listing(self.wba()?);
            return Ok(Some(listing.web(&self.web, &self.named(Purpose::Requests))));
        }
        let mut line = Vec::new();
        for listed in self.keys.listed().iter().filter(|key| key.purpose == Purpose::Requests) {
            let key = listed.key.key().map_err(Refusal::internal)?;
            line.push((self.bound_to(&key)?, key));
        }
        let Some((at, (did, key))) = line.iter().enumerate().find(|(_, (did, _))| is_there(did))
        else {
            return Ok(None);
        };
        let before = at.checked_sub(1).and_then(|at| line.get(at)).map(|(did, _)| did.clone());
        let successor = line.get(at + 1).map(|(did, _)| did);
        let mut listing = match successor {
            None => self.listing(self.web.clone()),
            Some(_) => Listing::default(),
        };
        listing.also_known_as.extend(before);
        let generations = self.keys.generations(Purpose::Requests);
        match (generations.iter().find(|held| held.key.public() == key), successor) {
            (Some(held), _) => (listing.bound(did, &held.key, successor, Utc::now()).map(Some))
                .map_err(Refusal::internal),
            (None, successor) => Ok(successor.map(|next| listing.withdrawn(did, key, next))),
        }
    }

    fn bound_to(&self, key: &PublicKey) -> Result<Did> {
        bound_did(&self.location, key).map_err(Refusal::internal)
    }

    /// An agent's DID issues no credential, and is not the hub.
    fn listing(&self, alias: Did) -> Listing {
        let mut listing = Listing {
            asserting: self.named(Purpose::Cards),
            also_known_as: vec![alias],
            description: self.description.clone(),
        };
        if self.description.is_none() {
            listing.asserting.extend(self.named(Purpose::Credentials));
            listing.also_known_as.push(self.keys.did.clone());
        }
        listing
    }

    fn named(&self, purpose: Purpose) -> Vec<(String, PublicKey)> {
        let generations = self.keys.generations(purpose);
        generations.iter().map(|held| (name(purpose, held), held.key.public().clone())).collect()
    }
}
