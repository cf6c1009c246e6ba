//! Takes up what other replicas have changed. It is told by `NOTIFY`, and looks by itself too.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::hub::Hub;
use crate::refusal::Result;
use crate::store::{Store, Topic};

const LOOK: Duration = Duration::from_millis(400);
/// Longer than this, and the connection is more likely lost than slow.
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs for as long as it is polled.
pub(crate) async fn follow(hub: Weak<Hub>, store: Store) {
    let (changed, mut seen) = (Notify::new(), HashMap::new());
    let looking = async {
        loop {
            if let Some(hub) = hub.upgrade() {
                // The store reports its own failures, and this hub admits nobody until it has caught up.
                let _ = catch_up(&hub, &mut seen).await;
            }
            let _ = timeout(LOOK, changed.notified()).await;
        }
    };
    tokio::select! {
        () = looking => {}
        () = store.hear_of_editions(|| changed.notify_one()) => {}
    }
}

async fn catch_up(hub: &Arc<Hub>, seen: &mut HashMap<Topic, i64>) -> Result<()> {
    let began = Instant::now();
    let Ok(editions) = timeout(PATIENCE, hub.store.editions()).await else { return Ok(()) };
    let editions = editions?;
    // The files may also have been replaced by whatever shares them, which tells nobody.
    if hub.keys.reread() {
        hub.admission.reconsider();
    }
    for topic in Topic::ALL {
        let edition = editions.get(&topic).copied().unwrap_or(0);
        if seen.get(&topic) != Some(&edition) && take_up(hub, topic).await? {
            seen.insert(topic, edition);
        }
    }
    hub.store.confirm(began);
    let sum = editions.values().sum();
    hub.cluster.news.send_if_modified(|(_, seen)| std::mem::replace(seen, sum) != sum);
    Ok(())
}

/// False if it must be done again, though all that restricts is in force.
async fn take_up(hub: &Hub, topic: Topic) -> Result<bool> {
    match topic {
        Topic::Keys => {}
        Topic::Roster => hub.admission.reread().await?,
        Topic::Secrets => hub.secrets.forget_stored(),
        Topic::Stores => return hub.governor.reread_stores().await,
        Topic::Approvals => hub.governor.reconsider_approvals(),
        Topic::Submissions => hub.submissions.follow().await?,
        Topic::Collateral => hub.appraiser.reread(),
        Topic::Workers => hub.cluster.fleet.reread().await?,
    }
    Ok(true)
}
