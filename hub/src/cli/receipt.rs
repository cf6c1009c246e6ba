//! `lazaret receipt`: a partner or the operator gets a task's receipt, and anyone verifies it.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use http::Method;
use lazaret_identity::Did;
use lazaret_provenance::Digest;
use lazaret_provenance::bundle::Trust;
use lazaret_provenance::receipt::{Failure, Hop, Receipt as Tree};
use serde_json::{Value, json};

use super::log::{check_bundle, rejected};
use super::output::{self, Output, note};
use super::{ConfigFile, call, drawing};
use crate::log::Node;
use crate::operator::Client;
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

#[derive(Debug, Subcommand)]
pub(super) enum Receipt {
    /// Fetch the receipt of one of your tasks from its hub
    Get(call::GetReceipt),
    /// As the operator, print any task's receipt, with each salt that this hub has
    Export {
        /// The task's id
        task: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Check the receipts of a whole tree of tasks, offline
    Verify(Verify),
}

#[derive(Debug, Args)]
pub(super) struct Verify {
    /// The output of `lazaret receipt get` or `export`
    receipt: PathBuf,
    /// The DID of a hub that may be in the tree
    #[arg(long, value_name = "DID", required = true, num_args = 1..)]
    hub: Vec<Did>,
    /// A file that must be an input or an artifact of some hop, or of this one
    #[arg(long, value_name = "[HOP=]FILE")]
    file: Vec<String>,
    /// The task that the receipt must be for
    #[arg(long, value_name = "ID")]
    task: Option<String>,
    /// A hub's exported log, which must extend what that hub's receipts were proved against
    #[arg(long, value_name = "BUNDLE")]
    log: Vec<PathBuf>,
}

/// A failed check of the tree, or a wrong call.
enum Problem {
    At(Failure),
    Other(Refusal),
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        Self::At(failure)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Self::Other(refusal)
    }
}

impl Receipt {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let bytes = match self {
            Self::Get(get) => get.fetch().await?,
            Self::Export { task, hub } => {
                let fetch = async |hub: &Client| {
                    reply::at_most(
                        usize::MAX,
                        hub.send(Method::GET, &["tasks", &task, "receipt"], Vec::new()).await?,
                    )
                    .await
                };
                Client::with(&hub.config, fetch).await?
            }
            Self::Verify(verify) => return verify.run(output),
        };
        output::content(&[&bytes[..], b"\n"].concat())
    }
}

/// Where a file is in the tree.
fn find(root: &Hop, given: &str) -> Result<Value, Problem> {
    let is_hop = |hop: &str| hop.split('.').all(|number| number.parse::<u32>().is_ok());
    let (hop, path) =
        match given.split_once('=').filter(|(hop, _)| is_hop(hop) && !Path::new(given).exists()) {
            Some((hop, path)) => (Some(hop), Path::new(path)),
            None => (None, Path::new(given)),
        };
    let mut hops = root.all();
    hops.retain(|one| hop.is_none_or(|hop| hop == one.name.hop));
    let first = *hops
        .first()
        .ok_or_else(|| Kind::Usage.refuse("unknown_hop", "the tree has no such hop"))?;
    let (mut found, mut could_look) = (Vec::new(), false);
    for (Hop { name, inputs, summary, outcome, .. }, salt) in
        hops.iter().filter_map(|it| Some((*it, it.salt?)))
    {
        let file = std::fs::File::open(path).and_then(|file| Digest::of_stream(&salt, file));
        let file = file.map_err(|error| Refusal::file(path, error))?;
        let message = Vec::from_iter(outcome.get("message"));
        for (role, digests) in
            [("input", inputs), ("artifact", &summary.outputs), ("message", &message)]
        {
            let at = digests.iter().position(|digest| digest.hash == file.hash);
            found.extend(at.map(|at| json!({ "hop": name.hop, "as": role, "number": at + 1 })));
        }
        could_look = true;
    }
    let (code, cause) = match could_look {
        true => ("file_not_handled", "is none of its inputs or artifacts, or has been changed"),
        false => ("no_salt", "cannot be looked for, since the receipt has no salt for it"),
    };
    match found.is_empty() {
        true => Err(first.name.fails(code, format!("{} {cause}", path.display())).into()),
        false => Ok(json!({ "file": path.to_string_lossy(), "found": found })),
    }
}

