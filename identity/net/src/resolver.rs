//! Looks names up, and hands the connector only the addresses that the guard passes. The connector
//! dials exactly those, so a name cannot change its answer between the check and the connection.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;

use crate::address::Guard;

/// The pending answer of a [`Resolver`].
pub type Lookup<'a> = Pin<Box<dyn Future<Output = io::Result<Vec<IpAddr>>> + Send + 'a>>;

/// Turns names into addresses. Its answers are not trusted: each is checked before it is dialled.
pub trait Resolver: Send + Sync + 'static {
    /// Returns the addresses of `name`, best first.
    fn lookup<'a>(&'a self, name: &'a str) -> Lookup<'a>;
}

pub(crate) struct SystemResolver;

impl Resolver for SystemResolver {
    fn lookup<'a>(&'a self, name: &'a str) -> Lookup<'a> {
        Box::pin(async move {
            Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct LookupFailed(String);

#[derive(Clone)]
pub(crate) struct GuardedResolver {
    pub(crate) resolver: Arc<dyn Resolver>,
    pub(crate) guard: Guard,
}

impl reqwest::dns::Resolve for GuardedResolver {
    fn resolve(&self, name: reqwest::dns::Name) -> reqwest::dns::Resolving {
        let Self { resolver, guard } = self.clone();
        Box::pin(async move {
            let found =
                resolver.lookup(name.as_str()).await.map_err(|e| LookupFailed(e.to_string()))?;
            let passed: Vec<_> = found.iter().filter(|a| guard.check(**a).is_ok()).collect();
            if passed.is_empty() {
                // IPv4 is reported first: for `localhost` it is the entry that usually works.
                let refused = found.iter().filter_map(|address| guard.check(*address).err());
                return Err(match refused.min_by_key(|refused| refused.address.is_ipv6()) {
                    Some(refused) => refused.into(),
                    None => LookupFailed("it has no address".into()).into(),
                });
            }
            // Port 0 makes the connector use the URL's port.
            let passed: Vec<_> = passed.into_iter().map(|a| SocketAddr::new(*a, 0)).collect();
            Ok(Box::new(passed.into_iter()) as reqwest::dns::Addrs)
        })
    }
}
