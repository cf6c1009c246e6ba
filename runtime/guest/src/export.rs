//! Sends files to the host, which checks every name and holds them to the sandbox's limits.
//!
//! The agent may be running. It can then spoil what is sent, but not stall the guest.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use lazaret_guest_protocol::files::{Item, Kind, Piece, Selection, WORKSPACE, read_chunks};
use lazaret_guest_protocol::frame;
use lazaret_guest_protocol::mux::Stream;

use crate::layer::{Inventory, NOT_OF_THE_ROOT};

const ROOT: &str = "/";

pub(crate) async fn run(inventory: &Inventory, mut stream: Stream) -> io::Result<()> {
    let selection = frame::read(&mut stream).await?;
    let mut export =
        Export { stream, base: ROOT.into(), names: None, earlier: None, at: PathBuf::new() };
    let sent = export.all(selection, inventory).await;
    let end = sent.map_err(|error| format!("cannot read {}: {error}", export.at.display()));
    frame::write(&mut export.stream, &Piece::End(end)).await
}

struct Export<'a> {
    stream: Stream,
    /// What paths are relative to.
    base: PathBuf,
    /// The first name of each file that has several, if they are to stay one file.
    names: Option<HashMap<(u64, u64), Bytes>>,
    /// What to leave out unless it has changed.
    earlier: Option<&'a Inventory>,
    at: PathBuf,
}

impl<'a> Export<'a> {
    async fn all(&mut self, selection: Selection, inventory: &'a Inventory) -> io::Result<()> {
        match selection {
            Selection::Path(path) => {
                self.at = path.into();
                self.base = self.at.parent().ok_or(io::ErrorKind::InvalidInput)?.into();
                self.tree(vec![self.at.clone()]).await
            }
            Selection::Workspace => {
                self.names = Some(HashMap::new());
                self.tree(WORKSPACE.iter().rev().map(|top| self.base.join(top)).collect()).await
            }
            Selection::Changes => {
                (self.names, self.earlier) = (Some(HashMap::new()), Some(inventory));
                for path in inventory.removed() {
                    let item =
                        Item { path: self.name(path), mode: 0, modified: 0, kind: Kind::Removed };
                    frame::write(&mut self.stream, &Piece::Item(item)).await?;
                }
                let mut tops = entries(Path::new(ROOT))?;
                tops.retain(|top| !NOT_OF_THE_ROOT.iter().any(|own| top == Path::new(own)));
                self.tree(tops).await
            }
        }
    }

    async fn tree(&mut self, mut pending: Vec<PathBuf>) -> io::Result<()> {
        let mut opened = Vec::new();
        let mut first = true;
        let sent = async {
            while let Some(path) = pending.pop() {
                self.at.clone_from(&path);
                let metadata = match path.symlink_metadata() {
                    Err(error) if error.kind() == io::ErrorKind::NotFound && !first => continue,
                    other => other?,
                };
                first = false;
                // The guest has no capability to override a mode, but it is the owner.
                let needed = if metadata.is_dir() { 0o500 } else { 0o400 };
                if metadata.mode() & needed != needed {
                    set_mode(&path, metadata.mode() | needed)?;
                    opened.push((path.clone(), metadata.mode()));
                }
                if !self.earlier.is_some_and(|earlier| earlier.is_unchanged(&path, &metadata)) {
                    self.item(&path, &metadata).await?;
                }
                if metadata.is_dir() {
                    pending.extend(entries(&path)?);
                }
            }
            Ok(())
        };
        let sent = sent.await;
        for (path, mode) in opened.into_iter().rev() {
            let _ = set_mode(&path, mode);
        }
        sent
    }

    async fn item(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let name = self.name(path);
        let mut file = None;
        let kind = if metadata.is_dir() {
            Kind::Folder
        } else if metadata.is_symlink() {
            Kind::Link(bytes(&fs::read_link(path)?))
        } else if !metadata.is_file() {
            return Ok(());
        } else if let Some(names) = self.names.as_mut().filter(|_| metadata.nlink() > 1)
            && let first = names.entry((metadata.dev(), metadata.ino())).or_insert(name.clone())
            && *first != name
        {
            Kind::Alias(first.clone())
        } else {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            file = Some(File::options().read(true).custom_flags(flags).open(path)?);
            Kind::File(metadata.len())
        };
        let (mode, modified) = (metadata.mode() & 0o777, metadata.mtime().max(0).unsigned_abs());
        let item = Item { path: name, mode, modified, kind };
        frame::write(&mut self.stream, &Piece::Item(item)).await?;

        let Some(file) = file else { return Ok(()) };
        // A file that shrinks meanwhile is filled up to the size that was announced.
        for chunk in read_chunks(file.chain(io::repeat(0)), metadata.len()) {
            frame::write(&mut self.stream, &Piece::Data(chunk?)).await?;
        }
        Ok(())
    }

    fn name(&self, path: &Path) -> Bytes {
        bytes(path.strip_prefix(&self.base).unwrap_or(path))
    }
}

/// Last name first, for a stack.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort_by(|a, b| b.cmp(a));
    Ok(paths)
}

fn bytes(path: &Path) -> Bytes {
    Bytes::copy_from_slice(path.as_os_str().as_bytes())
}

/// Never through a link, which the agent may have put there to have the guest's own files changed.
pub(crate) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let file =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    if file.metadata()?.is_symlink() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    fs::set_permissions(format!("/proc/self/fd/{}", file.as_raw_fd()), Permissions::from_mode(mode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_is_never_set_through_a_link() {
        let folder = std::env::temp_dir().join(format!("lazaret-guest-{}", std::process::id()));
        let (file, link) = (folder.join("file"), folder.join("link"));
        fs::create_dir(&folder).unwrap();
        fs::write(&file, "").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        set_mode(&file, 0o640).unwrap();
        assert!(set_mode(&link, 0).is_err());
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o640);
        fs::remove_dir_all(folder).unwrap();
    }
}
