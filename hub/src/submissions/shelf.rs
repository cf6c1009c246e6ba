//! Partners' code on the hub's disk.
//!
//! ```text
//! submissions/v1/HEX/code      the archive, as it was sent
//! submissions/v1/HEX/images/   a cache with the one image that this version names
//! ```
//!
//! HEX is a statement's digest. Nothing here is believed: it is checked each time that it is read.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lazaret_image::{Bounds, Cache, Digest, Error};
use tempfile::TempDir;

use super::record::changed;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::replace_private;

const CODE: &str = "code";
const IMAGES: &str = "images";

#[derive(Debug, Clone)]
pub(super) struct Shelf {
    folder: PathBuf,
    /// What this hub's temporary folders start with.
    prefix: String,
}

/// An archive's files, until this is dropped.
pub(super) struct Unpacked(TempDir);

impl Unpacked {
    pub(super) fn path(&self) -> PathBuf {
        self.0.path().join("files")
    }
}

fn hex(digest: Digest) -> String {
    digest.to_string().replace("sha256:", "")
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

impl Shelf {
    /// Also removes what a hub that was killed had unpacked. The state folder must be this process's.
    pub(super) fn open(state: &Path) -> Self {
        let own: String = hex(Digest::of(state.as_os_str().as_bytes())).chars().take(16).collect();
        let shelf =
            Self { folder: state.join("submissions/v1"), prefix: format!("lazaret-{own}-") };
        for left in entries(&std::env::temp_dir()) {
            if left.file_name().as_bytes().starts_with(shelf.prefix.as_bytes()) {
                let _ = fs::remove_dir_all(left.path());
            }
        }
        shelf
    }

    pub(super) fn images(&self, version: Digest) -> PathBuf {
        self.folder.join(hex(version)).join(IMAGES)
    }

    pub(super) fn put(&self, version: Digest, code: &[u8]) -> Result<()> {
        let folder = self.folder.join(hex(version));
        let write = || {
            fs::create_dir_all(&folder)?;
            replace_private(&folder.join(CODE), code)?;
            // The folders may be new too.
            self.folder.ancestors().take(3).try_for_each(|above| File::open(above)?.sync_all())
        };
        write().map_err(|error| Refusal::internal(format!("{}: {error}", folder.display())))
    }

    pub(super) fn has(&self, version: Digest) -> bool {
        self.folder.join(hex(version)).join(CODE).exists()
    }

    /// A version's archive, if it has this digest.
    pub(super) fn code(&self, version: Digest, expected: Digest) -> Result<Vec<u8>> {
        let path = self.folder.join(hex(version)).join(CODE);
        match fs::read(&path) {
            Ok(code) if Digest::of(&code) == expected => Ok(code),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Refusal::file(&path, error))
            }
            _ => Err(changed("archive")),
        }
    }

    /// It blocks. The files lie outside the state folder, from which no sandbox is given anything.
    pub(super) fn unpack(&self, code: &[u8], bounds: Bounds) -> Result<Unpacked> {
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix(&self.prefix).permissions(private).tempdir();
        let unpacked = Unpacked(folder.map_err(Refusal::internal)?);
        match lazaret_image::unpack_files(code, &unpacked.path(), bounds) {
            Ok(()) => Ok(unpacked),
            Err(Error::Invalid(cause)) => {
                Err(Kind::Usage
                    .refuse("invalid_archive", format!("the archive is refused: {cause}")))
            }
            Err(Error::TooLarge(cause)) => {
                // It may be the hub's disk that is full, and the words then name a path.
                tracing::warn!("an upload is too large to unpack: {cause}");
                let Bounds { size, entries, .. } = bounds;
                let message = format!(
                    "unpacked, an upload may hold {size} bytes and {entries} files \
                     (submissions.size, submissions.entries); put large things in an image"
                );
                Err(Kind::TooLarge.refuse("upload_too_large", message))
            }
            Err(other) => Err(Refusal::internal(other)),
        }
    }

    /// Removes every other version, unless a sandbox still runs in its image.
    pub(super) async fn keep_only(&self, versions: Vec<Digest>) {
        let kept: HashSet<_> = versions.into_iter().map(|one| self.folder.join(hex(one))).collect();
        let all: Vec<_> = entries(&self.folder).map(|entry| entry.path()).collect();
        for folder in all.into_iter().filter(|folder| !kept.contains(folder)) {
            if !is_in_use(&folder.join(IMAGES)).await
                && let Err(error) = tokio::fs::remove_dir_all(&folder).await
            {
                tracing::warn!("cannot remove {}: {error}", folder.display());
            }
        }
    }
}

async fn is_in_use(images: &Path) -> bool {
    let cache = images.exists().then(|| Cache::open(images, Bounds::default()).ok()).flatten();
    let Some(cache) = cache else { return false };
    cache.list().await.is_ok_and(|all| all.iter().any(|image| image.in_use))
}

/// What is at each path in a folder, in words that differ whenever the contents do. It blocks.
pub(super) fn inventory(folder: &Path) -> Result<BTreeMap<String, String>> {
    let describe = |entry: walkdir::Result<walkdir::DirEntry>| {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type());
        let what = if kind.is_symlink() {
            format!("link to {}", fs::read_link(path)?.as_os_str().as_bytes().escape_ascii())
        } else if kind.is_file() {
            let executable = entry.metadata()?.permissions().mode() & 0o111 != 0;
            let kind = if executable { "program" } else { "file" };
            format!("{kind} {}", Digest::of_reader(File::open(path)?)?)
        } else {
            if kind.is_dir() { "folder" } else { "special" }.into()
        };
        let name = path.strip_prefix(folder).unwrap_or(path).as_os_str().as_bytes();
        io::Result::Ok((name.escape_ascii().to_string(), what))
    };
    let all = walkdir::WalkDir::new(folder).min_depth(1).into_iter().map(describe);
    all.collect::<io::Result<_>>().map_err(|error| Refusal::file(folder, error))
}
