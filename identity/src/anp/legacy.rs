//! The `Authorization: DIDWba …` header of ANP before 1.1.
//!
//! It signs a nonce, a time and the server's host name. It binds no method, path, port or body, so
//! whoever sees one before the server does can make any one request with it.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64URL;
use chrono::{DateTime, SubsecRound, Utc};
use serde_json::json;

use super::{after_scheme, parameters};
use crate::error::quote;
use crate::request_signature::{LIFETIME, SKEW, Verified};
use crate::{Did, Document, Error, SingleUse, jcs};

const LONGEST: usize = 4096;

/// A well-formed header, which proves nothing yet.
///
/// A server calls [`parse`](Self::parse) on the value of `Authorization`, resolves
/// [`did`](Self::did), calls [`verify`](Self::verify) with that document and its own host name, and
/// then spends the [`Verified::single_use`] as it would that of any request signature.
#[derive(Debug, Clone)]
pub struct LegacyHeader {
    did: Did,
    key_id: String,
    nonce: String,
    /// As written, since that is what was signed.
    timestamp: String,
    created: DateTime<Utc>,
    /// What the signed object may call the server's host.
    audience_names: &'static [&'static str],
    signature: Vec<u8>,
}

fn invalid(cause: &str) -> Error {
    Error::Signature(format!("the DIDWba header {cause}"))
}

impl LegacyHeader {
    /// Reads the value of an `Authorization` header. `None` if it is of another scheme.
    pub fn parse(authorization: &str) -> Result<Option<Self>, Error> {
        let Some(rest) = after_scheme(authorization) else { return Ok(None) };
        let given = parameters(rest).filter(|_| rest.len() <= LONGEST);
        let given = given.ok_or_else(|| invalid("must list `name=\"value\"`, each name once"))?;
        let optional = |wanted| given.iter().find(|(name, _)| name == wanted).map(|(_, v)| *v);
        let required = |name| {
            let value = optional(name).filter(|value| !value.is_empty());
            value.ok_or_else(|| invalid(&format!("has no `{name}`")))
        };
        let audience_names: &[_] = match optional("v") {
            Some("1.1") => &["aud"],
            Some("1.0") => &["service"],
            // Old SDKs wrote no version, and the present one takes that for 1.1.
            None => &["aud", "service"],
            Some(other) => return Err(invalid(&format!("has the version {}", quote(other)))),
        };
        let (did, timestamp): (Did, _) = (required("did")?.parse()?, required("timestamp")?);
        if did.document_url().is_none() {
            return Err(Error::Did("the DIDWba header needs a did:wba or a did:web".into()));
        }
        let created = DateTime::parse_from_rfc3339(timestamp)
            .map_err(|_| invalid("needs an RFC 3339 `timestamp`"))?;
        let signature = BASE64URL.decode(required("signature")?);
        Ok(Some(Self {
            key_id: format!("{did}#{}", required("verification_method")?),
            did,
            nonce: required("nonce")?.into(),
            timestamp: timestamp.into(),
            created: created.to_utc(),
            audience_names,
            signature: signature.map_err(|_| invalid("needs a base64url `signature`"))?,
        }))
    }

    /// Who the header claims to be from.
    pub fn did(&self) -> &Did {
        &self.did
    }

    /// Checks the header against its DID's document. `audience` is the server's host name, with no
    /// port, from its own configuration and never from the request.
    pub fn verify(
        &self,
        document: &Document,
        audience: &str,
        now: DateTime<Utc>,
    ) -> Result<Verified, Error> {
        let Self { did, nonce, timestamp, .. } = self;
        let (from, until) = (self.created - SKEW, self.created + LIFETIME);
        if now < from || now > until {
            return Err(Error::SignatureStale { from, until, now: now.trunc_subsecs(0) });
        }
        let key = document.authentication_key(&self.key_id)?;
        let signed_as = |name: &&str| {
            let claims =
                json!({ "did": did, "nonce": nonce, "timestamp": timestamp, *name: audience });
            jcs::canonical(&claims)
                .is_ok_and(|bytes| key.verifies(digest(&SHA256, &bytes).as_ref(), &self.signature))
        };
        if !self.audience_names.iter().any(signed_as) {
            return Err(invalid(&format!("was not signed by {did} for {}", quote(audience))));
        }
        // A replay has the same DID and nonce, however it is spelt.
        let spent = json!([super::SCHEME, did, nonce]).to_string();
        Ok(Verified { signer: did.clone(), single_use: SingleUse::new(spent.as_bytes(), until) })
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;
    use lazaret_testkit::shared_json;

    use super::*;
    use crate::SigningKey;

    fn at(seconds: i64) -> DateTime<Utc> {
        "2026-12-25T08:39:25Z".parse::<DateTime<Utc>>().unwrap() + TimeDelta::seconds(seconds)
    }

    fn check(
        header: &str,
        document: &Document,
        host: &str,
        at: DateTime<Utc>,
    ) -> Result<SingleUse, &'static str> {
        let verified =
            LegacyHeader::parse(header).and_then(|h| h.unwrap().verify(document, host, at));
        verified.map(|good| good.single_use()).map_err(|error| error.code())
    }

