//! An image's files as a tree in memory. Layers are applied here, where `/` is the image's root
//! and no link can lead anywhere else. Writing it out enters only folders that it has just made.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use crate::budget::{BLOCK, Budget};
use crate::error::{At, Error, Result, quote};
use crate::layer::{Change, Content, Kind, parts, split};

const LONGEST_NAME: usize = 255;
/// With the cache's own path before it, this must fit Linux's 4,096 bytes.
const LONGEST_PATH: usize = 3072;
const DEEPEST: usize = 128;
/// The names that one lookup may pass, links' included. This also ends loops.
const MOST_STEPS: usize = 512;

type Name = Rc<[u8]>;

#[derive(Default)]
pub(crate) struct Tree {
    time: u32,
    entries: BTreeMap<Name, Node>,
}

enum Node {
    Folder(Tree),
    Leaf(Leaf),
}

#[derive(Clone)]
enum Leaf {
    File(Rc<Content>),
    Symlink { text: Rc<[u8]>, time: u32 },
    Special,
}

fn wrong(path: &[u8], why: &str) -> Error {
    Error::Invalid(format!("the entry {} {why}", quote(path)))
}

impl Tree {
    /// A tree that was written out earlier. Its files will be linked, and not copied.
    pub(crate) fn scan(folder: &Path) -> Result<Self> {
        let time = |metadata: &fs::Metadata| u32::try_from(metadata.mtime()).unwrap_or_default();
        let mut tree = Self { time: time(&folder.metadata().at(folder)?), ..Self::default() };
        for entry in fs::read_dir(folder).at(folder)? {
            let entry = entry.at(folder)?;
            let place = entry.path();
            let metadata = entry.metadata().at(&place)?;
            let node = if metadata.is_dir() {
                Node::Folder(Self::scan(&place)?)
            } else if metadata.is_symlink() {
                let text = fs::read_link(&place).at(&place)?.as_os_str().as_bytes().into();
                Node::Leaf(Leaf::Symlink { text, time: time(&metadata) })
            } else {
                Node::Leaf(Leaf::File(Rc::new(Content { place, size: metadata.len() })))
            };
            tree.entries.insert(entry.file_name().as_bytes().into(), node);
        }
        Ok(tree)
    }

    /// Applies one layer. Its whiteouts come first, as they hide only what lies below it.
    pub(crate) fn apply(&mut self, changes: Vec<Change>, budget: &Budget) -> Result<()> {
        let hides = |change: &&Change| matches!(change.kind, Kind::Whiteout | Kind::Opaque);
        // A folder that replaces a link comes with an opaque mark, which is not for the link's end.
        for Change { path, .. } in changes.iter().filter(|c| matches!(c.kind, Kind::Folder)) {
            let (folder, name) = split(path);
            if let Some(folder) = self.folder(parts(folder))
                && matches!(folder.entries.get(name), Some(Node::Leaf(_)))
            {
                folder.entries.remove(name);
            }
        }
        for Change { path, kind, .. } in changes.iter().filter(hides) {
            let (folder, name) =
                if matches!(kind, Kind::Opaque) { (&path[..], None) } else { with_name(path) };
            let folder = self.resolve(folder)?;
            match (self.folder(folder.iter().map(|name| &name[..])), name) {
                (Some(folder), Some(name)) => drop(folder.entries.remove(name)),
                (Some(folder), None) => folder.entries.clear(),
                (None, _) => {}
            }
        }
        changes.into_iter().try_for_each(|change| self.add(change, budget))
    }

    fn add(&mut self, Change { path, kind, time }: Change, budget: &Budget) -> Result<()> {
        let leaf = match kind {
            Kind::Whiteout | Kind::Opaque => return Ok(()),
            Kind::Folder => None,
            Kind::File(content) => Some(Leaf::File(content)),
            Kind::Symlink(text) => Some(Leaf::Symlink { text, time }),
            Kind::Special => Some(Leaf::Special),
            Kind::HardLink(target) => {
                let leaf = self.leaf(&target)?.ok_or_else(|| {
                    wrong(&path, &format!("is a hard link to {}, which is no file", quote(&target)))
                })?;
                // A setup's copy and a disk's tables pay for each name, so each name counts.
                match &leaf {
                    Leaf::File(content) => budget.content(content.size)?,
                    Leaf::Symlink { text, .. } => budget.name(text.len())?,
                    Leaf::Special => {}
                }
                Some(leaf)
            }
        };
        let (folder, name) = split(&path);
        let folder = self.make_folder(folder, budget)?;
        match (leaf, folder.entries.get_mut(name)) {
            (None, _) if name.is_empty() => folder.time = time,
            _ if name.is_empty() => return Err(wrong(b"/", "is not a folder")),
            _ if name.len() > LONGEST_NAME => return Err(wrong(&path, "has too long a name")),
            (None, Some(Node::Folder(existing))) => existing.time = time,
            (leaf, _) => {
                let empty = || Node::Folder(Self { time, ..Self::default() });
                folder.entries.insert(name.into(), leaf.map_or_else(empty, Node::Leaf));
            }
        }
        Ok(())
    }

