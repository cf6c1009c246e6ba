//! Looks at the host from outside the sandboxes.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::eventually;
use crate::rig::rig;

/// An argument for `sleep`, longer than any test, by which its process can be found on the host.
pub(crate) fn marker() -> String {
    format!("{}.{}", rig().patience(100).as_secs(), uuid::Uuid::new_v4().as_u64_pair().1)
}

fn processes() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The host's ids of the processes that run `sleep MARKER`. Only the process tier shows them.
pub(crate) fn sleepers(marker: &str) -> Vec<i32> {
    assert!(rig().shares_the_kernel(), "the host cannot see into this tier's sandboxes");
    let wanted = format!("sleep\0{marker}\0").into_bytes();
    processes()
        .filter(|pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|c| c == wanted))
        .collect()
}

pub(crate) async fn sleeper(marker: &str) -> i32 {
    eventually("the command runs", || !sleepers(marker).is_empty()).await;
    sleepers(marker)[0]
}

/// A field of `/proc/PID/status`, while there is such a process.
pub(crate) fn status(pid: i32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into()))
}

pub(crate) fn is_running(pid: i32) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with('Z'))
}

pub(crate) fn parent(pid: i32) -> i32 {
    status(pid, "PPid").unwrap().parse().unwrap()
}

/// The process and its ancestors, nearest first.
fn lineage(pid: i32) -> impl Iterator<Item = i32> {
    std::iter::successors(Some(pid), |&pid| status(pid, "PPid")?.parse().ok())
}

/// Finds the sandboxes of one hub among the host's processes, on any tier.
pub(crate) struct Watch {
    hub: i32,
    state: PathBuf,
    /// For the command to sleep on.
    pub(crate) marker: String,
}

impl Watch {
    pub(crate) fn new(hub: u32, state: &Path, marker: &str) -> Self {
        Self { hub: hub as i32, state: state.into(), marker: marker.into() }
    }

    /// The processes of each sandbox, with the hub's child first. On the process tier, a sandbox
    /// counts once its command sleeps on the marker; on the others, from its launch.
    pub(crate) fn sandboxes(&self) -> Vec<Vec<i32>> {
        let members =
            if rig().shares_the_kernel() { sleepers(&self.marker) } else { self.in_site() };
        let head = |pid| {
            let line: Vec<_> = lineage(pid).collect();
            line.windows(2).find(|pair| pair[1] == self.hub).map(|pair| pair[0])
        };
        let heads: std::collections::BTreeSet<_> = members.into_iter().filter_map(head).collect();
        let below =
            |head| processes().filter(move |&pid| lineage(pid).skip(1).any(|up| up == head));
        heads.into_iter().map(|head| [head].into_iter().chain(below(head)).collect()).collect()
    }

    /// Waits until there are exactly `count` sandboxes.
    pub(crate) async fn until(&self, count: usize) -> Vec<Vec<i32>> {
        let mut found = Vec::new();
        eventually(&format!("there are {count} sandboxes"), || {
            found = self.sandboxes();
            found.len() == count
        })
        .await;
        found
    }

    /// The processes that have the runtime's random name in their cgroup, arguments, mounts or folder.
    fn in_site(&self) -> Vec<i32> {
        let sites = fs::read_dir(self.state.join("sandboxes")).into_iter().flatten().flatten();
        let names: Vec<_> = sites.map(|site| site.file_name().into_string().unwrap()).collect();
        let named = |pid: &i32| {
            let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            let folder = fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default();
            let text = [
                read("cgroup"),
                read("cmdline"),
                read("mountinfo"),
                folder.into_os_string().into_encoded_bytes(),
            ]
            .concat();
            let text = String::from_utf8_lossy(&text);
            names.iter().any(|name| text.contains(name))
        };
        processes()
            .filter(|&pid| lineage(pid).any(|up| up == self.hub))
            .filter(named)
            .filter(|&pid| is_running(pid))
            .collect()
    }
}

pub(crate) async fn until_gone(processes: &[i32]) {
    eventually("the sandbox's processes are gone", || {
        !processes.iter().any(|&pid| is_running(pid))
    })
    .await;
}

/// The folders and cgroups of every runtime of a state folder.
pub(crate) fn footprint(state: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for site in fs::read_dir(state.join("sandboxes")).unwrap() {
        let site = site.unwrap().path();
        let cgroups = fs::read_to_string(site.join("cgroups")).unwrap();
        paths.extend(cgroups.lines().map(PathBuf::from).filter(|path| path.exists()));
        paths.push(site);
    }
    paths
}

/// Whether anything is mounted on the host at or below `folder`.
pub(crate) fn has_mounts_in(folder: &Path) -> bool {
    fs::read_to_string("/proc/self/mountinfo").unwrap().contains(folder.to_str().unwrap())
}
