//! The few TPM 2.0 commands that Azure's evidence takes, as part 3 of the TPM specification lays
//! them out. Every authorization is the empty password.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::{
        fd::OwnedFd,
        unix::{fs::FileTypeExt, net::UnixStream},
    },
    path::{Path, PathBuf},
};

use crate::Error;

const NV_UNDEFINE_SPACE: u32 = 0x122;
const NV_DEFINE_SPACE: u32 = 0x12a;
const NV_WRITE: u32 = 0x137;
const NV_READ: u32 = 0x14e;
const QUOTE: u32 = 0x158;
const NV_READ_PUBLIC: u32 = 0x169;
const PCR_READ: u32 = 0x17e;

const OWNER: u32 = 0x4000_0001;
const SHA256: [u8; 2] = [0, 0x0b];
const RSASSA: [u8; 2] = [0, 0x14];
/// An authorization area of nine bytes, with one password session.
const PASSWORD: [u8; 13] = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
/// `TPMA_NV_OWNERWRITE` and `TPMA_NV_OWNERREAD`.
const OWNER_ACCESS: u32 = 0x0002_0002;
/// `TPM_RC_HANDLE`, for the first handle.
const NO_SUCH_HANDLE: u32 = 0x18b;
/// `TPM_RC_YIELDED`, `TPM_RC_TESTING` and `TPM_RC_RETRY`.
const TRY_AGAIN: [u32; 3] = [0x908, 0x90a, 0x922];
/// Within every TPM's `TPM_PT_NV_BUFFER_MAX`.
const NV_CHUNK: u16 = 512;

pub(crate) struct Tpm {
    path: PathBuf,
    device: File,
}

