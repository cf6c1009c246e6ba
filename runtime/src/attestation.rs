//! What a confidential VM must prove before it gets work, and whom the runtime asks to judge that.

use std::fmt::Debug;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use lazaret_gate::tls::Key;
use lazaret_gate::{Platform, PublicKey};
use serde_json::{Value, json};

use crate::Error;

/// How this host gives the `confidential` tier. The kernel is that of [`Microvm`](crate::Microvm).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Confidential {
    /// The hardware.
    pub platform: Platform,
    /// Have the guest stand in for that hardware. Its memory is then in clear, and its evidence is
    /// under the test root.
    pub simulated: bool,
    /// With `simulated`, have QEMU emulate the processor instead of using KVM.
    pub emulation: bool,
    /// QEMU, if not the one on `PATH`.
    pub program: Option<PathBuf>,
    /// OVMF, if not the platform's own beside QEMU.
    pub firmware: Option<PathBuf>,
    /// On SEV-SNP, QEMU's name for the guest's processor, which is measured. `EPYC-v4` by default.
    pub vcpu: String,
    /// On TDX, the socket of Intel's quote generation service.
    pub quoting: PathBuf,
    /// On TDX, the RTMR0 to expect instead of the computed one.
    pub rtmr0: Option<[u8; 48]>,
    /// How long a VM may take to attest, if not what its disks and GPUs suggest.
    pub startup: Option<Duration>,
    /// Nothing is launched without one.
    pub examiner: Option<Arc<dyn Examiner>>,
}

impl Confidential {
    /// Real hardware, with the usual programs.
    pub fn new(platform: Platform) -> Self {
        Self {
            platform,
            simulated: false,
            emulation: false,
            program: None,
            firmware: None,
            vcpu: "EPYC-v4".into(),
            quoting: "/var/run/tdx-qgs/qgs.socket".into(),
            rtmr0: None,
            startup: None,
            examiner: None,
        }
    }
}

/// The hub, as a confidential VM meets it.
pub trait Examiner: Debug + Send + Sync {
    /// Its DID.
    fn hub(&self) -> &str;

    /// The key that the next VM is to obey.
    fn key(&self) -> Arc<dyn Key>;

    /// Accepts the evidence only if it is authentic, was made for the claim's fields in the role of
    /// a guest, and satisfies [`Claim::rules`]. An error says why not.
    fn appraise<'a>(&'a self, claim: &'a Claim) -> Appraising<'a>;
}

/// What [`Examiner::appraise`] returns.
pub type Appraising<'a> = Pin<Box<dyn Future<Output = Result<Verdict, String>> + Send + 'a>>;

/// The measurements that a VM has if it booted what the hub built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reference {
    /// The launch measurement.
    Snp([u8; 48]),
    /// MRTD, and RTMR0 to RTMR2.
    Tdx([[u8; 48]; 4]),
}

impl Reference {
    /// Whose measurements they are.
    pub fn platform(&self) -> Platform {
        match self {
            Self::Snp(_) => Platform::Snp,
            Self::Tdx(_) => Platform::Tdx,
        }
    }

    /// As an entry of a policy's `measurements`.
    pub fn entry(&self) -> Value {
        let measured = "workload";
        match self {
            Self::Snp(measurement) => {
                json!({ "measurement": hex::encode(measurement), "measured": measured })
            }
            Self::Tdx(registers) => {
                let [mrtd, rtmr0, rtmr1, rtmr2] = registers.map(hex::encode);
                json!({ "mrtd": mrtd, "rtmr0": rtmr0, "rtmr1": rtmr1, "rtmr2": rtmr2, "measured": measured })
            }
        }
    }

    /// The keys of an attestation policy that accept this guest, launched for this hub's key.
    pub fn rules(&self, simulated: bool, hub_key: &PublicKey) -> Value {
        let (platform, named) = (self.platform(), hex::encode(self.platform().name_of(hub_key)));
        let (root, field) = match platform {
            Platform::Snp => ("amd", "host_data"),
            Platform::Tdx => ("intel", "mr_config_ids"),
        };
        json!({
            "roots": [if simulated { "simulated" } else { root }],
            platform.as_str(): { "measurements": [self.entry()], field: [named] },
        })
    }
}

/// A VM's evidence, and all that it must be evidence of. Only `key` and `evidence` are the VM's word.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The hub's DID.
    pub hub: String,
    /// Made for this VM.
    pub nonce: String,
    /// The sandbox's id, which is the subject.
    pub sandbox: String,
    /// The `did:key` that the channel will be encrypted to.
    pub key: String,
    /// The envelope, in JSON.
    pub evidence: Vec<u8>,
    /// The key that the launch named.
    pub hub_key: PublicKey,
    /// What was launched.
    pub reference: Reference,
    /// Whether the platform is simulated.
    pub simulated: bool,
    /// How many GPUs were passed through.
    pub gpus: usize,
}

impl Claim {
    /// What any policy for this evidence must have.
    pub fn rules(&self) -> Value {
        self.reference.rules(self.simulated, &self.hub_key)
    }
}

/// An examiner's acceptance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// How many GPUs' evidence it has accepted.
    pub gpus: usize,
    /// Whatever it wants to find again in the sandbox's [`Facts`](crate::Facts).
    pub record: Value,
}

impl Verdict {
    /// With these two fields.
    pub fn new(gpus: usize, record: Value) -> Self {
        Self { gpus, record }
    }
}

/// A claim that has been accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attested {
    /// What the VM claimed.
    pub claim: Claim,
    /// What the examiner said of it when the sandbox was handed out.
    pub verdict: Verdict,
}

impl Attested {
    pub(crate) async fn judge(examiner: &dyn Examiner, claim: Claim) -> Result<Arc<Self>, Error> {
        let verdict = examiner.appraise(&claim).await.map_err(Error::Unattested)?;
        if verdict.gpus != claim.gpus {
            return Err(Error::Unattested(format!(
                "it was given {} GPUs, and has evidence of {}",
                claim.gpus, verdict.gpus
            )));
        }
        Ok(Arc::new(Self { claim, verdict }))
    }
}

/// A measured guest, written out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Built {
    /// What its launch will measure.
    pub reference: Reference,
    /// As [`Facts::code_digest`](crate::Facts::code_digest).
    pub code_digest: String,
    /// The kernel's, with the root hash of each disk.
    pub command_line: String,
    /// What QEMU is run with, for a hub whose key is all zeros. Files are in `/machine`.
    pub arguments: Vec<String>,
}
