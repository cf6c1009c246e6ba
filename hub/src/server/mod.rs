//! `lazaret serve`: opens its doors, and closes them in good order.

mod clustering;
mod hosting;
pub(crate) mod listener;
mod reload;
mod scraping;
mod tee;
mod tls;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use reload::{Reloader, check, not_serving};

use crate::agents::Site;
use crate::config::Config;
use crate::hub::Hub;
use crate::log::Event;
use crate::operator::{self, Claim};
use crate::refusal::{Kind, Refusal, Result};
use crate::telemetry::{Exporter, metrics};
use crate::{console, protocols, push};

/// How long running tasks may go on after the hub is told to stop.
const DRAIN: Duration = Duration::from_secs(30);
/// How long their last events then have to reach their readers.
const FLUSH: Duration = Duration::from_secs(2);
/// How long the start waits for submitted agents. A slower one joins when it is ready.
const SUBMITTED_START: Duration = Duration::from_secs(30);

/// SIGINT and SIGTERM, caught from the moment that this is made.
pub(crate) struct Stop(Signal, Signal);

impl Stop {
    pub(crate) fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).map_err(Refusal::internal);
        Ok(Self(catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?))
    }

    pub(crate) async fn requested(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

/// The URLs of the listeners that are not for partners, where the configuration has them.
pub(crate) struct Doors {
    pub(crate) console: Option<String>,
    pub(crate) metrics: Option<String>,
}

/// A listener and its real address. `key` is the setting that names it.
pub(crate) async fn bind(address: SocketAddr, key: &str) -> Result<(TcpListener, SocketAddr)> {
    let cannot_listen = |error| {
        let message = format!("cannot listen on {address}: {error}; change `{key}`");
        Kind::Failed.refuse("cannot_listen", message)
    };
    let socket = TcpListener::bind(address).await.map_err(cannot_listen)?;
    let bound = socket.local_addr().map_err(cannot_listen)?;
    Ok((socket, bound))
}

/// Serves until told to stop. `ready` is called once partners can be served.
pub(crate) async fn serve(
    config_path: &Path,
    ready: impl FnOnce(&Hub, &Site, Doors),
) -> Result<()> {
    // The first random bytes take 35 ms to seed, in which the file and the store can be read.
    tokio::task::spawn_blocking(lazaret_identity::random::<1>);
    let config = Config::load(config_path)?;
    let Claim::Ours(hub) = operator::claim(config_path, Some(&config)).await? else {
        let message = format!("a hub is already serving {}", config_path.display());
        return Err(Kind::Failed.refuse("already_serving", message));
    };
    // It outlasts the rest, since sandboxes on workers are saved through it.
    let mut listening = None;
    let served = run(&hub, config, &mut listening, ready).await;
    let closed = hub.close().await;
    match served {
        Ok(true) => closed,
        Ok(false) => Err(Kind::Failed
            .refuse(crate::cluster::FENCED, "the other replicas have given this one up")),
        Err(refusal) => Err(refusal),
    }
}

/// False if it ends because its lease has run out.
async fn run(
    hub: &Arc<Hub>,
    config: Config,
    listening: &mut Option<AbortOnDropHandle<()>>,
    ready: impl FnOnce(&Hub, &Site, Doors),
) -> Result<bool> {
    raise_file_limit();
    let hangups = signal(SignalKind::hangup()).map_err(Refusal::internal)?;
    let (socket, bound) = bind(config.listen, "listen").await?;
    let also = async |address: Option<SocketAddr>, key| match address {
        Some(address) => bind(address, key).await.map(Some),
        None => Ok(None),
    };
    let for_operators = also(config.operators.listen, "operators.listen").await?;
    let for_metrics = also(config.metrics.as_ref().map(|it| it.listen), "metrics.listen").await?;
    let doors = Doors {
        console: for_operators.as_ref().map(|(_, bound)| console::url(&config, *bound)),
        metrics: for_metrics.as_ref().map(|(_, bound)| format!("http://{bound}/metrics")),
    };
    let buffers = config.limits.buffers.0.try_into().unwrap_or(usize::MAX);
    let room = listener::Room::new(config.limits.connections.get() as usize, buffers);
    let (did, keys) = (hub.keys.did.as_str(), &hub.keys.statement());
    let (version, replica) = (crate::VERSION, hub.cluster.name.as_deref());
    hub.store.log(Event::HubStarted { hub: did, version, keys, replica }.entry()?).await?;
    let mut stop = Stop::catch()?;
    let (serving, mut early_door) = (clustering::Serving::default(), None);
    if let Some(address) = config.cluster_listen() {
        *listening = Some(clustering::listen(hub, address, serving.clone()).await?);
    }
    if config.cluster.workers {
        // An agent may load only once a worker has joined, for which the operator needs a token.
        early_door = Some(operator::open_door(hub, None, operator::SOCKET)?);
    }
    let reloader = tokio::select! {
        started = Reloader::start(hub.clone(), config, bound) => started?,
        () = stop.requested() => return Ok(true),
    };

    let instance = replica.unwrap_or(did).into();
    let exporter = Exporter::new(hub.admission.changes(), hub.secrets.clone(), instance);
    let _hosting = hosting::start(hub.clone(), reloader.clone());
    tokio::select! {
        _ = tokio::time::timeout(SUBMITTED_START, hub.submissions.loaded(None)) => {}
        () = stop.requested() => return Ok(true),
    }

    let _calls =
        hub.switchboard.connect(protocols::for_calls(hub.clone(), reloader.site.subscribe()));
    hub.tasks.revive(&reloader.site(), &hub.admission).await?;
    hub.tasks.keep_homes(&reloader.site().config, false).await?;
    hub.residents.tend();
    let _ = serving.set(Arc::downgrade(&reloader));
    let mut chores = hub.keep_house();
    chores.spawn(push::deliver(hub.clone(), reloader.site.subscribe()));
    chores.spawn(crate::agents::prepare_deferred(&reloader.site()));
    chores.spawn(reloader.clone().watch(hangups));
    chores.spawn(clustering::take_part(hub.clone(), reloader.clone()));
    chores.spawn(exporter.clone().run());
    chores.spawn(operator::keep_history(hub.clone(), reloader.clone()));
    chores.spawn(console::serve(hub.clone(), reloader.clone(), for_operators));
    if let Some((socket, _)) = for_metrics {
        chores.spawn(scraping::serve(hub.clone(), reloader.clone(), socket));
    }
    drop(early_door);
    let _door = operator::open_door(hub, Some(&reloader), operator::SOCKET)?;
    metrics::recovered("start", (chrono::Utc::now() - hub.opened).to_std().unwrap_or_default());
    ready(hub, &reloader.site(), doors);

    let closing = CancellationToken::new();
    let router = protocols::router(hub.clone(), reloader.site.subscribe());
    let tls = || reloader.tls.borrow().partners.clone();
    let serving = listener::serve(socket, tls, router, room, closing.clone());
    let stopping = async {
        stop.requested().await;
        tracing::info!(
            "stopping: running tasks have {DRAIN:?} to end; signal again to end them now"
        );
        hub.tasks.drain(async { drop(tokio::time::timeout(DRAIN, stop.requested()).await) }).await;
        closing.cancel();
        tokio::time::sleep(FLUSH).await;
    };
    tokio::select! {
        () = serving => {}
        () = stopping => {}
        () = hub.store.fenced().cancelled() => return Ok(false),
    }
    exporter.finish().await;
    Ok(true)
}

/// Each connection and sandbox takes descriptors, and the usual soft limit is 1,024.
pub(crate) fn raise_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
