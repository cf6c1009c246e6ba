//! `lazaret console`: links that sign in, and who has.

use clap::{Args, Subcommand};
use http::Method;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output, note, time, word};
use crate::console::{Role, SignedIn};
use crate::operator::{Dismissal, Invitation, Link};
use crate::refusal::Result;

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Console {
    #[command(subcommand)]
    command: Option<Sessions>,
    /// What whoever opens the link may do. It can be given more than once
    #[arg(long = "role", value_name = "ROLE", value_enum, default_value = "admin")]
    roles: Vec<Role>,
    /// Whom the log is to name [default: your user name]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    hub: ConfigFile,
}

#[derive(Debug, Subcommand)]
enum Sessions {
    /// List who is signed in
    Sessions(ConfigFile),
    /// End somebody's sessions and unused links at once
    SignOut {
        /// As `console sessions` shows it
        #[arg(required_unless_present = "all")]
        name: Option<String>,
        /// Everybody's
        #[arg(long, conflicts_with = "name")]
        all: bool,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

impl Console {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self.command {
            None => {
                let user =
                    || ["SUDO_USER", "USER"].into_iter().find_map(|it| std::env::var(it).ok());
                let name = self.name.or_else(user).unwrap_or("operator".into());
                let body = json!(Invitation { name, roles: self.roles }).to_string();
                let link: Link = self.hub.ask(Method::POST, &["console", "links"], body).await?;
                note(format!(
                    "This signs in whoever opens it first, until {}.",
                    time(link.expires)
                ));
                output.result(&link, &link.link)
            }
            Some(Sessions::Sessions(hub)) => {
                list(&hub.ask::<Vec<_>>(Method::GET, &["console", "sessions"], "").await?, output)
            }
            Some(Sessions::SignOut { name, hub, .. }) => {
                let body = json!(Dismissal { name }).to_string();
                let ended: Vec<SignedIn> =
                    hub.ask(Method::POST, &["console", "sign-out"], body).await?;
                output.result(
                    &ended,
                    format!("ended {}", output::counted(ended.len() as u64, "session")),
                )
            }
        }
    }
}

fn list(all: &[SignedIn], output: Output) -> Result<()> {
    let row = |SignedIn { operator, since, expires }: &SignedIn| {
        let roles = operator.roles.iter().map(word).collect::<Vec<_>>().join(",");
        let by = operator.issuer.clone().unwrap_or("link".into());
        [operator.name.clone(), roles, time(*since), time(*expires), by]
    };
    output.rows(
        &all,
        output::listing(["NAME", "ROLES", "SINCE", "EXPIRES", "BY"], all.iter().map(row)),
    )
}
