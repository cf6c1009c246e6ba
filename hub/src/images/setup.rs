//! Runs an agent's `setup` once, in a sandbox with rules of its own, and keeps what it changed as a
//! layer of the image.

use std::sync::{Arc, Mutex};

use lazaret_broker::Broker;
use lazaret_image::{Draft, Image};
use lazaret_provenance::Hash;
use lazaret_runtime::{Limit, Outcome, Sandbox, Spec};
use tokio_util::sync::CancellationToken;

use super::way_out::{Connections, WayOut};
use super::{Images, recipe};
use crate::agents::{Supply, bound_to};
use crate::config::{AgentConfig, Config, Setup};
use crate::governance::{Journal, MOST_DENIALS, Occupants, Source};
use crate::hub::Hub;
use crate::locked::Locked;
use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::text::{harmless, keep_last_words};

const PAGE: u64 = 4096;

pub(crate) struct SetupRun<'a> {
    pub(crate) hub: &'a Hub,
    pub(crate) config: &'a Config,
    pub(crate) name: &'a str,
    pub(crate) agent: &'a AgentConfig,
    pub(crate) setup: &'a Setup,
    pub(crate) base: &'a Image,
    pub(crate) broker: Broker,
}

impl SetupRun<'_> {
    /// The image as the setup leaves it. `spec` is started only if the cache lacks that image.
    pub(crate) async fn image(&self, mut spec: Spec) -> Result<Image> {
        let recipe = self.recipe()?;
        let draft = Images::open(self.config, None)?.cache.draft(&recipe).await?;
        if let Some(image) = draft.kept()? {
            return Ok(image);
        }
        let copy = tokio::task::block_in_place(|| size_in_memory(self.base));
        // Or the image would choose its own limits.
        if copy > spec.limits.memory {
            let (needed, most) = (copy.div_ceil(1 << 20), spec.limits.memory >> 20);
            let message = format!(
                "its setup needs a copy of the image in memory, which takes {needed} MiB and may \
                 take {most} MiB; use a smaller image, or raise `setup.limits.memory` to at least \
                 \"{needed}MiB\""
            );
            return Err(Kind::Usage.refuse("image_too_large", message));
        }
        spec.limits.disk = spec.limits.disk.saturating_add(copy);
        spec.limits.memory = spec.limits.memory.saturating_add(copy);
        super::make_disk(&spec, self.config)?;
        // The layer may hold every file of the copy.
        draft.check_room(spec.limits.disk)?;
        tracing::info!(agent = self.name, "running its setup");
        let pool = Supply::new(self.hub, spec, 0).await.map_err(|refusal| Refusal {
            message: format!("its setup cannot start: {refusal}"),
            ..refusal
        })?;
        // The pool has its copy now, which must be what the result is named for.
        if self.recipe()? != recipe {
            let message = format!("the files of `{}` changed as its setup began; retry", self.name);
            return Err(Kind::Failed.refuse("setup_failed", message));
        }
        let sandbox = pool.launch(None, None).await??.0;
        let id = sandbox.facts().id.clone();
        let base = self.base.digest().to_string();
        let event = |state, made: Option<&Image>| Event::Setup {
            agent: self.name,
            sandbox: &id,
            state,
            image: &base,
            layer: made.and_then(Image::added_layer).map(|digest| digest.to_string()),
            root: made.map(|image| image.digest().to_string()),
        };
        let simulated = sandbox.facts().attested.as_ref().is_some_and(|vm| vm.claim.simulated);
        let started = event("started", None).entry_for(None, None, simulated)?;
        let (parent, store) = (started.hash(), &self.hub.store);
        store.log(started).await?;
        store.log(bound_to(sandbox.facts()).entry_for(None, Some(parent), simulated)?).await?;

        let of = Source {
            sandbox: id.clone(),
            agent: self.name.into(),
            parent: Some(parent),
            simulated,
        };
        let journal = Journal::open(&self.hub.governor, of, &Occupants::default());
        let made = self.run(sandbox, parent, &journal, &draft, copy).await;
        journal.flush().await?;
        let ended = event(if made.is_ok() { "finished" } else { "failed" }, made.as_ref().ok());
        store.log(ended.entry_for(None, Some(parent), simulated)?).await?;
        let image = made?;
        draft.keep(&image).await?;
        Ok(image)
    }

    fn recipe(&self) -> Result<String> {
        let name = || recipe::name(self.config, self.agent, self.setup, self.base.digest());
        tokio::task::block_in_place(name)
    }

    async fn run(
        &self,
        sandbox: Sandbox,
        parent: Hash,
        journal: &Arc<Journal>,
        draft: &Draft,
        copy: u64,
    ) -> Result<Image> {
        let way_out = Arc::new(WayOut {
            sandbox: sandbox.facts().id.clone(),
            parent,
            simulated: journal.is_simulated(),
            broker: self.broker.clone(),
            secrets: self.hub.secrets.under(self.config)?,
            denials: Mutex::default(),
            closed: CancellationToken::new(),
            journal: journal.clone(),
            raised: Mutex::default(),
        });
        let _close_at_the_end = way_out.closed.clone().drop_guard();
        let mut run = sandbox.set_up(draft.layer(), Arc::new(Connections(way_out.clone())));
        let mut printed = Vec::new();
        let cause = loop {
            use lazaret_runtime::Event::{Ended, Stderr, Stdout};
            match way_out.closed.run_until_cancelled(run.next()).await {
                Some(Some(Stdout(bytes) | Stderr(bytes))) => {
                    keep_last_words(&mut printed, &bytes);
                }
                Some(Some(Ended(Outcome::Exited(0)))) => {
                    way_out.closed.cancel();
                    return Ok(draft.apply(self.base).await?);
                }
                Some(Some(Ended(outcome))) => break as_written(outcome, copy).to_string(),
                Some(Some(_)) => {}
                Some(None) => break "its sandbox ended".into(),
                None => break format!("it was denied egress over {MOST_DENIALS} times"),
            }
        };
        way_out.closed.cancel();
        run.halt().await;
        let raised = way_out.raised.locked().take();
        // By the configuration that is being loaded: at a start there is no other.
        if let Some(raised) = raised {
            raised.deliver(self.config).await;
        }
        let cause = cause.replace("the agent ", "it ").replace("(limits.", "(setup.limits.");
        let cause = cause.replace("(setup.limits.forks", "(limits.forks");
        let denials: String = way_out.denials().shown.iter().map(String::as_str).collect();
        let printed = String::from_utf8_lossy(&printed);
        let message = format!("its setup failed: {cause}\n{}{denials}", printed.trim_end());
        Err(Kind::Usage.refuse("setup_failed", harmless(message.trim_end())))
    }
}

/// The setup works on a copy of the image, which is added to its limits. Each hard link is a file of
/// its own there.
fn size_in_memory(image: &Image) -> u64 {
    let entries = walkdir::WalkDir::new(image.tree()).into_iter().flatten();
    entries.flat_map(|entry| entry.metadata()).map(|found| (found.len() / PAGE + 1) * PAGE).sum()
}

/// With a limit as the operator knows it.
fn as_written(outcome: Outcome, copy: u64) -> Outcome {
    Outcome::LimitExceeded(match outcome {
        Outcome::LimitExceeded(Limit::Disk(all)) => Limit::Disk(all.saturating_sub(copy)),
        Outcome::LimitExceeded(Limit::Memory(all)) => Limit::Memory(all.saturating_sub(copy)),
        other => return other,
    })
}
