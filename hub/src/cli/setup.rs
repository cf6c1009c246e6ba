//! `init` and `id`: commands that write a newcomer's first files, and never over others.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use lazaret_identity::{Document, SigningKey};
use serde_json::json;

use super::output::{self, Output, note};
use crate::refusal::{Kind, Refusal, Result};
use crate::state::create_private;

const STARTER: [(&str, &str); 3] = [
    ("lazaret.toml", include_str!("../../../deploy/starter/lazaret.toml")),
    ("agents/words/words.sh", include_str!("../../../deploy/starter/agents/words/words.sh")),
    ("agents/triage/triage.py", include_str!("../../../deploy/starter/agents/triage/triage.py")),
];

pub(super) fn init(dir: &Path, output: Output) -> Result<()> {
    let files = STARTER.map(|(name, content)| (dir.join(name), content));
    if let Some((path, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        return Err(Refusal::file(path, "it already exists, and nothing was written"));
    }
    for (path, content) in &files {
        std::fs::create_dir_all(path.parent().unwrap_or(dir))
            .and_then(|()| std::fs::File::create_new(path)?.write_all(content.as_bytes()))
            .map_err(|error| Refusal::file(path, error))?;
    }
    let written = files.map(|(path, _)| path.display().to_string());
    output.result(&json!({ "files": written }), written.join("\n"))?;
    let place =
        if dir == Path::new(".") { String::new() } else { format!(", in {}", dir.display()) };
    note(format!("Next{place}: lazaret run words \"to be or not to be\""));
    Ok(())
}

#[derive(Debug, Subcommand)]
pub(super) enum Id {
    /// Write a new private key, and print its DID
    New {
        /// The file to write, as PKCS #8 PEM
        keyfile: PathBuf,
    },
    /// Print the DID of a private key
    Show {
        /// A file from `lazaret id new`
        keyfile: PathBuf,
    },
    /// Print the document that makes a key speak for a did:web or did:wba
    Document {
        /// A file from `lazaret id new`
        keyfile: PathBuf,
        /// Where it will be served, such as example.com or example.com:8443/agents/ada
        location: String,
        /// Make a did:wba that is bound to this key, and not a did:web
        #[arg(long)]
        wba: bool,
    },
}

impl Id {
    pub(super) fn run(self, output: Output) -> Result<()> {
        let key = match self {
            Self::Document { keyfile, location, wba } => return document(&keyfile, &location, wba),
            Self::Show { keyfile } => crate::partner::read_key(&keyfile)?,
            Self::New { keyfile } => new_key(&keyfile)?,
        };
        output.result(&json!({ "did": key.did() }), key.did())
    }
}

fn document(keyfile: &Path, location: &str, wba: bool) -> Result<()> {
    let key = crate::partner::read_key(keyfile)?;
    let written = if wba {
        Document::write_wba(location, key, chrono::Utc::now())
    } else {
        Document::write_web(location, &key)
    };
    let (did, document) = written.map_err(|error| Kind::Usage.refuse(error.code(), error))?;
    note(format!("Serve this at {}, and you are {did}", did.document_url().unwrap_or_default()));
    output::json(&document)
}

pub(super) fn new_key(keyfile: &Path) -> Result<SigningKey> {
    let key = SigningKey::generate().map_err(Refusal::internal)?;
    let pem = key.to_pem().map_err(Refusal::internal)?;
    create_private(keyfile, pem.as_bytes()).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            Refusal::file(keyfile, "it already exists; `lazaret id show` prints its DID")
        }
        kind => Refusal::file(keyfile, kind),
    })?;
    Ok(key)
}