    /// The folder at `path`, made with those above it if it is missing.
    pub(crate) fn make_folder(&mut self, path: &[u8], budget: &Budget) -> Result<&mut Self> {
        let names = self.resolve(path)?;
        let length: usize = names.iter().map(|name| name.len() + 1).sum();
        if names.len() >= DEEPEST
            || length + LONGEST_NAME > LONGEST_PATH
            || names.iter().any(|name| name.len() > LONGEST_NAME)
        {
            return Err(wrong(path, "lies too deep, or has too long a name"));
        }
        names.into_iter().try_fold(self, |folder, name| {
            if !folder.entries.contains_key(&name) {
                budget.entry(name.len())?;
            }
            match folder.entries.entry(name).or_insert_with(|| Node::Folder(Self::default())) {
                Node::Folder(inner) => Ok(inner),
                Node::Leaf(_) => Err(wrong(path, "is used as a folder, and is not one")),
            }
        })
    }

    fn leaf(&mut self, path: &[u8]) -> Result<Option<Leaf>> {
        let (folder, name) = split(path);
        let folder = self.resolve(folder)?;
        Ok(
            match self.folder(folder.iter().map(|name| &name[..])).and_then(|f| f.entries.get(name))
            {
                Some(Node::Leaf(leaf)) => Some(leaf.clone()),
                _ => None,
            },
        )
    }

    /// The folder at these names, following no link.
    fn folder<'a>(&mut self, mut names: impl Iterator<Item = &'a [u8]>) -> Option<&mut Self> {
        names.try_fold(self, |folder, name| match folder.entries.get_mut(name)? {
            Node::Folder(inner) => Some(inner),
            Node::Leaf(_) => None,
        })
    }

    /// The names that `path` comes to once every link in it is followed. They need not exist.
    fn resolve(&self, path: &[u8]) -> Result<Vec<Name>> {
        let endless = || wrong(path, "lies too deep, or behind too many links");
        let mut ahead: Vec<&[u8]> = parts(path).rev().take(MOST_STEPS + 1).collect();
        let mut behind: Vec<(&[u8], Option<&Self>)> = Vec::new();
        let mut steps = 0;
        while let Some(name) = ahead.pop() {
            steps += 1;
            if steps + ahead.len() > MOST_STEPS {
                return Err(endless());
            }
            if name == b".." {
                behind.pop();
                continue;
            }
            let here = behind.last().map_or(Some(self), |(_, folder)| *folder);
            match here.and_then(|folder| folder.entries.get(name)) {
                Some(Node::Leaf(Leaf::Symlink { text, .. })) => {
                    if text.starts_with(b"/") {
                        behind.clear();
                    }
                    // Slashes and dots cost time too.
                    steps += text.len() / 64;
                    ahead.extend(parts(text).rev());
                }
                Some(Node::Folder(inner)) => behind.push((name, Some(inner))),
                _ => behind.push((name, None)),
            }
        }
        Ok(behind.into_iter().map(|(name, _)| name.into()).collect())
    }

    /// Writes the tree as the new folder `to`, and gives the bytes in its files.
    pub(crate) fn write(&self, to: &Path, budget: &Budget) -> Result<u64> {
        self.write_folder(to, budget, &mut HashSet::new())
    }

    fn write_folder(&self, to: &Path, budget: &Budget, seen: &mut HashSet<u64>) -> Result<u64> {
        fs::create_dir(to).at(to)?;
        fs::set_permissions(to, Permissions::from_mode(0o755)).at(to)?;
        let mut size = 0;
        for (name, node) in &self.entries {
            budget.occupy(BLOCK)?;
            let path = to.join(OsStr::from_bytes(name));
            match node {
                Node::Folder(inner) => size += inner.write_folder(&path, budget, seen)?,
                Node::Leaf(Leaf::File(content)) => {
                    fs::hard_link(&content.place, &path).at(&path)?;
                    if seen.insert(content.place.metadata().at(&path)?.ino()) {
                        size += content.size;
                    }
                }
                Node::Leaf(Leaf::Symlink { text, time }) => {
                    symlink(OsStr::from_bytes(text), &path).at(&path)?;
                    set_time(&path, *time)?;
                }
                Node::Leaf(Leaf::Special) => {}
            }
        }
        set_time(to, self.time)?;
        Ok(size)
    }
}

fn with_name(path: &[u8]) -> (&[u8], Option<&[u8]>) {
    let (folder, name) = split(path);
    (folder, Some(name))
}

fn set_time(path: &Path, seconds: u32) -> Result<()> {
    let time = Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).at(path)
}
