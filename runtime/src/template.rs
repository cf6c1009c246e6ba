//! Makes identical sandboxes for one agent: by launching each, or as clones of one snapshot.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use lazaret_guest_protocol::{MOST_STDERR, Purpose, Sampled, Setup, Start, frame};
use tokio::time::timeout;

use crate::error::Context;
use crate::sandbox::Inside;
use crate::session::{Session, Terms};
use crate::snapshots::{Shelved, Snapshot};
use crate::tier::{Extras, Launcher, Restorer};
use crate::{
    Attested, Enforcement, Error, Examiner, Facts, Gpus, Limits, Mode, Sandbox, Saved, Server,
    Spec, files, server,
};

/// The least time that a program has to start before a snapshot.
const SETTLING: Duration = Duration::from_secs(60);

pub(crate) struct Template {
    launcher: Arc<dyn Launcher>,
    restorer: Option<Arc<dyn Restorer>>,
    setup: Setup,
    terms: Terms,
    wants_snapshot: bool,
    snapshot: Option<Snapshot>,
    gpus: Option<Gpus>,
    /// A worker leases them, from its own inventory.
    is_remote: bool,
    /// Each launch that waits for GPUs holds a clone.
    waiting: Arc<()>,
    examiner: Option<Arc<dyn Examiner>>,
}

impl Template {
    pub(crate) fn new(spec: Spec, launcher: Arc<dyn Launcher>) -> Self {
        let Facts { enforcement, landlock, .. } = launcher.facts();
        let (limits, sampled) = (spec.limits, enforcement == Enforcement::Sampled);
        let Limits { memory, processes, disk, cpus, io, .. } = limits;
        let (start, stderr) = match spec.mode {
            Mode::Command { prestart: false } | Mode::Setup => (Start::OnRequest, MOST_STDERR + 1),
            Mode::Command { prestart: true } => (Start::Early, MOST_STDERR + 1),
            Mode::Server => (Start::Server, u64::MAX),
        };
        let writable_root = spec.mode == Mode::Setup;
        let setup = Setup {
            egress_ports: spec.ports(),
            folder: spec.folder().into(),
            command: spec.command,
            env: spec.env.into_iter().collect(),
            start,
            writable_root,
            disk,
            stderr,
            sampled: sampled.then_some(Sampled { memory, processes }),
            landlock,
            forks: limits.forks,
        };
        let restorer = launcher.clone().restorer();
        let fingerprint = restorer.as_ref().and_then(|restorer| {
            let (mut all, limits) = (Vec::new(), (memory, processes, cpus, io));
            frame::append(&mut all, &(restorer.fingerprint(), &setup, limits)).ok()?;
            Some(hex::encode(digest(&SHA256, &all)).into())
        });
        // Copying a whole root folder comes first for a setup.
        let patience =
            launcher.patience() + if writable_root { limits.timeout } else { Duration::ZERO };
        let ports = setup.egress_ports.as_slice().into();
        let terms = Terms { limits, ports, patience, fingerprint, sampled };
        let wants_snapshot = spec.snapshot && !writable_root;
        let (gpus, examiner) = (spec.gpus, spec.confidential.and_then(|tier| tier.examiner));
        Self {
            launcher,
            restorer,
            setup,
            terms,
            wants_snapshot,
            snapshot: None,
            gpus,
            is_remote: false,
            waiting: Arc::default(),
            examiner,
        }
    }

    pub(crate) fn on_a_worker(self) -> Self {
        Self { is_remote: true, ..self }
    }

    pub(crate) fn fits(&self, saved: &Saved) -> bool {
        saved.has_memory() && saved.fingerprint() == self.terms.fingerprint.as_deref()
    }

    /// Finds or makes the snapshot, where the tier has them and the agent wants one.
    pub(crate) async fn with_snapshot(mut self) -> Result<Self, Error> {
        let (Some(restorer), Some(name), true) =
            (self.restorer.clone(), self.terms.fingerprint.clone(), self.wants_snapshot)
        else {
            return Ok(self);
        };
        let mut shelved = Snapshot::find(restorer.shelf(), name.clone()).await?;
        if let Shelved::Ready(snapshot) = shelved {
            match self.patiently(self.wake(&new_id(), snapshot.folder())).await {
                Ok(_) => return Ok(Self { snapshot: Some(snapshot), ..self }),
                Err(error) => {
                    tracing::warn!(%error, "a snapshot does not restore");
                    shelved = snapshot.discard().await?.map(Shelved::Missing).ok_or(error)?;
                }
            }
        }
        self.snapshot = match shelved {
            Shelved::Ready(snapshot) => Some(snapshot),
            Shelved::Missing(draft) => match self.freeze(draft.folder()).await? {
                true => Some(draft.publish().await?),
                false => None,
            },
        };
        Ok(self)
    }

