//! Where a partner's evidence comes from.

use std::path::PathBuf;

use lazaret_attester::{Binding, Evidence, gpu, simulated};

use crate::refusal::{Kind, Refusal, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Platform {
    /// This machine's SEV-SNP or TDX hardware, or its cloud's. Never falls back to a simulation
    Auto,
    /// Simulated SEV-SNP, which proves nothing and which a policy must name
    Simulated,
    /// Simulated TDX, likewise
    SimulatedTdx,
    /// As `auto`, and this machine's NVIDIA GPUs too
    AutoGpu,
    /// Simulated SEV-SNP with a simulated H100
    SimulatedGpu,
}

impl Platform {
    pub(crate) fn is_simulated(self) -> bool {
        !matches!(self, Self::Auto | Self::AutoGpu)
    }

    pub(crate) fn has_gpus(self) -> bool {
        matches!(self, Self::AutoGpu | Self::SimulatedGpu)
    }
}

#[derive(Debug)]
pub(crate) struct Attester {
    platform: Platform,
    collateral: Vec<Vec<u8>>,
}

impl Attester {
    /// `collateral` names files to send beside whatever the platform itself offers.
    pub(crate) fn new(platform: Platform, collateral: &[PathBuf]) -> Result<Self> {
        let read = |path: &PathBuf| {
            crate::text::read_bytes(path).map_err(|error| Refusal::file(path, error))
        };
        Ok(Self { platform, collateral: collateral.iter().map(read).collect::<Result<_>>()? })
    }

    /// The GPUs sign first, so that the CPU's report can cover theirs.
    pub(crate) fn evidence(&self, binding: &Binding<'_>) -> Result<Evidence> {
        let gpus = match self.platform {
            Platform::AutoGpu => {
                gpu::collect(binding).map_err(|error| Kind::Failed.refuse(error.code(), error))?
            }
            Platform::SimulatedGpu => simulated::gpu::bundle(
                &[simulated::gpu::Gpu::hopper()],
                binding,
                true,
                chrono::Utc::now(),
            )
            .map_err(|error| Kind::Failed.refuse(error.code(), error))?,
            _ => return self.of_cpu(binding.report_data()),
        };
        Ok(self
            .of_cpu(Binding { gpu_evidence: Some(&gpus), ..*binding }.report_data())?
            .with_gpus(gpus))
    }

    pub(crate) fn of_cpu(&self, report_data: [u8; 64]) -> Result<Evidence> {
        let now = chrono::Utc::now();
        let evidence = match self.platform {
            Platform::Auto | Platform::AutoGpu => {
                lazaret_attester::Platform::detect().and_then(|tee| tee.evidence(report_data))
            }
            Platform::Simulated | Platform::SimulatedGpu => {
                simulated::Platform::snp().evidence(report_data, now)
            }
            Platform::SimulatedTdx => simulated::Platform::tdx().evidence(report_data, now),
        };
        let evidence = evidence.map_err(|error| Kind::Failed.refuse(error.code(), error))?;
        Ok(evidence.with_collateral(self.collateral.clone()))
    }
}
