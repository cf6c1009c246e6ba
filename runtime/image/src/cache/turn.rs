//! The right to work on one name, so that an image is fetched or set up once however many ask.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{Cache, RECORD, ROOTS, SCRATCH, TURNS, attempt, blocking, entries, remove, wait_for};
use crate::Image;
use crate::budget::Budget;
use crate::error::{At, Error, Result};
use crate::image::Record;

#[derive(Clone, Debug)]
pub(crate) struct Turn {
    pub(crate) cache: Cache,
    held: Arc<Held>,
}

#[derive(Debug)]
struct Held {
    scratch: PathBuf,
    _locks: [File; 2],
}

impl Drop for Held {
    fn drop(&mut self) {
        // Whatever stays is swept at the next turn.
        let _ = remove(&self.scratch);
    }
}

impl Cache {
    pub(crate) async fn turn(&self, name: &str) -> Result<Turn> {
        let entered = self.enter().await?;
        let own = wait_for(&self.place(TURNS, name), File::try_lock).await?;
        let (cache, scratch) = (self.clone(), self.place(SCRATCH, name));
        blocking(move || {
            remove(&scratch)?;
            cache.sweep()?;
            fs::create_dir(&scratch).at(&scratch)?;
            Ok(Turn { cache, held: Arc::new(Held { scratch, _locks: [own, entered] }) })
        })
        .await
    }

    /// Removes the scratch folders of those who were killed.
    fn sweep(&self) -> Result<()> {
        for scratch in entries(&self.folder.join(SCRATCH))? {
            let turn = self.folder.join(TURNS).join(scratch.file_name().unwrap_or_default());
            if let Some(_nobody_else) = attempt(&turn, File::try_lock)? {
                remove(&scratch)?;
            }
        }
        Ok(())
    }
}

impl Turn {
    pub(crate) fn scratch(&self) -> &Path {
        &self.held.scratch
    }

    /// Runs `job` on a thread of its own. If this future is dropped, the job's budget ends it.
    pub(crate) async fn work<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Self, &Budget) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, abandoned) = (self.clone(), CancellationToken::new());
        let _on_drop = abandoned.clone().drop_guard();
        blocking(move || {
            let done =
                job(&turn, &Budget::new(turn.cache.bounds, turn.scratch().into(), abandoned));
            // Here, and not later on a thread that serves requests.
            let emptied = entries(turn.scratch())?.iter().try_for_each(|path| remove(path));
            done.and_then(|done| emptied.map(|()| done))
        })
        .await
    }

    /// Adds the image that `write` puts in a new folder.
    pub(crate) fn make(&self, write: impl FnOnce(&Path) -> Result<Record>) -> Result<Image> {
        let draft = self.scratch().join("root");
        fs::create_dir(&draft).at(&draft)?;
        let record = write(&draft)?;
        fs::write(draft.join(RECORD), serde_json::to_vec(&record).at(&draft)?).at(&draft)?;
        // A tree is never checked again, so all of it must be on the disk before it has its name.
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(File::open(&draft).at(&draft)?).at(&draft)?;
        #[cfg(not(target_os = "linux"))]
        rustix::fs::sync();
        let (root, roots) = (self.cache.root(record.digest), self.cache.folder.join(ROOTS));
        let placed = fs::rename(&draft, &root).and_then(|()| File::open(roots)?.sync_all());
        // Somebody may have brought the same image under another name.
        match self.cache.lease(record.digest)? {
            Some(image) => Ok(image),
            None => placed.at(&root).and(Err(Error::Host(format!("{} is gone", root.display())))),
        }
    }
}
