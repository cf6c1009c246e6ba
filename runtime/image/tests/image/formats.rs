//! Layouts, archives, indexes and compressions, whole and damaged.

use std::fs;
use std::sync::Arc;

use lazaret_image::{Digest, Local};
use serde_json::{Value, json};
use tar::EntryType;

use crate::rig::{ARCHITECTURE, Layer, Rig, configuration, gzip, listing, zstd};

fn with(mut value: Value, key: &str, more: Value) -> Value {
    value[key] = more;
    value
}

#[tokio::test]
async fn layers_may_be_plain_gzip_or_zstd_in_several_frames() {
    let (rig, layers) = (Rig::new(), ["a=1", "b=2", "c=3"].map(|line| Layer::of(&[line])));
    let halves = |layer: &[u8], pack: fn(&[u8]) -> Vec<u8>| {
        [pack(&layer[..700]), pack(&layer[700..])].concat()
    };
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec();
    let chunked = [skippable.clone(), halves(&layers[2], zstd), skippable].concat();
    let (layout, blobs) = (rig.layout(), [layers[0].clone(), halves(&layers[1], gzip), chunked]);
    let entry = layout.entry(&layout.manifest(&configuration(&layers), &blobs));
    let image = rig.load(&layout.index(std::slice::from_ref(&entry))).await.unwrap();
    assert_eq!(listing(&image), ["a=1", "b=2", "c=3"]);
    assert_eq!(json!(image.digest()), entry["digest"]);
}

#[tokio::test]
async fn every_digest_and_size_is_checked() {
    let (rig, layers) = (Rig::new(), [Layer::of(&["a=1"])]);
    let other = [Layer::of(&["a=2"])];
    for (case, words) in [
        "its manifest should have",
        "its configuration should have",
        "its layer 1 should have",
        "its layer 1 should have",
        "its layer 1, decompressed, should have",
        "its layer 1 has",
        "its configuration names 0",
        "not plainly one index or one image",
        "no part of a plain container image",
        "lacks",
    ]
    .into_iter()
    .enumerate()
    {
        let layout = rig.layout();
        let mut manifest = layout.manifest(&configuration(&layers), &layers);
        let layer = layout.path(&manifest["layers"][0]);
        match case {
            1 => fs::write(layout.path(&manifest["config"]), "{}").unwrap(),
            2 => fs::write(layer, &other[0]).unwrap(),
            3 => fs::write(layer, &gzip(&layers[0])[..30]).unwrap(),
            4 => manifest = layout.manifest(&configuration(&other), &layers),
            5 => manifest["layers"][0]["size"] = json!(1),
            6 => manifest = layout.manifest(&configuration(&[]), &layers),
            7 => manifest["manifests"] = json!([]),
            8 => manifest["layers"][0]["mediaType"] = json!("application/x-encrypted"),
            9 => fs::remove_file(layer).unwrap(),
            _ => {}
        }
        let entry = layout.entry(&manifest);
        if case == 0 {
            fs::write(layout.path(&entry), format!("{manifest} ")).unwrap();
        }
        rig.refused(rig.load(&layout.index(&[entry])).await, words);
    }
}

#[tokio::test]
async fn an_index_gives_this_machines_image() {
    let rig = Rig::new();
    let layout = rig.layout();
    let entry = |os: &str, architecture: &str, variant: Option<&str>| {
        let image = layout.image(&[Layer::of(&[format!("for={os} {variant:?}")])]);
        let platform = json!({ "os": os, "architecture": architecture, "variant": variant });
        with(image, "platform", platform)
    };
    let nested = |entries: &[Value]| {
        layout.index(&[layout.entry(&json!({ "schemaVersion": 2, "manifests": entries }))])
    };
    let foreign = [entry("windows", ARCHITECTURE, None), entry("linux", "s390x", None)];
    rig.refused(rig.load(&nested(&foreign)).await, "linux/s390x");
    let unlabelled = with(configuration(&[]), "architecture", json!("s390x"));
    let unlabelled = layout.index(&[layout.entry(&layout.manifest(&unlabelled, &[]))]);
    rig.refused(rig.load(&unlabelled).await, "linux/s390x");

    let ours = [entry("linux", ARCHITECTURE, Some("v9")), entry("linux", ARCHITECTURE, None)];
    let all = [foreign, ours].concat();
    assert_eq!(listing(&rig.load(&nested(&all)).await.unwrap()), ["for=linux None"]);
    assert_eq!(listing(&rig.load(&layout.index(&all)).await.unwrap()), ["for=linux None"]);
}

