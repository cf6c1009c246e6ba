//! The OpenAPI document of the operator's API, made from its routes.

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::route::{Operation, Route};
use crate::console::{CSRF, Role};

const ABOUT: &str = "Served on `operator.sock` in the state folder, to whoever can enter that, and on \
    the operators' listener, to a signed-in console whose roles include one of `x-roles`. \
    `x-command` is the command that does the same.";

/// Such as `get_tasks_id_timeline`.
fn name(route: &Route) -> String {
    let words = route.path.split(|c: char| !c.is_ascii_alphabetic()).filter(|it| it.len() > 1);
    [route.method.as_str()].into_iter().chain(words).collect::<Vec<_>>().join("_").to_lowercase()
}

pub(crate) fn document() -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let (mut schemas, mut paths) = (settings.into_generator(), Map::new());
    for route in super::door::routes() {
        let names = route.path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}'));
        let in_path = |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        let parameters = names.map(in_path).collect();
        let mut operation = Operation { schemas: &mut schemas, parameters, members: Map::new() };
        (route.describe)(&mut operation);
        let Operation { parameters, mut members, .. } = operation;
        let roles: Vec<_> = Role::ALL.into_iter().filter(|role| role.has(route.right)).collect();
        let about = [
            ("operationId", json!(name(&route))),
            ("summary", json!(route.summary)),
            ("tags", json!([route.path.split('/').nth(2)])),
            ("parameters", json!(parameters)),
            ("x-roles", json!(roles)),
            ("x-command", json!(format!("lazaret {}", route.command))),
        ];
        members.extend(about.map(|(key, value)| (key.into(), value)));
        if let Some(path) = paths.entry(route.path).or_insert(json!({})).as_object_mut() {
            path.insert(route.method.as_str().to_lowercase(), members.into());
        }
    }
    let text = json!({ "type": "string" });
    let object = |properties: Value| {
        let required: Vec<_> = properties.as_object().into_iter().flat_map(Map::keys).collect();
        json!({ "type": "object", "required": required, "properties": properties })
    };
    let detail = object(json!({ "metadata": object(json!({ "code": text })) }));
    let error = object(json!({ "message": text, "details": { "type": "array", "items": detail } }));
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Lazaret's operator API", "version": crate::VERSION, "description": ABOUT },
        "security": [{}, { "cookie": [], "csrf": [] }],
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "responses": { "Refusal": {
                "description": "A `google.rpc.Status`, with a stable code in `details[0].metadata.code`.",
                "content": { "application/json": { "schema": object(json!({ "error": error })) } },
            } },
            "securitySchemes": {
                "cookie": { "type": "apiKey", "in": "cookie", "name": "__Host-lazaret" },
                "csrf": { "type": "apiKey", "in": "header", "name": CSRF },
            },
        },
    })
}
