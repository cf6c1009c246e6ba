//! The files of a saved machine. The hub writes them, so no hypervisor keeps a way to change one.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

/// The guest's memory, page for page.
pub(super) const MEMORY: &str = "memory";
/// All else, in the hypervisor's own format.
pub(super) const STATE: &str = "state";
/// The most that a machine's state may hold besides its memory.
pub(super) const MOST_STATE: u64 = 64 << 20;

const PAGE: usize = 4096;

/// Open to a hypervisor's own user, who is given a link. The folder keeps everybody else out.
pub(super) fn create(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    Ok(file)
}

/// Copies a regular file of at most `most` bytes. Pages of zeros take no space in the copy.
pub(super) fn copy(from: &File, to: &File, most: u64) -> io::Result<()> {
    let metadata = from.metadata()?;
    let length = metadata.len();
    if !metadata.is_file() || length > most {
        return Err(io::Error::other("it is not a file of the expected size"));
    }
    to.set_len(length)?;
    let (mut buffer, mut at) = (vec![0; 64 * PAGE], 0);
    while at < length {
        at = match rustix::fs::seek(from, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            other => other?,
        };
        buffer.truncate(length.saturating_sub(at).try_into().unwrap_or(usize::MAX));
        from.read_exact_at(&mut buffer, at)?;
        let mut rest = buffer.as_slice();
        while !rest.is_empty() {
            let is_empty = |page: &[u8]| [0; PAGE].starts_with(page);
            let empty = rest.chunks(PAGE).next().is_some_and(is_empty);
            let alike = rest.chunks(PAGE).take_while(|page| is_empty(page) == empty);
            let (run, later) = rest.split_at(alike.map(<[u8]>::len).sum());
            if !empty {
                to.write_all_at(run, at)?;
            }
            (at, rest) = (at + run.len() as u64, later);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_copy_has_the_same_bytes_wherever_the_holes_are() {
        let mut seed = 7_u64;
        let mut next = |below: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % below
        };
        for _ in 0..50 {
            let (mut from, mut to) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
            from.set_len(next(1 << 20)).unwrap();
            for _ in 0..next(8) {
                from.write_all_at(&vec![next(2) as u8; next(20_000) as usize], next(1 << 20))
                    .unwrap();
            }
            copy(&from, &to, u64::MAX).unwrap();
            let (mut original, mut copied) = (Vec::new(), Vec::new());
            rustix::fs::seek(&from, SeekFrom::Start(0)).unwrap();
            from.read_to_end(&mut original).unwrap();
            to.read_to_end(&mut copied).unwrap();
            assert!(original == copied);
            assert_eq!(copy(&from, &to, 10).is_err(), original.len() > 10);
        }
    }
}
