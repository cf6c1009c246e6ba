//! Preparing a kernel, opening it, and its initial RAM disk.

use std::fs;
use std::path::{Path, PathBuf};

use lazaret_boot::{Board, Error, Kernel};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tempfile::{TempDir, tempdir};

use crate::packages::{self, Files, RELEASE, bzimage, elf, files};
use crate::{lacks, shell, skip_unless};

const MODULES: &str = "00-virtio.ko 01-virtio_mmio.ko 02-virtio_blk.ko 03-vsock.ko \
                       04-vmw_vsock_virtio_transport.ko 05-crc_odd.ko 06-squashfs.ko";

fn prepare(home: &TempDir, files: &Files) -> Result<Kernel, Error> {
    packages::write(&home.path().join("kernel.deb"), "gz", files);
    Kernel::prepare(&home.path().join("kernel.deb"), &home.path().join("kernel"))
}

#[track_caller]
fn assert_refused(result: Result<Kernel, Error>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn every_compression_gives_the_kernel_and_its_modules_in_order() {
    for (data, payload, modules) in
        [("xz", "zst", "xz"), ("zst", "xz", "zst"), ("gz", "lz4", "gz"), ("", "gz", "")]
    {
        let home = tempdir().unwrap();
        packages::write(&home.path().join("a.deb"), data, &files(payload, modules));
        let kernel =
            Kernel::prepare(&home.path().join("a.deb"), &home.path().join("new/kernel")).unwrap();
        assert_eq!(
            (kernel.release(), fs::read(kernel.vmlinux()).unwrap()),
            (RELEASE, elf("kernel"))
        );
        let listing = shell(home.path(), "cd new/kernel; echo *; stat -c %a . vmlinux");
        assert_eq!(listing, format!("{MODULES} kernel.json vmlinux vmlinuz\n755\n644\n"));
        assert!(
            fs::read(home.path().join("new/kernel/06-squashfs.ko"))
                .unwrap()
                .starts_with(b"\x7fELF")
        );
    }
}

#[test]
fn the_digest_follows_every_part_and_an_older_kernel_is_replaced() {
    let (home, usual) = (tempdir().unwrap(), files("gz", ""));
    let first = prepare(&home, &usual).unwrap();
    assert_eq!(prepare(&tempdir().unwrap(), &usual).unwrap().digest(), first.digest());
    for changed in [0, 2] {
        let mut other = usual.clone();
        other[changed].1.push(0);
        let second = prepare(&home, &other).unwrap();
        assert_ne!(second.digest(), first.digest());
        assert_eq!(Kernel::open(&home.path().join("kernel")).unwrap().digest(), second.digest());
    }
    assert_eq!(shell(home.path(), "ls -A"), "kernel\nkernel.deb\n");
    assert!(first.initrd_for(Board::Micro, &[]).unwrap_err().to_string().contains("has changed"));
}

#[test]
fn a_larger_board_gets_its_drivers_or_names_the_one_that_is_missing() {
    let (home, mut files) = (tempdir().unwrap(), files("gz", ""));
    let mut with = |name: &str| {
        let module = elf(&format!("name={name}\0depends=\0"));
        files.push((format!("usr/lib/modules/{RELEASE}/kernel/{name}.ko"), module));
        prepare(&home, &files).unwrap()
    };
    let lacks = |kernel: Kernel, board| kernel.initrd_for(board, &[]).unwrap_err().to_string();
    assert!(lacks(with("unrelated"), Board::Pci).contains("virtio_pci"));
    assert!(lacks(with("virtio_pci"), Board::Measured).contains("dm_verity"));
    with("dm_verity");
    assert!(with("sev_guest").check_reports("sev_guest").is_err());
    let kernel = with("tsm");
    assert!(
        kernel.check_reports("sev_guest").is_ok() && kernel.check_reports("tdx_guest").is_err()
    );
    let has = |board, name: &str| {
        String::from_utf8_lossy(&kernel.initrd_for(board, &[]).unwrap()).contains(name)
    };
    assert!(has(Board::Measured, "sev_guest.ko") && !has(Board::Measured, "vsock.ko"));
    assert!(has(Board::Pci, "virtio_pci.ko") && !has(Board::Pci, "dm_verity.ko"));
    assert!(!has(Board::Micro, "virtio_pci.ko"));
}

#[test]
fn a_wrong_package_is_named_and_the_older_kernel_stays() {
    let (home, usual) = (tempdir().unwrap(), files("gz", ""));
    let before = prepare(&home, &usual).unwrap();
    let refused = |change: &dyn Fn(&mut Files), words: &str| {
        let mut files = usual.clone();
        change(&mut files);
        assert_refused(prepare(&home, &files), words);
    };
    refused(&|files| *files = vec![("usr/share/doc/copyright".into(), vec![])], "meta package");
    refused(&|files| files.retain(|file| !file.0.contains("virtio_blk")), r#"driver "virtio_blk""#);
    refused(&|files| files.retain(|file| !file.0.contains("crc-odd")), r#"driver "crc_odd""#);
    refused(&|files| files[0].1 = vec![0; 4096], "not for x86-64");
    refused(&|files| files[0].1.truncate(1050), "cut short");
    refused(&|files| files[0].1 = bzimage("", b"BZh9"), "zstd, xz, lz4 or gzip");
    refused(&|files| files[0].0 = "boot/vmlinuz-\x1b[2J".into(), r"\u{1b}[2J");
    refused(&|files| files.push(("boot/vmlinuz-2".into(), vec![])), "more than one");
    refused(&|files| files[2].1 = b"junk".into(), "module squashfs");

    let (package, folder) = (home.path().join("kernel.deb"), home.path().join("kernel"));
    fs::write(&package, "<html>").unwrap();
    assert_refused(Kernel::prepare(&package, &folder), "is not a Debian or Ubuntu package");
    assert_refused(Kernel::prepare(Path::new("absent.deb"), &folder), "cannot read \"absent.deb\"");
    assert_eq!(Kernel::open(&folder).unwrap().digest(), before.digest());
}

#[test]
fn a_damaged_package_never_gives_another_kernel() {
    let (home, mut random) = (tempdir().unwrap(), SmallRng::seed_from_u64(1));
    let (package, folder) = (home.path().join("kernel.deb"), home.path().join("kernel"));
    let whole = prepare(&home, &files("lz4", "")).unwrap();
    let bytes = fs::read(&package).unwrap();
    for round in 0..200 {
        let (mut damaged, at) = (bytes.clone(), random.random_range(0..bytes.len()));
        if round % 2 == 0 {
            damaged.truncate(at)
        } else {
            damaged[at] ^= 1 << random.random_range(0..8)
        }
        fs::write(&package, damaged).unwrap();
        if let Ok(kernel) = Kernel::prepare(&package, &folder) {
            assert_eq!(kernel.digest(), whole.digest(), "round {round}");
        }
    }
}

#[test]
fn a_member_with_a_long_name_is_no_part_of_a_package() {
    let home = tempdir().unwrap();
    let (package, folder) = (home.path().join("kernel.deb"), home.path().join("kernel"));
    let header = |name: &str| format!("{name:16}{0:<12}{0:<6}{0:<6}{0:<8}{0:<10}`\n", 0);
    for (first, words) in
        [("/1", "not a Debian or Ubuntu package"), ("debian-binary", "no data.tar")]
    {
        fs::write(&package, format!("!<arch>\n{}{}", header(first), header("/1"))).unwrap();
        assert_refused(Kernel::prepare(&package, &folder), words);
    }
}

#[test]
fn ubuntus_modules_come_from_the_package_beside_it() {
    let (home, files) = (tempdir().unwrap(), files("zst", "zst"));
    let image = home.path().join(format!("linux-image-{RELEASE}_1.2_amd64.deb"));
    packages::write(&image, "zst", &files[..1]);
    let folder = home.path().join("kernel");
    assert_refused(
        Kernel::prepare(&image, &folder),
        &format!("apt-get download linux-modules-{RELEASE}"),
    );
    packages::write(
        &home.path().join(format!("linux-modules-{RELEASE}_1.2_amd64.deb")),
        "",
        &files[1..],
    );
    Kernel::prepare(&image, &folder).unwrap();
    assert_eq!(shell(&folder, "echo *.ko").trim(), MODULES);
}

#[test]
fn a_folder_with_other_files_is_never_replaced() {
    let home = tempdir().unwrap();
    shell(home.path(), "mkdir kernel");
    prepare(&home, &files("gz", "")).unwrap();
    for change in
        ["echo mine >kernel/notes", "rm kernel/notes kernel/kernel.json; echo mine >kernel/vmlinux"]
    {
        shell(home.path(), change);
        assert_refused(prepare(&home, &files("gz", "")), "left as it is");
        shell(home.path(), "grep -r mine kernel");
    }
}

#[test]
fn a_folder_that_has_changed_is_refused() {
    for (change, words) in [
        ("rm kernel.json", "kernel.json: No such file"),
        (r#"echo '{"version": 2}' >kernel.json"#, "version 2"),
        ("truncate -s 9 vmlinux", r#""vmlinux" is missing or has changed"#),
        ("rm 03-vsock.ko", "03-vsock.ko"),
        (
            r#"sed -i 's|"name": "vmlinux"|"name": "../kernel/vmlinux"|' kernel.json"#,
            "../kernel/vmlinux",
        ),
    ] {
        let home = tempdir().unwrap();
        prepare(&home, &files("gz", "")).unwrap();
        shell(&home.path().join("kernel"), change);
        assert_refused(Kernel::open(&home.path().join("kernel")), words);
    }
}

#[test]
fn cpio_reads_the_initial_ram_disk() {
    if lacks("cpio") {
        return;
    }
    let home = tempdir().unwrap();
    let kernel = prepare(&home, &files("gz", "xz")).unwrap();
    fs::write(
        home.path().join("initrd"),
        kernel.initrd_for(Board::Micro, &[("init", b"guest".as_slice())]).unwrap(),
    )
    .unwrap();
    let listing = shell(home.path(), "TZ=UTC LC_ALL=C cpio -tvn --quiet <initrd | tr -s ' '");
    assert!(
        listing.contains("crw------- 1 0 0 5, 1 Jan 1 1970 dev/console\n-rwxr-xr-x 1 0 0 5 Jan"),
        "{listing}"
    );
    let unpacked = "cpio -i --quiet -f dev/console <initrd; cmp kernel/03* modules/03*; cat init; cd modules; echo *";
    assert_eq!(shell(home.path(), unpacked), format!("guest{MODULES}\n"));
}

#[test]
fn debians_package_gives_the_same_folder_each_time() {
    let home = || Path::new(&std::env::var_os("HOME").unwrap_or_default()).join(".cache");
    let tiers =
        std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("lazaret/tiers");
    if skip_unless(tiers.join("kernel").exists(), "a run of interop-tests/tiers/prepare") {
        return;
    }
    let folder = tempdir().unwrap();
    let kernel = Kernel::prepare(&tiers.join("kernel.deb"), folder.path()).unwrap();
    shell(&tiers, &format!("diff -r kernel {}", folder.path().display()));
    shell(folder.path(), &format!("grep -qF 'Linux version {} ' vmlinux", kernel.release()));
    shell(
        folder.path(),
        "for module in *.ko; do tail -c 28 $module | grep -q 'signature appended'; done",
    );
}
