//! What a layer can and cannot do to the tree.

use std::fs;
use std::os::unix::fs::MetadataExt;

use tar::EntryType;

use crate::rig::{Layer, Rig, entries, listing};

async fn tree(layers: &[&[&str]]) -> Vec<String> {
    let (rig, layers) = (Rig::new(), layers.iter().map(|lines| Layer::of(lines)));
    listing(&rig.unpack(&layers.collect::<Vec<_>>()).await.unwrap())
}

#[tokio::test]
async fn whiteouts_hide_only_what_lies_below() {
    let lower: &[&str] = &["a/old=1", "a/deep/old=2", "b/gone=3", "b/stays=4", "c/d/e=5", "f=6"];
    let upper = ["a/new=7", "a/.wh..wh..opq", "b/.wh.gone", ".wh.c", "f=8", ".wh.f", "x/.wh.none"];
    assert_eq!(tree(&[lower, &upper]).await, ["a/", "a/new=7", "b/", "b/stays=4", "f=8"]);
}

#[tokio::test]
async fn an_opaque_folder_that_replaces_a_link_leaves_the_links_end_alone() {
    let found = tree(&[&["usr/lib/a=1", "lib -> usr/lib"], &["lib/", "lib/.wh..wh..opq"]]).await;
    assert_eq!(found, ["lib/", "usr/", "usr/lib/", "usr/lib/a=1"]);
}

#[tokio::test]
async fn one_kind_of_entry_replaces_another() {
    let found = tree(&[&["a/b=1", "c=2", "d -> c", "e/f=3"], &["a=4", "c/", "d=5", "./e/"]]).await;
    assert_eq!(found, ["a=4", "c/", "d=5", "e/", "e/f=3"]);
}

#[tokio::test]
async fn a_hard_link_shares_its_file_until_one_is_replaced() {
    let (rig, upper) = (Rig::new(), Layer::of(&["a=22", "c => /b"]));
    let image = rig.unpack(&[Layer::of(&["a=1", "b => a"]), upper]).await.unwrap();
    assert_eq!(listing(&image), ["a=22", "b=1", "c=1"]);
    let found = entries(&image);
    assert_eq!((found["b"].ino(), found["b"].nlink(), image.size()), (found["c"].ino(), 2, 3));
}

#[tokio::test]
async fn links_are_followed_inside_the_image_only() {
    let rig = Rig::new();
    let outside = rig.folder.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("kept"), "host").unwrap();
    let (host, up) = (outside.display(), "../".repeat(20));
    let steal = Layer::of(&[format!("a -> {host}"), "stolen => a/kept".into()]);
    rig.refused(rig.unpack(&[steal]).await, "is no file");
    rig.refused(rig.unpack(&[Layer::of(&[format!("stolen => {host}/kept")])]).await, "is no file");

    let links = [format!("a -> {host}"), format!("b -> {up}{host}"), format!("c -> {host}/kept")];
    let writes = Layer::of(&["a/one=1", "b/two=2", "c=3", "a/.wh.kept", "b/.wh..wh..opq"]);
    let image = rig.unpack(&[Layer::of(&links), writes]).await.unwrap();
    let inside = image.tree().join(outside.strip_prefix("/").unwrap());
    assert!(inside.join("one").is_file() && inside.join("two").is_file());
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside.join("kept")).unwrap(), "host");
}

#[tokio::test]
async fn entries_that_make_no_sense_are_refused() {
    let (rig, long, deep) = (Rig::new(), "n".repeat(256), "d/".repeat(200));
    let (long_folder, wide) = (format!("{long}/a"), format!("{}/", "w".repeat(200)).repeat(20));
    let cases: [(&[&str], &str); 14] = [
        (&["../a=1"], "holds `..`"),
        (&["a/../../b=1"], "holds `..`"),
        (&["a => ../b"], "holds `..`"),
        (&["a\0b=1"], "NUL"),
        (&["a/.wh..."], "whiteout of no name"),
        (&["a/", "b => a"], "is no file"),
        (&["a=1", "a/b=2"], "is used as a folder"),
        (&["a -> b", "b -> a", "a/c=1"], "too many links"),
        (&[". -> /etc"], "is not a folder"),
        (&["a -> b\0c"], "no file system"),
        (&[&long], "too long a name"),
        (&[&long_folder], "too long a name"),
        (&[&deep], "too deep"),
        (&[&wide], "too deep"),
    ];
    for (lines, words) in cases {
        rig.refused(rig.unpack(&[Layer::of(lines)]).await, words);
    }
    let cut = Layer::of(&["a=12345"])[..1539].to_vec();
    rig.refused(rig.unpack(&[cut]).await, "cut short");
    rig.refused(rig.unpack(&[vec![0x1b; 2048]]).await, "cannot be read");
}

#[tokio::test]
async fn modes_are_plain_and_times_are_the_layers() {
    let mut layer = Layer::default();
    for (kind, path, mode, time) in [
        (EntryType::Directory, "closed", 0o000, 1),
        (EntryType::Regular, "closed/secret", 0o600, 2),
        (EntryType::Regular, "closed/sudo", 0o6700, 3),
        (EntryType::Regular, "implied/open", 0o666, 4),
        (EntryType::Symlink, "link", 0o777, 5),
        (EntryType::Char, "replaced", 0o666, 6),
        (EntryType::Block, "disk", 0o666, 7),
        (EntryType::Fifo, "pipe", 0o666, 8),
    ] {
        layer.add(kind, path, "closed", b"", |header| {
            header.set_mode(mode);
            header.set_mtime(time);
        });
    }
    layer.raw(EntryType::XHeader, b"14 mtime=9.75\n", |_| {});
    layer.add(EntryType::Regular, "pax", "", b"", |_| {});
    let rig = Rig::new();
    let image = rig.unpack(&[Layer::of(&["replaced=1"]), layer.end()]).await.unwrap();
    let describe = |(name, found): (String, fs::Metadata)| {
        format!("{name} {:o} {}", found.mode() & 0o7777, found.mtime())
    };
    assert_eq!(
        entries(&image).into_iter().map(describe).collect::<Vec<_>>().join(", "),
        "closed 755 1, closed/secret 644 2, closed/sudo 755 3, implied 755 0, implied/open 644 4, \
         link 777 5, pax 644 9"
    );
}
