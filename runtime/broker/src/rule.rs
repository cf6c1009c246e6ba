//! Egress rules: how they are written, and which requests each allows.

use std::fmt;
use std::str::FromStr;

use http::Method;
use serde::{Deserialize, Serialize};
use url::Host;

use crate::origin::{Origin, Scheme};
use crate::{Error, path};

/// One line of `egress`, such as `GET,POST https://*.example.com:8443/v1/*`, or
/// `tcp://db:5432` for a tunnel.
///
/// `*` stands for any method, for one or more leading labels of the host, for the rest of the path
/// when it comes last, and elsewhere in the path for one or more characters within a segment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    /// `None` for any method.
    methods: Option<Vec<Method>>,
    origin: Origin,
    /// Whether the rule is for the names below its host instead of the host itself.
    subdomains: bool,
    path: String,
    /// Its one spelling, which is logged with each request that it allows.
    text: String,
}

impl Rule {
    fn new(methods: Option<Vec<Method>>, origin: Origin, subdomains: bool, path: String) -> Self {
        let named = methods.iter().flatten().map(Method::as_str).collect::<Vec<_>>().join(",");
        let named = if methods.is_some() { &named } else { "*" };
        let star = if subdomains { "*." } else { "" };
        let text = match origin.scheme {
            Scheme::Tcp => origin.to_string(),
            scheme => format!("{named} {scheme}://{star}{}{path}", origin.authority()),
        };
        Self { methods, origin, subdomains, path, text }
    }

    /// `path` must be normalised.
    pub(crate) fn allows(&self, method: &Method, origin: &Origin, path: &str) -> bool {
        self.names(method)
            && (self.origin.scheme, self.origin.port) == (origin.scheme, origin.port)
            && self.allows_host(&origin.host)
            && self.allows_path(path)
    }

    pub(crate) fn names(&self, method: &Method) -> bool {
        self.methods.as_ref().is_none_or(|methods| methods.contains(method))
    }

    /// Whether it is a `tcp://` rule.
    pub fn is_tunnel(&self) -> bool {
        self.origin.scheme == Scheme::Tcp
    }

    /// The destination of a `tcp://` rule.
    pub(crate) fn tunnel(&self) -> Option<&Origin> {
        self.is_tunnel().then_some(&self.origin)
    }

    /// Whether `origin` is this rule's host and port, or the same host's other usual port.
    pub(crate) fn may_cover(&self, origin: &Origin) -> bool {
        let ports = [self.origin.port, origin.port];
        (self.origin.port == origin.port || ports.iter().all(|port| [80, 443].contains(port)))
            && self.allows_host(&origin.host)
    }

    pub(crate) fn may_match_path(&self, path: &str) -> bool {
        let open_ended = self.path.ends_with('*');
        let fits = |(patterns, segments): (Vec<String>, Vec<String>)| {
            let each = patterns.iter().enumerate().all(|(at, pattern)| {
                let segment = segments.get(at).map_or("", String::as_str);
                match pattern.split_once('*') {
                    None => pattern == segment,
                    Some((start, end)) => {
                        segment.strip_prefix(start).is_some_and(|rest| rest.ends_with(end))
                    }
                }
            });
            each && (open_ended || patterns.len() == segments.len())
        };
        let readings = path::loose_readings(&self.path).into_iter();
        self.allows_path(path) || readings.zip(path::loose_readings(path)).any(fits)
    }

