//! An issuer's status list, and its private register of which credential has which entry.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono::{DateTime, Utc};
use clap::Subcommand;
use lazaret_identity::credential::{Claims, Format, StatusEntry, StatusList};
use lazaret_identity::{Did, Document, SigningKey, json};
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Form, Signer, written};
use crate::cli::output::Output;
use crate::config::{self, Span};
use crate::partner::read_chain;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::{create_private, replace_private};
use crate::text;

const USUAL_TTL: Duration = Duration::from_secs(300);

#[derive(Debug, Subcommand)]
pub(crate) enum StatusListCommand {
    /// Write a list in which nothing is revoked
    New {
        /// The file to write
        file: PathBuf,
        /// The https:// address at which you will serve it
        #[arg(long)]
        url: Url,
        #[command(flatten)]
        signer: Signer,
        /// The did:web or did:wba that the key speaks for [default: the key's did:key]
        #[arg(long, value_name = "DID")]
        issuer: Option<Did>,
        /// How long a hub may go without fetching it again
        #[arg(long, value_name = "DURATION", default_value = "5m")]
        ttl: Span,
        /// How to sign it
        #[arg(long, default_value = "json")]
        format: Form,
    },
    /// Revoke credentials, and all that are delegated from them. Then serve the list again
    Revoke {
        /// The list
        file: PathBuf,
        /// A credential's file or id, or a holder's DID for all of its credentials
        #[arg(required = true)]
        credentials: Vec<String>,
        #[command(flatten)]
        signer: Signer,
    },
    /// Sign a list again, after its issuer's key has changed
    Sign {
        /// The list
        file: PathBuf,
        #[command(flatten)]
        signer: Signer,
    },
}

/// One line of a register.
#[derive(Serialize, Deserialize)]
struct Registered {
    v: u32,
    index: u32,
    id: String,
    holder: Did,
    expires: DateTime<Utc>,
}

/// A list, locked against other commands.
struct Open {
    path: PathBuf,
    key: SigningKey,
    list: StatusList,
    format: Format,
    register: File,
    registered: Vec<Registered>,
}

/// It is hidden, since web servers are usually told to serve no such file.
fn register_path(list: &Path) -> PathBuf {
    list.with_file_name(format!(".{}.issued", list.file_name().unwrap_or_default().display()))
}

impl Open {
    /// Unless `key` is a new one, it must have signed the list: whoever serves the file could have
    /// cleared a bit.
    fn read(
        path: &Path,
        key: impl FnOnce(&Did) -> Result<SigningKey>,
        is_new: bool,
    ) -> Result<Self> {
        let path = path.canonicalize().map_err(|error| Refusal::file(path, error))?;
        let (register_path, mut lines) = (register_path(&path), String::new());
        let mut open = || {
            let mut file = File::options().read(true).append(true).open(&register_path)?;
            file.lock()?;
            file.read_to_string(&mut lines).map(|_| file)
        };
        let register = open();
        let text = text::read(&path)?;
        let (list, issuer, format) = StatusList::reopen(text.as_bytes(), Utc::now())
            .map_err(|error| Refusal::file(&path, format!("it is not a status list: {error}")))?;
        let register = register.map_err(|error| {
            Refusal::file(
                &register_path,
                format!("{error}; it says which entries are whose, so keep it with the list"),
            )
        })?;
        let key = key(&issuer)?;
        if *key.did() != issuer {
            return Err(Refusal::file(
                &path,
                format!("it is a list of {issuer}, and not of {}", key.did()),
            ));
        }
        if !is_new
            && StatusList::verify(text.as_bytes(), list.url(), &Document::of_key(&key), Utc::now())
                .is_err()
        {
            let advice =
                "if the key is new and the file is sound, run `lazaret status-list sign` first";
            return Err(Refusal::file(
                &path,
                format!("this key did not sign it as it stands; {advice}"),
            ));
        }
        let line = |(line, number): (&str, usize)| match json::parse::<Registered>(line.as_bytes())
        {
            Ok(entry) if entry.v == 1 => Ok(entry),
            Ok(_) => Err(Refusal::file(&register_path, "it needs a newer Lazaret")),
            Err(error) => Err(Refusal::file(&register_path, format!("line {number}: {error}"))),
        };
        let registered =
            lines.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).map(line);
        let registered = registered.collect::<Result<_>>()?;
        Ok(Self { path, key, list, format, register, registered })
    }

    fn entries_of(&self, credential: &str) -> Result<Vec<u32>> {
        let named = self
            .registered
            .iter()
            .filter(|one| one.id == credential || one.holder.as_str() == credential);
        let mut entries: Vec<_> = named.map(|one| one.index).collect();
        if entries.is_empty() && Path::new(credential).is_file() {
            let chain = read_chain(credential.as_ref())?;
            let own = chain
                .links()
                .map(|link| link.claims())
                .filter(|claims| claims.issuer == *self.key.did());
            let here =
                own.flat_map(|claims| &claims.status).filter(|entry| entry.url == self.list.url());
            entries.extend(here.last().map(|entry| entry.index));
        }
        if entries.is_empty() {
            let message = format!(
                "{} names no credential in this list, so nothing was revoked",
                text::quote(credential)
            );
            return Err(Kind::Failed.refuse("unknown_credential", message));
        }
        Ok(entries)
    }

    fn sign(&self) -> Result<()> {
        let (Self { path, key, .. }, now) = (self, Utc::now());
        let signed =
            self.list.issue(key, self.format, self.list.lasts(now).unwrap_or(USUAL_TTL), now, None);
        let signed = written(&signed.map_err(|error| Refusal::file(path, error))?);
        // Whoever serves it must still be able to read it.
        let replace = || {
            let permissions = std::fs::metadata(path)?.permissions();
            replace_private(path, signed.as_bytes())?;
            std::fs::set_permissions(path, permissions)
        };
        replace().map_err(|error| Refusal::file(path, error))
    }
}

