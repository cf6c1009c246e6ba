//! `worker.json`: a worker's own key, which opens no door but the hubs' listener, and the key that
//! those must prove.

use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use lazaret_provenance::Hash;
use lazaret_runtime::{Key, PublicKey};
use serde::{Deserialize, Serialize};

use crate::cluster::workers::wire::JoinToken;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::{Folder, create_private};
use crate::text;

const FORMAT: u32 = 1;

/// Each key is 32 bytes, in hex.
#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    key: Hash,
    hub: Hash,
}

pub(super) struct Identity {
    pub(super) key: Arc<dyn Key>,
    pub(super) hub: PublicKey,
    /// Of its token, which counts only if the hubs do not know it yet.
    pub(super) secret: Option<[u8; 32]>,
}

impl Identity {
    /// The key is stored before the token is spent on it, so a crash costs no token.
    pub(super) fn open(folder: &Folder, token: Option<JoinToken>) -> Result<Self> {
        let path = folder.path().join("worker.json");
        if folder.path().join("keys").exists() {
            let message = "it holds a hub's keys, which a worker must not; give the worker's file a folder of its own";
            return Err(Refusal::file(folder.path(), message));
        }
        if !path.exists() {
            let token = token.as_ref().ok_or_else(|| {
                let message = "this worker has not joined; run `lazaret worker token` at a hub, and \
                               give that in `--token-file` or LAZARET_JOIN_TOKEN";
                Kind::Usage.refuse("join_token_required", message)
            })?;
            let key = Hash(lazaret_identity::random().map_err(Refusal::internal)?);
            let text =
                serde_json::json!(Stored { format: FORMAT, key, hub: Hash(token.hub) }).to_string();
            create_private(&path, text.as_bytes()).map_err(|error| Refusal::file(&path, error))?;
        }
        let Stored { format, key, hub } =
            lazaret_identity::json::parse(text::read(&path)?.as_bytes())
                .map_err(|error| Refusal::file(&path, error))?;
        if format != FORMAT {
            return Err(Refusal::file(&path, format!("format {format} needs a newer Lazaret")));
        }
        if token.as_ref().is_some_and(|token| token.hub != hub.0) {
            return Err(Refusal::file(
                &path,
                "it is for other hubs than the token is; remove it to join those",
            ));
        }
        let key = Ed25519KeyPair::from_seed_unchecked(&key.0).map_err(Refusal::internal)?;
        Ok(Self { key: Arc::new(key), hub: hub.0, secret: token.map(|token| token.secret) })
    }
}
