//! The one parser for JSON that comes from outside.
//!
//! Numbers stay exact. It refuses what two parsers could read differently: a key that appears
//! twice, and the keys that `serde_json` reserves, which it would read as a number or raw text.

use std::borrow::Cow;
use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;
use crate::error::quote;

/// How deep arrays and objects may nest.
pub const MAX_DEPTH: usize = 64;
/// How many values a document may hold. Each costs far more memory than the bytes that spell it.
pub const MAX_VALUES: usize = 500_000;

const RESERVED: &str = "$serde_json::private::";
pub(crate) const BOM: &[u8] = b"\xef\xbb\xbf";

/// Parses one JSON document, which may start with a byte order mark.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let bytes = bytes.strip_prefix(BOM).unwrap_or(bytes);
    check_structure(bytes)?;
    serde_json::from_slice(bytes).map_err(|error| Error::Json(error.to_string()))
}

/// The values of a member that may be absent, one value or a list.
pub(crate) fn one_or_many(value: Option<&Value>) -> &[Value] {
    match value {
        None => &[],
        Some(Value::Array(values)) => values,
        Some(value) => std::slice::from_ref(value),
    }
}

/// Looks only at keys and nesting. Whatever else is wrong is left for `serde_json` to describe.
fn check_structure(mut rest: &[u8]) -> Result<(), Error> {
    let mut open: Vec<HashSet<Cow<'_, [u8]>>> = Vec::new();
    let mut values = 1;
    while let Some((byte, after)) = rest.split_first() {
        values += usize::from(matches!(byte, b',' | b'{' | b'['));
        match byte {
            _ if values > MAX_VALUES => {
                return Err(Error::Json(format!("it holds more than {MAX_VALUES} values")));
            }
            b'{' | b'[' if open.len() == MAX_DEPTH => {
                return Err(Error::Json(format!("nested deeper than {MAX_DEPTH} levels")));
            }
            b'{' | b'[' => open.push(HashSet::new()),
            b'}' | b']' => drop(open.pop()),
            b'"' => {
                let Some((literal, after)) = split_string(rest) else { return Ok(()) };
                if let (Some(b':'), Some(keys)) =
                    (after.trim_ascii_start().first(), open.last_mut())
                {
                    check_key(literal, keys)?;
                }
                rest = after;
                continue;
            }
            _ => {}
        }
        rest = after;
    }
    Ok(())
}

/// Splits after the string literal that `bytes` starts with.
fn split_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut at = 1;
    loop {
        at += bytes.get(at..)?.iter().position(|byte| matches!(byte, b'"' | b'\\'))?;
        match bytes.get(at)? {
            b'"' => return bytes.split_at_checked(at + 1),
            _ => at += 2,
        }
    }
}

fn check_key<'a>(literal: &'a [u8], seen: &mut HashSet<Cow<'a, [u8]>>) -> Result<(), Error> {
    let key = match literal {
        [_, plain @ .., _] if !plain.contains(&b'\\') => Cow::Borrowed(plain),
        _ => serde_json::from_slice::<String>(literal)
            .map(|key| Cow::Owned(key.into_bytes()))
            .map_err(|_| Error::Json("a key has an invalid escape".into()))?,
    };
    let problem = if key.starts_with(RESERVED.as_bytes()) {
        "is reserved"
    } else if seen.contains(&key) {
        "appears twice in one object"
    } else {
        seen.insert(key);
        return Ok(());
    };
    Err(Error::Json(format!("the key {} {problem}", quote(&String::from_utf8_lossy(&key)))))
}
