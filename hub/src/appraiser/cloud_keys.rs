//! The keys with which a cloud signs its tokens. Nothing signs these, so they are only as good as
//! the place that they come from.

use std::sync::Arc;
use std::time::Duration;

use lazaret_attestation::cloud::IssuerKeys;

use super::Appraiser;
use crate::refusal::{Kind, Result};
use crate::resolver::{Failure, Fetched, Fetcher, Freshness};

const LIFE: Duration = Duration::from_hours(1);
const LARGEST: usize = 1 << 20;

impl Appraiser {
    /// `url` must be one that a policy gave.
    pub(super) async fn cloud_keys(
        &self,
        url: &str,
        freshness: Freshness,
    ) -> Result<Arc<IssuerKeys>> {
        let unavailable = |cause: String| Kind::Busy.refuse("collateral_unavailable", cause);
        let vendors =
            self.vendors().ok_or_else(|| unavailable("the hub has no configuration".into()))?;
        let place = match vendors.config.cloud_keys.get(url) {
            Some(written) => written.clone(),
            None if vendors.config.offline => {
                return Err(unavailable(format!("the hub is offline, and has no copy of {url}")));
            }
            None => url.into(),
        };
        let key = (url.to_owned(), place);
        let fetch = || {
            let ((url, place), fetcher) =
                (key.clone(), Fetcher { client: vendors.client.clone(), setting: "allow_private" });
            Ok(async move {
                let document = match place.contains("://") {
                    true => fetcher.get(&place, LARGEST, unavailable).await?.to_vec(),
                    false => crate::text::read(place.as_ref()).map(String::into_bytes).map_err(
                        |refusal| {
                            tracing::warn!("{refusal}");
                            Failure::Answer(unavailable(format!(
                                "the hub's copy of {url} cannot be read"
                            )))
                        },
                    )?,
                };
                let value = IssuerKeys::read(&url, &document)
                    .map_err(|reason| Failure::Answer(unavailable(reason.message)))?;
                Ok(Fetched { value, size: document.len(), lasts: None })
            })
        };
        Ok(self.keys.get(&key, freshness, LIFE, fetch).await?.value)
    }
}
