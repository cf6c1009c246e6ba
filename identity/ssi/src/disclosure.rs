//! Puts an SD-JWT's disclosures back into its payload (RFC 9901, section 7.1, step 3 onwards).
//!
//! `ssi-sd-jwt` is not used because it accepts much that the RFC forbids: a disclosure sent twice,
//! a repeated digest that nothing discloses, and claims named `_sd` or `...`.

use std::collections::{HashMap, HashSet};

use aws_lc_rs::digest;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Map, Value};

use crate::Error;
use crate::error::{child, quote};
use crate::meter::at_most;

const MAX_DEPTH: usize = 64;
const MAX_DISCLOSURES: usize = 256;
/// A pointer is copied for each value under it.
const MAX_POINTER: usize = 1024;

/// An SD-JWT's claims with the disclosed ones in place.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Disclosed {
    /// The claims, without `_sd`, `_sd_alg` or the array elements that were withheld.
    pub claims: Map<String, Value>,
    /// For each disclosure, the JSON pointer of its value in `claims`. Sorted.
    pub pointers: Vec<String>,
}

struct Disclosure {
    /// An array's element has none.
    name: Option<String>,
    value: Value,
}

#[derive(Default)]
struct Walk {
    unused: HashMap<String, Disclosure>,
    digests: HashSet<String>,
    pointers: Vec<String>,
}

/// Applies disclosures, as they stand between the tildes, to a payload whose signature is good.
///
/// A claim that was withheld leaves no trace, so one that restricts the holder means nothing if
/// its issuer made it selectively disclosable. The caller checks disclosures for duplicate keys.
pub fn disclose(mut payload: Map<String, Value>, disclosures: &[&str]) -> Result<Disclosed, Error> {
    at_most(disclosures.len(), MAX_DISCLOSURES, "disclosures")?;
    let algorithm = algorithm(&payload)?;
    payload.remove("_sd_alg");
    let mut walk = Walk::default();
    for encoded in disclosures {
        let digest = URL_SAFE_NO_PAD.encode(digest::digest(algorithm, encoded.as_bytes()));
        if walk.unused.insert(digest, decode(encoded)?).is_some() {
            return Err(invalid("a disclosure is repeated"));
        }
    }
    walk.object(&mut payload, "", 0)?;
    if !walk.unused.is_empty() {
        return Err(invalid("no digest refers to one of the disclosures"));
    }
    walk.pointers.sort_unstable();
    Ok(Disclosed { claims: payload, pointers: walk.pointers })
}

/// The `sd_hash` by which a key binding JWT covers all that is `presented` before it.
pub fn sd_hash(payload: &Map<String, Value>, presented: &str) -> Result<String, Error> {
    Ok(URL_SAFE_NO_PAD.encode(digest::digest(algorithm(payload)?, presented.as_bytes())))
}

fn algorithm(payload: &Map<String, Value>) -> Result<&'static digest::Algorithm, Error> {
    match payload.get("_sd_alg").map_or(Some("sha-256"), Value::as_str) {
        Some("sha-256") => Ok(&digest::SHA256),
        Some("sha-384") => Ok(&digest::SHA384),
        Some("sha-512") => Ok(&digest::SHA512),
        _ => Err(invalid("an `_sd_alg` other than sha-256, sha-384 or sha-512 is not supported")),
    }
}

fn invalid(why: impl Into<String>) -> Error {
    Error::Disclosure(why.into())
}

fn decode(encoded: &str) -> Result<Disclosure, Error> {
    let bytes =
        URL_SAFE_NO_PAD.decode(encoded).map_err(|_| invalid("a disclosure is not base64url"))?;
    let mut parts: Vec<Value> =
        serde_json::from_slice(&bytes).map_err(|_| invalid("a disclosure is not a JSON array"))?;
    match (parts.pop(), parts.as_slice()) {
        (Some(value), [Value::String(_)]) => Ok(Disclosure { name: None, value }),
        (Some(value), [Value::String(_), Value::String(name)]) => {
            // `serde_json` would later read an object with one of its own keys as something else.
            if matches!(name.as_str(), "_sd" | "_sd_alg" | "...")
                || name.starts_with("$serde_json::private::")
            {
                return Err(invalid(format!("a disclosure has the reserved name {}", quote(name))));
            }
            Ok(Disclosure { name: Some(name.clone()), value })
        }
        _ => Err(invalid("a disclosure is neither [salt, name, value] nor [salt, value]")),
    }
}

impl Walk {
    /// The disclosure for a digest, unless it was withheld or the digest is a decoy.
    fn take(&mut self, digest: &Value) -> Result<Option<Disclosure>, Error> {
        let digest = digest.as_str().ok_or_else(|| invalid("a digest is not a string"))?;
        if !self.digests.insert(digest.into()) {
            return Err(invalid(format!("the digest {} is repeated", quote(digest))));
        }
        Ok(self.unused.remove(digest))
    }

    fn value(&mut self, value: &mut Value, at: &str, depth: usize) -> Result<(), Error> {
        at_most(depth, MAX_DEPTH, "levels of nesting")?;
        at_most(at.len(), MAX_POINTER, "bytes in a claim's path")?;
        match value {
            Value::Object(object) => self.object(object, at, depth),
            Value::Array(array) => self.array(array, at, depth),
            _ => Ok(()),
        }
    }

    fn object(
        &mut self,
        object: &mut Map<String, Value>,
        at: &str,
        depth: usize,
    ) -> Result<(), Error> {
        if object.contains_key("...") {
            return Err(invalid("`...` may only stand alone in an array's element"));
        }
        let digests = match object.remove("_sd") {
            None => vec![],
            Some(Value::Array(digests)) => digests,
            Some(_) => return Err(invalid("`_sd` is not an array")),
        };
        for digest in digests {
            let Some(Disclosure { name, value }) = self.take(&digest)? else { continue };
            let name = name.ok_or_else(|| invalid("a disclosure for an object has no name"))?;
            let pointer = child(at, &name);
            if object.insert(name, value).is_some() {
                return Err(invalid(format!("the claim {} already exists", quote(&pointer))));
            }
            self.pointers.push(pointer);
        }
        object.iter_mut().try_for_each(|(key, value)| self.value(value, &child(at, key), depth + 1))
    }

    fn array(&mut self, array: &mut Vec<Value>, at: &str, depth: usize) -> Result<(), Error> {
        for mut item in std::mem::take(array) {
            let pointer = format!("{at}/{}", array.len());
            let alone = item.as_object().filter(|object| object.len() == 1);
            if let Some(digest) = alone.and_then(|object| object.get("...")) {
                let Some(Disclosure { name, value }) = self.take(digest)? else { continue };
                if name.is_some() {
                    return Err(invalid("a disclosure for an array's element has a name"));
                }
                item = value;
                self.pointers.push(pointer.clone());
            }
            self.value(&mut item, &pointer, depth + 1)?;
            array.push(item);
        }
        Ok(())
    }
}
