//! Credentials in each format, their chains, presentations and status lists.

use std::sync::LazyLock;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use chrono::TimeDelta;
use lazaret_identity::credential::{
    Budget, Chain, Claims, Format, Presentation, Status, StatusEntry, StatusList,
};
use lazaret_identity::{Document, data_integrity, json};
use serde_json::{Value, json};

use crate::{NOW, Parser, Seeds, base64url, key, signed_token, text, texts, token_parts};

pub(crate) const PARSERS: &[Parser] = &[
    (chains, only_what_was_issued_verifies),
    (|| vec![token_parts("vc+jwt", &unsigned())], |input| signed_credential(&signed_token(input)?)),
    (disclosures, signed_disclosure),
    (presentations, signed_presentation),
    (status_lists, signed_status_list),
];

const LIST: &str = "https://a.example/status/1";

/// Key 1 issues to key 2, which delegates to key 3.
static LINKS: LazyLock<[Claims; 2]> = LazyLock::new(|| {
    [1, 2].map(|number| {
        let [issuer, holder, hub] = [number, number + 1, 0].map(|it| key(it).did().clone());
        let (agents, validity) = (vec!["a".into()], NOW..NOW + TimeDelta::hours(1));
        let mut claims =
            Claims::new(format!("urn:{number}"), issuer, holder, hub, agents, validity);
        (claims.depth, claims.budget) = (3 - number as u8, Some(Budget::of_tasks(5)));
        claims.parent = (number == 2).then(|| "urn:1".into());
        claims.status = vec![StatusEntry::revocation(LIST.into(), 7)];
        claims
    })
});

fn without_proof(mut document: Value) -> Value {
    document.as_object_mut().unwrap().remove("proof");
    document
}

pub(crate) fn unsigned() -> Value {
    without_proof(LINKS[0].issue(key(1), Format::DataIntegrity).unwrap())
}

fn chains() -> Seeds {
    let link = |at: usize, format| LINKS[at].issue(key(at + 1), format).unwrap();
    let (proved, jwt) = (link(0, Format::DataIntegrity), link(0, Format::Jwt));
    let mixed = json!([jwt, link(1, Format::DataIntegrity)]);
    texts([proved.to_string(), jwt.as_str().unwrap().into(), mixed.to_string()])
}

/// A chain that is read only narrows, and is passed on as it was read.
fn read(input: &[u8]) -> Option<Chain> {
    let chain = Chain::read(input).ok()?;
    let links: Vec<_> = chain.links().map(|link| link.claims()).collect();
    for (above, below) in links.iter().zip(&links[1..]) {
        assert!(below.issuer == above.subject && below.hub == above.hub);
        assert!(below.depth < above.depth && below.valid_until <= above.valid_until);
        assert!(below.agents.iter().all(|agent| above.agents.contains(agent)));
    }
    let again = Chain::read(chain.to_json().to_string().as_bytes()).unwrap();
    assert!(again.links().map(|link| link.claims()).eq(links));
    Some(chain)
}

fn verified(chain: &Chain) -> Option<Vec<Claims>> {
    let verified = chain.links().map(|link| {
        let issuer = Document::implied(&link.claims().issuer).ok()?;
        Some(link.verify(&issuer, NOW).ok()?.claims().clone())
    });
    verified.collect()
}

fn only_what_was_issued_verifies(input: &[u8]) -> Option<()> {
    let links = verified(&read(input)?)?;
    assert!(LINKS.starts_with(&links), "{links:?}");
    Some(())
}

fn signed_credential(token: &str) -> Option<()> {
    let claims = verified(&read(token.as_bytes())?)?.remove(0);
    assert!(claims.valid_until > NOW && claims.issuer.key().unwrap() == *key(1).public());
    Some(())
}

fn disclosures() -> Seeds {
    let claims = json!({
        "vct": "LazaretPartnerCredential", "iss": key(1).did(), "exp": NOW.timestamp() + 9,
        "cnf": { "jwk": key(2).public_jwk() }, "hub": key(0).did(), "_sd": ["@"],
    });
    vec![[&br#"["salt","agents",["a"]]"#[..], b"\n", &token_parts("dc+sd-jwt", &claims)].concat()]
}

/// A disclosure, then an SD-JWT's header and claims, in which `@` stands for its digest.
fn signed_disclosure(input: &[u8]) -> Option<()> {
    let (disclosure, rest) = text(input)?.split_once('\n')?;
    let disclosure = base64url(disclosure);
    let rest = rest.replace('@', &base64url(digest(&SHA256, disclosure.as_bytes())));
    let token = signed_token(rest.as_bytes())?;
    assert!(Chain::read(format!("{token}~{disclosure}~{disclosure}~").as_bytes()).is_err());
    signed_credential(&format!("{token}~{disclosure}~"))
}

fn presentations() -> Seeds {
    let mut claims = LINKS[0].clone();
    claims.subject = key(1).did().clone();
    let presentation = json!({
        "@context": ["https://www.w3.org/ns/credentials/v2"], "type": ["VerifiablePresentation"],
        "verifiableCredential": [claims.issue(key(1), Format::DataIntegrity).unwrap()],
        "holder": key(1).did(), "nonce": "n", "aud": "hub",
    });
    vec![token_parts("vp+jwt", &presentation)]
}

fn signed_presentation(input: &[u8]) -> Option<()> {
    let presentation = Presentation::read(signed_token(input)?.as_bytes()).ok()?;
    let holder = Document::implied(&presentation.chain().last().subject).ok()?;
    assert!(presentation.verify(&holder, &[&base64url(input)], NOW).is_err());
    presentation.verify(&holder, &["hub"], NOW).ok()?;
    assert_eq!(holder.did().key().unwrap(), *key(1).public());
    Some(())
}

fn status_lists() -> Seeds {
    let mut list = StatusList::new(LIST.into());
    list.revoke(7).unwrap();
    let (ttl, until) = (Duration::from_secs(60), Some(NOW + TimeDelta::hours(1)));
    let bitstring = list.issue(key(1), Format::DataIntegrity, ttl, NOW, until).unwrap();
    // The example in the Token Status List specification.
    let token = json!({ "sub": LIST, "status_list": { "bits": 1, "lst": "eNrbuRgAAhcBXQ" } });
    let mut seeds = vec![token_parts("statuslist+jwt", &token)];
    seeds.extend(texts([without_proof(bitstring)]));
    seeds
}

/// A list speaks only of its own URL, and only as far as it goes.
fn signed_status_list(input: &[u8]) -> Option<()> {
    let signed = match json::parse(input) {
        Ok(list) => Value::from(data_integrity::sign(list, key(1), NOW).ok()?).to_string(),
        Err(_) => signed_token(input)?,
    };
    let list = StatusList::verify(signed.as_bytes(), LIST, &Document::of_key(key(1)), NOW).ok()?;
    let status = |url: &str, index| list.status(&StatusEntry::revocation(url.into(), index), NOW);
    assert!(status("https://b.example/", 0).is_err() && status(LIST, u32::MAX).is_err());
    let _: Result<Status, _> = status(LIST, 7);
    list.lasts(NOW);
    Some(())
}
