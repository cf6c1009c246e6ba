//! How the operator's commands ask their hub for something in JSON.

use http::Method;
use serde_json::Value;

use super::{ConfigFile, waiting};
use crate::operator::Client;
use crate::partner::reply;
use crate::refusal::Result;

impl ConfigFile {
    /// Makes one request of this configuration's hub.
    pub(super) async fn ask<T: serde::de::DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        body: impl Into<Vec<u8>>,
    ) -> Result<T> {
        let _waiting = waiting::start("waiting for the hub");
        Client::with(&self.config, async |hub| {
            reply::json(hub.send(method, path, body.into()).await?).await
        })
        .await
    }
}

impl Client {
    /// A GET whose query has the members of `asked` that are not null.
    pub(super) async fn get<T: serde::de::DeserializeOwned>(
        &self,
        path: &[&str],
        asked: Value,
    ) -> Result<T> {
        let members = asked.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let query: Vec<_> = members.map(|(name, value)| (name.as_str(), text(value))).collect();
        let query: Vec<_> = query.iter().map(|(name, value)| (*name, value.as_str())).collect();
        reply::json(self.request(Method::GET, path, &query, "".into()).await?).await
    }
}
