//! The export format: JSON Lines, with a checkpoint first and then each entry in order.

use std::io::{BufRead, Read};

use lazaret_identity::json;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Checkpoint, Entry, Error, Hash, Salt, Tree, VerifierKey};

const VERSION: u32 = 1;
const LONGEST_LINE: u64 = 1 << 20;

/// Unknown members are refused here and in [`Line`], so that a verified bundle holds nothing that
/// was not signed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    #[serde(rename = "lazaret_log")]
    _version: u32,
    checkpoint: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    index: u64,
    hash: Hash,
    salt: Salt,
    entry: Box<RawValue>,
}

/// The first line of a bundle.
pub fn header(checkpoint: &str) -> String {
    format!("{{\"lazaret_log\":{VERSION},\"checkpoint\":{}}}\n", serde_json::json!(checkpoint))
}

/// The line of the entry at `index`.
pub fn line(index: u64, entry: &Entry) -> String {
    let (hash, salt, text) = (entry.hash(), hex::encode(entry.salt.0), &entry.text);
    format!("{{\"index\":{index},\"hash\":\"{hash}\",\"salt\":\"{salt}\",\"entry\":{text}}}\n")
}

/// Checks that a bundle holds exactly the entries that its checkpoint signs, in their order.
/// Any of `keys` may have signed it. It reads one line at a time.
///
/// A whole earlier state of the log passes too: only a checkpoint kept elsewhere can show that
/// newer entries were left off.
pub fn verify(input: impl BufRead, keys: &[VerifierKey]) -> Result<Checkpoint, Error> {
    let mut lines = Lines { input, number: 0 };
    let header: Value = lines.next()?.ok_or_else(|| lines.malformed("the file is empty"))?;
    let version = header.get("lazaret_log").and_then(Value::as_u64);
    if let Some(found) = version.filter(|found| *found != u64::from(VERSION)) {
        return Err(lines.malformed(&format!("format {found} needs a newer Lazaret")));
    }
    let header =
        Header::deserialize(header).map_err(|error| lines.malformed(&error.to_string()))?;
    let mut opened = keys.iter().map(|key| Checkpoint::open(&header.checkpoint, key));
    let checkpoint = opened
        .find(|opened| !matches!(opened, Err(Error::Signature)))
        .ok_or(Error::Signature)??;

    let mut tree = Tree::default();
    while let Some(Line { index, hash, salt, entry }) = lines.next()? {
        if index != tree.size() {
            return Err(Error::Misplaced { expected: tree.size(), found: index });
        }
        if salt.hash(entry.get().as_bytes()) != hash {
            return Err(Error::Changed(index));
        }
        tree.push(&Entry::leaf(&hash));
    }
    if tree.size() != checkpoint.size {
        return Err(Error::Count { signed: checkpoint.size, found: tree.size() });
    }
    if tree.root() != checkpoint.root {
        return Err(Error::Root);
    }
    Ok(checkpoint)
}

struct Lines<R> {
    input: R,
    number: u64,
}

impl<R: BufRead> Lines<R> {
    fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        loop {
            self.number += 1;
            let mut line = Vec::new();
            match self.input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? as u64 {
                0 => return Ok(None),
                LONGEST_LINE => return Err(self.malformed("it is longer than 1 MiB")),
                _ if line.trim_ascii().is_empty() => {}
                _ if line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff") => {
                    return Err(self.malformed("the file is UTF-16; save it as UTF-8"));
                }
                // Serde would read an array as the same fields, and other readers would not.
                _ if !line.trim_ascii_end().ends_with(b"}") => {
                    return Err(self.malformed("it is not a whole JSON object"));
                }
                _ => {
                    return json::parse(&line)
                        .map(Some)
                        .map_err(|e| self.malformed(&e.to_string()));
                }
            }
        }
    }

    fn malformed(&self, cause: &str) -> Error {
        Error::Malformed { line: self.number, cause: cause.into() }
    }
}
