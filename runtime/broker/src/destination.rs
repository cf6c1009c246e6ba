//! Works out where a request wants to go, and insists that every part of it says the same: the
//! port that was dialled, the CONNECT line, the TLS server name, the request line and `Host`.

use http::request::Parts;
use http::{Uri, header};
use url::{Host, Url};

use crate::Veto;
use crate::origin::{Origin, Scheme, parse_authority};
use crate::path;

/// What a connection has said about its destination before any request.
#[derive(Debug, Clone)]
pub(crate) struct Envelope {
    pub(crate) scheme: Scheme,
    pub(crate) port: u16,
    pub(crate) connect_host: Option<Host>,
    pub(crate) server_name: Option<Host>,
}

impl Envelope {
    /// The destination for the record, when no request could be read.
    pub(crate) fn describe(&self) -> String {
        let host = self.connect_host.as_ref().or(self.server_name.as_ref());
        format!("tcp://{}:{}", host.map(Host::to_string).unwrap_or_default(), self.port)
    }
}

/// `envelope` is `None` for a request that is addressed to the proxy itself.
pub(crate) fn origin(envelope: Option<&Envelope>, request: &Parts) -> Result<Origin, Veto> {
    let in_line = request.uri.scheme_str().map(Scheme::parse).transpose();
    let in_line = in_line.map_err(Veto::malformed)?;
    let scheme = envelope.map(|envelope| envelope.scheme).or(in_line).ok_or_else(|| {
        Veto::malformed("a request to the proxy needs an absolute URL, or CONNECT first")
    })?;

    let mut hosts = request.headers.get_all(header::HOST).iter();
    let (in_header, None) = (hosts.next(), hosts.next()) else {
        return Err(Veto::malformed("the request has more than one Host header"));
    };
    let line_claim = request.uri.authority().map(|authority| ("the URL", authority.as_str()));
    let header_claim = in_header.map(|host| ("Host", host.to_str().unwrap_or_default()));

    // A claim without a port takes that of the connection, or else of the claim before it.
    let mut port = envelope.map(|envelope| envelope.port);
    let mut claims = Vec::new();
    for (source, authority) in line_claim.into_iter().chain(header_claim) {
        let (host, own_port) = parse_authority(authority).map_err(Veto::malformed)?;
        let inherited = *port.get_or_insert(own_port.unwrap_or(scheme.default_port()));
        claims.push((source, Origin { scheme, host, port: own_port.unwrap_or(inherited) }));
    }
    let Some((first, origin)) = claims.first().cloned() else {
        return Err(Veto::malformed("the request has no Host header"));
    };

    if let Some(envelope) = envelope {
        let at = |host: &Host| Origin { scheme, host: host.clone(), port: envelope.port };
        claims.extend(envelope.connect_host.as_ref().map(|host| ("CONNECT", at(host))));
        claims.extend(envelope.server_name.as_ref().map(|host| ("the TLS server name", at(host))));
        claims.push(("the connection", at(&origin.host)));
        claims.extend(in_line.map(|scheme| ("the URL", Origin { scheme, ..origin.clone() })));
    }
    match claims.iter().find(|(_, claim)| *claim != origin) {
        None => Ok(origin),
        Some((source, claim)) => {
            let message = format!("{first} says {origin}, but {source} says {claim}");
            Err(Veto::new("host_mismatch", message))
        }
    }
}

/// The URL that is both matched and sent.
pub(crate) fn url(origin: &str, uri: &Uri) -> Result<Url, Veto> {
    let path = path::normalise(uri.path()).map_err(|why| Veto::new("ambiguous_path", why))?;
    let mut url = Url::parse(&[origin, &path].concat())
        .map_err(|error| Veto::malformed(format!("the URL is invalid: {error}")))?;
    url.set_query(uri.query());
    Ok(url)
}
