//! Reads `WWW-Authenticate`, in which a registry says how to log in.

use std::collections::BTreeMap;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// The best of those offered: a token keeps the password from most requests.
    pub(crate) fn read(headers: &http::HeaderMap) -> Option<Self> {
        let values = headers.get_all(http::header::WWW_AUTHENTICATE).into_iter();
        let mut offers: Vec<(String, BTreeMap<String, String>)> = Vec::new();
        for item in values.flat_map(|value| value.to_str()).flat_map(items) {
            let (before, value) = item.split_once('=').unwrap_or((&item, ""));
            let mut words: Vec<_> = before.split_whitespace().map(str::to_lowercase).collect();
            let name = words.pop_if(|_| item.contains('='));
            offers.extend(words.pop().map(|scheme| (scheme, BTreeMap::new())));
            if let (Some(name), Some((_, parameters))) = (name, offers.last_mut()) {
                parameters.insert(name, value.trim().into());
            }
        }
        let offer = |wanted: &str| offers.iter().find(|(scheme, _)| scheme == wanted);
        let bearer = offer("bearer").and_then(|(_, parameters)| {
            let (realm, service) = (parameters.get("realm")?, parameters.get("service"));
            Some(Self::Bearer { realm: realm.clone(), service: service.cloned() })
        });
        bearer.or_else(|| offer("basic").map(|_| Self::Basic))
    }
}

/// Splits at the commas outside quotes, and takes the quotes away.
fn items(value: &str) -> Vec<String> {
    let (mut items, mut item, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = value.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(characters.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            other => item.push(other),
        }
    }
    items.push(item);
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_registries_send() {
        let bearer = |realm: &str, service: Option<&str>| {
            Some(Challenge::Bearer { realm: realm.into(), service: service.map(Into::into) })
        };
        for (value, expected) in [
            (r#"Basic realm="a, Bearer realm=b""#, Some(Challenge::Basic)),
            (r#"Bearer realm="a?b=c",scope="x:pull,push",service="s""#, bearer("a?b=c", Some("s"))),
            (r#"Basic realm="x", BEARER Realm = "a\"b""#, bearer("a\"b", None)),
            ("Bearer service=s", None),
            ("Negotiate", None),
            (r#"=,"\"#, None),
        ] {
            let header = (http::header::WWW_AUTHENTICATE, value.parse().unwrap());
            assert_eq!(Challenge::read(&[header].into_iter().collect()), expected, "{value}");
        }
    }
}
