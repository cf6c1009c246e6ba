//! Brings a path to the one form in which it is both matched and sent, and refuses those that a
//! server could read as leading somewhere else.

use percent_encoding::percent_decode;

const MAX_LENGTH: usize = 8 * 1024;
/// How many layers of servers, each decoding once, a path is checked for.
const MAX_DECODINGS: usize = 4;

/// Normalises a request's path. The result never holds `*`, so it can be quoted in a rule.
pub(crate) fn normalise(path: &str) -> Result<String, &'static str> {
    if path.len() > MAX_LENGTH {
        return Err("the path is longer than 8 KiB");
    }
    let mut kept = Vec::new();
    let relative = path.strip_prefix('/').ok_or("the path must start with /")?;
    let mut segments = relative.split('/').peekable();
    while let Some(segment) = segments.next() {
        let segment = normalise_escapes(segment)?;
        if segment == "." || segment == ".." {
            if segment == ".." {
                kept.pop();
            }
            if segments.peek().is_none() {
                kept.push(String::new());
            }
        } else {
            check_segment(&segment)?;
            kept.push(segment);
        }
    }
    Ok(format!("/{}", kept.join("/")))
}

/// Whether a server might split this normalised segment in two.
pub(crate) fn hides_separator(segment: &str) -> bool {
    decode_fully(segment).is_none_or(|bytes| bytes.iter().any(is_separator))
}

/// The two ways in which a lenient server may cut a path into segments: decoding it first, or last.
pub(crate) fn loose_readings(path: &str) -> [Vec<String>; 2] {
    let decode = |text: &str| {
        let bytes = decode_fully(text).unwrap_or_else(|| text.into());
        // Upper case first, so that letters such as `ſ` meet their ASCII twins.
        String::from_utf8_lossy(&bytes).to_uppercase().to_lowercase()
    };
    let bare = |segment: &str| {
        let name = segment.split([';', '?', '#', '\0']).next().unwrap_or_default().trim();
        (!name.is_empty()).then(|| name.to_owned())
    };
    [
        decode(path).split(['/', '\\']).filter_map(bare).collect(),
        path.split('/').filter_map(|segment| bare(&decode(segment))).collect(),
    ]
}

/// Decodes what never needs an escape, escapes what always does, and leaves the delimiters that
/// mean something different in each form as they came.
fn normalise_escapes(segment: &str) -> Result<String, &'static str> {
    let mut normal = String::with_capacity(segment.len());
    let mut bytes = segment.bytes();
    while let Some(mut byte) = bytes.next() {
        let escaped = byte == b'%';
        if escaped {
            let digits = [bytes.next().unwrap_or(0), bytes.next().unwrap_or(0)];
            hex::decode_to_slice(digits, std::slice::from_mut(&mut byte))
                .map_err(|_| "the path has a % without two hexadecimal digits")?;
        }
        if byte == b'\\' || byte.is_ascii_control() {
            return Err("the path holds a backslash or a control character");
        }
        let unreserved = byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        if unreserved || (!escaped && b"!$&'()+,;=:@".contains(&byte)) {
            normal.push(byte.into());
        } else {
            normal.push_str(percent_encoding::percent_encode_byte(byte));
        }
    }
    Ok(normal)
}

fn check_segment(segment: &str) -> Result<(), &'static str> {
    if !segment.contains(['%', '.']) {
        return Ok(());
    }
    // Lenient decoders read overlong sequences such as %C0%AE as a dot.
    percent_decode(segment.as_bytes()).decode_utf8().map_err(|_| "the path is not UTF-8")?;
    let decoded = decode_fully(segment).ok_or("the path is percent-encoded too many times")?;
    // Some servers cut a segment at one of these bytes, or trim it, before they resolve dots.
    let is_dots = |part: &[u8]| {
        let name = part.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default();
        matches!(name.trim_ascii(), b"." | b"..")
    };
    if decoded.split(is_separator).any(is_dots) {
        return Err("the path hides a dot segment behind an encoding or a parameter");
    }
    Ok(())
}

fn decode_fully(segment: &str) -> Option<Vec<u8>> {
    let mut bytes = segment.as_bytes().to_vec();
    for _ in 0..=MAX_DECODINGS {
        let decoded: Vec<u8> = percent_decode(&bytes).collect();
        if decoded == bytes {
            return Some(bytes);
        }
        bytes = decoded;
    }
    None
}

fn is_separator(byte: &u8) -> bool {
    matches!(byte, b'/' | b'\\')
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn equal_paths_get_one_spelling() {
        for (path, normal) in [
            ("/", "/"),
            ("/a/./b/../c", "/a/c"),
            ("/a/%2e%2E/b", "/b"),
            ("/../../a", "/a"),
            ("/a/b/..", "/a/"),
            ("/a//b", "/a//b"),
            ("/%61%7e", "/a~"),
            ("/@scope%2fname", "/@scope%2Fname"),
            ("/a*{é}", "/a%2A%7B%C3%A9%7D"),
            ("/v1...v2/100%25", "/v1...v2/100%25"),
        ] {
            assert_eq!(normalise(path).as_deref(), Ok(normal), "{path}");
        }
    }

    #[test]
    fn ambiguous_paths_are_refused() {
        let paths = r"a /a\b /a%5cb /a/..%2fb /a%2f../b /a/..;x/b /a/..%20/b /a/%252e%252e/b
            /a/..%255cb /a%00 /a%0d%0a /a%2 /a%zz /%c0%ae%c0%ae/b /%252525252e";
        for path in paths.split_whitespace() {
            assert!(normalise(path).is_err(), "{path}");
        }
        assert!(normalise(&"/a".repeat(MAX_LENGTH)).is_err());
    }

    #[test]
    fn a_normal_path_is_stable_and_stays_put_on_a_careless_server() {
        let pieces: Vec<_> = r"/ / / / . .. a b %2e %2E %2f %5c %25 %252e %252f ; % \ * é %20 ^ |"
            .split(' ')
            .collect();
        let mut rng = SmallRng::seed_from_u64(7);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let count = rng.random_range(0..9);
            let tail: String = (0..count).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
            let Ok(normal) = normalise(&format!("/{tail}")) else { continue };
            accepted += 1;
            assert_eq!(normalise(&normal).as_ref(), Ok(&normal));
            assert_eq!(url::Url::parse(&format!("http://h{normal}")).unwrap().path(), normal);
            let mut seen = normal.clone();
            for _ in 0..3 {
                seen = percent_decode(seen.as_bytes()).decode_utf8_lossy().replace('\\', "/");
                let climbs = |part: &str| part.split(';').next() == Some("..");
                assert!(!seen.split('/').any(climbs), "/{tail} became {normal}");
            }
        }
        assert!(accepted > 5_000, "only {accepted} paths were accepted");
    }
}
