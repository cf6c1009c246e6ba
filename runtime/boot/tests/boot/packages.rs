//! Small kernel packages, made up in the forms that distributions use.

use std::io::Write;
use std::path::Path;

pub(crate) const RELEASE: &str = "6.99.0-1-test";

pub(crate) fn compress(kind: &str, bytes: &[u8]) -> Vec<u8> {
    match kind {
        "gz" => {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }
        "xz" => liblzma::encode_all(bytes, 0).unwrap(),
        "zst" => zstd::encode_all(bytes, 1).unwrap(),
        "lz4" => {
            let block = lz4_flex::block::compress(bytes);
            [&b"\x02\x21\x4c\x18"[..], &(block.len() as u32).to_le_bytes(), &block].concat()
        }
        _ => bytes.to_vec(),
    }
}

/// An x86-64 ELF file with one section, `.modinfo`.
pub(crate) fn elf(info: &str) -> Vec<u8> {
    let names = b"\0.modinfo\0";
    let mut file = vec![0; 64 * 4];
    let mut set = |at: usize, bytes: &[u8]| file[at..at + bytes.len()].copy_from_slice(bytes);
    set(0, b"\x7fELF\x02\x01\x01");
    set(16, &[1, 0, 62, 0, 1]);
    set(40, &[64]);
    set(52, &[64, 0, 0, 0, 0, 0, 64, 0, 3, 0, 1, 0]);
    for (at, name, kind, start, size) in
        [(128, 0, 3, 256, names.len()), (192, 1, 1, 256 + names.len(), info.len())]
    {
        set(at, &[name, 0, 0, 0, kind]);
        set(at + 24, &(start as u64).to_le_bytes());
        set(at + 32, &(size as u64).to_le_bytes());
    }
    [&file, &names[..], info.as_bytes()].concat()
}

pub(crate) fn bzimage(kind: &str, kernel: &[u8]) -> Vec<u8> {
    let payload = [compress(kind, kernel), (kernel.len() as u32).to_le_bytes().into()].concat();
    let mut image = vec![0; 1024 + 16];
    image[0x1f1] = 1;
    image[0x202..0x206].copy_from_slice(b"HdrS");
    image[0x248] = 16;
    image[0x24c..0x250].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    [&image, &payload, &b"the decompressor"[..]].concat()
}

pub(crate) type Files = Vec<(String, Vec<u8>)>;

/// The kernel first, then its modules. The console is built in, and one dependency has an unlikely name.
pub(crate) fn files(payload: &str, modules: &str) -> Files {
    let mut files = vec![(format!("boot/vmlinuz-{RELEASE}"), bzimage(payload, &elf("kernel")))];
    let folder = format!("usr/lib/modules/{RELEASE}");
    files.push((
        format!("{folder}/modules.builtin"),
        b"kernel/drivers/char/virtio_console.ko\n".into(),
    ));
    for (name, needs) in [
        ("squashfs", "crc-odd"),
        ("crc-odd", ""),
        ("virtio_net", "virtio"),
        ("vmw_vsock_virtio_transport", "vsock,virtio"),
        ("vsock", ""),
        ("virtio_blk", "virtio"),
        ("virtio_mmio", "virtio"),
        ("virtio", ""),
    ] {
        let path = format!("{folder}/kernel/{name}.ko.{modules}").trim_end_matches('.').to_owned();
        files.push((path, compress(modules, &elf(&format!("name={name}\0depends={needs}\0")))));
    }
    files
}

pub(crate) fn write(path: &Path, kind: &str, files: &[(String, Vec<u8>)]) {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, name, bytes.as_slice()).unwrap();
    }
    let data = compress(kind, &tar.into_inner().unwrap());
    let mut package = ar::Builder::new(std::fs::File::create(path).unwrap());
    for (name, bytes) in
        [("debian-binary".into(), &b"2.0\n"[..]), (format!("data.tar.{kind}"), &data)]
    {
        package.append(&ar::Header::new(name.into(), bytes.len() as u64), bytes).unwrap();
    }
}
