//! What makes an agent's broker the same from one run of the hub to the next: its CA, and the seed
//! of its handles. A snapshot of a sandbox holds the certificate and the handles, so it is of use
//! only with a broker that has these.

use std::fmt;
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, Zeroizing};

use crate::{Error, certificates};

const FORMAT: u32 = 1;
/// The CA must outlast the process, because running sandboxes cannot be given another.
const LEAST_LIFE: Duration = Duration::from_secs(2 * 365 * 24 * 60 * 60);

/// One agent's CA, with its private key, and the seed of its handles.
#[derive(Serialize, Deserialize)]
pub struct Keys {
    v: u32,
    pub(crate) subject: String,
    pub(crate) certificate: String,
    pub(crate) private_key: String,
    expires: SystemTime,
    seed: String,
}

impl Keys {
    /// Makes new ones.
    pub fn generate(agent: &str) -> Result<Self, Error> {
        let mut seed = Zeroizing::new([0; 32]);
        aws_lc_rs::rand::fill(&mut *seed)
            .map_err(|_| Error::Keys("the system gave no random bytes".into()))?;
        let subject: String = format!("Lazaret CA for {agent}").chars().take(64).collect();
        let (certificate, private_key, expires) = certificates::new_authority(&subject)?;
        Ok(Self { v: FORMAT, subject, certificate, private_key, expires, seed: hex::encode(*seed) })
    }

    /// The stored form, which is secret.
    pub fn to_bytes(&self) -> Result<Zeroizing<Vec<u8>>, Error> {
        // Made at its final size, since growing would leave an unwiped copy behind.
        let mut bytes = Zeroizing::new(Vec::with_capacity(4096));
        serde_json::to_writer(&mut *bytes, self).map_err(|error| Error::Keys(error.to_string()))?;
        Ok(bytes)
    }

    /// Reads what [`Keys::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let keys = serde_json::from_slice::<Self>(bytes).ok().filter(|keys| keys.v == FORMAT);
        keys.ok_or_else(|| {
            Error::Keys("the stored ones are damaged or need a newer Lazaret".into())
        })
    }

    /// Whether the CA ends so soon after `now` that it should be replaced.
    pub fn are_old(&self, now: SystemTime) -> bool {
        self.expires < now + LEAST_LIFE
    }

    /// The placeholder that this variable holds.
    pub(crate) fn handle(&self, variable: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.seed.as_bytes());
        let tag = hmac::sign(&key, variable.as_bytes());
        format!("lazaret-handle-{}", hex::encode(tag.as_ref().get(..16).unwrap_or_default()))
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        self.private_key.zeroize();
        self.seed.zeroize();
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").field("subject", &self.subject).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_keys_give_the_same_handles_and_certificate_and_others_do_not() {
        let (keys, others) = (Keys::generate("a").unwrap(), Keys::generate("a").unwrap());
        let read = Keys::from_bytes(&keys.to_bytes().unwrap()).unwrap();
        assert_eq!((read.handle("A"), &read.certificate), (keys.handle("A"), &keys.certificate));
        assert_ne!(keys.handle("A"), keys.handle("B"));
        assert_ne!(keys.handle("A"), others.handle("A"));
        assert_ne!(keys.certificate, others.certificate);
    }

    #[test]
    fn another_format_is_refused_and_a_ca_near_its_end_is_old() {
        let mut keys = Keys::generate("a").unwrap();
        assert!(!keys.are_old(SystemTime::now()) && keys.are_old(keys.expires - LEAST_LIFE / 2));
        keys.v += 1;
        assert!(Keys::from_bytes(&keys.to_bytes().unwrap()).is_err());
    }
}
