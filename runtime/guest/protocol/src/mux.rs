//! Many streams over the one channel, by yamux, each with its own flow control.

use std::future::poll_fn;
use std::io;
use std::task::{Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, BufStream};
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
pub use yamux::Mode;

use crate::{Purpose, frame};

/// The most streams on a channel. Each buffers at most one yamux window of 256 KiB.
pub const MAX_STREAMS: usize = 512;

/// One stream of a channel.
pub type Stream = Compat<yamux::Stream>;

/// Opens streams on a channel.
#[derive(Clone, Debug)]
pub struct Opener(mpsc::Sender<oneshot::Sender<Stream>>);

impl Opener {
    /// Opens a stream and announces what it is for. Going past [`MAX_STREAMS`] ends the channel.
    pub async fn open(&self, purpose: Purpose) -> io::Result<Stream> {
        let mut stream = self.open_bare().await?;
        frame::write(&mut stream, &purpose).await?;
        Ok(stream)
    }

    /// The other side learns of this one from its first byte. Until that side has written too, it
    /// counts against yamux's bound of 256 unanswered streams.
    pub async fn open_bare(&self) -> io::Result<Stream> {
        let (reply, stream) = oneshot::channel();
        self.0.send(reply).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(stream.await.map_err(|_| io::ErrorKind::BrokenPipe)?)
    }
}

/// Multiplexes `channel`; the host is the [`Mode::Client`].
///
/// The future moves all bytes, and passes the other side's streams to `accept`. It ends with the
/// channel.
pub fn start(
    channel: impl AsyncRead + AsyncWrite + Unpin,
    mode: Mode,
    accept: impl FnMut(Stream),
) -> (Opener, impl Future<Output = ()>) {
    start_with(MAX_STREAMS, channel, mode, accept)
}

/// The same, with another bound on its streams.
pub fn start_with(
    most: usize,
    channel: impl AsyncRead + AsyncWrite + Unpin,
    mode: Mode,
    mut accept: impl FnMut(Stream),
) -> (Opener, impl Future<Output = ()>) {
    let mut config = yamux::Config::default();
    config.set_max_connection_receive_window(None);
    config.set_max_num_streams(most);
    // With nothing to spare, no window ever grows.
    config.set_max_connection_receive_window(Some(most * yamux::DEFAULT_CREDIT as usize));
    // yamux reads and writes a header apart from its body, which would wake the other side twice.
    let channel = BufStream::with_capacity(4096, 4096, channel).compat();
    let mut connection = yamux::Connection::new(channel, config, mode);

    let (opener, mut requests) = mpsc::channel::<oneshot::Sender<Stream>>(16);
    let mut waiting = None;
    let driver = poll_fn(move |context| {
        loop {
            // This comes first because it also forgets dropped streams, which makes room.
            while let Poll::Ready(inbound) = connection.poll_next_inbound(context) {
                let Some(Ok(stream)) = inbound else { return Poll::Ready(()) };
                accept(stream.compat());
            }
            if waiting.is_none() {
                waiting = ready!(requests.poll_recv(context));
            }
            if waiting.is_none() {
                return Poll::Pending;
            }
            let Ok(stream) = ready!(connection.poll_new_outbound(context)) else {
                return Poll::Ready(());
            };
            if let Some(reply) = waiting.take() {
                let _ = reply.send(stream.compat());
            }
        }
    });
    (Opener(opener), driver)
}
