//! Reads a tar archive into the pieces that a guest takes.

use std::io::{self, Read};

use bytes::Bytes;
use lazaret_guest_protocol::files::{Item, Kind, Piece, read_chunks};
use tar::{Archive, EntryType};
use tokio::sync::mpsc::Sender;

use super::manifest::shown;

pub(super) fn unpack(tar: impl Read, pieces: &Sender<Piece>) -> io::Result<()> {
    let send = |piece| pieces.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe);
    for entry in Archive::new(tar).entries()? {
        let mut entry = entry?;
        let (header, name) = (entry.header(), entry.path_bytes());
        if header.entry_type() == EntryType::XGlobalHeader || matches!(&*name, b"." | b"./") {
            continue;
        }
        let (path, target) = (relative(&name)?, entry.link_name_bytes().unwrap_or_default());
        let kind = match header.entry_type() {
            EntryType::Directory => Kind::Folder,
            EntryType::Regular | EntryType::GNUSparse => Kind::File(entry.size()),
            EntryType::Symlink => Kind::Link(Bytes::copy_from_slice(&target)),
            EntryType::Link => Kind::Alias(relative(&target)?),
            _ => {
                return Err(io::Error::other(format!(
                    "{} is no file, folder or link",
                    shown(&path)
                )));
            }
        };
        let (mode, modified) = (header.mode()? & 0o777, header.mtime()?);
        send(Piece::Item(Item { path, mode, modified, kind }))?;

        let size = entry.size();
        for chunk in read_chunks(&mut entry, size) {
            send(Piece::Data(chunk?))?;
        }
    }
    Ok(())
}

fn relative(name: &[u8]) -> io::Result<Bytes> {
    let name = name.strip_prefix(b"./").unwrap_or(name);
    let name = name.strip_suffix(b"/").unwrap_or(name);
    match super::is_plain(name) {
        true => Ok(Bytes::copy_from_slice(name)),
        false => Err(io::Error::other(format!("`{}` is not a relative name", name.escape_ascii()))),
    }
}
