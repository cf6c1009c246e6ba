//! The address of a PCI function.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, printable};

/// The address of a PCI function: `0000:41:00.0`, or `41:00.0` in the first domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    domain: u32,
    bus: u32,
    slot: u32,
    function: u32,
}

impl Address {
    pub(crate) fn shares_slot_with(self, other: Self) -> bool {
        (self.domain, self.bus, self.slot) == (other.domain, other.bus, other.slot)
    }

    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, slot) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0000", rest));
        Some(Self {
            // Intel's VMD has domains of five digits, and nvidia-smi prints eight.
            domain: hex(domain, 4, 8)?,
            bus: hex(bus, 2, 2)?,
            slot: hex(slot, 2, 2).filter(|slot| *slot < 32)?,
            function: hex(function, 1, 1).filter(|function| *function < 8)?,
        })
    }
}

fn hex(digits: &str, fewest: usize, most: usize) -> Option<u32> {
    let fits = (fewest..=most).contains(&digits.len());
    let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    u32::from_str_radix(digits, 16).ok().filter(|_| fits && plain)
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).ok_or_else(|| Error::NotAnAddress(printable(text)))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, slot, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
