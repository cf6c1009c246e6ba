//! Reads a hub's replies, which a client trusts no further than it must.

use std::error::Error;

use futures_util::stream::{BoxStream, StreamExt};
use lazaret_identity::json;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::protocols::problem;
use crate::refusal::{Kind, Refusal, Result};

const LARGEST_REPLY: usize = 512 << 20;

pub(crate) fn unreachable(error: reqwest::Error) -> Refusal {
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let place = error.url().map_or("the hub", |url| url.as_str());
    let advice =
        if cause.contains("certificate") { "; `--ca FILE` trusts a private CA" } else { "" };
    Kind::Failed.refuse("unreachable", format!("cannot reach {place}: {cause}{advice}"))
}

pub(crate) fn unreadable(cause: impl std::fmt::Display) -> Refusal {
    Kind::Failed.refuse("invalid_reply", format!("the hub's reply cannot be read: {cause}"))
}

pub(crate) async fn bytes(response: reqwest::Response) -> Result<Vec<u8>> {
    at_most(LARGEST_REPLY, response).await
}

pub(crate) async fn at_most(largest: usize, mut response: reqwest::Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        if body.len() + chunk.len() > largest {
            return Err(unreadable("it is too large"));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

pub(crate) async fn json<T: DeserializeOwned>(response: reqwest::Response) -> Result<T> {
    json::parse(&bytes(response).await?).map_err(unreadable)
}

/// The response, or the refusal that it carries.
pub(crate) async fn successful(response: reqwest::Response) -> Result<reqwest::Response> {
    let (status, url) = (response.status(), response.url().clone());
    if status.is_success() {
        return Ok(response);
    }
    let refusal = json::<Value>(response).await.ok().and_then(|body| problem::read(&body));
    Err(refusal.unwrap_or_else(|| {
        Kind::Failed.refuse("invalid_reply", format!("{url} answered {status}"))
    }))
}

/// The JSON in each Server-Sent Event.
pub(crate) fn events<T: DeserializeOwned>(
    response: reqwest::Response,
) -> BoxStream<'static, Result<T>> {
    let body = response.bytes_stream().map(|chunk| chunk.map_err(unreachable));
    let events = crate::sse::data(body, LARGEST_REPLY, unreadable);
    events.map(|data| json::parse(data?.as_bytes()).map_err(unreadable)).boxed()
}
