//! Which store a state folder goes with. A hub never starts on an empty one by mistake.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use lazaret_provenance::Hash;

use super::{Folder, create_private};
use crate::config::{ClusterConfig, Storage, host_name};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Applicant, Location, Objects};
use crate::text;

/// Where a hub's data is.
#[derive(Debug, Clone)]
pub(crate) struct Whereabouts {
    pub(crate) location: Location,
    pub(crate) objects: Objects,
    pub(crate) cluster: ClusterConfig,
}

impl Folder {
    /// It has this file once it has been a cluster's replica.
    fn replica_file(&self) -> PathBuf {
        self.path.join("replica")
    }

    pub(crate) fn objects(&self) -> PathBuf {
        self.path.join("objects")
    }

    /// As the configuration has it. A hub on SQLite opens even while that file is broken.
    pub(crate) fn whereabouts(&self, written: Result<Storage>) -> Result<Whereabouts> {
        let (was_replica, has_file) = (self.replica_file().exists(), self.database().exists());
        let (Storage { database, objects, cluster }, is_known) = match written {
            Ok(storage) => (storage, true),
            Err(_) if has_file && !was_replica => (Storage::default(), false),
            Err(refusal) => return Err(refusal),
        };
        if database.is_none() && was_replica && !has_file {
            let message = format!(
                "{} is a replica's, and the configuration has no `database`; put that back",
                self.path.display()
            );
            return Err(Kind::Usage.refuse("invalid_config", message));
        }
        let is_own_usable = database.is_none() && is_known;
        Ok(Whereabouts {
            objects: Objects::open(objects.as_ref(), self.objects(), is_own_usable)?,
            location: database.map_or_else(|| Location::File(self.database()), Location::Postgres),
            cluster,
        })
    }

    /// The same for a hub that is about to use it. Keys are made only for a store that is new.
    pub(crate) async fn whereabouts_to_use(&self, written: Result<Storage>) -> Result<Whereabouts> {
        let whereabouts = self.whereabouts(written)?;
        match whereabouts.location.has_data().await? {
            true => self.expect_keys(),
            false if self.database().exists() => {
                let message = format!(
                    "{} is empty, and this hub's data is in SQLite; `lazaret migrate` moves it",
                    whereabouts.location
                );
                return Err(Kind::Usage.refuse("store_not_migrated", message));
            }
            false => {}
        }
        Ok(whereabouts)
    }

    /// Its name among a cluster's replicas, which is made when it is first needed.
    pub(crate) fn replica_id(&self) -> Result<String> {
        let path = self.replica_file();
        if !path.exists() {
            let id = hex::encode(lazaret_identity::random::<8>().map_err(Refusal::internal)?);
            create_private(&path, id.as_bytes()).map_err(|error| Refusal::file(&path, error))?;
        }
        let id = hex::decode(text::read(&path)?.trim()).ok().filter(|id| id.len() == 8);
        id.map(hex::encode)
            .ok_or_else(|| Refusal::file(&path, "it should hold 16 hex digits; remove it"))
    }

    /// This process must hold its lock.
    pub(crate) fn applicant(&self, cluster: &ClusterConfig) -> Result<Applicant> {
        let lock = self.path.join("lock");
        let lock = lock.metadata().map_err(|error| Refusal::file(&lock, error))?;
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let (id, host) = (self.replica_id()?, host_name());
        let place = format!("{boot} {host} {} {}", lock.dev(), lock.ino());
        Ok(Applicant {
            name: format!("{host}-{}", id.get(..6).unwrap_or_default()),
            place: Hash::of(&[place.as_bytes()]).to_string(),
            lease: cluster.lease.0,
            id,
        })
    }
}
