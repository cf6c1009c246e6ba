//! Why the hub is ending a task for something that it did, and when it may.

use tokio::sync::SetOnce;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::refusal::Refusal;

#[derive(Debug, Default)]
pub(super) struct Stop(SetOnce<(Refusal, CancellationToken)>);

impl Stop {
    /// The first reason stands, and at once. The task is left in its sandbox until the guard is
    /// dropped, since a denial can be logged only while it is there.
    pub(super) fn set(&self, reason: Refusal) -> DropGuard {
        let due = CancellationToken::new();
        let _ = self.0.set((reason, due.clone()));
        due.drop_guard()
    }

    pub(super) fn reason(&self) -> Option<&Refusal> {
        self.0.get().map(|(reason, _)| reason)
    }

    pub(super) async fn due(&self) -> Refusal {
        let (reason, due) = self.0.wait().await;
        // Boxed, since every task holds this future.
        Box::pin(due.cancelled()).await;
        reason.clone()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::refusal::Kind;

    #[test]
    fn the_first_reason_holds_at_once_and_is_due_when_its_guard_goes() {
        let stop = Stop::default();
        let due = || stop.due().now_or_never().map(|reason| reason.code);
        assert!(stop.reason().is_none() && due().is_none());

        let logging = stop.set(Kind::Failed.refuse("first", "why"));
        drop(stop.set(Kind::Failed.refuse("second", "why")));
        assert_eq!(stop.reason().unwrap().code, "first");
        assert_eq!(due(), None);

        drop(logging);
        assert_eq!(due().unwrap(), "first");
    }
}
