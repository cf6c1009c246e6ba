//! Joins TCP connections inside the sandbox to streams of the channel, in both directions.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use lazaret_guest_protocol::mux::{Opener, Stream};
use lazaret_guest_protocol::{EGRESS_STREAMS, Purpose, frame};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::watch::Watch;

const RETRY: Duration = Duration::from_millis(5);
const SLOWEST_RETRY: Duration = Duration::from_millis(100);

// How long a program may go on sending after the host has finished. A stream that the host has
// closed and dropped looks the same as one that it only reads slowly, so there must be an end.
const EGRESS_LINGER: Duration = Duration::from_secs(2);
const SERVER_LINGER: Duration = Duration::from_secs(30);

/// Carries connections that reach `listeners` to the host, which decides what becomes of them.
pub(crate) fn serve_egress(
    listeners: Vec<(std::net::TcpListener, Purpose)>,
    opener: &watch::Receiver<Option<Opener>>,
) -> io::Result<()> {
    let room = Arc::new(Semaphore::new(EGRESS_STREAMS));
    for (listener, purpose) in listeners {
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        tokio::spawn(accept(listener, purpose, opener.clone(), room.clone()));
    }
    Ok(())
}

async fn accept(
    listener: TcpListener,
    purpose: Purpose,
    opener: watch::Receiver<Option<Opener>>,
    room: Arc<Semaphore>,
) {
    loop {
        let Ok((connection, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        let Ok(place) = room.clone().acquire_owned().await else { return };
        let Some(opener) = opener.borrow().clone() else { continue };
        let Ok(stream) = opener.open(purpose).await else { continue };
        tokio::spawn(async move {
            join(stream, connection, EGRESS_LINGER, None).await;
            drop(place);
        });
    }
}

/// Connects the host to the agent's server, trying until it listens or the host gives up.
pub(crate) async fn to_server(mut stream: Stream, port: u16, watch: &Watch) -> io::Result<()> {
    let connection = tokio::select! {
        connection = dial(port) => connection,
        _ = stream.read_u8() => return Ok(()),
    };
    frame::write(&mut stream, &()).await?;
    join(stream, connection, SERVER_LINGER, Some(watch)).await;
    Ok(())
}

/// Returns once the agent's server listens.
pub(crate) async fn dial(port: u16) -> TcpStream {
    let mut pause = RETRY;
    loop {
        for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            if let Ok(connection) = TcpStream::connect((address, port)).await {
                return connection;
            }
        }
        // Asking often would take a slow machine's one processor from the server.
        sleep(pause).await;
        pause = SLOWEST_RETRY.min(pause * 9 / 8);
    }
}

/// `watch` is given where what the program sends is an answer to the host.
async fn join(stream: Stream, mut connection: TcpStream, linger: Duration, watch: Option<&Watch>) {
    let _ = connection.set_nodelay(true);
    let (from_program, to_program) = connection.split();
    let (from_host, to_host) = tokio::io::split(stream);
    let mut outward = pin!(drain(from_program.as_ref(), to_host, watch));
    let mut inward = pin!(pour(from_host, to_program));
    tokio::select! {
        () = &mut outward => inward.await,
        () = &mut inward => drop(timeout(linger, outward).await),
    }
}

/// Tokio's own reads stop at a short one, and count on being told of an end that came with the data.
/// gVisor does not tell.
async fn drain(from: &TcpStream, mut to: impl AsyncWrite + Unpin, watch: Option<&Watch>) {
    let mut buffer = vec![0; 8192];
    loop {
        let read = from.async_io(Interest::READABLE, || Ok(rustix::io::read(from, &mut buffer)?));
        let read = read.await;
        if let Some(watch) = watch {
            watch.before_one_of_many_answers().await;
        }
        let Some(bytes @ [_, ..]) = read.ok().and_then(|length| buffer.get(..length)) else {
            break;
        };
        if to.write_all(bytes).await.is_err() || to.flush().await.is_err() {
            break;
        }
    }
    let _ = to.shutdown().await;
}

/// An error ends one direction only: an answer may still be on its way in the other.
async fn pour(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = tokio::io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
}
