//! Leases, pruning, added layers, and several writers at once.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use lazaret_image::{Progress, Reference, Watcher};

use crate::rig::{Layer, Rig, listing};

#[tokio::test]
async fn pruning_spares_what_is_named_or_held() {
    let (rig, tag): (_, Reference) = (Rig::new(), "named".parse().unwrap());
    let image = async |line| rig.unpack(&[Layer::of(&[line])]).await.unwrap();
    rig.cache.tag(&tag, &image("named=1").await).await.unwrap();
    let (held, unused) = (image("held=1").await, image("unused=1").await.digest());
    fs::write(held.disk(), "a disk").unwrap();
    let prune = async || rig.cache.prune(|| Ok(vec![tag.to_string()])).await.unwrap();

    let pruned = prune().await;
    assert_eq!((pruned.removed, pruned.in_use), (vec![unused], vec![held.digest()]));
    assert!(pruned.freed > 0);
    assert_eq!(listing(&held), ["held=1"]);
    let (disk, digest) = (held.disk(), held.digest());
    drop(held);
    assert_eq!(prune().await.removed, [digest]);
    assert!(!disk.exists());
    assert_eq!(listing(&rig.cache.find(&tag).await.unwrap().unwrap()), ["named=1"]);
    assert_eq!(rig.cache.list().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_damaged_record_is_named_and_can_be_pruned() {
    let rig = Rig::new();
    let layout = rig.layout();
    let local = layout.index(&[layout.image(&[Layer::of(&["a=1"])])]);
    let record = rig.load(&local).await.unwrap().tree().with_file_name("image.json");
    fs::write(record, "{").unwrap();
    assert!(rig.load(&local).await.unwrap_err().to_string().contains("lazaret image prune"));
    rig.cache.prune(|| Ok(vec![local.to_string()])).await.unwrap();
    assert_eq!(listing(&rig.load(&local).await.unwrap()), ["a=1"]);
}

#[tokio::test]
async fn an_added_layer_makes_an_image_of_its_own() {
    let rig = Rig::new();
    let base = rig.unpack(&[Layer::of(&["a=1", "b=2", "c/d=3", "e -> c"])]).await.unwrap();
    let before = listing(&base);
    let draft = rig.cache.draft("recipe").await.unwrap();
    assert!(draft.kept().unwrap().is_none());
    fs::write(draft.layer(), Layer::of(&["a=4", ".wh.b", "e/f=5"])).unwrap();
    let made = draft.apply(&base).await.unwrap();
    draft.keep(&made).await.unwrap();
    assert_ne!(made.digest(), base.digest());
    assert_eq!(listing(&base), before);

    drop(base);
    assert_eq!(rig.cache.prune(|| Ok(vec!["recipe".into()])).await.unwrap().removed.len(), 1);
    let kept = rig.cache.draft("recipe").await.unwrap().kept().unwrap().unwrap();
    assert_eq!(listing(&kept), ["a=4", "c/", "c/d=3", "c/f=5", "e -> c"]);
}

#[tokio::test]
async fn many_who_ask_at_once_unpack_once() {
    let (rig, unpacked) = (Rig::new(), Arc::new(AtomicUsize::new(0)));
    let layout = rig.layout();
    let local = layout.index(&[layout.image(&[Layer::of(&["a=1"])])]);
    let load = |_| {
        let (unpacked, started) = (unpacked.clone(), std::sync::Once::new());
        let watcher: Watcher = Arc::new(move |_: Progress| {
            started.call_once(|| _ = unpacked.fetch_add(1, Ordering::Relaxed));
        });
        rig.cache.load(&local, watcher)
    };
    for loaded in join_all((0..6).map(load)).await {
        assert_eq!(listing(&loaded.unwrap().0), ["a=1"]);
    }
    assert_eq!(unpacked.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn one_image_may_arrive_under_many_names_at_once() {
    let (rig, layers) = (Rig::new(), [Layer::of(&["a=1"])]);
    for loaded in join_all((0..6).map(|_| rig.unpack(&layers))).await {
        assert_eq!(listing(&loaded.unwrap()), ["a=1"]);
    }
    assert_eq!((rig.kept("roots").len(), rig.kept("scratch").len()), (1, 0));
}

#[tokio::test]
async fn work_under_way_is_neither_swept_nor_pruned() {
    let rig = Rig::new();
    let draft = rig.cache.draft("recipe").await.unwrap();
    fs::write(draft.layer(), Layer::of(&["b=2"])).unwrap();
    let base = rig.unpack(&[Layer::of(&["a=1"])]).await.unwrap();
    let mut pruning = std::pin::pin!(rig.cache.prune(|| Ok(Vec::new())));
    assert!(futures_util::FutureExt::now_or_never(&mut pruning).is_none());
    let made = draft.apply(&base).await.unwrap();
    drop(draft);
    assert_eq!(pruning.await.unwrap().in_use.len(), 2);
    assert_eq!(listing(&made), ["a=1", "b=2"]);
}
