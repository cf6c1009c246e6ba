//! Memory, process and processor limits by cgroup v1 or v2, in children of the hub's own cgroup.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use lazaret_guest_protocol::Resource;
use lazaret_guest_protocol::launch::Cgroups;
use rustix::process::{Pid, Signal};

use crate::Enforcement;

/// Where the hub moves on v2, which lets a cgroup hold processes or share out memory, never both.
const HUB_LEAF: &str = "lazaret-hub";
const V2_CONTROLLERS: &str = "+memory +pids";
const REMOVAL_TRIES: u32 = 200;
const REMOVAL_PAUSE: Duration = Duration::from_millis(10);

/// The folders of one cgroup.
#[derive(Clone, Debug)]
pub(crate) enum Cgroup {
    V1 { memory: PathBuf, pids: PathBuf, cpu: Option<PathBuf> },
    V2(PathBuf),
    None,
}

impl Cgroup {
    /// Makes a cgroup to hold sandboxes' cgroups, if the hub may, and lists it in `record` first.
    pub(crate) fn claim(name: &str, record: &Path) -> io::Result<Self> {
        let cgroup = Self::own().child(name);
        let folders: Vec<_> = cgroup.folders().iter().map(|path| path.to_string_lossy()).collect();
        fs::write(record, folders.join("\n"))?;
        if let Err(error) = cgroup.make_parent() {
            tracing::debug!(%error, "no cgroup to divide; memory will be sampled");
            cgroup.remove();
            return Ok(Self::None);
        }
        Ok(cgroup)
    }

    /// Removes what [`Self::claim`] listed, if it has this name. True when nothing is left.
    pub(crate) fn remove_recorded(name: &str, record: &Path) -> bool {
        let record = fs::read_to_string(record).unwrap_or_default();
        remove_all(record.lines().map(Path::new).filter(|folder| folder.ends_with(name)))
    }

    fn own() -> Self {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let (membership, mounts) = (read("/proc/self/cgroup"), read("/proc/self/mountinfo"));
        let find = |controller| locate(controller, &membership, &mounts);
        match (find("memory"), find("pids"), find("")) {
            (Some(memory), Some(pids), _) => {
                let cpu = find("cpu")
                    .filter(|cpu| rustix::fs::access(cpu, rustix::fs::Access::WRITE_OK).is_ok());
                Self::V1 { memory, pids, cpu }
            }
            (_, _, Some(mut folder)) => {
                if folder.ends_with(HUB_LEAF) {
                    folder.pop();
                }
                Self::V2(folder)
            }
            _ => Self::None,
        }
    }

    fn make_parent(&self) -> io::Result<()> {
        self.folders().iter().try_for_each(fs::create_dir)?;
        match self {
            Self::V2(folder) => {
                delegate(folder.parent().ok_or(io::ErrorKind::NotFound)?)?;
                set(folder, "cgroup.subtree_control", V2_CONTROLLERS)
            }
            // This is inherited, and would leave a sandbox frozen at its limit instead of killed.
            Self::V1 { memory, .. }
                if counted(memory, "memory.oom_control", "oom_kill_disable") =>
            {
                set(memory, "memory.oom_control", 0)
            }
            Self::V1 { .. } | Self::None => Ok(()),
        }
    }

    pub(crate) fn enforcement(&self) -> Enforcement {
        match self {
            Self::V1 { .. } => Enforcement::CgroupV1,
            Self::V2(_) => Enforcement::CgroupV2,
            Self::None => Enforcement::Sampled,
        }
    }

    /// A cgroup below this one, not yet created.
    pub(crate) fn child(&self, name: &str) -> Self {
        match self {
            Self::V1 { memory, pids, cpu } => {
                let cpu = cpu.as_ref().map(|cpu| cpu.join(name));
                Self::V1 { memory: memory.join(name), pids: pids.join(name), cpu }
            }
            Self::V2(folder) => Self::V2(folder.join(name)),
            Self::None => Self::None,
        }
    }

    /// Spares a sandbox that has no limit on processor time the cost of one more hierarchy.
    pub(crate) fn without_cpu(mut self) -> Self {
        if let Self::V1 { cpu, .. } = &mut self {
            *cpu = None;
        }
        self
    }

    /// Holds it to this percentage of one processor, if the hub has that controller to give.
    pub(crate) fn limit_cpu(&self, percent: u32) -> io::Result<()> {
        // In microseconds of each period, which is a tenth of a second.
        let quota = percent * 1000;
        match self {
            Self::V1 { cpu: Some(cpu), .. } => {
                set(cpu, "cpu.cfs_quota_us", quota).or_else(|error| {
                    // More than the hub itself may have, whose own quota then holds.
                    if error.kind() == io::ErrorKind::InvalidInput {
                        Ok(())
                    } else {
                        if_missing(error)
                    }
                })
            }
            Self::V2(folder) => {
                if !folder.join("cpu.max").exists() {
                    let above: Vec<_> = folder.ancestors().skip(1).take(2).collect();
                    above
                        .iter()
                        .rev()
                        .for_each(|above| drop(set(above, "cgroup.subtree_control", "+cpu")));
                }
                set(folder, "cpu.max", quota).or_else(if_missing)
            }
            Self::V1 { .. } | Self::None => Ok(()),
        }
    }

    /// Creates it, with room for this many bytes and this many processes and threads.
    pub(crate) fn create(&self, bytes: u64, processes: u32) -> io::Result<()> {
        self.folders().iter().try_for_each(fs::create_dir)?;
        // Files about swap are missing where the kernel counts none.
        match self {
            Self::V1 { memory, pids, .. } => {
                set(memory, "memory.limit_in_bytes", bytes)?;
                set(memory, "memory.memsw.limit_in_bytes", bytes).or_else(|error| {
                    if_missing(error).and_then(|()| set(memory, "memory.swappiness", 0))
                })?;
                set(pids, "pids.max", processes)
            }
            Self::V2(folder) => {
                set(folder, "memory.max", bytes)?;
                set(folder, "memory.swap.max", 0).or_else(if_missing)?;
                set(folder, "memory.oom.group", 1)?;
                set(folder, "pids.max", processes)
            }
            Self::None => Ok(()),
        }
    }

