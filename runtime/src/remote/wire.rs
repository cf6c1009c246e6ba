//! What a hub asks of a worker. Each request has a stream to itself, and what it makes lasts until
//! that stream closes. So a hub that is lost leaves nothing running.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use lazaret_gate::{Platform, PublicKey};
use lazaret_guest_protocol::{Resource, frame};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Line;
use crate::outcome::printable_within;
use crate::{ByteStream, Enforcement, Error, Limits, Mode, Tier, Usage};

pub(super) type Stream = Box<dyn ByteStream>;
/// The most of a worker's own words that the hub passes on.
const LONGEST_WORDS: usize = 2048;

#[derive(Serialize, Deserialize)]
pub(super) enum Ask {
    /// Answered with whether it is needed and, after it has been sent, with `()`.
    Tree { id: String, kind: Kind },
    /// Answered with [`Loaded`].
    Load { id: String, design: Box<Design> },
    /// Answered with the addresses of its GPUs, and then with a [`Reading`] for each `()`.
    Launch {
        id: String,
        agent: String,
        partner: Option<String>,
        hub_key: Option<PublicKey>,
        /// The tree of a saved machine.
        from: Option<String>,
    },
    /// Answered with `()`, and from then on the guest's channel. After a save, a new one.
    Channel { machine: String },
    /// Answered with `()`, and then the machine's files.
    Save { machine: String, for_clones: bool },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Kind {
    /// Kept under this name for later hubs.
    Image(String),
    Code,
    Memory,
}

/// A [`Spec`](crate::Spec) less what is the worker's to say, and less the agent's variables.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Design {
    pub(super) tier: Tier,
    pub(super) mode: Mode,
    pub(super) command: Vec<String>,
    pub(super) search_path: Option<String>,
    /// Its digest, and its tree.
    pub(super) image: Option<(String, String)>,
    pub(super) workdir: Option<String>,
    /// A tree.
    pub(super) files: Option<String>,
    pub(super) mounts: Vec<PathBuf>,
    pub(super) limits: Limits,
    pub(super) ca_certificate: String,
    pub(super) tools: Option<BTreeMap<String, String>>,
    /// Its platform, whether that is simulated, and its processor.
    pub(super) tee: Option<(Platform, bool, String)>,
    pub(super) gpus: Option<WantedGpus>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WantedGpus {
    pub(super) count: u8,
    pub(super) agent: String,
    pub(super) driver: Vec<String>,
    pub(super) devices: Vec<String>,
    pub(super) window: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Loaded {
    pub(super) code_digest: String,
    pub(super) enforcement: Enforcement,
    pub(super) landlock: bool,
    pub(super) hypervisor: Option<String>,
    pub(super) is_boundary: bool,
    pub(super) patience: Duration,
    pub(super) fingerprint: Option<String>,
}

impl Loaded {
    /// How limits are held, and whether by Landlock too. The guest is told these and obeys, so for
    /// one that `is_attested` the worker has no say.
    pub(super) fn confinement(&self, is_attested: bool) -> (Enforcement, bool) {
        if is_attested { (Enforcement::CgroupV2, true) } else { (self.enforcement, self.landlock) }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Reading {
    pub(super) usage: Usage,
    pub(super) exceeded: Option<Resource>,
}

/// An [`Error`] on its way to the hub.
#[derive(Serialize, Deserialize)]
pub(super) struct Fault {
    is_invalid: bool,
    text: String,
}

pub(super) type Answer<T> = Result<T, Fault>;

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { is_invalid: matches!(error, Error::Invalid { .. }), text: error.to_string() }
    }
}

/// A worker's words, made fit for a log.
pub(super) fn tamed(words: &str) -> String {
    printable_within(LONGEST_WORDS, words)
}

pub(super) fn lost(line: &dyn Line) -> Error {
    Error::WorkerLost(line.worker().into())
}

pub(super) async fn ask(line: &dyn Line, ask: &Ask) -> Result<Stream, Error> {
    let mut stream = line.open().await.map_err(|_| lost(line))?;
    frame::write(&mut stream, ask).await.map_err(|_| lost(line))?;
    Ok(stream)
}

pub(super) async fn answer<T: DeserializeOwned>(
    line: &dyn Line,
    stream: &mut Stream,
) -> Result<T, Error> {
    let answer: Answer<T> = frame::read(stream).await.map_err(|_| lost(line))?;
    answer.map_err(|Fault { is_invalid, text }| {
        let (problem, fix) = text.split_once('\n').unwrap_or((&text, ""));
        let (problem, fix) =
            (format!("on the worker {}: {}", line.worker(), tamed(problem)), tamed(fix));
        match is_invalid {
            true => Error::invalid(problem, fix),
            false => Error::Launch(format!("{problem}\n{fix}").trim_end().into()),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_cannot_loosen_the_confinement_inside_an_attested_guest() {
        let loose = Loaded {
            code_digest: String::new(),
            enforcement: Enforcement::CgroupV1,
            landlock: false,
            hypervisor: None,
            is_boundary: true,
            patience: Duration::ZERO,
            fingerprint: None,
        };
        assert_eq!(loose.confinement(false), (Enforcement::CgroupV1, false));
        assert_eq!(loose.confinement(true), (Enforcement::CgroupV2, true));
    }
}
