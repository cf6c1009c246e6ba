//! The files in the working folder: those that come with a command, and those that it changes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use lazaret_guest_protocol::files::read_chunks;
use lazaret_guest_protocol::interpreter::{HOME, MOST_FILES, Reply, is_name};

use super::console::Host;

/// Where programs are told to keep what nobody wants back.
const SCRATCH: &str = ".tmp";
/// These hold installed packages, as does a folder with `pyvenv.cfg`.
const PASSED_OVER: [&str; 3] = ["__pycache__", "node_modules", "site-packages"];
const MOST_ENTRIES: usize = 50_000;
/// A file's time moves in ticks of up to this, so a second change so soon may leave it as it was.
const TICK: Duration = Duration::from_millis(20);
const LARGEST_COMPARED: u64 = 1 << 20;

/// The files as the host knows them.
pub(super) struct Workspace {
    known: BTreeMap<String, Seen>,
    wanted: BTreeSet<String>,
}

struct Seen {
    stamp: Stamp,
    /// Of its content, if its stamp was too young to go by.
    hash: Option<u64>,
}

type Stamp = (u64, u64, i64, i64);

/// The files of one command, on their way in.
pub(super) struct Arrivals<'a> {
    workspace: &'a mut Workspace,
    open: Option<(String, File)>,
    problem: Option<String>,
}

fn place(name: &str) -> PathBuf {
    Path::new(HOME).join(name)
}

/// Never a link or a pipe, which code in the background may have put there.
fn open(name: &str) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(place(name))
}

fn hash(name: &str) -> Option<u64> {
    let (mut content, mut hasher) = (Vec::new(), DefaultHasher::new());
    open(name).ok()?.take(LARGEST_COMPARED).read_to_end(&mut content).ok()?;
    hasher.write(&content);
    Some(hasher.finish())
}

fn stamp(file: &Metadata) -> Stamp {
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

impl Seen {
    fn now(name: &str, file: &Metadata) -> Self {
        let is_old = file.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > TICK));
        Self { stamp: stamp(file), hash: if is_old { None } else { hash(name) } }
    }

    fn still_is(&self, name: &str, file: &Metadata) -> bool {
        self.stamp == stamp(file) && self.hash.is_none_or(|before| hash(name) == Some(before))
    }
}

/// The regular files that are neither hidden nor part of a package, and whether that is all of them.
fn listed() -> (BTreeMap<String, Metadata>, bool) {
    let (mut files, mut folders) = (BTreeMap::new(), vec![String::new()]);
    let (mut count, mut is_whole) = (0, true);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(place(&folder)).into_iter().flatten().flatten() {
            count += 1;
            if count > MOST_ENTRIES {
                return (files, false);
            }
            let last = entry.file_name();
            let Ok(found) = entry.metadata() else { continue };
            if last.as_encoded_bytes().starts_with(b".") || PASSED_OVER.iter().any(|it| last == *it)
            {
                continue;
            }
            let name = last.to_str().map(|last| format!("{folder}{last}"));
            match name.filter(|name| is_name(name)) {
                None => is_whole = false,
                Some(name) if found.is_file() => drop(files.insert(name, found)),
                Some(name) if found.is_dir() && !entry.path().join("pyvenv.cfg").exists() => {
                    folders.push(name + "/");
                }
                Some(_) => {}
            }
        }
    }
    (files, is_whole)
}

impl Workspace {
    /// Whatever is there already has been restored, and is no news.
    pub(super) fn open() -> Self {
        let seen = |(name, file): (String, Metadata)| (name.clone(), Seen::now(&name, &file));
        Self { known: listed().0.into_iter().map(seen).collect(), wanted: BTreeSet::new() }
    }

    pub(super) fn arrivals(&mut self) -> Arrivals<'_> {
        self.wanted.clear();
        let _ = fs::create_dir(place(SCRATCH));
        Arrivals { workspace: self, open: None, problem: None }
    }

    pub(super) async fn send_changes(&mut self, host: &mut Host<'_>) -> io::Result<()> {
        // They then come with the next command.
        if host.has_left {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (mut files, is_whole) = listed();
        host.truncated |= !is_whole;
        let (mut sent, mut named, mut known) = (0, Vec::new(), BTreeMap::new());
        for name in &self.wanted {
            match place(name).symlink_metadata().ok().filter(Metadata::is_file) {
                Some(file) => drop(files.insert(name.clone(), file)),
                None => {
                    host.print(Reply::Stderr, format!("there is no file {name}\n").as_bytes())
                        .await;
                }
            }
        }
        let mut changed = Vec::new();
        for (name, file) in files {
            let is_same = self.known.get(&name).is_some_and(|seen| seen.still_is(&name, &file));
            if !is_same || self.wanted.contains(&name) {
                changed.push((!self.wanted.contains(&name), file.len(), name.clone()));
            }
            known.insert(name.clone(), Seen::now(&name, &file));
        }
        // The small first, so that one large file cannot crowd out a plot.
        changed.sort();
        for (_, size, name) in changed {
            match open(&name).ok().filter(|_| size <= host.room && sent < MOST_FILES) {
                Some(file) => {
                    sent += 1;
                    send_file(name, file, size, host).await?;
                }
                None => named.push(Reply::LeftOut(name)),
            }
        }
        let is_gone =
            |name: &&String| !known.contains_key(*name) && place(name).symlink_metadata().is_err();
        named.extend(self.known.keys().filter(is_gone).cloned().map(Reply::Removed));
        host.truncated |= named.len() > MOST_FILES;
        for reply in named.iter().take(MOST_FILES) {
            host.send(reply).await?;
        }
        self.known = known;
        Ok(())
    }
}

async fn send_file(name: String, file: File, size: u64, host: &mut Host<'_>) -> io::Result<()> {
    host.room -= size;
    host.send(&Reply::File(name, size)).await?;
    // A file that shrinks meanwhile is filled up to the size that was announced.
    for chunk in read_chunks(file.chain(io::repeat(0)), size) {
        host.send(&Reply::Data(chunk?)).await?;
    }
    Ok(())
}

impl Arrivals<'_> {
    pub(super) fn create(&mut self, name: String) {
        self.close();
        let path = place(&name);
        let _ = fs::remove_file(&path);
        let folder = fs::create_dir_all(path.parent().unwrap_or(&path));
        match folder.and_then(|()| File::create_new(&path)) {
            Ok(file) => self.open = Some((name, file)),
            Err(error) => self.fail(&name, &error),
        }
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        if let Some(Err(error)) = self.open.as_mut().map(|(_, file)| file.write_all(bytes))
            && let Some((name, _)) = self.open.take()
        {
            let _ = fs::remove_file(place(&name));
            self.fail(&name, &error);
        }
    }

    pub(super) fn fetch(&mut self, name: String) {
        self.workspace.wanted.insert(name);
    }

    pub(super) fn finish(mut self) -> Result<(), String> {
        self.close();
        self.problem.map_or(Ok(()), Err)
    }

    fn fail(&mut self, name: &str, error: &io::Error) {
        self.problem.get_or_insert(format!("nothing was run: cannot write {name}: {error}\n"));
    }

    fn close(&mut self) {
        if let Some((name, file)) = self.open.take()
            && let Ok(file) = file.metadata()
        {
            self.workspace.known.insert(name.clone(), Seen::now(&name, &file));
        }
    }
}
