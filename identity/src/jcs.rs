//! Canonical JSON (RFC 8785) for documents that are signed.

use serde_json::{Number, Value};

use crate::Error;
use crate::error::quote;

/// The canonical bytes of `value`.
///
/// JCS passes numbers through doubles, so two different numbers can share one signature. A
/// number whose value would change is therefore refused. A change of spelling alone is fine.
pub fn canonical(value: &Value) -> Result<Vec<u8>, Error> {
    check_numbers(value)?;
    serde_json_canonicalizer::to_vec(value).map_err(|error| Error::Json(error.to_string()))
}

fn check_numbers(value: &Value) -> Result<(), Error> {
    match value {
        Value::Array(items) => items.iter().try_for_each(check_numbers),
        Value::Object(members) => members.values().try_for_each(check_numbers),
        Value::Number(number) if !survives(number) => Err(Error::Json(format!(
            "the number {} cannot be signed exactly; write it as a string",
            quote(number.as_str())
        ))),
        _ => Ok(()),
    }
}

fn survives(number: &Number) -> bool {
    let canonical = serde_json_canonicalizer::to_string(number).ok();
    let after = canonical.as_deref().and_then(magnitude);
    after.is_some() && after == magnitude(number.as_str())
}

/// The significant digits of a decimal number, and the power of ten of the last one.
fn magnitude(text: &str) -> Option<(String, i64)> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{}{fraction}", whole.trim_start_matches('-'));
    let trimmed = digits.trim_end_matches('0');
    if trimmed.is_empty() {
        return Some((String::new(), 0));
    }
    let power = exponent
        .parse::<i64>()
        .ok()?
        .checked_sub(i64::try_from(fraction.len()).ok()?)?
        .checked_add(i64::try_from(digits.len() - trimmed.len()).ok()?)?;
    Some((trimmed.trim_start_matches('0').to_owned(), power))
}
