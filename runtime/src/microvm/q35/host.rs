//! What a host needs for confidential VMs, and which of it this one lacks.

use std::fs;
use std::path::{Path, PathBuf};

use lazaret_gate::Platform;

use crate::microvm::qemu;
use crate::site::find_program;
use crate::{Confidential, Error};

/// The first with TDX, which also hands its firmware the kernel as it is on disk.
const OLDEST_QEMU: (u32, u32) = (10, 1);
const INSTALL: &str =
    "Install QEMU 10.1 or later (qemu-system-x86), or name it under [confidential].";
pub(super) const SEV: &str = "/dev/sev";

fn blocked(cause: String, fix: impl Into<String>) -> Error {
    Error::Blocked { cause, fix: fix.into() }
}

/// The first two numbers in a text.
fn version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
    numbers.next().zip(numbers.next())
}

/// The program and its name.
pub(super) fn qemu(tee: &Confidential) -> Result<(PathBuf, String), Error> {
    let program = find_program("qemu-system-x86_64", tee.program.as_deref(), INSTALL)?;
    let name = qemu::name_of(&program)?;
    if version(&name).is_none_or(|version| version < OLDEST_QEMU) {
        return Err(blocked(format!("{name} is too old for confidential VMs"), INSTALL));
    }
    Ok((program, name))
}

pub(super) fn firmware(tee: &Confidential) -> Result<(PathBuf, Vec<u8>), Error> {
    let (package, name) = match tee.platform {
        Platform::Snp => ("ovmf-amdsev", "OVMF.amdsev.fd"),
        Platform::Tdx => ("ovmf-inteltdx", "OVMF.inteltdx.ms.fd"),
    };
    let path = tee.firmware.clone().unwrap_or_else(|| {
        let program = find_program("qemu-system-x86_64", tee.program.as_deref(), "").ok();
        let prefix = program.as_deref().and_then(|program| program.parent()?.parent());
        prefix.unwrap_or(Path::new("/usr")).join("share/ovmf").join(name)
    });
    let bytes = fs::read(&path).map_err(|error| {
        let fix =
            format!("Install {package}, or name the file as `firmware` under [confidential].");
        blocked(format!("the firmware {} cannot be read: {error}", path.display()), fix)
    })?;
    Ok((path, bytes))
}

/// Everything that stands in the way, each with the name of what was looked at.
pub(crate) fn lacks(tee: &Confidential) -> Vec<(&'static str, Error)> {
    let mut all = if tee.simulated { Vec::new() } else { hardware(Path::new("/"), tee) };
    all.extend(qemu(tee).err().map(|error| ("QEMU version", error)));
    all.extend(firmware(tee).err().map(|error| ("firmware", error)));
    all
}

fn hardware(root: &Path, tee: &Confidential) -> Vec<(&'static str, Error)> {
    let (title, flag, oldest, module, parameter) = match tee.platform {
        Platform::Snp => ("SEV-SNP", "sev_snp", (6, 11), "kvm_amd", "sev_snp"),
        Platform::Tdx => ("TDX", "tdx_host_platform", (6, 16), "kvm_intel", "tdx"),
    };
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let mut all = Vec::new();
    if !read("proc/cpuinfo").split_whitespace().any(|word| word == flag) {
        let fix =
            format!("Use a bare-metal host that has {title}, and turn it on in its firmware.");
        all.push(("CPU feature", blocked(format!("the processor does not show `{flag}`"), fix)));
    }
    let release = read("proc/sys/kernel/osrelease");
    if version(&release).is_none_or(|version| version < oldest) {
        let cause = format!("Linux {} cannot host {title} guests", release.trim());
        let fix = format!("Boot Linux {}.{} or later.", oldest.0, oldest.1);
        all.push(("host kernel", blocked(cause, fix)));
    } else if !read(&format!("sys/module/{module}/parameters/{parameter}")).starts_with(['Y', '1'])
    {
        let fix = format!("Boot with {module}.{parameter}=1. If it stays off, `dmesg` says why.");
        all.push(("host kernel", blocked(format!("KVM has {title} off"), fix)));
    }
    let (name, path, fix) = match tee.platform {
        Platform::Snp => ("secure processor", Path::new(SEV), "Load the `ccp` module."),
        Platform::Tdx => (
            "quoting service",
            tee.quoting.as_path(),
            "Run Intel's QGS on a Unix socket, and name it as `quoting` under [confidential].",
        ),
    };
    if !root.join(path.strip_prefix("/").unwrap_or(path)).exists() {
        all.push((name, blocked(format!("there is no {}", path.display()), fix)));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thing_that_a_host_lacks_is_named() {
        let snp = ("sev_snp", "6.11.0-9", "6.9.12", "kvm_amd/parameters/sev_snp", "dev/sev");
        let tdx = (
            "tdx_host_platform",
            "7.0.1",
            "6.15.3",
            "kvm_intel/parameters/tdx",
            "var/run/tdx-qgs/qgs.socket",
        );
        for (platform, (flag, new, old, switch, device)) in
            [(Platform::Snp, snp), (Platform::Tdx, tdx)]
        {
            let root = tempfile::tempdir().unwrap();
            let after = |path: &str, text: &str| {
                let path = root.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
                let all = hardware(root.path(), &Confidential::new(platform));
                all.into_iter().map(|(_, error)| error.to_string()).collect::<Vec<_>>()
            };
            assert_eq!(after("proc/cpuinfo", "flags : sev sev_es tdx_guest").len(), 3);
            assert_eq!(after("proc/cpuinfo", &format!("flags : {flag} sev")).len(), 2);
            assert_eq!(after(device, "").len(), 1);
            assert!(after("proc/sys/kernel/osrelease", old)[0].contains("cannot host"));
            assert!(after("proc/sys/kernel/osrelease", new)[0].starts_with("KVM has"));
            assert_eq!(after(&format!("sys/module/{switch}"), "N").len(), 1);
            assert!(after(&format!("sys/module/{switch}"), "Y").is_empty());
        }
    }
}
