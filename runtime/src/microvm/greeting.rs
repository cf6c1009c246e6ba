//! The host's side of the exchange that opens each channel to a machine.

use std::io;
use std::time::SystemTime;

use lazaret_guest_protocol::machine::{Greeting, Inner, KNOCK, Window};
use lazaret_guest_protocol::{Failure, frame};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::outcome::printable;

/// The most that an earlier channel can have left in the buffers of a serial port.
const MOST_STALE: usize = 8 << 20;

/// Returns once the machine has answered.
pub(super) async fn knock(channel: &mut UnixStream) -> io::Result<()> {
    let nonce = random()?;
    channel.write_all(&[KNOCK, nonce].concat()).await?;
    // Nothing follows the nonce until the machine is greeted, so this cannot read too far.
    let (mut window, mut buffer, mut stale) = (Window::default(), vec![0; 4096], 0);
    while let length @ 1.. = channel.read(&mut buffer).await?
        && stale < MOST_STALE
    {
        stale += length;
        if buffer.iter().take(length).any(|&byte| window.ends_with(byte, &nonce)) {
            return Ok(());
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

pub(super) async fn greet(
    channel: &mut UnixStream,
    sandbox: Option<&Inner>,
) -> io::Result<Result<(), Failure>> {
    let time = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
    frame::write(channel, &Greeting { time, entropy: random()?, sandbox: sandbox.cloned() })
        .await?;
    answer(channel).await
}

pub(super) async fn answer(
    channel: &mut (impl AsyncRead + Unpin),
) -> io::Result<Result<(), Failure>> {
    let answer: Result<(), Failure> = frame::read(channel).await?;
    Ok(answer.map_err(|failure| Failure { detail: printable(&failure.detail), ..failure }))
}

pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| io::Error::other("there is no randomness"))?;
    Ok(bytes)
}
