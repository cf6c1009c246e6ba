//! The shelf of pools' snapshots, which lasts from one run of the hub to the next.
//!
//! Each is a folder named by all that it depends on, so a change makes a new one. Whoever uses or
//! drafts a folder holds a lock on it; of the others, only the latest few are kept.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::Error;
use crate::error::blocking;

const SPARE: usize = 8;
const DRAFT: &str = "draft-";

pub(crate) enum Shelved {
    Ready(Snapshot),
    Missing(Draft),
}

pub(crate) struct Snapshot {
    folder: PathBuf,
    lock: File,
}

/// A folder that is being written. Dropping it removes it.
pub(crate) struct Draft {
    folder: PathBuf,
    destination: PathBuf,
    _lock: File,
}

impl Snapshot {
    pub(crate) async fn find(shelf: PathBuf, name: Arc<str>) -> Result<Shelved, Error> {
        let find = move || {
            DirBuilder::new().recursive(true).mode(0o700).create(&shelf)?;
            let (_turn, folder) = (take_turn(&shelf)?, shelf.join(&*name));
            match folder.exists() {
                true => Self::hold(folder).map(Shelved::Ready),
                false => Draft::begin(folder).map(Shelved::Missing),
            }
        };
        blocking("look for a snapshot", find).await
    }

    fn hold(folder: PathBuf) -> io::Result<Self> {
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        lock.set_modified(SystemTime::now())?;
        Ok(Self { folder, lock })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Removes one that does not work, to make way for another, unless another pool uses it.
    pub(crate) async fn discard(self) -> Result<Option<Draft>, Error> {
        let discard = move || {
            let _turn = take_turn(self.folder.parent().unwrap_or(&self.folder))?;
            if self.lock.try_lock().is_err() {
                return Ok(None);
            }
            fs::remove_dir_all(&self.folder)?;
            Draft::begin(self.folder).map(Some)
        };
        blocking("discard a snapshot", discard).await
    }
}

impl Draft {
    fn begin(destination: PathBuf) -> io::Result<Self> {
        let folder =
            destination.with_file_name(format!("{DRAFT}{}", uuid::Uuid::new_v4().simple()));
        fs::create_dir(&folder)?;
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        Ok(Self { folder, destination, _lock: lock })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) async fn publish(self) -> Result<Snapshot, Error> {
        let publish = move || {
            sync(&self.folder)?;
            let shelf = self.folder.parent().unwrap_or(&self.folder);
            let _turn = take_turn(shelf)?;
            // Another pool of the same agent may have been quicker.
            if !self.destination.exists() {
                fs::rename(&self.folder, &self.destination)?;
            }
            // Only now, so that a hub which is starting has had time to take up the others.
            let snapshot = Snapshot::hold(self.destination.clone())?;
            tidy(shelf).map(|()| snapshot)
        };
        blocking("keep a snapshot", publish).await
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Makes a folder and the files in it durable.
pub(crate) fn sync(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}

fn take_turn(shelf: &Path) -> io::Result<File> {
    let turn = File::open(shelf)?;
    turn.lock().map(|()| turn)
}

fn tidy(shelf: &Path) -> io::Result<()> {
    let mut unused = Vec::new();
    for entry in fs::read_dir(shelf)? {
        let entry = entry?;
        let Ok(folder) = File::open(entry.path()) else { continue };
        if folder.try_lock().is_ok() {
            let abandoned = entry.file_name().to_string_lossy().starts_with(DRAFT);
            unused.push((
                abandoned,
                std::cmp::Reverse(folder.metadata()?.modified()?),
                entry.path(),
            ));
        }
    }
    unused.sort();
    for (place, (abandoned, _, folder)) in unused.into_iter().enumerate() {
        if abandoned || place >= SPARE {
            let _ = fs::remove_dir_all(folder);
        }
    }
    Ok(())
}
