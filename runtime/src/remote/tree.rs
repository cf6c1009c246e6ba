//! Carries a folder over a stream, as a tar archive. A tree arrives with the same modes, times and
//! hard links, so that both ends make the same disk of it, and so the same measurement.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tar::{Archive, Builder, EntryType, Header};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use super::Line;
use super::wire::{self, Ask, Kind, Stream};
use crate::Error;
use crate::error::blocking;

const BUFFER: usize = 64 << 10;
const MOST_MEMORY_FILES: usize = 16;

/// A tree that a worker has, until this is dropped.
pub(super) struct Sent {
    pub(super) id: String,
    _held: std::sync::Mutex<Stream>,
}

/// A stream for a blocking thread, which is let go once nobody waits for it.
struct Bridge(Stream, CancellationToken);

/// Reads no more than a cell allows, since `tar` holds a long name or a sparse file's map in memory.
struct Rationed<'a>(&'a mut dyn Read, &'a Cell<u64>);

fn wait<T>(given_up: &CancellationToken, io: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let done = tokio::runtime::Handle::current().block_on(given_up.run_until_cancelled(io));
    done.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
}

impl Read for Bridge {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        match wait(&self.1, self.0.read(to))? {
            // `tar` would take an archive that stops between two entries for a whole one.
            0 if !to.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            count => Ok(count),
        }
    }
}

impl Write for Bridge {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        wait(&self.1, self.0.write(from))
    }

    fn flush(&mut self) -> io::Result<()> {
        wait(&self.1, self.0.flush())
    }
}

impl Read for Rationed<'_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        if self.1.get() == 0 {
            return Err(io::Error::other("their headers are too long"));
        }
        let count = (&mut *self.0).take(self.1.get()).read(to)?;
        self.1.set(self.1.get() - count as u64);
        Ok(count)
    }
}

/// Gives a worker a folder, less the entries at its top that are `left_out`.
pub(super) async fn send(
    line: &dyn Line,
    kind: Kind,
    folder: &Path,
    left_out: &'static [&str],
) -> Result<Sent, Error> {
    let id = uuid::Uuid::new_v4().simple().to_string();
    let mut stream = wire::ask(line, &Ask::Tree { id: id.clone(), kind }).await?;
    if wire::answer(line, &mut stream).await? {
        stream = write(stream, folder.into(), left_out).await.map_err(|error| match error {
            Error::Io { error, .. } if error.kind() == io::ErrorKind::WriteZero => wire::lost(line),
            other => other,
        })?;
        wire::answer::<()>(line, &mut stream).await?;
    }
    Ok(Sent { id, _held: stream.into() })
}

pub(super) async fn write(
    stream: Stream,
    folder: PathBuf,
    left_out: &'static [&str],
) -> Result<Stream, Error> {
    let mut bridge = Bridge(stream, CancellationToken::new());
    let _given_up = bridge.1.clone().drop_guard();
    let write = move || {
        pack(BufWriter::with_capacity(BUFFER, &mut bridge), &folder, left_out)?;
        Ok(bridge.0)
    };
    blocking("send files", write).await
}

/// Hands `unpack` the archive. The stream is of no further use for reading.
pub(super) async fn read(
    stream: Stream,
    unpack: impl FnOnce(&mut dyn Read) -> io::Result<()> + Send + 'static,
) -> Result<(Stream, Result<(), Error>), Error> {
    let mut bridge = Bridge(stream, CancellationToken::new());
    let _given_up = bridge.1.clone().drop_guard();
    let read = move || {
        let read = unpack(&mut BufReader::with_capacity(BUFFER, &mut bridge));
        let read = read.map_err(|error| Error::Io { action: "receive files".into(), error });
        Ok((bridge.0, read))
    };
    blocking("receive files", read).await
}

fn pack(mut to: impl Write, root: &Path, left_out: &[&str]) -> io::Result<()> {
    // Dropped after an error, it would end the archive as if that were whole.
    let mut tar = ManuallyDrop::new(Builder::new(&mut to));
    let mut linked = HashMap::<_, PathBuf>::new();
    tar.follow_symlinks(false);
    let mut pending = vec![PathBuf::from(".")];
    while let Some(name) = pending.pop() {
        let (path, facts) = (root.join(&name), root.join(&name).symlink_metadata()?);
        let first = (facts.is_file() && facts.nlink() > 1)
            .then(|| linked.entry((facts.dev(), facts.ino())).or_insert_with(|| name.clone()));
        match first.filter(|first| **first != name) {
            Some(first) => {
                let mut header = Header::new_gnu();
                header.set_metadata(&facts);
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                tar.append_link(&mut header, &name, first)?;
            }
            None => tar.append_path_with_name(&path, &name)?,
        }
        for entry in facts.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten()
        {
            let child = entry?.file_name();
            if name != Path::new(".") || !left_out.iter().any(|it| child == *it) {
                pending.push(name.join(child));
            }
        }
    }
    tar.finish()?;
    tar.get_mut().flush()
}

