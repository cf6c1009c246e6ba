//! A partner's commands for its own agents.

use std::path::{Path, PathBuf};

use clap::Args;
use url::Url;

use crate::cli::access::Access;
use crate::cli::output::{self, Output, note};
use crate::partner::pack;
use crate::refusal::{Kind, Refusal, Result};
use crate::submissions::{Listed, Manifest, State};
use crate::text;

#[derive(Debug, Args)]
#[command(mut_arg("key", |key| key.required(true)))]
pub(in crate::cli) struct Submit {
    /// The hub's address, such as http://127.0.0.1:7420
    hub_url: Url,
    /// A folder, an image by its digest, or the URL of an A2A agent
    #[arg(value_name = "DIR|IMAGE@DIGEST|URL")]
    code: String,
    /// Its name, its command and what it needs, in TOML or JSON
    #[arg(long, value_name = "FILE")]
    manifest: PathBuf,
    /// Let the approved version go on until this one is approved, and not stop now
    #[arg(long)]
    keep_serving: bool,
    #[command(flatten)]
    access: Access,
}

#[derive(Debug, Args)]
#[command(mut_arg("key", |key| key.required(true)))]
pub(in crate::cli) struct Own {
    /// The hub's address, such as http://127.0.0.1:7420
    hub_url: Url,
    /// The agent's name
    name: String,
    #[command(flatten)]
    access: Access,
}

impl Submit {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let mut manifest = Manifest::read(&self.manifest)?;
        let folder = self.place_code(&mut manifest)?;
        manifest.check(folder.is_some()).map_err(|refusal| Refusal {
            message: format!("{}: {refusal}", self.manifest.display()),
            ..refusal
        })?;
        let archive = folder.map(|folder| pack(folder, self.access.key.as_deref())).transpose()?;
        let session = self.access.open(&self.hub_url).await?;
        let agent = session.submit(manifest, archive, self.keep_serving).await?;
        let digest = agent.pending.or(agent.approved).map(|digest| digest.to_string());
        output.result(&agent, digest.unwrap_or_default())?;
        let name = &agent.name;
        note(match (agent.pending, agent.state) {
            (None, _) => format!("Nothing has changed: this version of {name} is approved."),
            (_, State::Running) => format!("{name} runs as before until this digest is approved."),
            _ => format!("{name} does not run until the hub's operator approves this digest."),
        });
        Ok(())
    }

    /// Puts an image or a URL in the manifest, or returns the folder.
    fn place_code(&self, manifest: &mut Manifest) -> Result<Option<&Path>> {
        let wrong = |why: &str| {
            Kind::Usage.refuse("invalid_code", format!("{} {why}", text::quote(&self.code)))
        };
        let differs = if Path::new(&self.code).is_dir() {
            return Ok(Some(Path::new(&self.code)));
        } else if self.code.contains("://") {
            let url: Url =
                self.code.parse().map_err(|error| wrong(&format!("is no URL: {error}")))?;
            manifest.url.replace(url.clone()).is_some_and(|written| written != url)
        } else if self.code.contains('@') {
            manifest.image.replace(self.code.clone()).is_some_and(|written| written != self.code)
        } else {
            return Err(wrong("is not a folder, an IMAGE@sha256:… or a URL; a tag could move"));
        };
        if differs {
            return Err(wrong("is not what the manifest names; leave it out there"));
        }
        Ok(None)
    }
}

impl Own {
    pub(super) async fn withdraw(self) -> Result<Listed> {
        self.access.open(&self.hub_url).await?.withdraw(&self.name).await
    }

    pub(super) async fn logs(self, output: Output) -> Result<()> {
        let printed = self.access.open(&self.hub_url).await?.printed(&self.name).await?;
        if output.json {
            return output::json(&printed);
        }
        if printed.is_empty() {
            note(
                "Nothing is kept. You see only what it prints for your own tasks that have no label.",
            );
        }
        output::content(printed.into_iter().map(|piece| piece.text).collect::<String>().as_bytes())
    }
}
