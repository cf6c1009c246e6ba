//! Translates JSON between A2A 0.3 and 1.0, for callers and for agents that speak the older one.
//!
//! It only renames and moves. Whatever is malformed passes through, for the 1.0 types to refuse.

use serde_json::{Map, Value, json};

/// 0.3's data must be an object, so the official SDKs wrap any other value and set this flag.
const WRAPPED: &str = "data_part_compat";
const KINDS: [(&str, &str); 4] = [
    ("task", "task"),
    ("message", "message"),
    ("status-update", "statusUpdate"),
    ("artifact-update", "artifactUpdate"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum To {
    Current,
    Legacy,
}

fn take(value: &mut Value, name: &str) -> Option<Value> {
    value.as_object_mut()?.remove(name).filter(|taken| !taken.is_null())
}

fn put(value: &mut Value, name: &str, member: impl Into<Option<Value>>) {
    if let (Some(members), Some(member)) = (value.as_object_mut(), member.into()) {
        members.insert(name.into(), member);
    }
}

fn items<'a>(value: &'a mut Value, name: &str) -> impl Iterator<Item = &'a mut Value> {
    value.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten()
}

/// A result that 1.0 wraps in an object named for its kind, and 0.3 marks with `kind`.
pub(crate) fn event(mut value: Value, to: To) -> Value {
    let kind = value.get("kind").and_then(Value::as_str);
    let found = KINDS.into_iter().find(|&(old, new)| match to {
        To::Current => kind == Some(old),
        To::Legacy => value.get(new).is_some(),
    });
    let Some((old, new)) = found else { return value };
    if to == To::Legacy {
        value = take(&mut value, new).unwrap_or_default();
    }
    match old {
        "message" => message(&mut value, to),
        _ => task(&mut value, to),
    }
    if to == To::Current {
        return json!({ new: value });
    }
    put(&mut value, "kind", json!(old));
    if old == "status-update" {
        let state = value.pointer("/status/state").and_then(Value::as_str);
        let last = !matches!(state, Some("submitted" | "working" | "auth-required"));
        put(&mut value, "final", json!(last));
    }
    value
}

/// A task, or an update of one.
pub(crate) fn task(value: &mut Value, to: To) {
    put(value, "kind", json!("task"));
    items(value, "history").for_each(|said| message(said, to));
    items(value, "artifacts").for_each(|artifact| parts(artifact, to));
    value.get_mut("artifact").into_iter().for_each(|artifact| parts(artifact, to));
    if let Some(status) = value.get_mut("status") {
        rename(status, "state", "TASK_STATE_", to);
        status.get_mut("message").into_iter().for_each(|said| message(said, to));
        // The hub stamps each status itself, and 0.3 agents often leave out the time zone.
        if to == To::Current
            && let Some(Value::String(time)) = status.get_mut("timestamp")
            && time.parse::<chrono::NaiveDateTime>().is_ok()
        {
            time.push('Z');
        }
    }
}

fn message(value: &mut Value, to: To) {
    put(value, "kind", json!("message"));
    rename(value, "role", "ROLE_", to);
    parts(value, to);
}

/// `input-required` is `TASK_STATE_INPUT_REQUIRED`, and `user` is `ROLE_USER`.
fn rename(value: &mut Value, name: &str, prefix: &str, to: To) {
    if let Some(Value::String(text)) = value.get_mut(name) {
        *text = match (to, text.trim_start_matches(prefix)) {
            (To::Current, "unknown") => format!("{prefix}UNSPECIFIED"),
            (To::Current, word) => format!("{prefix}{}", word.to_uppercase().replace('-', "_")),
            (To::Legacy, word) => word.to_lowercase().replace('_', "-"),
        };
    }
}

fn parts(owner: &mut Value, to: To) {
    items(owner, "parts").for_each(match to {
        To::Current => current_part,
        To::Legacy => legacy_part,
    });
}

const FILE: [(&str, &str); 4] =
    [("bytes", "raw"), ("uri", "url"), ("name", "filename"), ("mimeType", "mediaType")];

fn current_part(part: &mut Value) {
    take(part, "kind");
    if let Some(mut file) = take(part, "file") {
        FILE.iter().for_each(|(old, new)| put(part, new, take(&mut file, old)));
    }
    if part.get_mut("metadata").and_then(|metadata| take(metadata, WRAPPED)) == Some(json!(true))
        && let Some(data) = part.get_mut("data")
    {
        *data = take(data, "value").unwrap_or_default();
    }
}

