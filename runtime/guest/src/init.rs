//! The life of PID 1 on every tier: greet the host, set up, then serve until the channel closes.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};

use lazaret_guest_protocol::channel::Channel;
use lazaret_guest_protocol::machine::Sealed;
use lazaret_guest_protocol::mux::{self, Stream};
use lazaret_guest_protocol::socket::Socket;
use lazaret_guest_protocol::{
    Failure, Purpose, Resource, Setup, Start, Step, VERSION, descriptors, frame,
};
use tokio::io::Interest;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::either::Either;

use crate::children::{self, Reaper};
use crate::command::{Command, Trigger};
use crate::failure::During;
use crate::layer::Inventory;
use crate::meter::{self, Counters};
use crate::network::{Network, Ports};
use crate::watch::Watch;
use crate::{confine, exec, export, gvisor, import, resolver, task, tunnel};

/// What a guest inside a virtual machine has from the machine's own first process.
#[derive(Default)]
pub(crate) struct Footing {
    /// Where each later channel arrives.
    pub(crate) channels: Option<UnixStream>,
    pub(crate) counters: Option<Counters>,
    /// Under gVisor instead, where loopback is set up already.
    pub(crate) gvisor: Option<gvisor::Meter>,
    pub(crate) sealed: Option<Sealed>,
    /// On the host's own kernel instead, where the channel is one of its sockets.
    pub(crate) is_on_the_host: bool,
}

/// What the guest's parts share.
pub(crate) struct Guest {
    pub(crate) setup: Setup,
    pub(crate) ports: Ports,
    pub(crate) reaper: Reaper,
    pub(crate) watch: Watch,
    /// A writable root as it was at first.
    pub(crate) inventory: Inventory,
    counters: Option<Counters>,
    gvisor: Option<gvisor::Meter>,
    sealed: bool,
    trigger: Mutex<Option<Trigger>>,
    controls: mpsc::Sender<Stream>,
}

/// `root` is how the tier fared in making the root folder.
pub(crate) fn live(
    channel: OwnedFd,
    root: Result<(), Failure>,
    footing: Footing,
) -> io::Result<()> {
    let channel = File::from(channel);
    let version: u32 = frame::read_blocking(&channel)?;
    if version != VERSION {
        return frame::write_blocking(&channel, &VERSION);
    }
    let setup: Setup = frame::read_blocking(&channel)?;
    let prepared = root.and_then(|()| prepare(&setup, &footing));
    frame::write_blocking(&channel, &VERSION)?;
    frame::write_blocking(&channel, &prepared.as_ref().map(|_| ()))?;
    let Ok((network, inventory, watch, Command { pid, trigger, pipes })) = prepared else {
        // In a machine, leaving first could turn it off before the answer is out.
        return io::copy(&mut &channel, &mut io::sink()).map(drop);
    };

    let (controls, control_streams) = mpsc::channel(1);
    let (ports, counters, trigger) = (network.ports, footing.counters, Mutex::new(Some(trigger)));
    let (reaper, gvisor, sealed) = (Reaper::default(), footing.gvisor, footing.sealed.is_some());
    let guest = Arc::new(Guest {
        setup,
        ports,
        reaper,
        watch,
        inventory,
        counters,
        gvisor,
        sealed,
        trigger,
        controls,
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let exiting = guest.reaper.watch(pid);
        let changes = signal(SignalKind::child())?;
        tokio::select! {
            biased;
            () = guest.reaper.run(changes, &guest.watch) => Ok(()),
            failed = task::run(&guest, control_streams, pipes, exiting) => failed,
            closed = serve(&guest, channel.into(), footing.channels, footing.is_on_the_host, network) => closed,
            () = guest.watch.run() => Ok(()),
        }
    })
}

fn prepare(
    setup: &Setup,
    footing: &Footing,
) -> Result<(Network, Inventory, Watch, Command), Failure> {
    let asked = || Sealed { command: setup.command.clone(), folder: setup.folder.clone() };
    if footing.sealed.as_ref().is_some_and(|measured| *measured != asked()) {
        return Err(io::Error::other("it is not the measured one"))
            .during(Step::Command, "run the command");
    }
    if footing.gvisor.is_none() {
        crate::network::configure().during(Step::Network, "set up loopback")?;
    }
    let network = Network::open(setup)?;
    confine::guest(setup, footing.gvisor.is_some())?;
    let inventory = setup.writable_root.then(Inventory::take).transpose();
    let inventory = inventory.during(Step::Root, "list the root folder")?.unwrap_or_default();
    let watch = Watch::new(setup, footing.gvisor.is_some() || footing.counters.is_some());
    let command = || Command::prepare(&setup.command, setup, network.ports, &watch);
    let command = match command() {
        // Yama, or a container's own filter, may forbid it.
        Err(Failure { step: Step::Trace, .. }) if footing.gvisor.is_none() => {
            watch.fall_back_to_sampling();
            command()
        }
        prepared => prepared,
    }?;
    Ok((network, inventory, watch, command))
}

