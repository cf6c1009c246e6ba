use std::io::ErrorKind;
use std::net::TcpListener;

use lazaret_ssi::{Error, Hash, canonical_nquads};
use lazaret_testkit::{shared, shared_json};
use serde_json::{Value, json};

use crate::{V2, VOCABULARY, about, bare, canonical, refused};

#[test]
fn matches_the_w3c_vectors() {
    for (folder, suite, name) in [
        ("vectors/vc-di-eddsa", "eddsa-rdfc-2022", "DataInt"),
        ("vectors/vc-di-ecdsa", "ecdsa-rdfc-2019-p256", "ECDSAP256"),
    ] {
        for (input, output) in [
            ("unsigned.json".into(), format!("canonDoc{name}.txt")),
            (format!("{suite}/proofConfig{name}.json"), format!("proofCanon{name}.txt")),
        ] {
            let Some(document) = shared_json(&format!("{folder}/{input}")) else { return };
            let expected = shared(&format!("{folder}/{suite}/{output}")).unwrap();
            assert_eq!(canonical(&document).unwrap(), std::fs::read_to_string(expected).unwrap());
        }
    }
}

#[test]
fn writes_literals_as_issuers_do() {
    let xsd = |text, kind| format!("\"{text}\"^^<http://www.w3.org/2001/XMLSchema#{kind}>");
    for (written, expected) in [
        ("7", xsd("7", "integer")),
        ("7.0", xsd("7", "integer")),
        ("-0", xsd("0", "integer")),
        ("0.5", xsd("5.0E-1", "double")),
        ("9.3", xsd("9.300000000000001E0", "double")),
        ("true", xsd("true", "boolean")),
        (r#""a\"\\\n\t\u0001é""#, r#""a\"\\\n\t\u0001é""#.into()),
        (r#"{"@value": "a", "@language": "en-GB"}"#, r#""a"@en-gb"#.into()),
    ] {
        let document = bare(json!({ "p": written.parse::<Value>().unwrap() }));
        assert_eq!(
            canonical(&document).unwrap(),
            format!("_:c14n0 <{VOCABULARY}p> {expected} .\n")
        );
    }
}

/// A ring of three and a ring of four, whose nodes look alike until their neighbours are hashed.
fn rings(names: [usize; 7]) -> Value {
    let edges = [(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 6), (6, 3)];
    let id = |node: usize| format!("_:n{}", names[node]);
    let mut nodes = edges.map(|(from, to)| json!({ "@id": id(from), "p": { "@id": id(to) } }));
    nodes.sort_by_key(|node| node["@id"].to_string());
    bare(json!({ "@graph": nodes }))
}

#[test]
fn labels_depend_on_the_graph_and_not_on_its_spelling() {
    let first = canonical(&rings([0, 1, 2, 3, 4, 5, 6])).unwrap();
    assert_eq!(first.lines().count(), 7);
    for names in [[6, 5, 4, 3, 2, 1, 0], [3, 0, 6, 1, 5, 2, 4], [1, 4, 2, 6, 0, 3, 5]] {
        assert_eq!(canonical(&rings(names)).unwrap(), first);
    }
}

#[test]
fn the_suites_hash_orders_blank_nodes() {
    let document = bare(json!({ "p": (0..8).map(|n| json!({ "q": n })).collect::<Value>() }));
    let longer = canonical_nquads(document.as_object().unwrap(), Hash::Sha384).unwrap();
    assert_ne!(longer, canonical(&document).unwrap());
}

#[test]
fn never_fetches_a_context() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let url = format!("http://{}/context", server.local_addr().unwrap());
    let naming = |context| json!({ "@context": [V2, context], "type": "VerifiableCredential" });
    for document in [naming(json!(url)), about(json!({ "p": { "@context": url, "q": 1 } }))] {
        assert_eq!(canonical(&document), Err(Error::UnknownContext(format!("`{url}`"))));
    }
    for inline in [
        json!({ "@import": url }),
        json!({ "p": { "@id": "urn:p", "@context": url } }),
        json!({ "@vocab": VOCABULARY, "@import": url }),
        json!({ "@vocab": "relative" }),
        json!([url]),
        Value::Null,
    ] {
        assert_eq!(canonical(&naming(inline)), Err(Error::InlineContext));
    }
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn every_built_in_context_loads() {
    for url in [
        V2,
        "https://www.w3.org/2018/credentials/v1",
        "https://www.w3.org/2018/credentials/examples/v1",
        "https://www.w3.org/ns/credentials/examples/v2",
        "https://www.w3.org/ns/credentials/status/v1",
        "https://www.w3.org/ns/credentials/undefined-terms/v2",
        "https://w3id.org/security/data-integrity/v1",
        "https://w3id.org/security/data-integrity/v2",
        "https://w3id.org/security/multikey/v1",
        "https://w3id.org/security/suites/ed25519-2020/v1",
        "https://w3id.org/security/suites/jws-2020/v1",
        "https://w3id.org/vc/status-list/2021/v1",
        "https://w3id.org/vc-revocation-list-2020/v1",
    ] {
        let document = json!({ "@context": url, "@id": "urn:s", "urn:p": "o" });
        assert_eq!(canonical(&document).as_deref(), Ok("<urn:s> <urn:p> \"o\" .\n"), "{url}");
    }
}

#[test]
fn refuses_a_term_that_no_context_defines() {
    let mut document = about(json!({}));
    document["@context"] = json!([V2]);
    assert!(canonical(&document).is_ok());
    for (name, value) in [("budget", json!(1)), ("type", json!(["VerifiableCredential", "Other"]))]
    {
        let mut changed = document.clone();
        changed[name] = value;
        assert!(matches!(canonical(&changed), Err(Error::JsonLd(_))), "{name}");
    }
}

#[test]
fn refuses_what_would_not_reach_the_rdf() {
    for (claims, cause) in [
        (json!({ "p": null }), "the null"),
        (json!({ "p": [1, null] }), "the null"),
        (json!({ "@other": 1 }), "keyword"),
        (json!({ "p": { "@value": 1, "@index": "a" } }), "keyword"),
        (json!({ "p": { "@list": [1] } }), "keyword"),
        (json!({ "p": { "@value": "a", "@direction": "rtl" } }), "keyword"),
        (json!({ "p": { "id": "relative", "q": 1 } }), "turned into RDF"),
        (json!({ "p": { "id": "@other", "q": 1 } }), "would be dropped"),
        (json!({ "p": { "@language": "en" } }), "would be dropped"),
        (json!({ "_:p": 1 }), "not an absolute IRI"),
        (json!({ "p": { "@value": "a", "@language": "not a tag" } }), "language tag"),
        (json!({ "p": { "@value": { "a": 1 }, "@type": "@json" } }), "JSON literal"),
        (json!({ "@included": [{ "id": "urn:alone" }] }), "would be dropped"),
        (json!({ "@graph": ["alone"] }), "would be dropped"),
        (json!({ "urn:p%41": 1, "urn:pA": 2 }), "normal form"),
        (json!({ "https://example.com/a/../p": 1 }), "normal form"),
    ] {
        println!("{claims}");
        refused(canonical(&about(claims)), cause);
    }
}

#[test]
fn an_iri_whose_escapes_are_not_text_never_reaches_the_processor() {
    for claims in [
        json!({ "type": "Cr%dential" }),
        json!({ "p": { "id": "urn:%ff", "q": 1 } }),
        json!({ "p": { "@id": "urn:%c3/%a9", "q": 1 } }),
        json!({ "p": { "@value": "a", "@type": "urn:%c3" } }),
        json!({ "@context": { "@vocab": "urn:%ff" }, "p": 1 }),
    ] {
        refused(canonical(&about(claims)), "not UTF-8");
    }
    for issuer in [json!("urn:%ff"), json!({ "@set": ["urn:%ff"] })] {
        let mut document = about(json!({ "p": 1 }));
        document["issuer"] = issuer;
        refused(canonical(&document), "not UTF-8");
    }
    canonical(&about(json!({ "type": "urn:caf%C3%A9", "p": "50%dead" }))).unwrap();
}

#[test]
fn refuses_a_number_that_a_double_would_round() {
    for number in
        ["9007199254740993", "1.00000000000000000001", "0.30000000000000004", "1e400", "1e-400"]
    {
        refused(canonical(&about(json!({ "p": number.parse::<Value>().unwrap() }))), "rounded");
    }
}
