//! Asks the vendors' services for collateral, as their own clients do, and as seldom as they wish.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use lazaret_attestation::Reason;
use lazaret_attestation::vendor::{Item, Key, Name, intel_item};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use tokio::time::Instant;
use url::{Origin, Url};

use crate::config::CollateralConfig;
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};

const AMD: &str = "https://kdsintf.amd.com";
const INTEL: &str = "https://api.trustedservices.intel.com";
/// Intel's own service does not have this CRL, though a PCCS does.
const INTEL_ROOT_CRL: &str = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der";
const NVIDIA_RIM: &str = "https://rim.attestation.nvidia.com";
const NVIDIA_OCSP: &str = "https://ocsp.ndis.nvidia.com";
const ISSUER_CHAINS: [&str; 4] = [
    "tcb-info-issuer-chain",
    "sgx-tcb-info-issuer-chain",
    "sgx-enclave-identity-issuer-chain",
    "sgx-pck-crl-issuer-chain",
];

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'.').remove(b'-');
const DEADLINE: Duration = Duration::from_secs(15);
const LARGEST: u64 = 2 << 20;
/// After a 429 that does not say. AMD allows a repeated request every ten seconds.
const USUAL_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// Where one version of the configuration gets its collateral.
#[derive(Debug, Clone)]
pub(crate) struct Vendors {
    pub(super) config: CollateralConfig,
    pub(super) client: lazaret_net::Client,
}

/// Until when each service has asked to be left alone.
#[derive(Debug, Default)]
pub(super) struct Pauses(Mutex<HashMap<Origin, Instant>>);

pub(super) fn unavailable(key: &Key, cause: impl std::fmt::Display) -> Refusal {
    Kind::Busy.refuse("collateral_unavailable", format!("{key} cannot be fetched: {cause}"))
}

impl Vendors {
    /// `None` if it is not to be fetched. No vendor has anything simulated.
    pub(super) fn url(&self, Key { simulated, name }: &Key) -> Option<Url> {
        let CollateralConfig { offline, amd, intel, nvidia_rim, nvidia_ocsp, .. } = &self.config;
        let base = |written: &Option<Url>, usual: &str| match written {
            _ if *offline => None,
            Some(url) => Some(url.as_str().trim_end_matches('/').to_owned()),
            None => (!simulated).then(|| usual.to_owned()),
        };
        // Intel's own configuration files write a PCCS with this path.
        let pcs = || {
            let base = base(intel, INTEL)?;
            Some(
                base.trim_end_matches("/sgx/certification/v4")
                    .trim_end_matches("/tdx/certification/v4")
                    .to_owned(),
            )
        };
        let url = match name {
            Name::Vcek { product, hwid, tcb } => {
                format!("{}/vcek/v1/{product}/{hwid}?{tcb}", base(amd, AMD)?)
            }
            Name::AmdIntermediate { product, vlek } => {
                format!(
                    "{}/{}/v1/{product}/cert_chain",
                    base(amd, AMD)?,
                    if *vlek { "vlek" } else { "vcek" }
                )
            }
            Name::AmdCrl { product } => format!("{}/vcek/v1/{product}/crl", base(amd, AMD)?),
            Name::TcbInfo { fmspc } => {
                format!("{}/tdx/certification/v4/tcb?fmspc={fmspc}&update=standard", pcs()?)
            }
            Name::QeIdentity => {
                format!("{}/tdx/certification/v4/qe/identity?update=standard", pcs()?)
            }
            Name::PckCrl { ca } => {
                format!("{}/sgx/certification/v4/pckcrl?ca={ca}&encoding=der", pcs()?)
            }
            Name::IntelRootCrl if pcs()? == INTEL => INTEL_ROOT_CRL.into(),
            Name::IntelRootCrl => format!("{}/sgx/certification/v4/rootcacrl", pcs()?),
            Name::Nvidia(question) => match question.rim_id() {
                Some(id) => {
                    let base = base(nvidia_rim, NVIDIA_RIM)?;
                    let id = percent_encoding::utf8_percent_encode(id, SEGMENT);
                    format!("{}/v1/rim/{id}", base.trim_end_matches("/v1/rim"))
                }
                None => base(nvidia_ocsp, NVIDIA_OCSP)?,
            },
            _ => return None,
        };
        url.parse().ok()
    }

