//! The JSON Schema of `lazaret.toml`. It is derived from the types that read the file, and spelt out
//! here for those that read themselves. It knows shapes alone: `config check` has the last word.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::Value;

use super::actions::{Egress, Entry};
use super::budgets::Caps;
use super::calls::CallRule;
use super::mcp::{RuleTable, ServerConfig, ToolRule};
use super::{AgentConfig, Callee, Config, Money, Setup, Signer, Size, Span};

/// A command alone, or a table.
pub(super) struct WrittenSetup;

/// A request or a tool alone, or a table.
pub(super) struct WrittenUndo;

macro_rules! schemas {
    ($($name:ident $(<$generic:ident>)? = |$all:pat_param| $schema:tt;)*) => {$(
        impl$(<$generic>)? JsonSchema for $name$(<$generic>)? {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema($all: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

schemas! {
    Span = |_| { "type": "string", "pattern": r"^ *[0-9.]+ *([mM][sS]|[mM][iI][nN]|[sSmMhHdD]) *$", "examples": ["60s"] };
    Size = |_| { "type": "string", "pattern": r"^ *[0-9.]+ *([kKmMgG][iI]?)?[bB] *$", "examples": ["512MiB"] };
    Money = |_| { "type": "number", "minimum": 0 };
    Caps<U> = |_| { "type": ["string", "number", "array"], "items": { "type": ["string", "number"] } };
    Signer = |_| { "type": ["string", "object"] };
    Egress = |all| { "anyOf": [all.subschema_for::<lazaret_broker::Rule>(), all.subschema_for::<Entry>()] };
    CallRule = |all| { "anyOf": [{ "type": "string" }, all.subschema_for::<Callee>()] };
    ToolRule = |all| { "anyOf": [{ "type": "string" }, all.subschema_for::<RuleTable>()] };
    WrittenSetup = |all| { "anyOf": [all.subschema_for::<Vec<String>>(), all.subschema_for::<Setup>()] };
    WrittenUndo = |all| { "anyOf": [{ "type": "string" }, all.subschema_for::<super::Undo>()] };
    ServerConfig = |all| { "allOf": [all.subschema_for::<AgentConfig>()] };
}

/// TOML has no null, so a key that may be left out is only that.
fn without_null(schema: &mut Schema) {
    if schema.get("default") == Some(&Value::Null) {
        schema.remove("default");
    }
    for key in ["type", "anyOf"] {
        if let Some(Value::Array(choices)) = schema.get_mut(key) {
            choices.retain(|it| *it != "null" && it.get("type").is_none_or(|it| *it != "null"));
        }
    }
}

/// In draft 7, which editors know best.
pub(crate) fn document() -> Schema {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(without_null));
    let mut schema = settings.into_generator().into_root_schema_for::<Config>();
    schema.insert("title".into(), "lazaret.toml".into());
    schema
}
