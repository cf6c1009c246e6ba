//! `lazaret secret`.

use std::io::{IsTerminal, Read};
use std::path::Path;

use clap::Subcommand;
use http::Method;
use serde_json::Value;

use super::ConfigFile;
use super::output::{self, Output};
use crate::refusal::{Kind, Refusal, Result};
use crate::secrets::{LARGEST_SECRET, Listing, check_name};
use crate::text;

#[derive(Debug, Subcommand)]
pub(super) enum Secret {
    /// Store a secret, encrypted. Its value is read from standard input
    Set {
        /// The name that `secrets` in the configuration refers to
        name: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// List the secrets and where each comes from, without their values
    List {
        /// Read each one, and fail if any cannot be read
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Delete a stored secret. Requests that need it are denied from now on
    Remove {
        /// The name, from `lazaret secret list`
        name: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

impl Secret {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Set { name, hub } => {
                check_name(&name)?;
                crate::config::locate(&hub.config)?;
                let value = read_secret()
                    .map_err(|error| Refusal::file(Path::new("standard input"), error))?;
                let answer: Value = hub.ask(Method::PUT, &["secrets", &name], value.trim()).await?;
                output.result(&answer, format!("stored the secret `{name}`"))
            }
            Self::List { check, hub } => list(check, &hub, output).await,
            Self::Remove { name, hub } => {
                check_name(&name)?;
                let answer: Value = hub.ask(Method::DELETE, &["secrets", &name], "").await?;
                output.result(&answer, format!("removed the secret `{name}`"))
            }
        }
    }
}

async fn list(check: bool, hub: &ConfigFile, output: Output) -> Result<()> {
    let all: Vec<Listing> = match check {
        true => hub.ask(Method::POST, &["secret-checks"], "").await?,
        false => hub.ask(Method::GET, &["secrets"], "").await?,
    };
    let row = |secret: &Listing| {
        let unused = if secret.used { "" } else { "(not used: it has another source)" };
        let place = secret.place.as_deref().unwrap_or(unused);
        [&secret.name, &secret.source, place].map(String::from)
    };
    let header = ["NAME", "SOURCE", "PLACE"];
    output.rows(&all, output::listing(header, all.iter().map(row)))?;
    let problem =
        |secret: &Listing| Some(format!("\n  {}: {}", secret.name, secret.problem.as_ref()?));
    match all.iter().filter_map(problem).collect::<String>() {
        problems if problems.is_empty() => Ok(()),
        problems => {
            Err(Kind::Failed
                .refuse("secret_unavailable", format!("these cannot be read:{problems}")))
        }
    }
}

fn read_secret() -> Result<zeroize::Zeroizing<String>, Box<dyn std::error::Error>> {
    if std::io::stdin().is_terminal() {
        return Ok(rpassword::prompt_password("The secret's value (not shown): ")?.into());
    }
    let mut bytes = Vec::new();
    // Four times, so that a value which is too long is still too long after decoding.
    std::io::stdin().take(4 * LARGEST_SECRET as u64).read_to_end(&mut bytes)?;
    Ok(text::decode(bytes).ok_or(Kind::Usage.refuse("invalid_secret", "it is not text"))?.into())
}
