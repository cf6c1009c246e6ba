//! Adds up what a process and all below it have used, from `/proc` and their cgroup.

use std::fs;
use std::time::Duration;

use super::Cgroup;
use crate::Usage;

/// A sandbox cannot make a reading slow by having very many threads.
const MOST_THREADS: usize = 1024;

pub(crate) fn measure(first: Option<i32>, cgroup: &Cgroup) -> Usage {
    let (mut usage, mut ticks, mut threads) = (Usage::default(), 0, 0);
    let mut pending = Vec::from_iter(first);
    let (peak, cpu) = cgroup.usage();
    while let Some(pid) = pending.pop() {
        let read = |file: &str| {
            let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        // Its own times and those of the children that it has reaped are fields 14 to 17.
        let stat = read("stat");
        let times = stat.rsplit_once(") ").unwrap_or_default().1.split(' ').skip(11).take(4);
        ticks += times.filter_map(|time| time.parse::<u64>().ok()).sum::<u64>();
        let io = read("io");
        for (total, key) in [(&mut usage.read, "rchar:"), (&mut usage.written, "wchar:")] {
            if let Some(bytes) = field(&io, key) {
                *total = Some(total.unwrap_or(0).saturating_add(bytes));
            }
        }
        if peak.is_none() {
            usage.peak_memory += field(&read("status"), "VmHWM:").unwrap_or(0) * 1024;
        }
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        for task in tasks.take(MOST_THREADS - threads) {
            threads += 1;
            let children = fs::read_to_string(task.path().join("children")).unwrap_or_default();
            pending.extend(children.split(' ').filter_map(|child| child.parse::<i32>().ok()));
        }
    }
    let sampled = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    Usage { cpu: cpu.unwrap_or(sampled), peak_memory: peak.unwrap_or(usage.peak_memory), ..usage }
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}
