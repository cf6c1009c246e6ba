//! `key`: the operator lists, rotates, withdraws and moves the hub's keys.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use http::Method;
use lazaret_identity::Did;
use lazaret_identity::vouch::Purpose;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output, time};
use crate::refusal::{Kind, Refusal, Result};
use crate::secrets::master::{Destination, Whereabouts};
use crate::state::Listed;

#[derive(Debug, Subcommand)]
pub(super) enum Key {
    /// List the keys that the hub has, and has had
    List(ConfigFile),
    /// Print the hub's own DID, which other hubs admit and auditors verify with
    Did(ConfigFile),
    /// Sign with new keys from now on. What the old ones signed still verifies
    Rotate {
        /// The keys to replace [default: all]
        #[arg(value_parser = purpose())]
        purposes: Vec<Purpose>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Stop believing a retired key and all that it signed, as after a theft
    Withdraw {
        /// The key, from `lazaret key list`
        key: Did,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Show where the key that encrypts stored secrets is kept, or move it while no hub serves
    Master {
        #[command(flatten)]
        to: MoveTo,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

#[derive(Debug, Args)]
#[group(multiple = false)]
pub(super) struct MoveTo {
    /// Keep it in this file, which can then become a systemd credential
    #[arg(long, value_name = "FILE")]
    to_file: Option<PathBuf>,
    /// Keep it wrapped by this Transit key of the configuration's [vault]
    #[arg(long, value_name = "[MOUNT/]KEY", value_parser = Destination::transit)]
    to_transit: Option<Destination>,
    /// Keep it in the state folder
    #[arg(long)]
    to_folder: bool,
}

impl MoveTo {
    fn destination(self) -> Result<Option<Destination>> {
        let Some(path) = self.to_file else {
            return Ok(self.to_transit.or(self.to_folder.then_some(Destination::Folder)));
        };
        let whole = std::path::absolute(&path).map_err(|error| Refusal::file(&path, error))?;
        Ok(Some(Destination::File(whole)))
    }
}

async fn master(to: MoveTo, hub: &ConfigFile, output: Output) -> Result<()> {
    let path = ["keys", "master"];
    let kept: Whereabouts = match to.destination()? {
        None => hub.ask(Method::GET, &path, "").await?,
        Some(to) => {
            let unnamed = |_| Kind::Usage.refuse("unusable_file", "the file's name must be UTF-8");
            hub.ask(Method::PUT, &path, serde_json::to_vec(&to).map_err(unnamed)?).await?
        }
    };
    output.result(&kept, format!("the master key is {}", kept.place))?;
    if let Some(path) = &kept.left_behind {
        let path = path.display();
        output::note(format!(
            "{path} still holds it, and is no longer hidden from agents: delete it"
        ));
    }
    kept.problem.map_or(Ok(()), |cause| Err(Kind::Failed.refuse("master_key_unavailable", cause)))
}

fn purpose() -> impl TypedValueParser<Value = Purpose> {
    PossibleValuesParser::new(Purpose::ALL.map(Purpose::name))
        .try_map(|name| serde_json::from_value::<Purpose>(json!(name)))
}

impl Key {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let keys: Vec<Listed> = match self {
            Self::Did(hub) => {
                let keys: serde_json::Value = hub.ask(Method::GET, &["log", "key"], "").await?;
                let did = keys.get("hub").and_then(|did| did.as_str()).unwrap_or_default();
                return output.result(&serde_json::json!({ "did": did }), did);
            }
            Self::List(hub) => hub.ask(Method::GET, &["keys"], "").await?,
            Self::Master { to, hub } => return master(to, &hub, output).await,
            Self::Rotate { purposes, hub } => {
                let purposes = if purposes.is_empty() { Purpose::ALL.into() } else { purposes };
                hub.ask(Method::POST, &["keys", "rotate"], json!(purposes).to_string()).await?
            }
            Self::Withdraw { key, hub } => {
                hub.ask(Method::POST, &["keys", "withdraw"], json!(key).to_string()).await?
            }
        };
        let header = ["PURPOSE", "STATUS", "SINCE", "KEY"];
        output.rows(&keys, output::listing(header, keys.iter().map(row)))
    }
}

fn row(key: &Listed) -> [String; 4] {
    let (status, since) = match (key.withdrawn, key.retired) {
        (Some(at), _) => ("withdrawn", at),
        (None, Some(at)) => ("retired", at),
        (None, None) => ("current", key.created),
    };
    [key.purpose.name().into(), status.into(), time(since), key.key.to_string()]
}
