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
                    // The writer is owed a wake-up, which the descriptor would take with it. yamux
                    // counts on one: it tries twice in a turn, and heeds only the first answer.
                    if self.full.take().is_some() {
                        context.waker().wake_by_ref();
                    }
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
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::{Wake, Waker};

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    #[test]
    fn a_writer_that_was_told_to_wait_is_woken_even_if_it_has_found_room_since() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let (_entered, (ours, mut theirs)) = (runtime.enter(), UnixStream::pair().unwrap());
        let (mut socket, woken) = (Socket::new(ours).unwrap(), Arc::<Woken>::default());
        let waker = Waker::from(woken.clone());
        let mut write =
            || Pin::new(&mut socket).poll_write(&mut Context::from_waker(&waker), &[0; 4096]);
        let mut sent = 0;
        while let Poll::Ready(length) = write() {
            sent += length.unwrap();
        }
        assert!(!woken.0.load(Ordering::SeqCst));

        theirs.read_exact(&mut vec![0; sent]).unwrap();
        assert!(matches!(write(), Poll::Ready(Ok(4096))));
        runtime.block_on(tokio::task::yield_now());
        assert!(woken.0.load(Ordering::SeqCst));
    }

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
