//! Where a request goes, in the normal form in which it is matched, logged and sent.

use http::request::Parts;
use http::{Method, Request, header};
use url::Url;

use crate::origin::{Origin, Scheme};
use crate::rule::parse_method;
use crate::{Error, Rule, Veto, destination, headers};

/// What a request opens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// One request and one reply.
    Http,
    /// Messages both ways, after a `GET`.
    WebSocket,
    /// Bytes both ways, which the broker does not read.
    Tunnel,
}

/// Where a request goes.
#[derive(Debug, Clone)]
pub struct Target {
    method: Method,
    methods: Vec<Method>,
    pub(crate) origin: Origin,
    pub(crate) url: Url,
    /// The origin, as it is written.
    place: String,
    form: Form,
}

impl Target {
    /// Reads `POST https://host/path?query` or `tcp://host:port`, as a real request is read.
    pub fn parse(line: &str) -> Result<Self, Error> {
        let read = || match *line.split_whitespace().collect::<Vec<_>>() {
            [url] | ["CONNECT", url] if url.starts_with("tcp://") => {
                let origin = Origin::parse(Scheme::Tcp, url.trim_start_matches("tcp://"));
                Self::tunnel(origin.map_err(Veto::malformed)?)
            }
            [method, url] if url.contains("://") => {
                let request = Request::builder().method(method).uri(url).body(());
                let request = request.map_err(|error| Veto::malformed(error.to_string()))?;
                let request = request.into_parts().0;
                Self::of(destination::origin(None, &request)?, &request)
            }
            _ => Err(Veto::malformed("write a method, a space and a URL, or tcp://host:port")),
        };
        read().map_err(|why| Error::Config(format!("invalid request {line:?}: {why}")))
    }

    pub(crate) fn of(origin: Origin, request: &Parts) -> Result<Self, Veto> {
        let method = parse_method(request.method.as_str()).map_err(Veto::unsupported)?;
        let place = origin.to_string();
        let url = destination::url(&place, &request.uri)?;
        let mut methods = vec![method.clone()];
        for (_, value) in request.headers.iter().filter(|(name, _)| headers::overrides_method(name))
        {
            let named =
                parse_method(value.to_str().unwrap_or_default()).map_err(Veto::unsupported)?;
            if !methods.contains(&named) {
                methods.push(named);
            }
        }
        let mut upgrades = headers::list(&request.headers, header::UPGRADE);
        // An offer of h2c is optional and can simply be dropped.
        upgrades.retain(|to| to != "h2c");
        let form = match upgrades.as_slice() {
            [] => Form::Http,
            [to] if to == "websocket"
                && method == Method::GET
                && request.headers.contains_key(header::SEC_WEBSOCKET_KEY) =>
            {
                Form::WebSocket
            }
            _ => {
                return Err(Veto::unsupported("only a WebSocket's handshake may switch protocols"));
            }
        };
        Ok(Self { method, methods, origin, url, place, form })
    }

    pub(crate) fn tunnel(origin: Origin) -> Result<Self, Veto> {
        let place = origin.to_string();
        let url = Url::parse(&place).map_err(|e| Veto::malformed(e.to_string()))?;
        let method = Method::CONNECT;
        Ok(Self { methods: vec![method.clone()], method, origin, url, place, form: Form::Tunnel })
    }

    /// The method that is sent: `CONNECT` for a tunnel.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// The normalised URL with its query, which holds handles and never secrets.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Scheme and host, with the port unless it is the scheme's default.
    pub fn origin(&self) -> String {
        self.place.clone()
    }

    /// The URL without its query.
    pub fn logged_url(&self) -> String {
        [&self.place, self.url.path()].concat()
    }

    /// What the request opens.
    pub fn form(&self) -> Form {
        self.form
    }

    /// The first rule that allows the request, provided that each of its methods has one.
    pub fn is_allowed_by_any<'r>(
        &self,
        rules: impl Iterator<Item = &'r Rule> + Clone,
    ) -> Option<&'r Rule> {
        self.rule_among(rules).ok()
    }

    /// Fails with the method that has no rule.
    pub(crate) fn rule_among<'r>(
        &self,
        rules: impl Iterator<Item = &'r Rule> + Clone,
    ) -> Result<&'r Rule, &Method> {
        let find = |method| {
            let allows = |rule: &&Rule| rule.allows(method, &self.origin, self.url.path());
            rules.clone().find(allows).ok_or(method)
        };
        let rule = find(&self.method)?;
        self.methods.iter().skip(1).try_for_each(|method| find(method).map(drop))?;
        Ok(rule)
    }

    /// The match for rules that restrict: whether any server might take the request for one that
    /// `rule` names.
    ///
    /// Any of its methods counts, one in a `_method` parameter too, and `HEAD` counts as `GET`. The
    /// path is compared decoded, in any case, and without empty segments and `;parameters`. HTTP
    /// and HTTPS on their usual ports are one server, and a tunnel resembles every rule for its
    /// host and port.
    pub fn resembles(&self, rule: &Rule) -> bool {
        if !rule.may_cover(&self.origin) {
            return false;
        }
        if self.form == Form::Tunnel || rule.is_tunnel() {
            return true;
        }
        self.possible_methods().iter().any(|method| rule.names(method))
            && rule.may_match_path(self.url.path())
    }

    /// Its method, any named in a header such as `X-HTTP-Method-Override` or in a `_method`
    /// parameter, and `GET` for `HEAD`.
    pub fn possible_methods(&self) -> Vec<Method> {
        let in_query = self.url.query_pairs().filter(|(name, _)| name == "_method");
        let in_query = in_query.filter_map(|(_, value)| value.to_ascii_uppercase().parse().ok());
        let mut all: Vec<Method> = self.methods.iter().cloned().chain(in_query).collect();
        all.extend(all.contains(&Method::HEAD).then_some(Method::GET));
        all.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        all.dedup();
        all
    }
}
