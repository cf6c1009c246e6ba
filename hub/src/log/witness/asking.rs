//! Has the witnesses that the configuration names cosign this hub's checkpoints.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Method, StatusCode};
use lazaret_provenance::Checkpoint;

use crate::admission::Changes;
use crate::config::{Config, WitnessConfig};
use crate::log::Catalog;
use crate::text;

const DEADLINE: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: u64 = 64 << 10;
const CONTRADICTED: &str = "it has seen another history of this log; if the store has not been \
                            restored from a backup, it has been tampered with";

/// Asks every witness now, or those that lack the latest checkpoint. Returns why any did not cosign.
pub(crate) async fn gather(
    catalog: &Arc<Catalog>,
    config: &Config,
    even_if_current: bool,
) -> Vec<(String, String)> {
    let asking = config.log.witnesses.iter().map(async |(name, witness)| {
        let asked = ask(catalog, config, witness, even_if_current).await;
        asked.err().map(|cause| (name.clone(), text::harmless(&cause.to_string())))
    });
    join_all(asking.collect::<Vec<_>>()).await.into_iter().flatten().collect()
}

/// Runs for as long as it is polled, and reports each failure once.
pub(crate) async fn keep_witnessed(catalog: Arc<Catalog>, mut changes: Changes) {
    let mut reported = HashMap::new();
    loop {
        let config = changes.borrow_and_update().clone();
        let failures = match !config.log.witnesses.is_empty()
            && catalog.store.is_foremost().await.unwrap_or(false)
        {
            true => gather(&catalog, &config, false).await,
            false => Vec::new(),
        };
        for (witness, cause) in failures.iter().filter(|(name, it)| reported.get(name) != Some(it))
        {
            tracing::error!(witness, "the log is not being witnessed: {cause}");
        }
        reported = failures.into_iter().collect();
        let pause = config.log.witness_every.0;
        if matches!(tokio::time::timeout(pause, changes.changed()).await, Ok(Err(_))) {
            return;
        }
    }
}

async fn ask(
    catalog: &Arc<Catalog>,
    config: &Config,
    WitnessConfig { url, key }: &WitnessConfig,
    even_if_current: bool,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let url =
        format!("{}/add-checkpoint", url.as_str().trim_end_matches('/')).parse::<url::Url>()?;
    let (name, all) = (key.0.to_string(), catalog.store.cosigned().await?);
    let last = all.iter().find(|(witness, _)| *witness == name);
    let last = last.and_then(|(_, note)| Checkpoint::read(note).ok());
    let mut old = last.as_ref().map_or(0, |last| last.size);
    // The second try is from the size that the witness has named.
    for _ in 0..2 {
        let edition = catalog.current().await?;
        if !even_if_current && last.as_ref() == Some(&edition.checkpoint) {
            return Ok(());
        }
        if old > edition.checkpoint.size {
            return Err(CONTRADICTED.into());
        }
        let update = catalog.update(old, edition).await?;
        let request = lazaret_net::Request::new(Method::POST, url.clone()).body(update.to_string());
        let request = request.timeout(DEADLINE).max_bytes(LARGEST_ANSWER);
        let reply = config.written_client()?.send(request).await?;
        let (status, body) = (reply.status(), reply.bytes().await?);
        let body = String::from_utf8_lossy(&body);
        match status {
            StatusCode::OK => {
                let opened = key.0.open(&format!("{}{body}", update.checkpoint));
                let (_, line) = opened.map_err(|_| "its answer is not signed by its `key`")?;
                return Ok(catalog.store.set_cosigned(name, update.checkpoint + &line).await?);
            }
            StatusCode::CONFLICT => old = body.trim().parse()?,
            StatusCode::UNPROCESSABLE_ENTITY => return Err(CONTRADICTED.into()),
            StatusCode::NOT_FOUND | StatusCode::FORBIDDEN => {
                return Err("it does not know this log's key; give it `lazaret log key`".into());
            }
            status => return Err(format!("it answered {status}").into()),
        }
    }
    Err("it keeps naming another size".into())
}