    /// False only if no request is allowed by both.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let same_hosts = (self.subdomains, self.host()) == (other.subdomains, other.host());
        let is_above = |one: &Self, other: &Self| one.subdomains && one.allows_host(other.host());
        let some_method =
            self.methods.as_ref().is_none_or(|own| own.iter().any(|it| other.names(it)));
        (same_hosts || is_above(self, other) || is_above(other, self))
            && self.port() == other.port()
            && some_method
            && (self.is_tunnel() || other.is_tunnel() || paths_may_overlap(&self.path, &other.path))
    }

    pub(crate) fn port(&self) -> u16 {
        self.origin.port
    }

    pub(crate) fn host(&self) -> &Host {
        &self.origin.host
    }

    fn allows_host(&self, host: &Host) -> bool {
        match (self.subdomains, &self.origin.host, host) {
            (false, own, host) => own == host,
            (true, Host::Domain(parent), Host::Domain(name)) => {
                name.strip_suffix(parent.as_str()).is_some_and(|labels| labels.ends_with('.'))
            }
            (true, ..) => false,
        }
    }

    fn allows_path(&self, path: &str) -> bool {
        let mut segments = path.split('/');
        let mut patterns = self.path.split('/').peekable();
        while let Some(pattern) = patterns.next() {
            let Some(segment) = segments.next() else { return false };
            let matches = match pattern.split_once('*') {
                None => pattern == segment,
                Some((start, "")) if patterns.peek().is_none() => {
                    return segment.starts_with(start);
                }
                Some((start, end)) => segment
                    .strip_prefix(start)
                    .and_then(|rest| rest.strip_suffix(end))
                    .is_some_and(|middle| !middle.is_empty() && !path::hides_separator(middle)),
            };
            if !matches {
                return false;
            }
        }
        segments.next().is_none()
    }

    fn parse(line: &str) -> Result<Self, String> {
        let words: Vec<_> = line.split_whitespace().collect();
        if let [before @ .., url] = words.as_slice()
            && let Some(authority) = url.strip_prefix("tcp://")
        {
            if !before.is_empty() || authority.contains(['*', '/']) {
                return Err("write a tunnel as tcp://host:port, with no method, path or *".into());
            }
            let origin = Origin::parse(Scheme::Tcp, authority)?;
            if crate::exchange::is_local(&origin) {
                return Err("that name is the hub's own".into());
            }
            return Ok(Self::new(None, origin, false, String::new()));
        }
        let [methods, url] = words.as_slice() else {
            return Err("write the methods, a space and a URL, as in \
                        \"GET,POST https://api.example.com/v1/*\""
                .into());
        };
        let methods = match *methods {
            "*" => None,
            list => Some(list.split(',').map(parse_method).collect::<Result<_, _>>()?),
        };
        let (scheme, rest) =
            url.split_once("://").ok_or("the URL must start with https:// or http://")?;
        if rest.contains(['?', '#']) {
            return Err("rules do not look at the query or fragment; leave it out".into());
        }
        let (authority, path) = rest.split_once('/').ok_or_else(|| {
            format!("the URL needs a path: {url}/* for every path, or {url}/ for the root")
        })?;
        let parent = authority.strip_prefix("*.");
        let authority = parent.unwrap_or(authority);
        if authority.contains('*') {
            return Err("a host may have * only as its first label, as in *.example.com".into());
        }
        let origin = Origin::parse(Scheme::parse(scheme)?, authority)?;
        if parent.is_some() && !matches!(origin.host, Host::Domain(_)) {
            return Err("*. cannot stand before an IP address".into());
        }
        Ok(Self::new(methods, origin, parent.is_some(), parse_path(path)?))
    }
}

/// Case is ignored, as some servers do.
fn paths_may_overlap(one: &str, other: &str) -> bool {
    let (one, other) = (one.to_ascii_lowercase(), other.to_ascii_lowercase());
    let (mut ones, mut others) = (one.split('/').peekable(), other.split('/').peekable());
    while let (Some(a), Some(b)) = (ones.next(), others.next()) {
        let fits = match (a.split_once('*'), b.split_once('*')) {
            (None, None) => a == b,
            (Some((start, end)), None) => b.starts_with(start) && b.ends_with(end),
            (None, Some((start, end))) => a.starts_with(start) && a.ends_with(end),
            (Some((a, _)), Some((b, _))) => a.starts_with(b) || b.starts_with(a),
        };
        let (a_is_last, b_is_last) = (ones.peek().is_none(), others.peek().is_none());
        let is_open = (a_is_last && a.ends_with('*')) || (b_is_last && b.ends_with('*'));
        if !fits || a_is_last || b_is_last {
            return fits && (is_open || a_is_last == b_is_last);
        }
    }
    false
}

/// Reads a method that the broker carries.
pub(crate) fn parse_method(text: &str) -> Result<Method, &'static str> {
    // TRACE exists to send a request's headers back, and CONNECT would open an opaque tunnel.
    if matches!(text, "TRACE" | "TRACK" | "CONNECT") {
        return Err("TRACE, TRACK and CONNECT are never forwarded");
    }
    let plain = text.len() <= 32 && text.bytes().all(|b| b.is_ascii_uppercase() || b == b'-');
    let method = Method::from_bytes(text.as_bytes()).ok().filter(|_| plain);
    method.ok_or("a method is a word in capitals, such as GET")
}

