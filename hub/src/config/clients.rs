//! The guarded clients through which the hub sends, each with the private addresses open to it.

use lazaret_net::PrivateDestination;

use super::{AgentConfig, Config};
use crate::refusal::Result;

impl Config {
    /// The guarded client for URLs that this file names.
    pub(crate) fn written_client(&self) -> Result<lazaret_net::Client> {
        if let Some(client) = self.written_client.get() {
            return Ok(client.clone());
        }
        let client = self.outbound_client(&self.allow_private)?;
        Ok(self.written_client.get_or_init(|| client).clone())
    }

    /// The guarded client for an agent's egress or `url`. A partner's addresses are untrusted,
    /// unless the operator has approved more.
    pub(crate) fn client_for(&self, agent: &AgentConfig) -> Result<lazaret_net::Client> {
        match &agent.submitted {
            Some(origin) => self.partners_client(origin.reaches_private),
            None => self.written_client(),
        }
    }

    pub(crate) fn partners_client(&self, reaches_private: bool) -> Result<lazaret_net::Client> {
        let granted = self.allow_private.iter().filter(|_| reaches_private);
        let open: Vec<_> = self.allow_private_untrusted.iter().chain(granted).cloned().collect();
        self.outbound_client(&open)
    }

    /// A new guarded client, with these private destinations open to it.
    pub(crate) fn outbound_client(
        &self,
        open: &[PrivateDestination],
    ) -> Result<lazaret_net::Client> {
        let mut builder = lazaret_net::Client::builder().allow_private(open.to_vec());
        if let Some(proxy) = &self.proxy {
            let proxy = proxy.clone().relative_to(&self.resolve("".as_ref()));
            proxy.check().map_err(|error| self.source.mistake(&["proxy"], error))?;
            builder = builder.proxy(proxy);
        }
        for path in &self.ca_files {
            let path = self.resolve(path);
            let mistake = |cause: String| {
                self.source.mistake(&["ca_files"], format!("{}: {cause}", path.display()))
            };
            let pem = crate::text::read_bytes(&path).map_err(|error| mistake(error.to_string()))?;
            builder = builder.add_roots(&pem).map_err(|error| mistake(error.to_string()))?;
        }
        Ok(builder.build())
    }
}
