//! What all processes on the host know about a device, in three files named for its address.
//!
//! `.json` is its record. `.lock` is held by the one process that may touch it. `.listed` is held,
//! shared, by each process that lists it. The kernel drops a dead process's locks. The lock files
//! are never removed, since two processes could then lock two files of the same name.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, failed, printable};
use crate::sysfs::{Binding, names_in, optional};
use crate::{Address, Host};

const VERSION: u32 = 1;

/// Who has a lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    /// The agent that runs on the device.
    pub agent: String,
    /// The partner that it runs for.
    pub partner: Option<String>,
    /// The process that holds the lease.
    pub pid: u32,
    /// When the lease began, in seconds since 1970.
    pub since: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Condition {
    Clean,
    Dirty,
    /// Dirty too. Whether the holder still lives is for the lock to say.
    Leased(Holder),
    Quarantined(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub(crate) condition: Condition,
    /// The functions that were moved to vfio-pci, and from where.
    pub(crate) former: BTreeMap<Address, Binding>,
}

impl Record {
    /// A device without a record has an unknown past. One whose record makes no sense may have been
    /// quarantined, so it is.
    pub(crate) fn read(host: &Host, address: Address) -> Result<Self, Error> {
        let path = path(host, address, "json");
        let new = |condition| Self { version: VERSION, condition, former: BTreeMap::new() };
        let Some(bytes) = optional(fs::read(&path)).map_err(failed("read", &path))? else {
            return Ok(new(Condition::Dirty));
        };
        let why = match serde_json::from_slice::<Self>(&bytes) {
            Ok(record) if record.version == VERSION => return Ok(record),
            Ok(record) => format!("it is of version {}, not {VERSION}", record.version),
            Err(cause) => printable(&cause.to_string()),
        };
        Ok(new(Condition::Quarantined(format!("its record cannot be read: {why}"))))
    }

    pub(crate) fn is_quarantined(&self) -> bool {
        matches!(self.condition, Condition::Quarantined(_))
    }
}

/// A lock on a file.
#[derive(Debug)]
pub(crate) struct Lock(File);

impl Lock {
    fn open(path: &Path) -> Result<File, Error> {
        let file = File::options().create(true).append(true).mode(0o600).open(path);
        file.map_err(failed("open", path))
    }

    fn try_exclusive(path: &Path) -> Result<Option<Self>, Error> {
        let file = Self::open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(failed("lock", path)(cause)),
        }
    }

    /// Tells other processes not to give the device back to the host.
    pub(crate) fn listing(host: &Host, address: Address) -> Result<Self, Error> {
        let path = path(host, address, "listed");
        let file = Self::open(&path)?;
        file.lock_shared().map_err(failed("lock", &path))?;
        Ok(Self(file))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not be enough while a child that has yet to exec has a copy of the file.
        let _ = self.0.unlock();
    }
}

/// The right to touch a device and to write its record.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) host: Host,
    pub(crate) address: Address,
    pub(crate) record: Record,
    _lock: Lock,
}

impl Claim {
    /// `None` if someone else has it.
    pub(crate) fn try_new(host: &Host, address: Address) -> Result<Option<Self>, Error> {
        let Some(_lock) = Lock::try_exclusive(&path(host, address, "lock"))? else {
            return Ok(None);
        };
        let record = Record::read(host, address)?;
        Ok(Some(Self { host: host.clone(), address, record, _lock }))
    }

    /// Once this returns, the record survives a loss of power.
    pub(crate) fn save(&mut self, condition: Condition) -> Result<(), Error> {
        self.record.condition = condition;
        let [draft, path] = ["draft", "json"].map(|kind| path(&self.host, self.address, kind));
        let write = || {
            let mut options = File::options();
            let mut file =
                options.create(true).write(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&serde_json::to_vec(&self.record)?)?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.host.records)?.sync_all()
        };
        write().map_err(failed("write", &path))
    }

    pub(crate) fn forget(&self) -> Result<(), Error> {
        let path = path(&self.host, self.address, "json");
        optional(fs::remove_file(&path)).map(drop).map_err(failed("remove", &path))
    }
}

fn path(host: &Host, address: Address, kind: &str) -> PathBuf {
    host.records.join(format!("{address}.{kind}"))
}

pub(crate) fn is_claimed(host: &Host, address: Address) -> Result<bool, Error> {
    Ok(Lock::try_exclusive(&path(host, address, "lock"))?.is_none())
}

/// Whether any living process lists the device, this one included.
pub(crate) fn is_listed(host: &Host, address: Address) -> Result<bool, Error> {
    Ok(Lock::try_exclusive(&path(host, address, "listed"))?.is_none())
}

/// The devices that have a record, as far as this user may know.
pub(crate) fn recorded(host: &Host) -> Vec<Address> {
    let names = names_in(&host.records).unwrap_or_default();
    names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect()
}

/// Whoever can write there can lift a quarantine, or replace a lock.
pub(crate) fn check_folder(host: &Host) -> Result<(), Error> {
    let facts = optional(fs::metadata(&host.records)).map_err(failed("read", &host.records))?;
    let user = rustix::process::geteuid().as_raw();
    if facts.is_some_and(|facts| facts.uid() != user || facts.mode() & 0o022 != 0) {
        return Err(Error::UnsafeRecords(host.records.clone()));
    }
    Ok(())
}

pub(crate) fn make_folder(host: &Host) -> Result<(), Error> {
    let make = || -> io::Result<()> {
        // The folders above may be shared with others, so only the last is private.
        if let Some(parent) = host.records.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&host.records)
    };
    make().map_err(failed("make", &host.records))?;
    check_folder(host)
}
