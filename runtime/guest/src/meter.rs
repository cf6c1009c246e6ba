//! Looks at what the agent uses: disk always, memory and processes where the host cannot.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use lazaret_guest_protocol::{Resource, Sampled, Setup};

/// The counts of a cgroup that the host cannot see, since it is inside a virtual machine.
pub(crate) struct Counters {
    pub(crate) memory_events: File,
    pub(crate) process_events: File,
}

impl Counters {
    fn exceeded(&self) -> Option<Resource> {
        let counted = |file: &File, key| {
            let mut text = [0; 256];
            let length = file.read_at(&mut text, 0).unwrap_or(0);
            text.get(..length).and_then(|text| total(text, &[key])) > Some(0)
        };
        if counted(&self.memory_events, "oom_kill ") {
            return Some(Resource::Memory);
        }
        counted(&self.process_events, "max ").then_some(Resource::Processes)
    }
}

/// A limit that the agent is over at this moment.
pub(crate) fn exceeded(setup: &Setup, counters: Option<&Counters>) -> Option<Resource> {
    let mut stored = 0;
    for folder in ["/tmp"].into_iter().chain(setup.writable_root.then_some("/")) {
        let Ok(disk) = rustix::fs::statvfs(folder) else { continue };
        stored += disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize;
        if stored > setup.disk.next_multiple_of(rustix::param::page_size() as u64)
            || disk.f_ffree == 0
        {
            return Some(Resource::Disk);
        }
    }
    counters.and_then(Counters::exceeded).or_else(|| sample(setup.sampled?, stored))
}

fn sample(limits: Sampled, stored: u64) -> Option<Resource> {
    let processes: Vec<_> = crate::children::listed().filter_map(Process::read).collect();
    if processes.iter().map(|process| process.threads).sum::<u64>() > limits.processes.into() {
        return Some(Resource::Processes);
    }
    // Resident sizes are quick to read, but count a page once for each fork that shares it.
    let over = |size: fn(&Process) -> u64| {
        stored + processes.iter().map(size).sum::<u64>() > limits.memory
    };
    (over(|process| process.resident) && over(Process::proportional)).then_some(Resource::Memory)
}

struct Process {
    folder: PathBuf,
    threads: u64,
    /// Bytes that no file on disk backs.
    resident: u64,
}

impl Process {
    fn read(folder: PathBuf) -> Option<Self> {
        // Bytes, because a process can give itself a name that is not UTF-8.
        let status = |folder: &Path| fs::read(folder.join("status")).ok();
        let resident = |status: &[u8]| total(status, &["RssAnon:", "RssShmem:", "VmSwap:"]);
        let leader = status(&folder)?;
        let threads = total(&leader, &["Threads:"])?;
        // Once the first thread has exited, only the others still show the process's memory.
        let (folder, kibibytes) = match resident(&leader) {
            Some(kibibytes) => (folder, kibibytes),
            None => (fs::read_dir(folder.join("task")).ok()?.flatten().map(|thread| thread.path()))
                .find_map(|thread| resident(&status(&thread)?).map(|kibibytes| (thread, kibibytes)))
                .unwrap_or((folder, 0)),
        };
        Some(Self { folder, threads, resident: kibibytes * 1024 })
    }

    /// A process can close this file to the guest, and then counts in full.
    fn proportional(&self) -> u64 {
        let Ok(summary) = fs::read(self.folder.join("smaps_rollup")) else {
            return if self.folder.exists() { self.resident } else { 0 };
        };
        total(&summary, &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
            .map_or(self.resident, |kibibytes| kibibytes * 1024)
    }
}

/// The sum of the numbers on the lines that start with one of `keys`.
pub(crate) fn total(text: &[u8], keys: &[&str]) -> Option<u64> {
    String::from_utf8_lossy(text)
        .lines()
        .filter_map(|line| keys.iter().find_map(|key| line.strip_prefix(key)))
        .filter_map(|value| value.split_whitespace().next()?.parse::<u64>().ok())
        .reduce(u64::saturating_add)
}
