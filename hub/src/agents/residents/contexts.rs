//! An interpreter's contexts: residents that are saved when idle, and that their own callers can
//! checkpoint, fork, roll back and drop.

use std::sync::Arc;

use chrono::Utc;
use lazaret_runtime::{Outcome, Tier};

use super::record::{Home, Owner, Record};
use super::resident::{Held, Resident, Running};
use super::saving::{not_running, sealed};
use super::{Lease, Residents, Tenancy, in_time, whole};
use crate::agents::{Observer, Sandboxes};
use crate::governance::{Mandate, Rulebook};
use crate::log::{By, Operation, Restored};
use crate::refusal::{Kind, Result};

/// How the key starts of an owner that is an agent at work for a caller.
const VIA: &str = "via ";

impl Owner {
    /// No caller has such a key, so none can reach these contexts directly.
    pub(in crate::agents) fn key_via(agent: &str, caller: &str, context: Option<&str>) -> String {
        format!("{VIA}{agent} {}", serde_json::json!([caller, context]))
    }

    /// The agent, the caller and the context that such a key was made of.
    pub(super) fn behind(&self) -> Option<(String, String, Option<String>)> {
        let (agent, rest) = self.key.strip_prefix(VIA)?.split_once(' ')?;
        serde_json::from_str(rest).ok().map(|(caller, context)| (agent.into(), caller, context))
    }

    fn via(&self) -> Option<&str> {
        self.key.strip_prefix(VIA)?.split(' ').next()
    }
}

impl Residents {
    pub(in crate::agents) fn has_context(&self, source: &Sandboxes, owner: &Owner) -> bool {
        let home = owner.home(&source.agent);
        let is_at_home = self.index().homes.contains_key(&home);
        is_at_home || self.all().iter().any(|one| one.is_stranded_at(&home))
    }

    /// A place in a context, which is made if its owner has none.
    pub(crate) async fn enter_context(
        self: &Arc<Self>,
        source: &Arc<Sandboxes>,
        (owner, tenancy): (Owner, Tenancy),
        task: &Arc<Mandate>,
        observer: Observer,
    ) -> Result<Lease> {
        // Nobody could come back to a stranger's or an author's, so neither goes to disk.
        let is_kept = tenancy == Tenancy::Shared
            && !task.is_anonymous()
            && matches!(task.rulebook, Rulebook::InForce(_))
            && source.tier != Tier::Confidential;
        if is_kept && !self.is_running(source, &owner) {
            whole(self.clone().prepare(source.clone(), owner.clone())).await?;
        }
        let lease = self.lease(source, (owner, tenancy), task, observer).await?;
        lease.resident.state().record.kept |= is_kept;
        Ok(lease)
    }

    /// Whether this owner's next task would find its sandbox running.
    fn is_running(&self, source: &Arc<Sandboxes>, owner: &Owner) -> bool {
        let index = self.index();
        index.homes.get(&owner.home(&source.agent)).is_some_and(|it| it.state().runs_from(source))
    }

    async fn prepare(self: Arc<Self>, source: Arc<Sandboxes>, owner: Owner) -> Result<()> {
        let home = owner.home(&source.agent);
        let present = self.index().homes.get(&home).cloned();
        if let Some(resident) = present {
            // One that runs an earlier load of the agent moves to this one by way of a save.
            let held = resident.hold().await;
            if held.running().is_some() && !held.state().runs_from(&source) && held.is_empty() {
                held.pause(By::Message).await?;
            }
            return Ok(());
        }
        let stranded = self.all().into_iter().filter(|one| one.is_stranded_at(&home));
        match stranded.max_by_key(|one| one.state().record.used) {
            Some(resident) => resident.hold().await.start_afresh(&source).await,
            None => self.make_way(&source, &owner).await,
        }
    }

    /// Keeps a partner within its number of contexts, at the cost of those unused for longest. Those
    /// that an agent has for it are counted apart.
    async fn make_way(&self, source: &Sandboxes, owner: &Owner) -> Result<()> {
        let is_theirs = |one: &Arc<Resident>| {
            let state = one.state();
            let theirs = state.record.owner.as_ref().filter(|_| state.record.kept);
            one.agent == source.agent
                && theirs.is_some_and(|it| (&it.partner, it.via()) == (&owner.partner, owner.via()))
                && !state.record.is_the_operators()
        };
        let most = source.limits.contexts();
        loop {
            let mut theirs = self.all();
            theirs.retain(is_theirs);
            if theirs.len() < most {
                return Ok(());
            }
            theirs.retain(|one| one.is_spare());
            let Some(oldest) = theirs.iter().min_by_key(|one| one.state().record.used) else {
                let message = format!(
                    "you have {most} contexts that are in use or have checkpoints \
                     (limits.contexts); drop one"
                );
                return Err(Kind::Quota.refuse("too_many_contexts", message));
            };
            let held = oldest.hold().await;
            let is_closed = {
                let mut index = self.index();
                let is_spare = held.is_spare() && !held.state().gone;
                is_spare.then(|| index.retire(&held)).is_some()
            };
            if is_closed {
                held.delete(By::Quota).await?;
            }
        }
    }
}

