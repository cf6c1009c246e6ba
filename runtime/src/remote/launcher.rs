//! The hub's side of one agent on one worker.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use lazaret_guest_protocol::Failure;

use super::machine::{Distant, channel};
use super::tree::{self, Sent};
use super::wire::{self, Ask, Kind, Loaded, Stream, tamed};
use super::{Line, Portable};
use crate::saved;
use crate::tier::{Extras, Launched, Launcher, Launching, Machine, Restorer};
use crate::{Error, Facts};

/// A worker says how long a launch may take, and must not be able to hold a task for ever.
const LONGEST_PATIENCE: Duration = Duration::from_hours(1);
const MOST_GPUS: usize = 8;

pub(super) struct Remote {
    pub(super) line: Arc<dyn Line>,
    pub(super) agent: Arc<Portable>,
    id: String,
    facts: Facts,
    patience: Duration,
    fingerprint: Option<String>,
    /// The pool's snapshot, which is sent once.
    snapshot: tokio::sync::Mutex<Option<Arc<Sent>>>,
    _loaded: (Mutex<Stream>, Option<Sent>),
}

impl Remote {
    pub(super) async fn load(agent: Arc<Portable>, line: Arc<dyn Line>) -> Result<Self, Error> {
        let (spec, id) = (&agent.spec, uuid::Uuid::new_v4().simple().to_string());
        let (mut image, mut files) = (None, None);
        if let Some(root) = &spec.image {
            let name = hex::encode(digest(&SHA256, identity(root).as_bytes()));
            image = Some(tree::send(&*line, Kind::Image(name), &root.tree, &[]).await?);
        }
        if spec.files.is_some() {
            files =
                Some(tree::send(&*line, Kind::Code, &agent.code.own().join("agent"), &[]).await?);
        }
        let [image_id, files_id] =
            [&image, &files].map(|sent| sent.as_ref().map(|it| it.id.as_str()));
        let design = agent.design(image_id, files_id).into();
        let mut stream = wire::ask(&*line, &Ask::Load { id: id.clone(), design }).await?;
        let loaded: Loaded = wire::answer(&*line, &mut stream).await?;
        let (enforcement, landlock) = loaded.confinement(agent.guard.is_some());
        let facts = Facts {
            hypervisor: loaded.hypervisor.as_deref().map(tamed),
            no_boundary: (!loaded.is_boundary)
                .then_some("software emulation, or no seccomp filter"),
            worker: Some(line.worker().into()),
            ..agent.code.facts(spec, enforcement, landlock)
        };
        if loaded.code_digest != facts.code_digest {
            let advice =
                "has other code for the agent than it was sent; run the same Lazaret on both";
            return Err(Error::Launch(format!("the worker {} {advice}", line.worker())));
        }
        // With its name, so that no worker is ever given a machine that another has saved.
        let fingerprint = loaded.fingerprint.filter(|_| agent.saves_memory());
        Ok(Self {
            fingerprint: fingerprint.map(|theirs| format!("{} {theirs}", line.worker())),
            patience: loaded.patience.min(LONGEST_PATIENCE),
            snapshot: Default::default(),
            _loaded: (stream.into(), image),
            line,
            agent,
            id,
            facts,
        })
    }

    async fn start(
        self: Arc<Self>,
        id: String,
        partner: Option<String>,
        from: Option<Arc<Sent>>,
    ) -> Result<Launched, Error> {
        let (line, guard) = (&*self.line, self.agent.guard.as_ref());
        let key = guard.map(|guard| guard.examiner.key());
        let launch = Ask::Launch {
            id: id.clone(),
            agent: self.id.clone(),
            partner,
            hub_key: key.as_ref().map(|key| key.public()),
            from: from.as_ref().map(|sent| sent.id.clone()),
        };
        let mut control = wire::ask(line, &launch).await?;
        let gpus: Vec<String> = wire::answer(line, &mut control).await?;
        let gpus = gpus.iter().take(MOST_GPUS).map(|address| tamed(address)).collect();
        let (port, mut attested) = (channel(line, &id).await?, None);
        let channel = match guard.zip(key) {
            None => port,
            Some((guard, key)) => {
                let (channel, proof) = guard.admit(port, &id, key).await?;
                attested = Some(proof);
                channel
            }
        };
        let machine = Distant::new(self.clone(), id, control, gpus, attested);
        machine.hold(Box::new(from));
        Ok(Launched { channel, machine: Arc::new(machine) })
    }

    async fn wake(self: Arc<Self>, id: String, folder: PathBuf) -> Result<Launched, Error> {
        let send = tree::send(&*self.line, Kind::Memory, &folder, saved::OWN_FILES);
        if !folder.starts_with(self.shelf()) {
            let sent = send.await?.into();
            return self.clone().start(id, None, Some(sent)).await;
        }
        let sent = match &mut *self.snapshot.lock().await {
            Some(sent) => sent.clone(),
            unsent => unsent.insert(send.await?.into()).clone(),
        };
        let started = self.clone().start(id, None, Some(sent)).await;
        if started.is_err() {
            // It may be made anew, under the same name.
            self.snapshot.lock().await.take();
        }
        started
    }
}

/// Two hubs may have unpacked one image at different times, which its disk would show.
fn identity(root: &crate::Root) -> String {
    let made = root.tree.metadata().and_then(|folder| folder.modified()).ok();
    format!("{} {made:?}", root.digest)
}

impl Launcher for Remote {
    fn facts(&self) -> Facts {
        self.facts.clone()
    }

    fn launch(self: Arc<Self>, id: &str) -> Launching {
        self.launch_with(id, Extras::default())
    }

    fn launch_with(self: Arc<Self>, id: &str, extras: Extras) -> Launching {
        Box::pin(self.start(id.into(), extras.partner, None))
    }

    fn explain(&self, failure: &Failure) -> Error {
        Error::Launch(format!("on the worker {}, {}", self.line.worker(), failure.detail))
    }

    fn patience(&self) -> Duration {
        self.patience
    }

    fn restorer(self: Arc<Self>) -> Option<Arc<dyn Restorer>> {
        self.fingerprint.is_some().then_some(self)
    }
}

impl Restorer for Remote {
    fn fingerprint(&self) -> &str {
        self.fingerprint.as_deref().unwrap_or_default()
    }

    fn shelf(&self) -> PathBuf {
        self.agent.site.state_dir.join("snapshots")
    }

    fn restore(self: Arc<Self>, id: &str, folder: &Path) -> Launching {
        Box::pin(self.wake(id.into(), folder.into()))
    }
}
