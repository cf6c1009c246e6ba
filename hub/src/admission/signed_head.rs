//! What is kept of a signed request, so that an auditor can check its signatures again.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, header};
use lazaret_identity::Document;
use lazaret_identity::request_signature::Request;
use serde::{Deserialize, Serialize};

use super::ascii;
use super::wire::CREDENTIAL;
use crate::resolver::is_web;
use crate::store::Blob;

/// This is a stored format.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SignedHead {
    v: u32,
    url: String,
    /// Those that are signed. The credential's is empty, since that is kept by itself.
    headers: BTreeMap<String, Vec<String>>,
}

/// A DID's document, unless the DID holds its own key.
pub(super) fn kept_document(document: &Document) -> Option<Blob> {
    let text = || serde_json::to_vec(document.members()).ok();
    is_web(document.did()).then(text).flatten().map(Blob::of)
}

impl SignedHead {
    /// `None` where its signatures cover something that may be a secret: a token, or a query.
    pub(super) fn of(request: Request<'_>) -> Option<String> {
        let inputs = request.headers.get_all("signature-input").iter();
        let inputs: String = inputs.filter_map(ascii).collect();
        if request.method != Method::POST || request.target.query().is_some() || inputs.is_empty() {
            return None;
        }
        let components: Vec<_> = inputs.split('"').collect();
        let mut headers = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in request.headers {
            let is_covered = components.iter().any(|component| name == component);
            if is_covered && [header::AUTHORIZATION, header::COOKIE].contains(name) {
                return None;
            }
            if is_covered || name == "signature" || name == "signature-input" {
                let value = if name == CREDENTIAL { "" } else { ascii(value)? };
                headers.entry(name.to_string()).or_default().push(value.into());
            }
        }
        serde_json::to_string(&Self { v: 1, url: request.target.to_string(), headers }).ok()
    }

    /// The URL and headers of the POST, with its credential back in place.
    pub(crate) fn restore(self, credential: Option<&[u8]>) -> Option<(Uri, HeaderMap)> {
        let mut headers = HeaderMap::new();
        for (name, values) in self.headers {
            for value in values {
                let value = if name == CREDENTIAL { credential? } else { value.as_bytes() };
                let name = HeaderName::try_from(&name).ok()?;
                headers.append(name, HeaderValue::from_bytes(value).ok()?);
            }
        }
        Some((self.url.parse().ok().filter(|_| self.v == 1)?, headers))
    }
}
