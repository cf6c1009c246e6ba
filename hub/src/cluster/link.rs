//! A connection within a cluster: TLS 1.3 between two Ed25519 keys, and then many streams on which
//! messages are JSON, each after its length.

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use lazaret_guest_protocol::mux::{Mode, Opener, Stream};
use lazaret_runtime::{Key, PublicKey};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Raised whenever a message of a replica's, a worker's or the guest's changes.
pub(crate) const VERSION: u32 = 2;
/// For a message from whoever is not a replica.
pub(crate) const SMALL: u32 = 64 << 10;
pub(crate) const HANDSHAKE: Duration = Duration::from_secs(5);
/// Each buffers at most 256 KiB.
const MOST_STREAMS: usize = 1 << 15;

/// Connects to a hub that proves this key.
pub(crate) async fn dial(
    address: &str,
    own: Arc<dyn Key>,
    hub: &PublicKey,
) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + Send + use<>> {
    let (connector, name) = lazaret_gate::tls::connector(own, hub)?;
    let connecting = async {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        connector.connect(name, socket).await
    };
    timeout(HANDSHAKE, connecting).await?
}

/// The future moves all bytes, and ends with the connection.
pub(crate) fn multiplex(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    mode: Mode,
    accept: impl FnMut(Stream),
) -> (Opener, impl Future<Output = ()>) {
    lazaret_guest_protocol::mux::start_with(MOST_STREAMS, connection, mode, accept)
}

pub(crate) async fn send(
    to: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame.splice(..4, length.to_be_bytes());
    to.write_all(&frame).await?;
    to.flush().await
}

/// A message of at most `most` bytes, which must begin within `silence`.
pub(crate) async fn receive<T: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
    most: u32,
    silence: Duration,
) -> io::Result<T> {
    let length = timeout(silence, from.read_u32()).await??;
    if length > most {
        return Err(io::Error::other(format!("a message of {length} bytes is too long")));
    }
    let mut frame = vec![0; length as usize];
    let patience = silence.saturating_add(Duration::from_millis((length >> 10).into()));
    timeout(patience, from.read_exact(&mut frame)).await??;
    Ok(serde_json::from_slice(&frame)?)
}