impl Tpm {
    /// Opens a TPM's device, or the socket of a software TPM in its place.
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let device = if fs::metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
            UnixStream::connect(path).map(|stream| OwnedFd::from(stream).into())
        } else {
            File::options().read(true).write(true).open(path)
        };
        let device = device.map_err(|cause| Error::io(path.to_owned(), cause))?;
        Ok(Self { path: path.to_owned(), device })
    }

    /// The whole content of an index, if it is defined.
    pub(crate) fn nv_read(&mut self, index: u32) -> Result<Option<Vec<u8>>, Error> {
        let Some(size) = self.nv_size(index)? else { return Ok(None) };
        let mut content = Vec::new();
        for offset in (0..size).step_by(NV_CHUNK.into()) {
            let range = [NV_CHUNK.min(size - offset).to_be_bytes(), offset.to_be_bytes()];
            let answer = self.authorized(NV_READ, &[OWNER, index], range.as_flattened())?;
            content.extend(sized_at(&answer, 0)?);
        }
        Ok(Some(content))
    }

    /// Makes `data` the whole content of an index, which is defined anew unless it has that size.
    pub(crate) fn nv_write(&mut self, index: u32, data: &[u8; 64]) -> Result<(), Error> {
        let size = self.nv_size(index)?;
        if size != Some(64) {
            if size.is_some() {
                self.authorized(NV_UNDEFINE_SPACE, &[OWNER, index], &[])?;
            }
            let (index, access) = (index.to_be_bytes(), OWNER_ACCESS.to_be_bytes());
            let public =
                [&index[..], &SHA256, &access, &sized(&[]), &64_u16.to_be_bytes()].concat();
            self.authorized(NV_DEFINE_SPACE, &[OWNER], &[sized(&[]), sized(&public)].concat())?;
        }
        self.authorized(NV_WRITE, &[OWNER, index], &[sized(data), vec![0, 0]].concat()).map(drop)
    }

    fn nv_size(&mut self, index: u32) -> Result<Option<u16>, Error> {
        match self.send(NV_READ_PUBLIC, &[index], &[], &[])? {
            (NO_SUCH_HANDLE, _) => Ok(None),
            answer => {
                let answer = succeeded(NV_READ_PUBLIC, answer)?;
                let size = sized_at(&answer, 0)?.last_chunk().ok_or_else(malformed)?;
                Ok(Some(u16::from_be_bytes(*size)))
            }
        }
    }

    /// PCR 0 to 23 of the SHA-256 bank, end to end.
    pub(crate) fn pcrs(&mut self) -> Result<Vec<u8>, Error> {
        let mut values = Vec::new();
        // An answer holds eight at most.
        for eight in [[0xff, 0, 0], [0, 0xff, 0], [0, 0, 0xff]] {
            let answer = succeeded(PCR_READ, self.send(PCR_READ, &[], &[], &selection(eight))?)?;
            for index in 0..8 {
                // They follow an update counter, the selection and their count.
                values.extend(sized_at(&answer, 18 + index * 34)?);
            }
        }
        Ok(values)
    }

    /// A quote of the same registers, and its signature by the RSA key at `key`.
    pub(crate) fn quote(&mut self, key: u32, data: &[u8]) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let request = [&sized(data)[..], &RSASSA, &SHA256, &selection([0xff; 3])].concat();
        let answer = self.authorized(QUOTE, &[key], &request)?;
        let quote = sized_at(&answer, 0)?;
        // The signature follows the names of its scheme and hash.
        Ok((quote.to_vec(), sized_at(&answer, 2 + quote.len() + 4)?.to_vec()))
    }

    /// Runs a command that needs a password, and returns what follows its parameters' size.
    fn authorized(&mut self, code: u32, handles: &[u32], body: &[u8]) -> Result<Vec<u8>, Error> {
        let answer = succeeded(code, self.send(code, handles, &PASSWORD, body)?)?;
        Ok(answer.get(4..).ok_or_else(malformed)?.to_vec())
    }

    /// Returns the response code and what follows it.
    fn send(
        &mut self,
        code: u32,
        handles: &[u32],
        sessions: &[u8],
        body: &[u8],
    ) -> Result<(u32, Vec<u8>), Error> {
        let tag = [0x80, if sessions.is_empty() { 1 } else { 2 }];
        let handles: Vec<_> = handles.iter().flat_map(|handle| handle.to_be_bytes()).collect();
        let size = (10 + handles.len() + sessions.len() + body.len()) as u32;
        let command =
            [&tag[..], &size.to_be_bytes(), &code.to_be_bytes(), &handles, sessions, body].concat();
        for _ in 0..8 {
            let answer = self.transmit(&command)?;
            if !TRY_AGAIN.contains(&answer.0) {
                return Ok(answer);
            }
        }
        Err(failed("it stays busy"))
    }

    /// The driver takes a command in one write, and gives the response in one read.
    fn transmit(&mut self, command: &[u8]) -> Result<(u32, Vec<u8>), Error> {
        let mut response = vec![0; 4096];
        let count = self.device.write_all(command).and_then(|()| self.device.read(&mut response));
        response.truncate(count.map_err(|cause| Error::io(self.path.clone(), cause))?);
        let (&[_, _, size @ .., a, b, c, d], rest) =
            response.split_first_chunk::<10>().ok_or_else(malformed)?;
        if u32::from_be_bytes(size) as usize != response.len() {
            return Err(malformed());
        }
        Ok((u32::from_be_bytes([a, b, c, d]), rest.to_vec()))
    }
}

/// A `TPML_PCR_SELECTION` of one bank.
fn selection(registers: [u8; 3]) -> Vec<u8> {
    [&[0, 0, 0, 1][..], &SHA256, &[3], &registers].concat()
}

/// A `TPM2B`: bytes after their 16-bit length.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn sized_at(answer: &[u8], offset: usize) -> Result<&[u8], Error> {
    let field = answer.get(offset..).and_then(<[u8]>::split_first_chunk);
    field
        .and_then(|(size, rest)| rest.get(..u16::from_be_bytes(*size).into()))
        .ok_or_else(malformed)
}

fn succeeded(command: u32, (code, answer): (u32, Vec<u8>)) -> Result<Vec<u8>, Error> {
    match code {
        0 => Ok(answer),
        _ => Err(failed(format!("command {command:#x} got the response code {code:#x}"))),
    }
}

fn malformed() -> Error {
    failed("its response is malformed")
}

pub(crate) fn failed(cause: impl Into<String>) -> Error {
    Error::Service { service: "the vTPM", cause: cause.into() }
}
