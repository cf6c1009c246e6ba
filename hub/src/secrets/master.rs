//! Fetches the master key from where it is kept, and moves it.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::local;
use super::vault_server::VaultServer;
use crate::config::Config;
use crate::config::secrets::{Local, VaultPath, credentials_folder};
use crate::hub::Hub;
use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::{Folder, Keeper, MasterKey, Outside, Vault, create_private};

/// The systemd credential that stands in for the key's file.
const CREDENTIAL: &str = "lazaret-master-key";

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Destination {
    Folder,
    File(PathBuf),
    Transit { mount: VaultPath, key: VaultPath },
}

/// The answer of `lazaret key master`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "MasterKey")]
pub(crate) struct Whereabouts {
    /// `folder`, `file` or `transit`.
    kind: String,
    pub(crate) place: String,
    /// Why the key cannot be had from there.
    pub(crate) problem: Option<String>,
    /// The operator's file, which a move has stopped using.
    pub(crate) left_behind: Option<PathBuf>,
}

impl Destination {
    /// Reads `[MOUNT/]KEY`.
    pub(crate) fn transit(text: &str) -> Result<Self, String> {
        let (mount, key) = text.rsplit_once('/').unwrap_or(("transit", text));
        Ok(Self::Transit { mount: mount.to_owned().try_into()?, key: key.to_owned().try_into()? })
    }
}

fn describe(place: Option<&Outside>) -> (&'static str, String) {
    match place {
        None => ("folder", "in the state folder".into()),
        Some(Outside::File(path)) => {
            ("file", format!("in {}, or the systemd credential {CREDENTIAL}", path.display()))
        }
        Some(Outside::Transit { mount, key, .. }) => {
            ("transit", format!("wrapped by the Transit key {mount}/{key}"))
        }
    }
}

/// A key that is kept outside and cannot be had gives a locked vault, and no error: a partner must
/// be revocable while Vault is down.
pub(crate) async fn unlock(folder: &Folder, config_path: &Path) -> Result<Vault> {
    let Some(keeper) = Keeper::read(folder.path())? else {
        return Ok(Vault::new(Ok(MasterKey::in_folder(folder)?)));
    };
    let copy = MasterKey::path(folder);
    let cause = match fetch(&keeper, config_path).await {
        Ok(key) => {
            // A move was cut short.
            if copy.exists() {
                Keeper::destroy_copies(folder)?;
            }
            return Ok(Vault::new(Ok(key)));
        }
        Err(cause) => cause,
    };
    let (_, place) = describe(Some(&keeper.place));
    let message = format!("the master key is {place}, and cannot be had: {cause}");
    // The way back from a lost place is to restore the folder's copy from a backup.
    let restored = read(&keeper, copy.clone()).await.inspect(|_| {
        tracing::warn!("{message}; using {} instead", copy.display());
    });
    Ok(Vault::new(restored.map_err(|_| Kind::Failed.refuse("master_key_unavailable", message))))
}

async fn fetch(keeper: &Keeper, config_path: &Path) -> Result<MasterKey, String> {
    match &keeper.place {
        Outside::File(path) => {
            let credential = credentials_folder().map(|folder| folder.join(CREDENTIAL));
            read(keeper, credential.filter(|path| path.exists()).unwrap_or(path.clone())).await
        }
        Outside::Transit { mount, key, wrapped } => {
            let server = server(config_path).map_err(|refusal| refusal.message)?;
            Ok(keeper.recognise(&server.unwrap(mount, key, wrapped).await?)?)
        }
    }
}

async fn read(keeper: &Keeper, path: PathBuf) -> Result<MasterKey, String> {
    let text = local::read(&Local::File(path.clone())).await?;
    keeper.recognise(&text).map_err(|cause| format!("{}: {cause}", path.display()))
}

fn server(config_path: &Path) -> Result<VaultServer> {
    VaultServer::new(&Config::load_secret_sources(config_path)?, None)
}

pub(crate) fn whereabouts(hub: &Hub) -> Result<Whereabouts> {
    let keeper = Keeper::read(hub.folder.path())?;
    let (kind, place) = describe(keeper.as_ref().map(|keeper| &keeper.place));
    let problem = hub.secrets.vault.ready().err().map(|refusal| refusal.message);
    Ok(Whereabouts { kind: kind.into(), place, problem, left_behind: None })
}

pub(crate) async fn relocate(hub: &Hub, to: Destination, is_serving: bool) -> Result<Whereabouts> {
    // Sandboxes that are up were made to hide the old place.
    if is_serving {
        let message = "the master key cannot move under a serving hub; stop the hub first";
        return Err(Kind::Failed.refuse("hub_is_serving", message));
    }
    let (master, before) = (hub.secrets.vault.master_key()?, Keeper::file(hub.folder.path()));
    let keeper = match to {
        Destination::Folder => None,
        Destination::File(path) => Some(put_in_file(master, &path, &hub.folder).await?),
        Destination::Transit { mount, key } => {
            Some(wrap(master, mount, key, &server(&hub.config_path)?).await.map_err(not_moved)?)
        }
    };
    let (kind, _) = describe(keeper.as_ref().map(|keeper| &keeper.place));
    hub.store.log(Event::MasterKeyMoved { to: kind }.entry()?).await?;
    match keeper {
        Some(keeper) => keeper.adopt(&hub.folder)?,
        None => master.bring_back(&hub.folder)?,
    }
    let now = Keeper::file(hub.folder.path());
    let left_behind = before.filter(|path| path.exists() && now.as_ref() != Some(path));
    Ok(Whereabouts { left_behind, ..whereabouts(hub)? })
}

fn not_moved(cause: String) -> Refusal {
    Kind::Failed.refuse("master_key_not_moved", format!("the master key has not moved: {cause}"))
}

async fn put_in_file(master: &MasterKey, path: &Path, folder: &Folder) -> Result<Keeper> {
    let parent = path.with_file_name(".").canonicalize().map_err(|e| Refusal::file(path, e))?;
    if path.canonicalize().into_iter().chain([parent]).any(|real| real.starts_with(folder.path())) {
        return Err(Refusal::file(path, "it is in the state folder; name a file outside it"));
    }
    // One that is there already must hold this key, as after a move that was cut short.
    if !path.exists() {
        create_private(path, master.text().as_bytes()).map_err(|e| Refusal::file(path, e))?;
    }
    let keeper = Keeper::new(master, Outside::File(path.into()));
    read(&keeper, path.into()).await.map_err(not_moved)?;
    Ok(keeper)
}

async fn wrap(
    master: &MasterKey,
    mount: VaultPath,
    key: VaultPath,
    server: &VaultServer,
) -> Result<Keeper, String> {
    let wrapped = server.wrap(&mount, &key, master.text().as_bytes()).await?;
    // A token that may only encrypt would lock the hub out for good.
    let back = server.unwrap(&mount, &key, &wrapped).await?;
    let keeper = Keeper::new(master, Outside::Transit { mount, key, wrapped });
    keeper.recognise(&back)?;
    Ok(keeper)
}
