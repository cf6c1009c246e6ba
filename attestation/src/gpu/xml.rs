//! Reads the plain XML that manifests are written in, and gives its canonical form (C14N 1.1).
//!
//! DTDs, comments, CDATA and processing instructions are refused. So no entity is expanded, and
//! nothing that canonical form would drop can hide in a document.

use roxmltree::{Document, Node, ParsingOptions};

const MAX_BYTES: usize = 256 << 10;
const MAX_NODES: u32 = 2048;
/// The parser recurses.
const MAX_DEPTH: usize = 12;
/// The parser compares attributes and namespaces pairwise.
const MAX_TAG_BYTES: usize = 16 << 10;
const MAX_NAMESPACES: usize = 300;

pub(super) fn parse(bytes: &[u8]) -> Result<Document<'_>, String> {
    let text = str::from_utf8(bytes).map_err(|_| "is not UTF-8")?;
    if text.len() > MAX_BYTES || text.matches("xmlns").count() > MAX_NAMESPACES {
        return Err("is too large".into());
    }
    check_markup(text)?;
    let options = ParsingOptions { allow_dtd: false, nodes_limit: MAX_NODES, ..Default::default() };
    Document::parse_with_options(text, options).map_err(|error| format!("is no XML: {error}"))
}

fn check_markup(text: &str) -> Result<(), &'static str> {
    let mut depth = 0usize;
    // Without comments and CDATA, `<` only ever opens a tag.
    for piece in text.split('<').skip(1 + usize::from(text.starts_with("<?xml "))) {
        let tag = tag_of(piece).ok_or("has a tag that is open or too long")?;
        if tag.starts_with(['!', '?']) {
            return Err("has a DTD, comment, CDATA section or processing instruction");
        } else if tag.starts_with('/') {
            depth = depth.saturating_sub(1);
        } else if !tag.ends_with('/') {
            depth += 1;
        }
        if depth > MAX_DEPTH {
            return Err("is nested too deeply");
        }
    }
    Ok(())
}

/// Up to the first `>` outside quotes.
fn tag_of(piece: &str) -> Option<&str> {
    let mut quote = None;
    let end = piece.bytes().take(MAX_TAG_BYTES).position(|byte| {
        match (quote, byte) {
            (None, b'"' | b'\'') => quote = Some(byte),
            (Some(open), _) if open == byte => quote = None,
            _ => {}
        }
        quote.is_none() && byte == b'>'
    })?;
    piece.get(..end)
}

/// The canonical form of `element`, less the subtree `without`.
pub(super) fn canonical(element: Node<'_, '_>, without: Option<Node<'_, '_>>) -> Option<String> {
    let mut output = String::new();
    write_element(&mut output, element, &[], without)?;
    Some(output)
}

/// `declared` holds the prefixes and URIs that the output has in scope.
fn write_element(
    output: &mut String,
    element: Node<'_, '_>,
    declared: &[(&str, &str)],
    without: Option<Node<'_, '_>>,
) -> Option<()> {
    // Canonical form keeps the prefixes as written, and the tree holds only what they stand for.
    let source = element.document().input_text();
    let tag = source.get(element.range())?.strip_prefix('<')?;
    let name = tag.split([' ', '\t', '\r', '\n', '/', '>']).next()?;
    output.extend(["<", name]);

    let mut scope: Vec<_> =
        element.namespaces().map(|space| (space.name().unwrap_or_default(), space.uri())).collect();
    scope.sort_unstable();
    for (prefix, uri) in scope.iter().filter(|space| declared.binary_search(space).is_err()) {
        let name = if prefix.is_empty() { "xmlns".to_owned() } else { format!("xmlns:{prefix}") };
        write_attribute(output, &name, uri);
    }
    let mut attributes: Vec<_> = element.attributes().collect();
    attributes.sort_by_key(|attribute| (attribute.namespace(), attribute.name()));
    for attribute in attributes {
        write_attribute(output, source.get(attribute.range_qname())?, attribute.value());
    }
    output.push('>');

    for child in element.children().filter(|child| Some(*child) != without) {
        if child.is_element() {
            write_element(output, child, &scope, without)?;
        } else {
            write_escaped(output, child.text()?, "&<>\r");
        }
    }
    output.extend(["</", name, ">"]);
    Some(())
}

fn write_attribute(output: &mut String, name: &str, value: &str) {
    output.extend([" ", name, "=\""]);
    write_escaped(output, value, "&<\"\t\n\r");
    output.push('"');
}

fn write_escaped(output: &mut String, text: &str, special: &str) {
    for character in text.chars() {
        match character {
            _ if !special.contains(character) => output.push(character),
            '&' => output.push_str("&amp;"),
            '<' => output.push_str("&lt;"),
            '>' => output.push_str("&gt;"),
            '"' => output.push_str("&quot;"),
            _ => output.push_str(&format!("&#x{:X};", u32::from(character))),
        }
    }
}
