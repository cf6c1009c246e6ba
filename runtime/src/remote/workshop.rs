//! A worker's side of one hub's connection.

use std::collections::HashMap;
use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use lazaret_guest_protocol::frame;
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use super::wire::{Answer, Ask, Design, Fault, Kind, Loaded, Reading, Stream};
use super::{Host, tree};
use crate::error::Context;
use crate::site::Site;
use crate::snapshots::{Shelved, Snapshot};
use crate::tier::{Extras, Launched, Launcher, Machine};
use crate::{ByteStream, Confidential, Error, Gpus, Root, Spec};

/// What one hub has had a worker make. Each thing goes with the stream that asked for it.
pub struct Workshop {
    site: Arc<Site>,
    host: Host,
    trees: Table<PathBuf>,
    agents: Table<(Arc<dyn Launcher>, Option<Gpus>)>,
    machines: Table<Arc<Running>>,
}

struct Running {
    machine: Arc<dyn Machine>,
    /// Its first channel, until the hub takes that.
    channel: Mutex<Option<Stream>>,
    /// Ends the relay of its present channel.
    relaying: Mutex<CancellationToken>,
}

struct Table<T>(Mutex<HashMap<String, T>>);

/// Takes its row out when dropped.
struct Entered<'a, T>(&'a Table<T>, String);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: Clone> Table<T> {
    fn enter(&self, id: String, value: T) -> Entered<'_, T> {
        lock(&self.0).insert(id.clone(), value);
        Entered(self, id)
    }

    fn get(&self, id: &str) -> Result<T, Error> {
        lock(&self.0)
            .get(id)
            .cloned()
            .ok_or_else(|| Error::Launch("it has just been let go".into()))
    }
}

impl<T> Drop for Entered<'_, T> {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&self.1);
    }
}

async fn reply<T: Serialize>(stream: &mut Stream, answer: Result<T, Error>) -> io::Result<()> {
    frame::write(stream, &Answer::<T>::from(answer.map_err(Fault::from))).await
}

/// Tells the hub of a failure, and gives up on the request.
async fn or_refuse<T>(stream: &mut Stream, outcome: Result<T, Error>) -> io::Result<T> {
    match outcome {
        Ok(value) => Ok(value),
        Err(error) => {
            reply::<()>(stream, Err(error)).await?;
            stream.shutdown().await?;
            Err(io::ErrorKind::Other.into())
        }
    }
}

async fn closed(stream: &mut Stream) -> io::Result<()> {
    tokio::io::copy(stream, &mut tokio::io::sink()).await.map(drop)
}

impl Workshop {
    pub(crate) fn new(site: Arc<Site>, host: Host) -> Self {
        let (trees, agents, machines) = Default::default();
        Self { site, host, trees: Table(trees), agents: Table(agents), machines: Table(machines) }
    }

