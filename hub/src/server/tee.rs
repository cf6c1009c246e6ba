//! Prepares the hub's own evidence, or says why it cannot give any.

use super::tls::Identity;
use crate::config::Config;
use crate::mutual::{HubProver, Prover};
use crate::partner::Attester;
use crate::refusal::{Refusal, Result};

pub(super) async fn prover(config: &Config, tls: Option<&Identity>) -> Result<Option<HubProver>> {
    let Some(tee) = &config.tee else { return Ok(None) };
    let tls = tls.ok_or_else(|| {
        let message = "`tee` needs `tls`: the evidence is bound to the hub's own TLS key, and a \
                       proxy that ends TLS reads everything from outside the TEE";
        config.source.mistake(&["tee"], message)
    })?;
    let mistake = |refusal: Refusal| Refusal {
        code: refusal.code,
        ..config.source.mistake(&["tee"], refusal.message)
    };
    let collateral: Vec<_> = tee.collateral.iter().map(|path| config.resolve(path)).collect();
    let attester = Attester::new(tee.platform, &collateral).map_err(mistake)?;
    let prover = Prover::open(attester, tee.platform).await.map_err(mistake)?;
    Ok(Some(HubProver { prover, tls_key: tls.key()? }))
}
