//! The host's side of one guest's channel: the greeting, the multiplexer and the meter.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use lazaret_guest_protocol::mux::{self, Opener, Stream};
use lazaret_guest_protocol::{self as protocol, Failure, Purpose, Setup, VERSION, frame};
use tokio::io::{AsyncRead, AsyncWriteExt};

use crate::driver::{Driver, Running};
use crate::egress::Gate;
use crate::outcome::printable;
use crate::tier::{Launched, Launcher, Machine};
use crate::usage::Meter;
use crate::{Alert, ByteStream, Error, Limit, Limits, Outcome};

const FIRST_READING: Duration = Duration::from_millis(20);
const SLOWEST_READING: Duration = Duration::from_millis(500);
/// How long a guest has for its last report, when it is the host that ends the sandbox.
const LAST_REPORT: Duration = Duration::from_secs(2);

/// What every session of one agent goes by.
#[derive(Clone)]
pub(crate) struct Terms {
    pub(crate) limits: Limits,
    pub(crate) ports: Arc<[u16]>,
    /// How long a launch, or a step in saving, may take.
    pub(crate) patience: Duration,
    /// What a saved machine depends on, if the tier saves memory.
    pub(crate) fingerprint: Option<Arc<str>>,
    /// Whether only frequent readings can show the peak of its memory.
    pub(crate) sampled: bool,
}

/// A live guest. Dropping it stops the sandbox.
pub(crate) struct Session {
    pub(crate) terms: Terms,
    pub(crate) gate: Arc<Gate>,
    pub(crate) opener: Opener,
    pub(crate) meter: Arc<Meter>,
    pub(crate) machine: Arc<dyn Machine>,
    driver: Running,
}

impl Session {
    /// Sets a guest up.
    pub(crate) async fn open(
        mut launched: Launched,
        launcher: &dyn Launcher,
        setup: &Setup,
        terms: Terms,
    ) -> Result<Self, Error> {
        let Launched { channel, machine } = &mut launched;
        let lost = |error| lost(&**machine, &error);
        let mut opening = Vec::new();
        frame::append(&mut opening, &VERSION).map_err(lost)?;
        frame::append(&mut opening, setup).map_err(lost)?;
        channel.write_all(&opening).await.map_err(lost)?;
        channel.flush().await.map_err(lost)?;

        let version: u32 = frame::read(channel).await.map_err(lost)?;
        if version != VERSION {
            return Err(Error::Launch(format!(
                "its guest speaks version {version} of the protocol, and the hub version {VERSION}"
            )));
        }
        let ready: Result<(), Failure> = frame::read(channel).await.map_err(lost)?;
        if let Err(failure) = ready {
            let detail = printable(&failure.detail);
            return Err(launcher.explain(&Failure { detail, ..failure }));
        }
        Ok(Self::resume(launched, terms))
    }

    /// Takes over a guest that has been set up.
    pub(crate) fn resume(Launched { channel, machine }: Launched, terms: Terms) -> Self {
        let gate = Gate::new(terms.ports.clone());
        let (opener, driver) = multiplex(channel, gate.clone());
        Self { terms, gate, opener, meter: Meter::new(&machine), machine, driver }
    }

    /// Lets go of the channel, and of every stream on it.
    pub(crate) fn hang_up(&self) {
        self.driver.stop();
    }

    pub(crate) fn go_on(&mut self, channel: Box<dyn ByteStream>) {
        (self.opener, self.driver) = multiplex(channel, self.gate.clone());
    }

    pub(crate) async fn control(&self) -> Result<Stream, Error> {
        self.opener.open(Purpose::Control).await.map_err(|error| lost(&*self.machine, &error))
    }

    /// Has the guest do something that takes no more than its name.
    pub(crate) async fn order(&self, purpose: Purpose) -> Result<(), Error> {
        let done = async { frame::read::<()>(&mut self.opener.open(purpose).await?).await };
        done.await.map_err(|error| lost(&*self.machine, &error))
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.driver.is_finished()
    }

    /// A limit that the tier has seen the sandbox run into. It outranks whatever the guest says.
    fn exceeded(&self) -> Option<Outcome> {
        self.machine.exceeded().map(|resource| Outcome::exceeded(resource, &self.terms.limits))
    }

    /// Closes the way out, hears the guest's last report, raises any alert, and gives the outcome that
    /// counts.
    pub(crate) async fn wind_up(&self, outcome: Outcome) -> Outcome {
        use Outcome::{Exited, Forbidden, LimitExceeded, Signalled};
        self.gate.close();
        let refreshed = tokio::time::timeout(LAST_REPORT, self.machine.refresh()).await;
        if let (Ok(Err(lost)), Outcome::Fault(_)) = (refreshed, &outcome) {
            return Outcome::Fault(lost.to_string());
        }
        let measured = self.exceeded();
        // A guest reports before it tells of an end, and only a guest can tell of these.
        if !matches!(
            outcome,
            Exited(_) | Signalled(_) | Forbidden(_) | LimitExceeded(Limit::Forks(_))
        ) {
            let _ = tokio::time::timeout(LAST_REPORT, self.order(Purpose::Freeze)).await;
        }
        let alert = Alert::of(&outcome, measured.as_ref() != Some(&outcome));
        if let Some(alert) = alert.or_else(|| Alert::of(measured.as_ref()?, false)) {
            self.gate.witness.raise(alert);
        }
        measured.unwrap_or(outcome)
    }

    /// Waits until [`Self::exceeded`] has an answer.
    pub(crate) async fn watch(&self) -> Outcome {
        let mut pause = FIRST_READING;
        loop {
            tokio::time::sleep(pause).await;
            // If its worker is lost, so is its channel.
            let _ = self.machine.refresh().await;
            if self.terms.sampled {
                self.meter.read();
            }
            if let Some(outcome) = self.exceeded() {
                return outcome;
            }
            pause = SLOWEST_READING.min(pause * 5 / 4);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.gate.close();
        self.gate.witness.dismiss();
        self.meter.stop();
        self.hang_up();
    }
}

fn multiplex(channel: Box<dyn ByteStream>, gate: Arc<Gate>) -> (Opener, Running) {
    let driver = Driver::default();
    let own = driver.clone();
    let admit = move |stream| gate.admit(stream, own.clone());
    let (opener, moving) = mux::start(channel, mux::Mode::Client, admit);
    (opener, driver.spawn(moving))
}

fn lost(machine: &dyn Machine, error: &io::Error) -> Error {
    let words = format!("no answer from its guest ({error})\n{}", machine.last_words());
    Error::Launch(words.trim_end().into())
}

/// The guest's next event, or the fault that it is.
pub(crate) async fn next_event(
    control: &mut (impl AsyncRead + Unpin),
) -> Result<protocol::Event, Outcome> {
    frame::read(control).await.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => Outcome::violation(error),
        _ => Outcome::Fault("the channel to its guest broke".into()),
    })
}
