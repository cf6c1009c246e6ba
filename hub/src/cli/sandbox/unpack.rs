//! Unpacks a tar whose content an agent chose. It writes only under one name in one folder: each
//! step down is opened without following links, and no existing file is written through.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, symlinkat, unlinkat};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use crate::text::quote;

pub(super) fn unpack(tar: impl Read, folder: &Path, name: &OsStr) -> io::Result<()> {
    let top = OwnedFd::from(File::open(folder)?);
    for entry in Archive::new(tar).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        write(&mut entry, &top, &path, name).map_err(|error| {
            io::Error::other(format!("{}: {error}", quote(&path.to_string_lossy())))
        })?;
    }
    Ok(())
}

fn write(entry: &mut Entry<impl Read>, top: &OwnedFd, path: &Path, name: &OsStr) -> io::Result<()> {
    let is_plain = path.components().all(|step| matches!(step, Component::Normal(_)));
    let (true, Some(parent), Some(last)) =
        (is_plain && path.starts_with(name), path.parent(), path.file_name())
    else {
        return Err(io::Error::other("the sandbox sent a name outside what was asked for"));
    };
    let folder = parent.iter().try_fold(top.try_clone()?, |above, step| enter(&above, step))?;
    let make_way = || match unlinkat(&folder, last, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        result => result,
    };
    match (entry.header().entry_type(), entry.link_name()?) {
        (EntryType::Directory, _) => enter(&folder, last).map(drop),
        (EntryType::Symlink, Some(target)) => {
            Ok(make_way().and_then(|()| symlinkat(&*target, &folder, last))?)
        }
        (EntryType::Regular, _) => {
            let mode = if entry.header().mode()? & 0o100 == 0 { 0o644 } else { 0o755 };
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            make_way()?;
            let mut file = File::from(openat(&folder, last, flags, Mode::from_raw_mode(mode))?);
            io::copy(entry, &mut file).map(drop)
        }
        _ => Err(io::Error::other("it is not a file, a folder or a symbolic link")),
    }
}

fn enter(above: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    match mkdirat(above, name, Mode::from_raw_mode(0o755)) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(above, name, flags, Mode::empty()).map_err(|error| match error {
        Errno::LOOP | Errno::NOTDIR => {
            io::Error::other("a file or a link is where a folder must be")
        }
        other => other.into(),
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Written into the header as they are, since the builder refuses bad names.
    fn tar(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, kind, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            let content: &[u8] = if *kind == EntryType::Regular { b"theirs" } else { b"" };
            header.set_entry_type(*kind);
            header.set_mode(0o6777);
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn files_folders_and_links_arrive_without_special_modes() {
        let root = tempfile::tempdir().unwrap();
        let entries = [("out/a/f", EntryType::Regular, ""), ("out/l", EntryType::Symlink, "a/f")];
        for _ in 0..2 {
            unpack(&*tar(&entries), root.path(), "out".as_ref()).unwrap();
        }
        assert_eq!(fs::read(root.path().join("out/l")).unwrap(), b"theirs");
        let mode = fs::metadata(root.path().join("out/a/f")).unwrap().permissions().mode();
        assert_eq!(mode & 0o7122, 0o100);
    }

    #[test]
    fn nothing_is_written_outside_the_name_that_was_asked_for() {
        use EntryType::{Directory, Fifo, Link, Regular, Symlink};
        let mut random = SmallRng::seed_from_u64(6);
        for _ in 0..300 {
            let root = tempfile::tempdir().unwrap();
            let (ours, folder) = (root.path().join("ours"), root.path().join("to"));
            fs::create_dir_all(folder.join("out")).unwrap();
            fs::write(&ours, "ours").unwrap();
            fs::hard_link(&ours, folder.join("out/hard")).unwrap();
            let (top, absolute) = (root.path().to_str().unwrap(), ours.to_str().unwrap());
            let names = [
                "out/l",
                "out/l",
                "out/l/ours",
                "out/l/new",
                "out/hard",
                "out/../x",
                "x",
                "../ours",
                absolute,
            ];
            let targets = ["..", "../..", "../../ours", top, absolute];
            let kinds = [Regular, Regular, Symlink, Symlink, Directory, Link, Fifo];
            for _ in 0..random.random_range(1..12) {
                let entry = (
                    *names.choose(&mut random).unwrap(),
                    *kinds.choose(&mut random).unwrap(),
                    *targets.choose(&mut random).unwrap(),
                );
                let _ = unpack(&*tar(&[entry]), &folder, "out".as_ref());
            }
            let count = |folder: &Path| fs::read_dir(folder).unwrap().count();
            assert_eq!((count(root.path()), count(&folder)), (2, 1));
            assert_eq!(fs::read(&ours).unwrap(), b"ours");
        }
    }
}
