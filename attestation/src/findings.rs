//! What a platform's verifier learns, before any policy is applied.

use serde::Serialize;

use crate::{Claims, Hex, Reason, cloud::VtpmClaims, gpu, policy::Root, reason::add_new};

/// Something that [`inspect`](crate::inspect) was given nothing to check against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unchecked {
    /// No policy named the code that may run.
    Measurement,
    /// There was no binding, so the evidence may be old or another's.
    ReportData,
    /// AMD's CRL was not given.
    Revocation,
    /// No TDX event log was given.
    EventLog,
    /// No policy named the VMPL.
    Vmpl,
    /// No policy named the cloud provider that may hold the VLEK.
    VlekProvider,
    /// No policy set a floor, and AMD's collateral does not say which firmware is too old.
    TcbFloor,
    /// Something about a GPU.
    #[serde(untagged)]
    Gpu(gpu::Unchecked),
}

/// The evidence is authentic and sound exactly when `reasons` is empty.
pub(crate) struct Findings {
    pub(crate) claims: Claims,
    /// The pinned root that the evidence was checked against.
    pub(crate) root: Root,
    pub(crate) reasons: Vec<Reason>,
    pub(crate) unchecked: Vec<Unchecked>,
    /// On Azure, what the paravisor adds to the hardware's claims.
    pub(crate) vtpm: Option<VtpmClaims>,
    pub(crate) gpus: Option<gpu::Findings>,
}

impl Findings {
    pub(crate) fn new(claims: Claims, root: Root, unchecked: Vec<Unchecked>) -> Self {
        Self { claims, root, reasons: Vec::new(), unchecked, vtpm: None, gpus: None }
    }

    /// The 64 bytes that the guest chose.
    pub(crate) fn report_data(&self) -> &Hex<64> {
        self.vtpm.as_ref().map_or_else(|| self.claims.report_data(), |vtpm| &vtpm.report_data)
    }

    pub(crate) fn simulated(&self) -> bool {
        self.root == Root::Simulated || self.gpus.as_ref().is_some_and(|gpus| gpus.simulated)
    }

    pub(crate) fn add_gpus(&mut self, gpus: gpu::Findings) {
        self.refuse(gpus.reasons.clone());
        self.unchecked.extend(gpus.unchecked.iter().copied().map(Unchecked::Gpu));
        self.gpus = Some(gpus);
    }

    /// Adds failures, keeping the first of each code.
    pub(crate) fn refuse(&mut self, reasons: impl IntoIterator<Item = Reason>) {
        add_new(&mut self.reasons, reasons);
    }
}