impl Resident {
    fn has_aged(&self) -> bool {
        let age = self.limits().age();
        self.aged.is_cancelled() || self.state().record.ran >= age
    }

    /// Whether its machine has been lost, and its caller has checkpoints to go back to.
    fn is_stranded_at(&self, home: &Home) -> bool {
        let fits = {
            let state = self.state();
            let record = &state.record;
            !state.gone
                && !record.at_home
                && !record.archived
                && record.last_named().is_some()
                && record.owner.as_ref().is_some_and(|owner| owner.home(&self.agent) == *home)
        };
        fits && !self.has_aged()
    }

    /// A checkpoint keeps a caller's own context. It cannot keep an agent's, which the caller could
    /// never drop.
    fn is_spare(&self) -> bool {
        let (is_visited, is_saved) = {
            let state = self.state();
            let is_direct = state.record.owner.as_ref().and_then(Owner::via).is_none();
            (state.visitors > 0, is_direct && state.record.last_named().is_some())
        };
        self.is_empty() && !is_visited && (!is_saved || self.has_aged())
    }
}

impl Held {
    async fn start_afresh(&self, source: &Arc<Sandboxes>) -> Result<()> {
        let owner = {
            let state = self.state();
            state.record.owner.clone().filter(|_| !state.record.at_home && !state.gone)
        };
        let Some(owner) = owner else { return Ok(()) };
        self.change(|state| state.halt());
        let room = in_time(source, self.all.room(source, Some(&owner.key))).await?;
        let sandbox = in_time(source, source.fresh(owner.partner.as_deref())).await?;
        self.commit(None, |record| {
            (record.base, record.current, record.begun) = (None, None, false);
            record.used = Utc::now();
        })
        .await?;
        let mut index = self.all.index();
        self.run_on(source, sandbox, None, Some(room))?;
        self.state().record.at_home = true;
        index.add(self);
        Ok(())
    }

    /// One of the caller's own checkpoints, by default its last.
    fn named(&self, number: Option<u32>) -> Result<u32> {
        let state = self.state();
        let own = state.record.checkpoints.iter().filter(|one| one.named).map(|one| one.number);
        let own: Vec<_> = own.collect();
        number.or(own.last().copied()).filter(|number| own.contains(number)).ok_or_else(|| {
            let message = match own.as_slice() {
                [] => "this context has no checkpoint".into(),
                own => format!("this context's checkpoints are {own:?}"),
            };
            Kind::NotFound.refuse("unknown_checkpoint", message)
        })
    }

    async fn name_checkpoint(&self) -> Result<u32> {
        let named = self.state().record.checkpoints.iter().filter(|one| one.named).count();
        let most = self.limits().checkpoints();
        if named >= most {
            let message =
                format!("the context has {most} checkpoints (limits.checkpoints); drop one");
            return Err(Kind::Failed.refuse("too_many_checkpoints", message));
        }
        let number = self.checkpoint(By::Caller, false).await?.number;
        self.commit(None, |record| record.name(number, true)).await.map(|()| number)
    }

    async fn discard(&self, checkpoint: Option<u32>) -> Result<()> {
        let checkpoint = checkpoint.map(|_| self.named(checkpoint)).transpose()?;
        if checkpoint.is_none() && !self.state().record.is_the_operators() {
            return self.delete(By::Caller).await;
        }
        // What the operator has saved stays, out of the caller's reach.
        let entry = self.entry(Operation::Delete { by: By::Caller, checkpoint })?;
        if checkpoint.is_none() {
            self.lose(Outcome::Killed);
        }
        self.commit(Some(entry), |record| {
            let goes = |number| checkpoint.is_none_or(|only| only == number);
            for one in record.checkpoints.clone().iter().filter(|one| goes(one.number)) {
                record.name(one.number, false);
                record.keep_only(|other| other != one.number || one.pinned);
            }
        })
        .await
    }
}

impl Lease {
    pub(in crate::agents) fn machine(&self) -> Result<Arc<Running>> {
        let lost = || Kind::Failed.refuse("sandbox_failed", "the context's sandbox has ended");
        self.resident.running().ok_or_else(lost)
    }

    /// Whether nothing of any earlier command is in it.
    pub(in crate::agents) fn is_new(&self) -> bool {
        !self.resident.state().record.begun
    }

