//! What a hub and the gate of a confidential VM say to each other, over a channel that neither trusts.
//!
//! 1. The hub sends a [`Challenge`].
//! 2. The gate reads its disks whole, makes a key, and answers with a `Result<Proof, String>`.
//! 3. The hub appraises that. If it passes, the two start [`tls`] between the key in the proof and
//!    the key that the launch named.
//! 4. The hub sends a [`Welcome`], and from there on it is an ordinary sandbox's channel.

mod orders;
pub mod tls;

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, SHA384, digest};
use serde::{Deserialize, Serialize};

pub use orders::{Disk, Orders};

/// The public half of an Ed25519 key.
pub type PublicKey = [u8; 32];

/// In a simulated VM, the firmware file in which the host gives [`Platform::name_of`] in hex.
pub const SIMULATED_HOST_DATA: &str = "opt/lazaret/host-data";
/// And the one that is `on` if the host may debug the guest.
pub const SIMULATED_DEBUG: &str = "opt/lazaret/debug";

/// A kind of confidential VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    /// AMD SEV-SNP.
    Snp,
    /// Intel TDX.
    Tdx,
}

impl Platform {
    /// Its name in a configuration.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Snp => "snp",
            Self::Tdx => "tdx",
        }
    }

    /// How a launch names its hub: `HOST_DATA` is the key's SHA-256, and `MRCONFIGID` its SHA-384.
    pub fn name_of(self, hub_key: &PublicKey) -> Vec<u8> {
        digest(if self == Self::Snp { &SHA256 } else { &SHA384 }, hub_key).as_ref().into()
    }
}

/// What the report is to be made for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Challenge {
    /// The hub's DID.
    pub hub: String,
    /// Never used before.
    pub nonce: String,
    /// The sandbox's id.
    pub sandbox: String,
    /// The key that the hub will prove in TLS.
    pub hub_key: PublicKey,
    /// Since 1970. Only simulated certificates are dated by it.
    pub time: Duration,
}

/// The gate's answer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Proof {
    /// Made inside the VM.
    pub key: PublicKey,
    /// The envelope, in JSON.
    pub evidence: Vec<u8>,
}

/// What the VM takes only from its hub.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// Since 1970.
    pub time: Duration,
    /// Random bytes, to add to the processor's.
    pub entropy: [u8; 32],
    /// The agent's certificate authority, in PEM.
    pub ca_certificate: String,
}

/// A key as it is written in a binding.
pub fn did_key(key: &PublicKey) -> String {
    format!("did:key:z{}", bs58::encode([&[0xed, 0x01], key.as_slice()].concat()).into_string())
}