/// Normalises each literal part of a pattern as a request's path would be.
fn parse_path(relative: &str) -> Result<String, &'static str> {
    // A letter stands in for `*`, which normalising would escape.
    let normalise = |part: &str, before: &str, after: &str| {
        let normal = path::normalise(&format!("/{before}{part}{after}"))?;
        let inner = normal.get(1 + before.len()..normal.len() - after.len()).unwrap_or_default();
        if inner.is_empty() && !part.is_empty() {
            return Err("the path must not hold . or .. segments");
        }
        Ok(inner.to_owned())
    };
    let mut pattern = String::new();
    for segment in relative.split('/') {
        pattern.push('/');
        pattern.push_str(&match segment.split_once('*') {
            None => normalise(segment, "", "")?,
            Some((_, end)) if end.contains('*') => {
                return Err("a segment may hold one *; a final * already matches any depth");
            }
            Some((start, end)) => {
                format!("{}*{}", normalise(start, "", "x")?, normalise(end, "x", "")?)
            }
        });
    }
    Ok(pattern)
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self, Error> {
        Self::parse(line).map_err(|why| Error::Config(format!("invalid rule {line:?}: {why}")))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(line: String) -> Result<Self, Error> {
        line.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.text
    }
}

impl schemars::JsonSchema for Rule {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Rule".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "examples": ["GET https://api.example.com/v1/*"] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, request: &str) -> bool {
        let request: Rule = request.parse().unwrap();
        let method = &request.methods.as_ref().unwrap()[0];
        rule.parse::<Rule>().unwrap().allows(method, &request.origin, &request.path)
    }

    #[test]
    fn rules_that_allow_one_request_overlap() {
        let (hosts, names) =
            (["a.test", "*.a.test", "b.a.test"], ["a", "b", "ab", "a*", "*b", "*"]);
        let paths = names.iter().flat_map(|one| {
            names.iter().map(move |other| format!("{one}/{other}")).chain([one.to_string()])
        });
        let urls = paths.flat_map(|path| hosts.map(|host| format!("https://{host}/{path}")));
        let rules = urls.flat_map(|url| ["GET", "PUT"].map(|method| format!("{method} {url}")));
        let rules: Vec<_> = rules.collect();
        let requests: Vec<_> = rules.iter().filter(|rule| !rule.contains('*')).collect();
        let overlap =
            |a: &str, b: &str| a.parse::<Rule>().unwrap().may_overlap(&b.parse().unwrap());
        for request in requests {
            let allowing: Vec<_> = rules.iter().filter(|rule| allows(rule, request)).collect();
            assert!(allowing.iter().all(|a| allowing.iter().all(|b| overlap(a, b))), "{request}");
        }
        assert!(overlap("tcp://a.test:443", "GET https://a.test/x"));
        for other in ["PUT https://a.test/*", "GET https://*.a.test/*", "GET https://a.test/a/*/y"]
        {
            assert!(!overlap("GET https://a.test/a/*/x", other), "{other}");
        }
    }

    #[test]
    fn method_scheme_host_and_port_must_all_match() {
        let rule = "GET,POST https://*.example.com:8443/*";
        assert!(allows(rule, "GET https://a.example.com:8443/"));
        assert!(allows(rule, "POST https://B.a.Example.com.:8443/x"));
        for request in [
            "PUT https://a.example.com:8443/",
            "GET http://a.example.com:8443/",
            "GET https://a.example.com/",
            "GET https://example.com:8443/",
            "GET https://badexample.com:8443/",
            "GET https://a.example.com.test:8443/",
        ] {
            assert!(!allows(rule, request), "{request}");
        }
        assert!(!allows("* https://example.com/*", "GET https://a.example.com/"));
    }

    #[test]
    fn only_a_final_star_crosses_segments() {
        for (pattern, path, expected) in [
            ("/a", "/a", true),
            ("/a", "/a/", false),
            ("/a", "/ab", false),
            ("/a/*", "/a/", true),
            ("/a/*", "/a/b/c%2Fd", true),
            ("/a/*", "/a", false),
            ("/a/*", "/ab/c", false),
            ("/a/*", "/a%2Fb", false),
            ("/a*", "/ab/c", true),
            ("/a/*/c", "/a/b/c", true),
            ("/a/*/c", "/a//c", false),
            ("/a/*/c", "/a/b/b/c", false),
            ("/a/*/c", "/a/b%2Fb/c", false),
            ("/a/*/c", "/a/b%252Fb/c", false),
            ("/m/*:run", "/m/small:run", true),
            ("/m/*:run", "/m/small:delete", false),
            ("/p/a%2fb/*", "/p/a%2Fb/c", true),
        ] {
            let (rule, request) = (format!("* http://h{pattern}"), format!("GET http://h{path}"));
            assert_eq!(allows(&rule, &request), expected, "{pattern} against {path}");
        }
    }
}
