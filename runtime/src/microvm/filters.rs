//! Whether a Firecracker is confined by seccomp.
//!
//! Debug builds and builds for glibc install filters too, but ones that allow everything, and the
//! kernel shows a filter only to a debugger. So the filters are read from the executable, which
//! holds them as plain BPF.

use std::fs;
use std::path::Path;

use crate::Error;
use crate::error::Context;

const LOAD: u16 = 0x20;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_ABOVE: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
/// Where `seccomp_data` has them.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const X86_64: u32 = 0xc000_003e;
const EXECVE: u32 = 59;

/// Checks that it has filters, and that none would let it run another program.
pub(super) fn check_built_in(program: &Path) -> Result<(), Error> {
    let bytes = fs::read(program).trying_to(format_args!("read {}", program.display()))?;
    if are_strict(&bytes) { Ok(()) } else { Err(unconfined()) }
}

/// Its API thread installs its filter before it answers.
pub(super) fn check_installed(pid: i32) -> Result<(), Error> {
    let filters = |task: &Path| {
        let status = fs::read_to_string(task.join("status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("Seccomp_filters:")?.trim().parse::<u32>().ok())
    };
    let inherited = filters(Path::new("/proc/self"));
    let mut tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    if tasks.any(|task| filters(&task.path()) > inherited) { Ok(()) } else { Err(unconfined()) }
}

fn unconfined() -> Error {
    Error::Blocked {
        cause: "this Firecracker has no seccomp filter that confines it, like builds for glibc and debug builds".into(),
        fix: "Use a build from Firecracker's releases. For tests only, set seccomp = false under [microvm].".into(),
    }
}

fn are_strict(executable: &[u8]) -> bool {
    // Every filter opens by loading the architecture and comparing it.
    let opens = |bytes: &[u8]| {
        matches!(bytes, [0x20, 0, 0, 0, 4, 0, 0, 0, 0x15, 0, _, _, 0x3e, 0, 0, 0xc0])
    };
    let starts = executable.windows(16).enumerate().filter(|(_, bytes)| opens(bytes));
    let verdicts: Vec<_> =
        starts.map(|(start, _)| verdict_on_execve(executable.get(start..)?)).collect();
    let refusals = [
        libc::SECCOMP_RET_KILL_PROCESS,
        libc::SECCOMP_RET_KILL_THREAD,
        libc::SECCOMP_RET_TRAP,
        libc::SECCOMP_RET_ERRNO,
    ];
    let refuses = |verdict: u32| refusals.contains(&(verdict & libc::SECCOMP_RET_ACTION_FULL));
    !verdicts.is_empty() && verdicts.into_iter().all(|verdict| verdict.is_some_and(refuses))
}

/// `None` if the answer depends on more than the call's number.
fn verdict_on_execve(filter: &[u8]) -> Option<u32> {
    let (mut instructions, mut loaded, mut skip) = (filter.as_chunks::<8>().0.iter(), 0, 0);
    loop {
        let [low, high, yes, no, value @ ..] = *instructions.nth(skip)?;
        let (value, branch) =
            (u32::from_le_bytes(value), |holds| if holds { yes } else { no }.into());
        (loaded, skip) = match (u16::from_le_bytes([low, high]), value) {
            (LOAD, NUMBER) => (EXECVE, 0),
            (LOAD, ARCHITECTURE) => (X86_64, 0),
            (JUMP, _) => (loaded, value as usize),
            (IF_EQUAL, _) => (loaded, branch(loaded == value)),
            (IF_ABOVE, _) => (loaded, branch(loaded > value)),
            (IF_AT_LEAST, _) => (loaded, branch(loaded >= value)),
            (RETURN, _) => return Some(value),
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_TRAP};

    use super::*;

    /// Allows one call, and answers `otherwise` to the rest.
    fn filter(allowed: u32, otherwise: u32) -> Vec<u8> {
        let instructions = [
            (LOAD, 0, 0, ARCHITECTURE),
            (IF_EQUAL, 0, 5, X86_64),
            (LOAD, 0, 0, NUMBER),
            (IF_AT_LEAST, 3, 0, 0x4000_0000),
            (IF_EQUAL, 0, 1, allowed),
            (RETURN, 0, 0, SECCOMP_RET_ALLOW),
            (RETURN, 0, 0, otherwise),
            (RETURN, 0, 0, 0),
        ];
        let encode = |(code, yes, no, value): (u16, u8, u8, u32)| {
            [&code.to_le_bytes()[..], &[yes, no], &value.to_le_bytes()].concat()
        };
        [b"odd".to_vec(), instructions.map(encode).concat()].concat()
    }

    #[test]
    fn every_filter_must_refuse_to_run_a_program() {
        let strict = filter(0, SECCOMP_RET_TRAP);
        assert!(are_strict(&strict.repeat(3)) && !are_strict(b"none"));
        assert!(!are_strict(strict.split_at(30).0));
        for (allowed, otherwise) in
            [(0, SECCOMP_RET_ALLOW), (0, SECCOMP_RET_LOG), (EXECVE, SECCOMP_RET_TRAP)]
        {
            assert!(!are_strict(&[strict.clone(), filter(allowed, otherwise)].concat()));
        }
    }
}
