//! Signs requests for an ANP server, which may demand a nonce of its own choosing.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use chrono::{DateTime, Utc};
use http::{HeaderMap, HeaderValue, header};

use super::{after_scheme, parameters};
use crate::request_signature::{Request, sha_256_field, signature_base, signature_params};
use crate::{Error, SigningKey, random};

const LONGEST_NONCE: usize = 256;

/// The nonce with which the headers of a 401 ask for the request to be signed again.
pub fn challenged_nonce(reply: &HeaderMap) -> Option<&str> {
    let challenges = reply.get_all(header::WWW_AUTHENTICATE).iter();
    let ours = challenges.filter_map(|value| after_scheme(value.to_str().ok()?)).next()?;
    let (_, nonce) = parameters(ours)?.into_iter().find(|(name, _)| name == "nonce")?;
    Some(nonce).filter(|nonce| is_nonce(nonce))
}

/// It goes between quotes in what is signed, and must not be able to leave them.
fn is_nonce(text: &str) -> bool {
    (1..=LONGEST_NONCE).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\'))
}

/// Signs a request over the components that ANP recommends, and those of the `protected` headers
/// that it has. Without a `nonce` a random one is used. Returns all of the request's headers.
pub fn sign_request(
    request: Request<'_>,
    protected: &[&str],
    key: &SigningKey,
    nonce: Option<&str>,
    now: DateTime<Utc>,
) -> Result<HeaderMap, Error> {
    let invalid = |cause: &str| Error::Signature(cause.into());
    let value = |text: String| HeaderValue::try_from(text).map_err(|e| invalid(&e.to_string()));
    let nonce = match nonce {
        Some(given) if is_nonce(given) => given.into(),
        Some(_) => return Err(invalid("the server's nonce cannot be signed")),
        None => URL_SAFE_NO_PAD.encode(random::<16>()?),
    };
    let mut headers = request.headers.clone();
    if !request.body.is_empty() {
        headers.insert("content-digest", value(sha_256_field(request.body))?);
    }
    if request.target.authority().is_none() {
        return Err(invalid("the URL has no host"));
    }
    let mut names = vec!["@method", "@target-uri", "@authority"];
    for name in ["content-digest"].iter().chain(protected) {
        if headers.contains_key(*name) {
            names.push(*name);
        }
    }
    let input = signature_params(&names, key, &nonce, now);
    let base = signature_base(Request { headers: &headers, ..request }, &names, &input)?;
    headers.insert("signature-input", value(format!("sig1={input}"))?);
    headers.insert("signature", value(format!("sig1=:{}:", STANDARD.encode(key.sign(&base))))?);
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;
    use crate::request_signature::verify;

    #[test]
    fn a_request_is_signed_with_the_servers_nonce_unless_that_could_escape() {
        let (key, now) = (SigningKey::from_seed(&[1; 32]).unwrap(), DateTime::UNIX_EPOCH);
        let asking = |nonce: &str| {
            let challenge =
                format!("DIDWba realm=\"a, b\", error=\"invalid_nonce\", nonce={nonce}");
            HeaderMap::from_iter([(header::WWW_AUTHENTICATE, challenge.parse().unwrap())])
        };
        assert_eq!(challenged_nonce(&asking("\"x/y=\"")), Some("x/y="));
        assert_eq!(challenged_nonce(&asking("x\";tag=\"y")), None);

        let headers = HeaderMap::from_iter([(header::AUTHORIZATION, "Bearer t".parse().unwrap())]);
        let target = "https://a.example:8443/rpc?x=1".parse().unwrap();
        let request =
            Request { method: &Method::POST, target: &target, headers: &headers, body: b"{}" };
        let signed = sign_request(request, &["authorization"], &key, Some("x/y="), now).unwrap();
        assert!(signed["signature-input"].to_str().unwrap().contains(";nonce=\"x/y=\";"));
        let good = verify(Request { headers: &signed, ..request }, &["authorization"], &[], now);
        assert_eq!(good.unwrap()[0].signer(), key.did());
        assert!(sign_request(request, &[], &key, Some("x\""), now).is_err());
    }
}
