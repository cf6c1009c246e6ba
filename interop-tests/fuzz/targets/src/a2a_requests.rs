//! The parameters of A2A's methods in 1.0 and 0.3, and the events of an agent that speaks 0.3.

#[path = "../../../../hub/src/legacy.rs"]
mod legacy;
#[path = "../../../../hub/src/protocols/a2a/methods.rs"]
#[allow(dead_code, reason = "no call is performed")]
mod methods;
#[path = "../../../../hub/src/protocols/a2a/protojson.rs"]
mod protojson;

use a2a::{Message, SendMessageRequest, StreamResponse};
use lazaret_identity::json::parse;
use legacy::To;
use methods::{Call, METHODS, Method};
use serde_json::{Value, json};

use crate::{Parser, Seeds, texts};

pub(crate) const PARSERS: &[Parser] =
    &[(|| texts([params()]), current), (legacy_calls, legacy_call), (legacy_events, legacy_event)];

fn params() -> Value {
    let parts = json!([
        { "text": "a", "media_type": "a/b", "url": null },
        { "raw": "-_8\n", "filename": "f" },
        { "data": { "snake_case": [1.50] }, "metadata": { "page_size": "1" } },
    ]);
    let authentication = json!({ "scheme": "Bearer", "credentials": "c" });
    let webhook = json!({ "url": "https://a.example", "authentication": authentication });
    json!({
        "message": { "message_id": "m", "role": "ROLE_USER", "parts": parts, "metadata": { "a_b": 1 } },
        "configuration": { "history_length": "2", "taskPushNotificationConfig": webhook },
        "id": "t", "taskId": "t", "pageSize": "5", "url": "https://a.example",
    })
}

fn sent(params: Value) -> Option<Box<SendMessageRequest>> {
    let Call::Send { request, .. } = Call::from_json(Method::Send, params).ok()? else {
        return None;
    };
    Some(request)
}

/// The normal form is stable, a caller's own JSON is left alone, and what is stored reads back the same.
fn current(input: &[u8]) -> Option<()> {
    let given: Value = parse(input).ok()?;
    let mut normal = given.clone();
    protojson::normalise(&mut normal).ok()?;
    let mut again = normal.clone();
    protojson::normalise(&mut again).unwrap();
    assert_eq!(again, normal);
    METHODS.iter().for_each(|names| drop(Call::from_json(names.method, given.clone())));

    let stored = json!(sent(given.clone())?);
    assert_eq!(json!(sent(stored.clone()).unwrap()), stored);
    let parts = given["message"]["parts"].as_array().into_iter().flatten();
    for (part, kept) in parts.zip(stored["message"]["parts"].as_array().unwrap()) {
        assert!(part["data"] == kept["data"] && part["text"] == kept["text"], "{part} {kept}");
    }
    Some(())
}

fn legacy_message() -> Value {
    let parts = json!([
        { "kind": "text", "text": "a" },
        { "kind": "file", "file": { "bytes": "AA==", "name": "f", "mimeType": "a/b" } },
        { "kind": "file", "file": { "uri": "https://a.example" } },
        { "kind": "data", "data": { "value": [1] }, "metadata": { "data_part_compat": true } },
    ]);
    json!({ "kind": "message", "messageId": "m", "role": "user", "parts": parts })
}

fn legacy_calls() -> Seeds {
    let webhook =
        json!({ "url": "https://a.example", "authentication": { "schemes": ["Bearer"] } });
    texts([json!({
        "message": legacy_message(),
        "configuration": { "blocking": true, "pushNotificationConfig": webhook },
        "id": "t", "taskId": "t", "pushNotificationConfig": webhook, "pushNotificationConfigId": "w",
    })])
}

/// An agent that speaks 0.3 is told what its caller said.
fn legacy_call(input: &[u8]) -> Option<()> {
    let mut params: Value = parse(input).ok()?;
    drop(Call::from_json(Method::SetWebhook, legacy::push_config(params.clone(), To::Current)));
    drop(Call::from_json(Method::GetWebhook, legacy::push_reference(params.clone())));
    legacy::send(&mut params, To::Current);
    let heard = sent(params)?.message;
    let mut told = json!({ "message": heard });
    // In 0.3 this flag is the SDKs' own, and says that data is wrapped.
    let is_flagged = told.to_string().contains("data_part_compat");
    legacy::send(&mut told, To::Legacy);
    legacy::send(&mut told, To::Current);
    // It has no name or media type for text and data.
    let contents = |said: Message| Vec::from_iter(said.parts.into_iter().map(|part| part.content));
    assert!(contents(sent(told).unwrap().message) == contents(heard) || is_flagged);
    Some(())
}

fn legacy_events() -> Seeds {
    let said = legacy_message();
    let status =
        json!({ "state": "input-required", "message": said, "timestamp": "2027-01-01T00:00:00" });
    let artifact = json!({ "artifactId": "a", "parts": said["parts"] });
    texts([
        json!({ "kind": "task", "id": "t", "contextId": "c", "status": status, "artifacts": [artifact] }),
        json!({ "kind": "status-update", "taskId": "t", "contextId": "c", "status": status }),
        json!({ "kind": "artifact-update", "taskId": "t", "contextId": "c", "artifact": artifact }),
        said,
    ])
}

/// An event that is accepted can be given to a caller in 0.3, and is then still one.
fn legacy_event(input: &[u8]) -> Option<()> {
    let read = |event| serde_json::from_value::<StreamResponse>(legacy::event(event, To::Current));
    let event = read(parse(input).ok()?).ok()?;
    let again = read(legacy::event(json!(event), To::Legacy)).unwrap();
    assert_eq!(std::mem::discriminant(&again), std::mem::discriminant(&event));
    Some(())
}
