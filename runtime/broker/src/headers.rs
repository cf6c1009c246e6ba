//! Which headers stop at the broker.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, header};

/// Marks a reply as the broker's own, and holds its code.
pub(crate) const CODE: HeaderName = HeaderName::from_static("lazaret-code");

/// Many servers act on the method named here instead of the real one.
pub(crate) fn overrides_method(name: &HeaderName) -> bool {
    matches!(&*as_in_cgi(name), "x-http-method-override" | "x-http-method" | "x-method-override")
}

/// Behind CGI and its heirs, `_` and `-` in a header's name are the same.
fn as_in_cgi(name: &HeaderName) -> Cow<'_, str> {
    let name = name.as_str();
    if name.contains('_') { name.replace('_', "-").into() } else { name.into() }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    name.as_str().starts_with("proxy-")
        || matches!(
            name.as_str(),
            "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade"
        )
}

/// Whether the agent's value for this header is never forwarded: the broker writes its own, or a
/// server would take it for a proxy's word on the host or path.
pub(crate) fn stops_at_broker(name: &HeaderName) -> bool {
    let read = as_in_cgi(name);
    is_hop_by_hop(name)
        || read.starts_with("x-forwarded-")
        || matches!(
            &*read,
            "host"
                | "content-length"
                | "expect"
                | "http2-settings"
                | "forwarded"
                | "via"
                | "x-real-ip"
                | "x-original-url"
                | "x-rewrite-url"
        )
}

/// The comma-separated items of a header, in lower case.
pub(crate) fn list(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let items = headers.get_all(name).into_iter().flat_map(|v| v.as_bytes().split(|b| *b == b','));
    items
        .map(|item| String::from_utf8_lossy(item.trim_ascii()).to_ascii_lowercase())
        .filter(|item| !item.is_empty())
        .collect()
}

/// About as many bytes as the headers take in HTTP/1.
pub(crate) fn size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len()).sum()
}

pub(crate) fn for_upstream(headers: &HeaderMap) -> HeaderMap {
    without(headers, stops_at_broker)
}

pub(crate) fn for_agent(headers: &HeaderMap) -> HeaderMap {
    // Alt-Svc would send the client to HTTP/3 or another port, which lead nowhere.
    without(headers, |name| is_hop_by_hop(name) || name == header::ALT_SVC || name == CODE)
}

fn without(headers: &HeaderMap, dropped: impl Fn(&HeaderName) -> bool) -> HeaderMap {
    let named = list(headers, header::CONNECTION);
    headers
        .iter()
        .filter(|(name, _)| !dropped(name) && !named.iter().any(|item| item == name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}
