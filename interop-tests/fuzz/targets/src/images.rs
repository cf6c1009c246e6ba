//! Layers, submitted code, and the documents and archives that make an image of layers.

#[path = "../../../../runtime/image/tests/image/rig.rs"]
#[allow(dead_code, clippy::panic, reason = "only its writers are needed")]
mod rig;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use lazaret_image::{Bounds, Cache, Digest, Local, unpack_files};
use rig::{ARCHITECTURE, Layer, Layout, configuration};
use serde_json::json;
use tar::EntryType;
use tokio::runtime::{Builder, Runtime};

use crate::unpacking::{MARGIN, below, temporary, walk, with_checksums};
use crate::{Parser, Seeds, text, texts};

pub(crate) const PARSERS: &[Parser] =
    &[(tars, files), (|| texts([LAYERS]), layers), (layouts, layout), (archives, archive)];

const LAYERS: &str =
    "a/\na/b=c\nd -> ../a\ne -> /\nf => a/b\n\nd/g=h\ne/i/j\na/.wh.b\ni/.wh..wh..opq";

fn bounds() -> Bounds {
    let mut bounds = Bounds::default();
    (bounds.size, bounds.entries, bounds.keep_free) = (64 << 10, 32, 0);
    bounds
}

/// Leaves out what could reach beyond the temporary folder `top`, even if a link were followed.
fn stays_below(top: &Path, tars: &[Vec<u8>]) -> Option<()> {
    let mut names = Vec::new();
    for tar in tars {
        for entry in tar::Archive::new(&tar[..]).entries().ok()?.map_while(Result::ok) {
            names.push(entry.path_bytes().into_owned());
            names.extend(entry.link_name_bytes().map(Vec::from));
        }
    }
    let parts = names.iter().flat_map(|name| name.split(|byte| *byte == b'/'));
    let climbs = parts.filter(|part| *part == b"..").count();
    let top = top.as_os_str().as_encoded_bytes();
    let is_near = |name: &Vec<u8>| !name.starts_with(b"/") || name.starts_with(top);
    (climbs < MARGIN / 4 && names.iter().all(is_near)).then_some(())
}

/// A tree is within its bounds, holds nothing special, and shares no file with any other folder.
fn check_tree(tree: &Path) {
    let all = walk(tree);
    for (path, entry) in all.iter().filter(|(_, entry)| !entry.is_symlink()) {
        assert!([0o40755, 0o100755, 0o100644].contains(&entry.mode()), "{path:?}");
        let names = all.iter().filter(|(_, other)| other.ino() == entry.ino()).count();
        assert!(entry.is_dir() || entry.nlink() == names as u64, "{path:?}");
    }
    let size: u64 = all.iter().filter(|it| it.1.is_file()).map(|it| it.1.len()).sum();
    assert!(size <= bounds().size && all.len() as u64 <= bounds().entries);
}

fn tars() -> Seeds {
    let mut plain = Layer::default();
    plain.raw(EntryType::XHeader, b"13 mtime=1.5\n", |_| {});
    plain.raw(EntryType::Regular, b"b", |header| header.set_path("a").unwrap());
    plain.raw(EntryType::Fifo, b"", |header| header.set_path("c").unwrap());
    vec![plain.0, Layer::of(&["a -> ..", "a/b=c"]), Layer::of(&["a", "b => a"])]
}

fn files(input: &[u8]) -> Option<()> {
    let (top, tars) = (temporary(), [with_checksums(input)]);
    stays_below(top.path(), &tars)?;
    below(top.path(), |home| {
        let tree = home.join("tree");
        let unpacked = unpack_files(&tars[0], &tree, bounds());
        assert!(walk(home).iter().all(|(path, _)| path.starts_with(&tree)));
        unpacked.ok().map(|()| check_tree(&tree))
    })
}

