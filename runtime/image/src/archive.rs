//! Named files, whether they lie in a folder or in a tar.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use tar::EntryType;

use crate::budget::Budget;
use crate::documents::LARGEST_DOCUMENT;
use crate::error::{At, Error, Result, quote};
use crate::layer::{self, Compression, HeaderLimit, parts, split};

const MOST_LINKS: usize = 8;
const ARCHIVE: &str = "the archive";

pub(crate) enum Archive {
    Folder(PathBuf),
    Tar(PathBuf, HashMap<Vec<u8>, Member>),
}

pub(crate) enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` stores a repeated layer once.
    Link(Vec<u8>),
}

/// A tar whose headers are held to their limit.
struct Limited<'a>(File, &'a HeaderLimit);

impl Read for Limited<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.count(count).map_err(io::Error::other)?;
        Ok(count)
    }
}

impl Seek for Limited<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

impl Archive {
    /// A compressed tar is first written out, since its members are read in another order.
    pub(crate) fn open(path: &Path, budget: &Budget) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        let damaged = |error| Error::reading(ARCHIVE, error);
        let (mut path, mut start) = (path.to_owned(), Vec::new());
        File::open(&path).and_then(|file| file.take(4).read_to_end(&mut start)).at(&path)?;
        if Compression::of(&start) != Compression::None {
            let tar = layer::decompressed(File::open(&path).at(&path)?).map_err(damaged)?;
            path = budget.scratch.join("archive");
            budget.copy(tar, &path, ARCHIVE)?;
        }

        let header = HeaderLimit::default();
        let mut archive = tar::Archive::new(Limited(File::open(&path).at(&path)?, &header));
        let mut entries = archive.entries_with_seek().map_err(damaged)?;
        let mut members = HashMap::new();
        while let Some(entry) = header.around(|| entries.next()) {
            let entry = entry.map_err(|error| match Error::reading(ARCHIVE, error) {
                Error::Invalid(_) if members.is_empty() => not_an_image(),
                error => error,
            })?;
            let (name, link) = (entry.path_bytes(), entry.link_name_bytes().unwrap_or_default());
            budget.entry(2 * name.len() + link.len())?;
            let member = match entry.header().entry_type() {
                EntryType::Regular => {
                    Member::File { offset: entry.raw_file_position(), size: entry.size() }
                }
                EntryType::Link => Member::Link(joined(b"", &link)),
                EntryType::Symlink => Member::Link(joined(split(&name).0, &link)),
                _ => continue,
            };
            members.insert(joined(b"", &name), member);
        }
        Ok(Self::Tar(path, members))
    }

    /// A reader whose limit is the member's size.
    pub(crate) fn find(&self, name: &str) -> Result<Option<io::Take<File>>> {
        let mut name = layer::cleaned(name.as_bytes())?;
        match self {
            Self::Folder(folder) => {
                let path = folder.join(&*String::from_utf8_lossy(&name));
                if !path.is_file() {
                    return Ok(None);
                }
                let file = File::open(&path).at(&path)?;
                let size = file.metadata().at(&path)?.len();
                Ok(Some(file.take(size)))
            }
            Self::Tar(path, members) => {
                for _ in 0..MOST_LINKS {
                    match members.get(&name) {
                        Some(Member::File { offset, size }) => {
                            let mut file = File::open(path).at(path)?;
                            file.seek(SeekFrom::Start(*offset)).at(path)?;
                            return Ok(Some(file.take(*size)));
                        }
                        Some(Member::Link(target)) => name.clone_from(target),
                        None => break,
                    }
                }
                Ok(None)
            }
        }
    }

    pub(crate) fn member(&self, name: &str) -> Result<io::Take<File>> {
        self.find(name)?.ok_or_else(|| {
            Error::Invalid(format!("it lacks {}; save or copy it again", quote(name)))
        })
    }

    pub(crate) fn document(&self, name: &str) -> Result<Vec<u8>> {
        let (mut member, mut bytes) = (self.member(name)?, Vec::new());
        if member.limit() > LARGEST_DOCUMENT {
            return Err(Error::TooLarge(format!("its {} is over 4 MiB", quote(name))));
        }
        member.read_to_end(&mut bytes).map_err(|error| Error::reading(quote(name), error))?;
        Ok(bytes)
    }
}

pub(crate) fn not_an_image() -> Error {
    Error::NotFound(
        "it is neither an OCI layout nor an archive from `docker save` (`docker export` makes \
         none)"
            .into(),
    )
}

/// The member that `path` names, from `folder`.
fn joined(folder: &[u8], path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in parts(folder).chain(parts(path)) {
        if name == b".." {
            names.pop();
        } else {
            names.push(name);
        }
    }
    names.join(&b'/')
}
