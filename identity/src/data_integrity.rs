//! W3C Data Integrity proofs. `eddsa-jcs-2022` is made and checked; `ecdsa-jcs-2019`,
//! `eddsa-rdfc-2022` and `ecdsa-rdfc-2019` are checked.

use aws_lc_rs::digest::{SHA256, SHA384, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Map, Value};

use crate::document::{ASSERTION, AUTHENTICATION};
use crate::error::quote;
use crate::public_key::base58;
use crate::{Curve, Did, Error, PublicKey, SigningKey, jcs, json};

const TYPE: &str = "DataIntegrityProof";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Form {
    Json,
    Rdf,
}

type Suite = (&'static str, Form, &'static [Curve]);

const EDDSA_JCS: Suite = ("eddsa-jcs-2022", Form::Json, &[Curve::Ed25519]);
const SUITES: [Suite; 4] = [
    EDDSA_JCS,
    ("ecdsa-jcs-2019", Form::Json, &[Curve::P256, Curve::P384]),
    ("eddsa-rdfc-2022", Form::Rdf, &[Curve::Ed25519]),
    ("ecdsa-rdfc-2019", Form::Rdf, &[Curve::P256, Curve::P384]),
];

/// What is being checked, which settles the suites and the purpose.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Subject {
    /// One of ANP's documents. Its SDK writes `proofValue` as bare base64url, which may itself
    /// start with a `z`.
    Anp,
    Credential,
    Presentation,
}

impl Subject {
    pub(crate) fn purpose(self) -> &'static str {
        if self == Self::Presentation { AUTHENTICATION } else { ASSERTION }
    }
}

/// Adds an assertion proof to `document`.
pub fn sign(
    mut document: Map<String, Value>,
    key: &SigningKey,
    created: DateTime<Utc>,
) -> Result<Map<String, Value>, Error> {
    let created = created.to_rfc3339_opts(SecondsFormat::Secs, true);
    let options = [
        ("type", TYPE),
        ("cryptosuite", EDDSA_JCS.0),
        ("proofPurpose", ASSERTION),
        ("created", &created),
        ("verificationMethod", key.key_id()),
    ];
    let mut proof: Map<_, _> = options.iter().map(|&(k, v)| (k.into(), v.into())).collect();
    if let Some(context) = document.get("@context") {
        proof.insert("@context".into(), context.clone());
    }
    let signature = key.sign(&signed_bytes(Form::Json, Curve::Ed25519, [&proof, &document])?);
    proof.insert("proofValue".into(), format!("z{}", bs58::encode(signature).into_string()).into());
    document.insert("proof".into(), proof.into());
    Ok(document)
}

/// Checks the assertion proof of `document`, by a DID that holds its own key, and returns that DID.
pub fn verify(document: &Map<String, Value>, now: DateTime<Utc>) -> Result<Did, Error> {
    let signer = |key_id: &str| Did::from_key_id(key_id)?.key();
    Did::from_key_id(&verify_by(document, signer, Subject::Credential, now)?.0)
}

/// The one proof of a document.
pub(crate) fn proof_of(document: &Map<String, Value>) -> Result<&Map<String, Value>, Error> {
    match json::one_or_many(document.get("proof")) {
        [Value::Object(proof)] => Ok(proof),
        [] => Err(Error::Proof("there is no `proof`".into())),
        _ => Err(Error::Proof("`proof` must be one object".into())),
    }
}

/// Checks the proof with the key that `signer` finds for it, and returns that key and its id.
///
/// The JCS suites let a document gain `@context` entries after it was signed. They could change
/// what it means, so here the two lists must be equal.
pub(crate) fn verify_by(
    document: &Map<String, Value>,
    signer: impl Fn(&str) -> Result<PublicKey, Error>,
    subject: Subject,
    now: DateTime<Utc>,
) -> Result<(String, PublicKey), Error> {
    let problem = |what: &str| Error::Proof(what.into());
    let (mut proof, mut document) = (proof_of(document)?.clone(), document.clone());
    document.remove("proof");
    let value = proof.remove("proofValue");
    let value = value.as_ref().and_then(Value::as_str).unwrap_or_default();
    let w3c = value.strip_prefix('z').and_then(|digits| base58(digits).ok());
    let anp = URL_SAFE_NO_PAD.decode(value).ok().filter(|_| subject == Subject::Anp);

    let (name, form, curves) = check_options(&proof, subject, now)?;
    if proof.get("@context").is_some_and(|context| document.get("@context") != Some(context)) {
        return Err(problem("the document's `@context` is not the one that was signed"));
    }
    let method = proof.get("verificationMethod").and_then(Value::as_str);
    let method = method.ok_or_else(|| problem("no `verificationMethod`"))?.to_owned();
    let key = signer(&method)?;
    if !curves.contains(&key.curve()) {
        return Err(Error::Proof(format!("{name} is not for a {} key", key.curve().names().jwk)));
    }
    if form == Form::Rdf {
        proof.insert("@context".into(), document.get("@context").cloned().unwrap_or_default());
        // Nothing is read from a presentation but credentials, which have proofs of their own.
        let read =
            [&proof].into_iter().chain((subject == Subject::Credential).then_some(&document));
        read.into_iter()
            .try_for_each(lazaret_ssi::check_plain)
            .map_err(|e| problem(&e.to_string()))?;
    }
    let signed = signed_bytes(form, key.curve(), [&proof, &document])?;
    if !w3c.iter().chain(&anp).any(|signature| key.verifies(&signed, signature)) {
        return Err(problem("the signature does not match the content"));
    }
    Ok((method, key))
}

fn check_options(
    proof: &Map<String, Value>,
    subject: Subject,
    now: DateTime<Utc>,
) -> Result<Suite, Error> {
    let text = |name: &str| proof.get(name).and_then(Value::as_str).unwrap_or_default();
    for (name, value) in [("type", TYPE), ("proofPurpose", subject.purpose())] {
        if text(name) != value {
            return Err(Error::Proof(format!(
                "`{name}` must be {value}, not {}",
                quote(text(name))
            )));
        }
    }
    let time = |name: &str| {
        let wrong = |_| Error::Proof(format!("`{name}` is not a date and time"));
        proof.get(name).map(|_| DateTime::parse_from_rfc3339(text(name)).map_err(wrong)).transpose()
    };
    time("created")?;
    if let Some(expires) = time("expires")?.filter(|expires| *expires <= now) {
        return Err(Error::Proof(format!("it expired at {expires}")));
    }
    let suites: &[Suite] = if subject == Subject::Anp { &[EDDSA_JCS] } else { &SUITES };
    suites.iter().find(|(name, ..)| *name == text("cryptosuite")).copied().ok_or_else(|| {
        let names: Vec<_> = suites.iter().map(|(name, ..)| *name).collect();
        Error::Proof(format!("`cryptosuite` must be {}", names.join(" or ")))
    })
}

fn signed_bytes(
    form: Form,
    curve: Curve,
    parts: [&Map<String, Value>; 2],
) -> Result<Vec<u8>, Error> {
    let (algorithm, labels) = match curve {
        Curve::P384 => (&SHA384, lazaret_ssi::Hash::Sha384),
        _ => (&SHA256, lazaret_ssi::Hash::Sha256),
    };
    let [options, document] = parts.map(|part| match form {
        Form::Json => jcs::canonical(&part.clone().into()),
        Form::Rdf => (lazaret_ssi::canonical_nquads(part, labels).map(String::into_bytes))
            .map_err(|error| Error::Proof(error.to_string())),
    });
    Ok([digest(algorithm, &options?).as_ref(), digest(algorithm, &document?).as_ref()].concat())
}
