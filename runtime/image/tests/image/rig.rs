//! Writes layers and layouts, however wrong, and reads trees back.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lazaret_image::{Bounds, Cache, Digest, Error, Image, Local};
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

pub(crate) const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Default)]
pub(crate) struct Layer(pub(crate) Vec<u8>);

impl Layer {
    /// A layer from lines: `a/` is a folder, `a=text` a file, `a -> b` a symbolic link, `a => b` a
    /// hard link, and anything else an empty file.
    pub(crate) fn of(lines: &[impl AsRef<str>]) -> Vec<u8> {
        let mut layer = Self::default();
        for line in lines.iter().map(AsRef::as_ref) {
            let (kind, path, link, content) = if let Some((path, to)) = line.split_once(" -> ") {
                (EntryType::Symlink, path, to, "")
            } else if let Some((path, to)) = line.split_once(" => ") {
                (EntryType::Link, path, to, "")
            } else if let Some((path, content)) = line.split_once('=') {
                (EntryType::Regular, path, "", content)
            } else {
                (
                    if line.ends_with('/') { EntryType::Directory } else { EntryType::Regular },
                    line,
                    "",
                    "",
                )
            };
            layer.add(kind, path, link, content.as_bytes(), |_| {});
        }
        layer.end()
    }

    /// Names go in GNU's long form, past the checks of the `tar` crate.
    pub(crate) fn add(
        &mut self,
        kind: EntryType,
        path: &str,
        link: &str,
        content: &[u8],
        edit: impl FnOnce(&mut Header),
    ) {
        self.raw(EntryType::GNULongName, path.as_bytes(), |_| {});
        if !link.is_empty() {
            self.raw(EntryType::GNULongLink, link.as_bytes(), |_| {});
        }
        self.raw(kind, content, edit);
    }

    pub(crate) fn raw(&mut self, kind: EntryType, content: &[u8], edit: impl FnOnce(&mut Header)) {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(1000);
        edit(&mut header);
        header.set_cksum();
        self.0.extend([header.as_bytes(), content].concat());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
    }

    pub(crate) fn end(mut self) -> Vec<u8> {
        self.0.extend([0; 1024]);
        self.0
    }
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

pub(crate) fn configuration(layers: &[Vec<u8>]) -> Value {
    let diff_ids: Vec<_> = layers.iter().map(|layer| Digest::of(layer)).collect();
    json!({ "os": "linux", "architecture": ARCHITECTURE, "rootfs": { "diff_ids": diff_ids } })
}

pub(crate) struct Layout(pub(crate) PathBuf);

impl Layout {
    pub(crate) fn blob(&self, kind: &str, bytes: &[u8]) -> Value {
        let kind = format!("application/vnd.oci.image.{kind}");
        let blob = json!({ "mediaType": kind, "digest": Digest::of(bytes), "size": bytes.len() });
        fs::create_dir_all(self.0.join("blobs/sha256")).unwrap();
        fs::write(self.path(&blob), bytes).unwrap();
        blob
    }

    pub(crate) fn path(&self, blob: &Value) -> PathBuf {
        self.0.join("blobs").join(blob["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub(crate) fn manifest(&self, configuration: &Value, blobs: &[Vec<u8>]) -> Value {
        let config = self.blob("config.v1+json", configuration.to_string().as_bytes());
        let layers: Vec<_> = blobs.iter().map(|blob| self.blob("layer.v1.tar", blob)).collect();
        json!({ "schemaVersion": 2, "config": config, "layers": layers })
    }

    pub(crate) fn entry(&self, document: &Value) -> Value {
        self.blob("manifest.v1+json", document.to_string().as_bytes())
    }

    pub(crate) fn image(&self, layers: &[Vec<u8>]) -> Value {
        self.entry(&self.manifest(&configuration(layers), layers))
    }

    pub(crate) fn index(&self, entries: &[Value]) -> Local {
        let index = json!({ "schemaVersion": 2, "manifests": entries });
        fs::write(self.0.join("index.json"), index.to_string()).unwrap();
        Local { path: self.0.clone(), name: None }
    }
}

pub(crate) struct Rig {
    pub(crate) folder: TempDir,
    pub(crate) cache: Cache,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn with(edit: impl FnOnce(&mut Bounds)) -> Self {
        // In memory where possible: each new image waits for its whole file system to be flushed.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let mut bounds = Bounds::default();
        bounds.keep_free = 0;
        edit(&mut bounds);
        Self { cache: Cache::open(&folder.path().join("cache"), bounds).unwrap(), folder }
    }

    pub(crate) fn layout(&self) -> Layout {
        Layout(tempfile::tempdir_in(&self.folder).unwrap().keep())
    }

    pub(crate) async fn load(&self, local: &Local) -> Result<Image, Error> {
        Ok(self.cache.load(local, Arc::new(|_| {})).await?.0)
    }

    pub(crate) async fn unpack(&self, layers: &[Vec<u8>]) -> Result<Image, Error> {
        let layout = self.layout();
        self.load(&layout.index(&[layout.image(layers)])).await
    }

    /// The names in one of the cache's own folders.
    pub(crate) fn kept(&self, part: &str) -> Vec<PathBuf> {
        let folder = self.folder.path().join("cache/v1").join(part);
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    /// Checks that loading fails with these words, and leaves nothing behind.
    pub(crate) fn refused(&self, loaded: Result<Image, Error>, words: &str) {
        let message = loaded.map(|image| listing(&image)).unwrap_err().to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
        assert!(self.kept("roots").is_empty() && self.kept("scratch").is_empty());
    }
}

/// Every entry, by its path in the image.
pub(crate) fn entries(image: &Image) -> BTreeMap<String, fs::Metadata> {
    fn walk(root: &Path, folder: &Path, all: &mut BTreeMap<String, fs::Metadata>) {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let (path, metadata) = (entry.path(), entry.metadata().unwrap());
            if metadata.is_dir() {
                walk(root, &path, all);
            }
            all.insert(path.strip_prefix(root).unwrap().to_str().unwrap().into(), metadata);
        }
    }
    let mut all = BTreeMap::new();
    walk(&image.tree(), &image.tree(), &mut all);
    all
}

/// The tree, in the lines of [`Layer::of`].
pub(crate) fn listing(image: &Image) -> Vec<String> {
    let line = |(name, metadata): (String, fs::Metadata)| {
        let path = image.tree().join(&name);
        match metadata.mode() & 0o170000 {
            0o040000 => format!("{name}/"),
            0o120000 => format!("{name} -> {}", path.read_link().unwrap().display()),
            0o100000 => format!("{name}={}", fs::read_to_string(path).unwrap()),
            other => panic!("{name} is of the type {other:o}"),
        }
    };
    entries(image).into_iter().map(line).collect()
}
