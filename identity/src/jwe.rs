//! Compact JWE (RFC 7516) with A256GCM: to a P-256 key by `ECDH-ES`, or under a shared key by
//! `dir`. Neither says who the sender is.

use std::fmt;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::agreement::{self, ECDH_P256, PrivateKey, UnparsedPublicKey};
use aws_lc_rs::kdf::{SskdfDigestAlgorithmId, get_sskdf_digest_algorithm, sskdf_digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64URL;
use serde_json::{Map, Value, json};
use zeroize::Zeroizing;

use crate::{Curve, Error, Jwk, PublicKey, json, random};

const ENC: &str = "A256GCM";
const AGREED: &str = "ECDH-ES";
const DIRECT: &str = "dir";
const TAG_LEN: usize = 16;
const LONGEST_HEADER: usize = 4096;

/// The members of a protected header.
pub type Header = Map<String, Value>;

/// A message that was sealed for this key, and has not changed since.
#[derive(Debug)]
pub struct Opened {
    /// The protected header.
    pub header: Header,
    /// The content.
    pub plaintext: Vec<u8>,
}

/// A P-256 private key that opens what is [sealed](seal) to it. It cannot be exported.
pub struct OpeningKey {
    private: PrivateKey,
    public: PublicKey,
}

/// A key that both ends hold.
pub struct SharedKey(Zeroizing<[u8; 32]>);

/// Seals `plaintext` to a P-256 key. `header` adds to the protected header.
pub fn seal(recipient: &PublicKey, mut header: Header, plaintext: &[u8]) -> Result<String, Error> {
    let (ephemeral, point) = generate()?;
    let (x, y) = point.get(1..).and_then(|both| both.split_at_checked(32)).ok_or_else(failed)?;
    let (x, y) = (BASE64URL.encode(x), BASE64URL.encode(y));
    header.insert("epk".into(), json!({ "kty": "EC", "crv": "P-256", "x": x, "y": y }));
    agree(&ephemeral, recipient, &header)?.encrypt(AGREED, header, plaintext)
}

impl OpeningKey {
    /// Makes a new key.
    pub fn generate() -> Result<Self, Error> {
        let (private, point) = generate()?;
        Ok(Self { private, public: PublicKey::new(Curve::P256, &point)? })
    }

    /// The public half.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// Opens an `ECDH-ES` message.
    pub fn open(&self, compact: &str) -> Result<Opened, Error> {
        let message = Message::read(compact, AGREED)?;
        let sender = message.header.get("epk").ok_or_else(|| problem("it has no `epk`"))?;
        let sender = json::parse::<Jwk>(sender.to_string().as_bytes())
            .and_then(Jwk::into_curve_key)
            .map_err(|error| problem(format!("its `epk` is unusable: {error}")))?;
        agree(&self.private, &sender, &message.header)?.decrypt(message)
    }
}

impl SharedKey {
    /// The key with these bytes.
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(Zeroizing::new(bytes))
    }

    /// Seals `plaintext` by `dir`. `header` adds to the protected header.
    pub fn seal(&self, header: Header, plaintext: &[u8]) -> Result<String, Error> {
        self.encrypt(DIRECT, header, plaintext)
    }

    /// Opens a `dir` message.
    pub fn open(&self, compact: &str) -> Result<Opened, Error> {
        self.decrypt(Message::read(compact, DIRECT)?)
    }

    fn cipher(&self) -> Result<LessSafeKey, Error> {
        UnboundKey::new(&AES_256_GCM, &*self.0).map(LessSafeKey::new).map_err(|_| failed())
    }

    fn encrypt(&self, alg: &str, mut header: Header, plaintext: &[u8]) -> Result<String, Error> {
        header.extend([("alg".into(), alg.into()), ("enc".into(), ENC.into())]);
        let protected = BASE64URL.encode(Value::Object(header).to_string());
        let (iv, mut content) = (random::<NONCE_LEN>()?, plaintext.to_vec());
        let (nonce, aad) = (Nonce::assume_unique_for_key(iv), Aad::from(&protected));
        let tag = self.cipher()?.seal_in_place_separate_tag(nonce, aad, &mut content);
        let tag = tag.map_err(|_| failed())?;
        let [iv, content, tag] = [&iv, &*content, tag.as_ref()].map(|part| BASE64URL.encode(part));
        Ok(format!("{protected}..{iv}.{content}.{tag}"))
    }

    fn decrypt(&self, message: Message<'_>) -> Result<Opened, Error> {
        let Message { protected, header, iv, mut content } = message;
        let (nonce, aad) = (Nonce::assume_unique_for_key(iv), Aad::from(protected));
        let length = (self.cipher()?.open_in_place(nonce, aad, &mut content))
            .map_err(|_| problem("it was changed, or sealed for another key"))?
            .len();
        content.truncate(length);
        Ok(Opened { header, plaintext: content })
    }
}

