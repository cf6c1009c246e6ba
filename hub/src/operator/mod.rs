//! The operator's API. Its door is a Unix socket in the state folder, which only its owner can enter,
//! and the console is a second.
//!
//! The CLI is its client. When no hub is serving, the CLI opens the state itself for the length of
//! one command and talks to that, so each command works the same way in both cases.

mod agents;
mod appraisals;
mod audited;
mod client;
mod cluster;
mod collateral;
mod door;
mod governance;
mod keys;
pub(crate) mod openapi;
mod partners;
mod provenance;
mod replicas;
mod route;
mod sandboxes;
mod sessions;
mod status;
mod submissions;
mod tasks;
mod unread;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use agents::{Agents, Described, RunLine};
pub(crate) use appraisals::Appraised;
pub(crate) use client::Client;
pub(crate) use cluster::NewToken;
pub(crate) use door::{Door, for_console};
pub(crate) use governance::Shown;
pub(crate) use partners::Standing;
pub(crate) use provenance::ENTRIES;
pub(crate) use replicas::serve_forwarded;
pub(crate) use sandboxes::{Exec, ExecLine, RECEIPT};
pub(crate) use sessions::{Dismissal, Invitation, Link};
pub(crate) use status::{Status, Stored, keep_history, scrape};
pub(crate) use tasks::{Replay, Report, Timeline};

use crate::config::{self, Config};
use crate::hub::Hub;
use crate::refusal::{Refusal, Result};
use crate::server::Reloader;
use crate::state::Folder;

pub(crate) const SOCKET: &str = "operator.sock";
const POLL: Duration = Duration::from_millis(20);
const QUIET_WAIT: Duration = Duration::from_secs(2);

pub(crate) enum Claim {
    /// This process now owns the state.
    Ours(Arc<Hub>),
    /// A hub is serving it.
    Served(Folder),
}

/// Takes the state folder or finds its hub, waiting while another command or a starting hub has it.
/// A command that will not serve has nothing `to_serve`.
pub(crate) async fn claim(config_path: &Path, to_serve: Option<&Config>) -> Result<Claim> {
    let config_path = config::locate(config_path)?;
    let folder = Folder::beside(&config_path)?;
    let mut quiet_since = Some(Instant::now());
    loop {
        if let Some(lock) = folder.try_lock()? {
            return Hub::open(config_path, folder, lock, to_serve).await.map(Claim::Ours);
        }
        if UnixStream::connect(folder.socket(SOCKET)).await.is_ok() {
            return Ok(Claim::Served(folder));
        }
        if quiet_since.take_if(|since| since.elapsed() > QUIET_WAIT).is_some() {
            tracing::warn!(
                "waiting for another command to finish with {}",
                folder.path().display()
            );
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Serves the operator's API on a socket of this name, until the handle is dropped.
pub(crate) fn open_door(
    hub: &Arc<Hub>,
    serving: Option<&Arc<Reloader>>,
    name: &str,
) -> Result<AbortOnDropHandle<()>> {
    let path = hub.folder.socket(name);
    // This process holds the folder's lock, so whatever socket is there has no listener.
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path).map_err(|error| Refusal::file(&path, error))?;
    let serving = serving.map(Arc::downgrade).unwrap_or_default();
    let router = door::router(Door { hub: hub.clone(), serving, via: door::Via::Socket });
    let service = router.into_make_service_with_connect_info::<audited::User>();
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        if let Err(error) = axum::serve(listener, service).await {
            tracing::error!("the operators' socket failed: {error}");
        }
    })))
}
