//! `key`: the operator lists, rotates and withdraws the hub's keys.

use chrono::SecondsFormat;
use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use http::Method;
use lazaret_identity::Did;
use lazaret_identity::vouch::Purpose;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output};
use crate::refusal::Result;
use crate::state::Listed;

#[derive(Debug, Subcommand)]
pub(super) enum Key {
    /// List the keys that the hub has, and has had
    List(ConfigFile),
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
}

fn purpose() -> impl TypedValueParser<Value = Purpose> {
    PossibleValuesParser::new(Purpose::ALL.map(Purpose::name))
        .try_map(|name| serde_json::from_value::<Purpose>(json!(name)))
}

impl Key {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let keys: Vec<Listed> = match self {
            Self::List(hub) => hub.ask(Method::GET, &["keys"], "").await?,
            Self::Rotate { purposes, hub } => {
                let purposes = if purposes.is_empty() { Purpose::ALL.into() } else { purposes };
                hub.ask(Method::POST, &["keys", "rotate"], json!(purposes).to_string()).await?
            }
            Self::Withdraw { key, hub } => {
                hub.ask(Method::POST, &["keys", "withdraw"], json!(key).to_string()).await?
            }
        };
        let header = ["PURPOSE", "STATUS", "SINCE", "KEY"].map(String::from);
        let rows: Vec<_> = [header].into_iter().chain(keys.iter().map(row)).collect();
        output.result(&keys, output::table(&rows))
    }
}

fn row(key: &Listed) -> [String; 4] {
    let (status, since) = match (key.withdrawn, key.retired) {
        (Some(at), _) => ("withdrawn", at),
        (None, Some(at)) => ("retired", at),
        (None, None) => ("current", key.created),
    };
    let since = since.to_rfc3339_opts(SecondsFormat::Secs, true);
    [key.purpose.name().into(), status.into(), since, key.key.to_string()]
}
