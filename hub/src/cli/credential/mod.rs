//! `credential` and `status-list`: an issuer's tools, and the operator's view of what the hub issued.

mod examine;
mod issue;
mod status_list;

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use http::Method;
use lazaret_identity::credential::Format;
use lazaret_identity::{Did, SigningKey};
use serde_json::{Value, json};

pub(super) use status_list::StatusListCommand;

use super::output::{self, Output, time, validity};
use super::{ConfigFile, call};
use crate::admission::Revocation;
use crate::partner::{read_key, speaking_for};
use crate::refusal::{Kind, Result};
use crate::store::Issued;

#[derive(Debug, Subcommand)]
pub(super) enum Credential {
    /// Print a credential for one of your agents, as a trusted issuer or by passing on your own
    #[command(
        override_usage = "lazaret credential issue <HOLDER> --key <FILE> <--hub <DID>|--from <FILE>> --agent <NAME>... [OPTIONS]"
    )]
    Issue(issue::Issue),
    /// Show what a credential says, without checking it
    Inspect {
        /// A credential or a chain of them, in any format that a hub takes
        file: PathBuf,
    },
    /// Check a credential's signatures, dates and status, and say why one fails
    Verify(examine::Verify),
    /// Leave a credential with a hub, so that its holder's signature alone admits it
    Lodge(call::Lodge),
    /// List the credentials that this hub has issued
    List(ConfigFile),
    /// Have this hub refuse one credential, and all that are delegated from it
    Revoke {
        /// Its `id`, which `credential list`, `credential inspect` and the log show
        id: String,
        /// Who issued it, if not the hub
        #[arg(long, value_name = "DID")]
        issuer: Option<Did>,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

/// The key that signs a credential or a status list.
#[derive(Debug, Args)]
pub(crate) struct Signer {
    /// The issuer's private key, from `lazaret id new`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The key's name in the document of a did:web or did:wba [default: key-1]
    #[arg(long, value_name = "NAME")]
    key_id: Option<String>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum Form {
    /// JSON with an eddsa-jcs-2022 proof
    Json,
    /// VC-JOSE
    Jwt,
}

impl From<Form> for Format {
    fn from(form: Form) -> Self {
        match form {
            Form::Json => Self::DataIntegrity,
            Form::Jwt => Self::Jwt,
        }
    }
}

impl Signer {
    /// The key, as that of `issuer` or else of its own did:key.
    fn read(&self, issuer: Option<&Did>) -> Result<SigningKey> {
        let key = read_key(&self.key)?;
        let Some(issuer) = issuer else { return Ok(key) };
        if issuer.key().is_ok_and(|named| named != *key.public()) {
            let message =
                format!("{} is the key of {}, and not of {issuer}", self.key.display(), key.did());
            return Err(Kind::Usage.refuse("wrong_key", message));
        }
        speaking_for(key, issuer, self.key_id.as_deref())
    }
}

/// A JWT is written bare, as other tools read it.
fn written(document: &Value) -> String {
    document.as_str().map_or_else(|| format!("{document:#}\n"), |token| format!("{token}\n"))
}

impl Credential {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Issue(issue) => issue.run(output),
            Self::Inspect { file } => examine::inspect(&file, output),
            Self::Verify(verify) => verify.run(output).await,
            Self::Lodge(lodge) => lodge.run(output).await,
            Self::List(hub) => {
                let all: Vec<Issued> = hub.ask(Method::GET, &["credentials"], "").await?;
                let row = |one: &Issued| {
                    let budget = one.budget.map_or_else(|| "-".into(), |tasks| tasks.to_string());
                    [
                        one.id.clone(),
                        validity(one.revoked, one.expires, "valid"),
                        time(one.expires),
                        budget,
                        one.partner.clone(),
                    ]
                };
                let header = ["ID", "STATUS", "EXPIRES", "BUDGET", "PARTNER"];
                output.rows(&all, output::listing(header, all.iter().map(row)))
            }
            Self::Revoke { id, issuer, hub } => {
                let (text, body) =
                    (format!("revoked {id}"), json!(Revocation { issuer, id }).to_string());
                output.result(
                    &hub.ask::<Value>(Method::POST, &["credentials", "revoke"], body).await?,
                    text,
                )
            }
        }
    }
}
