//! Issues a credential, or passes one on.

use std::path::PathBuf;
use std::time::Duration;

use chrono::Utc;
use clap::Args;
use lazaret_identity::Did;
use lazaret_identity::credential::{Budget, Chain, Claims};

use super::{Form, Signer, status_list, written};
use crate::cli::output::{self, Output, note};
use crate::config::Span;
use crate::partner::read_chain;
use crate::refusal::{Kind, Refusal, Result};

const USUAL_LIFETIME: Duration = Duration::from_hours(30 * 24);
const LONGEST_LIFETIME: Duration = Duration::from_hours(3653 * 24);

#[derive(Debug, Args)]
pub(crate) struct Issue {
    /// The DID of the agent that will hold it
    holder: Did,
    #[command(flatten)]
    signer: Signer,
    /// The did:web or did:wba that the key speaks for [default: the key's did:key]
    #[arg(long, value_name = "DID", conflicts_with = "from")]
    issuer: Option<Did>,
    /// The hub's DID, which it shows at /.well-known/lazaret.json
    #[arg(long, value_name = "DID", required_unless_present = "from", conflicts_with = "from")]
    hub: Option<Did>,
    /// Your own credential, to pass on. The whole chain is printed
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// An agent that the holder may call
    #[arg(long = "agent", value_name = "NAME", required = true, num_args = 1..)]
    agents: Vec<String>,
    /// How long it counts [default: 30d, or until the credential in --from ends]
    #[arg(long, value_name = "DURATION")]
    expires: Option<Span>,
    /// How many more times it may be passed on
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u8,
    /// How many tasks it, and all that are delegated from it, may ever start
    #[arg(long, value_name = "TASKS")]
    budget: Option<u32>,
    /// The list in which you can revoke it, from `lazaret status-list new`
    #[arg(long, value_name = "FILE")]
    status_list: Option<PathBuf>,
    /// How to sign it
    #[arg(long, default_value = "json")]
    format: Form,
}

impl Issue {
    pub(super) fn run(self, output: Output) -> Result<()> {
        let wrong = |error: lazaret_identity::Error| Kind::Usage.refuse(error.code(), error);
        let (above, now) = (self.from.as_deref().map(read_chain).transpose()?, Utc::now());
        let parent = above.as_ref().map(Chain::last);
        parent.map(|parent| parent.check_dates(now)).transpose().map_err(wrong)?;
        let key =
            self.signer.read(parent.map(|parent| &parent.subject).or(self.issuer.as_ref()))?;
        let hub = parent.map(|parent| parent.hub.clone()).or(self.hub);
        let hub = hub.ok_or_else(|| Kind::Usage.refuse("invalid_terms", "give --hub or --from"))?;
        if let Some(agent) = self.agents.iter().find(|agent| !crate::text::is_name(agent)) {
            let message = format!(
                "{} is not an agent's name; give each its own --agent",
                crate::text::quote(agent)
            );
            return Err(Kind::Usage.refuse("invalid_terms", message));
        }
        let until = match self.expires {
            Some(Span(life)) if (Duration::from_secs(1)..=LONGEST_LIFETIME).contains(&life) => {
                now + life
            }
            Some(_) => {
                return Err(Kind::Usage
                    .refuse("invalid_terms", "a credential lasts from one second to ten years"));
            }
            None => parent
                .map(|parent| parent.valid_until)
                .into_iter()
                .fold(now + USUAL_LIFETIME, Ord::min),
        };

        let id = uuid::Uuid::new_v4().urn().to_string();
        let mut claims =
            Claims::new(id, key.did().clone(), self.holder, hub, self.agents, now..until);
        (claims.depth, claims.budget) = (self.depth, self.budget.map(Budget::of_tasks));
        claims.parent = parent.map(|parent| parent.id.clone());
        // Reading it back holds it to every rule that a hub will.
        let chain = |claims: &Claims| {
            let signed = claims.issue(&key, self.format.into()).map_err(Refusal::internal)?;
            match &above {
                Some(above) => above.extended(signed).map_err(wrong),
                None => Chain::read(signed.to_string().as_bytes()).map_err(wrong),
            }
        };
        chain(&claims)?;
        match &self.status_list {
            Some(list) => claims.status.push(status_list::reserve(list, &key, &claims)?),
            None => note(
                "It names no status list, so only the hub's operator can end it before it expires.",
            ),
        }
        match chain(&claims)?.to_json() {
            document if output.json => output::json(&document),
            document => output::content(written(&document).as_bytes()),
        }
    }
}
