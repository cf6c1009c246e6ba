//! Sends the regular files in `/out` to the host, which holds them to the output limit.
//!
//! None of the agent's processes is left by now, so nothing changes under the walk.

use std::fs::{self, DirEntry, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lazaret_guest_protocol::Event;
use lazaret_guest_protocol::files::read_chunks;

use crate::control::Host;

const OUT: &str = "/out";

pub(crate) async fn send(host: &mut Host) -> io::Result<()> {
    let mut folders = vec![PathBuf::from(OUT)];
    while let Some(folder) = folders.pop() {
        make_readable(&folder)?;
        let mut entries = fs::read_dir(&folder)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_cached_key(DirEntry::file_name);
        for entry in entries {
            // This is the type of the entry itself: a link is neither.
            let kind = entry.file_type()?;
            if kind.is_dir() {
                folders.push(entry.path());
            } else if kind.is_file() {
                send_file(host, &entry.path()).await?;
            }
        }
    }
    Ok(())
}

async fn send_file(host: &mut Host, path: &Path) -> io::Result<()> {
    make_readable(path)?;
    let file = File::open(path)?;
    let name = path.strip_prefix(OUT).unwrap_or(path).to_string_lossy().into_owned();
    let size = file.metadata()?.len();
    host.send(&Event::File { name, size }).await?;
    for chunk in read_chunks(file, size) {
        host.send(&Event::Data(chunk?)).await?;
    }
    Ok(())
}

/// The guest has no capability to override a mode, but it is the owner.
fn make_readable(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o700))
}
