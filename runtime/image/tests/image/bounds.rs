//! No image fills the disk or the memory.

use tar::EntryType;

use crate::rig::{Layer, Rig, configuration, gzip, zstd};

fn zeros(size: usize) -> Vec<u8> {
    let mut layer = Layer::default();
    layer.add(EntryType::Regular, "zeros", "", &vec![0; size], |_| {});
    layer.end()
}

#[tokio::test]
async fn size_counts_all_that_is_decompressed() {
    let rig = Rig::with(|bounds| bounds.size = 1 << 20);
    let padded = [zeros(1), vec![0; 2 << 20]].concat();
    for layers in [vec![zeros(2 << 20)], vec![zeros(600 << 10); 2], vec![padded]] {
        let (layout, blobs) = (rig.layout(), layers.iter().map(|l| zstd(l)).collect::<Vec<_>>());
        let entry = layout.entry(&layout.manifest(&configuration(&layers), &blobs));
        rig.refused(rig.load(&layout.index(&[entry])).await, "`images.size`");
    }
    let path = rig.folder.path().join("archive.tar.gz");
    std::fs::write(&path, gzip(&zeros(2 << 20))).unwrap();
    rig.refused(rig.load(&lazaret_image::Local { path, name: None }).await, "`images.size`");
    rig.unpack(&[zeros(600 << 10)]).await.unwrap();
}

#[tokio::test]
async fn the_holes_in_a_sparse_file_count() {
    let rig = Rig::with(|bounds| bounds.size = 1 << 20);
    for name in ["holes", ".wh.holes"] {
        let mut layer = Layer::default();
        layer.add(EntryType::GNUSparse, name, "", b"x", |header| {
            let header = header.as_gnu_mut().unwrap();
            header.set_real_size((8 << 20) + 1);
            header.sparse[0].set_offset(8 << 20);
            header.sparse[0].set_length(1);
        });
        rig.refused(rig.unpack(&[layer.end()]).await, "`images.size`");
    }
}

#[tokio::test]
async fn entries_count_with_their_implied_folders_and_their_names() {
    let rig = Rig::with(|bounds| bounds.entries = 10);
    let many: Vec<_> = (0..11).map(|n| n.to_string()).collect();
    for lines in [many, vec!["a/".repeat(11)], vec![format!("a -> {}", "b".repeat(3000))]] {
        rig.refused(rig.unpack(&[Layer::of(&lines)]).await, "`images.entries`");
    }
}

#[tokio::test]
async fn a_hard_link_costs_what_its_target_does() {
    let text = "t".repeat(1000);
    let (file, symlink) = (format!("a={}", text.repeat(300)), format!("a -> {text}"));
    for (target, bound) in [(file, "`images.size`"), (symlink, "`images.entries`")] {
        let rig = Rig::with(|bounds| (bounds.size, bounds.entries) = (1 << 20, 12));
        let linked = |count| {
            let links: Vec<_> = (0..count).map(|n| format!("{n} => a")).collect();
            [Layer::of(&[&target]), Layer::of(&links)]
        };
        rig.refused(rig.unpack(&linked(3)).await, bound);
        rig.unpack(&linked(2)).await.unwrap();
    }
}

#[tokio::test]
async fn a_header_is_not_read_into_memory_without_end() {
    let (rig, layer) = (Rig::new(), Layer::of(&["n".repeat(2 << 20)]));
    let path = rig.folder.path().join("archive.tar");
    std::fs::write(&path, &layer).unwrap();
    rig.refused(rig.unpack(&[layer]).await, "header of over 1 MiB");
    let archive = lazaret_image::Local { path, name: None };
    rig.refused(rig.load(&archive).await, "header of over 1 MiB");
}

#[tokio::test]
async fn the_disk_keeps_its_reserve() {
    let rig = Rig::with(|bounds| bounds.keep_free = 1 << 60);
    rig.refused(rig.unpack(&[zeros(1)]).await, "would fill the disk");
}
