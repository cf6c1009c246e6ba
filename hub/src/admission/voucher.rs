//! An admission on its way to the replica that has its task. It travels only between replicas, each of
//! which has proved the cluster's key, and the second holds it to its own terms and configuration.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use lazaret_provenance::Kept;
use serde::{Deserialize, Serialize};

use super::attestation::Attested;
use super::basis::Grant;
use super::behalf::Behalf;
use super::identity::Identified;
use super::{Admission, Admitted, Hearing, Pass};
use crate::agents::Site;
use crate::refusal::{Kind, Result};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Voucher {
    agent: String,
    pass: Pass,
    /// Those that its credential and its token both name.
    agents: Vec<String>,
    /// When its credential or token runs out.
    expires: Option<DateTime<Utc>>,
    attested: Option<Attested>,
    behalf: Option<Arc<Behalf>>,
    /// What its entry in the log names, all of which has been stored.
    kept: Kept,
    signed_head: Option<Arc<str>>,
    trace: Option<crate::telemetry::trace::Context>,
}

impl Admitted {
    /// `kept` is what [`Admitted::keeping`] has come to, if the operation is to be logged.
    pub(crate) fn voucher(&self, kept: Kept) -> Voucher {
        Voucher {
            agent: self.agent().name.clone(),
            pass: self.pass(),
            agents: self.who().map(|who| who.terms.agents.clone()).unwrap_or_default(),
            expires: self.who().map(|who| who.terms.expires),
            attested: self.attested().cloned(),
            behalf: self.behalf().cloned().map(Arc::new),
            signed_head: self.who().and_then(|who| who.signed_head.clone()),
            kept,
            trace: self.trace(),
        }
    }
}

impl Admission {
    pub(crate) async fn honour(
        self: &Arc<Self>,
        site: &Site,
        voucher: Voucher,
    ) -> Result<Admitted> {
        let Voucher { agent, pass, agents, expires, attested, behalf, kept, signed_head, trace } =
            voucher;
        let (agent, mut changes) = (site.agent(&agent)?.clone(), self.changes());
        changes.mark_changed();
        self.store.current().await?;
        let admitted = match pass.basis.zip(expires) {
            None => Admitted::anonymous(agent, changes),
            Some((basis, expires)) => {
                let mut terms = self.standing(&basis)?;
                terms.agents.retain(|name| agents.contains(name));
                terms.expires = terms.expires.min(expires);
                let grant = Arc::new(Grant { basis, agents: None, expires, keeping: kept.into() });
                let who = Identified { signed_head, ..Identified::of(grant, terms) };
                Admitted::identified(agent, who, attested, self.clone(), changes)
            }
        };
        let terms = admitted.who().map(|who| &who.terms);
        if admitted.pass().hearing(&site.config, &admitted.agent().name, terms)?
            != Hearing::Everything
        {
            let message = "the replica that has this demands other attestation; attest again";
            return Err(Kind::Unauthenticated.refuse("attestation_required", message));
        }
        Ok(admitted.at(&site.url, behalf).traced(trace).forwarded())
    }
}
