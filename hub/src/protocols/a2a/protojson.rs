//! Closes the gap between ProtoJSON and the `a2a` types, which read only one spelling and would
//! drop the others without a word. It never looks inside a caller's data or metadata.

use serde_json::{Map, Value};

use crate::refusal::{Refusal, Result};

const NESTED: [&str; 5] = [
    "message",
    "configuration",
    "taskPushNotificationConfig",
    "pushNotificationConfig",
    "authentication",
];
const CONTENT: [&str; 4] = ["text", "raw", "url", "data"];

pub(super) fn normalise(value: &mut Value) -> Result<()> {
    let members = camel_case(value)?;
    for (name, member) in members.iter_mut().filter(|(_, member)| !member.is_null()) {
        match (name.as_str(), member) {
            ("parts", Value::Array(parts)) => parts.iter_mut().try_for_each(part)?,
            ("historyLength" | "pageSize", number @ Value::String(_)) => {
                let parsed = number.as_str().and_then(|digits| digits.parse::<i32>().ok());
                *number = parsed
                    .ok_or_else(|| {
                        Refusal::invalid_params(format!("{name} must be a whole number"))
                    })?
                    .into();
            }
            (name, nested) if NESTED.contains(&name) => normalise(nested)?,
            _ => {}
        }
    }
    Ok(())
}

fn camel_case(value: &mut Value) -> Result<&mut Map<String, Value>> {
    let members =
        value.as_object_mut().ok_or_else(|| Refusal::invalid_params("expected an object"))?;
    let snakes: Vec<_> = members.keys().filter(|name| name.contains('_')).cloned().collect();
    for snake in snakes {
        let mut words = snake.split('_');
        let mut camel = words.next().unwrap_or_default().to_owned();
        for mut letters in words.map(str::chars) {
            camel.extend(
                letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters),
            );
        }
        if members.remove(&snake).is_some_and(|member| members.insert(camel, member).is_some()) {
            return Err(Refusal::invalid_params(format!(
                "{} is given in two spellings",
                crate::text::quote(&snake)
            )));
        }
    }
    Ok(members)
}

fn part(part: &mut Value) -> Result<()> {
    let members = camel_case(part)?;
    members.retain(|name, value| name == "data" || !value.is_null());
    if CONTENT.iter().filter(|name| members.contains_key(**name)).count() != 1 {
        return Err(Refusal::invalid_params("a part has exactly one of: text, raw, url, data"));
    }
    let typed = |name, fits: fn(&Value) -> bool| members.get(name).is_none_or(fits);
    if !typed("metadata", Value::is_object)
        || !typed("filename", Value::is_string)
        || !typed("mediaType", Value::is_string)
    {
        return Err(Refusal::invalid_params(
            "a part's metadata is an object, and its filename and mediaType are strings",
        ));
    }
    // Either base64 alphabet, with or without padding or line breaks.
    if let Some(Value::String(raw)) = members.get_mut("raw") {
        if raw.contains(['-', '_', '\r', '\n']) {
            *raw = raw.replace('-', "+").replace('_', "/").replace(['\r', '\n'], "");
        }
        raw.extend(std::iter::repeat_n('=', raw.len().next_multiple_of(4) - raw.len()));
    }
    Ok(())
}