/// Gives what the image's files hold. Beside its tree, the cache has only names of its own.
fn load(top: &Path, local: &Local) -> Option<Seeds> {
    const OWN: &str = "v1 lock blobs roots names turns scratch image.json";
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    below(top, |home| {
        let cache = Cache::open(home, bounds()).unwrap();
        let loaded = RUNTIME.block_on(cache.load(local, Arc::new(|_| {})));
        let tree = loaded.ok().map(|(image, _)| image.tree());
        for (path, _) in walk(home) {
            let name = path.file_name().unwrap();
            let is_own = name.len() == 64 || OWN.split(' ').any(|own| name == own);
            assert!(is_own || tree.as_ref().is_some_and(|tree| path.starts_with(tree)), "{path:?}");
        }
        check_tree(tree.as_ref()?);
        let files = walk(&tree?).into_iter().filter(|(_, entry)| entry.is_file());
        Some(files.map(|(path, _)| fs::read(path).unwrap()).collect())
    })
}

/// The lines of [`Layer::of`], with an empty one between layers. A link to `/` leads to a folder of
/// the target's own.
fn layers(input: &[u8]) -> Option<()> {
    let (top, source) = (temporary(), temporary());
    let decoy = top.path().join(["down"; MARGIN / 2].join("/"));
    let lines = text(input)?.replace("> /", &format!("> {}/", decoy.display()));
    let layer = |lines: &str| Layer::of(&lines.lines().collect::<Vec<_>>());
    let tars: Vec<_> = lines.split("\n\n").take(4).map(layer).collect();
    stays_below(top.path(), &tars)?;
    let layout = Layout(source.path().into());
    load(top.path(), &layout.index(&[layout.image(&tars)])).map(drop)
}

fn layouts() -> Seeds {
    let kind = "application/vnd.oci.image";
    let platform = format!(r#""os":"linux","architecture":"{ARCHITECTURE}""#);
    let index = format!(r#"{{"schemaVersion":2,"manifests":[{{@,"platform":{{{platform}}}}}]}}"#);
    let config = format!(r#""config":{{@,"mediaType":"{kind}.config.v1+json"}}"#);
    let layers = format!(r#""layers":[{{#,"mediaType":"{kind}.layer.v1.tar"}}]"#);
    let run = r#""config":{"Entrypoint":[""],"Cmd":["a"],"Env":["A=b"],"WorkingDir":"c/../d"}"#;
    texts([format!(
        "{index}\n{index}\n{{\"schemaVersion\":2,{config},{layers}}}\n\
         {{{platform},{run},\"rootfs\":{{\"diff_ids\":[%]}}}}"
    )])
}

/// Digests tie an image's files to the one layer that there is.
fn only_the_layer(local: &Local) -> Option<()> {
    let files = load(temporary().path(), local)?;
    assert!(files.is_empty() || files == [b"b"]);
    Some(())
}

/// `index.json`, and then a blob on each line. `@` stands for the digest and size of the next line,
/// `#` for those of a layer, and `%` for its digest alone.
fn layout(input: &[u8]) -> Option<()> {
    let (source, tar) = (temporary(), Layer::of(&["a=b"]));
    let layout = Layout(source.path().into());
    let store = |bytes: &[u8]| {
        format!(r#""digest":{},"size":{}"#, layout.blob("", bytes)["digest"], bytes.len())
    };
    let (layer, digest) = (store(&tar), json!(Digest::of(&tar)).to_string());
    let index = text(input)?.lines().rev().take(8).fold(String::new(), |next, line| {
        line.replace('@', &store(next.as_bytes())).replace('#', &layer).replace('%', &digest)
    });
    fs::write(layout.0.join("index.json"), index).unwrap();
    only_the_layer(&Local { path: layout.0, name: None })
}

/// The output of `docker save`.
fn archives() -> Seeds {
    let (mut archive, tars) = (Layer::default(), [Layer::of(&["a=b"])]);
    let saved = json!([{ "Config": "c.json", "RepoTags": ["a:1"], "Layers": ["d/layer.tar"] }]);
    for (name, content) in [("manifest.json", saved), ("c.json", configuration(&tars))] {
        let content = content.to_string();
        archive.raw(EntryType::Regular, content.as_bytes(), |it| it.set_path(name).unwrap());
    }
    archive.add(EntryType::Symlink, "d/layer.tar", "../e", b"", |_| {});
    archive.raw(EntryType::Regular, &tars[0], |it| it.set_path("e").unwrap());
    vec![archive.0]
}

fn archive(input: &[u8]) -> Option<()> {
    let source = temporary();
    let path = source.path().join("image.tar");
    fs::write(&path, with_checksums(input)).unwrap();
    only_the_layer(&Local { path, name: None })
}
