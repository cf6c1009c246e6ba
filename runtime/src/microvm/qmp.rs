//! QEMU's machine protocol: one JSON object a line, with events in between.

use std::io;
use std::os::fd::AsFd;

use lazaret_guest_protocol::descriptors;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;

use crate::outcome::printable;

const LONGEST_LINE: u64 = 64 << 10;

pub(super) struct Qmp {
    socket: BufReader<UnixStream>,
    /// Tells an answer from that to a command which was given up on.
    asked: u64,
}

impl Qmp {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket), asked: 0 }
    }

    pub(super) async fn execute(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        self.asked += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": self.asked });
        self.socket.write_all(format!("{request}\n").as_bytes()).await?;
        loop {
            let mut line = Vec::new();
            (&mut self.socket).take(LONGEST_LINE).read_until(b'\n', &mut line).await?;
            let answer: Value = serde_json::from_slice(&line)?;
            if answer.get("id").and_then(Value::as_u64) == Some(self.asked) {
                let reason =
                    answer.pointer("/error/desc").and_then(Value::as_str).unwrap_or_default();
                let refused =
                    || io::Error::other(format!("QEMU refused {command}: {}", printable(reason)));
                return answer.get("return").cloned().ok_or_else(refused);
            }
        }
    }

    /// Gives QEMU one end of a new stream under this name, and returns the other.
    pub(super) async fn stream(&mut self, name: &str) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let socket = self.socket.get_ref();
        socket
            .async_io(Interest::WRITABLE, || descriptors::send(socket, &[theirs.as_fd()]))
            .await?;
        self.execute("getfd", json!({ "fdname": name })).await?;
        Ok(ours)
    }
}