    /// Serves the one request on a stream, until the hub closes that.
    pub async fn serve(&self, mut stream: Box<dyn ByteStream>) -> io::Result<()> {
        match frame::read_opening(&mut stream).await? {
            Ask::Tree { id, kind } => self.receive(stream, id, kind).await,
            Ask::Load { id, design } => {
                let loaded = self.load(*design).await;
                let (agent, loaded) = or_refuse(&mut stream, loaded).await?;
                let _entered = self.agents.enter(id, agent);
                reply(&mut stream, Ok(loaded)).await?;
                closed(&mut stream).await
            }
            Ask::Launch { id, agent, partner, hub_key, from } => {
                let extras = Extras { lease: None, partner, hub_key };
                let launched = tokio::select! {
                    launched = self.launch(&id, &agent, extras, from) => launched,
                    ended = closed(&mut stream) => return ended,
                };
                let (Launched { channel, machine }, gpus) =
                    or_refuse(&mut stream, launched).await?;
                let (channel, relaying) = (Some(channel).into(), Mutex::default());
                let running = Arc::new(Running { machine, channel, relaying });
                let _entered = self.machines.enter(id, running.clone());
                reply(&mut stream, Ok(gpus)).await?;
                while frame::read::<()>(&mut stream).await.is_ok() {
                    let (usage, exceeded) = (running.machine.usage(), running.machine.exceeded());
                    frame::write(&mut stream, &Reading { usage, exceeded }).await?;
                }
                Ok(())
            }
            Ask::Channel { machine } => {
                let channel = self.channel(&machine).await;
                let (mut channel, relaying) = or_refuse(&mut stream, channel).await?;
                reply(&mut stream, Ok(())).await?;
                let relay = tokio::io::copy_bidirectional_with_sizes(
                    &mut stream,
                    &mut channel,
                    1 << 15,
                    1 << 15,
                );
                relaying.run_until_cancelled(relay).await.transpose().map(drop)
            }
            Ask::Save { machine, for_clones } => {
                let saved = self.save(&machine, for_clones).await;
                let folder = or_refuse(&mut stream, saved).await?;
                reply(&mut stream, Ok(())).await?;
                let sent = tree::write(stream, folder.path().into(), &[]).await;
                closed(&mut sent.map_err(io::Error::other)?).await
            }
        }
    }

    async fn receive(&self, mut stream: Stream, id: String, kind: Kind) -> io::Result<()> {
        let Kind::Image(name) = kind else {
            // No sandbox is given anything from the state folder, so code lies outside it.
            let is_code = matches!(kind, Kind::Code);
            let parent = if is_code { std::env::temp_dir() } else { self.site.folder.clone() };
            let folder = or_refuse(&mut stream, private_folder(&parent)).await?;
            let stream = take(stream, folder.path().join("tree"), false).await?;
            return self.hold_tree(stream, id, folder.path().join("tree"), ()).await;
        };
        // It becomes part of a path.
        let name = hex::encode(hex::decode(name).map_err(io::Error::other)?);
        let found = Snapshot::find(self.site.state_dir.join("received"), name.into()).await;
        match or_refuse(&mut stream, found).await? {
            Shelved::Ready(image) => self.hold_tree(stream, id, image.folder().into(), false).await,
            Shelved::Missing(draft) => {
                let mut stream = take(stream, draft.folder().join("tree"), true).await?;
                let image = or_refuse(&mut stream, draft.publish().await).await?;
                self.hold_tree(stream, id, image.folder().into(), ()).await
            }
        }
    }

    async fn hold_tree(
        &self,
        mut stream: Stream,
        id: String,
        place: PathBuf,
        answer: impl Serialize,
    ) -> io::Result<()> {
        let _entered = self.trees.enter(id, place);
        reply(&mut stream, Ok(answer)).await?;
        closed(&mut stream).await
    }

    fn spec_of(&self, design: Design) -> Result<Spec, Error> {
        let (mut spec, host) = (Spec::new(design.command), self.host.clone());
        (spec.tier, spec.mode, spec.limits) = (design.tier, design.mode, design.limits);
        (spec.workdir, spec.mounts, spec.tools) = (design.workdir, design.mounts, design.tools);
        (spec.microvm, spec.gvisor, spec.hidden) = (host.microvm, host.gvisor, host.hidden);
        (spec.ca_certificate, spec.is_relayed) = (design.ca_certificate, true);
        spec.env.extend(design.search_path.map(|path| ("PATH".into(), path)));
        spec.files = design.files.map(|tree| self.trees.get(&tree)).transpose()?;
        if let Some((digest, tree)) = design.image {
            let folder = self.trees.get(&tree)?;
            spec.image = Some(Root::new(digest, folder.join("tree"), folder.join("disk")));
        }
        spec.confidential = design.tee.and_then(|(platform, simulated, vcpu)| {
            let own = host
                .confidential
                .filter(|own| (own.platform, own.simulated) == (platform, simulated));
            own.map(|own| Confidential { vcpu, ..own })
        });
        spec.gpus = design.gpus.map(|wanted| Gpus {
            devices: wanted.devices,
            window: wanted.window,
            program: host.gpus_program,
            ..Gpus::new(wanted.count, host.gpus, &wanted.agent, wanted.driver)
        });
        spec.validate().map(|()| spec)
    }

