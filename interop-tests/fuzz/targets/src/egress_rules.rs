//! Egress rules, the requests that they are matched against, and scrubbing. Nothing is sent.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use lazaret_broker::{Form, Rule, Target, scrub};

use crate::{Parser, Seeds, round_trip, text, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (|| texts(RULES), |input| round_trip::<Rule>(input).map(drop)),
    (
        || texts(REQUESTS.iter().chain(&["GET http://a/..b"])),
        |input| request(text(input)?).map(drop),
    ),
    (matches, both_allow),
    (|| texts(["sk-a/b c%d\n{\"a\":\"sk-a\\/b+c%25\\u0064\"} c2stYS9iIGMlZA=="]), scrubbed),
];

const RULES: [&str; 3] =
    ["GET,POST https://*.a.test:8443/v1/*/b*", "* http://[::1]/a%2Fb/*:run", "tcp://db.test:5432"];
const REQUESTS: [&str; 3] = [
    "POST https://B.a.test.:8443/v1/./%61/c/../b?_method=put",
    "HEAD http://[::1]:80/a%2fb/c;d:run",
    "tcp://db.test:5432",
];

/// The normal form is stable, cannot climb, and is allowed by the rule that quotes it.
fn request(line: &str) -> Option<Target> {
    let target = Target::parse(line).ok()?;
    // Escaping can take a path over the limit.
    (target.logged_url().len() < 8000).then_some(())?;
    let again = Target::parse(&format!("{} {}", target.method(), target.logged_url())).unwrap();
    assert_eq!((again.logged_url(), again.form()), (target.logged_url(), target.form()));
    if target.form() == Form::Http {
        let path = target.url().path().to_ascii_lowercase();
        let careless = path.replace("%25", "%").replace("%2e", ".").replace("%2f", "/");
        assert!(!careless.split(['/', '\\']).any(|part| part.split(';').next() == Some("..")));
        let rule: Rule = format!("{} {}", target.method(), target.logged_url()).parse().unwrap();
        assert!(target.is_allowed_by_any([&rule].into_iter()).is_some(), "{rule}");
    }
    Some(target)
}

fn matches() -> Seeds {
    let others = ["* https://b.a.test:8443/*", "HEAD http://[::1]/a%2Fb/c*n", RULES[2]];
    texts((0..3).map(|at| [REQUESTS[at], RULES[at], others[at]].join("\n")))
}

/// A rule that would allow a request also restricts it, and two that allow one request overlap.
fn both_allow(input: &[u8]) -> Option<()> {
    let mut lines = text(input)?.split('\n');
    let target = request(lines.next()?)?;
    let mut allowing = || {
        let rule: Rule = lines.next()?.parse().ok()?;
        let resembles = target.resembles(&rule);
        target.is_allowed_by_any([&rule].into_iter())?;
        assert!(resembles, "{rule}");
        Some(rule)
    };
    let (one, other) = (allowing()?, allowing()?);
    assert!(one.may_overlap(&other) && other.may_overlap(&one), "{one} and {other}");
    Some(())
}

/// A secret on the first line, and then a text. Bytes are only overwritten, and no spelling is left.
fn scrubbed(input: &[u8]) -> Option<()> {
    let (secret, text) = text(input)?.split_once('\n')?;
    let is_plain = |byte| matches!(byte, b' '..=b'~') && byte != b'*';
    (secret.len() >= 6 && secret.len() <= 64 && secret.bytes().all(is_plain)).then_some(())?;
    let masked = scrub(secret.as_bytes(), text.as_bytes());
    assert_eq!(masked.len(), text.len());
    assert!(masked.iter().zip(text.bytes()).all(|(new, old)| [old, b'*'].contains(new)));
    let masked = String::from_utf8(masked).unwrap();
    let json = serde_json::to_string(secret).unwrap();
    let percent = secret.bytes().map(|byte| format!("%{byte:02x}")).collect();
    for spelling in [secret.into(), STANDARD_NO_PAD.encode(secret), json, percent] {
        assert!(!masked.contains::<&String>(&spelling), "{masked}");
    }
    (masked != text).then_some(())
}
