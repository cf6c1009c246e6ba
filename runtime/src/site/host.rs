//! What this kernel offers, and who agents can be on it.
#![allow(unsafe_code)]

use std::fs;
use std::os::unix::fs::MetadataExt;

use lazaret_guest_protocol::launch::Identity;

use crate::Error;

/// The start of a range that systemd, distributions and container engines leave unassigned.
const AGENT_IDS: u32 = 0x7000_0000;
/// The most process ids that Linux can have.
const PIDS: u32 = 1 << 22;
const NOBODY: u32 = 65534;

/// The first in which the limit on processes counts within a user namespace.
const OLDEST_KERNEL: (u32, u32) = (5, 14);

pub(crate) fn check_kernel() -> Result<(), Error> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok());
    match numbers.next().zip(numbers.next()) {
        Some(version) if version < OLDEST_KERNEL => Err(Error::Blocked {
            cause: format!("Linux {release} is too old for sandboxes"),
            fix: format!("Use Linux {}.{} or later.", OLDEST_KERNEL.0, OLDEST_KERNEL.1),
        }),
        _ => Ok(()),
    }
}

/// Whether Landlock can be used. Its first version cannot: it forbids moving files between folders.
pub(crate) fn has_landlock() -> bool {
    const VERSION: libc::c_uint = 1;
    // SAFETY: with this flag and no attributes, the call only returns a number.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, VERSION) >= 2 }
}

/// Root's agents get ids that own nothing. Anybody else has only their own to give.
pub(crate) fn agent_identity() -> Result<Identity, Error> {
    let user = rustix::process::geteuid();
    if user.is_root() && has_ids(AGENT_IDS, PIDS + 1) {
        return Ok(Identity::Unique(AGENT_IDS));
    }
    if user.is_root() && has_ids(NOBODY, 1) {
        return Ok(Identity::Fixed(NOBODY));
    }
    // In a user namespace the host's root can go by any id, which this file's owner shows. It
    // shows as nobody if root has none.
    let root = fs::metadata("/proc/sys/kernel").map_or(0, |folder| folder.uid());
    if root == user.as_raw() && root != NOBODY {
        return Err(Error::Blocked {
            cause: "the hub is the host's root, in a user namespace with no other user for agents"
                .into(),
            fix: format!("Run it as an ordinary user, or map id {NOBODY} into its namespace."),
        });
    }
    Ok(Identity::Own)
}

/// Whether this user namespace has `count` user and group ids from `first` on.
fn has_ids(first: u32, count: u32) -> bool {
    let (first, count) = (u64::from(first), u64::from(count));
    ["/proc/self/uid_map", "/proc/self/gid_map"].iter().all(|map| {
        fs::read_to_string(map).unwrap_or_default().lines().any(|line| {
            let range: Vec<u64> = line.split_whitespace().filter_map(|n| n.parse().ok()).collect();
            matches!(range[..], [start, _, length] if start <= first && first + count <= start + length)
        })
    })
}
