//! Finds the call that a caller's message asks for.

use a2a::{Message, PartContent};
use lazaret_agent_cards::anp::Method;
use lazaret_identity::json;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::text;

const SHAPE: &str = r#"{"method": NAME, "params": {…}}"#;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Asked {
    method: Option<String>,
    params: Map<String, Value>,
}

/// A data part names the method and its parameters, and text fills the first string left open.
/// Where there are several methods to choose from, text alone is read as that data.
pub(super) fn of(
    methods: &[Method],
    message: Message,
) -> Result<(&str, Map<String, Value>), String> {
    let (mut texts, mut data) = (Vec::new(), None);
    for part in message.parts {
        match part.content {
            PartContent::Text(text) => texts.push(text),
            PartContent::Data(value) if data.is_none() => data = Some(value),
            _ => return Err("this agent takes text and one data part, and no file".into()),
        }
    }
    let mut text = (!texts.is_empty()).then(|| texts.join("\n"));
    if data.is_none() && !matches!(methods, [only] if only.params.iter().any(|p| p.is_text())) {
        data = text.take().and_then(|text| json::parse(text.as_bytes()).ok());
        data.as_ref().ok_or_else(|| format!("send {SHAPE}; {}", choice(methods)))?;
    }
    let asked = data.map(serde_json::from_value).transpose();
    let Asked { method, mut params } =
        asked.map_err(|error| format!("the data must be {SHAPE}: {error}"))?.unwrap_or_default();

    let method = match (method, methods) {
        (None, [only]) => only,
        (None, _) => return Err(format!("name a `method`; {}", choice(methods))),
        (Some(name), _) => {
            (methods.iter().find(|method| method.name == name)).ok_or_else(|| {
                format!("there is no method {}; {}", text::quote(&name), choice(methods))
            })?
        }
    };
    if let Some(text) = text {
        let open = method.params.iter().filter(|p| p.is_text() && !params.contains_key(&p.name));
        let open = open.min_by_key(|parameter| !parameter.required);
        let open = open.ok_or("the method has no string parameter left for the text")?;
        params.insert(open.name.clone(), text.into());
    }
    match method.params.iter().find(|p| p.required && !params.contains_key(&p.name)) {
        Some(missing) => {
            Err(format!("the method needs {} in `params`", text::quote(&missing.name)))
        }
        None => Ok((&method.name, params)),
    }
}

fn choice(methods: &[Method]) -> String {
    let names: Vec<_> = methods.iter().take(16).map(|method| text::quote(&method.name)).collect();
    format!("the agent offers {}", names.join(", "))
}
