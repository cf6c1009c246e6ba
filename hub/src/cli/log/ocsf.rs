//! An entry as an OCSF event. The whole entry goes with it, under `unmapped`.

use serde_json::{Value, json};

use crate::log::{Page, Row};

const VERSION: &str = "1.5.0";
const OTHER: u64 = 99;

/// A class, its activity, and the attributes that are its own.
type Class = (u64, u64, Value);

fn user(row: &Row) -> Value {
    if let Some(name) = row.record.text("operator/name") {
        return json!({ "name": name, "uid": row.record.text("operator/subject") });
    }
    let subject = row.record.text("caller/subject").filter(|subject| !subject.is_empty());
    let kind = row.record.text("caller/kind");
    json!({ "uid": subject.or(row.partner.as_deref()).or(kind).unwrap_or("unknown") })
}

fn http_activity(row: &Row, host: String) -> Class {
    let methods = ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];
    let method = row.record.text("method").unwrap_or("POST");
    let number = (1..).zip(methods).find(|(_, known)| *known == method).map(|(number, _)| number);
    let url = url::Url::parse(row.destination().unwrap_or_default()).ok();
    let port = url.as_ref().and_then(url::Url::port_or_known_default);
    let is_address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok();
    let attributes = json!({
        "http_request": { "http_method": number.map(|_| method), "url": { "url_string": row.destination() } },
        "dst_endpoint": { (if is_address { "ip" } else { "hostname" }): host.trim_matches(['[', ']']), "port": port },
        "src_endpoint": { "name": row.agent, "uid": row.record.text("sandbox").unwrap_or("hub") },
    });
    (4002, number.unwrap_or(OTHER), attributes)
}

fn class(row: &Row) -> Class {
    let (record, kind) = (&row.record, row.record.kind());
    let service = json!({ "name": row.agent.as_deref().unwrap_or("lazaret") });
    let entity = ["partner", "issuer", "credential", "name", "key", "path", "agent"];
    let entity = entity.iter().find_map(|name| record.text(name)).unwrap_or("hub");
    let managed =
        |activity| (3004, activity, json!({ "entity": { "name": entity, "type": kind } }));
    match (kind, row.host()) {
        (_, Some(host)) => http_activity(row, host),
        ("alert" | "witness", _) if row.verdict() != Some("allow") => {
            (2004, 1, json!({ "finding_info": { "uid": record.hash, "title": message(row) } }))
        }
        ("token_issued" | "refusal" | "appraisal", _) => {
            (3002, 1, json!({ "user": user(row), "service": service }))
        }
        ("sign_in" | "sign_out", _) => {
            let activity = if kind == "sign_in" { 1 } else { 2 };
            (3002, activity, json!({ "user": user(row), "service": service }))
        }
        ("partner_admitted" | "issuer_trusted" | "secret_set" | "credential_lodged", _) => {
            managed(1)
        }
        ("keys_changed" | "config_loaded" | "master_key_moved" | "collateral_stored", _) => {
            managed(3)
        }
        ("secret_removed" | "erased" | "collateral_forgotten", _) => managed(4),
        ("partner_revoked" | "issuer_revoked" | "credential_revoked", _) => managed(9),
        _ => {
            let operator = record.value("user").filter(|it| kind == "operator" && !it.is_null());
            let attributes = json!({
                "api": { "operation": kind, "service": service },
                "actor": { "user": operator.map_or_else(|| user(row), |uid| json!({ "uid": uid.to_string() })) },
                "src_endpoint": { "name": record.text("sandbox").unwrap_or("hub") },
            });
            (6003, if kind == "admission" { 1 } else { OTHER }, attributes)
        }
    }
}

fn message(row: &Row) -> String {
    let details =
        ["method", "path", "url", "operation", "alert", "code"].map(|it| row.record.text(it));
    [row.record.kind()]
        .into_iter()
        .chain(details.into_iter().flatten())
        .collect::<Vec<_>>()
        .join(" ")
}

/// OCSF has no null.
fn prune(value: &mut Value) {
    if let Value::Object(members) = value {
        members.retain(|_, member| !member.is_null());
        members.values_mut().for_each(prune);
    }
}

pub(super) fn event(page: &Page, row: &Row) -> Value {
    let (record, (class, activity, own)) = (&row.record, class(row));
    let (action, disposition, severity) = match row.verdict() {
        _ if class == 2004 => (3, 15, 4),
        Some("allow") => (1, 1, 1),
        Some("deny") => (2, 2, 2),
        Some(_) => (3, 14, 1),
        None => (3, 17, 1),
    };
    let mut event = json!({
        "category_uid": class / 1000,
        "class_uid": class,
        "activity_id": activity,
        "activity_name": (activity == OTHER).then(|| record.kind()),
        "type_uid": class * 100 + activity,
        "time": record.time().map(|time| time.timestamp_millis()),
        "severity_id": severity,
        "action_id": action,
        "disposition_id": disposition,
        "status_id": (class != 2004).then_some(if action == 2 { 2 } else { 1 }),
        "message": message(row),
        "metadata": {
            "version": VERSION,
            "profiles": ["security_control"],
            "product": { "name": "Lazaret", "vendor_name": "Lazaret", "version": crate::VERSION },
            "uid": record.hash,
            "sequence": row.index,
            "log_name": page.origin,
            "correlation_uid": record.text("task"),
            "labels": record.value("labels"),
        },
        "unmapped": { "partner": row.partner, "agent": row.agent },
    });
    if let (Value::Object(all), Value::Object(own)) = (&mut event, own) {
        all.extend(own);
    }
    prune(&mut event);
    if let Some(Value::Object(unmapped)) = event.get_mut("unmapped") {
        unmapped.insert("entry".into(), record.members.clone());
    }
    event
}
