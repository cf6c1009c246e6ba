//! `[secrets.NAME]` and `[vault]`: secrets that the store does not hold.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use lazaret_net::PrivateDestination;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{Config, PLAIN_URL, Source, Span, is_loopback, is_plain, is_safe, locate};
use crate::refusal::Result;
use crate::state::Keeper;
use crate::text;

/// Where systemd puts a service's credentials.
pub(crate) fn credentials_folder() -> Option<PathBuf> {
    std::env::var_os("CREDENTIALS_DIRECTORY").filter(|path| !path.is_empty()).map(PathBuf::from)
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenSource")]
#[schemars(inline, !try_from, with = "WrittenSource")]
pub(crate) enum SecretSource {
    Local(Local),
    Vault { entry: KvEntry, cache: Option<Span> },
}

/// A value that the hub's own machine has.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenLocal")]
#[schemars(inline, !try_from, with = "WrittenLocal")]
pub(crate) enum Local {
    File(PathBuf),
    Env(String),
    /// A systemd credential.
    Credential(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { file = \"…\" }")]
struct WrittenSource {
    file: Option<PathBuf>,
    env: Option<String>,
    credential: Option<String>,
    vault: Option<KvEntry>,
    cache: Option<Span>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { file = \"…\" }")]
struct WrittenLocal {
    file: Option<PathBuf>,
    env: Option<String>,
    credential: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { path = \"…\", field = \"…\" }")]
pub(crate) struct KvEntry {
    #[serde(default = "KvEntry::usual_mount")]
    pub(crate) mount: VaultPath,
    pub(crate) path: VaultPath,
    pub(crate) field: String,
    #[serde(default)]
    pub(crate) kv: KvVersion,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
#[schemars(inline, !try_from, with = "i64")]
pub(crate) enum KvVersion {
    One,
    #[default]
    Two,
}

/// Names with slashes between them, none of which can lead elsewhere in Vault's API.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
pub(crate) struct VaultPath(String);

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenVault")]
#[schemars(inline, !try_from, with = "WrittenVault")]
pub(crate) struct VaultConfig {
    pub(crate) url: Url,
    pub(crate) namespace: Option<VaultPath>,
    pub(crate) login: Login,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Login {
    Token(Local),
    AppRole(AppRole),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WrittenVault {
    url: Url,
    namespace: Option<VaultPath>,
    token: Option<Local>,
    approle: Option<AppRole>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct AppRole {
    #[serde(default = "AppRole::usual_mount")]
    pub(crate) mount: VaultPath,
    pub(crate) role_id: String,
    pub(crate) secret_id: Local,
}

impl KvEntry {
    fn usual_mount() -> VaultPath {
        VaultPath("secret".into())
    }
}

impl AppRole {
    fn usual_mount() -> VaultPath {
        VaultPath("approle".into())
    }
}

impl TryFrom<WrittenLocal> for Local {
    type Error = String;

    fn try_from(WrittenLocal { file, env, credential }: WrittenLocal) -> Result<Self, String> {
        let is_variable = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match (file, env, credential) {
            (Some(path), None, None) if path.file_name().is_none() => {
                Err("`file` must name a file".into())
            }
            (Some(path), None, None) => Ok(Self::File(path)),
            (None, Some(name), None) if is_variable(&name) => Ok(Self::Env(name)),
            (None, Some(_), None) => Err("`env` is a variable's name, with no `$`".into()),
            (None, None, Some(name)) if text::is_name(&name) => Ok(Self::Credential(name)),
            (None, None, Some(_)) => Err(format!("for `credential`, {}", text::NAME_RULE)),
            _ => Err("write one of `file`, `env` and `credential`".into()),
        }
    }
}

impl TryFrom<WrittenSource> for SecretSource {
    type Error = String;

    fn try_from(written: WrittenSource) -> Result<Self, String> {
        let WrittenSource { file, env, credential, vault, cache } = written;
        let given = [file.is_some(), env.is_some(), credential.is_some(), vault.is_some()];
        if given.into_iter().filter(|given| *given).count() != 1 {
            return Err("write one of `file`, `env`, `credential` and `vault`".into());
        }
        match (vault, cache) {
            (Some(entry), cache) => Ok(Self::Vault { entry, cache }),
            (None, None) => WrittenLocal { file, env, credential }.try_into().map(Self::Local),
            (None, Some(_)) => Err("`cache` is only for a secret in `vault`".into()),
        }
    }
}

impl TryFrom<WrittenVault> for VaultConfig {
    type Error = &'static str;

    fn try_from(written: WrittenVault) -> Result<Self, Self::Error> {
        let login = match (written.token, written.approle) {
            (Some(token), None) => Login::Token(token),
            (None, Some(role)) => Login::AppRole(role),
            _ => return Err("write one of `token` and `approle`"),
        };
        Ok(Self { url: written.url, namespace: written.namespace, login })
    }
}

impl TryFrom<i64> for KvVersion {
    type Error = &'static str;

    fn try_from(number: i64) -> Result<Self, Self::Error> {
        match number {
            1 => Ok(Self::One),
            2 => Ok(Self::Two),
            _ => Err("`kv` is the version of the secrets engine: 1 or 2"),
        }
    }
}

impl TryFrom<String> for VaultPath {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let path = written.trim_matches('/');
        let is_name = |name: &str| !matches!(name, "" | "." | "..");
        if path.split('/').all(is_name) && !path.contains(char::is_control) {
            return Ok(Self(path.into()));
        }
        Err(format!("{} is not a path in Vault, such as \"ci/github\"", text::quote(&written)))
    }
}

impl VaultPath {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for VaultPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Config {
    /// Only what it takes to reach secrets, so that a mistake elsewhere in the file does not keep
    /// an operator from them.
    pub(crate) fn load_secret_sources(path: &Path) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Part {
            allow_private: Vec<PrivateDestination>,
            ca_files: Vec<PathBuf>,
            proxy: Option<lazaret_net::Proxy>,
            secrets: BTreeMap<String, SecretSource>,
            vault: Option<VaultConfig>,
        }
        let source = Source::read(&locate(path)?)?;
        let Part { allow_private, ca_files, proxy, secrets, vault } = source.parse()?;
        let config =
            Self { allow_private, ca_files, proxy, secrets, vault, source, ..Self::default() };
        config.check_secret_sources().map(|()| config)
    }

    /// The files that hold secrets, or the means to get them.
    pub(crate) fn secret_files(&self) -> Vec<PathBuf> {
        let secrets = self.secrets.values().filter_map(|source| match source {
            SecretSource::Local(local) => Some(local),
            SecretSource::Vault { .. } => None,
        });
        let login = self.vault.iter().map(|vault| match &vault.login {
            Login::Token(local) | Login::AppRole(AppRole { secret_id: local, .. }) => local,
        });
        let files = secrets.chain(login).filter_map(|local| match local {
            Local::File(path) => Some(self.resolve(path)),
            Local::Env(_) | Local::Credential(_) => None,
        });
        let of_proxy =
            self.proxy.as_ref().and_then(|proxy| Some(self.resolve(proxy.password_file()?)));
        files
            .chain(of_proxy)
            .chain(credentials_folder())
            .chain(Keeper::file(&self.state_folder()))
            .collect()
    }

    pub(super) fn check_secret_sources(&self) -> Result<()> {
        for (name, source) in &self.secrets {
            let mistake = |message: &str| Err(self.source.mistake(&["secrets", name], message));
            if !text::is_name(name) {
                return mistake(&format!("to name a secret, {}", text::NAME_RULE));
            }
            if matches!(source, SecretSource::Vault { .. }) && self.vault.is_none() {
                return mistake("add a [vault] table, with the server's `url` and a `token`");
            }
        }
        let Some(VaultConfig { url, .. }) = &self.vault else { return Ok(()) };
        let mistake = |message| Err(self.source.mistake(&["vault", "url"], message));
        if !is_plain(url) {
            return mistake(PLAIN_URL);
        }
        if !is_safe(url) {
            return mistake("it must start with https://, unless it is on loopback");
        }
        if is_loopback(url)
            && self.proxy.as_ref().zip(url.host()).is_some_and(|(proxy, host)| proxy.carries(&host))
        {
            return mistake("its token would go to the proxy; add its host to `proxy.except`");
        }
        Ok(())
    }
}
