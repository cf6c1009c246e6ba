//! Hashes a policy's keys. One at its default adds nothing, so new keys leave old digests alone.

use std::fmt::Display;

use aws_lc_rs::digest::{Context, SHA256};

pub(super) struct Digest(Context);

impl Digest {
    pub(super) fn new() -> Self {
        let mut digest = Self(Context::new(&SHA256));
        digest.add("lazaret/attestation-policy", 1);
        digest
    }

    pub(super) fn add(&mut self, key: &str, value: impl Display) {
        let value = value.to_string();
        self.0.update(format!("{key} {} {value}\n", value.len()).as_bytes());
    }

    pub(super) fn each(&mut self, key: &str, values: impl IntoIterator<Item: Display>) {
        values.into_iter().for_each(|value| self.add(key, value));
    }

    /// For a key whose default is zero or false.
    pub(super) fn if_set<T: Default + Display + PartialEq>(&mut self, key: &str, value: &T) {
        if *value != T::default() {
            self.add(key, value);
        }
    }

    pub(super) fn finish(self) -> [u8; 32] {
        let mut digest = [0; 32];
        digest.copy_from_slice(self.0.finish().as_ref());
        digest
    }
}
