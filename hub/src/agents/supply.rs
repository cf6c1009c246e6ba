//! Where an agent's sandboxes are launched: here, or on workers. Never here in place of those.

use std::sync::Arc;

use lazaret_runtime::{Error, Pool, Sandbox, Saved, Spec};

use crate::cluster::workers::Spread;
use crate::hub::Hub;
use crate::log::Restored;
use crate::refusal::Result;

/// How many workers may be lost under one launch.
const ATTEMPTS: usize = 4;

#[derive(Debug)]
pub(crate) enum Supply {
    Here(Pool),
    Workers(Arc<Spread>),
}

/// The outer error says that there is nowhere to launch, and the inner that a launch failed.
type Launched = Result<Result<(Sandbox, Option<Restored>), Error>>;

impl Supply {
    /// With `size` sandboxes kept ready, on each worker if there are any.
    pub(crate) async fn new(hub: &Hub, spec: Spec, size: usize) -> Result<Self> {
        let runtime = hub.runtime().await?;
        Ok(match hub.cluster.has_workers() {
            true => Self::Workers(Spread::new(&hub.cluster.fleet, &runtime, spec, size).await?),
            false => Self::Here(runtime.pool(spec, size).await?),
        })
    }

    pub(super) fn saves_memory(&self) -> bool {
        match self {
            Self::Here(pool) => pool.saves_memory(),
            Self::Workers(spread) => spread.saves_memory(),
        }
    }

    pub(super) fn stock(&self) -> (usize, usize) {
        match self {
            Self::Here(pool) => pool.stock(),
            Self::Workers(spread) => spread.stock(),
        }
    }

    pub(super) fn waits_for_gpus(&self) -> bool {
        matches!(self, Self::Here(pool) if pool.waits_for_gpus())
    }

    /// A fresh sandbox, or one with as much of a save as still fits the agent.
    pub(crate) async fn launch(&self, partner: Option<&str>, saved: Option<&Saved>) -> Launched {
        let spread = match self {
            Self::Here(pool) => return Ok(from_pool(pool, partner, saved).await),
            Self::Workers(spread) => spread,
        };
        let mut attempts = 1..;
        loop {
            let (pool, seat) = Box::pin(spread.place(partner, saved)).await?;
            match from_pool(&pool, partner, saved).await {
                // Nothing of the task has reached it yet.
                Err(Error::WorkerLost(_)) if attempts.next() < Some(ATTEMPTS) => {}
                launched => return Ok(launched.inspect(|(sandbox, _)| sandbox.hold(seat))),
            }
        }
    }
}

async fn from_pool(
    pool: &Pool,
    partner: Option<&str>,
    saved: Option<&Saved>,
) -> Result<(Sandbox, Option<Restored>), Error> {
    let Some(saved) = saved else { return Ok((pool.take_for(partner).await?, None)) };
    if pool.fits(saved) {
        return Ok((pool.restore(saved).await?, Some(Restored::Memory)));
    }
    let restored = if saved.has_memory() { Restored::StaleMemory } else { Restored::Workspace };
    Ok((pool.restore_files_for(saved, partner).await?, Some(restored)))
}
