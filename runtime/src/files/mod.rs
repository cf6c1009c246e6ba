//! Files into and out of a sandbox, which on the host are only ever tar archives: no name that a
//! guest chose is opened here.

mod manifest;
mod packing;
mod unpacking;

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;

use lazaret_guest_protocol::files::{Piece, Selection};
use lazaret_guest_protocol::mux::Opener;
use lazaret_guest_protocol::{Purpose, frame};
use tokio::sync::mpsc;

pub use self::manifest::{Change, ChangeKind, Manifest};
use self::packing::Packer;
use crate::error::Context;
use crate::outcome::printable;
use crate::{Error, Limits};

const QUEUED_PIECES: usize = 8;

/// Writes what the guest sends to `tar`, or only looks at it. A failure leaves no file.
pub(crate) async fn export(
    opener: &Opener,
    selection: Selection,
    tar: Option<&Path>,
    limits: &Limits,
) -> Result<Manifest, Error> {
    let output: Box<dyn Write + Send> = match tar {
        Some(tar) => Box::new(BufWriter::new(
            File::create(tar).trying_to(format_args!("create {}", tar.display()))?,
        )),
        None => Box::new(io::sink()),
    };
    let mut unfinished = Unfinished(tar);
    let (sender, pieces) = mpsc::channel(QUEUED_PIECES);
    let packer = Packer::new(selection.clone(), limits.disk, pieces);
    let packing = tokio::task::spawn_blocking(move || packer.pack(output));
    let receiving = async move {
        let mut stream = opener.open(Purpose::Export).await?;
        frame::write(&mut stream, &selection).await?;
        loop {
            let piece = frame::read(&mut stream).await?;
            let last = matches!(piece, Piece::End(_));
            if sender.send(piece).await.is_err() || last {
                return io::Result::Ok(());
            }
        }
    };
    let mut packing = std::pin::pin!(packing);
    let packed = tokio::select! {
        packed = &mut packing => packed,
        received = receiving => received.map_err(broken).map(|()| packing)?.await,
    };
    let manifest =
        packed.trying_to("copy files")?.map_err(|error| Error::Files(error.to_string()))?;
    unfinished.0 = None;
    Ok(manifest)
}

pub(crate) async fn import(opener: &Opener, folder: &str, tar: &Path) -> Result<(), Error> {
    let action = format!("read {}", tar.display());
    let archive = BufReader::new(File::open(tar).trying_to(&action)?);
    let (sender, mut pieces) = mpsc::channel(QUEUED_PIECES);
    let unpacking = tokio::task::spawn_blocking(move || unpacking::unpack(archive, &sender));

    let mut stream = opener.open(Purpose::Import).await.map_err(broken)?;
    frame::write(&mut stream, &folder).await.map_err(broken)?;
    while let Some(piece) = pieces.recv().await {
        frame::write(&mut stream, &piece).await.map_err(broken)?;
    }
    unpacking.await.trying_to(&action)?.trying_to(&action)?;
    frame::write(&mut stream, &Piece::End(Ok(()))).await.map_err(broken)?;
    match frame::read(&mut stream).await.map_err(broken)? {
        Piece::End(end) => end.map_err(|reason| Error::Files(printable(&reason))),
        _ => Err(broken(io::ErrorKind::InvalidData.into())),
    }
}

fn broken(error: io::Error) -> Error {
    Error::Files(format!("the sandbox broke off copying files: {error}"))
}

struct Unfinished<'a>(Option<&'a Path>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        let _ = self.0.map(fs::remove_file);
    }
}

/// Whether a path is relative, with no empty part and no `.` or `..`.
fn is_plain(path: &[u8]) -> bool {
    !path.contains(&0)
        && path.split(|&byte| byte == b'/').all(|part| !matches!(part, b"" | b"." | b".."))
}
