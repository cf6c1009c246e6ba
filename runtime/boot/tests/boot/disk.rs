//! Disks, read back by `unsquashfs`. The sandbox suite has Linux mount them.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::Barrier;
use std::time::{Duration, UNIX_EPOCH};

use lazaret_boot::{Error, write_disk, write_disk_once};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tempfile::tempdir;

use crate::{lacks, shell};

fn grow(folder: &Path, depth: u32, random: &mut SmallRng) {
    fs::create_dir(folder).unwrap();
    for index in 0..random.random_range(0..12) {
        let mut name = format!("{index}").into_bytes();
        name.resize(name.len() + random.random_range(0..200), [b'x', b' ', 0xff][index % 3]);
        let path = folder.join(OsStr::from_bytes(&name));
        match random.random_range(0..4) {
            0 if depth > 0 => grow(&path, depth - 1, random),
            1 => symlink("../x".repeat(random.random_range(1..900)), path).unwrap(),
            _ => {
                let size = [0, 1, 4096, 65535, 65536, 65537, 200_000][random.random_range(0..7)];
                fs::write(&path, &random.random::<[u8; 7]>().repeat(30_000)[..size]).unwrap();
                let file = File::open(path).unwrap();
                file.set_modified(
                    UNIX_EPOCH + Duration::from_secs(random.random_range(0..1 << 31)),
                )
                .unwrap();
                file.set_permissions(Permissions::from_mode(
                    random.random_range(0..0o1000) | 0o400,
                ))
                .unwrap();
            }
        }
    }
}

#[track_caller]
fn assert_reads_back(home: &Path) {
    write_disk(&home.join("tree"), &home.join("disk")).unwrap();
    shell(home, "umask 0; unsquashfs -q -n -p 1 -d copy disk; diff -r --no-dereference tree copy");
    let list = |tree| {
        shell(&home.join(tree), r"find . -type l -o -printf '%p %y %m %Ts\n' | LC_ALL=C sort")
    };
    assert_eq!(list("tree"), list("copy"));
    assert_eq!(
        shell(home, "unsquashfs -lln disk | cut -d' ' -f2 | sort -u; stat -c %a disk"),
        "0/0\n644\n"
    );
    assert_eq!(fs::metadata(home.join("disk")).unwrap().len() % 4096, 0);
}

#[test]
fn random_trees_read_back_and_a_copy_gives_the_same_bytes() {
    if lacks("unsquashfs") {
        return;
    }
    for seed in 0..12 {
        let home = tempdir().unwrap();
        grow(&home.path().join("tree"), 3, &mut SmallRng::seed_from_u64(seed));
        assert_reads_back(home.path());
        shell(home.path(), "cp -a tree same");
        write_disk(&home.path().join("same"), &home.path().join("again")).unwrap();
        shell(home.path(), "cmp disk again");
    }
}

#[test]
fn empty_large_and_deep_folders_read_back() {
    if lacks("unsquashfs") {
        return;
    }
    for script in [
        "true",
        "seq -f %040g 3000 | xargs touch",
        "seq 600 | xargs -I N ln -s x N",
        "mkdir -p $(printf 'd/%.0s' $(seq 300)); chmod 1777 d",
    ] {
        let home = tempdir().unwrap();
        shell(home.path(), &format!("mkdir tree; cd tree; {script}"));
        assert_reads_back(home.path());
    }
}

#[test]
fn hard_links_take_their_space_once() {
    if lacks("unsquashfs") {
        return;
    }
    let home = tempdir().unwrap();
    shell(home.path(), "mkdir tree; cd tree; head -c 1M /dev/urandom >0; seq 20 | xargs -n 1 ln 0");
    assert_reads_back(home.path());
    assert!(fs::metadata(home.path().join("disk")).unwrap().len() < 2 << 20);
}

#[test]
fn a_failure_leaves_the_older_disk_and_nothing_else() {
    let home = tempdir().unwrap();
    shell(home.path(), "mkdir tree; mkfifo tree/pipe; echo older >disk");
    for (tree, words) in
        [("tree", "pipe\" is not a file"), ("absent", "cannot read"), ("disk", "cannot read")]
    {
        let message =
            write_disk(&home.path().join(tree), &home.path().join("disk")).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert_eq!(shell(home.path(), "ls -A; cat disk"), "disk\ntree\nolder\n");
    }
}

#[test]
fn many_who_ask_at_once_get_one_disk_and_a_killed_writers_draft_is_removed() {
    let home = tempdir().unwrap();
    shell(home.path(), "mkdir tree; head -c 4M /dev/zero >tree/a; touch .disk-killed .other-draft");
    let (tree, disk, start) = (home.path().join("tree"), home.path().join("disk"), Barrier::new(6));
    let ask = || {
        start.wait();
        write_disk_once(&tree, &disk, 0).unwrap();
        File::open(&disk).unwrap()
    };
    let all =
        std::thread::scope(|scope| [(); 6].map(|()| scope.spawn(ask)).map(|t| t.join().unwrap()));
    assert_eq!(all.map(|file| file.metadata().unwrap().ino()), [disk.metadata().unwrap().ino(); 6]);
    assert_eq!(shell(home.path(), "LC_ALL=C ls -A"), ".other-draft\ndisk\ndisk.lock\ntree\n");
}

#[test]
fn a_disk_is_not_begun_without_room_for_all_of_it() {
    for seed in 0..12 {
        let home = tempdir().unwrap();
        let (tree, disk) = (home.path().join("tree"), home.path().join("disk"));
        grow(&tree, 3, &mut SmallRng::seed_from_u64(seed));
        let refusal = write_disk_once(&tree, &disk, 1 << 60).unwrap_err();
        assert!(refusal.to_string().contains("`images.keep_free`") && !disk.exists());
        let Error::NoRoom { needed, .. } = refusal else { panic!("{refusal}") };
        write_disk_once(&tree, &disk, 0).unwrap();
        assert!(disk.metadata().unwrap().len() <= needed);
        write_disk_once(&tree, &disk, 1 << 60).unwrap();
    }
}
