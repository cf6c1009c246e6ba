//! The roots that servers are verified against: the system's, plus the operator's.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::ConfigError;

pub(crate) fn add_pem(roots: &mut RootCertStore, pem: &[u8]) -> Result<(), ConfigError> {
    let before = roots.len();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        let certificate = certificate.map_err(|e| ConfigError(format!("invalid PEM: {e}")))?;
        roots.add(certificate).map_err(|e| ConfigError(format!("invalid CA certificate: {e}")))?;
    }
    if roots.len() == before {
        return Err(ConfigError("no PEM block of type CERTIFICATE was found".into()));
    }
    Ok(())
}

/// Reads the system's roots, which blocks. A missing or partly unreadable bundle is no error: it
/// only narrows what is trusted.
pub(crate) fn load(mut roots: RootCertStore) -> Result<ClientConfig, rustls::Error> {
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}
