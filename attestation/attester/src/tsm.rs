//! Collects real evidence through the kernel's configfs TSM report interface.
//!
//! A request is a folder, called an entry, that the kernel fills with attribute files. Writing
//! `inblob` sets the report data, reading `outblob` makes the report, and `generation` counts
//! writes so that a reader can tell whether somebody else got in between.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use crate::{Error, Evidence, Kind};

/// Far above any report or certificate table.
const MAX_ATTRIBUTE: u64 = 1 << 20;

/// The GUIDs of the VCEK, VLEK, ASK, ARK and CRL in the host's certificate table. Clouds add
/// entries of their own, which no verifier here would recognise.
const COLLATERAL_GUIDS: [u128; 5] = [
    0x63da758d_e664_4564_adc5_f4b93be8accd,
    0xa8074bc2_a25a_483e_aae6_39c045a0b8a1,
    0x4ab7b379_bbac_4fe4_a02f_05aef327c782,
    0xc0b406a4_a803_4952_9743_3fb6014cd0ae,
    0x92f81bc3_5811_4d3d_97ff_d19f88dc67ea,
];

/// A report entry, and the kind of report that it makes.
#[derive(Debug)]
pub(crate) struct Tsm {
    entry: Entry,
    kind: Kind,
}

impl Tsm {
    /// Makes an entry in `reports`, which is removed when this is dropped.
    pub(crate) fn create(reports: &Path) -> Result<Self, Error> {
        // Process ids repeat across the containers that share one configfs.
        let mut suffix = [0; 8];
        aws_lc_rs::rand::fill(&mut suffix).map_err(|_| Error::BadAnswer("no random bytes"))?;
        let path = reports.join(format!("lazaret-{}", hex::encode(suffix)));

        /// What `mkdir` answers when no driver has registered as a provider.
        const ENXIO: i32 = 6;
        match fs::create_dir(&path) {
            Ok(()) => Self::open(Entry { path, ours: true }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(Error::NoTee { cause: format!("{} does not exist", reports.display()) })
            }
            Err(cause) if cause.raw_os_error() == Some(ENXIO) => Err(no_provider(reports)),
            Err(cause) => Err(Error::io(reports.to_owned(), cause)),
        }
    }

    pub(crate) fn from_entry(path: PathBuf) -> Result<Self, Error> {
        Self::open(Entry { path, ours: false })
    }

    fn open(entry: Entry) -> Result<Self, Error> {
        let provider = entry.read_optional("provider")?.ok_or_else(|| no_provider(&entry.path))?;
        let kind = match String::from_utf8_lossy(&provider).trim() {
            "sev_guest" => Kind::SevSnp,
            "tdx_guest" => Kind::Tdx,
            other => return Err(Error::UnsupportedProvider(other.to_owned())),
        };
        Ok(Self { entry, kind })
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn evidence(&self, report_data: [u8; 64]) -> Result<Evidence, Error> {
        let entry = &self.entry;
        // Under a paravisor the guest runs above VMPL 0, and the default request would fail.
        if let Some(floor) = entry.read_optional("privlevel_floor")?
            && floor.trim_ascii() != b"0"
        {
            entry.write("privlevel", floor.trim_ascii())?;
        }

        let before = entry.generation()?;
        entry.write("inblob", &report_data)?;
        let report = entry.read("outblob")?;
        let table = match self.kind {
            Kind::SevSnp => entry.read_optional("auxblob")?.unwrap_or_default(),
            _ => Vec::new(),
        };
        if entry.generation()? != before.wrapping_add(1) {
            return Err(Error::Raced { path: entry.path.clone() });
        }

        wrap(self.kind, report, &table, &report_data)
    }
}

/// Puts the kernel's report in an envelope, with the certificates of the host's `table`.
pub(crate) fn wrap(
    kind: Kind,
    report: Vec<u8>,
    table: &[u8],
    report_data: &[u8; 64],
) -> Result<Evidence, Error> {
    let offset = match (kind, report.first()) {
        (Kind::SevSnp, _) => 0x50,
        (_, Some(4)) => 568,
        _ => 574,
    };
    if report.get(offset..offset + 64) != Some(report_data) {
        return Err(Error::BadAnswer("the report does not hold the requested report data"));
    }
    let collateral =
        certificates(table).ok_or(Error::BadAnswer("the host's certificate table is malformed"))?;
    Ok(Evidence::new(kind, report).with_collateral(collateral))
}

/// Reads a table of (GUID, offset, length) rows that ends in a row of zeros.
fn certificates(table: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut found = Vec::new();
    let mut rows = table;
    while !rows.is_empty() {
        let (guid, rest) = rows.split_first_chunk::<16>()?;
        let (offset, rest) = rest.split_first_chunk::<4>()?;
        let (length, rest) = rest.split_first_chunk::<4>()?;
        rows = rest;
        match u128::from_be_bytes(*guid) {
            0 => break,
            guid if COLLATERAL_GUIDS.contains(&guid) => {
                let from = table.get(u32::from_le_bytes(*offset) as usize..)?;
                found.push(from.get(..u32::from_le_bytes(*length) as usize)?.to_vec());
            }
            _ => {}
        }
    }
    Some(found)
}

#[derive(Debug)]
struct Entry {
    path: PathBuf,
    ours: bool,
}

impl Entry {
    fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        let path = self.path.join(name);
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_ATTRIBUTE).read_to_end(&mut bytes))
            .map_err(|cause| Error::io(path, cause))?;
        Ok(bytes)
    }

    /// The kernel hides the attributes that a provider does not support.
    fn read_optional(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        match self.read(name) {
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// The write takes effect when the file is closed.
    fn write(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let path = self.path.join(name);
        let file = OpenOptions::new().write(true).open(&path);
        file.and_then(|mut file| file.write_all(bytes)).map_err(|cause| Error::io(path, cause))
    }

    fn generation(&self) -> Result<u64, Error> {
        let text = self.read("generation")?;
        let number = String::from_utf8_lossy(&text).trim().parse();
        number.map_err(|_| Error::BadAnswer("`generation` is not a number"))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.ours {
            // A leftover entry costs a little kernel memory, and there is nobody to tell.
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn no_provider(path: &Path) -> Error {
    Error::NoTee { cause: format!("no report provider answers at {}", path.display()) }
}
