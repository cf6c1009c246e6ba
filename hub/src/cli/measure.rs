//! Measures admission alone, which no request from outside can: what it costs to admit a signed
//! request whose DID and credential are cached, beside one check of the same signature.

use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::Utc;
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, Method, Uri};
use lazaret_identity::request_signature::{self, Request};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

use super::{ConfigFile, output};
use crate::admission::Inbound;
use crate::admission::wire::{CREDENTIAL, PROTECTED};
use crate::agents::Site;
use crate::config::Config;
use crate::operator::{Claim, claim};
use crate::partner::{read_chain, read_key, speaking_for};
use crate::refusal::{Kind, Refusal, Result};

const BODY: &[u8] = br#"{"jsonrpc":"2.0","id":1,"method":"GetTask","params":{"id":"1"}}"#;

/// The two measures take turns, of this many times the requests at once, since a shared
/// processor's speed drifts.
const TURN: usize = 10;

#[derive(Debug, Args)]
pub(super) struct Measure {
    agent: String,
    #[arg(long)]
    key: PathBuf,
    #[arg(long)]
    credential: PathBuf,
    #[arg(long)]
    requests: u32,
    #[arg(long)]
    at_once: std::num::NonZeroUsize,
    #[command(flatten)]
    hub: ConfigFile,
}

/// Of all threads, and in the kernel too, so the store's share is in it.
fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Measure {
    pub(super) async fn run(self) -> Result<()> {
        let Claim::Ours(hub) = claim(&self.hub.config, None).await? else {
            return Err(Kind::Usage.refuse("already_serving", "stop the hub first"));
        };
        let config = Config::load(&hub.config_path)?;
        let listen = config.listen;
        let site = Site::load(&hub, config, listen, None).await?;
        hub.admission.enforce(&site);
        let (agent, chain) = (site.agent(&self.agent)?, read_chain(&self.credential)?);
        let key = speaking_for(read_key(&self.key)?, &chain.last().subject, None)?;
        let target: Uri = site.agent_url(&self.agent).parse().map_err(Refusal::internal)?;
        let mut unsigned = HeaderMap::new();
        let credential = URL_SAFE_NO_PAD.encode(chain.to_json().to_string());
        unsigned.insert(CREDENTIAL, credential.as_str().try_into().map_err(Refusal::internal)?);
        let request =
            |headers| Request { method: &Method::POST, target: &target, headers, body: BODY };
        let sign = |_| request_signature::sign(request(&unsigned), PROTECTED, &[&key], Utc::now());
        let signed = (0..=self.requests)
            .map(sign)
            .collect::<Result<Vec<_>, _>>()
            .map_err(Refusal::internal)?;
        let admit = |headers| {
            hub.admission.admit(
                &site,
                agent,
                Inbound { request: request(headers), certificate: None },
            )
        };

        // The first fills the caches.
        let (first, rest) = signed.split_at(1);
        stream::iter(first).then(admit).try_collect::<Vec<_>>().await?;
        // The bare curve operation, over about as many bytes as a signature's base has.
        let base = format!("{credential}{target}{}", "x".repeat(300)).into_bytes();
        let signature = key.sign(&base);
        let (mut admission, mut check, mut good) = (Duration::ZERO, Duration::ZERO, 0);
        for turn in rest.chunks(TURN * self.at_once.get()) {
            let start = processor_time();
            stream::iter(turn)
                .map(admit)
                .buffer_unordered(self.at_once.get())
                .try_for_each(async |_| Ok(()))
                .await?;
            let admitted = processor_time();
            good += turn.iter().filter(|_| key.public().verifies(&base, &signature)).count();
            admission += admitted - start;
            check += processor_time() - admitted;
        }
        let each = |total: Duration| total.as_secs_f64() * 1e6 / f64::from(self.requests);
        drop(site);
        hub.close().await?;
        output::json(
            &json!({ "admission_us": each(admission), "signature_us": each(check), "checked": good }),
        )
    }
}
