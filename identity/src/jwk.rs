//! Public keys in JWK form, for checking other people's JOSE signatures.

use aws_lc_rs::signature::{self, RsaPublicKeyComponents};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64URL;
use serde::Deserialize;

use crate::{Curve, Error, PublicKey};

/// A public key on one of the [`Curve`]s, or an RSA one.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Members")]
pub struct Jwk(Material);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Material {
    Curve(PublicKey),
    Rsa { n: Vec<u8>, e: Vec<u8> },
}

#[derive(Deserialize)]
struct Members {
    kty: String,
    crv: Option<String>,
    #[serde(rename = "use")]
    purpose: Option<String>,
    x: Option<String>,
    y: Option<String>,
    n: Option<String>,
    e: Option<String>,
    d: Option<String>,
}

impl Jwk {
    /// Whether `signature` is this key's signature of `message`, under a JWS `algorithm` that
    /// belongs to this kind of key.
    #[must_use]
    pub fn verifies(&self, algorithm: &str, message: &[u8], signature: &[u8]) -> bool {
        let rsa = |scheme, n, e| {
            RsaPublicKeyComponents { n, e }.verify(scheme, message, signature).is_ok()
        };
        match (&self.0, algorithm) {
            (Material::Curve(key), _) => {
                // RFC 9864 names the Ed25519 algorithm after its curve.
                let algorithm = if algorithm == "Ed25519" { "EdDSA" } else { algorithm };
                key.curve().names().jws == algorithm && key.verifies(message, signature)
            }
            (Material::Rsa { n, e }, "RS256") => rsa(&signature::RSA_PKCS1_2048_8192_SHA256, n, e),
            (Material::Rsa { n, e }, "RS384") => rsa(&signature::RSA_PKCS1_2048_8192_SHA384, n, e),
            (Material::Rsa { n, e }, "RS512") => rsa(&signature::RSA_PKCS1_2048_8192_SHA512, n, e),
            (Material::Rsa { n, e }, "PS384") => rsa(&signature::RSA_PSS_2048_8192_SHA384, n, e),
            (Material::Rsa { n, e }, "PS512") => rsa(&signature::RSA_PSS_2048_8192_SHA512, n, e),
            (Material::Rsa { n, e }, "PS256") => rsa(&signature::RSA_PSS_2048_8192_SHA256, n, e),
            (Material::Rsa { .. }, _) => false,
        }
    }

    /// The key, unless it is RSA.
    pub fn into_curve_key(self) -> Result<PublicKey, Error> {
        match self.0 {
            Material::Curve(key) => Ok(key),
            Material::Rsa { .. } => Err(Error::Key("a DID's key cannot be RSA".into())),
        }
    }
}

impl From<PublicKey> for Jwk {
    fn from(key: PublicKey) -> Self {
        Self(Material::Curve(key))
    }
}

impl TryFrom<Members> for Jwk {
    type Error = Error;

    fn try_from(Members { kty, crv, purpose, x, y, n, e, d }: Members) -> Result<Self, Error> {
        let problem = |what: &str| Error::Key(format!("not a usable JWK: {what}"));
        let bytes = |name: &str, value: &Option<String>| {
            let decoded = value.as_ref().and_then(|value| BASE64URL.decode(value).ok());
            decoded.ok_or_else(|| problem(&format!("`{name}` must be base64url")))
        };
        if d.is_some() {
            return Err(problem("it is a private key; leave out `d`"));
        }
        if purpose.is_some_and(|purpose| purpose != "sig") {
            return Err(problem("its `use` is not `sig`"));
        }
        let curve = Curve::ALL.into_iter().find(|curve| Some(curve.names().jwk) == crv.as_deref());
        match (kty.as_str(), curve) {
            ("OKP", Some(Curve::Ed25519)) => PublicKey::ed25519(&bytes("x", &x)?).map(Self::from),
            ("EC", Some(curve)) if curve != Curve::Ed25519 => {
                let (x, y, size) =
                    (bytes("x", &x)?, bytes("y", &y)?, if curve == Curve::P384 { 48 } else { 32 });
                if x.len() != size || y.len() != size {
                    return Err(problem(&format!("`x` and `y` have {size} bytes each")));
                }
                PublicKey::new(curve, &[vec![4], x, y].concat()).map(Self::from)
            }
            ("RSA", None) => Ok(Self(Material::Rsa { n: bytes("n", &n)?, e: bytes("e", &e)? })),
            _ => Err(problem("the key must be Ed25519, P-256, P-384, secp256k1 or RSA")),
        }
    }
}
