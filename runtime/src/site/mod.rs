//! What one runtime keeps on the host: a folder and a cgroup.
//!
//! The runtime holds a lock on its folder, so one that can be locked belongs to a dead process.

mod cgroup;
mod executable;
mod host;
mod reaper;
mod usage;
mod warden;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use lazaret_guest_protocol::launch::Identity;

pub(crate) use self::cgroup::Cgroup;
use self::executable::Executable;
pub(crate) use self::executable::{GATE, GUEST};
use self::reaper::Reaper;
pub(crate) use self::reaper::{Queue, reap};
pub(crate) use self::usage::measure;
use self::warden::Janitor;
pub(crate) use self::warden::{Charge, find_program};
use crate::Error;
use crate::error::Context;

/// Lists the folders of the runtime's cgroup, since the next hub may start in another.
const CGROUP_RECORD: &str = "cgroups";

#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) state_dir: PathBuf,
    pub(crate) folder: PathBuf,
    pub(crate) cgroup: Cgroup,
    pub(crate) identity: Identity,
    pub(crate) landlock: bool,
    pub(crate) executable: Executable,
    pub(crate) reaper: Reaper,
    janitor: Janitor,
    _lock: File,
}

impl Site {
    pub(crate) fn open(state_dir: &Path) -> Result<Self, Error> {
        host::check_kernel()?;
        let identity = host::agent_identity()?;
        let executable = Executable::load()?;
        let open = || -> io::Result<Self> {
            let mut private = DirBuilder::new();
            private.recursive(true).mode(0o700).create(state_dir.join("sandboxes"))?;
            let state_dir = state_dir.canonicalize()?;
            let sites = state_dir.join("sandboxes");

            // Keeps another runtime from sweeping the new folder before it is locked.
            let turn = File::open(&sites)?;
            turn.lock()?;
            sweep(&sites)?;
            let folder = sites.join(uuid::Uuid::new_v4().simple().to_string());
            private.create(&folder)?;
            let lock = File::open(&folder)?;
            lock.lock()?;
            turn.unlock()?;

            let cgroup = Cgroup::claim(&cgroup_name(&folder)?, &folder.join(CGROUP_RECORD))?;
            let (landlock, reaper) = (host::has_landlock(), Reaper::start()?);
            let janitor = Janitor::start(&executable, &cgroup, &folder)?;
            Ok(Self {
                janitor,
                state_dir,
                folder,
                cgroup,
                identity,
                landlock,
                executable,
                reaper,
                _lock: lock,
            })
        };
        open().trying_to(format_args!("use {} for sandboxes", state_dir.display()))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.reaper.finish();
        if self.cgroup.remove() {
            let _ = fs::remove_dir_all(&self.folder);
        }
        self.janitor.dismiss();
    }
}

/// The inode is part of it so that a copy of a state folder has no claim on the original's cgroups.
fn cgroup_name(folder: &Path) -> io::Result<String> {
    let name = folder.file_name().unwrap_or_default().display();
    Ok(format!("lazaret-{name}-{}", folder.metadata()?.ino()))
}

fn sweep(sites: &Path) -> io::Result<()> {
    for entry in fs::read_dir(sites)? {
        let folder = entry?.path();
        let Ok(lock) = File::open(&folder) else { continue };
        if lock.try_lock().is_ok()
            && let Ok(name) = cgroup_name(&folder)
            && Cgroup::remove_recorded(&name, &folder.join(CGROUP_RECORD))
        {
            let _ = fs::remove_dir_all(&folder);
        }
    }
    Ok(())
}
