//! JSON numbers as RDF literals. JSON-LD passes each through a double, so digits that a double
//! loses would not be signed.

use crate::Error;
use crate::error::quote;

pub(crate) const XSD_DOUBLE: &str = "http://www.w3.org/2001/XMLSchema#double";
const XSD_INTEGER: &str = "http://www.w3.org/2001/XMLSchema#integer";

const MAX_INTEGER: f64 = 9_007_199_254_740_991.0;

/// The lexical form of a JSON number, and the datatype that it has unless a term gives another.
pub(crate) fn literal(text: &str, as_double: bool) -> Result<(String, &'static str), Error> {
    let rounded = || Error::JsonLd(format!("the number {} would be rounded", quote(text)));
    let value: f64 = text.parse().map_err(|_| rounded())?;
    let written = digits(text);
    let whole = value.fract() == 0.0;
    let exact = value.abs() <= MAX_INTEGER
        && written == digits(&format!("{value:e}"))
        && (whole || (value.is_normal() && written.len() <= f64::DIGITS as usize));
    if !exact {
        return Err(rounded());
    }
    if whole && !as_double {
        // Adding zero drops the sign of -0.
        return Ok(((value + 0.0).to_string(), XSD_INTEGER));
    }
    // Sixteen digits, as jsonld.js writes: 9.3 is 9.300000000000001E0.
    let long = format!("{value:.15E}");
    let (mantissa, exponent) = long.split_once('E').ok_or_else(rounded)?;
    let mantissa = mantissa.trim_end_matches('0');
    let zero = if mantissa.ends_with('.') { "0" } else { "" };
    Ok((format!("{mantissa}{zero}E{exponent}"), XSD_DOUBLE))
}

/// Whether this is the one spelling of its value that has no exponent and no spare zero or sign.
pub(crate) fn is_shortest(text: &str) -> bool {
    text.parse::<f64>().is_ok_and(|value| (value + 0.0).to_string() == text)
}

/// The significant digits.
fn digits(text: &str) -> String {
    let mantissa = text.chars().take_while(|c| !matches!(c, 'e' | 'E'));
    mantissa.filter(char::is_ascii_digit).collect::<String>().trim_matches('0').into()
}