    fn web(location: &str, key: &SigningKey) -> Document {
        let (did, document) = Document::write_web(location, key).unwrap();
        Document::check(&did, document.to_string().as_bytes(), at(0)).unwrap()
    }

    #[test]
    fn the_sdks_header_holds_only_as_it_was_made() {
        let Some(vector) = shared_json("vectors/anp/sdk-requests.json") else { return };
        let Some(document) = shared_json("vectors/anp/sdk-did.json") else { return };
        let did = vector["did"].as_str().unwrap().parse().unwrap();
        let document = Document::check(&did, document.to_string().as_bytes(), at(0)).unwrap();
        let header = vector["legacy"]["headers"]["Authorization"].as_str().unwrap();

        let parsed = LegacyHeader::parse(header).unwrap().unwrap();
        let good = parsed.verify(&document, "127.0.0.1", at(0)).unwrap();
        assert_eq!(
            (parsed.did(), good.signer(), good.single_use().stale_after()),
            (&did, &did, at(300))
        );
        let respelt = header.replace("v=\"1.1\", ", "").replace("Ag\"", "Ag==\"");
        assert_eq!(check(&respelt, &document, "127.0.0.1", at(300)).unwrap(), good.single_use());

        assert_eq!(check(header, &document, "example.com", at(0)), Err("invalid_signature"));
        for seconds in [-61, 301] {
            assert_eq!(check(header, &document, "127.0.0.1", at(seconds)), Err("signature_stale"));
        }
        for (from, to, code) in [
            ("nonce=\"7", "nonce=\"8", "invalid_signature"),
            (":25Z", ":26Z", "invalid_signature"),
            ("\"1.1\"", "\"1.0\"", "invalid_signature"),
            ("\"1.1\"", "\"2\"", "invalid_signature"),
            ("v=\"1.1\"", "Nonce=\"twice\"", "invalid_signature"),
            ("\", did", "\" did", "invalid_signature"),
            ("timestamp=", "time=", "invalid_signature"),
            ("key-1", "key-2", "invalid_verification_method"),
            ("did:wba:localhost", "did:wba:127.0.0.1", "invalid_did"),
        ] {
            let changed = header.replace(from, to);
            assert_eq!(check(&changed, &document, "127.0.0.1", at(0)), Err(code), "{to}");
        }
    }

    #[test]
    fn the_first_version_holds_and_only_by_its_own_dids_document() {
        let (key, did) = (SigningKey::from_seed(&[1; 32]).unwrap(), "did:web:a.example");
        let time = "2026-12-25T08:39:25+00:00";
        let claims = json!({ "did": did, "nonce": "n", "timestamp": time, "service": "hub" });
        let hash = digest(&SHA256, &jcs::canonical(&claims).unwrap());
        let header = format!(
            "didwba did=\"{did}\",nonce=n,timestamp=\"{time}\",verification_method=key-1,signature={}",
            BASE64URL.encode(key.sign(hash.as_ref()))
        );
        assert!(check(&header, &web("a.example", &key), "hub", at(0)).is_ok());
        let other = check(&header, &web("b.example", &key), "hub", at(0));
        assert_eq!(other, Err("invalid_verification_method"));
        assert!(LegacyHeader::parse("Bearer abc").unwrap().is_none());
    }
}
