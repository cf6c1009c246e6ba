//! A serving hub's part in a cluster: it runs other replicas' errands, takes over the tasks of those
//! that are lost, and clears workers that are draining or full.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Reloader, bind};
use crate::cluster::Errand;
use crate::hub::Hub;
use crate::operator;
use crate::refusal::Result;

const LOOK: Duration = Duration::from_millis(500);

/// Set once the hub has its agents, and its own tasks back.
pub(super) type Serving = Arc<OnceLock<Weak<Reloader>>>;

pub(super) async fn listen(
    hub: &Arc<Hub>,
    address: SocketAddr,
    serving: Serving,
) -> Result<AbortOnDropHandle<()>> {
    let (cluster, hub) = (&hub.cluster, hub.clone());
    let run = move |errand, stream| {
        let serving = serving.get().cloned().unwrap_or_default();
        match errand {
            Errand::Operator => operator::serve_forwarded(hub.clone(), serving, stream).boxed(),
            Errand::Task => {
                let site = serving.upgrade().map(|reloader| reloader.site());
                hub.tasks
                    .clone()
                    .serve_forwarded(hub.admission.clone(), site, stream)
                    .map(drop)
                    .boxed()
            }
        }
    };
    cluster.listen(bind(address, "cluster.listen").await?, run).await
}

/// Runs for as long as it is polled. The store reports its own failures, and each round tries again.
pub(super) async fn take_part(hub: Arc<Hub>, reloader: Arc<Reloader>) {
    let take_over = async {
        while hub.store.is_shared() {
            let _ = hub.cluster.remove_lapsed().await;
            let _ = hub.tasks.take_over(&reloader.site(), &hub.admission).await;
            let _ = hub.governor.reread_budgets().await;
            sleep(LOOK).await;
        }
    };
    let make_way = async {
        while hub.cluster.has_workers() {
            for (worker, is_draining) in hub.cluster.fleet.crowded() {
                hub.residents.vacate(&worker, is_draining);
            }
            sleep(LOOK).await;
        }
    };
    tokio::join!(take_over, make_way);
}