/// Holds an exported log to the checkpoints in its hub's receipts, and returns that hub.
fn check_log<'a>(root: &'a Hop, path: &Path) -> Result<&'a str, Problem> {
    let mut hubs = Vec::new();
    for hop in root.all() {
        // One of each state: the hops of one hub share theirs unless the tree has left it and come back.
        if !hubs.iter().any(|other: &&Hop| other.checkpoint == hop.checkpoint) {
            hubs.push(hop);
        }
    }
    let mut matched = None;
    for hop in hubs {
        let mut trust = Trust::default();
        (trust.hub, trust.earlier) = (hop.name.hub.parse().ok(), vec![hop.checkpoint.clone()]);
        match check_bundle(path, trust, false) {
            Ok(_) => matched = Some(hop.name.hub.as_str()),
            Err(refusal) if refusal.code == "other_hub" => {}
            Err(refusal) if refusal.kind == Kind::Usage => return Err(refusal.into()),
            Err(refusal) => {
                let (code, cause) = match &*refusal.code {
                    "log_forked" | "log_replaced" => ("log_rewritten", refusal.message),
                    "log_truncated" => (
                        "log_truncated",
                        "it was exported before the receipt was made, or has been truncated".into(),
                    ),
                    _ => ("invalid_bundle", refusal.message),
                };
                return Err(hop.name.fails(code, format!("{}: {cause}", path.display())).into());
            }
        }
    }
    Ok(matched.ok_or_else(|| Refusal::file(path, "it is the log of none of the tree's hubs"))?)
}

impl Verify {
    fn run(self, output: Output) -> Result<()> {
        match self.check(output) {
            Ok(()) => Ok(()),
            Err(Problem::Other(refusal)) => rejected(output, refusal, json!({})),
            Err(Problem::At(failure)) => rejected(
                output,
                Kind::Failed.refuse(failure.code, &failure),
                json!({ "at": failure.at }),
            ),
        }
    }

    fn check(&self, output: Output) -> Result<(), Problem> {
        let malformed = |cause| {
            Kind::Failed.refuse("invalid_receipt", format!("{}: {cause}", self.receipt.display()))
        };
        let tree = Tree::read(text::read(&self.receipt)?.as_bytes()).map_err(malformed)?;
        let root = tree.verify(&|hub| self.hub.contains(hub))?;
        if self.task.as_ref().is_some_and(|task| *task != root.name.task) {
            return Err(root
                .name
                .fails("receipt_swapped", "it is the receipt of another task")
                .into());
        }
        let files =
            self.file.iter().map(|given| find(&root, given)).collect::<Result<Vec<_>, _>>()?;
        let logs =
            self.log.iter().map(|path| check_log(&root, path)).collect::<Result<Vec<_>, _>>()?;

        let (node, hops) = (Node::from(&root), root.all());
        let is_marked =
            |hop: &&&Hop| hop.predicate.pointer("/peer/receipt").is_some_and(|it| it != "verified");
        let without: Vec<_> =
            hops.iter().filter(is_marked).map(|hop| hop.name.hop.as_str()).collect();
        let mut lines = vec![
            drawing::tree(&node),
            format!("verified {}", output::counted(hops.len() as u64, "hop")),
        ];
        for (file, found) in
            files.iter().filter_map(|it| it.get("file")?.as_str().zip(it.get("found")?.as_array()))
        {
            let text = |place: &Value, name| {
                place.get(name).map(|it| it.to_string().replace('"', "")).unwrap_or_default()
            };
            lines.extend(found.iter().map(|it| {
                format!(
                    "{file} is {} {} of hop {}",
                    text(it, "as"),
                    text(it, "number"),
                    text(it, "hop")
                )
            }));
        }
        lines.extend(logs.iter().map(|hub| format!("the log of {hub} holds its hops")));
        let value = json!({
            "verdict": "accept",
            "hops": hops.len(),
            "without_receipt": without,
            "files": files,
            "logs": logs,
            "tree": node,
        });
        output.result(&value, lines.join("\n"))?;
        if !without.is_empty() {
            note(format!(
                "not checked: what the remote agent of hop {} did, since it gave no good receipt",
                without.join(", ")
            ));
        }
        Ok(())
    }
}
