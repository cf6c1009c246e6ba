//! What the targets that unpack archives share.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// How many empty folders lie above the one in which a target works.
pub(crate) const MARGIN: usize = 16;

/// In memory where possible, since what is unpacked is flushed.
pub(crate) fn temporary() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Gives `work` a folder far below `top`, and checks that it makes nothing above that.
pub(crate) fn below<T>(top: &Path, work: impl FnOnce(&Path) -> T) -> T {
    let home = top.join(["down"; MARGIN].join("/"));
    fs::create_dir_all(&home).unwrap();
    let outcome = work(&home);
    for above in home.ancestors().skip(1).take(MARGIN) {
        assert_eq!(fs::read_dir(above).unwrap().count(), 1, "{above:?}");
    }
    outcome
}

/// Everything below a folder, following no link.
pub(crate) fn walk(folder: &Path) -> Vec<(PathBuf, Metadata)> {
    let mut all = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, metadata) = (entry.path(), entry.metadata().unwrap());
        all.extend(if metadata.is_dir() { walk(&path) } else { Vec::new() });
        all.push((path, metadata));
    }
    all
}

/// Corrects the checksum of each tar header, which would stop every mutation.
pub(crate) fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for (at, _) in input.windows(512).enumerate().filter(|(_, it)| it[257] == b'u') {
        let block = &mut bytes[at..at + 512];
        if block[257..].starts_with(b"ustar") {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    bytes
}
