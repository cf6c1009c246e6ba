//! What a hub and a worker say to each other, beside what the runtime says about each sandbox.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lazaret_provenance::Hash;
use lazaret_runtime::{Platform, PublicKey, Tier};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::refusal::{Kind, Refusal, Result};

/// Its version is in it.
const TOKEN_PREFIX: &str = "lazaret-join-1.";

/// Lets a worker join. It also names the hubs' key, so the worker shows its secret to nobody else.
pub(crate) struct JoinToken {
    pub(crate) hub: PublicKey,
    pub(crate) secret: [u8; 32],
}

/// A worker's first message. It is answered with a [`Welcome`] or a refusal, and then says whether
/// it stays.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) version: u32,
    pub(crate) name: String,
    pub(crate) secret: Option<[u8; 32]>,
    pub(crate) offer: Offer,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Offer {
    pub(crate) tiers: Vec<Tier>,
    /// Its platform, and whether that is simulated.
    #[schemars(with = "Option<(String, bool)>")]
    pub(crate) tee: Option<(Platform, bool)>,
    pub(crate) gpus: u32,
    pub(crate) sandboxes: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// The worker's, as the hubs know it.
    pub(crate) name: String,
    /// Tells two addresses of one replica from two replicas.
    pub(crate) hub: String,
    /// How long either may be silent.
    pub(crate) lease: Duration,
}

/// The first message on each stream, all of which the hub opens. It is answered with `()`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Then the addresses of all replicas, again and again, each time answered with a [`Load`].
    Pulse,
    /// Answered with a [`Load`] once the partner has a place, which it keeps until the stream closes.
    Seat { partner: String },
    /// For the runtime.
    Work,
}

/// Over all the hubs that it works for.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Load {
    pub(crate) free: u32,
    pub(crate) waiting: u32,
    pub(crate) free_gpus: u32,
    pub(crate) is_stopping: bool,
}

impl JoinToken {
    /// What the store keeps of its secret.
    pub(crate) fn digest(secret: &[u8; 32]) -> Hash {
        Hash::of(&[secret])
    }

    pub(crate) fn text(&self) -> String {
        format!("{TOKEN_PREFIX}{}", URL_SAFE_NO_PAD.encode([self.hub, self.secret].concat()))
    }

    pub(crate) fn read(text: &str) -> Result<Self> {
        let read = || {
            let bytes = URL_SAFE_NO_PAD.decode(text.trim().strip_prefix(TOKEN_PREFIX)?).ok()?;
            let (hub, secret) = bytes.split_first_chunk()?;
            Some(Self { hub: *hub, secret: secret.try_into().ok()? })
        };
        read().ok_or_else(Self::malformed)
    }

    fn malformed() -> Refusal {
        let message = "that is not a whole join token; `lazaret worker token` prints one at a hub";
        Kind::Usage.refuse("invalid_join_token", message)
    }
}
