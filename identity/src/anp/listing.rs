//! Writes the DID documents of a subject that has several keys, and outlives them.

use chrono::{DateTime, Utc};
use serde_json::{Map, Value, json};

use crate::document::{CONTEXT, method_specific, multikey};
use crate::{Did, Error, PublicKey, SigningKey, data_integrity};

/// The `did:wba` that is bound to `key`. `location` is a host, with any port, and a path.
pub fn bound_did(location: &str, key: &PublicKey) -> Result<Did, Error> {
    format!("did:wba:{}:e1_{}", method_specific(location), key.ed25519_thumbprint()).parse()
}

/// What a subject's documents say, whichever DID they are for.
#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// The keys that sign its documents, each with the name that follows `#` in its id.
    pub asserting: Vec<(String, PublicKey)>,
    /// Its other DIDs, and a bound DID's direct predecessor.
    pub also_known_as: Vec<Did>,
    /// The URL of its Agent Description.
    pub description: Option<String>,
}

/// A key's id, and what it is listed for.
struct Method<'a> {
    id: String,
    key: &'a PublicKey,
    authenticates: bool,
    asserts: bool,
}

impl Listing {
    /// The document of a `did:web`, whose requests are signed by these named keys.
    pub fn web(&self, did: &Did, authenticating: &[(String, PublicKey)]) -> Map<String, Value> {
        let methods = authenticating.iter().map(|(name, key)| Method {
            id: format!("{did}#{name}"),
            key,
            authenticates: true,
            asserts: false,
        });
        self.members(did, methods.collect())
    }

    /// The document of the `did:wba` that is bound to `key`, with its proof. With a `successor`,
    /// it is deactivated.
    pub fn bound(
        &self,
        did: &Did,
        key: &SigningKey,
        successor: Option<&Did>,
        now: DateTime<Utc>,
    ) -> Result<Map<String, Value>, Error> {
        // The official verifier ignores `deactivated`, so the key is taken out of use as well.
        let (id, authenticates) = (did.key_id(), successor.is_none());
        let method = Method { id, key: key.public(), authenticates, asserts: true };
        let mut document = self.members(did, vec![method]);
        document.extend(successor.into_iter().flat_map(deactivation));
        data_integrity::sign(document, &key.clone().known_as(&did.key_id())?, now)
    }

    /// The document of a bound DID whose key is no longer believed. It has no proof and lists that
    /// key for nothing, and is there so that the chain of successors has no gap.
    pub fn withdrawn(&self, did: &Did, key: &PublicKey, successor: &Did) -> Map<String, Value> {
        let method = Method { id: did.key_id(), key, authenticates: false, asserts: false };
        let mut document = self.members(did, vec![method]);
        document.extend(deactivation(successor));
        document
    }

    /// Ids are absolute, because the official verifier compares them as they are written.
    fn members<'a>(&'a self, did: &Did, mut methods: Vec<Method<'a>>) -> Map<String, Value> {
        methods.extend(self.asserting.iter().map(|(name, key)| Method {
            id: format!("{did}#{name}"),
            key,
            authenticates: false,
            asserts: true,
        }));
        let define = |method: &Method| multikey(did, &method.id, method.key);
        let ids = |listed: fn(&&Method) -> bool| {
            methods.iter().filter(listed).map(|method| json!(method.id)).collect()
        };
        let mut members = Map::from_iter([
            ("@context".into(), json!(CONTEXT)),
            ("id".into(), json!(did)),
            ("alsoKnownAs".into(), json!(self.also_known_as)),
            ("verificationMethod".into(), methods.iter().map(define).collect()),
            ("authentication".into(), ids(|method| method.authenticates)),
            ("assertionMethod".into(), ids(|method| method.asserts)),
        ]);
        if let Some(url) = &self.description {
            let id = format!("{did}#ad");
            let service = json!({ "id": id, "type": "AgentDescription", "serviceEndpoint": url });
            members.insert("service".into(), json!([service]));
        }
        members
    }
}

fn deactivation(successor: &Did) -> [(String, Value); 2] {
    [("deactivated".into(), true.into()), ("successorDid".into(), json!(successor))]
}
