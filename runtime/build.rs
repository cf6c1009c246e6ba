//! Builds the guest and the gate as static executables, for the library to embed.
//!
//! That takes a second run of cargo: the guest needs its own profile and `+crt-static`, and stable
//! cargo cannot depend on an executable.

use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> Result<(), Box<dyn Error>> {
    let of_the_gate = ["../attestation/attester/src", "../attestation/measure/src"];
    for input in ["guest", "../Cargo.toml", "../Cargo.lock"].into_iter().chain(of_the_gate) {
        println!("cargo::rerun-if-changed={input}");
    }
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    let target = env::var("TARGET")?;
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let folder = build_folder(&out);

    let mut flags = OsString::from("-Ctarget-feature=+crt-static");
    // They are measured, so their bytes must not depend on where they were built.
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    for (path, name) in [(home, "/cargo"), (Some(folder.clone()), "/build")] {
        if let Some(path) = path {
            flags.push(format!("\x1f--remap-path-prefix={}={name}", path.display()));
        }
    }
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        flags.push("\x1f-Clinker=");
        flags.push(linker);
    }
    let status = Command::new(env::var_os("CARGO").ok_or("cargo did not set CARGO")?)
        .args(["build", "--manifest-path", "guest/Cargo.toml", "--profile", "guest"])
        .args(["--package", "lazaret-guest", "--package", "lazaret-gate", "--bins"])
        .args(["--target", &target])
        // Timing the processor is no source of entropy where the host sets its pace.
        .env("AWS_LC_SYS_NO_JITTER_ENTROPY", "1")
        // The outer cargo holds the lock on its own folders.
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        // Under clippy these would lint the guest, and rebuild it on each change of command.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CLIPPY_ARGS")
        .stdout(io::stderr())
        .status()?;
    if !status.success() {
        return Err("the guest did not build; it needs the C library's static form \
                    (libc6-dev on Debian and Ubuntu, glibc-static on Fedora)"
            .into());
    }
    for name in ["guest", "gate"] {
        fs::copy(folder.join(&target).join(format!("guest/lazaret-{name}")), out.join(name))?;
    }
    Ok(())
}

/// `guest-build` beside the folders of the profiles, so that they all share one build.
fn build_folder(out: &Path) -> PathBuf {
    let build = out.ancestors().take(4).find(|folder| folder.ends_with("build"));
    build.and_then(|build| build.ancestors().nth(2)).unwrap_or(out).join("guest-build")
}
