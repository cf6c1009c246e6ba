//! Reads Server-Sent Events from a peer that may send anything.

use bytes::Bytes;
use eventsource_stream::{EventStreamError, Eventsource};
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use http::{HeaderMap, header};

use crate::refusal::{Refusal, Result};

pub(crate) fn is_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
    kind.is_some_and(|kind| kind.starts_with(b"text/event-stream"))
}

/// The data of each event, which may have `largest` bytes. `invalid` words a malformed stream.
pub(crate) fn data(
    body: impl Stream<Item = Result<Bytes>> + Send + 'static,
    largest: usize,
    invalid: fn(String) -> Refusal,
) -> BoxStream<'static, Result<String>> {
    let mut splitter = Lines { largest, ..Lines::default() };
    let lines =
        body.flat_map(move |chunk| {
            let lines = chunk.and_then(|chunk| splitter.split(&chunk).map_err(invalid));
            stream::iter(lines.map_or_else(
                |refusal| vec![Err(refusal)],
                |lines| lines.into_iter().map(Ok).collect(),
            ))
        });
    let events = lines.eventsource().map(move |event| match event {
        Ok(event) => Ok(event.data),
        Err(EventStreamError::Transport(refusal)) => Err(refusal),
        Err(error) => Err(invalid(error.to_string())),
    });
    events.boxed()
}

/// Feeds the parser one whole line at a time. Given more, it copies the rest for each line, and
/// given less, it starts the line again for each chunk: either takes minutes over a few megabytes.
#[derive(Default)]
struct Lines {
    largest: usize,
    line: Vec<u8>,
    event_size: usize,
    after_return: bool,
}

impl Lines {
    fn split(&mut self, chunk: &[u8]) -> Result<Vec<String>, String> {
        let mut whole = Vec::new();
        for piece in chunk.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            if std::mem::replace(&mut self.after_return, piece.ends_with(b"\r")) && piece == b"\n" {
                continue;
            }
            self.event_size += piece.len();
            if self.event_size > self.largest {
                return Err(format!("an event is larger than {} bytes", self.largest));
            }
            let [content @ .., b'\r' | b'\n'] = piece else {
                self.line.extend_from_slice(piece);
                continue;
            };
            self.line.extend(content.iter().chain(b"\n"));
            let line = String::from_utf8(std::mem::take(&mut self.line))
                .map_err(|_| "an event is not UTF-8")?;
            let line = line.strip_prefix('\u{feff}').map(String::from).unwrap_or(line);
            if line == "\n" {
                self.event_size = 0;
            }
            if line == "\n" || line.starts_with("data") {
                whole.push(line);
            }
        }
        Ok(whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(bytes: &[u8], piece: usize) -> Vec<Result<String, String>> {
        let chunks: Vec<_> =
            bytes.chunks(piece).map(|chunk| Ok(Bytes::from(chunk.to_vec()))).collect();
        let events = data(stream::iter(chunks), 64, Refusal::invalid_params);
        events.map(|event| event.map_err(|refusal| refusal.message)).collect().await
    }

    #[tokio::test]
    async fn events_arrive_whole_however_they_are_split() {
        let stream = "\u{feff}: ping\r\n\r\ndata: é😀\r\n\r\ndata: a\rdata: b\n\r".repeat(9);
        for piece in 1..12 {
            let events = read(stream.as_bytes(), piece).await;
            assert_eq!(events, vec![[Ok("é😀".into()), Ok("a\nb".into())]; 9].concat());
        }
    }

    #[tokio::test]
    async fn an_endless_or_broken_event_is_an_error() {
        for (stream, cause) in
            [(b"data: a\n".repeat(99), "larger"), (b"data: \xff\n\n".into(), "UTF-8")]
        {
            assert!(read(&stream, 8).await[0].as_ref().unwrap_err().contains(cause));
        }
    }
}
