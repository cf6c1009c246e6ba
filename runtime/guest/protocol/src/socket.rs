//! The channel where it is a Unix socket of the host's own kernel.
//!
//! Whoever watches such a socket for room is woken each time that the other end reads. So this one is
//! watched for room only while it has none, which spares each message one wake-up.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

/// One end, read and written without blocking.
#[derive(Debug)]
pub struct Socket {
    reading: AsyncFd<UnixStream>,
    /// A second descriptor, while the socket is full.
    full: Option<AsyncFd<UnixStream>>,
}

fn watch(socket: UnixStream, interest: Interest) -> io::Result<AsyncFd<UnixStream>> {
    // SAFETY: a `UnixStream` keeps its one descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

impl Socket {
    /// Must be called within a Tokio runtime.
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { reading: watch(socket, Interest::READABLE)?, full: None })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.reading.poll_read_ready(context))?;
            if let Ok(read) = ready.try_io(|it| it.get_ref().read(buffer.initialize_unfilled())) {
                // After a short read nothing is left, and asking again would cost a call.
                if read.as_ref().is_ok_and(|length| (1..buffer.remaining()).contains(length)) {
                    ready.clear_ready();
                }
                return Poll::Ready(read.map(|length| buffer.advance(length)));
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            match self.reading.get_ref().write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => {
                    self.full = None;
                    return Poll::Ready(written);
                }
            }
            let full = match self.full.take() {
                Some(full) => full,
                None => watch(self.reading.get_ref().try_clone()?, Interest::WRITABLE)?,
            };
            ready!(self.full.insert(full).poll_write_ready(context))?.clear_ready();
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.reading.get_ref().shutdown(Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn more_than_it_holds_crosses_both_ways_at_once_and_then_ends() {
        let sent: Vec<_> = (0..4_000_000_u32).map(|number| (number % 251) as u8).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let ends = <[_; 2]>::from(UnixStream::pair().unwrap());
        let _entered = runtime.enter();
        let readers = ends.map(|end| {
            let (mut from, mut to) = tokio::io::split(Socket::new(end).unwrap());
            let sent = sent.clone();
            runtime.spawn(async move { (to.write_all(&sent).await, to.shutdown().await) });
            runtime.spawn(async move {
                let mut received = Vec::new();
                from.read_to_end(&mut received).await.map(|_| received)
            })
        });
        assert!(readers.into_iter().all(|it| runtime.block_on(it).unwrap().unwrap() == sent));
    }
}
