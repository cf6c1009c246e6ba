//! Tells a person which TEE this is, and what keeps it from being used.

use std::{fs, path::Path};

use serde::Serialize;

use crate::{Error, Kind, Machine, Platform, platform::REPORTS};

/// What detection found. No evidence is made for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The kind of evidence that this user can make.
    pub kind: Option<Kind>,
    /// What was found.
    pub detail: String,
    /// What to run or change, where there may be a TEE that cannot be used.
    pub fix: Option<String>,
}

impl Diagnosis {
    /// Examines `machine`.
    pub fn of(machine: &Machine) -> Self {
        Self::explain(machine, Platform::detect_on(machine))
    }

    fn explain(machine: &Machine, detected: Result<Platform, Error>) -> Self {
        let (detail, fix) = match detected {
            Ok(platform) => {
                let detail = format!("{}, through {}", platform.kind(), platform.interface());
                return Self { kind: Some(platform.kind()), detail, fix: None };
            }
            Err(Error::NoTee { .. }) => match driverless(&machine.root) {
                Some((guest, module)) => (
                    format!("this is {guest} guest, and its kernel offers no reports"),
                    Some(format!(
                        "sudo modprobe {module}\n\
                         sudo mount -t configfs none /sys/kernel/config   # Linux 6.7 or later"
                    )),
                ),
                None => ("none, so this machine can only simulate evidence".to_owned(), None),
            },
            Err(Error::Permission { path }) => {
                let fix = if path.starts_with(machine.root.join(REPORTS)) {
                    "run as root: the kernel makes each report's files for root alone".to_owned()
                } else {
                    format!("sudo setfacl -m \"u:$USER:rw\" {}", path.display())
                };
                (format!("this user may not use {}", path.display()), Some(fix))
            }
            Err(error) => {
                (error.to_string(), Some("look for the cause in `sudo dmesg`".to_owned()))
            }
        };
        Self { kind: None, detail, fix }
    }
}

/// The kernel shows what kind of guest it is even without the driver for its reports.
fn driverless(root: &Path) -> Option<(&'static str, &'static str)> {
    if root.join("sys/devices/platform/sev-guest").exists() {
        return Some(("an SEV-SNP", "sev-guest"));
    }
    let processors = fs::read_to_string(root.join("proc/cpuinfo")).ok()?;
    let tdx = processors.split_ascii_whitespace().any(|flag| flag == "tdx_guest");
    tdx.then_some(("a TDX", "tdx-guest"))
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    /// Tests may run as root, whom no file refuses.
    #[test]
    fn a_missing_permission_comes_with_its_fix() {
        let fix = |path: &str| {
            let error = Error::io(path.into(), io::ErrorKind::PermissionDenied.into());
            Diagnosis::explain(&Machine::local(), Err(error)).fix.unwrap_or_default()
        };
        assert_eq!(fix("/dev/tpmrm0"), "sudo setfacl -m \"u:$USER:rw\" /dev/tpmrm0");
        assert!(fix("/sys/kernel/config/tsm/report").starts_with("run as root"));
    }
}
