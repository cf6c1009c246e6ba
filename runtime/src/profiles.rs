//! The shipped security profiles, built in so that they can be printed without a checkout.

use std::path::Path;

const APPARMOR: &str = include_str!("../../deploy/apparmor/lazaret");
const APPARMOR_BINARY: &str = "/usr/{,local/}bin/lazaret";

/// An AppArmor profile that lets the executable at `binary` create user namespaces.
pub fn apparmor_profile(binary: &Path) -> String {
    // AppArmor attaches a profile by the path that links lead to, and reads it as a pattern.
    let binary = binary.canonicalize().unwrap_or_else(|_| binary.to_owned());
    let mut pattern = String::new();
    for &byte in binary.as_os_str().as_encoded_bytes() {
        if byte.is_ascii_alphanumeric() || b"/._-+ ".contains(&byte) {
            pattern.push(byte.into());
        } else {
            pattern.push_str(&format!("\\{byte:03o}"));
        }
    }
    APPARMOR.replace(APPARMOR_BINARY, &pattern)
}

/// A seccomp profile, in the JSON of Docker and Podman, under which a container can run the hub.
pub fn seccomp_profile() -> &'static str {
    include_str!("../../deploy/seccomp/lazaret.json")
}
