//! C2SP signed notes with Ed25519 keys.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lazaret_identity::{Curve, PublicKey, SigningKey};

use crate::{Error, Hash};

const ED25519: u8 = 1;
const SIGNATURE_MARK: &str = "\u{2014} ";
const MOST_SIGNATURES: usize = 100;

/// A named key, written as `name+id+key`. A log's key is named after the log's origin.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VerifierKey {
    name: String,
    key: PublicKey,
}

impl VerifierKey {
    /// Names a key.
    pub fn new(name: &str, key: PublicKey) -> Result<Self, Error> {
        let unfit = |c: char| c == '+' || c.is_whitespace() || c.is_control();
        if name.is_empty() || name.contains(unfit) {
            return Err(Error::Key("its name is empty, or holds a space or a plus"));
        }
        if key.curve() != Curve::Ed25519 {
            return Err(Error::Key("it is not an Ed25519 key"));
        }
        Ok(Self { name: name.into(), key })
    }

    /// The key's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn id(&self) -> [u8; 4] {
        let [a, b, c, d, ..] =
            Hash::of(&[self.name.as_bytes(), b"\n", &[ED25519], self.key.as_bytes()]).0;
        [a, b, c, d]
    }

    /// Returns the text of a note that this key has signed. Other keys' signatures are ignored.
    pub fn open<'a>(&self, note: &'a str) -> Result<&'a str, Error> {
        let malformed = || Error::Checkpoint("it is not a signed note");
        if note.contains(|c: char| c < ' ' && c != '\n') {
            return Err(malformed());
        }
        let end = note.rfind("\n\n").ok_or_else(malformed)? + 1;
        let (text, signatures) = note.split_at_checked(end).ok_or_else(malformed)?;
        let signatures = signatures.strip_suffix('\n').ok_or_else(malformed)?;
        let mut signed = false;
        for line in signatures.split('\n').skip(1).take(MOST_SIGNATURES) {
            let (name, encoded) = (line.strip_prefix(SIGNATURE_MARK))
                .and_then(|line| line.split_once(' '))
                .ok_or_else(malformed)?;
            let bytes = STANDARD.decode(encoded).map_err(|_| malformed())?;
            if let Some(signature) = bytes.strip_prefix(&self.id()).filter(|_| name == self.name) {
                if !self.key.verifies(text.as_bytes(), signature) {
                    return Err(Error::Signature);
                }
                signed = true;
            }
        }
        signed.then_some(text).ok_or(Error::Signature)
    }
}

/// Signs `text`, which ends in a newline, under the given key name.
pub(crate) fn sign(text: &str, name: &str, key: &SigningKey) -> Result<String, Error> {
    let id = VerifierKey::new(name, key.public().clone())?.id();
    let signature = STANDARD.encode([&id, key.sign(text.as_bytes()).as_slice()].concat());
    Ok(format!("{text}\n{SIGNATURE_MARK}{name} {signature}\n"))
}

impl FromStr for VerifierKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut fields = text.trim().splitn(3, '+');
        let (Some(name), Some(id), Some(key)) = (fields.next(), fields.next(), fields.next())
        else {
            return Err(Error::Key("expected name+id+key"));
        };
        let key = (STANDARD.decode(key).ok())
            .and_then(|bytes| PublicKey::ed25519(bytes.strip_prefix(&[ED25519])?).ok())
            .ok_or(Error::Key("it does not hold a whole Ed25519 key"))?;
        let key = Self::new(name, key)?;
        if hex::encode(key.id()) != id {
            return Err(Error::Key("its id does not match its name and key"));
        }
        Ok(key)
    }
}

impl fmt::Display for VerifierKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = STANDARD.encode([&[ED25519], self.key.as_bytes()].concat());
        write!(f, "{}+{}+{key}", self.name, hex::encode(self.id()))
    }
}
