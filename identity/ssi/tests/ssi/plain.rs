use lazaret_ssi::{Error, check_plain};
use serde_json::{Value, json};

use crate::{V2, VOCABULARY, about, canonical, refused};

const CREDENTIALS: &str = "https://www.w3.org/2018/credentials#";

fn plain(document: &Value) -> Result<(), Error> {
    check_plain(document.as_object().unwrap())
}

fn original() -> Value {
    about(json!({ "agents": ["a", "b"], "budget": { "tasks": 3 } }))
}

fn take(object: &mut Value, name: &str) -> Value {
    object.as_object_mut().unwrap().remove(name).unwrap()
}

/// Checks that a change keeps the RDF, and so any signature, and that it is refused all the same.
#[track_caller]
fn respelling(mut document: Value, cause: &str, change: impl FnOnce(&mut Value)) {
    plain(&document).unwrap();
    let signed = canonical(&document).unwrap();
    change(&mut document);
    assert_eq!(canonical(&document).unwrap(), signed);
    refused(plain(&document), cause);
}

#[test]
fn a_limit_cannot_hide_under_another_name() {
    respelling(original(), "simple term", |c| {
        let subject = &mut c["credentialSubject"];
        subject[format!("{VOCABULARY}budget")] = take(subject, "budget");
    });
    respelling(original(), "simple term", |c| {
        let subject = &mut c["credentialSubject"];
        subject["@nest"] = json!({ "budget": take(subject, "budget") });
    });
    respelling(original(), "simple term", |c| c["@id"] = take(c, "id"));
    respelling(original(), "simple term", |c| {
        c["type"] = json!(["VerifiableCredential", format!("{CREDENTIALS}VerifiableCredential")]);
    });
    respelling(about(json!({ "budget": 3 })), "must end in", |c| {
        c["@context"][1]["@vocab"] = json!(format!("{VOCABULARY}bud"));
        c["credentialSubject"]["get"] = take(&mut c["credentialSubject"], "budget");
    });
    respelling(original(), "simple term", |c| {
        c["credentialSubject"]["@context"] = json!({ "@vocab": VOCABULARY });
    });
}

#[test]
fn a_vocabulary_cannot_rename_a_defined_term() {
    let mut document = about(json!({}));
    document["termsOfUse"] = json!({ "type": "JsonSchema" });
    document["digestMultibase"] = json!({ "id": "urn:example:2" });
    document["proof"] =
        json!({ "type": "DataIntegrityProof", "expires": { "id": "urn:example:3" } });
    respelling(document, "alias", |c| {
        c["@context"][1]["@vocab"] = json!("https://w3id.org/security#");
        c["proof"]["expiration"] = take(&mut c["proof"], "expires");
    });
}

#[test]
fn a_limit_cannot_move_to_another_mention_of_its_node() {
    let mut self_issued = original();
    self_issued["issuer"] = json!("did:example:holder");
    respelling(self_issued, "appears elsewhere", |c| {
        let budget = take(&mut c["credentialSubject"], "budget");
        c["issuer"] = json!({ "id": c["issuer"], "budget": budget });
    });
    respelling(original(), "repeated value", |c| {
        let budget = take(&mut c["credentialSubject"], "budget");
        let apart = json!({ "id": "did:example:holder", "budget": budget });
        c["credentialSubject"] = json!([c["credentialSubject"], apart]);
    });
    respelling(original(), "simple term", |c| {
        let budget = take(&mut c["credentialSubject"], "budget");
        c["@included"] = json!([{ "id": "did:example:holder", "budget": budget }]);
    });
}

#[test]
fn a_value_has_one_spelling() {
    let set = |pointer: &'static str, value: Value| {
        move |c: &mut Value| *c.pointer_mut(pointer).unwrap() = value
    };
    let (agents, tasks) = ("/credentialSubject/agents", "/credentialSubject/budget/tasks");
    respelling(original(), "repeated value", set(agents, json!(["a", "b", "a"])));
    respelling(original(), "array in an array", set(agents, json!(["a", ["b"]])));
    respelling(original(), "simple term", set(agents, json!(["a", { "@value": "b" }])));
    respelling(original(), "simplest form", set(tasks, "3.0".parse().unwrap()));
    respelling(original(), "empty array", |c| c["credentialStatus"] = json!([]));
    respelling(original(), "blank node", |c| c["credentialSubject"]["budget"]["id"] = json!("_:b"));

    let mut typed = original();
    typed["validFrom"] = json!(5);
    respelling(typed, "in quotes", set("/validFrom", json!("5")));
}

#[test]
fn an_id_cannot_be_shortened_by_a_prefix() {
    let mut document = about(json!({}));
    document["@context"][0] = json!("https://www.w3.org/2018/credentials/v1");
    document["issuanceDate"] = take(&mut document, "validUntil");
    document["id"] = json!(format!("{CREDENTIALS}1"));
    respelling(document, "written in full", |c| c["id"] = json!("cred:1"));
}

#[test]
fn the_base_context_cannot_be_swapped() {
    respelling(original(), "first context", |c| {
        c["@context"] = json!([{ "@vocab": VOCABULARY }, V2])
    });
    respelling(original(), "dates of VC 2.0", |c| {
        c["@context"][0] = json!("https://www.w3.org/2018/credentials/v1");
    });
}

#[test]
fn nothing_hides_in_a_credential_that_is_also_a_presentation() {
    let mut document = original();
    document["type"] = json!(["VerifiableCredential", "VerifiablePresentation"]);
    document["verifiableCredential"] = json!({ "urn:p": 1 });
    refused(plain(&document), "simple term");
}
