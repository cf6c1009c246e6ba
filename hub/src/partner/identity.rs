//! A partner's key and credential, as they are read from its files.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::HeaderValue;
use lazaret_identity::credential::{Chain, Claims};
use lazaret_identity::{Did, SigningKey};

use crate::refusal::{Kind, Refusal, Result};
use crate::text;

pub(crate) struct Identity {
    pub(super) key: SigningKey,
    pub(super) claims: Claims,
    pub(super) credential: HeaderValue,
}

pub(crate) fn read_key(path: &Path) -> Result<SigningKey> {
    let pem = zeroize::Zeroizing::new(text::read(path)?);
    SigningKey::from_pem(&pem).map_err(|error| Refusal::file(path, error))
}

pub(crate) fn read_chain(path: &Path) -> Result<Chain> {
    Chain::read(text::read(path)?.as_bytes()).map_err(|error| Refusal::file(path, error))
}

/// A chain as its header carries it.
pub(crate) fn carried(chain: &Chain) -> Result<HeaderValue> {
    URL_SAFE_NO_PAD.encode(chain.to_json().to_string()).try_into().map_err(Refusal::internal)
}

/// The key under the name that it has in the document of `did`.
pub(crate) fn speaking_for(key: SigningKey, did: &Did, name: Option<&str>) -> Result<SigningKey> {
    let key = match name.map(|id| id.rsplit('#').next().unwrap_or(id)) {
        Some(name) => key.known_as(&format!("{did}#{name}")),
        None if did.method() != "key" => key.known_as(&did.key_id()),
        None => Ok(key),
    };
    key.map_err(|error| Kind::Usage.refuse(error.code(), error))
}

impl Identity {
    pub(crate) fn read(
        key_path: &Path,
        credential_path: &Path,
        key_id: Option<&str>,
    ) -> Result<Self> {
        let key = read_key(key_path)?;
        let chain = read_chain(credential_path)?;
        let claims = chain.last().clone();
        let key = speaking_for(key, &claims.subject, key_id)?;
        Ok(Self { key, claims, credential: carried(&chain)? })
    }
}
