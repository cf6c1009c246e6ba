//! Asks Google Confidential Space's launcher for a token that holds the report data.

use std::{io, os::unix::net::UnixStream, path::PathBuf, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use rustix::fs::{Access, access};
use serde_json::json;

use crate::{Error, Evidence, Kind, Machine, http};

/// The token's audience. The hub is named by the report data.
pub const AUDIENCE: &str = "lazaret/attestation/v1";

#[derive(Debug)]
pub(crate) struct Launcher {
    socket: PathBuf,
    patience: Duration,
}

impl Launcher {
    pub(crate) fn find(machine: &Machine) -> Result<Option<Self>, Error> {
        let socket = machine.root.join("run/container_launcher/teeserver.sock");
        if !socket.exists() {
            return Ok(None);
        }
        match access(&socket, Access::WRITE_OK) {
            Ok(()) => Ok(Some(Self { socket, patience: machine.patience })),
            Err(errno) => Err(Error::io(socket, errno.into())),
        }
    }

    pub(crate) fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence, Error> {
        let token = self.token(report_data).map_err(|cause| Error::Service {
            service: "the Confidential Space launcher",
            cause: cause.to_string(),
        })?;
        Ok(Evidence::new(Kind::ConfidentialSpace, token.trim_ascii().to_vec()))
    }

    fn token(&self, report_data: &[u8; 64]) -> io::Result<Vec<u8>> {
        // A nonce may have 88 bytes, which is too few for hex.
        let nonce = URL_SAFE_NO_PAD.encode(report_data);
        let request = json!({ "audience": AUDIENCE, "nonces": [nonce], "token_type": "OIDC" });
        let stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(self.patience))?;
        let head = "POST /v1/token HTTP/1.1\r\nHost: localhost";
        http::exchange(stream, head, &request.to_string(), self.patience)
    }
}
