//! One bounded GET of something that admission rests on.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use url::Url;

use super::Failure;
use crate::refusal::Refusal;
use crate::{config, text};

pub(super) const DEADLINE: Duration = Duration::from_secs(10);

/// A guarded client, and the setting that opens private addresses to it.
#[derive(Debug, Clone)]
pub(crate) struct Fetcher {
    pub(crate) client: lazaret_net::Client,
    pub(crate) setting: &'static str,
}

impl Fetcher {
    /// `refuse` is given a message that says what went wrong.
    pub(crate) async fn get(
        &self,
        url: &str,
        most: usize,
        refuse: impl Fn(String) -> Refusal,
    ) -> Result<Bytes, Failure> {
        let because =
            |cause: &str| refuse(format!("{} cannot be fetched: {cause}", text::quote(url)));
        let is_safe = |url: &Url| url.scheme() == "https" || config::is_loopback(url);
        let url = Url::parse(url).ok().filter(is_safe);
        let url = url.ok_or_else(|| Failure::Answer(because("it is not an https:// URL")))?;
        // The details could tell a partner about the hub's own network.
        let failed = |error: lazaret_net::Error| {
            let advice = error.to_string().replace("allow_private", self.setting);
            tracing::warn!(url = url.as_str(), cause = ?advice, "a fetch failed");
            Failure::Outage(because(error.code()))
        };
        let request = lazaret_net::Request::get(url.clone()).no_redirects().timeout(DEADLINE);
        let reply = self.client.send(request.max_bytes(most as u64)).await.map_err(failed)?;
        let answered = |status| because(&format!("it answered {status}"));
        match reply.status() {
            StatusCode::OK => reply.bytes().await.map_err(failed),
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(Failure::Outage(answered(status)))
            }
            status => Err(Failure::Answer(answered(status))),
        }
    }
}
