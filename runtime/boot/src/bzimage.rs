//! Cuts the ELF kernel out of an x86 bzImage, since Firecracker boots nothing else.
//!
//! The offsets are those of the Linux x86 boot protocol, 2.08 and later.

use object::{Architecture, Object};

use crate::compression::decompress;

const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub(crate) fn elf(image: &[u8]) -> Result<Vec<u8>, String> {
    if field(image, MAGIC) != Some(*b"HdrS") {
        return Err("it is not for x86-64".into());
    }
    let payload = payload(image).ok_or("it is cut short")?;
    let elf = decompress(payload).map_err(|cause| format!("it does not decompress ({cause})"))?;
    match object::File::parse(elf.as_slice()).map(|file| file.architecture()) {
        Ok(Architecture::X86_64) => Ok(elf),
        Ok(_) => Err("it is not for x86-64".into()),
        Err(_) => Err("it is not an ELF file compressed with zstd, xz, lz4 or gzip".into()),
    }
}

fn payload(image: &[u8]) -> Option<&[u8]> {
    let number = |at| usize::try_from(u32::from_le_bytes(field(image, at)?)).ok();
    let sectors = match *image.get(SETUP_SECTORS)? {
        0 => 4,
        sectors => usize::from(sectors),
    };
    image.get((sectors + 1) * 512..)?.get(number(PAYLOAD_OFFSET)?..)?.get(..number(PAYLOAD_LENGTH)?)
}

fn field(image: &[u8], at: usize) -> Option<[u8; 4]> {
    image.get(at..)?.first_chunk().copied()
}
