//! Schemes, hosts and ports in one canonical form, so that rules, secret bindings and requests are
//! all read by the same parser and compare equal when they mean the same place.

use std::fmt;

use url::Host;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scheme {
    Http,
    Https,
    /// Only in a rule and a tunnel, never in a request's URL.
    Tcp,
}

impl Scheme {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "http" => Ok(Self::Http),
            "https" => Ok(Self::Https),
            _ => Err("the scheme must be http or https"),
        }
    }

    pub(crate) fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
            // No port is written as 0, so a tunnel's is always shown.
            Self::Tcp => 0,
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "http",
            Self::Https => "https",
            Self::Tcp => "tcp",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) scheme: Scheme,
    pub(crate) host: Host,
    pub(crate) port: u16,
}

impl Origin {
    pub(crate) fn parse(scheme: Scheme, authority: &str) -> Result<Self, &'static str> {
        let (host, port) = parse_authority(authority)?;
        match port.unwrap_or(scheme.default_port()) {
            0 => Err("write tcp://host:port"),
            port => Ok(Self { scheme, host, port }),
        }
    }

    /// The host, with the port unless it is the scheme's default.
    pub(crate) fn authority(&self) -> String {
        if self.port == self.scheme.default_port() {
            self.host.to_string()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.host)?;
        if self.port == self.scheme.default_port() { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}

/// Reads `host` or `host:port`.
pub(crate) fn parse_authority(text: &str) -> Result<(Host, Option<u16>), &'static str> {
    if text.contains('@') {
        return Err("the host must not come with a user name or password");
    }
    match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        None => Ok((parse_host(text)?, None)),
        Some((host, port)) => match port.parse() {
            Ok(number @ 1..) if !port.starts_with('+') => Ok((parse_host(host)?, Some(number))),
            _ => Err("the port must be from 1 to 65535"),
        },
    }
}

pub(crate) fn parse_host(text: &str) -> Result<Host, &'static str> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    match Host::parse(text.strip_suffix('.').unwrap_or(text)) {
        Ok(Host::Domain(name)) if name.len() <= 253 && name.split('.').all(is_label) => {
            Ok(Host::Domain(name))
        }
        Ok(address @ (Host::Ipv4(_) | Host::Ipv6(_))) => Ok(address),
        _ => Err("the host must be a DNS name, an IPv4 address or an IPv6 address in brackets"),
    }
}
