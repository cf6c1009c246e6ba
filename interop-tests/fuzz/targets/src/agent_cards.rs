//! Agent Cards, in the forms of A2A 1.0 and 0.3.

use lazaret_agent_cards::{Readers, read, sign, verify};
use serde_json::{Value, json};

use crate::{Parser, key, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (|| texts([current(), legacy()]), whatever_is_signed_verifies),
    (|| texts([Readers::Current, Readers::All].map(original)), only_what_was_signed_verifies),
];

fn current() -> Value {
    let interface = json!({ "url": "https://a.example/", "protocolBinding": "JSONRPC", "protocolVersion": "0.3" });
    json!({
        "name": "a", "description": "É.", "version": "1", "supportedInterfaces": [interface],
        "capabilities": { "streaming": true, "extensions": [{ "uri": "urn:a", "params": { "b": 1 } }] },
        "skills": [{ "id": "a", "name": "a", "description": "A.", "tags": ["b"] }],
        "securitySchemes": { "a": { "httpAuthSecurityScheme": { "scheme": "bearer" } } },
        "securityRequirements": [{ "schemes": { "a": { "list": ["b"] } } }],
    })
}

fn legacy() -> Value {
    json!({
        "name": "a", "description": "A.", "url": "https://a.example/", "protocolVersion": "0.3.0",
        "additionalInterfaces": [{ "url": "https://a.example/b", "transport": "GRPC" }],
        "supportsAuthenticatedExtendedCard": true, "skills": [],
    })
}

fn signed(card: &[u8], readers: Readers) -> Option<String> {
    let signed = sign(&read(card).ok()?, readers, key(1), "https://a.example/jwks").ok()?;
    Some(Value::from(signed).to_string())
}

fn original(readers: Readers) -> String {
    signed(current().to_string().as_bytes(), readers).unwrap()
}

fn verified(card: &[u8]) -> Option<Value> {
    Some(json!(verify(card, &[key(1).public().clone().into()]).ok()?))
}

/// Signing strips what is empty, which may leave no card. Any card that is left must verify.
fn whatever_is_signed_verifies(input: &[u8]) -> Option<()> {
    for readers in [Readers::Current, Readers::All] {
        let signed = signed(input, readers)?;
        read(signed.as_bytes()).ok()?;
        assert!(verified(signed.as_bytes()).is_some(), "{signed}");
    }
    Some(())
}

fn only_what_was_signed_verifies(input: &[u8]) -> Option<()> {
    let (card, signed) = (verified(input)?, current());
    for path in ["/name", "/skills", "/supportedInterfaces/0/url", "/capabilities/streaming"] {
        assert_eq!(card.pointer(path), signed.pointer(path));
    }
    Some(())
}