    /// Notes that a command reaches it, and returns the limits of that.
    pub(in crate::agents) fn begin(&self) -> lazaret_runtime::Limits {
        self.resident.state().record.begun = true;
        self.source.limits.resolve()
    }

    /// The processor time that it has used since its last order ended.
    pub(in crate::agents) fn unaccounted_cpu(&self) -> u64 {
        let now = self.resident.used().cpu_us;
        now.zip(self.resident.state().accounted).map_or(0, |(now, then)| now.saturating_sub(then))
    }

    pub(in crate::agents) fn close_account(&self) {
        let now = self.resident.used().cpu_us;
        self.resident.state().accounted = now;
    }

    /// Ends the machine unsaved.
    pub(in crate::agents) fn end(&self, outcome: Outcome) {
        self.resident.lose(outcome);
    }

    /// Runs an operation to its end, with the sandbox to itself.
    async fn operate<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        operation: impl FnOnce(Held, Arc<Sandboxes>) -> F + Send + 'static,
    ) -> Result<T> {
        let (resident, source) = (self.resident.clone(), self.source.clone());
        let operating = whole(async move {
            let held = resident.hold().await;
            if resident.running().is_none() {
                return Err(not_running());
            }
            operation(held, source).await
        });
        // The cause may name the hub's files, or the operator's commands.
        operating.await.map_err(|refusal| match (refusal.kind, &*refusal.code) {
            (Kind::Busy | Kind::Quota | Kind::Internal, _)
            | (_, "unknown_checkpoint" | "too_many_checkpoints" | "no_context") => refusal,
            _ => {
                tracing::error!(sandbox = self.name(), "cannot save or restore: {refusal}");
                let message = "the context could not be saved or restored";
                Kind::Failed.refuse("sandbox_failed", message)
            }
        })
    }

    fn check_kept(&self) -> Result<()> {
        match (self.resident.is_sealed(), self.resident.state().record.kept) {
            (false, true) => Ok(()),
            (true, _) => {
                let message = "a confidential VM cannot be saved: the host cannot read its memory";
                Err(Kind::Failed.refuse(sealed().code, message))
            }
            _ => Err(Kind::Failed.refuse("no_context", "nothing is saved for this caller")),
        }
    }

    pub(in crate::agents) async fn checkpoint(&self) -> Result<u32> {
        self.check_kept()?;
        self.operate(async |held, _| held.name_checkpoint().await).await
    }

    pub(in crate::agents) async fn roll_back(
        &self,
        checkpoint: Option<u32>,
    ) -> Result<(u32, Option<Restored>)> {
        self.check_kept()?;
        self.operate(async move |held, source| {
            let checkpoint = held.named(checkpoint)?;
            held.log(Operation::Rollback { by: Some(By::Caller), checkpoint }).await?;
            held.state().record.begun = true;
            Ok((checkpoint, held.go_to(&source, checkpoint, None).await?.restored))
        })
        .await
    }

    /// Gives the same owner a copy, under another context.
    pub(in crate::agents) async fn fork(
        &self,
        checkpoint: Option<u32>,
        name: &str,
    ) -> Result<Restored> {
        self.check_kept()?;
        let owner = self.resident.state().record.owner.clone();
        let Some(owner) = owner.filter(|owner| owner.context.is_some()) else {
            let message = "with `sandbox_per = \"caller\"` a caller has one sandbox, and no copy";
            return Err(Kind::Failed.refuse("no_context", message));
        };
        let (owner, all) = (Owner { context: Some(name.into()), ..owner }, &self.resident.all);
        all.claim_home(&self.source.agent, &owner).await?;
        let (residents, source, theirs) = (all.clone(), self.source.clone(), owner.clone());
        whole(async move { residents.make_way(&source, &theirs).await }).await?;
        let room = in_time(&self.source, all.room(&self.source, Some(&owner.key))).await?;
        self.operate(async move |held, source| {
            let checkpoint = match checkpoint {
                Some(_) => held.named(checkpoint)?,
                None => held.checkpoint(By::Caller, false).await?.number,
            };
            held.log(Operation::Fork { by: Some(By::Caller), checkpoint }).await?;
            let (sandbox, restored) = held.restore(&source, checkpoint).await?;
            let mut record = Record::new(&sandbox.facts().id, &source.agent, Some(owner), true);
            (record.kept, record.begun) = (true, true);
            let fork = Resident::new(&held.all, record, Observer::Console);
            held.hand_down(&fork, checkpoint).await?;
            held.all.start(&fork, &source, sandbox, Some(restored), room).map(|_| restored)
        })
        .await
    }

    pub(in crate::agents) async fn discard(&self, checkpoint: Option<u32>) -> Result<()> {
        self.operate(async move |held, _| held.discard(checkpoint).await).await
    }
}
