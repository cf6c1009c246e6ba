//! The real firmware, kernel and programs, from the tests' cache.

use std::path::PathBuf;

use lazaret_measure::Boot;
use lazaret_measure::tdx::{Acpi, without_secure_boot};
use lazaret_testkit::skip;

pub(crate) const AMD: &str = "confidential/share/ovmf/OVMF.amdsev.fd";
pub(crate) const INTEL: &str = "confidential/share/ovmf/OVMF.inteltdx.ms.fd";

fn cache() -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("lazaret")
}

/// A path in the cache, or `None` after reporting the skip.
pub(crate) fn cached(path: &str) -> Option<PathBuf> {
    let found = Some(cache().join(path)).filter(|path| path.exists());
    if found.is_none() {
        skip(&format!("{path} in the tests' cache"));
    }
    found
}

/// A program on `PATH`, or else in that folder of the cache.
pub(crate) fn program(folder: &str, name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join(name))
        .find(|path| path.exists())
        .or_else(|| cached(&format!("{folder}/{name}")))
}

#[derive(Clone)]
pub(crate) struct Files {
    pub(crate) firmware: Vec<u8>,
    pub(crate) kernel: Vec<u8>,
    pub(crate) initrd: Vec<u8>,
    pub(crate) command_line: String,
}

impl Files {
    /// That firmware with Debian's kernel.
    pub(crate) fn real(firmware: &str) -> Option<Self> {
        let kernel = std::fs::read(cached("tiers/kernel/vmlinuz")?).unwrap();
        Some(Self { kernel, ..Self::small(firmware)? })
    }

    /// That firmware with a kernel that is quick to hash: headers, and two sections of noise.
    pub(crate) fn small(firmware: &str) -> Option<Self> {
        let mut kernel: Vec<u8> = (0..0x1000_u32).map(|at| (at % 251) as u8).collect();
        kernel[..0x200].fill(0);
        let mut put = |at: usize, bytes: &[u8]| kernel[at..][..bytes.len()].copy_from_slice(bytes);
        put(0, b"MZ");
        put(0x3c, &[0x40]);
        put(0x40, b"PE\0\0\x64\x86\x02\0");
        put(0x54, &[160, 0, 0, 0, 0x0b, 0x02]);
        put(0x58 + 60, &[0, 4]);
        put(0x58 + 108, &[6]);
        put(0xf8 + 16, &[0, 4, 0, 0, 0, 4, 0, 0]);
        put(0x120 + 16, &[0, 8, 0, 0, 0, 8, 0, 0]);
        put(0x202, b"HdrS");
        Some(Self {
            firmware: std::fs::read(cached(firmware)?).unwrap(),
            kernel,
            initrd: b"an initial RAM disk".repeat(300),
            command_line: "console=ttyS0 panic=-1".into(),
        })
    }

    pub(crate) fn without_secure_boot(self) -> Self {
        Self { firmware: without_secure_boot(&self.firmware).unwrap(), ..self }
    }

    pub(crate) fn boot(&self) -> Boot<'_> {
        let Self { firmware, kernel, initrd, command_line } = self;
        Boot { firmware, kernel, initrd, command_line }
    }
}

/// Tables that stand for any machine's.
pub(crate) fn acpi() -> Acpi {
    Acpi { loader: b"loader".to_vec(), rsdp: b"rsdp".to_vec(), tables: b"tables".to_vec() }
}

/// The digests in a TDX guest's event log, by register.
pub(crate) fn logged(log: &[u8]) -> [Vec<[u8; 48]>; 3] {
    let number = |at: usize| u32::from_le_bytes(log[at..at + 4].try_into().unwrap()) as usize;
    let mut events: [Vec<_>; 3] = Default::default();
    let mut at = 32 + number(28);
    while (1..=3).contains(&number(at)) {
        events[number(at) - 1].push(log[at + 14..at + 62].try_into().unwrap());
        at += 66 + number(at + 62);
    }
    events
}