    /// The most memory that it has held, and on v2 the processor time that it has used.
    pub(crate) fn usage(&self) -> (Option<u64>, Option<Duration>) {
        let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).unwrap_or_default();
        match self {
            Self::V1 { memory, .. } => {
                (read(memory, "memory.max_usage_in_bytes").trim().parse().ok(), None)
            }
            Self::V2(folder) => {
                let times = read(folder, "cpu.stat");
                let time = times.lines().find_map(|l| l.strip_prefix("usage_usec ")?.parse().ok());
                (read(folder, "memory.peak").trim().parse().ok(), time.map(Duration::from_micros))
            }
            Self::None => (None, None),
        }
    }

    pub(crate) fn plan(&self) -> Cgroups {
        match self {
            Self::V2(folder) => Cgroups::V2(folder.clone()),
            _ => Cgroups::V1(self.folders().into_iter().cloned().collect()),
        }
    }

    /// Whether the kernel has killed a process for memory, or refused a fork.
    pub(crate) fn exceeded(&self) -> Option<Resource> {
        let (memory, events, pids) = match self {
            Self::V1 { memory, pids, .. } => (memory, "memory.oom_control", pids),
            Self::V2(folder) => (folder, "memory.events", folder),
            Self::None => return None,
        };
        if counted(memory, events, "oom_kill") {
            return Some(Resource::Memory);
        }
        counted(pids, "pids.events", "max").then_some(Resource::Processes)
    }

    /// Removes this cgroup and those below it, with their processes. True when nothing is left.
    pub(crate) fn remove(&self) -> bool {
        remove_all(self.folders().into_iter().map(PathBuf::as_path))
    }

    pub(crate) fn folders(&self) -> Vec<&PathBuf> {
        match self {
            // Controllers can be mounted as one hierarchy.
            Self::V1 { memory, pids, cpu } => {
                BTreeSet::from_iter([memory, pids].into_iter().chain(cpu)).into_iter().collect()
            }
            Self::V2(folder) => vec![folder],
            Self::None => Vec::new(),
        }
    }
}

/// The folder of this process's cgroup for a v1 `controller`, or for v2 if that is empty.
fn locate(controller: &str, membership: &str, mounts: &str) -> Option<PathBuf> {
    let names = |list: &str| list.split(',').any(|name| name == controller);
    let path = membership.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        names(controllers).then_some(Path::new(path))
    })?;
    // Backwards, because a later mount covers an earlier one.
    mounts.lines().rev().find_map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        let [_, _, _, root, place, .., kind, _, options] = fields[..] else { return None };
        let wanted = match controller {
            "" => kind == "cgroup2",
            _ => kind == "cgroup" && names(options),
        };
        let below = path.strip_prefix(root).ok().filter(|below| !below.starts_with(".."))?;
        wanted.then(|| Path::new(place).join(below))
    })
}

/// Lets the children of the hub's v2 cgroup have limits, if the hub has that cgroup to itself.
fn delegate(own: &Path) -> io::Result<()> {
    let has_controllers = |file| {
        let list = fs::read_to_string(own.join(file)).unwrap_or_default();
        ["memory", "pids"].iter().all(|name| list.split_whitespace().any(|have| have == *name))
    };
    if has_controllers("cgroup.subtree_control") {
        return Ok(());
    }
    if !has_controllers("cgroup.controllers") {
        return Err(io::Error::other("the memory and pids controllers are not delegated"));
    }
    // Only the machine's root cgroup lacks this file, and only it may hold processes as well.
    if own.join("cgroup.type").exists() {
        let hub = std::process::id().to_string();
        if fs::read_to_string(own.join("cgroup.procs"))?.lines().any(|pid| pid != hub) {
            return Err(io::Error::other("other processes share the hub's cgroup"));
        }
        fs::create_dir_all(own.join(HUB_LEAF))?;
        set(&own.join(HUB_LEAF), "cgroup.procs", hub)?;
    }
    set(own, "cgroup.subtree_control", V2_CONTROLLERS)
}

fn remove_all<'a>(folders: impl Iterator<Item = &'a Path>) -> bool {
    folders.filter(|folder| !remove_tree(folder)).count() == 0
}

fn remove_tree(folder: &Path) -> bool {
    for _ in 0..REMOVAL_TRIES {
        match fs::remove_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            Err(_) => return !folder.exists(),
            Ok(()) => return true,
        }
        let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        let children = fs::read_dir(folder).into_iter().flatten().flatten();
        let children: Vec<_> = children.map(|child| child.path()).filter(|c| c.is_dir()).collect();
        if !remove_all(children.iter().map(PathBuf::as_path)) {
            break;
        }
        if children.is_empty() {
            std::thread::sleep(REMOVAL_PAUSE);
        }
    }
    tracing::warn!(cgroup = %folder.display(), "cannot remove a cgroup that is still in use");
    false
}

fn set(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    File::options().write(true).open(folder.join(file))?.write_all(value.to_string().as_bytes())
}

fn if_missing(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

/// Whether `file` has a line that gives `key` a count above zero.
fn counted(folder: &Path, file: &str, key: &str) -> bool {
    let text = fs::read_to_string(folder.join(file)).unwrap_or_default();
    text.lines().filter_map(|line| line.split_once(' ')).any(|(name, n)| name == key && n != "0")
}
