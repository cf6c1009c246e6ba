//! Encrypts what must not lie in the database in clear.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use zeroize::Zeroizing;

use super::{Folder, keys};
use crate::refusal::{Refusal, Result};

/// The first byte of a sealed value. The nonce and the AES-256-GCM ciphertext follow.
const FORMAT: u8 = 1;

#[derive(Debug)]
pub(crate) struct Vault(RandomizedNonceKey);

impl Vault {
    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        let key = RandomizedNonceKey::new(&AES_256_GCM, &keys::master_key(folder)?);
        key.map(Self).map_err(Refusal::internal)
    }

    /// Seals `value` for one place, so that it cannot be moved to another row.
    pub(crate) fn seal(&self, place: &str, value: &[u8]) -> Result<Vec<u8>> {
        let mut sealed = Vec::with_capacity(value.len() + AES_256_GCM.tag_len());
        sealed.extend_from_slice(value);
        let nonce = self.0.seal_in_place_append_tag(Aad::from(place), &mut sealed);
        Ok([&[FORMAT], nonce.map_err(Refusal::internal)?.as_ref().as_slice(), &sealed].concat())
    }

    pub(crate) fn unseal(&self, place: &str, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let open = || {
            let (nonce, ciphertext) = sealed.strip_prefix(&[FORMAT])?.split_first_chunk()?;
            let mut value = Zeroizing::new(ciphertext.to_vec());
            let nonce = Nonce::from(nonce as &[u8; NONCE_LEN]);
            let length = self.0.open_in_place(nonce, Aad::from(place), &mut value).ok()?.len();
            value.truncate(length);
            Some(value)
        };
        open().ok_or_else(|| Refusal::internal(format!("{place} does not decrypt with this key")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_whole_and_in_its_place() {
        let temporary = tempfile::tempdir().unwrap();
        let vault = Vault::open(&Folder::beside(&temporary.path().join("x")).unwrap()).unwrap();
        let mut sealed = vault.seal("secret a", b"value").unwrap();
        assert_eq!(*vault.unseal("secret a", &sealed).unwrap(), b"value");
        assert!(vault.unseal("secret b", &sealed).is_err());
        *sealed.last_mut().unwrap() ^= 1;
        assert!(vault.unseal("secret a", &sealed).is_err());
    }
}
