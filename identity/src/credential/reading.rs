//! Finds the same claims in each format: VC 2.0 and 1.1, as JSON or in a JWT, and SD-JWT VC.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::secured::{Secured, as_credential};
use super::{Claims, MAX_DEPTH, StatusEntry, TYPE, V1, V2, malformed};
use crate::error::quote;
use crate::{Did, Error, Jwk, data_integrity, json, jwt};

const LONGEST_ID: usize = 256;
const MOST_ENTRIES: usize = 2;
/// A holder can leave a disclosure out, so none may carry a limit or a name. One that is left out
/// cannot be seen: this refusal shows an issuer its mistake, and cannot stop a holder who hides it.
const NEVER_WITHHELD: [&str; 19] = [
    "iss",
    "sub",
    "jti",
    "nbf",
    "exp",
    "aud",
    "cnf",
    "vct",
    "status",
    "id",
    "issuer",
    "validFrom",
    "validUntil",
    "issuanceDate",
    "expirationDate",
    "credentialStatus",
    "budget",
    "hub",
    "parent",
];

type Members = Map<String, Value>;

/// What every Verifiable Credential has, whatever it is about.
pub(super) struct Envelope<'a> {
    pub(super) id: Option<&'a str>,
    pub(super) issuer: Did,
    pub(super) subject: &'a Members,
    pub(super) valid_from: Option<DateTime<Utc>>,
    pub(super) valid_until: Option<DateTime<Utc>>,
    /// The credential, and the claims of the JWT that it is or is in.
    body: &'a Members,
    registered: Option<&'a Members>,
}

pub(super) fn member<T: DeserializeOwned>(
    members: &Members,
    name: &str,
) -> Result<Option<T>, Error> {
    let read = |value| T::deserialize(value).map_err(|e| malformed(format!("`{name}`: {e}")));
    members.get(name).map(read).transpose()
}

/// RFC 3339 alone, which keeps the year to four digits.
fn date(members: &Members, name: &str) -> Result<Option<DateTime<Utc>>, Error> {
    let read = |text: String| DateTime::parse_from_rfc3339(&text).map(|date| date.to_utc());
    let date = member(members, name)?.map(read).transpose();
    date.map_err(|_| malformed(format!("`{name}` must be a date and time, with its zone")))
}

pub(super) fn required<T>(value: Option<T>, name: &str) -> Result<T, Error> {
    value.ok_or_else(|| malformed(format!("it has no `{name}`")))
}

/// A name that both the credential and its JWT may give. It may be an object's `id`.
fn agreed<'a>(
    own: Option<&'a Value>,
    registered: Option<&'a Members>,
    claim: &str,
) -> Result<Option<&'a str>, Error> {
    let text = |value: &'a Value| {
        let wrong = || {
            malformed(format!("an identifier must be a string, not {}", quote(&value.to_string())))
        };
        value.get("id").unwrap_or(value).as_str().ok_or_else(wrong)
    };
    let claimed = registered.and_then(|claims| claims.get(claim)).map(text).transpose()?;
    match (own.map(text).transpose()?, claimed) {
        (Some(own), Some(claimed)) if own != claimed => Err(malformed(format!(
            "`{claim}` is {}, and the credential says {}",
            quote(claimed),
            quote(own)
        ))),
        (own, claimed) => Ok(own.or(claimed)),
    }
}

pub(super) fn check_kind(body: &Members, base: &str, types: &[&str]) -> Result<(), Error> {
    if !matches!(
        json::one_or_many(body.get("@context")).first().and_then(Value::as_str),
        Some(V1 | V2)
    ) {
        return Err(malformed(format!("`@context` must start with {V2} or {V1}")));
    }
    for wanted in [&[base], types] {
        if !jwt::strings(body.get("type")).any(|name| wanted.contains(&name)) {
            return Err(malformed(format!("`type` must include {}", wanted.join(" or "))));
        }
    }
    Ok(())
}

impl<'a> Envelope<'a> {
    /// Reads a credential that has one of `types`.
    pub(super) fn read(secured: &'a Secured, types: &[&str]) -> Result<Self, Error> {
        let members = secured.members();
        let registered = (!matches!(secured, Secured::Integrity(_))).then_some(members);
        let body = match (secured, secured.format().as_str()) {
            (Secured::Integrity(_), _) | (Secured::Jwt(_), "vc+jwt") => members,
            (Secured::SdJwt(_), "vc+sd-jwt" | "dc+sd-jwt") => members,
            (Secured::Jwt(_), "jwt") => {
                required(members.get("vc").and_then(Value::as_object), "vc")?
            }
            (_, typ) => {
                return Err(malformed(format!("a JWT of type {} is no credential", quote(typ))));
            }
        };
        let subject = match (secured, body.get("vct")) {
            (Secured::SdJwt(_), Some(vct)) if types.iter().any(|name| vct == name) => body,
            (Secured::SdJwt(_), Some(_)) => {
                return Err(malformed(format!("`vct` must be {}", types.join(" or "))));
            }
            _ => {
                check_kind(body, "VerifiableCredential", types)?;
                let [Value::Object(subject)] = json::one_or_many(body.get("credentialSubject"))
                else {
                    return Err(malformed("it must have one `credentialSubject`"));
                };
                subject
            }
        };
        let times = |names: [&str; 2], claim| {
            let claimed = registered.map(|claims| jwt::time(claims, claim)).transpose();
            let [first, second] = names.map(|name| date(body, name));
            Ok::<_, Error>(
                [first?, second?, claimed.map_err(as_credential)?.flatten()].into_iter().flatten(),
            )
        };
        let issued =
            registered.map(|claims| jwt::time(claims, "iat")).transpose().map_err(as_credential)?;
        // A proof that ends sooner ends the credential, wherever that is remembered.
        let proof = data_integrity::proof_of(members).ok().filter(|_| registered.is_none());
        let proof_ends = proof.map(|proof| date(proof, "expires")).transpose()?.flatten();
        Ok(Self {
            id: agreed(body.get("id"), registered, "jti")?,
            issuer: required(agreed(body.get("issuer"), registered, "iss")?, "issuer")?.parse()?,
            valid_from: times(["validFrom", "issuanceDate"], "nbf")?.max().or(issued.flatten()),
            valid_until: times(["validUntil", "expirationDate"], "exp")?.chain(proof_ends).min(),
            subject,
            body,
            registered,
        })
    }