/// A tree from a hub, which a worker trusts.
pub(super) fn unpack(from: &mut dyn Read, root: &Path) -> io::Result<()> {
    fs::create_dir_all(root)?;
    let (mut tar, mut made) = (Archive::new(from), Vec::new());
    tar.set_preserve_permissions(true);
    for entry in tar.entries()? {
        let mut entry = entry?;
        let (path, header) = (root.join(entry.path()?), entry.header());
        let mode = header.entry_type().is_dir().then_some(header.mode()?);
        made.push((path.clone(), header.mtime()?.cast_signed(), mode));
        if !entry.unpack_in(root)? {
            return Err(io::Error::other("a name leaves its folder"));
        }
        if mode.is_some() {
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
        }
    }
    // Only now, since filling a folder needs the right to, and changes its time.
    for (path, seconds, mode) in made.into_iter().rev() {
        mode.iter()
            .try_for_each(|mode| fs::set_permissions(&path, Permissions::from_mode(*mode)))?;
        let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(CWD, &path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

/// A machine's files from a worker, which a hub does not trust with its disk: a few new, plain
/// files of at most `most` bytes in all, and none that is `reserved`.
pub(super) fn unpack_memory(
    from: &mut dyn Read,
    folder: &Path,
    mut most: u64,
    reserved: &[&str],
) -> io::Result<()> {
    let refuse = || Err(io::Error::other("they are not those of a saved machine"));
    let headers = (64 << 10) + most / 256;
    let allowed = Cell::new(headers);
    let mut tar = Archive::new(Rationed(from, &allowed));
    for (count, entry) in tar.entries()?.enumerate() {
        let mut entry = entry?;
        let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        let parts: Vec<_> = path.components().filter(|part| *part != Component::CurDir).collect();
        let place = match parts[..] {
            _ if count > MOST_MEMORY_FILES || entry.size() > most => return refuse(),
            [] if kind.is_dir() => continue,
            [Component::Normal(name)]
                if (kind.is_file() || kind.is_gnu_sparse())
                    && !reserved.iter().any(|it| name == *it) =>
            {
                folder.join(name)
            }
            _ => return refuse(),
        };
        most -= entry.size();
        allowed.set(entry.size());
        entry.unpack(&place)?;
        allowed.set(headers);
        fs::set_permissions(place, Permissions::from_mode(0o644))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_tree_arrives_so_alike_that_it_makes_the_same_disk() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to, first, second] = ["from", "to", "1", "2"].map(|it| folder.path().join(it));
        let deep = from.join("é".repeat(90)).join("inner");
        fs::create_dir_all(&deep).unwrap();
        fs::write(deep.join("file"), "content").unwrap();
        fs::set_permissions(deep.join("file"), Permissions::from_mode(0o4755)).unwrap();
        fs::hard_link(deep.join("file"), from.join("again")).unwrap();
        symlink("/no/such/target", from.join("link")).unwrap();
        for path in [&from, &deep, &deep.join("file")] {
            fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }

        let mut archive = Vec::new();
        pack(&mut archive, &from, &[]).unwrap();
        unpack(&mut &archive[..], &to).unwrap();
        lazaret_boot::write_disk(&from, &first).unwrap();
        lazaret_boot::write_disk(&to, &second).unwrap();
        assert!(fs::read(first).unwrap() == fs::read(second).unwrap());
    }

    #[tokio::test]
    async fn an_archive_that_stops_between_two_entries_is_not_whole() {
        let (folder, mut archive) = (tempfile::tempdir().unwrap(), Vec::new());
        pack(&mut archive, folder.path(), &[]).unwrap();
        for (length, is_whole) in [(archive.len(), true), (512, false)] {
            let (mut ours, theirs) = tokio::io::duplex(BUFFER);
            ours.write_all(&archive[..length]).await.unwrap();
            drop(ours);
            let root = folder.path().join("copy");
            let (_, outcome) =
                read(Box::new(theirs), move |from| unpack(from, &root)).await.unwrap();
            assert_eq!(outcome.is_ok(), is_whole);
        }
    }

    #[test]
    fn a_worker_can_write_only_a_few_small_plain_files() {
        let is_taken = |entries: &[(&str, EntryType, usize)]| {
            let (folder, mut tar) = (tempfile::tempdir().unwrap(), Builder::new(Vec::new()));
            for &(name, kind, size) in entries {
                let mut header = Header::new_gnu();
                header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
                header.set_entry_type(kind);
                header.set_link_name("/etc/passwd").unwrap();
                header.set_size(size as u64);
                header.set_cksum();
                tar.append(&header, &vec![1; size][..]).unwrap();
            }
            let archive = tar.into_inner().unwrap();
            unpack_memory(&mut &archive[..], folder.path(), 1 << 20, &["saved.json"]).is_ok()
        };
        let file = |name, size| (name, EntryType::Regular, size);
        assert!(is_taken(&[
            (".", EntryType::Directory, 0),
            file("./memory", 1 << 19),
            file("state", 9)
        ]));
        for refused in [
            vec![file("../beside", 1)],
            vec![file("saved.json", 1)],
            vec![("memory", EntryType::Symlink, 0)],
            vec![("memory", EntryType::Link, 0)],
            vec![file("a", 1 << 19), file("b", (1 << 19) + 1)],
            vec![("pax", EntryType::XHeader, 1 << 19), file("a", 1)],
            vec![file("a", 0); MOST_MEMORY_FILES + 2],
        ] {
            assert!(!is_taken(&refused), "{refused:?}");
        }
    }
}
