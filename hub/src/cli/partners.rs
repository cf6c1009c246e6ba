//! `partner` and `issuer`: whom the operator admits, and on what terms.

use clap::{Args, Subcommand};
use http::Method;
use lazaret_identity::Did;
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{self, Output, or_dash, time, validity};
use crate::admission::{Admit, Terms};
use crate::config::{Quota, Span};
use crate::refusal::Result;
use crate::store;

#[derive(Debug, Subcommand)]
pub(super) enum Partner {
    /// Set a partner's terms, and print a credential to send to it
    ///
    /// Admitting a partner again replaces its agents and expiry, and keeps whatever else is not
    /// given. Its earlier credentials keep working, but only within the new terms.
    #[command(override_usage = "lazaret partner admit <DID> --agent <NAME>... [OPTIONS]")]
    #[command(mut_arg("agents", |agents| agents.required(false).required_unless_present("submit")))]
    Admit {
        /// The partner's DID, from its `lazaret id new`
        #[arg(required_unless_present = "new_key")]
        did: Option<Did>,
        /// To play the partner yourself: write it a new key in this file, in place of giving a DID
        #[arg(long, value_name = "KEYFILE", conflicts_with = "did")]
        new_key: Option<std::path::PathBuf>,
        #[command(flatten)]
        terms: TermArgs,
        /// How long it is admitted for
        #[arg(long, value_name = "DURATION", default_value = "30d")]
        expires: Span,
        /// How many times its credential may be passed on [default: 0]
        #[arg(long, value_name = "N")]
        depth: Option<u8>,
        /// How many tasks this credential, and all that are delegated from it, may ever start
        #[arg(long, value_name = "TASKS")]
        budget: Option<u32>,
        /// Let it submit agents for approval: under any name, or under these, which may end in `*`
        #[arg(long, value_name = "NAME", num_args = 0.., default_missing_value = "*")]
        submit: Option<Vec<String>>,
        /// Take that away, which stops the agents that it has submitted
        #[arg(long, conflicts_with = "submit")]
        no_submit: bool,
    },
    /// List the partners
    List(ConfigFile),
    /// Show a partner's or an issuer's terms, what it has used, and its appraisals check by check
    Show {
        /// Its name or DID
        partner: String,
        /// Its terms as an issuer, if it is a partner too
        #[arg(long)]
        issuer: bool,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// End a partner's credentials, tokens, streams, tasks and submitted agents, and its delegates'
    Revoke(Revoke),
    /// Erase the messages, artifacts, recordings and sandboxes of all a partner's tasks
    Erase {
        /// Its name or DID, or provider:NAME
        partner: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

#[derive(Debug, Subcommand)]
pub(super) enum Issuer {
    /// Admit whoever holds a credential from this issuer, within these terms
    ///
    /// Trusting an issuer again replaces its agents and expiry, and keeps whatever else is not
    /// given. Credentials that date from before it was revoked stay revoked.
    #[command(override_usage = "lazaret issuer trust <DID> --agent <NAME>... [OPTIONS]")]
    Trust {
        /// The issuer's DID, such as did:web:example.com
        did: Did,
        #[command(flatten)]
        terms: TermArgs,
        /// How long it is trusted for
        #[arg(long, value_name = "DURATION", default_value = "365d")]
        expires: Span,
        /// How many times its credentials may be passed on, if they say so [default: 7]
        #[arg(long, value_name = "N")]
        depth: Option<u8>,
    },
    /// List the trusted issuers
    List(ConfigFile),
    /// End the credentials, tokens, streams and running tasks of all that an issuer vouched for
    Revoke(Revoke),
}

#[derive(Debug, Args)]
pub(super) struct TermArgs {
    /// An agent that may be called
    #[arg(long = "agent", value_name = "NAME", required = true, num_args = 1..)]
    agents: Vec<String>,
    /// A name to know it by
    #[arg(long)]
    name: Option<String>,
    /// A policy under [attestation] that its callers must satisfy, beside any agent's own
    #[arg(long, value_name = "POLICY")]
    attestation: Option<String>,
    /// Drop the policy that it has
    #[arg(long, conflicts_with = "attestation")]
    no_attestation: bool,
    /// How many tasks its callers may start between them, such as 1000/d or 20/15m
    #[arg(long, value_name = "TASKS/PERIOD")]
    quota: Option<Quota>,
    /// Drop the quota that it has
    #[arg(long, conflicts_with = "quota")]
    no_quota: bool,
    #[command(flatten)]
    hub: ConfigFile,
}

#[derive(Debug, Args)]
pub(super) struct Revoke {
    /// Its DID or its name
    #[arg(value_name = "DID_OR_NAME")]
    given: String,
    #[command(flatten)]
    hub: ConfigFile,
}

impl TermArgs {
    fn of(self, did: Did, expires: Span, depth: Option<u8>) -> (Terms, ConfigFile) {
        let Self { agents, name, attestation, no_attestation, quota, no_quota, hub } = self;
        let (drop_attestation, drop_quota, expires_in) =
            (no_attestation, no_quota, expires.0.as_secs());
        (
            Terms {
                did,
                name,
                agents,
                attestation,
                drop_attestation,
                quota,
                drop_quota,
                depth,
                submits: None,
                expires_in,
            },
            hub,
        )
    }
}

impl Partner {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Admit { did, new_key, terms, expires, depth, budget, submit, no_submit } => {
                let did = match (did, &new_key) {
                    (Some(did), _) => did,
                    (None, file) => {
                        super::setup::new_key(&file.clone().unwrap_or_default())?.did().clone()
                    }
                };
                let (named, (terms, hub)) = (did.to_string(), terms.of(did, expires, depth));
                let terms = Terms { submits: submit.or(no_submit.then(Vec::new)), ..terms };
                let body = json!(Admit { terms, budget }).to_string();
                let credential = hub.ask::<Value>(Method::POST, &["partners"], body).await;
                // Nothing names the key, and left there it would refuse the corrected command.
                new_key
                    .iter()
                    .filter(|_| credential.is_err())
                    .for_each(|file| drop(std::fs::remove_file(file)));
                output::json(&credential?)?;
                new_key.inspect(|file| {
                    output::note(format!("wrote {}, the key of {named}", file.display()))
                });
                Ok(())
            }
            Self::Show { partner, issuer, hub } => {
                super::standing::partner(&partner, issuer, &hub, output).await
            }
            Self::List(hub) => list(&hub, "partners", "admitted", output).await,
            Self::Revoke(revoke) => revoke.run("partners", output).await,
            Self::Erase { partner, hub } => {
                let body = serde_json::json!(partner).to_string();
                super::task::erased(
                    hub.ask(Method::POST, &["partners", "erase"], body).await?,
                    output,
                )
            }
        }
    }
}

impl Issuer {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Trust { did, terms, expires, depth } => {
                let (terms, hub) = terms.of(did, expires, depth);
                let issuer: store::Partner =
                    hub.ask(Method::POST, &["issuers"], json!(terms).to_string()).await?;
                let (did, agents, until) =
                    (&issuer.did, issuer.agents.join(", "), time(issuer.expires));
                output.result(&issuer, format!("{did} may grant {agents} until {until}"))
            }
            Self::List(hub) => list(&hub, "issuers", "trusted", output).await,
            Self::Revoke(revoke) => revoke.run("issuers", output).await,
        }
    }
}

