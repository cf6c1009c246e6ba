//! `discover`: lists a domain's agents.

use std::path::PathBuf;

use clap::Args;
use lazaret_identity::{Did, SigningKey};
use url::Url;

use super::output::{self, Output};
use crate::config::is_loopback;
use crate::discovery::{self, Agent, Web};
use crate::partner::read_key;
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

#[derive(Debug, Args)]
pub(super) struct Discover {
    /// A domain, or a URL
    domain: String,
    /// Sign the requests for its lists with this key, to see the agents that a partner may use
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Sign as this web DID, or as one key of it (DID#NAME)
    #[arg(long, value_name = "DID", requires = "key")]
    did: Option<String>,
    /// Also trust the certificate authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

impl Discover {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let (base, roots) = (base(&self.domain)?, self.ca.as_deref().map(text::read).transpose()?);
        let web = Web::new(base.clone(), self.key()?, roots.as_deref().map(str::as_bytes))
            .map_err(|error| Kind::Usage.refuse("unusable_file", format!("--ca: {error}")))?;
        let found = discovery::search(&web).await;
        let problems: Vec<_> = found.problems.iter().map(|problem| line(problem, 400)).collect();
        if found.agents.is_empty() {
            let causes: String = problems.iter().map(|problem| format!("; {problem}")).collect();
            let message = format!("no ANP or A2A agent was found at {base}{causes}");
            return Err(Kind::Failed.refuse("no_agents", message));
        }
        let head = ["PROTOCOL", "NAME", "STATE", "URL", "SIGNER OR CAUSE"].map(String::from);
        let rows: Vec<_> = [head].into_iter().chain(found.agents.iter().map(row)).collect();
        output.rows(&found, output::table(&rows))?;
        problems.iter().for_each(|problem| output::note(format!("warning: {problem}")));
        Ok(())
    }

    fn key(&self) -> Result<Option<SigningKey>> {
        let key = self.key.as_deref().map(read_key).transpose()?;
        let (Some(key), Some(did)) = (key.clone(), &self.did) else { return Ok(key) };
        let id =
            if did.contains('#') { Ok(did.clone()) } else { did.parse().map(|d: Did| d.key_id()) };
        let key = id.and_then(|id| key.known_as(&id));
        key.map(Some).map_err(|error| Kind::Usage.refuse(error.code(), error))
    }
}

fn base(given: &str) -> Result<Url> {
    let wrong = |cause: &str| -> Refusal {
        Kind::Usage.refuse("invalid_url", format!("{} {cause}", text::quote(given)))
    };
    let scheme = if given.contains("://") { "" } else { "https://" };
    let url = Url::parse(&format!("{scheme}{}/", given.trim_end_matches('/')))
        .map_err(|error| wrong(&format!("is not a domain or a URL: {error}")))?;
    if url.query().is_some() || url.fragment().is_some() || url.authority().contains('@') {
        return Err(wrong("may have only a host, a port and a path"));
    }
    match url.scheme() {
        "https" => Ok(url),
        "http" if is_loopback(&url) => Ok(url),
        _ => Err(wrong("must be https://, unless it is on loopback")),
    }
}

/// Somebody's words, on one line and of a bounded length.
fn line(words: &str, most: usize) -> String {
    let more = if words.chars().nth(most).is_some() { "…" } else { "" };
    words.chars().take(most).collect::<String>().replace(['\n', '\t'], " ") + more
}

fn row(agent: &Agent) -> [String; 5] {
    let state = format!("{:?}", agent.verification).to_lowercase();
    let [name, url, detail] = [(&agent.name, 40), (&agent.url, 120), (&agent.detail, 300)]
        .map(|(words, most)| line(words, most));
    [agent.protocol.into(), name, state, url, detail]
}
