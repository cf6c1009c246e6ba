//! Measures the log alone, which no request from outside can: appends, proofs and queries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use lazaret_broker::Verdict;
use lazaret_provenance::tile::Tiles;
use lazaret_provenance::{Entry, Tree, proof};
use serde_json::json;

use crate::cli::{ConfigFile, output};
use crate::hub::Hub;
use crate::log::{Attempt, Question, Trail, new_salt};
use crate::operator::{Claim, claim};
use crate::refusal::{Kind, Refusal, Result};

const ENTRIES_OF_A_TASK: u64 = 4;
const SAMPLES: u64 = 501;

#[derive(Debug, Args)]
pub(in crate::cli) struct Measure {
    #[arg(long)]
    entries: u64,
    /// How many appends wait for the disk at once
    #[arg(long)]
    at_once: std::num::NonZeroUsize,
    #[command(flatten)]
    hub: ConfigFile,
}

/// Ids are random in use, which is the hard case for an index.
fn task(number: u64) -> String {
    let hash = lazaret_provenance::Hash::of(&[&number.to_be_bytes()]);
    uuid::Builder::from_random_bytes(hash.0.first_chunk().copied().unwrap_or_default())
        .into_uuid()
        .to_string()
}

/// An action with a secret, of one task in many and to one host in a hundred.
fn entry(number: u64) -> Result<Entry> {
    let (salt, url) =
        (new_salt()?, format!("https://api{}.example.com/orders/{number}", number % 100));
    let (task, admission) = (task(number / ENTRIES_OF_A_TASK), salt.hash(b""));
    let trail = Trail { task, admission, salt, peer_salt: None, simulated: false, terms: None };
    let attempt = Attempt {
        method: "GET",
        url: &url,
        verdict: Verdict::Allow,
        code: "allowed",
        rule: Some("GET https://*.example.com/orders/*"),
        secrets: &["orders".into()],
        governed: None,
    };
    attempt.entry(Some("0123456789abcdef"), &trail, [&trail].into_iter())
}

/// In microseconds, at places spread evenly below `most`. Each must find what it looks for.
async fn median(most: u64, probe: impl AsyncFn(u64) -> Result<bool>) -> Result<f64> {
    let mut times = Vec::new();
    for sample in 0..SAMPLES {
        let start = Instant::now();
        probe(sample * most / SAMPLES)
            .await?
            .then_some(())
            .ok_or_else(|| Refusal::internal("a wrong answer"))?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times.get(times.len() / 2).map_or(0.0, Duration::as_secs_f64) * 1e6)
}

impl Measure {
    pub(in crate::cli) async fn run(self) -> Result<()> {
        let Claim::Ours(hub) = claim(&self.hub.config, None).await? else {
            return Err(Kind::Usage.refuse("already_serving", "stop the hub first"));
        };
        let Hub { store, catalog, log, .. } = &*hub;
        let (following, start) = (tokio::spawn(Arc::clone(catalog).run()), Instant::now());
        let appends =
            stream::iter(0..self.entries).map(async |number| store.log(entry(number)?).await);
        appends.buffer_unordered(self.at_once.get()).try_collect::<()>().await?;
        log.checkpoint().await?;
        let signed = start.elapsed();
        let checkpoint = catalog.current().await?.checkpoint;
        let (indexed, size) = (start.elapsed(), checkpoint.size);
        following.abort();

        let inclusion = median(size, async |index| {
            let proof = catalog.hashes(proof::inclusion(index, size), &mut Tiles::new()).await?;
            let leaf = store
                .leaves([index])
                .await?
                .pop()
                .map(|it| Tree::leaf_hash(&Entry::leaf(&it.hash)));
            Ok(leaf.is_some_and(|leaf| proof::includes(checkpoint.tree(), (index, leaf), &proof)))
        });
        let consistency = median(size, async |old| {
            let proof = catalog.hashes(proof::consistency(old, size), &mut Tiles::new()).await?;
            let root = catalog.hashes(std::iter::once(0..old), &mut Tiles::new()).await?.pop();
            Ok(root.is_some_and(|root| proof::extends(checkpoint.tree(), (old, root), &proof)))
        });
        let by_task = median(self.entries / ENTRIES_OF_A_TASK, async |number| {
            let question = Question {
                task: Some(task(number)),
                secret: Some("orders".into()),
                ..Question::default()
            };
            Ok(catalog.ask(&question).await?.rows.len() as u64 == ENTRIES_OF_A_TASK)
        });
        let by_time = median(size, async |index| {
            let since = store.leaves([index]).await?.pop().and_then(|leaf| leaf.record().time());
            let until = since.map(|since| since + Duration::from_micros(1));
            let page = catalog.ask(&Question { since, until, ..Question::default() }).await?;
            Ok(page.rows.iter().any(|row| row.index == index))
        });
        let each_second = |time: Duration| self.entries as f64 / time.as_secs_f64();
        let figures = json!({
            "signed_per_second": each_second(signed),
            "indexed_per_second": each_second(indexed),
            "inclusion_us": inclusion.await?,
            "consistency_us": consistency.await?,
            "by_task_us": by_task.await?,
            "by_time_us": by_time.await?,
        });
        hub.close().await?;
        output::json(&figures)
    }
}
