//! A2A's eleven methods: their names in each binding, and their parameters.

use a2a::{
    ListTaskPushNotificationConfigsRequest, ListTasksRequest, SendMessageRequest,
    TaskPushNotificationConfig,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::protojson;
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Send,
    Stream,
    Get,
    List,
    Cancel,
    Subscribe,
    SetWebhook,
    GetWebhook,
    ListWebhooks,
    DeleteWebhook,
    ExtendedCard,
}

pub(super) struct Names {
    pub(super) method: Method,
    /// In JSON-RPC and gRPC.
    current: &'static str,
    legacy: Option<&'static str>,
    pub(super) rest: &'static [&'static str],
}

const fn names(
    method: Method,
    current: &'static str,
    legacy: Option<&'static str>,
    rest: &'static [&'static str],
) -> Names {
    Names { method, current, legacy, rest }
}

/// A route with a verb after its `{id}` stands before the one without.
#[rustfmt::skip]
pub(super) const METHODS: [Names; 11] = [
    names(Method::Send, "SendMessage", Some("message/send"), &["POST message:send"]),
    names(Method::Stream, "SendStreamingMessage", Some("message/stream"), &["POST message:stream"]),
    names(Method::Cancel, "CancelTask", Some("tasks/cancel"), &["POST tasks/{id}:cancel"]),
    names(Method::Subscribe, "SubscribeToTask", Some("tasks/resubscribe"),
        &["GET tasks/{id}:subscribe", "POST tasks/{id}:subscribe"]),
    names(Method::Get, "GetTask", Some("tasks/get"), &["GET tasks/{id}"]),
    names(Method::List, "ListTasks", None, &["GET tasks"]),
    names(Method::SetWebhook, "CreateTaskPushNotificationConfig", Some("tasks/pushNotificationConfig/set"),
        &["POST tasks/{taskId}/pushNotificationConfigs"]),
    names(Method::GetWebhook, "GetTaskPushNotificationConfig", Some("tasks/pushNotificationConfig/get"),
        &["GET tasks/{taskId}/pushNotificationConfigs/{id}"]),
    names(Method::ListWebhooks, "ListTaskPushNotificationConfigs", Some("tasks/pushNotificationConfig/list"),
        &["GET tasks/{taskId}/pushNotificationConfigs"]),
    names(Method::DeleteWebhook, "DeleteTaskPushNotificationConfig", Some("tasks/pushNotificationConfig/delete"),
        &["DELETE tasks/{taskId}/pushNotificationConfigs/{id}"]),
    names(Method::ExtendedCard, "GetExtendedAgentCard", Some("agent/getAuthenticatedExtendedCard"),
        &["GET extendedAgentCard"]),
];

pub(crate) fn inventory() -> Value {
    METHODS
        .iter()
        .map(|names| json!({ "name": names.current, "legacy": names.legacy, "rest": names.rest }))
        .collect()
}

impl Method {
    pub(super) fn current(name: &str) -> Result<Self> {
        let found = METHODS.iter().find(|names| names.current == name);
        found.map(|names| names.method).ok_or_else(|| unknown(name))
    }

    pub(super) fn legacy(name: &str) -> Result<Self> {
        let found = METHODS.iter().find(|names| names.legacy == Some(name));
        found.map(|names| names.method).ok_or_else(|| unknown(name))
    }
}

fn unknown(name: &str) -> Refusal {
    Kind::UnknownMethod
        .refuse("unknown_method", format!("there is no method {}", text::quote(name)))
}

#[derive(Debug)]
pub(super) enum Call {
    Send { request: Box<SendMessageRequest>, stream: bool },
    Get { id: String, history: Option<i32> },
    List(ListTasksRequest),
    Cancel(String),
    Subscribe(String),
    SetWebhook(TaskPushNotificationConfig),
    GetWebhook { task: String, id: String },
    ListWebhooks(ListTaskPushNotificationConfigsRequest),
    DeleteWebhook { task: String, id: String },
    ExtendedCard,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OfTask {
    id: String,
    history_length: Option<i32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OfWebhooks {
    task_id: String,
}

impl Call {
    pub(super) fn from_json(method: Method, mut params: Value) -> Result<Self> {
        fn read<T: DeserializeOwned>(params: &Value) -> Result<T> {
            T::deserialize(params).map_err(Refusal::invalid_params)
        }
        protojson::normalise(&mut params)?;
        let id = || read(&params).map(|OfTask { id, .. }| id);
        let task = || read(&params).map(|OfWebhooks { task_id }| task_id);
        Ok(match method {
            Method::Send | Method::Stream => {
                Self::Send { request: read(&params)?, stream: method == Method::Stream }
            }
            Method::Get => read(&params)
                .map(|OfTask { id, history_length }| Self::Get { id, history: history_length })?,
            Method::List => Self::List(read(&params)?),
            Method::Cancel => Self::Cancel(id()?),
            Method::Subscribe => Self::Subscribe(id()?),
            Method::SetWebhook => Self::SetWebhook(task().and_then(|_| read(&params))?),
            Method::GetWebhook => Self::GetWebhook { task: task()?, id: id()? },
            Method::ListWebhooks => Self::ListWebhooks(read(&params)?),
            Method::DeleteWebhook => Self::DeleteWebhook { task: task()?, id: id()? },
            Method::ExtendedCard => Self::ExtendedCard,
        })
    }
}