    /// Fetches an item and authenticates it. A VCEK may come with its issuer.
    pub(super) async fn fetch(
        &self,
        key: &Key,
        mut issuers: Vec<Item>,
        pauses: &Pauses,
    ) -> Result<Vec<Item>> {
        let nonce = lazaret_identity::random().map_err(Refusal::internal)?;
        let ocsp = match &key.name {
            Name::Nvidia(question) => question.ocsp_request(&nonce),
            _ => None,
        };
        let (headers, body) = self.ask(key, ocsp, pauses).await?;
        let forged =
            |reason: Reason| unavailable(key, format!("the answer is not authentic: {reason}"));
        let items = match &key.name {
            Name::Vcek { product, .. } => match Item::read(&body, &issuers) {
                Ok(items) => items,
                // AMD may have a new intermediate.
                Err(_) => {
                    let issuer =
                        Key { name: Name::AmdIntermediate { product, vlek: false }, ..key.clone() };
                    issuers = Item::read(&self.ask(&issuer, None, pauses).await?.1, &[])
                        .map_err(forged)?;
                    let vcek = Item::read(&body, &issuers).map_err(forged)?;
                    [issuers, vcek].concat()
                }
            },
            Name::AmdIntermediate { .. } | Name::AmdCrl { .. } => {
                Item::read(&body, &[]).map_err(forged)?
            }
            Name::Nvidia(question) => {
                vec![question.item(&body, &nonce, chrono::Utc::now()).map_err(forged)?]
            }
            _ => {
                let chain = ISSUER_CHAINS.iter().find_map(|name| headers.get(*name));
                let chain =
                    percent_encoding::percent_decode(chain.map_or(&[], |chain| chain.as_bytes()));
                vec![intel_item(&body, &chain.decode_utf8_lossy()).map_err(forged)?]
            }
        };
        if !items.iter().any(|item| item.key().name == key.name) {
            return Err(unavailable(key, "the answer is for something else"));
        }
        Ok(items)
    }

    async fn ask(
        &self,
        key: &Key,
        ocsp: Option<Vec<u8>>,
        pauses: &Pauses,
    ) -> Result<(HeaderMap, Bytes)> {
        let url =
            self.url(key).ok_or_else(|| unavailable(key, "the hub is set not to fetch it"))?;
        let pauses = || pauses.0.locked();
        let left = pauses()
            .get(&url.origin())
            .and_then(|until| until.checked_duration_since(Instant::now()));
        if let Some(left) = left {
            return Err(unavailable(
                key,
                format!("the service asks for a pause of {} s more", left.as_secs() + 1),
            ));
        }
        // The details could tell a partner about the hub's own network.
        let failed = |error: lazaret_net::Error| {
            tracing::warn!(url = url.as_str(), cause = ?error.to_string(), "collateral cannot be fetched");
            unavailable(key, error.code())
        };
        let request = match ocsp {
            None => lazaret_net::Request::get(url.clone()),
            Some(body) => lazaret_net::Request::new(Method::POST, url.clone())
                .header(header::CONTENT_TYPE, HeaderValue::from_static("application/ocsp-request"))
                .body(body),
        };
        let request = request.timeout(DEADLINE).max_bytes(LARGEST);
        let reply = self.client.send(request).await.map_err(failed)?;
        let (status, headers) = (reply.status(), reply.headers().clone());
        if status == StatusCode::OK {
            return Ok((headers, reply.bytes().await.map_err(failed)?));
        }
        let usual = (status == StatusCode::TOO_MANY_REQUESTS).then_some(USUAL_PAUSE);
        if let Some(pause) = retry_after(&headers).or(usual) {
            pauses().insert(url.origin(), Instant::now() + pause.min(LONGEST_PAUSE));
        }
        Err(unavailable(key, format!("the service answered {status}")))
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_real_collateral_is_asked_for_and_of_its_vendor() {
        let vendors = Vendors {
            config: CollateralConfig::default(),
            client: lazaret_net::Client::builder().build(),
        };
        let url = |simulated, name| vendors.url(&Key { simulated, name }).map(String::from);
        let crl = Name::AmdCrl { product: "Turin" };
        assert_eq!(url(false, crl.clone()).unwrap(), "https://kdsintf.amd.com/vcek/v1/Turin/crl");
        assert_eq!(url(false, Name::IntelRootCrl).unwrap(), INTEL_ROOT_CRL);
        assert_eq!(
            [url(true, crl), url(true, Name::IntelRootCrl), url(true, Name::QeIdentity)],
            [None, None, None]
        );
    }

    #[test]
    fn a_pause_is_given_in_seconds_or_as_a_date() {
        let pause = |text: String| {
            retry_after(&HeaderMap::from_iter([(header::RETRY_AFTER, text.parse().unwrap())]))
        };
        assert_eq!(pause("120".into()), Some(Duration::from_secs(120)));
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_hours(2));
        assert!(pause(date).unwrap() > LONGEST_PAUSE && pause("soon".into()).is_none());
    }
}