struct Message<'a> {
    protected: &'a str,
    header: Header,
    iv: [u8; NONCE_LEN],
    /// The ciphertext and then its tag.
    content: Vec<u8>,
}

impl<'a> Message<'a> {
    fn read(compact: &'a str, alg: &str) -> Result<Self, Error> {
        let parts: Vec<_> = compact.splitn(6, '.').collect();
        let [protected, "", iv, ciphertext, tag] = parts[..] else {
            return Err(problem("it is not a compact JWE with no encrypted key"));
        };
        if protected.len() > LONGEST_HEADER {
            return Err(problem(format!("its header is longer than {LONGEST_HEADER} bytes")));
        }
        let header: Header = json::parse(&decode(protected)?).map_err(problem)?;
        let text = |name| header.get(name).and_then(Value::as_str);
        if (text("alg"), text("enc")) != (Some(alg), Some(ENC)) {
            return Err(problem(format!("it must use {alg} and {ENC}")));
        }
        if header.contains_key("crit") || header.contains_key("zip") {
            return Err(problem("`crit` and `zip` are not supported"));
        }
        let (Ok(iv), Ok::<[u8; TAG_LEN], _>(tag)) =
            (decode(iv)?.try_into(), decode(tag)?.try_into())
        else {
            return Err(problem(format!("its IV has {NONCE_LEN} bytes, and its tag {TAG_LEN}")));
        };
        let mut content = decode(ciphertext)?;
        content.extend(tag);
        Ok(Self { protected, header, iv, content })
    }
}

/// A private key and its uncompressed point.
fn generate() -> Result<(PrivateKey, Vec<u8>), Error> {
    let private = PrivateKey::generate(&ECDH_P256).map_err(|_| failed())?;
    let point = private.compute_public_key().map_err(|_| failed())?.as_ref().to_vec();
    Ok((private, point))
}

/// RFC 7518, section 4.6.2. Its Concat KDF is NIST's single-step KDF.
fn agree(ours: &PrivateKey, theirs: &PublicKey, header: &Header) -> Result<SharedKey, Error> {
    if theirs.curve() != Curve::P256 {
        return Err(problem("the key must be on P-256"));
    }
    let party = |name| match header.get(name) {
        None => Ok(Vec::new()),
        Some(Value::String(text)) => decode(text),
        Some(_) => Err(problem("`apu` and `apv` are strings")),
    };
    let mut info = Vec::new();
    for field in [ENC.into(), party("apu")?, party("apv")?] {
        info.extend(u32::try_from(field.len()).map_err(problem)?.to_be_bytes());
        info.extend(field);
    }
    info.extend(256_u32.to_be_bytes());
    let sha256 = get_sskdf_digest_algorithm(SskdfDigestAlgorithmId::Sha256).ok_or_else(failed)?;
    let theirs = UnparsedPublicKey::new(&ECDH_P256, theirs.as_bytes());
    agreement::agree(ours, theirs, failed(), |secret| {
        let mut key = SharedKey::new([0; 32]);
        sskdf_digest(sha256, secret, &info, &mut *key.0).map_err(|_| failed())?;
        Ok(key)
    })
}

fn decode(part: &str) -> Result<Vec<u8>, Error> {
    BASE64URL.decode(part).map_err(|_| problem("a part of it is not base64url"))
}

fn problem(what: impl fmt::Display) -> Error {
    Error::Sealed(what.to_string())
}

fn failed() -> Error {
    Error::Key("the cryptographic library refused the key".into())
}

impl fmt::Debug for OpeningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OpeningKey({})", crate::Did::of(&self.public))
    }
}

impl fmt::Debug for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SharedKey")
    }
}
