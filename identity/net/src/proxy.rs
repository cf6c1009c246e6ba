//! A company's forward proxy: how it is written, and which hosts go round it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use url::{Host, Url};

use crate::ConfigError;

/// The proxy through which a client reaches every host but its exceptions: `"http://proxy:3128"`,
/// or `{ url = "…", except = ["*.corp.example"], user = "…", password_file = "…" }`, where
/// `password_env` may stand for `password_file`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Proxy {
    pub(crate) url: Url,
    except: Vec<Exception>,
    login: Option<(String, Password)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Password {
    File(PathBuf),
    Variable(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Exception {
    Name(String),
    /// With its leading dot.
    Below(String),
    Network(IpNet),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct Written {
    url: String,
    #[serde(default)]
    except: Vec<String>,
    user: Option<String>,
    password_file: Option<PathBuf>,
    password_env: Option<String>,
}

impl Proxy {
    /// Takes a relative `password_file` to be in `folder`.
    #[must_use]
    pub fn relative_to(mut self, folder: &Path) -> Self {
        if let Some((_, Password::File(path))) = &mut self.login {
            *path = folder.join(&*path);
        }
        self
    }

    /// Checks that the password can be read, which a client does only when it first needs it.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.authorization().map(drop)
    }

    /// The value of `Proxy-Authorization`. Reading a file blocks.
    pub(crate) fn authorization(&self) -> Result<Option<HeaderValue>, ConfigError> {
        let Some((user, source)) = &self.login else { return Ok(None) };
        let password = match source {
            Password::File(path) => {
                fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))
            }
            Password::Variable(name) => env::var(name).map_err(|_| format!("{name} is not set")),
        };
        let password = password
            .map_err(|why| ConfigError(format!("cannot read the proxy's password: {why}")))?;
        let pair = STANDARD.encode(format!("{user}:{}", password.trim_end_matches(['\r', '\n'])));
        let mut value = HeaderValue::try_from(format!("Basic {pair}"))
            .map_err(|error| ConfigError(error.to_string()))?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    /// The file that holds its password.
    pub fn password_file(&self) -> Option<&Path> {
        match &self.login {
            Some((_, Password::File(path))) => Some(path),
            _ => None,
        }
    }

    /// Whether requests to this host go through it.
    pub fn carries(&self, host: &Host<&str>) -> bool {
        !self.except.iter().any(|exception| match (exception, host) {
            (Exception::Name(own), Host::Domain(name)) => own == name.trim_end_matches('.'),
            (Exception::Below(end), Host::Domain(name)) => {
                name.trim_end_matches('.').ends_with(end.as_str())
            }
            (Exception::Network(network), Host::Ipv4(ip)) => network.contains(&IpAddr::V4(*ip)),
            (Exception::Network(network), Host::Ipv6(ip)) => network.contains(&IpAddr::V6(*ip)),
            _ => false,
        })
    }

    fn read(written: Written) -> Result<Self, String> {
        // The URL is not quoted: a mistaken one may hold a password.
        let url = Url::parse(&written.url).ok().filter(|url| {
            matches!(url.scheme(), "http" | "https") && url.path() == "/" && url.query().is_none()
        });
        let url = url.ok_or("write the proxy as http://host:port or https://host:port")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("give the proxy's login as user and password_file or password_env".into());
        }
        let login = match (written.user, written.password_file, written.password_env) {
            (None, None, None) => None,
            (Some(user), Some(path), None) => Some((user, Password::File(path))),
            (Some(user), None, Some(name)) => Some((user, Password::Variable(name))),
            _ => return Err("a login needs user, and one of password_file and password_env".into()),
        };
        let except = written.except.iter().map(|entry| exception(entry));
        Ok(Self { url, login, except: except.collect::<Result<_, _>>()? })
    }
}

fn exception(entry: &str) -> Result<Exception, String> {
    if let Ok(network) = entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
        return Ok(Exception::Network(network));
    }
    let parent = entry.strip_prefix("*.");
    match Host::parse(parent.unwrap_or(entry)) {
        Ok(Host::Domain(name)) if !name.contains('*') && !name.starts_with('.') => {
            Ok(match parent {
                Some(_) => Exception::Below(format!(".{name}")),
                None => Exception::Name(name),
            })
        }
        _ => Err(format!(
            "invalid exception {entry:?}: write a name, *.name, an address or a network, with no port"
        )),
    }
}

impl std::str::FromStr for Proxy {
    type Err = ConfigError;

    fn from_str(url: &str) -> Result<Self, ConfigError> {
        Self::read(Written { url: url.into(), ..Written::default() }).map_err(ConfigError)
    }
}

impl<'de> Deserialize<'de> for Proxy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct UrlOrTable;

        impl<'de> Visitor<'de> for UrlOrTable {
            type Value = Proxy;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a URL, or a table with url and except")
            }

            fn visit_str<E: de::Error>(self, url: &str) -> Result<Proxy, E> {
                url.parse().map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Proxy, A::Error> {
                let written = Written::deserialize(de::value::MapAccessDeserializer::new(map))?;
                Proxy::read(written).map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_any(UrlOrTable)
    }
}

impl schemars::JsonSchema for Proxy {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Proxy".into()
    }

    fn json_schema(all: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "anyOf": [{ "type": "string" }, all.subschema_for::<Written>()] })
    }
}