    /// Boots one machine and saves it once its program waits. False if that never happens: each
    /// sandbox then boots for itself, and whoever uses it sees what the program does.
    async fn freeze(&self, folder: &Path) -> Result<bool, Error> {
        let session = self.patiently(self.boot(&new_id(), Extras::default())).await?;
        // So the guest keeps what its program does as it starts, for each clone to report.
        session.gate.witness.dismiss();
        let listening = async {
            match (self.setup.start, session.control().await) {
                (Start::Server, Ok(control)) => {
                    drop(server::relay(control, &self.terms.limits, None).await)
                }
                _ => std::future::pending().await,
            }
        };
        let settled = tokio::select! {
            settled = timeout(SETTLING.max(self.terms.limits.timeout), session.order(Purpose::Settle)) => settled.is_ok_and(|done| done.is_ok()),
            // What a command prints must stay in its pipes, for each clone to give its task.
            () = listening, if self.setup.start == Start::Server => false,
        };
        let Some(memory) = session.machine.memory().filter(|_| settled) else {
            tracing::warn!("no snapshot was taken, because the agent's program did not start");
            return Ok(false);
        };
        self.patiently(session.order(Purpose::Freeze)).await?;
        session.hang_up();
        let saving =
            timeout(self.terms.patience + self.terms.limits.timeout, memory.save(folder, true));
        saving.await.map_err(|_| Error::Launch("its snapshot took too long".into()))?.map(|()| true)
    }

    pub(crate) fn saves_memory(&self) -> bool {
        self.restorer.is_some()
    }

    pub(crate) fn has_gpus(&self) -> bool {
        self.gpus.is_some()
    }

    pub(crate) fn waits_for_gpus(&self) -> bool {
        Arc::strong_count(&self.waiting) > 1
    }

    /// A sandbox, unless it would have to wait for GPUs that tasks are using.
    pub(crate) async fn prove(&self) -> Result<Option<Sandbox>, Error> {
        let lease = match &self.gpus {
            None => None,
            Some(_) if self.is_remote => return Ok(None),
            Some(gpus) => match gpus.lease_if_free().await? {
                None => return Ok(None),
                lease => lease,
            },
        };
        self.launch_with(Extras { lease, ..Extras::default() }).await.map(Some)
    }

    pub(crate) async fn launch(&self, partner: Option<&str>) -> Result<Sandbox, Error> {
        self.launch_with(self.lease(partner).await?).await
    }

    /// Appraises a warm VM's evidence again, since collateral and dates move on while it waits.
    /// One that obeys an earlier key of the hub's is replaced.
    pub(crate) async fn confirm(&self, mut sandbox: Sandbox) -> Result<Sandbox, Error> {
        if let Some((attested, examiner)) =
            sandbox.facts.attested.as_mut().zip(self.examiner.as_ref())
        {
            if attested.claim.hub_key != examiner.key().public() {
                drop(sandbox);
                return self.launch(None).await;
            }
            *attested = Attested::judge(&**examiner, attested.claim.clone()).await?;
        }
        Ok(sandbox)
    }

    async fn lease(&self, partner: Option<&str>) -> Result<Extras, Error> {
        let mut extras = Extras { partner: partner.map(String::from), ..Extras::default() };
        if let Some(gpus) = self.gpus.as_ref().filter(|_| !self.is_remote) {
            let _waiting = self.waiting.clone();
            extras.lease = Some(gpus.lease(partner).await?);
        }
        Ok(extras)
    }

    async fn launch_with(&self, extras: Extras) -> Result<Sandbox, Error> {
        let id = new_id();
        let opening = async {
            match &self.snapshot {
                Some(snapshot) => self.wake(&id, snapshot.folder()).await,
                None => self.boot(&id, extras).await,
            }
        };
        let session = self.patiently(opening).await?;
        self.finish(id, session, self.setup.start == Start::Server).await
    }

    pub(crate) async fn restore(&self, saved: &Saved) -> Result<Sandbox, Error> {
        if !saved.has_memory() {
            return self.restore_files(saved, None).await;
        }
        if !self.fits(saved) {
            return Err(Error::Stale);
        }
        let id = new_id();
        let session = self.patiently(self.wake(&id, saved.folder())).await?;
        self.finish(id, session, true).await
    }

    pub(crate) async fn restore_files(
        &self,
        saved: &Saved,
        partner: Option<&str>,
    ) -> Result<Sandbox, Error> {
        let (id, extras) = (new_id(), self.lease(partner).await?);
        // Never from the snapshot, in which the program has started without these files.
        let session = self.patiently(self.boot(&id, extras)).await?;
        let workspace = saved.workspace();
        let limit = self.terms.patience + self.terms.limits.timeout;
        timeout(limit, files::import(&session.opener, "/", &workspace))
            .await
            .trying_to("restore files")??;
        self.finish(id, session, true).await
    }

    async fn boot(&self, id: &str, extras: Extras) -> Result<Session, Error> {
        let launched = self.launcher.clone().launch_with(id, extras).await?;
        Session::open(launched, &*self.launcher, &self.setup, self.terms.clone()).await
    }

    async fn wake(&self, id: &str, folder: &Path) -> Result<Session, Error> {
        let launched = self.restorer.clone().ok_or(Error::Stale)?.restore(id, folder).await?;
        Ok(Session::resume(launched, self.terms.clone()))
    }

    async fn finish(&self, id: String, session: Session, lasting: bool) -> Result<Sandbox, Error> {
        let control = self.patiently(session.control()).await?;
        let mut facts = Facts { id, ..self.launcher.facts() };
        session.machine.describe(&mut facts);
        self.patiently(session.machine.refresh()).await?;
        let machine = Arc::downgrade(&session.machine);
        let inside = match lasting {
            true => Inside::Server(Server::start(session, control)),
            false => Inside::Command(session, control),
        };
        Ok(Sandbox { facts, inside, machine })
    }

    async fn patiently<T>(&self, step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let patience = self.terms.patience;
        let late = |_| Error::Launch(format!("it was not ready after {patience:?}"));
        timeout(patience, step).await.map_err(late)?
    }
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
