//! Undoes the compression that distributions put on packages, kernels and modules.

use std::io::{self, BufRead, BufReader, Cursor, Read};

/// No kernel or module comes near this size, so a damaged one cannot fill the memory.
const LARGEST: u64 = 512 << 20;

const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const LZ4_LEGACY: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_BLOCK: usize = 8 << 20;

/// Decompresses `source` as its first bytes say. Anything else passes through unchanged.
pub(crate) fn stream<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.by_ref().take(6).read_to_end(&mut magic)?;
    let source = BufReader::new(Cursor::new(magic.clone()).chain(source));
    Ok(if magic.starts_with(GZIP) {
        Box::new(flate2::bufread::GzDecoder::new(source))
    } else if magic.starts_with(XZ) {
        Box::new(liblzma::bufread::XzDecoder::new(source))
    } else if magic.starts_with(ZSTD) {
        Box::new(zstd::Decoder::with_buffer(source)?.single_frame())
    } else if magic.starts_with(LZ4_LEGACY) {
        Box::new(Cursor::new(lz4_legacy(source)?))
    } else {
        Box::new(source)
    })
}

pub(crate) fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    read_whole(stream(bytes)?)
}

pub(crate) fn read_whole(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(LARGEST + 1).read_to_end(&mut bytes)?;
    check_size(&bytes)?;
    Ok(bytes)
}

fn check_size(bytes: &[u8]) -> io::Result<()> {
    if bytes.len() as u64 > LARGEST {
        return Err(io::Error::other(format!("a file in it is larger than {} MiB", LARGEST >> 20)));
    }
    Ok(())
}

/// The framing of `lz4 -l`: blocks with their lengths. A kernel's build appends one more number.
fn lz4_legacy(mut source: impl BufRead) -> io::Result<Vec<u8>> {
    let (mut whole, mut plain, mut word) = (Vec::new(), vec![0; LZ4_BLOCK], [0; 4]);
    source.read_exact(&mut word)?;
    while !source.fill_buf()?.is_empty() {
        source.read_exact(&mut word)?;
        let block = read_whole(source.by_ref().take(u32::from_le_bytes(word).into()))?;
        if block.is_empty() {
            break;
        }
        let length =
            lz4_flex::block::decompress_into(&block, &mut plain).map_err(io::Error::other)?;
        whole.extend_from_slice(plain.get(..length).unwrap_or_default());
        check_size(&whole)?;
    }
    Ok(whole)
}
