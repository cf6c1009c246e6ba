//! The CLI's side of the operators' socket.

use std::path::Path;
use std::sync::Arc;

use http::{Method, StatusCode};
use tokio_util::task::AbortOnDropHandle;

use super::{Claim, SOCKET, claim, open_door};
use crate::hub::Hub;
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Folder;

/// A command's own socket has another name, so that other commands wait for the folder instead of
/// talking to a process that is about to end.
const OWN_SOCKET: &str = "command.sock";
const RUN_SOCKET: &str = "run.sock";

pub(crate) struct Client {
    http: reqwest::Client,
    behind: Behind,
}

enum Behind {
    /// The socket's path may lead through the open folder.
    Served {
        _folder: Folder,
    },
    Ours {
        hub: Arc<Hub>,
        _door: AbortOnDropHandle<()>,
    },
}

impl Client {
    /// Runs `command` against the hub of a configuration file, whether or not it is serving.
    pub(crate) async fn with<T>(
        config: &Path,
        command: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let (socket, behind) = match claim(config, None).await? {
            Claim::Served(folder) => (folder.socket(SOCKET), Behind::Served { _folder: folder }),
            Claim::Ours(hub) => (
                hub.folder.socket(OWN_SOCKET),
                Behind::Ours { _door: open_door(&hub, None, OWN_SOCKET)?, hub },
            ),
        };
        Self::through(socket, behind, command).await
    }

    /// The same for a command that must also reach a `lazaret run` which has the state to itself.
    pub(crate) async fn with_any<T>(
        config: &Path,
        command: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let folder = Folder::beside(&crate::config::locate(config)?)?;
        let socket = folder.socket(RUN_SOCKET);
        match tokio::net::UnixStream::connect(&socket).await {
            Ok(_) => Self::through(socket, Behind::Served { _folder: folder }, command).await,
            Err(_) => Self::with(config, command).await,
        }
    }

    /// Lets [`Client::with_any`] in, until the result is dropped.
    pub(crate) fn welcome_others(&self) -> Result<Option<AbortOnDropHandle<()>>> {
        match &self.behind {
            Behind::Ours { hub, .. } => open_door(hub, None, RUN_SOCKET).map(Some),
            Behind::Served { .. } => Ok(None),
        }
    }

    async fn through<T>(
        socket: std::path::PathBuf,
        behind: Behind,
        command: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let http =
            reqwest::Client::builder().unix_socket(socket).no_proxy().tls_certs_only([]).build();
        let client = Self { http: http.map_err(Refusal::internal)?, behind };
        let result = command(&client).await;
        if let Behind::Ours { hub, .. } = &client.behind {
            hub.close().await?;
        }
        result
    }

    /// Sends a request to `/v1/` and these path segments.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &[&str],
        body: Vec<u8>,
    ) -> Result<reqwest::Response> {
        self.request(method, path, &[], body.into()).await
    }

    /// The same with a query, and a body that may be a stream.
    pub(crate) async fn request(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: reqwest::Body,
    ) -> Result<reqwest::Response> {
        let mut url = url::Url::parse("http://operator/v1").map_err(Refusal::internal)?;
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        let response =
            self.http.request(method, url).body(body).send().await.map_err(reply::unreachable)?;
        let kind =
            if response.status() == StatusCode::BAD_REQUEST { Kind::Usage } else { Kind::Failed };
        reply::successful(response).await.map_err(|refusal| Refusal { kind, ..refusal })
    }
}
