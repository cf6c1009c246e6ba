//! Public keys on the curves that DIDs use, and their multibase form.

use aws_lc_rs::signature::{self, ParsedPublicKey, UnparsedPublicKey, VerificationAlgorithm};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::{Did, Error};

/// The y-coordinates, as high and low halves, of the curve's points of order 1, 2, 4 and 8, and the
/// two that can also be written unreduced. Such a key accepts signatures that need no secret.
const SMALL_ORDER: [(u128, u128); 7] = [
    (0x0, 0x0),
    (0x0, 0x1),
    (0x5fc536d880238b13933c6d305acdfd5, 0xf098eff289f4c345b027b2c28f95e826),
    (0x7a03ac9277fdc74ec6cc392cfa53202a, 0xf67100d760b3cba4fd84d3d706a17c7),
    (0x7fffffffffffffffffffffffffffffff, 0xffffffffffffffffffffffffffffffec),
    (0x7fffffffffffffffffffffffffffffff, 0xffffffffffffffffffffffffffffffed),
    (0x7fffffffffffffffffffffffffffffff, 0xffffffffffffffffffffffffffffffee),
];
/// Base58 decodes in quadratic time, so the length is checked first.
const LONGEST_MULTIBASE: usize = 256;

/// The curve of a key. Each has one signature scheme.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Curve {
    /// EdDSA.
    Ed25519,
    /// ECDSA with SHA-256.
    P256,
    /// ECDSA with SHA-384.
    P384,
    /// ECDSA with SHA-256.
    Secp256k1,
}

/// A curve's names in each standard.
pub(crate) struct Names {
    pub(crate) jwk: &'static str,
    pub(crate) jws: &'static str,
    /// RFC 9421 registers none for secp256k1.
    pub(crate) http: Option<&'static str>,
    multicodec: [u8; 2],
    scheme: &'static dyn VerificationAlgorithm,
}

impl Curve {
    pub(crate) const ALL: [Self; 4] = [Self::Ed25519, Self::P256, Self::P384, Self::Secp256k1];

    #[rustfmt::skip]
    pub(crate) fn names(self) -> Names {
        let (jwk, jws, http, multicodec, scheme): (_, _, _, _, &dyn VerificationAlgorithm) = match self {
            Self::Ed25519 => ("Ed25519", "EdDSA", Some("ed25519"), [0xed, 0x01], &signature::ED25519),
            Self::P256 => ("P-256", "ES256", Some("ecdsa-p256-sha256"), [0x80, 0x24], &signature::ECDSA_P256_SHA256_FIXED),
            Self::P384 => ("P-384", "ES384", Some("ecdsa-p384-sha384"), [0x81, 0x24], &signature::ECDSA_P384_SHA384_FIXED),
            Self::Secp256k1 => ("secp256k1", "ES256K", None, [0xe7, 0x01], &signature::ECDSA_P256K1_SHA256_FIXED),
        };
        Names { jwk, jws, http, multicodec, scheme }
    }
}

/// A key that checks signatures.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PublicKey {
    curve: Curve,
    /// A compressed point.
    bytes: Vec<u8>,
}

impl PublicKey {
    /// An Ed25519 key from its 32 bytes.
    pub fn ed25519(bytes: &[u8]) -> Result<Self, Error> {
        let ([low, high], []) = bytes.as_chunks() else {
            return Err(Error::Key(format!(
                "an Ed25519 public key has 32 bytes, not {}",
                bytes.len()
            )));
        };
        // The top bit is the sign of x.
        let y = (u128::from_le_bytes(*high) & (u128::MAX >> 1), u128::from_le_bytes(*low));
        if SMALL_ORDER.contains(&y) {
            return Err(Error::Key("anyone can sign for this Ed25519 key".into()));
        }
        Ok(Self { curve: Curve::Ed25519, bytes: bytes.into() })
    }

    /// A key from its point: for ECDSA in SEC 1 form, compressed or not.
    pub fn new(curve: Curve, point: &[u8]) -> Result<Self, Error> {
        let off_curve = || Error::Key(format!("it is not a point on {}", curve.names().jwk));
        let bytes = match (curve, point) {
            (Curve::Ed25519, _) => return Self::ed25519(point),
            (_, [2 | 3, ..]) => point.into(),
            (_, [4, both @ .., last]) => [2 + (last & 1)]
                .into_iter()
                .chain(both.iter().copied().take(point.len() / 2))
                .collect(),
            _ => return Err(off_curve()),
        };
        ParsedPublicKey::new(curve.names().scheme, point).map_err(|_| off_curve())?;
        Ok(Self { curve, bytes })
    }

    /// Reads a Multikey: `z`, and then the curve's prefix and the point in base58.
    pub(crate) fn from_multibase(text: &str) -> Result<Self, Error> {
        let bytes = base58(text.strip_prefix('z').unwrap_or("0"))?;
        let known = |curve: Curve| Some((curve, bytes.strip_prefix(&curve.names().multicodec)?));
        let unknown = || Error::Key("its key is not Ed25519, P-256, P-384 or secp256k1".into());
        let (curve, point) = Curve::ALL.into_iter().find_map(known).ok_or_else(unknown)?;
        Self::new(curve, point)
    }

    pub(crate) fn to_multibase(&self) -> String {
        format!(
            "z{}",
            bs58::encode([&self.curve.names().multicodec, self.as_bytes()].concat()).into_string()
        )
    }

    /// The key's curve.
    pub fn curve(&self) -> Curve {
        self.curve
    }

    /// The compressed point.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether `signature` is this key's signature of `message`. For ECDSA it is r and then s.
    #[must_use]
    pub fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(self.curve.names().scheme, &self.bytes)
            .verify(message, signature)
            .is_ok()
    }

    /// An Ed25519 key as a JWK whose `kid` is its `did:key` URL.
    pub(crate) fn ed25519_jwk(&self) -> Value {
        let (kid, x) = (Did::of(self).key_id(), URL_SAFE_NO_PAD.encode(&self.bytes));
        json!({ "kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "use": "sig", "kid": kid, "x": x })
    }

    /// The RFC 7638 thumbprint of an Ed25519 key.
    pub(crate) fn ed25519_thumbprint(&self) -> String {
        let jwk = format!(
            r#"{{"crv":"Ed25519","kty":"OKP","x":"{}"}}"#,
            URL_SAFE_NO_PAD.encode(&self.bytes)
        );
        URL_SAFE_NO_PAD
            .encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, jwk.as_bytes()))
    }
}

pub(crate) fn base58(text: &str) -> Result<Vec<u8>, Error> {
    let decoded = (text.len() <= LONGEST_MULTIBASE).then(|| bs58::decode(text).into_vec().ok());
    decoded.flatten().ok_or_else(|| Error::Key("it is not valid base58".into()))
}
