//! An image's name in a registry, read as Docker reads it.

use std::fmt;
use std::str::FromStr;

use crate::Digest;
use crate::error::{Error, Result, quote};

pub(crate) const DOCKER_HUB: &str = "docker.io";

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`. It prints in full: `python` is
/// `docker.io/library/python:latest`. Beside a digest, a tag is only a comment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    registry: String,
    pub(crate) repository: String,
    pub(crate) version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// The registry's host, with its port if one was written.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// Whether it names a tag, which can move, and not a digest.
    pub fn is_tag(&self) -> bool {
        matches!(self.version, Version::Tag(_))
    }
}

/// The name under which [`Reference::registry`] gives this `host[:port]`, if it is one.
pub fn registry_name(written: &str) -> Option<String> {
    let name = written.to_ascii_lowercase();
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c));
    let marked = name.contains(['.', ':']) || name == "localhost";
    let whole = !name.starts_with('.') && !name.ends_with(':');
    if !(plain && marked && whole) || url::Url::parse(&format!("https://{name}")).is_err() {
        return None;
    }
    let is_hub = matches!(name.as_str(), "index.docker.io" | "registry-1.docker.io");
    Some(if is_hub { DOCKER_HUB.into() } else { name })
}

/// Runs of lower-case letters and digits, joined by `.`, `_`, `__` or dashes.
fn is_component(part: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let joins = |text: &str| matches!(text, "." | "_" | "__") || text.chars().all(|c| c == '-');
    part.starts_with(plain) && part.ends_with(plain) && part.split(plain).all(joins)
}

fn is_tag(tag: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    tag.len() <= 128 && tag.starts_with(word) && tag.chars().all(|c| word(c) || ".-".contains(c))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |why: &str| {
            Error::NotFound(format!(
                "{} cannot name an image: {why}; write it like `python:3.12-slim` or \
                 `registry.example.com/team/agent@sha256:…`, and start a path with `./`",
                quote(text)
            ))
        };
        let (named, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let (registry, rest) = match named.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => {
                (registry_name(first).ok_or_else(|| wrong("it must start with a host"))?, rest)
            }
            _ => (DOCKER_HUB.to_owned(), named),
        };
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let official = registry == DOCKER_HUB && !repository.contains('/');
        let repository = format!("{}{repository}", if official { "library/" } else { "" });
        if repository.len() > 255 {
            return Err(wrong("a repository's whole name has at most 255 characters"));
        }
        if !repository.split('/').all(is_component) {
            return Err(wrong("a repository is lower-case words, joined by `/`, `.`, `_` or `-`"));
        }
        if !is_tag(tag) {
            return Err(wrong("a tag has up to 128 letters, digits, `_`, `.` and `-`"));
        }
        let version = match digest.map(str::parse) {
            None => Version::Tag(tag.into()),
            Some(Ok(digest)) => Version::Digest(digest),
            Some(Err(_)) => return Err(wrong("a digest is `sha256:` and 64 hex digits")),
        };
        Ok(Self { registry, repository, version })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.is_tag() { ':' } else { '@' };
        write!(f, "{}/{}{mark}{}", self.registry, self.repository, self.version)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_measured_as_it_is_printed() {
        let longest: Reference = "a".repeat(247).parse().unwrap();
        assert_eq!(longest.to_string().parse::<Reference>().unwrap(), longest);
        let error = "a".repeat(248).parse::<Reference>().unwrap_err();
        assert!(error.to_string().contains("at most 255 characters"));
    }

    #[test]
    fn short_names_are_completed_as_docker_does() {
        let digest = Digest::of(b"");
        for (written, full) in [
            ("python", "docker.io/library/python:latest"),
            ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
            ("acme/a__b.c--d", "docker.io/acme/a__b.c--d:latest"),
            ("index.docker.io/python", "docker.io/library/python:latest"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("Example.COM:5000/a/b:V1", "example.com:5000/a/b:V1"),
            ("[::1]:5000/a", "[::1]:5000/a:latest"),
            (&format!("a.b/c:1@{digest}"), &format!("a.b/c@{digest}")),
        ] {
            let reference: Reference = written.parse().unwrap();
            assert_eq!(reference.to_string(), full);
            assert_eq!(full.parse::<Reference>().unwrap(), reference);
        }
    }

    #[test]
    fn nothing_can_steer_the_url() {
        let names = "Python a/../b a.b/c?d a.b/c#d a.b//c a.b/ a:.. a:b/c:d/e a@sha256:00 u@a.b/c \
                     https://a.b/c a.b:99999/c a..b a_ a: ./a a.b/%2e";
        for name in names.split(' ').chain(["", " a"]) {
            assert!(name.parse::<Reference>().is_err(), "{name}");
        }
    }
}