/// Gives a new credential a random free entry, and registers it.
pub(super) fn reserve(path: &Path, key: &SigningKey, claims: &Claims) -> Result<StatusEntry> {
    let Open { path, list, mut register, registered, .. } =
        Open::read(path, |_| Ok(key.clone()), false)?;
    let path = &path;
    let taken: std::collections::HashSet<_> = registered.iter().map(|one| one.index).collect();
    let start = u32::from_le_bytes(lazaret_identity::random().map_err(Refusal::internal)?)
        % StatusList::ENTRIES;
    let entries =
        (start..StatusList::ENTRIES).chain(0..start).filter(|index| !taken.contains(index));
    let is_good = |entry: &StatusEntry| {
        list.status(entry, Utc::now()) == Ok(lazaret_identity::credential::Status::Good)
    };
    let entry =
        entries.map(|index| StatusEntry::revocation(list.url().into(), index)).find(is_good);
    let entry =
        entry.ok_or_else(|| Refusal::file(path, "it has no free entry; start another list"))?;
    let line = Registered {
        v: 1,
        index: entry.index,
        id: claims.id.clone(),
        holder: claims.subject.clone(),
        expires: claims.valid_until,
    };
    (register
        .write_all(format!("{}\n", serde_json::json!(line)).as_bytes())
        .and_then(|()| register.sync_all()))
    .map_err(|error| Refusal::file(&register_path(path), error))?;
    Ok(entry)
}

impl StatusListCommand {
    pub(crate) fn run(self, output: Output) -> Result<()> {
        let (file, url, revoked) = match self {
            Self::New { file, url, signer, issuer, ttl, format } => {
                if url.scheme() != "https" && !config::is_loopback(&url) || url.fragment().is_some()
                {
                    return Err(Kind::Usage.refuse(
                        "invalid_url",
                        "a list's address starts with https://, and has no #",
                    ));
                }
                let (list, key) = (StatusList::new(url.to_string()), signer.read(issuer.as_ref())?);
                let signed = list
                    .issue(&key, format.into(), ttl.0, Utc::now(), None)
                    .map_err(Refusal::internal)?;
                let register = register_path(&file);
                create_private(&register, b"").map_err(|error| match error.kind() {
                    std::io::ErrorKind::AlreadyExists => Refusal::file(&file, format!("its register {} already exists, and a new list would forget its revocations", register.display())),
                    kind => Refusal::file(&register, kind),
                })?;
                let public = std::os::unix::fs::PermissionsExt::from_mode(0o644);
                // An empty register would pass for that of the list which is there.
                let created = create_private(&file, written(&signed).as_bytes())
                    .inspect_err(|_| drop(std::fs::remove_file(&register)));
                created.and_then(|()| std::fs::set_permissions(&file, public)).map_err(
                    |error| match error.kind() {
                        std::io::ErrorKind::AlreadyExists => Refusal::file(
                            &file,
                            "it already exists, and a new list would forget its revocations",
                        ),
                        kind => Refusal::file(&file, kind),
                    },
                )?;
                (file, url.into(), Vec::new())
            }
            Self::Revoke { file, credentials, signer } => {
                let mut open = Open::read(&file, |issuer| signer.read(Some(issuer)), false)?;
                let entries = credentials.iter().map(|credential| open.entries_of(credential));
                let entries = entries.collect::<Result<Vec<_>>>()?.concat();
                entries
                    .iter()
                    .try_for_each(|index| open.list.revoke(*index))
                    .map_err(|error| Refusal::file(&file, error))?;
                open.sign()?;
                (file, open.list.url().to_owned(), entries)
            }
            Self::Sign { file, signer } => {
                let open = Open::read(&file, |issuer| signer.read(Some(issuer)), true)?;
                open.sign()?;
                (file, open.list.url().to_owned(), Vec::new())
            }
        };
        let done = match revoked.len() {
            0 => String::new(),
            count => format!("revoked {count}; "),
        };
        let value =
            serde_json::json!({ "file": file.to_string_lossy(), "url": url, "revoked": revoked });
        output.result(&value, format!("{done}serve {} at {url}", file.display()))
    }
}
