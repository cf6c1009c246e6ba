//! Decides which addresses may be dialled: public ones, and the private ones on an allow-list.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ConfigError;

/// One entry of `allow_private`: an address or a network, on one port or on all.
///
/// Written as `127.0.0.1:9000`, `[::1]:9000`, `10.0.0.0/8`, `10.1.2.0/24:443` or `fd00::/8:443`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, !try_from, !into, with = "String")]
pub struct PrivateDestination {
    network: IpNet,
    port: Option<u16>,
}

impl PrivateDestination {
    pub(crate) fn port(&self) -> Option<u16> {
        self.port
    }
}

impl FromStr for PrivateDestination {
    type Err = ConfigError;

    fn from_str(entry: &str) -> Result<Self, ConfigError> {
        let invalid = |why: String| ConfigError(format!("invalid destination {entry:?}: {why}"));
        let (address, prefix, port) = split(entry);
        let bare = address.strip_prefix('[').and_then(|a| a.strip_suffix(']')).unwrap_or(address);
        let address: IpAddr = bare.parse().map_err(|_| {
            invalid(
                "write an IP address or a network, not a name or URL, as in \"127.0.0.1:9000\", \
                 \"[::1]:9000\", \"10.0.0.0/8\" or \"10.1.2.0/24:443\""
                    .into(),
            )
        })?;
        let whole = IpNet::from(address);
        let network = match prefix {
            None => whole,
            Some(prefix) => {
                prefix.parse().ok().and_then(|p| IpNet::new(address, p).ok()).ok_or_else(|| {
                    invalid(format!("the prefix must be from 0 to {}", whole.max_prefix_len()))
                })?
            }
        };
        if network != network.trunc() {
            return Err(invalid(format!(
                "write {} for the whole network, or {address} for the one address",
                network.trunc()
            )));
        }
        let port = match port.map(str::parse) {
            None => None,
            Some(Ok(port @ 1..)) => Some(port),
            Some(_) => return Err(invalid("the port must be from 1 to 65535".into())),
        };
        Ok(Self { network, port })
    }
}

/// Splits an entry into address, prefix length and port.
fn split(entry: &str) -> (&str, Option<&str>, Option<&str>) {
    if let Some((address, rest)) = entry.split_once('/') {
        let (prefix, port) = rest.split_once(':').map_or((rest, None), |(a, b)| (a, Some(b)));
        return (address, Some(prefix), port);
    }
    match entry.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, None, Some(port))
        }
        _ => (entry, None, None),
    }
}

impl fmt::Display for PrivateDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.network.addr() {
            address if self.network != IpNet::from(address) => write!(f, "{}", self.network)?,
            IpAddr::V6(address) if self.port.is_some() => write!(f, "[{address}]")?,
            address => write!(f, "{address}")?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for PrivateDestination {
    type Error = ConfigError;

    fn try_from(entry: String) -> Result<Self, ConfigError> {
        entry.parse()
    }
}

impl From<PrivateDestination> for String {
    fn from(entry: PrivateDestination) -> Self {
        entry.to_string()
    }
}

/// An address that may not be dialled.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("{address} is {kind}")]
pub(crate) struct Refused {
    pub(crate) address: IpAddr,
    pub(crate) kind: &'static str,
}

/// The allow-list as it applies to one port.
#[derive(Debug, Clone)]
pub(crate) struct Guard {
    open: Vec<IpNet>,
}

impl Guard {
    /// `None` stands for every port that no entry names.
    pub(crate) fn new(entries: &[PrivateDestination], port: Option<u16>) -> Self {
        let applies = |entry: &&PrivateDestination| entry.port.is_none() || entry.port == port;
        Self { open: entries.iter().filter(applies).map(|entry| entry.network).collect() }
    }

    pub(crate) fn check(&self, address: IpAddr) -> Result<(), Refused> {
        let kind = match address {
            IpAddr::V4(address) => special_v4(address),
            IpAddr::V6(address) => special_v6(address),
        };
        match kind {
            Some(kind) if !self.open.iter().any(|network| network.contains(&address)) => {
                Err(Refused { address, kind })
            }
            _ => Ok(()),
        }
    }