#[tokio::test]
async fn one_of_several_images_must_be_named() {
    let rig = Rig::new();
    let layout = rig.layout();
    let named = |name: &str| {
        let image = layout.image(&[Layer::of(&[format!("name={name}")])]);
        with(image, "annotations", json!({ "org.opencontainers.image.ref.name": name }))
    };
    let local = layout.index(&[named("one"), named("two")]);
    rig.refused(rig.load(&local).await, "`one, two`");
    let pick = |name: &str| Local { name: Some(name.into()), ..local.clone() };
    rig.refused(rig.load(&pick("three")).await, "no one image of that name");
    assert_eq!(listing(&rig.load(&pick("two")).await.unwrap()), ["name=two"]);
}

#[tokio::test]
async fn an_old_docker_archive_may_repeat_a_layer_by_a_link() {
    let (rig, layer) = (Rig::new(), Layer::of(&["a=1"]));
    let layers = [layer.clone(), Layer::of(&[".wh.a", "b=2"]), layer];
    let settings = json!({
        "Entrypoint": [""], "Cmd": ["run"], "Env": ["A=b=c", "ODD"], "WorkingDir": "work", "User": null,
    });
    let config = with(configuration(&layers), "config", settings).to_string();
    let saved = json!([{
        "Config": "c.json", "RepoTags": ["app:1"], "Layers": ["1/l.tar", "2/l.tar", "3/l.tar"],
    }]);
    let mut archive = Layer::default();
    archive.add(EntryType::Symlink, "3/l.tar", "../1/l.tar", b"", |_| {});
    for (name, content) in [
        ("1/l.tar", &layers[0][..]),
        ("./2/l.tar", &layers[1]),
        ("c.json", config.as_bytes()),
        ("manifest.json", saved.to_string().as_bytes()),
    ] {
        archive.add(EntryType::Regular, name, "", content, |_| {});
    }
    let local = Local { path: rig.folder.path().join("saved"), name: None };
    fs::write(&local.path, gzip(&archive.end())).unwrap();
    let (image, tags) = rig.cache.load(&local, Arc::new(|_| {})).await.unwrap();
    assert_eq!(listing(&image), ["a=1", "b=2", "work/"]);
    assert_eq!(
        (image.digest(), tags),
        (Digest::of(config.as_bytes()), vec!["app:1".parse().unwrap()])
    );
    let expected =
        json!({ "entrypoint": [], "cmd": ["run"], "env": { "A": "b=c" }, "workdir": "/work" });
    assert_eq!(json!(image.settings()), expected);
}

#[tokio::test]
async fn what_is_no_image_is_said_to_be_none() {
    let rig = Rig::new();
    let local = Local { path: rig.folder.path().join("file"), name: None };
    rig.refused(rig.load(&local).await, "No such file");
    for content in [Vec::new(), b"FROM scratch\n".to_vec(), Layer::of(&["bin/sh=1"])] {
        fs::write(&local.path, content).unwrap();
        rig.refused(rig.load(&local).await, "neither an OCI layout");
    }
    let stray = r#"manifest.json=[{"Config":"../../etc/passwd"}]"#;
    fs::write(&local.path, Layer::of(&[stray])).unwrap();
    rig.refused(rig.load(&local).await, "holds `..`");
}
