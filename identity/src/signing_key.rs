//! Ed25519 private keys, and the PKCS #8 files that hold them.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use zeroize::Zeroizing;

use crate::{Did, Error, PublicKey};

const PEM_BEGIN: &str = "-----BEGIN PRIVATE KEY-----";
const PEM_END: &str = "-----END PRIVATE KEY-----";

/// Bytes from the system's secure random source.
pub fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| Error::Key("the system gave no random bytes".into()))?;
    Ok(bytes)
}

/// A private key, known by its `did:key` unless it is [told otherwise](Self::known_as).
#[derive(Clone)]
pub struct SigningKey {
    pair: Arc<Ed25519KeyPair>,
    public: PublicKey,
    did: Did,
    key_id: String,
}

impl SigningKey {
    /// Makes a new Ed25519 key.
    pub fn generate() -> Result<Self, Error> {
        Self::from_seed(&Zeroizing::new(random()?))
    }

    /// The Ed25519 key with this seed.
    pub fn from_seed(seed: &[u8; 32]) -> Result<Self, Error> {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed);
        Self::new(pair.map_err(|error| Error::Key(format!("unusable seed: {error}")))?)
    }

    /// Reads an unencrypted PKCS #8 PEM file, whatever its line ends or the text around it.
    pub fn from_pem(text: &str) -> Result<Self, Error> {
        let problem = |what: &str| Error::Key(format!("not an Ed25519 private key: {what}"));
        if text.contains("ENCRYPTED PRIVATE KEY") {
            return Err(problem("it is encrypted; decrypt it with `openssl pkey`"));
        }
        let (_, rest) =
            text.split_once(PEM_BEGIN).ok_or_else(|| problem(&format!("no `{PEM_BEGIN}` line")))?;
        let (body, _) = rest.split_once(PEM_END).ok_or_else(|| problem("it is cut short"))?;
        let body = Zeroizing::new(body.split_whitespace().collect::<String>());
        let der = Zeroizing::new(STANDARD.decode(&*body).map_err(|_| problem("bad base64"))?);
        let pair = Ed25519KeyPair::from_pkcs8_maybe_unchecked(&der);
        Self::new(pair.map_err(|_| problem("it is damaged or of another algorithm"))?)
    }

    fn new(pair: Ed25519KeyPair) -> Result<Self, Error> {
        let public = PublicKey::ed25519(pair.public_key().as_ref())?;
        let did = Did::of(&public);
        Ok(Self { key_id: did.key_id(), did, public, pair: pair.into() })
    }

    /// The same key, signing as a key of another DID.
    pub fn known_as(self, key_id: &str) -> Result<Self, Error> {
        if !key_id.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\')) {
            return Err(Error::Did("a key id holds no space, quote or backslash".into()));
        }
        Ok(Self { did: Did::from_key_id(key_id)?, key_id: key_id.into(), ..self })
    }

    /// The key as a PKCS #8 PEM file, which OpenSSL and JOSE libraries read.
    pub fn to_pem(&self) -> Result<Zeroizing<String>, Error> {
        let der = self.pair.to_pkcs8v1().map_err(|_| Error::Key("cannot encode the key".into()))?;
        let body = Zeroizing::new(STANDARD.encode(der.as_ref()));
        Ok(Zeroizing::new(format!("{PEM_BEGIN}\n{}\n{PEM_END}\n", *body)))
    }

    /// The public half.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// The public half as a JWK, whose `kid` is its `did:key` URL.
    pub fn public_jwk(&self) -> Value {
        self.public.ed25519_jwk()
    }

    /// The id that its signatures name.
    pub fn key_id(&self) -> &str {
        &self.key_id
    }

    /// The DID that it signs for.
    pub fn did(&self) -> &Did {
        &self.did
    }

    /// Signs `message`.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.pair.sign(message).as_ref().to_vec()
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.did)
    }
}