    /// The holder. Where a JWT confirms a key, it is whoever has that key.
    fn holder(&self) -> Result<Did, Error> {
        let named =
            agreed(self.subject.get("id").filter(|_| !self.is_flat()), self.registered, "sub")?;
        let Some(confirmation) = self.registered.and_then(|claims| claims.get("cnf")) else {
            return required(named, "credentialSubject.id")?.parse();
        };
        let named = named.and_then(|name| name.parse::<Did>().ok());
        match (confirmation.get("jwk"), confirmation.get("kid").and_then(Value::as_str)) {
            (Some(jwk), _) => {
                let key = Jwk::deserialize(jwk).map_err(malformed)?.into_curve_key()?;
                Ok(named
                    .filter(|did| did.key().as_ref() == Ok(&key))
                    .unwrap_or_else(|| Did::of(&key)))
            }
            (None, Some(key_id)) => Did::from_key_id(key_id),
            (None, None) => Err(malformed("`cnf` must have a `jwk`, or a `kid` that is a DID URL")),
        }
    }

    /// An SD-JWT VC has its subject's claims beside its own.
    fn is_flat(&self) -> bool {
        std::ptr::eq(self.body, self.subject)
    }

    fn status(&self) -> Result<Vec<StatusEntry>, Error> {
        // Some issuers of VC 1.1 JWTs write it beside `vc`, where it must not go unseen.
        let beside = self.registered.filter(|claims| !std::ptr::eq(*claims, self.body));
        let places = [self.body].into_iter().chain(beside);
        let entries = places
            .flat_map(|place| json::one_or_many(place.get("credentialStatus")))
            .map(StatusEntry::read);
        let token =
            self.registered.and_then(|claims| claims.get("status")).map(StatusEntry::read_claim);
        let entries: Vec<_> =
            entries.filter_map(Result::transpose).chain(token).collect::<Result<_, _>>()?;
        if entries.len() > MOST_ENTRIES {
            return Err(malformed(format!("it names more than {MOST_ENTRIES} status lists")));
        }
        Ok(entries)
    }
}

pub(super) fn claims(secured: &Secured) -> Result<Claims, Error> {
    if let Secured::SdJwt(sd) = secured {
        let is_limit = |pointer: &&String| {
            let path = pointer.strip_prefix("/credentialSubject").unwrap_or(pointer);
            path.split('/').nth(1).is_none_or(|name| NEVER_WITHHELD.contains(&name))
        };
        if let Some(pointer) = sd.disclosed.pointers.iter().find(is_limit) {
            return Err(malformed(format!(
                "{} must not be selectively disclosable",
                quote(pointer)
            )));
        }
    }
    let envelope = Envelope::read(secured, &[TYPE])?;
    let (about, subject) = (envelope.subject, envelope.holder()?);
    let valid_until = (envelope.valid_until).ok_or_else(|| {
        malformed("it never expires; give it `validUntil`, `expirationDate` or `exp`")
    })?;
    let hub: Did = required(member(about, "hub")?, "hub")?;
    let audience = envelope.registered.and_then(|claims| claims.get("aud"));
    if audience.is_some() && !jwt::strings(audience).any(|named| named == hub.as_str()) {
        return Err(malformed("its `aud` is not its `hub`"));
    }
    // JSON-LD tools write a list of one as the value alone.
    let agents = json::one_or_many(Some(required(about.get("agents"), "agents")?)).iter();
    let agents = agents.map(|name| name.as_str().map(String::from)).collect::<Option<_>>();
    // Made of what no holder can respell or withhold, so that none can shed a revocation.
    let unnamed = || {
        let hash =
            digest(&SHA256, format!("{subject} {}", valid_until.timestamp_micros()).as_bytes());
        format!("ni:///sha-256;{}", URL_SAFE_NO_PAD.encode(hash))
    };
    let claims = Claims {
        id: envelope.id.map_or_else(unnamed, String::from),
        status: envelope.status()?,
        agents: agents.ok_or_else(|| malformed("`agents` must be a list of names"))?,
        budget: member(about, "budget")?,
        depth: member(about, "depth")?.unwrap_or(0),
        parent: member(about, "parent")?,
        valid_from: envelope.valid_from,
        issuer: envelope.issuer,
        subject,
        hub,
        valid_until,
    };
    if claims.id.len() > LONGEST_ID || claims.depth > MAX_DEPTH {
        return Err(malformed(format!(
            "`id` has at most {LONGEST_ID} bytes, and `depth` is at most {MAX_DEPTH}"
        )));
    }
    Ok(claims)
}
