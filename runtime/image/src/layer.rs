//! Reads one layer's tar into a list of changes. Files' contents go to numbered files, so nothing
//! that the layer says becomes a path on the host here.

use std::cell::Cell;
use std::fs::Permissions;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use tar::{Entry, EntryType};

use crate::budget::{Budget, Metered};
use crate::error::{At, Error, Result, quote};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// `tar` reads an entry's long names and attributes into memory whole.
const LARGEST_HEADER: u64 = 1 << 20;
const LONGEST_LINK: usize = 4095;
const LAYER: &str = "a layer";

/// One entry of a layer. Its path is relative to the root, with no empty, `.` or `..` part.
pub(crate) struct Change {
    pub(crate) path: Vec<u8>,
    pub(crate) kind: Kind,
    /// Seconds since 1970.
    pub(crate) time: u32,
}

pub(crate) enum Kind {
    Folder,
    File(Rc<Content>),
    Symlink(Rc<[u8]>),
    HardLink(Vec<u8>),
    /// A device or a named pipe, which hides what was there and is itself left out.
    Special,
    /// The path is gone from the layers below.
    Whiteout,
    /// All that the layers below have in this folder is gone.
    Opaque,
}

/// A file on the host that already has its final content, mode and time.
pub(crate) struct Content {
    pub(crate) place: PathBuf,
    pub(crate) size: u64,
}

/// Goes by the first bytes: `docker save` and some registries label layers wrongly.
pub(crate) fn decompressed<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(4).read_to_end(&mut start)?;
    let format = Compression::of(&start);
    let source = BufReader::with_capacity(64 << 10, io::Cursor::new(start).chain(source));
    format.reader(source)
}

#[derive(PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub(crate) fn of(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            // The second is a skippable frame, which may come first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::None,
        }
    }

    fn reader<'a>(self, source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::None => Box::new(source),
            Self::Gzip => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(source))),
            Self::Zstd => Box::new(BufReader::new(zstd::Decoder::with_buffer(source)?)),
        })
    }
}

/// Stops `tar` from reading a header of any size.
#[derive(Default)]
pub(crate) struct HeaderLimit(Cell<Option<u64>>);

impl HeaderLimit {
    /// Runs `next`, which reads one header.
    pub(crate) fn around<T>(&self, next: impl FnOnce() -> T) -> T {
        self.0.set(Some(0));
        let entry = next();
        self.0.set(None);
        entry
    }

    pub(crate) fn count(&self, bytes: usize) -> Result<()> {
        self.0.set(self.0.get().map(|so_far| so_far + bytes as u64));
        match self.0.get() > Some(LARGEST_HEADER) {
            true => Err(Error::TooLarge("one of its entries has a header of over 1 MiB".into())),
            false => Ok(()),
        }
    }
}

/// Reads `tar` to its very end, and puts its files in the new folder `spool`.
pub(crate) fn read(tar: impl Read, spool: &Path, budget: &Budget) -> Result<Vec<Change>> {
    std::fs::create_dir(spool).at(spool)?;
    let header = HeaderLimit::default();
    let mut archive = tar::Archive::new(Metered(tar, |n| header.count(n).and(budget.read(n))));
    let mut entries = archive.entries().map_err(damaged)?;
    let mut changes = Vec::new();
    while let Some(entry) = header.around(|| entries.next()) {
        let mut entry = entry.map_err(damaged)?;
        let link = entry.link_name_bytes().map_or(0, |link| link.len());
        budget.entry(entry.path_bytes().len() + link)?;
        changes.extend(change(&mut entry, spool.join(changes.len().to_string()), budget)?);
        // A sparse entry that is passed over could otherwise yield zeros for days.
        let mut rest = Metered(entry, |count| budget.read(count));
        io::copy(&mut rest, &mut io::sink()).map_err(damaged)?;
    }
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(damaged)?;
    Ok(changes)
}

fn damaged(error: io::Error) -> Error {
    Error::reading(LAYER, error)
}

fn change(
    entry: &mut Entry<'_, impl Read>,
    place: PathBuf,
    budget: &Budget,
) -> Result<Option<Change>> {
    let entry_type = entry.header().entry_type();
    if entry_type.is_pax_global_extensions() {
        return Ok(None);
    }
    let written = entry.path_bytes().into_owned();
    let path = cleaned(&written)?;
    let wrong = |why: &str| Error::Invalid(format!("the entry {} {why}", quote(&written)));
    let (folder, name) = split(&path);
    // AUFS kept its own books in such folders.
    if parts(folder).any(|part| part.starts_with(WHITEOUT)) {
        return Ok(None);
    }
    if name == OPAQUE {
        return Ok(Some(Change { path: folder.into(), kind: Kind::Opaque, time: 0 }));
    }
    if let Some(gone) = name.strip_prefix(WHITEOUT) {
        if matches!(gone, b"" | b"." | b"..") {
            return Err(wrong("is a whiteout of no name"));
        }
        let path = cleaned(&[folder, b"/", gone].concat())?;
        return Ok(Some(Change { path, kind: Kind::Whiteout, time: 0 }));
    }

    let mut time = entry.header().mtime().unwrap_or_default();
    for attribute in entry.pax_extensions().map_err(damaged)?.into_iter().flatten().flatten() {
        if attribute.key_bytes().starts_with(b"GNU.sparse.") {
            return Err(wrong("is sparse in the PAX way; make the layer without `--sparse`"));
        }
        if let (Ok("mtime"), Ok(value)) = (attribute.key(), attribute.value()) {
            time = value.split('.').next().and_then(|whole| whole.parse().ok()).unwrap_or_default();
        }
    }
    let time = u32::try_from(time).unwrap_or(u32::MAX);
    let link = entry.link_name_bytes().unwrap_or_default().into_owned();
    let kind = match entry_type {
        EntryType::Directory => Kind::Folder,
        EntryType::Regular if written.ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let (file, size) = budget.copy(&mut *entry, &place, LAYER)?;
            if size != entry.size() {
                return Err(wrong("is cut short"));
            }
            // The agent is not the files' owner, and nothing is setuid.
            let executable = entry.header().mode().map_err(damaged)? & 0o111 != 0;
            let mode = Permissions::from_mode(if executable { 0o755 } else { 0o644 });
            file.set_permissions(mode).at(&place)?;
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(time.into()))
                .at(&place)?;
            Kind::File(Rc::new(Content { place, size }))
        }
        EntryType::Symlink if (1..=LONGEST_LINK).contains(&link.len()) && !link.contains(&0) => {
            Kind::Symlink(link.into())
        }
        EntryType::Symlink => return Err(wrong("is a link that no file system can hold")),
        EntryType::Link => Kind::HardLink(cleaned(&link)?),
        EntryType::Char | EntryType::Block | EntryType::Fifo => Kind::Special,
        _ => return Err(wrong("is of an unknown type")),
    };
    Ok(Some(Change { path, kind, time }))
}

/// The names in a path, less empty ones and `.`.
pub(crate) fn parts(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"."))
}

/// A clean path's folder and last name.
pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let mut halves = path.rsplitn(2, |byte| *byte == b'/');
    let name = halves.next().unwrap_or_default();
    (halves.next().unwrap_or_default(), name)
}

pub(crate) fn cleaned(path: &[u8]) -> Result<Vec<u8>> {
    if path.contains(&0) || parts(path).any(|part| part == b"..") {
        return Err(Error::Invalid(format!("the path {} holds `..` or a NUL", quote(path))));
    }
    Ok(parts(path).collect::<Vec<_>>().join(&b'/'))
}
