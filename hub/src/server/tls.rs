//! A listener's TLS, from the operator's PEM files.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};
use tokio_rustls::TlsAcceptor;

use crate::config::{Config, Tls};
use crate::refusal::{Refusal, Result};
use crate::text;

/// The hub's certificate and key.
pub(super) struct Identity(CertifiedKey);

/// Asks for a client certificate, and checks only that the client has its key. Admission decides
/// whether to trust it, and can then say why not, where a failed handshake could say nothing.
#[derive(Debug)]
struct KeyPossession {
    authorities: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Identity {
    pub(super) fn read(config: &Config, table: &[&str], tls: &Tls) -> Result<Self> {
        let mistake = |key, cause: String| config.source.mistake(&[table, &[key]].concat(), cause);
        let read =
            |key, path| text::read(&config.resolve(path)).map_err(|e| mistake(key, e.message));
        let chain: Vec<_> =
            CertificateDer::pem_slice_iter(read("certificate", &tls.certificate)?.as_bytes())
                .collect::<Result<_, _>>()
                .ok()
                .filter(|chain: &Vec<_>| !chain.is_empty())
                .ok_or_else(|| {
                    mistake("certificate", "the file holds no whole PEM certificate".into())
                })?;
        let key = PrivateKeyDer::from_pem_slice(read("key", &tls.key)?.as_bytes())
            .map_err(|_| mistake("key", "the file holds no unencrypted PEM private key".into()))?;
        CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).map(Self).map_err(
            |error| mistake("key", format!("the key does not fit the certificate: {error}")),
        )
    }

    /// The key, as the hub's evidence names it.
    pub(super) fn key(&self) -> Result<String> {
        self.0.end_entity_cert().and_then(crate::mutual::wire::tls_key).map_err(Refusal::internal)
    }

    /// Clients are asked for a certificate from one of `authorities`, if there are any.
    pub(super) fn acceptor(self, authorities: Vec<DistinguishedName>) -> Result<TlsAcceptor> {
        let crypto = aws_lc_rs::default_provider();
        let clients =
            KeyPossession { authorities, algorithms: crypto.signature_verification_algorithms };
        let mut server = ServerConfig::builder_with_provider(crypto.into())
            .with_safe_default_protocol_versions()
            .map_err(Refusal::internal)?
            .with_client_cert_verifier(Arc::new(clients))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(self.0)));
        server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(server).into())
    }
}

impl ClientCertVerifier for KeyPossession {
    fn offer_client_auth(&self) -> bool {
        !self.authorities.is_empty()
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.authorities
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
