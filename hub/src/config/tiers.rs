//! `[microvm]` and `[gvisor]`: the programs behind those tiers.

use std::path::{Path, PathBuf};

use lazaret_runtime::{Gvisor, Hypervisor, Microvm};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Config;
use crate::refusal::Result;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(super) struct MicrovmConfig {
    /// Which program runs the virtual machines.
    hypervisor: Hypervisor,
    /// Firecracker's program. By default it is looked for on `PATH`.
    firecracker: Option<PathBuf>,
    /// Firecracker's jailer.
    jailer: Option<PathBuf>,
    /// QEMU's program.
    qemu: Option<PathBuf>,
    /// The folder that `lazaret image kernel` made.
    kernel: Option<PathBuf>,
    /// Run QEMU without KVM, which is no security boundary.
    emulation: bool,
    /// Refuse a Firecracker that runs without a seccomp filter.
    seccomp: Option<bool>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(super) struct GvisorConfig {
    /// gVisor's program. By default it is looked for on `PATH`.
    runsc: Option<PathBuf>,
    /// Its `--platform`.
    platform: Option<String>,
}

impl Config {
    pub(crate) fn microvm(&self) -> Microvm {
        let (mut microvm, written) = (Microvm::default(), &self.microvm);
        let program = if self.uses_qemu() { &written.qemu } else { &written.firecracker };
        microvm.hypervisor = written.hypervisor;
        microvm.program = self.program(program);
        microvm.jailer = self.program(&written.jailer);
        microvm.kernel = Some(self.kernel());
        microvm.emulation = written.emulation;
        microvm.seccomp = written.seccomp.unwrap_or(true);
        microvm
    }

    pub(crate) fn gvisor(&self) -> Gvisor {
        let mut gvisor = Gvisor::default();
        gvisor.program = self.program(&self.gvisor.runsc);
        gvisor.platform.clone_from(&self.gvisor.platform);
        gvisor
    }

    /// The folder of the microVMs' kernel.
    pub(crate) fn kernel(&self) -> PathBuf {
        let usual = || self.state_folder().join("kernel");
        self.microvm.kernel.as_ref().map_or_else(usual, |path| self.resolve(path))
    }

    pub(crate) fn state_folder(&self) -> PathBuf {
        self.resolve(Path::new(".lazaret"))
    }

    pub(super) fn microvm_qemu(&self) -> Option<PathBuf> {
        self.program(&self.microvm.qemu)
    }

    pub(super) fn program(&self, written: &Option<PathBuf>) -> Option<PathBuf> {
        written.as_ref().map(|path| self.resolve(path))
    }

    fn uses_qemu(&self) -> bool {
        self.microvm.hypervisor == Hypervisor::Qemu
    }

    pub(super) fn check_tiers(&self) -> Result<()> {
        let written = &self.microvm;
        let (needed, foreign) = match self.uses_qemu() {
            true => (
                "firecracker",
                [
                    ("firecracker", written.firecracker.is_some()),
                    ("jailer", written.jailer.is_some()),
                ],
            ),
            false => ("qemu", [("qemu", written.qemu.is_some()), ("emulation", written.emulation)]),
        };
        match foreign.into_iter().find(|(_, is_written)| *is_written) {
            Some((key, _)) => Err(self.source.mistake(
                &["microvm", key],
                format!("`{key}` applies only with `hypervisor = \"{needed}\"`"),
            )),
            None => Ok(()),
        }
    }
}
