//! The ways of signing in that an agent's card advertises. Any one of them is enough.

use a2a::{
    HttpAuthSecurityScheme, MutualTlsSecurityScheme, OpenIdConnectSecurityScheme, SecurityScheme,
};

use super::{Agent, Site};
use crate::providers::metadata_url;

fn http(scheme: &str, description: String) -> SecurityScheme {
    let (scheme, description, bearer_format) =
        (scheme.into(), Some(description), Some("JWT".into()));
    SecurityScheme::HttpAuth(HttpAuthSecurityScheme { scheme, description, bearer_format })
}

/// Each with its name and scopes, the hub's own first. The SDKs strip a requirement that has no
/// scope, and then disagree about the signature, so the agent's name stands in.
pub(super) fn of(site: &Site, agent: &Agent) -> Vec<(String, SecurityScheme, Vec<String>)> {
    let usual = || vec![agent.name.clone()];
    let bound = format!("A token from {}/token that is bound to a key (RFC 9449).", site.url);
    let mut schemes = vec![
        ("lazaret".into(), http("Bearer", "A token from `lazaret token`.".into()), usual()),
        ("lazaret-dpop".into(), http("DPoP", bound), usual()),
    ];
    for (name, provider) in
        site.config.providers.iter().filter(|(_, provider)| provider.may_reach(&agent.name))
    {
        let audience = provider.audience.as_ref().unwrap_or(&site.url);
        let scopes = provider
            .claims
            .get("scope")
            .map(|scope| scope.split_whitespace().map(String::from).collect());
        let scopes = scopes.filter(|scopes: &Vec<_>| !scopes.is_empty()).unwrap_or_else(usual);
        if let Some(issuer) = &provider.oidc {
            let description = Some(format!("A JWT whose audience is {audience}."));
            let scheme = OpenIdConnectSecurityScheme {
                open_id_connect_url: metadata_url(issuer),
                description,
            };
            schemes.push((format!("oidc-{name}"), SecurityScheme::OpenIdConnect(scheme), scopes));
        } else if let Some(domain) = provider.spiffe.as_ref().filter(|_| provider.issues_tokens()) {
            let description = format!("A JWT-SVID of {domain} whose audience is {audience}.");
            schemes.push((format!("spiffe-{name}"), http("Bearer", description), scopes));
        }
        if provider.client_ca.is_some() {
            let description = Some(format!("A client certificate from {name}."));
            schemes.push((
                format!("mtls-{name}"),
                SecurityScheme::MutualTls(MutualTlsSecurityScheme { description }),
                usual(),
            ));
        }
    }
    schemes
}
