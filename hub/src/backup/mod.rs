//! A backup is one Zstandard-compressed tar file, whichever database it came from:
//!
//! ```text
//! backup.json    its format, its hub and its time
//! lazaret.db     the store as of one moment, in SQLite, with every artifact in its row
//! saved/         checkpoints and archives
//! submissions/   submitted code
//! keys/          only if asked for
//! ```

mod restoring;

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use lazaret_identity::Did;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use walkdir::WalkDir;

pub(crate) use restoring::{migrate, restore};

use crate::agents::Residents;
use crate::hub::Hub;
use crate::refusal::{Refusal, Result};
use crate::state::Folder;
use crate::store::{self, Location, Objects, Store};

const FORMAT: u32 = 1;
const MANIFEST: &str = "backup.json";
const DATABASE: &str = "lazaret.db";
const FOLDERS: [&str; 2] = ["saved", "submissions"];
/// Where drafts lie in the state folder. A crash leaves them there until the next start.
const SCRATCH: &str = "scratch";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u32,
    pub(crate) hub: Did,
    pub(crate) made: DateTime<Utc>,
}

/// This process must hold the folder's lock, and be making no backup.
pub(crate) fn remove_drafts(folder: &Folder) {
    let _ = std::fs::remove_dir_all(folder.path().join(SCRATCH));
}

fn scratch(folder: &Folder) -> Result<TempDir> {
    let parent = folder.path().join(SCRATCH);
    let made = std::fs::create_dir_all(&parent).and_then(|()| tempfile::tempdir_in(&parent));
    made.map_err(|error| Refusal::file(&parent, error))
}

/// A file with no name that holds a whole backup. The hub goes on serving meanwhile.
pub(crate) async fn make(hub: &Hub, with_keys: bool) -> Result<File> {
    let (draft, made) = (scratch(&hub.folder)?, Utc::now());
    let copy = Location::File(draft.path().join(DATABASE));
    hub.log.checkpoint().await?;
    store::copy(hub.store.contents(), (copy.clone(), Objects::default()), String::new(), None)
        .await?;
    hub.submissions.fetch_code().await?;
    let copy = Store::open(&copy, Objects::default()).await?;
    Residents::gather_archives(&hub.store, &copy, draft.path()).await?;
    if !copy.forget_earlier_copies().await? {
        return Err(Refusal::internal("a backup's database is still in use"));
    }
    let manifest = serde_json::json!(Manifest { format: FORMAT, hub: hub.keys.did.clone(), made });
    let state = hub.folder.path().to_owned();
    let pack = move || {
        std::fs::write(draft.path().join(MANIFEST), manifest.to_string())?;
        let own = [MANIFEST, DATABASE, "saved"].map(|name| (draft.path().to_owned(), name));
        let names = FOLDERS.into_iter().chain(with_keys.then_some("keys"));
        pack(own.into_iter().chain(names.map(|name| (state.clone(), name))), draft.path())
    };
    let packed = tokio::task::spawn_blocking(pack).await.map_err(Refusal::internal)?;
    packed.map_err(|error| Refusal::file(&hub.folder.path().join(SCRATCH), error))
}

fn pack(parts: impl Iterator<Item = (PathBuf, &'static str)>, scratch: &Path) -> io::Result<File> {
    let mut compressed = zstd::Encoder::new(tempfile::tempfile_in(scratch)?, 0)?;
    compressed.include_checksum(true)?;
    let mut tar = tar::Builder::new(compressed);
    for (root, name) in parts {
        // Images can be pulled again. Drafts, and a platform's own links to its secrets, have dots.
        let is_wanted = |entry: &walkdir::DirEntry| {
            entry.file_name() != "images" && !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        for entry in
            WalkDir::new(root.join(name)).follow_links(true).into_iter().filter_entry(is_wanted)
        {
            let mut add = |entry: walkdir::DirEntry| {
                let (path, name) =
                    (entry.path(), entry.path().strip_prefix(&root).map_err(io::Error::other)?);
                if entry.file_type().is_file() {
                    tar.append_file(name, &mut File::open(path)?)
                } else {
                    Ok(())
                }
            };
            // What has been deleted since the store was copied is passed over when it is restored.
            match entry.map_err(io::Error::from).and_then(&mut add) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }
    let mut file = tar.into_inner()?.finish()?;
    file.rewind().map(|()| file)
}
