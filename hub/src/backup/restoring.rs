//! Fills an empty store: from a backup, or from the SQLite file that a hub has had so far.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::{DurationRound, TimeDelta, Utc};

use super::{DATABASE, FOLDERS, FORMAT, MANIFEST, Manifest, scratch};
use crate::config;
use crate::log::{Event, Sequencer};
use crate::refusal::{Kind, Refusal, Result};
use crate::state::{Folder, Keys, Lock, Whereabouts};
use crate::store::{self, Head, Location, Objects, Restoration, Store};

/// Where a hub's SQLite file and objects are left, once they have been moved.
const MOVED: &str = "before-migration";

/// The state folder, which no hub may be using, and the empty store that its configuration names.
async fn vacant(config: &Path) -> Result<(Folder, Lock, Whereabouts)> {
    let config = config::locate(config)?;
    let folder = Folder::beside(&config)?;
    let lock = folder.try_lock()?.ok_or_else(|| {
        Kind::Failed.refuse(
            "hub_is_serving",
            format!("a hub is using {}; stop it first", folder.path().display()),
        )
    })?;
    let storage = crate::config::Config::load_storage(&config)?;
    let whereabouts = folder.whereabouts(Ok(storage))?;
    Ok((folder, lock, whereabouts))
}

fn unpack(backup: impl Read, into: &Path) -> io::Result<()> {
    let mut tar = tar::Archive::new(zstd::Decoder::new(backup)?);
    for entry in tar.entries()? {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        if !(kind.is_file() || kind.is_gnu_sparse()) || !entry.unpack_in(into)? {
            return Err(io::Error::other("it holds something that no backup does"));
        }
    }
    // The checksum comes after the last entry.
    io::copy(&mut tar.into_inner(), &mut io::sink())?;
    walkdir::WalkDir::new(into)
        .into_iter()
        .try_for_each(|entry| File::open(entry?.path())?.sync_all())
}

fn manifest_in(folder: &Path) -> Result<Manifest, String> {
    let text = fs::read(folder.join(MANIFEST)).map_err(|_| format!("it has no {MANIFEST}"))?;
    let value: serde_json::Value =
        serde_json::from_slice(&text).map_err(|error| error.to_string())?;
    match value.get("format") {
        Some(format) if *format != FORMAT => {
            Err(format!("its format, {format}, needs a newer Lazaret"))
        }
        _ if !folder.join(DATABASE).is_file() => Err(format!("it has no {DATABASE}")),
        _ => serde_json::from_value(value).map_err(|error| error.to_string()),
    }
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    let rename = || {
        fs::rename(from, to)?;
        to.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    };
    if from.exists() { rename().map_err(|error| Refusal::file(to, error)) } else { Ok(()) }
}

/// Returns what the backup says of itself, its last checkpoint, and the log's new origin.
pub(crate) async fn restore(
    config: &Path,
    backup: impl Read + Send + 'static,
) -> Result<(Manifest, Head, String)> {
    let (folder, _lock, Whereabouts { location, objects, .. }) = vacant(config).await?;
    if location.has_data().await? {
        let message = format!("{location} already holds a hub's data; restore into an empty one");
        return Err(Kind::Failed.refuse("store_not_empty", message));
    }
    let draft = scratch(&folder)?;
    let (unpacked, into) = (draft.path().join("backup"), draft.path().join("backup"));
    let unpacking = move || fs::create_dir(&into).and_then(|()| unpack(backup, &into));
    let done = tokio::task::spawn_blocking(unpacking).await.map_err(Refusal::internal)?;
    let manifest = done.map_err(|error| error.to_string()).and_then(|()| manifest_in(&unpacked));
    let manifest = manifest.map_err(|cause| {
        Kind::Usage.refuse(
            "invalid_backup",
            format!("that is not a whole backup that this Lazaret can use: {cause}"),
        )
    })?;

    let own_keys = folder.path().join("keys");
    if fs::read_dir(&own_keys).ok().and_then(|mut entries| entries.next()).is_none() {
        if !unpacked.join("keys").exists() {
            let message = format!(
                "the backup has no keys; put those of {} in {}",
                manifest.hub,
                own_keys.display()
            );
            return Err(Kind::Usage.refuse("keys_missing", message));
        }
        rename(&unpacked.join("keys"), &own_keys)?;
    }
    folder.expect_keys();
    let (keys, source) = (Arc::new(Keys::open(&folder)?), Location::File(unpacked.join(DATABASE)));
    let old =
        Sequencer::open(Store::open(&source, Objects::default()).await?, keys.clone()).await?;
    let last = old.checkpoint().await?;
    let head = old.under_a_new_origin(&last)?;
    // Tokens and signatures tell the time to the second.
    let time = Utc::now().duration_round_up(TimeDelta::seconds(1)).map_err(Refusal::internal)?;
    let event = Event::Restored {
        checkpoint: &last.checkpoint,
        backup: manifest.made,
        keys: &keys.statement(),
    };
    let (origin, restoration) =
        (head.origin.clone(), Restoration { time, head, entry: event.entry()? });

    for name in FOLDERS.into_iter().filter(|name| unpacked.join(name).exists()) {
        let aside = format!("{name}-before-restore-{}", time.timestamp());
        let _ = fs::remove_dir(folder.path().join(name));
        rename(&folder.path().join(name), &folder.path().join(aside))?;
        rename(&unpacked.join(name), &folder.path().join(name))?;
    }
    let (target, replica) = match location.is_shared() {
        true => (location.clone(), folder.replica_id()?),
        false => (Location::File(draft.path().join(DATABASE)), String::new()),
    };
    store::copy((source, Objects::default()), (target, objects), replica, Some(restoration))
        .await?;
    // SQLite would play what a deleted store has left behind over the new one.
    for name in ["lazaret.db-wal", "lazaret.db-shm"].iter().filter(|_| !location.is_shared()) {
        rename(&folder.path().join(name), &draft.path().join(name))?;
    }
    rename(&draft.path().join(DATABASE), &folder.database())?;
    tokio::time::sleep((time - Utc::now()).to_std().unwrap_or_default()).await;
    Ok((manifest, last, origin))
}

/// Returns the log's head, which is as it was, and where the SQLite file now is.
pub(crate) async fn migrate(config: &Path) -> Result<(Head, PathBuf)> {
    let (folder, _lock, Whereabouts { location, objects, .. }) = vacant(config).await?;
    let problem = match (location.is_shared(), folder.database().exists()) {
        (false, _) => Some(r#"first add `database = "postgres://…"` to the configuration"#),
        (_, false) => Some("this hub has no SQLite database to move"),
        _ => None,
    };
    problem.map_or(Ok(()), |problem| Err(Kind::Usage.refuse("nothing_to_migrate", problem)))?;
    let source = (Location::File(folder.database()), objects.clone());
    let head = store::copy(source, (location, objects), folder.replica_id()?, None).await?;
    let moved = folder.path().join(MOVED);
    fs::create_dir_all(&moved).map_err(|error| Refusal::file(&moved, error))?;
    for name in [DATABASE, "lazaret.db-wal", "lazaret.db-shm", "objects"] {
        rename(&folder.path().join(name), &moved.join(name))?;
    }
    Ok((head, moved))
}