/// Returns when a channel has closed and no other can come.
async fn serve(
    guest: &Arc<Guest>,
    mut channel: OwnedFd,
    later: Option<UnixStream>,
    is_on_the_host: bool,
    network: Network,
) -> io::Result<()> {
    let current = &guest.watch.opener;
    tokio::spawn(resolver::serve(network.resolver));
    tunnel::serve_egress(network.listeners, &current.subscribe())?;
    let later = later.map(|socket| {
        socket.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(socket)
    });
    let later = later.transpose()?;
    loop {
        let stream = match is_on_the_host {
            true => Either::Left(Socket::new(channel.into())?),
            false => Either::Right(Channel::new(channel)?),
        };
        let own = guest.clone();
        let (opener, driver) = mux::start(stream, mux::Mode::Server, move |stream| {
            tokio::spawn(own.clone().route(stream));
        });
        // In a task: before the runtime turns to its main future, it asks the kernel for events.
        let mut driving = JoinSet::new();
        driving.spawn(driver);
        current.send_replace(Some(opener));
        let Some(later) = &later else {
            driving.join_next().await;
            return Ok(());
        };
        let closed = async {
            driving.join_next().await;
            std::future::pending().await
        };
        let next = tokio::select! {
            never = closed => never,
            next = later.async_io(Interest::READABLE, || descriptors::receive(later)) => next?,
        };
        channel = next.into_iter().next().ok_or(io::ErrorKind::InvalidData)?;
        // The machine has the right time and fresh entropy by now.
        guest.watch.thaw();
    }
}

impl Guest {
    pub(crate) fn start(&self, traceparent: &str) {
        if let Some(trigger) = self.trigger.lock().unwrap_or_else(PoisonError::into_inner).take() {
            trigger.pull(traceparent);
            self.watch.start();
        }
    }

    pub(crate) fn start_if_early(&self) {
        if self.setup.start != Start::OnRequest {
            self.start("");
        }
    }

    pub(crate) fn exceeded(&self) -> Option<Resource> {
        match &self.gvisor {
            Some(meter) => meter.exceeded(),
            None => meter::exceeded(&self.setup, self.counters.as_ref()),
        }
    }

    async fn route(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        match frame::read(&mut stream).await? {
            Purpose::Control => return self.controls.send(stream).await.or(Ok(())),
            Purpose::Server => {
                return tunnel::to_server(stream, self.ports.server, &self.watch).await;
            }
            Purpose::Exec | Purpose::Import if self.sealed => return Ok(()),
            // A setup's result is what it changed.
            Purpose::Export if self.sealed && !self.setup.writable_root => return Ok(()),
            Purpose::Exec => return exec::run(&self, stream).await,
            Purpose::Export => return export::run(&self.inventory, stream).await,
            Purpose::Import => return import::run(&self.watch, stream).await,
            Purpose::Proxy | Purpose::Port(_) | Purpose::Activity => return Ok(()),
            Purpose::Settle => self.settle().await,
            Purpose::Freeze => {
                self.watch.freeze();
                self.watch.report().await;
            }
            Purpose::Thaw => self.watch.thaw(),
        }
        frame::write(&mut stream, &()).await
    }

    async fn settle(&self) {
        self.start_if_early();
        if self.setup.start == Start::Server {
            tunnel::dial(self.ports.server).await;
        }
        children::come_to_rest().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_guest_runs_only_the_measured_command_in_its_folder() {
        let measured = Sealed { command: vec!["agent".into()], folder: "/agent".into() };
        let footing = Footing { sealed: Some(measured), ..Footing::default() };
        for (program, folder) in [("other", "/agent"), ("agent", "/tmp")] {
            let setup = Setup {
                command: vec![program.into()],
                folder: folder.into(),
                env: Vec::new(),
                start: Start::OnRequest,
                writable_root: false,
                egress_ports: Vec::new(),
                disk: 0,
                stderr: 0,
                sampled: None,
                landlock: false,
                forks: 1,
            };
            let failure = prepare(&setup, &footing).map(drop).unwrap_err();
            assert!(failure.detail.contains("not the measured one"), "{}", failure.detail);
        }
    }
}
