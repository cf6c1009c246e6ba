//! Text from outside: reading it as people save it, and showing it without letting it act.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::refusal::{Refusal, Result};

/// Room for the largest receipt.
const LARGEST_FILE: u64 = 512 << 20;
/// How many bytes are kept from the end of what a program prints, to say why it failed.
pub(crate) const LAST_WORDS: usize = 4096;

/// Reads a text file in UTF-8 or, as Windows shells write it, UTF-16, less any byte order mark.
pub(crate) fn read(path: &Path) -> Result<String> {
    let bytes = read_bytes(path).map_err(|error| Refusal::file(path, error))?;
    decode(bytes).ok_or_else(|| Refusal::file(path, "it is not Unicode text; save it as UTF-8"))
}

/// Reads a file that a user has named, of 512 MiB at most.
pub(crate) fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let fits = |size| match size <= LARGEST_FILE {
        true => Ok(size as usize),
        false => Err(io::Error::other("it is larger than 512 MiB")),
    };
    let file = File::open(path)?;
    let mut bytes = Vec::with_capacity(fits(file.metadata()?.len())?);
    // A pipe or a device does not know its size.
    fits(file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64).map(|_| bytes)
}

pub(crate) fn decode(bytes: Vec<u8>) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => {
            String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok()
        }
        _ => None,
    };
    match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8(rest.to_vec()).ok(),
        _ => String::from_utf8(bytes).ok(),
    }
}

/// `text` with every character that a terminal would obey spelt out. Lines and tabs stay.
pub(crate) fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if acts(c) {
            shown.extend(c.escape_unicode());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The same for JSON, which stays what it was: only its strings can hold such characters.
pub(crate) fn harmless_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        match acts(c) {
            true => shown += &format!("\\u{:04x}", u32::from(c)),
            false => shown.push(c),
        }
    }
    shown
}

fn acts(c: char) -> bool {
    let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    (c.is_control() && !matches!(c, '\n' | '\t')) || reorders
}

/// A caller's words as a message may repeat them: short, on one line, and in backquotes.
pub(crate) fn quote(text: &str) -> String {
    let start: String = text.chars().take(80).flat_map(char::escape_debug).collect();
    format!("`{start}{}`", if text.chars().nth(80).is_some() { "…" } else { "" })
}

/// A URL or the like, with its end cut off if it is too long to log.
pub(crate) fn cut(text: &str) -> String {
    const LONGEST: usize = 1024;
    match text.get(..text.floor_char_boundary(LONGEST)) {
        Some(start) if start.len() < text.len() => format!("{start}…"),
        _ => text.into(),
    }
}

/// Adds to what a program has printed, of which only the end is kept.
pub(crate) fn keep_last_words(printed: &mut Vec<u8>, more: &[u8]) {
    printed.extend_from_slice(more);
    printed.drain(..printed.len().saturating_sub(LAST_WORDS));
}

/// A hint that names the candidate nearest to `name`.
pub(crate) fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let likeness = |candidate: &str| strsim::jaro_winkler(&name.to_lowercase(), candidate);
    (candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))))
        .map_or_else(|| "there is none".into(), |best| format!("the nearest is `{best}`"))
}

/// Whether `name` can name an agent, policy or secret: it is safe in a URL, a file name and a shell.
pub(crate) fn is_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
}

pub(crate) const NAME_RULE: &str =
    "use up to 64 letters, digits, `-`, `_` and `.`, starting with a letter or digit";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelt_out() {
        assert_eq!(harmless("a\x1b[2J\r\n\tb\r\u{202e}é"), "a\\u{1b}[2J\n\tb\\u{d}\\u{202e}é");
    }

    #[test]
    fn decodes_what_windows_writes() {
        for bytes in [&b"\xff\xfe\xe9\0"[..], b"\xfe\xff\0\xe9", b"\xef\xbb\xbf\xc3\xa9"] {
            assert_eq!(decode(bytes.to_vec()).as_deref(), Some("é"));
        }
        assert_eq!(decode(b"\xe9".to_vec()), None);
    }
}
