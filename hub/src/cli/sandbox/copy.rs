//! `sandbox copy`. A file or folder travels as a tar, and lands under its own name in a folder.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use http::Method;
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::unpack::unpack;
use crate::agents::Receipt;
use crate::cli::ConfigFile;
use crate::cli::output::Output;
use crate::operator::{Client, RECEIPT};
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};

#[derive(Debug, Args)]
pub(in crate::cli) struct Copy {
    /// A file or folder: PATH here, or SANDBOX:/PATH
    source: String,
    /// The folder to put it in: SANDBOX:/FOLDER, or FOLDER here
    folder: String,
    #[command(flatten)]
    hub: ConfigFile,
}

/// The sandbox and the path in it, if that is what the argument names.
fn inside(argument: &str) -> Option<(&str, &str)> {
    argument
        .split_once(':')
        .filter(|(name, path)| super::name(name).is_ok() && path.starts_with('/'))
}

impl Copy {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let (to, receipt) = match (inside(&self.source), inside(&self.folder)) {
            (Some((name, path)), None) => self.outward(name, path).await?,
            (None, Some((name, folder))) => self.inward(name, folder).await?,
            _ => {
                let message = "write one of the two as SANDBOX:/PATH, and the other as a path here";
                return Err(Kind::Usage.refuse("invalid_copy", message));
            }
        };
        let to = to.to_string_lossy();
        output.result(&json!({ "copied": to, "logged": receipt }), format!("copied to {to}"))
    }

    async fn inward(&self, name: &str, folder: &str) -> Result<(PathBuf, Receipt)> {
        let source = Path::new(&self.source);
        let (own_name, tar) = pack(source).map_err(|error| Refusal::file(source, error))?;
        let tar = ReaderStream::with_capacity(tokio::fs::File::from_std(tar), 1 << 16);
        let receipt = Client::with(&self.hub.config, async |hub| {
            let (path, body) =
                (["sandboxes", name, "files", folder], reqwest::Body::wrap_stream(tar));
            reply::json(hub.request(Method::PUT, &path, &[], body).await?).await
        });
        Ok((Path::new(&self.folder).join(own_name), receipt.await?))
    }

    async fn outward(&self, name: &str, path: &str) -> Result<(PathBuf, Receipt)> {
        let own_name = Path::new(path).file_name().ok_or_else(|| {
            Kind::Usage.refuse("invalid_copy", "name a file or folder, such as SANDBOX:/tmp")
        })?;
        let folder = Path::new(&self.folder);
        let unusable = |error: io::Error| Refusal::file(folder, error);
        let (mut tar, receipt) = Client::with(&self.hub.config, async |hub| {
            let mut response =
                hub.send(Method::GET, &["sandboxes", name, "files", path], Vec::new()).await?;
            let receipt = response.headers().get(RECEIPT).map_or(&[][..], |value| value.as_bytes());
            let receipt = serde_json::from_slice(receipt).map_err(reply::unreadable)?;
            // Whole first, so that a copy which breaks off changes nothing here.
            std::fs::create_dir_all(folder).map_err(unusable)?;
            let mut tar = tempfile::tempfile_in(folder).map_err(unusable)?;
            while let Some(chunk) = response.chunk().await.map_err(reply::unreachable)? {
                tar.write_all(&chunk).map_err(unusable)?;
            }
            Ok((tar, receipt))
        })
        .await?;
        tar.rewind()
            .and_then(|()| unpack(io::BufReader::new(tar), folder, own_name))
            .map_err(unusable)?;
        Ok((folder.join(own_name), receipt))
    }
}

/// Links below the source stay links, so nothing outside it goes along.
fn pack(source: &Path) -> io::Result<(PathBuf, File)> {
    let real = source.canonicalize()?;
    let name = source.file_name().or(real.file_name());
    let name = PathBuf::from(name.ok_or_else(|| io::Error::other("name a file or folder"))?);
    let mut tar = tar::Builder::new(tempfile::tempfile()?);
    tar.follow_symlinks(false);
    tar.sparse(false);
    for entry in walkdir::WalkDir::new(&real).sort_by_file_name() {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type());
        if !(kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            let cause = format!("{} is not a file, a folder or a link", path.display());
            return Err(io::Error::other(cause));
        }
        let below = path.strip_prefix(&real).map_err(io::Error::other)?;
        tar.append_path_with_name(path, name.iter().chain(below).collect::<PathBuf>())?;
    }
    let mut file = tar.into_inner()?;
    file.rewind().map(|()| (name, file))
}