impl Revoke {
    async fn run(self, kind: &str, output: Output) -> Result<()> {
        let answer: Value =
            self.hub.ask(Method::POST, &[kind, "revoke"], json!(self.given).to_string()).await?;
        output.result(
            &answer,
            format!(
                "revoked {}",
                answer.get("revoked").and_then(Value::as_str).unwrap_or_default()
            ),
        )
    }
}

async fn list(hub: &ConfigFile, kind: &str, good: &str, output: Output) -> Result<()> {
    let all: Vec<store::Partner> = hub.ask(Method::GET, &[kind], "").await?;
    let row = |one: &store::Partner| {
        let store::Partner {
            did,
            name,
            agents,
            attestation,
            quota,
            depth,
            submits,
            expires,
            revoked,
            ..
        } = one.clone();
        let (status, quota) = (validity(revoked, expires, good), or_dash(quota.map(String::from)));
        [
            did,
            or_dash(name),
            status,
            time(expires),
            or_dash(attestation),
            quota,
            depth.to_string(),
            or_dash((!submits.is_empty()).then(|| submits.join(","))),
            agents.join(","),
        ]
    };
    let header =
        ["DID", "NAME", "STATUS", "EXPIRES", "ATTESTATION", "QUOTA", "DEPTH", "SUBMITS", "AGENTS"];
    output.rows(&all, output::listing(header, all.iter().map(row)))
}