    /// Keeps the addresses that may be dialled, and fails if that drops them all.
    pub(crate) fn sift(&self, mut found: Vec<IpAddr>) -> Result<Vec<IpAddr>, Refused> {
        // IPv4 is reported first: for `localhost` it is the entry that usually works.
        let refused = found.iter().filter_map(|address| self.check(*address).err());
        let refused = refused.min_by_key(|refused| refused.address.is_ipv6());
        found.retain(|address| self.check(*address).is_ok());
        refused.filter(|_| found.is_empty()).map_or(Ok(found), Err)
    }
}

fn special_v4(address: Ipv4Addr) -> Option<&'static str> {
    Some(match address.octets() {
        [127, ..] => "a loopback address",
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => "a private address",
        [169, 254, ..] => "a link-local address",
        [100, 64..=127, ..] => "a carrier-grade NAT address",
        [224..=239, ..] => "a multicast address",
        // Azure serves its host agent here, from what looks like public space.
        [168, 63, 129, 16] => "a cloud platform's internal address",
        [0 | 240..=255, ..]
        | [192, 0, 0 | 2, _]
        | [192, 88, 99, _]
        | [198, 18..=19, ..]
        | [198, 51, 100, _]
        | [203, 0, 113, _] => "a reserved address",
        _ => return None,
    })
}

fn special_v6(address: Ipv6Addr) -> Option<&'static str> {
    Some(match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => "a loopback address",
        [0, 0, 0, 0, 0, 0xffff, ..] => "an IPv4-mapped address",
        // On an IPv6-only host every IPv4 site resolves into this prefix, so it cannot be refused
        // as a whole.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
            let [.., a, b, c, d] = address.octets();
            special_v4(Ipv4Addr::new(a, b, c, d))?;
            "a NAT64 address for one that is not public"
        }
        [0x2002, ..] => "a 6to4 address",
        [0xfc00..=0xfdff, ..] => "a private address",
        [0xfe80..=0xfebf, ..] => "a link-local address",
        [0xff00..=0xffff, ..] => "a multicast address",
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => "a reserved address",
        [0x2000..=0x3fff, ..] => return None,
        _ => "a reserved address",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn permits(entries: &[&str], address: &str, port: u16) -> bool {
        let entries: Vec<_> = entries.iter().map(|entry| entry.parse().unwrap()).collect();
        Guard::new(&entries, Some(port)).check(address.parse().unwrap()).is_ok()
    }

    #[test]
    fn special_ranges_are_refused_to_their_edges() {
        let special = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255
            127.0.0.1 127.255.255.255 168.63.129.16 169.254.0.0 169.254.255.255 172.16.0.0
            172.31.255.255 192.0.0.1 192.0.2.1 192.88.99.1 192.168.0.0 192.168.255.255 198.18.0.0
            198.19.255.255 198.51.100.1 203.0.113.1 224.0.0.1 239.255.255.255 240.0.0.0
            255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1
            64:ff9b::127.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:1ff::1 2001:db8::1 2002:a00:1::
            3fff::1 5f00::1 fc00::1 fdff::1 fe80::1 febf::1 fec0::1 ff02::1";
        for address in special.split_whitespace() {
            assert!(!permits(&[], address, 443), "{address}");
        }
    }

    #[test]
    fn their_public_neighbours_pass() {
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255
            128.0.0.0 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.0.1.1 192.169.0.0
            198.17.255.255 198.20.0.0 223.255.255.255 64:ff9b::11.0.0.0 2001:200::1 2003::1";
        for address in public.split_whitespace() {
            assert!(permits(&[], address, 443), "{address}");
        }
    }

    #[test]
    fn an_entry_opens_only_its_addresses_and_port() {
        let entries = ["127.0.0.1:9000", "10.1.2.0/24:443", "192.168.0.0/16", "[::1]:9001"];
        for (address, port, open) in [
            ("127.0.0.1", 9000, true),
            ("127.0.0.1", 9001, false),
            ("127.0.0.2", 9000, false),
            ("::ffff:127.0.0.1", 9000, false),
            ("10.1.2.255", 443, true),
            ("10.1.3.0", 443, false),
            ("10.1.2.1", 80, false),
            ("192.168.7.7", 1, true),
            ("::1", 9001, true),
            ("::1", 9000, false),
        ] {
            assert_eq!(permits(&entries, address, port), open, "{address} port {port}");
        }
    }
}