    async fn load(
        &self,
        design: Design,
    ) -> Result<((Arc<dyn Launcher>, Option<Gpus>), Loaded), Error> {
        let (spec, site) = (self.spec_of(design)?, self.site.clone());
        let gpus = spec.gpus.clone();
        let launcher = tokio::task::spawn_blocking(move || site.launcher(&spec));
        let launcher = launcher.await.trying_to("prepare an agent")??;
        let facts = launcher.facts();
        let loaded = Loaded {
            code_digest: facts.code_digest,
            enforcement: facts.enforcement,
            landlock: facts.landlock,
            hypervisor: facts.hypervisor,
            is_boundary: facts.no_boundary.is_none(),
            patience: launcher.patience()
                + gpus.as_ref().map_or(Duration::ZERO, |_| self.host.gpus_wait),
            fingerprint: launcher.clone().restorer().map(|it| it.fingerprint().into()),
        };
        Ok(((launcher, gpus), loaded))
    }

    async fn launch(
        &self,
        id: &str,
        agent: &str,
        mut extras: Extras,
        from: Option<String>,
    ) -> Result<(Launched, Vec<String>), Error> {
        let (launcher, gpus) = self.agents.get(agent)?;
        // It names a cgroup and a folder.
        let id = uuid::Uuid::try_parse(id).map_err(|error| Error::Launch(error.to_string()))?;
        let (id, mut facts) = (id.simple().to_string(), launcher.facts());
        if let Some(gpus) = gpus {
            extras.lease = Some(gpus.lease(extras.partner.as_deref()).await?);
        }
        let launched = match from {
            Some(tree) => {
                launcher.restorer().ok_or(Error::Stale)?.restore(&id, &self.trees.get(&tree)?)
            }
            None => launcher.launch_with(&id, extras),
        };
        let launched = launched.await?;
        launched.machine.describe(&mut facts);
        Ok((launched, facts.gpus))
    }

    async fn channel(&self, machine: &str) -> Result<(Stream, CancellationToken), Error> {
        let running = self.machines.get(machine)?;
        let first = lock(&running.channel).take();
        let channel = match first {
            Some(channel) => channel,
            None => running.machine.memory().ok_or(Error::Stale)?.reconnect().await?,
        };
        Ok((channel, lock(&running.relaying).clone()))
    }

    async fn save(&self, machine: &str, for_clones: bool) -> Result<tempfile::TempDir, Error> {
        let (running, folder) = (self.machines.get(machine)?, private_folder(&self.site.folder)?);
        std::mem::take(&mut *lock(&running.relaying)).cancel();
        running.machine.memory().ok_or(Error::Stale)?.save(folder.path(), for_clones).await?;
        Ok(folder)
    }
}

fn private_folder(parent: &std::path::Path) -> Result<tempfile::TempDir, Error> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder =
        tempfile::Builder::new().prefix("lazaret-").permissions(private).tempdir_in(parent);
    folder.trying_to(format_args!("make a folder in {}", parent.display()))
}

/// Asks for a tree and unpacks it. One that `lasts` is on disk before it is used.
async fn take(mut stream: Stream, place: PathBuf, lasts: bool) -> io::Result<Stream> {
    reply(&mut stream, Ok(true)).await?;
    let unpack = move |from: &mut dyn io::Read| {
        tree::unpack(from, &place)?;
        if lasts {
            rustix::fs::syncfs(std::fs::File::open(&place)?)?;
        }
        Ok(())
    };
    let (mut stream, unpacked) = tree::read(stream, unpack).await.map_err(io::Error::other)?;
    or_refuse(&mut stream, unpacked).await.map(|()| stream)
}

impl fmt::Debug for Workshop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workshop").finish_non_exhaustive()
    }
}
