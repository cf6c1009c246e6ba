//! Holds a hub to a policy. Every connection must present one TLS key, and the hub's evidence must
//! be bound to that key.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use lazaret_attestation::{Appraisal, Policy, Role};
use lazaret_identity::{Did, json};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::{DEADLINE, reply};
use crate::mutual::wire::{self, Challenge, EVIDENCE_PATH, HubProof, LARGEST_PROOF};
use crate::mutual::{self, Bound, Renewed};
use crate::refusal::{Kind, Refusal, Result};

/// What a partner demands of a hub.
#[derive(Debug)]
pub(crate) struct HubPolicy {
    pub(crate) policy: Policy,
    /// How long one proof is believed.
    pub(crate) lifetime: Duration,
}

#[derive(Debug)]
pub(super) struct Pinned {
    policy: Policy,
    verifier: Arc<OneKey>,
    proof: Renewed<Appraisal>,
}

/// The usual checks of a certificate, and then that its key is the first one seen.
#[derive(Debug)]
struct OneKey {
    usual: Arc<dyn ServerCertVerifier>,
    key: OnceLock<String>,
}

fn unusable(cause: impl std::fmt::Display) -> Refusal {
    Kind::Usage.refuse("unusable_roots", format!("the trusted CAs cannot be used: {cause}"))
}

impl Pinned {
    /// `ca` is PEM that replaces the system's roots.
    pub(super) fn new(demand: HubPolicy, ca: Option<&str>) -> Result<Self> {
        let crypto = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let usual: Arc<dyn ServerCertVerifier> = match ca {
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                for root in CertificateDer::pem_slice_iter(pem.as_bytes()) {
                    roots.add(root.map_err(unusable)?).map_err(unusable)?;
                }
                let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto);
                builder.build().map_err(unusable)?
            }
            None => Arc::new(rustls_platform_verifier::Verifier::new(crypto).map_err(unusable)?),
        };
        let verifier = Arc::new(OneKey { usual, key: OnceLock::new() });
        Ok(Self { policy: demand.policy, verifier, proof: Renewed::new(demand.lifetime) })
    }

    pub(super) fn tls(&self) -> Result<ClientConfig> {
        let crypto = rustls::crypto::aws_lc_rs::default_provider();
        let mut tls = ClientConfig::builder_with_provider(crypto.into())
            .with_safe_default_protocol_versions()
            .map_err(Refusal::internal)?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier.clone())
            .with_no_client_auth();
        // A resumed session shows no certificate.
        tls.resumption = Resumption::disabled();
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(tls)
    }

    /// The hub's current proof. `http` must have been built on [`Self::tls`].
    pub(super) async fn check(
        &self,
        http: &reqwest::Client,
        url: &str,
        hub: &Did,
    ) -> Result<Appraisal> {
        Ok(self.proof.get(self.challenge(http, url, hub)).await?.0)
    }

    async fn challenge(&self, http: &reqwest::Client, url: &str, hub: &Did) -> Result<Appraisal> {
        let nonce = mutual::new_nonce()?;
        let request = http
            .post(format!("{url}{EVIDENCE_PATH}"))
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(serde_json::json!(Challenge { nonce: nonce.clone() }).to_string())
            .timeout(DEADLINE);
        let outage = |refusal| Refusal { kind: Kind::Busy, ..refusal };
        let response = request.send().await.map_err(reply::unreachable).map_err(outage)?;
        let busy = response.status().is_server_error();
        let response = reply::successful(response).await;
        let response = if busy { response.map_err(outage) } else { response }?;
        let HubProof { evidence } = json::parse(&reply::at_most(LARGEST_PROOF, response).await?)
            .map_err(reply::unreadable)?;

        let key =
            self.verifier.key.get().ok_or_else(|| reply::unreadable("it came without TLS"))?;
        let (hub, subject, key) = (hub.to_string(), hub.to_string(), key.clone());
        let bound = Bound { role: Role::Hub, hub, nonce, subject, key };
        let outcome = mutual::appraise(evidence, bound, self.policy.clone()).await?;
        let appraisal = outcome.map_err(|rejection| {
            let codes = rejection.codes();
            let hint = match codes.contains(&"binding_mismatch") {
                true => "; something other than the hub may be ending TLS",
                false => "",
            };
            let message = format!("the hub's evidence was rejected: {rejection}{hint}");
            Kind::Failed.refuse(codes.first().copied().unwrap_or("evidence_rejected"), message)
        })?;
        let (platform, simulated) = (appraisal.platform().as_str(), appraisal.simulated());
        tracing::info!(platform, simulated, "the hub attested");
        appraisal.warnings().iter().for_each(|warning| tracing::warn!("the hub: {warning}"));
        Ok(appraisal)
    }
}

impl ServerCertVerifier for OneKey {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verified = self.usual.verify_server_cert(leaf, chain, name, ocsp, now)?;
        let key = wire::tls_key(leaf)?;
        if *self.key.get_or_init(|| key.clone()) != key {
            let message = "the hub's TLS key has changed; start again to check the new one";
            return Err(rustls::Error::General(message.into()));
        }
        Ok(verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
