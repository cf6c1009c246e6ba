//! Durations, sizes and quotas as people write them.

use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::quote;

/// A duration such as `500ms`, `60s`, `15m`, `12h` or `30d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Span(pub(crate) Duration);

/// A size such as `512MiB` or `2GB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Size(pub(crate) u64);

/// So many tasks in each period, such as `1000/d` or `20/15m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, !try_from, !into, with = "String")]
pub(crate) struct Quota {
    pub(crate) tasks: u32,
    pub(crate) period: Duration,
}

const MILLISECONDS: [(&str, u64); 6] =
    [("ms", 1), ("s", 1000), ("m", 60_000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
const BYTES: [(&str, u64); 7] = [
    ("B", 1),
    ("kB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
];
/// A hundred years, or three terabytes. Sums of such values cannot overflow.
const LARGEST: f64 = 3.2e12;

/// A positive number times its unit.
fn quantity(text: &str, units: &[(&str, u64)], example: &str) -> Result<u64, String> {
    let digits = |c: char| c.is_ascii_digit() || c == '.';
    let unit = text.trim().trim_start_matches(digits);
    let number = text.trim().strip_suffix(unit).and_then(|number| number.parse::<f64>().ok());
    let factor = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
    match number.zip(factor).map(|(number, (_, factor))| number * *factor as f64) {
        Some(value) if (1.0..=LARGEST).contains(&value) => Ok(value as u64),
        Some(_) => Err(format!("{} is out of range", quote(text))),
        None => {
            let names = units.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            Err(format!("{} needs a number and a unit ({names}), as in \"{example}\"", quote(text)))
        }
    }
}

/// A bare number is shown as written, so that the error can ask for its unit.
fn written(value: toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Span {
    /// What follows the slash of a rate, where `h` is one hour.
    pub(super) fn of_period(text: &str) -> Result<Duration, String> {
        let one = if text.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        format!("{one}{text}").parse().map(|Self(period)| period)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        quantity(text, &MILLISECONDS, "60s").map(Duration::from_millis).map(Self)
    }
}

impl TryFrom<toml::Value> for Span {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        written(value).parse()
    }
}

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        quantity(&written(value), &BYTES, "512MiB").map(Self)
    }
}

impl FromStr for Quota {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (tasks, period) = text.split_once('/')?;
            let period = Span::of_period(period).ok()?;
            Some(Self { tasks: tasks.trim().parse().ok().filter(|tasks| *tasks > 0)?, period })
        };
        read().ok_or_else(|| {
            format!(
                "{} needs tasks and a period (s, m, h or d), as in \"1000/d\" or \"20/15m\"",
                quote(text)
            )
        })
    }
}

impl TryFrom<String> for Quota {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Quota> for String {
    fn from(Quota { tasks, period }: Quota) -> Self {
        let whole =
            |(_, factor): &&(&str, u64)| period.as_millis().is_multiple_of(u128::from(*factor));
        let mut units = MILLISECONDS.iter().rev().filter(|(name, _)| *name != "min");
        let (unit, factor) = units.find(whole).copied().unwrap_or(("ms", 1));
        format!("{tasks}/{}{unit}", period.as_millis() / u128::from(factor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_units_and_refuses_guesses() {
        let size = |text: &str| Size::try_from(toml::Value::from(text)).map(|size| size.0);
        assert_eq!(size("512MiB"), Ok(512 << 20));
        assert_eq!(size("512 mb"), Ok(512_000_000));
        assert_eq!(size("1.5GiB"), Ok(3 << 29));
        assert_eq!("30d".parse(), Ok(Span(Duration::from_hours(720))));
        let quota = |text: &str| text.parse::<Quota>().map(String::from).ok();
        assert_eq!(quota("1000/d").as_deref(), Some("1000/1d"));
        assert_eq!(quota("20 / 90s").as_deref(), Some("20/90s"));
        assert_eq!(["0/d", "5/0s", "5", "5/", "1.5/h"].map(quota), [const { None }; 5]);
        for text in ["512", "512M", "-1MiB", "0B", "1,5GB", "", "99999999GiB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
