//! Reads somebody's OpenRPC document, as far as calling its methods needs.

use serde::Deserialize;
use serde_json::Value;

use super::Malformed;
use super::openrpc::TASKS_MARK;

/// The methods of one OpenRPC document.
#[derive(Debug, Clone)]
pub struct Interface {
    /// Its first server's URL, which may be relative.
    pub endpoint: String,
    /// Whether its methods are those of [`openrpc`](super::openrpc).
    pub has_tasks: bool,
    /// In the document's order.
    pub methods: Vec<Method>,
}

/// One method.
#[derive(Debug, Clone, Deserialize)]
pub struct Method {
    /// What a call names.
    pub name: String,
    summary: Option<String>,
    description: Option<String>,
    /// In the document's order.
    #[serde(default)]
    pub params: Vec<Parameter>,
}

/// One parameter of a method.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Parameter {
    /// Empty if the parameter is only a reference.
    pub name: String,
    /// Whether a call must give it.
    pub required: bool,
    schema: Value,
}

impl Interface {
    /// Reads a document.
    pub fn read(document: &Value) -> Result<Self, Malformed> {
        let problem = |what: &str| Malformed(format!("its OpenRPC document {what}"));
        let text = |pointer: &str| document.pointer(pointer).and_then(Value::as_str);
        let endpoint = text("/servers/0/url").ok_or_else(|| problem("names no server"))?;
        let methods = document.get("methods").ok_or_else(|| problem("has no `methods`"))?;
        Ok(Self {
            endpoint: endpoint.into(),
            has_tasks: text(&format!("/info/{}", TASKS_MARK.0)) == Some(TASKS_MARK.1),
            methods: Vec::deserialize(methods)
                .map_err(|error| problem(&format!("has an unusable method: {error}")))?,
        })
    }
}

impl Method {
    /// What it does, and the names of its parameters.
    pub fn about(&self) -> String {
        let words = self.description.as_ref().or(self.summary.as_ref()).unwrap_or(&self.name);
        let named = |parameter: &Parameter| {
            format!("{}{}", parameter.name, if parameter.required { "" } else { " (optional)" })
        };
        let names: Vec<_> = self.params.iter().map(named).collect();
        match names.is_empty() {
            true => words.clone(),
            false => format!("{words} Parameters: {}.", names.join(", ")),
        }
    }
}

impl Parameter {
    /// Whether its value is a string.
    pub fn is_text(&self) -> bool {
        self.schema.get("type").is_some_and(|kind| kind == "string")
    }
}
