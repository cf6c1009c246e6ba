//! Shows and checks a credential, with the code that a hub checks it by.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use lazaret_identity::Did;
use lazaret_identity::credential::{Chain, Claims, Credential};
use lazaret_net::PrivateDestination;
use serde_json::{Value, json};

use crate::cli::output::{self, Output, note, time};
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::{Fetcher, Freshness, Resolver, refused};
use crate::text;

#[derive(Debug, Args)]
pub(crate) struct Verify {
    /// A credential or a chain of them, in any format that a hub takes
    file: PathBuf,
    /// Who must have issued the first credential
    #[arg(long, value_name = "DID")]
    issuer: Option<Did>,
    /// The hub that it must be for
    #[arg(long, value_name = "DID")]
    hub: Option<Did>,
    /// Also trust the certificate authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A private address from which documents and lists may be fetched
    #[arg(long, value_name = "HOST:PORT")]
    allow_private: Vec<PrivateDestination>,
}

fn read(file: &Path) -> Result<Chain> {
    Chain::read(text::read(file)?.as_bytes()).map_err(|error| refused(&error))
}

fn described(link: &Credential) -> Value {
    let mut claims = json!(link.claims());
    if let Some(members) = claims.as_object_mut() {
        members.insert("format".into(), link.format().into());
    }
    claims
}

fn shown(link: &Credential, verdict: &[(&str, String)]) -> String {
    let Claims {
        id,
        issuer,
        subject,
        hub,
        agents,
        valid_from,
        valid_until,
        budget,
        depth,
        status,
        ..
    } = link.claims();
    let from = valid_from.map(|from| format!("from {} ", time(from))).unwrap_or_default();
    let lists: Vec<_> =
        status.iter().map(|entry| format!("entry {} of {}", entry.index, entry.url)).collect();
    let rows = [
        ("id", id.clone()),
        ("format", link.format()),
        ("issuer", issuer.to_string()),
        ("holder", subject.to_string()),
        ("hub", hub.to_string()),
        ("agents", agents.join(", ")),
        ("valid", format!("{from}until {}", time(*valid_until))),
        (
            "budget",
            budget.map_or_else(
                || "none of its own".into(),
                |budget| format!("{} tasks", budget.tasks),
            ),
        ),
        ("depth", depth.to_string()),
        ("status", if lists.is_empty() { "in no list".into() } else { lists.join(", ") }),
    ];
    output::table(
        &rows
            .iter()
            .chain(verdict)
            .map(|(name, value)| [(*name).into(), value.clone()])
            .collect::<Vec<_>>(),
    )
}

pub(super) fn inspect(file: &Path, output: Output) -> Result<()> {
    let chain = read(file)?;
    note("Nothing here has been checked; `lazaret credential verify` does that.");
    let text: Vec<_> = chain.links().map(|link| shown(link, &[])).collect();
    output.result(
        &json!({ "links": chain.links().map(described).collect::<Vec<_>>() }),
        text.join("\n\n"),
    )
}

impl Verify {
    fn resolver(&self) -> Result<Resolver> {
        let mut client = lazaret_net::Client::builder().allow_private(self.allow_private.clone());
        if let Some(path) = &self.ca {
            client = client
                .add_roots(text::read(path)?.as_bytes())
                .map_err(|error| Refusal::file(path, error))?;
        }
        let (fetcher, keep) = (
            Fetcher { client: client.build(), setting: "--allow-private" },
            Duration::from_secs(300),
        );
        Ok(Resolver::new(fetcher, keep, keep, None))
    }

    async fn check(&self, resolver: &Resolver, link: &Credential) -> Result<()> {
        let Claims { issuer, hub, parent, status, .. } = link.claims();
        if let Some(wanted) =
            self.issuer.as_ref().filter(|wanted| parent.is_none() && *wanted != issuer)
        {
            return Err(Kind::Failed.refuse(
                "untrusted_issuer",
                format!("it is issued by {issuer}, and not by {wanted}"),
            ));
        }
        if let Some(wanted) = self.hub.as_ref().filter(|wanted| *wanted != hub) {
            return Err(Kind::Failed
                .refuse("wrong_hub", format!("it is for the hub {hub}, and not for {wanted}")));
        }
        resolver.verify(link).await?;
        for entry in status {
            resolver.check_status(issuer, entry, Freshness::Usual).await?;
        }
        Ok(())
    }

    pub(super) async fn run(self, output: Output) -> Result<()> {
        let (chain, resolver) = (read(&self.file)?, self.resolver()?);
        let (mut links, mut text, mut failure) = (Vec::new(), Vec::new(), None);
        for link in chain.links() {
            // Nothing is fetched on the word of a link that failed.
            let verdict = match &failure {
                Some(_) => "not checked".into(),
                None => match self.check(&resolver, link).await {
                    Ok(()) => "good".into(),
                    Err(refusal) => failure.insert(refusal).code.to_string(),
                },
            };
            links.push(json!({ "claims": described(link), "verdict": verdict }));
            text.push(shown(link, &[("verdict", verdict)]));
        }
        let error = failure
            .as_ref()
            .map(|refusal| json!({ "code": refusal.code, "message": refusal.message }));
        output.result(
            &json!({ "valid": failure.is_none(), "links": links, "error": error }),
            text.join("\n\n"),
        )?;
        if failure.is_none() && self.issuer.is_none() {
            note(format!("It counts only at a hub that trusts {}.", chain.first().issuer));
        }
        failure.map_or(Ok(()), Err)
    }
}
