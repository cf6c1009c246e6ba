//! Looks at what the agent uses, in the figures that gVisor keeps.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use lazaret_guest_protocol::Resource;
use lazaret_guest_protocol::gvisor::Interior;

use crate::meter::total;

const WRITABLE: [&str; 4] = ["/tmp", "/in", "/out", "/dev/shm"];
/// Counting files takes at most one part in this many of the guest's time.
const COUNTING_SHARE: u32 = 20;

pub(crate) struct Meter {
    interior: Interior,
    next_count: Mutex<Instant>,
}

impl Meter {
    pub(super) fn new(interior: &Interior) -> Self {
        Self { interior: interior.clone(), next_count: Mutex::new(Instant::now()) }
    }

    /// A limit that the agent is over at this moment.
    pub(crate) fn exceeded(&self) -> Option<Resource> {
        let Interior { disk, limits, writable, .. } = self.interior;
        let disks =
            ["/tmp"].into_iter().chain(writable.then_some("/")).flat_map(rustix::fs::statvfs);
        let stored: u64 =
            disks.map(|disk| disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize).sum();
        if stored > disk.next_multiple_of(rustix::param::page_size() as u64)
            || self.has_too_many_files()
        {
            return Some(Resource::Disk);
        }
        let read = |path: &Path, key| total(&fs::read(path).ok()?, &[key]);
        let threads = crate::children::listed()
            .filter_map(|process| read(&process.join("status"), "Threads:"));
        if threads.sum::<u64>() > limits.processes.into() {
            return Some(Resource::Processes);
        }
        // Every page that no file of the host's backs, the writable folders' too, each counted once.
        let held = read(Path::new("/proc/meminfo"), "AnonPages:")? * 1024;
        (held > limits.memory).then_some(Resource::Memory)
    }

    /// gVisor's file systems have no limit on files, and each file costs the host some memory.
    fn has_too_many_files(&self) -> bool {
        let mut next = self.next_count.lock().unwrap_or_else(PoisonError::into_inner);
        let start = Instant::now();
        if start < *next {
            return false;
        }
        let is_mounted = |path: &PathBuf| {
            self.interior.aside.iter().any(|(aside, empty)| !empty && aside == path)
        };
        let (mut left, mut folders) =
            (4096 + self.interior.disk / 4096, Vec::from(WRITABLE.map(PathBuf::from)));
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let Some(fewer) = left.checked_sub(1) else { return true };
                left = fewer;
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.extend(Some(entry.path()).filter(|path| !is_mounted(path)));
                }
            }
        }
        *next = start + start.elapsed() * COUNTING_SHARE;
        false
    }
}