fn legacy_part(part: &mut Value) {
    let file: Map<_, _> =
        FILE.iter().filter_map(|&(old, new)| Some((old.into(), take(part, new)?))).collect();
    let kind = if part.get("text").is_some() {
        "text"
    } else if let Some(data) = part.get_mut("data") {
        if !data.is_object() {
            *data = json!({ "value": data.take() });
            let mut metadata = take(part, "metadata").unwrap_or_else(|| json!({}));
            put(&mut metadata, WRAPPED, json!(true));
            put(part, "metadata", metadata);
        }
        "data"
    } else {
        put(part, "file", json!(file));
        "file"
    };
    put(part, "kind", json!(kind));
}

/// The parameters of a send.
pub(crate) fn send(params: &mut Value, to: To) {
    params.get_mut("message").into_iter().for_each(|said| message(said, to));
    let Some(configuration) = params.get_mut("configuration") else { return };
    let (from, into) = match to {
        To::Current => ("blocking", "returnImmediately"),
        To::Legacy => ("returnImmediately", "blocking"),
    };
    let flag = take(configuration, from).map(|flag| flag.as_bool().map_or(flag, |set| json!(!set)));
    put(configuration, into, flag);
    if let Some(config) = configuration.get_mut("pushNotificationConfig") {
        current_authentication(config);
    }
}

fn current_authentication(config: &mut Value) {
    if let Some(authentication) = config.get_mut("authentication") {
        let scheme = take(authentication, "schemes").and_then(|all| all.get(0).cloned());
        put(authentication, "scheme", scheme);
    }
}

/// A task's push configuration. One with no id takes the task's, by which 0.3 then finds it.
pub(crate) fn push_config(mut value: Value, to: To) -> Value {
    let task_id = take(&mut value, "taskId");
    if to == To::Legacy {
        if let Some(authentication) = value.get_mut("authentication") {
            let schemes = json!([take(authentication, "scheme")]);
            put(authentication, "schemes", schemes);
        }
        return json!({ "taskId": task_id, "pushNotificationConfig": value });
    }
    let mut config = take(&mut value, "pushNotificationConfig").unwrap_or_else(|| json!({}));
    current_authentication(&mut config);
    let id = take(&mut config, "id").or_else(|| task_id.clone());
    put(&mut config, "id", id);
    put(&mut config, "taskId", task_id);
    config
}

/// The parameters that name a push configuration, in 1.0's spelling.
pub(crate) fn push_reference(mut params: Value) -> Value {
    let task_id = take(&mut params, "id");
    let id = take(&mut params, "pushNotificationConfigId").or_else(|| task_id.clone());
    json!({ "taskId": task_id, "id": id })
}

#[cfg(test)]
mod tests {
    use a2a::StreamResponse;

    use super::*;

    #[test]
    fn every_kind_of_event_and_part_survives_both_ways() {
        let parts = json!([
            { "text": "a", "metadata": { "k": 1 } },
            { "raw": "AA==", "filename": "f", "mediaType": "a/b" },
            { "url": "https://example.com/f" },
            { "data": { "value": 1 } },
            { "data": [1] },
            { "data": null },
        ]);
        let said = json!({ "messageId": "m", "role": "ROLE_AGENT", "parts": parts });
        let status = json!({ "state": "TASK_STATE_INPUT_REQUIRED", "message": said });
        let artifact = json!({ "artifactId": "a", "parts": parts });
        let task = json!({ "id": "t", "contextId": "c", "status": status, "history": [said], "artifacts": [artifact] });
        for current in [
            json!({ "message": said }),
            json!({ "task": task }),
            json!({ "statusUpdate": { "taskId": "t", "contextId": "c", "status": status } }),
            json!({ "artifactUpdate": { "taskId": "t", "contextId": "c", "artifact": artifact } }),
        ] {
            let legacy = event(current.clone(), To::Legacy);
            assert!(
                !legacy.to_string().contains("ROLE_") && legacy.to_string().contains("mimeType")
            );
            let back: StreamResponse = serde_json::from_value(event(legacy, To::Current)).unwrap();
            assert_eq!(json!(back), current);
        }
    }
}
