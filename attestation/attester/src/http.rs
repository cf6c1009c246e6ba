//! One blocking HTTP/1.1 exchange with a service on this machine or its host.
//!
//! A full client would bring an async runtime into the guest, and would obey proxy variables that
//! must not apply to these addresses.

use std::{
    io::{self, Read, Write},
    time::{Duration, Instant},
};

use httparse::Status;

/// Far above any token, quote or certificate chain.
const MAX_BYTES: usize = 256 << 10;

/// Sends `head`, which is a request line and headers, and returns the body of a 200.
/// The stream's own timeout must bound each read.
pub(crate) fn exchange(
    mut stream: impl Read + Write,
    head: &str,
    json: &str,
    patience: Duration,
) -> io::Result<Vec<u8>> {
    let started = Instant::now();
    let request = format!(
        "{head}\r\nConnection: close\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{json}",
        json.len()
    );
    stream.write_all(request.as_bytes())?;

    let (mut received, mut buffer) = (Vec::new(), [0; 16 << 10]);
    while received.len() <= MAX_BYTES && started.elapsed() <= patience {
        let count = match stream.read(&mut buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        received.extend(buffer.iter().take(count));
        match parse(&received, count == 0)? {
            Some((200, body)) => return Ok(body),
            Some((status, body)) => {
                let text: String = String::from_utf8_lossy(&body).chars().take(200).collect();
                return Err(io::Error::other(format!("status {status}: {text:?}")));
            }
            None if count == 0 => return Err(io::Error::other("the answer is cut short")),
            None => {}
        }
    }
    Err(io::Error::other("the answer is too long or too slow"))
}

/// The status and body, once they are whole.
fn parse(received: &[u8], closed: bool) -> io::Result<Option<(u16, Vec<u8>)>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    let Status::Complete(start) = response.parse(received).map_err(io::Error::other)? else {
        return Ok(None);
    };
    let header = |name| response.headers.iter().find(|found| found.name.eq_ignore_ascii_case(name));
    let rest = received.get(start..).unwrap_or_default();
    let body = if header("transfer-encoding").is_some() {
        join_chunks(rest)
    } else if let Some(length) = header("content-length") {
        let length = String::from_utf8_lossy(length.value).parse().map_err(io::Error::other)?;
        rest.get(..length).map(<[u8]>::to_vec)
    } else {
        closed.then(|| rest.to_vec())
    };
    Ok(response.code.zip(body))
}

fn join_chunks(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let Status::Complete((start, size)) = httparse::parse_chunk_size(rest).ok()? else {
            return None;
        };
        if size == 0 {
            return Some(body);
        }
        let (chunk, after) = rest.get(start..)?.split_at_checked(size.try_into().ok()?)?;
        body.extend(chunk);
        rest = after.strip_prefix(b"\r\n")?;
    }
}
