//! A request's way through the queue to a lease. It can be cancelled at any point.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use crate::inventory::Shared;
use crate::queue::{Tenant, Turn};
use crate::{Error, Host, Lease, Request};

/// Nothing announces that another process has let go of a device, or died.
const POLL: Duration = Duration::from_millis(250);

/// A place in the queue, and then a share of the quotas.
#[derive(Debug)]
pub(crate) struct Ticket {
    shared: Arc<Shared>,
    number: u64,
    pub(crate) tenant: Tenant,
}

impl Ticket {
    fn new(shared: &Arc<Shared>, request: Request<'_>) -> Self {
        let tenant =
            Tenant { agent: request.agent.into(), partner: request.partner.map(str::to_owned) };
        let number = shared.queue().join(request.count, tenant.clone());
        Self { shared: shared.clone(), number, tenant }
    }

    pub(crate) fn host(&self) -> &Host {
        &self.shared.host
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.shared.queue().leave(self.number);
        self.shared.wake();
    }
}

/// A lease on its way to a request that may be cancelled, on a thread that must not block.
struct Undelivered(Option<Lease>, Handle);

impl Drop for Undelivered {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take() {
            self.1.spawn_blocking(move || drop(lease));
        }
    }
}

enum Attempt {
    Leased(Lease),
    NotYet(Ticket),
}

pub(crate) async fn try_lease(
    shared: &Arc<Shared>,
    request: Request<'_>,
) -> Result<Option<Lease>, Error> {
    match attempt(Ticket::new(shared, request), true).await? {
        Attempt::Leased(lease) => Ok(Some(lease)),
        Attempt::NotYet(_) => Ok(None),
    }
}

pub(crate) async fn lease(shared: &Arc<Shared>, request: Request<'_>) -> Result<Lease, Error> {
    let (arrived, rules) = (Instant::now(), shared.queue().rules);
    let mut changes = shared.changes.subscribe();
    let (mut ticket, mut is_new) = (Ticket::new(shared, request), true);
    let mut polled = arrived;
    loop {
        // The first in line does the looking for all.
        let looks = is_new || shared.queue().waiting_before(ticket.number) == 0;
        ticket = match attempt(ticket, looks).await? {
            Attempt::Leased(lease) => return Ok(lease),
            Attempt::NotYet(ticket) => ticket,
        };
        if is_new && shared.queue().waiting_before(ticket.number) >= rules.queue {
            return Err(Error::QueueFull(rules.queue));
        }
        is_new = false;
        let left = rules.wait.saturating_sub(arrived.elapsed());
        if left.is_zero() {
            return Err(Error::TimedOut(rules.wait));
        }
        let _ = timeout(left.min(POLL), changes.changed()).await;
        if polled.elapsed() >= POLL {
            polled = Instant::now();
            shared.queue().reconsider(ticket.number);
        }
    }
}

/// Goes on to other devices when one that it was granted turns out to be busy or broken.
async fn attempt(mut ticket: Ticket, mut looks: bool) -> Result<Attempt, Error> {
    let mut trouble = None;
    loop {
        if looks {
            let shared = ticket.shared.clone();
            spawn_blocking(move || shared.serve()).await.map_err(|_| Error::Interrupted)?;
        }
        let turn = ticket.shared.queue().collect(ticket.number);
        let claims = match turn {
            Turn::Granted(claims) => claims,
            Turn::Refused(error) => return Err(error),
            Turn::Waiting => return trouble.map_or(Ok(Attempt::NotYet(ticket)), Err),
        };
        let runtime = Handle::current();
        let begin = || Lease::begin(ticket, claims).map(|lease| Undelivered(Some(lease), runtime));
        match spawn_blocking(begin).await.map_err(|_| Error::Interrupted)? {
            Ok(mut lease) => return lease.0.take().map(Attempt::Leased).ok_or(Error::Interrupted),
            Err(setback) => {
                let (returned, address, error) = *setback;
                (ticket, looks) = (returned, true);
                ticket.shared.queue().pass_over(ticket.number, address);
                // Waiting mends neither a full disk nor a missing node.
                if matches!(error, Error::Io { .. }) {
                    trouble = Some(error);
                }
            }
        }
    }
}
