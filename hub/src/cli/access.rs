//! The options with which a partner's commands reach a hub, and prove who and what is calling.

use std::path::PathBuf;

use clap::Args;
use url::Url;

use super::output::note;
use crate::config::Span;
use crate::partner::{Attester, HubPolicy, Identity, Platform, Session};
use crate::refusal::Result;

#[derive(Debug, Args)]
pub(super) struct Access {
    /// The private key from `lazaret id new`
    #[arg(long, value_name = "FILE", requires = "credential")]
    pub(super) key: Option<PathBuf>,
    /// The credential from the hub's operator or from your issuer
    #[arg(long, value_name = "FILE", requires = "key")]
    credential: Option<PathBuf>,
    /// The key's name in the document of a did:web or did:wba [default: key-1]
    #[arg(long, value_name = "NAME", requires = "key")]
    key_id: Option<String>,
    /// Trust only the certificate authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Send nothing until the hub's own evidence satisfies the attestation policy in this file
    #[arg(long, value_name = "FILE")]
    hub_policy: Option<PathBuf>,
    /// How long the hub's proof is believed. It is asked for another after half of that
    #[arg(long, value_name = "TIME", default_value = "10m", requires = "hub_policy")]
    hub_proof_lifetime: Span,
}

impl Access {
    pub(super) async fn open(&self, hub: &Url) -> Result<Session> {
        let files = self.key.as_ref().zip(self.credential.as_ref());
        let identity = files
            .map(|(key, credential)| Identity::read(key, credential, self.key_id.as_deref()))
            .transpose()?;
        let policy = self.hub_policy.as_deref().map(super::attest::read_policy).transpose()?;
        let demand = policy.map(|policy| HubPolicy { policy, lifetime: self.hub_proof_lifetime.0 });
        let session = Session::open(hub, identity, self.ca.as_deref(), demand).await?;
        if let Some(proof) = session.hub_proof().await? {
            let caveat = if proof.simulated() { " (simulated: it proves nothing)" } else { "" };
            note(format!("the hub runs on {}{caveat}", proof.platform()));
        }
        Ok(session)
    }
}

#[derive(Debug, Args)]
pub(super) struct Attestation {
    /// Prove to the hub what this machine runs
    #[arg(long, value_name = "PLATFORM", requires = "key")]
    pub(super) attest: Option<Platform>,
    /// A vendor's certificate, CRL or TDX collateral, to send with the evidence
    #[arg(long, value_name = "FILE", requires = "attest")]
    collateral: Vec<PathBuf>,
}

impl Attestation {
    pub(super) fn attester(&self) -> Result<Option<Attester>> {
        self.attest.map(|platform| Attester::new(platform, &self.collateral)).transpose()
    }
}

/// The hub's URL and the agent's name.
pub(super) fn split(agent_url: &Url) -> Option<(Url, String)> {
    let path =
        agent_url.path().trim_end_matches("/.well-known/agent-card.json").trim_end_matches('/');
    let (prefix, name) = path.rsplit_once("/agents/").filter(|(_, name)| !name.contains('/'))?;
    Some((agent_url.join(&format!("{prefix}/")).ok()?, name.into()))
}
