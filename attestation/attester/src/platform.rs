//! Finds out which TEE this is, and asks it for evidence.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    Error, Evidence, Kind, azure::Paravisor, confidential_space::Launcher, sev_guest::SevGuest,
    tsm::Tsm,
};

pub(crate) const REPORTS: &str = "sys/kernel/config/tsm/report";

/// Where to look for a TEE.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The folder that holds `dev`, `proc`, `run` and `sys`.
    pub root: PathBuf,
    /// Azure's instance metadata service. Only [`Platform::evidence`] dials it, and only on Azure.
    pub metadata: SocketAddr,
    /// How long to wait for a cloud's service, or for the paravisor's new report.
    pub patience: Duration,
}

impl Machine {
    /// The machine that this process runs on.
    pub fn local() -> Self {
        Self {
            root: PathBuf::from("/"),
            metadata: (Ipv4Addr::new(169, 254, 169, 254), 80).into(),
            patience: Duration::from_secs(30),
        }
    }
}

/// The TEE that this process runs in. It never falls back to simulation.
#[derive(Debug)]
pub struct Platform(Source);

#[derive(Debug)]
enum Source {
    Tsm(Tsm),
    SevGuest(SevGuest),
    Azure(Paravisor),
    ConfidentialSpace(Launcher),
}

impl Platform {
    /// Finds the TEE, or says why there is none. It looks only at files and devices.
    pub fn detect() -> Result<Self, Error> {
        Self::detect_on(&Machine::local())
    }

    /// As [`detect`](Self::detect), with other paths and addresses.
    pub fn detect_on(machine: &Machine) -> Result<Self, Error> {
        // The clouds come first: their evidence covers more than a bare report from the same VM.
        if let Some(launcher) = Launcher::find(machine)? {
            return Ok(Self(Source::ConfidentialSpace(launcher)));
        }
        if let Some(paravisor) = Paravisor::find(machine)? {
            return Ok(Self(Source::Azure(paravisor)));
        }
        // The device is older than configfs's reports, and easier to give to a user or container.
        Self::detect_in(&machine.root.join(REPORTS)).or_else(|error| {
            SevGuest::find(machine)?.map(|device| Self(Source::SevGuest(device))).ok_or(error)
        })
    }

    /// Looks only at configfs's `tsm/report` folder, here at `reports`. The entry that this makes
    /// is removed when the platform is dropped.
    pub fn detect_in(reports: &Path) -> Result<Self, Error> {
        Tsm::create(reports).map(|tsm| Self(Source::Tsm(tsm)))
    }

    /// Uses an existing report entry, such as one that root made and gave to this user.
    pub fn from_entry(entry: impl Into<PathBuf>) -> Result<Self, Error> {
        Tsm::from_entry(entry.into()).map(|tsm| Self(Source::Tsm(tsm)))
    }

    /// The kind of evidence that this TEE makes.
    pub fn kind(&self) -> Kind {
        match &self.0 {
            Source::Tsm(tsm) => tsm.kind(),
            Source::SevGuest(_) => Kind::SevSnp,
            Source::Azure(paravisor) => paravisor.kind(),
            Source::ConfidentialSpace(_) => Kind::ConfidentialSpace,
        }
    }

    pub(crate) fn interface(&self) -> &'static str {
        match &self.0 {
            Source::Tsm(_) => "the kernel's TSM reports",
            Source::SevGuest(_) => "/dev/sev-guest",
            Source::Azure(_) => "Azure's vTPM",
            Source::ConfidentialSpace(_) => "the launcher's socket",
        }
    }

    /// Has the TEE sign `report_data`. This blocks, for seconds where a quoting service or a cloud
    /// takes part. On SEV-SNP the certificates that the host offers come along.
    pub fn evidence(&self, report_data: [u8; 64]) -> Result<Evidence, Error> {
        match &self.0 {
            Source::Tsm(tsm) => tsm.evidence(report_data),
            Source::SevGuest(device) => device.evidence(&report_data),
            Source::Azure(paravisor) => paravisor.evidence(&report_data),
            Source::ConfidentialSpace(launcher) => launcher.evidence(&report_data),
        }
    }
}
