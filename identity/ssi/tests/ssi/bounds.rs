use serde_json::{Value, json};

use crate::{V2, about, bare, canonical, refused};

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

#[test]
fn refuses_a_clique_of_blank_nodes() {
    let clique = |size| {
        let node = |n| json!({ "@id": format!("_:n{n}") });
        let linked = |n| json!({ "@id": format!("_:n{n}"), "p": many(size, node) });
        bare(json!({ "@graph": many(size, linked) }))
    };
    assert_eq!(canonical(&clique(3)).unwrap().lines().count(), 9);
    refused(canonical(&clique(8)), "steps to tell blank nodes apart");
}

#[test]
fn refuses_twins_whose_children_are_alike() {
    let twin = |_| json!({ "p": many(14, |_| json!({ "q": 1 })) });
    refused(canonical(&bare(json!({ "r": many(2, twin) }))), "to tell blank nodes apart");
}

#[test]
fn refuses_a_long_property_that_would_be_hashed_again_and_again() {
    let twin = |_| json!({ "p".repeat(16_000): many(6, |_| json!({ "q": 1 })) });
    refused(canonical(&bare(json!({ "r": many(2, twin) }))), "bytes hashed");
}

#[test]
fn refuses_a_document_that_is_large_in_any_way() {
    let nested = (0..16).fold(json!(1), |inner, _| json!({ "p": inner }));
    let long_id = format!("urn:{}", "a".repeat(4000));
    for (document, cause) in [
        (bare(nested), "levels of nesting"),
        (bare(json!({ "p": many(1024, |n| json!(n)) })), "1024 values"),
        (bare(json!({ "p": many(96, |n| json!({ "q": n })) })), "objects"),
        (about(json!({ "type": many(96, |_| json!("DataIntegrityProof")) })), "scoped terms"),
        (bare(json!({ "proofPurpose": many(96, |n| json!(n)) })), "scoped terms"),
        (bare(json!({ "p": many(48, |n| json!({ "@context": [], "q": n })) })), "scoped terms"),
        (bare(json!({ &long_id: many(200, |n| json!(n)) })), "bytes of RDF"),
        (bare(json!({ "p": "a".repeat(256 * 1024) })), "bytes of text"),
        (bare(json!({ "@id": long_id, "p": many(200, |n| json!(n)) })), "bytes of RDF"),
        (bare(json!({ "@type": many(128, |n| json!(format!("_:n{n}"))) })), "128 blank nodes"),
        (json!({ "@context": many(21, |_| json!(V2)) }), "20 contexts"),
        (json!({ "@context": { "@vocab": long_id } }), "vocabulary"),
    ] {
        refused(canonical(&document), cause);
    }
    refused(
        lazaret_ssi::check_plain(
            about(json!({ "p": many(1024, |n| json!(n)) })).as_object().unwrap(),
        ),
        "1024 values",
    );
}
