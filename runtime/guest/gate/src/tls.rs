//! TLS 1.3 between two Ed25519 keys (RFC 7250). There is no certificate, name, clock or resumption.

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureAlgorithm, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::PublicKey;

/// What comes before an Ed25519 key in its `SubjectPublicKeyInfo`.
const PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
const SCHEME: SignatureScheme = SignatureScheme::ED25519;

/// An Ed25519 key.
pub trait Key: Debug + Send + Sync {
    /// Its public half.
    fn public(&self) -> PublicKey;

    /// Its signature of `message`.
    fn sign(&self, message: &[u8]) -> Vec<u8>;
}

impl Key for ::aws_lc_rs::signature::Ed25519KeyPair {
    fn public(&self) -> PublicKey {
        let public = ::aws_lc_rs::signature::KeyPair::public_key(self);
        public.as_ref().try_into().unwrap_or_default()
    }

    fn sign(&self, message: &[u8]) -> Vec<u8> {
        Self::sign(self, message).as_ref().into()
    }
}

/// The hub's side, and the name to give it, which is neither sent nor checked.
pub fn connector(
    own: Arc<dyn Key>,
    gate: &PublicKey,
) -> io::Result<(TlsConnector, ServerName<'static>)> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned(Some(spki(gate)), provider)))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(shown(own))));
    config.resumption = Resumption::disabled();
    Ok((Arc::new(config).into(), std::net::IpAddr::from([0; 4]).into()))
}

/// The gate's side.
pub fn acceptor(own: Arc<dyn Key>, hub: &PublicKey) -> io::Result<TlsAcceptor> {
    accepting(own, Some(spki(hub)))
}

/// Accepts whoever proves some key. [`proven_key`] then says which.
pub fn acceptor_of_any(own: Arc<dyn Key>) -> io::Result<TlsAcceptor> {
    accepting(own, None)
}

/// The client's key, after a handshake with [`acceptor_of_any`].
pub fn proven_key(connection: &rustls::ServerConnection) -> Option<PublicKey> {
    connection.peer_certificates()?.first()?.strip_prefix(&PREFIX)?.try_into().ok()
}

fn accepting(own: Arc<dyn Key>, client: Option<Vec<u8>>) -> io::Result<TlsAcceptor> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(io::Error::other)?
        .with_client_cert_verifier(Arc::new(Pinned(client, provider)))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(shown(own))));
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

fn spki(key: &PublicKey) -> Vec<u8> {
    [PREFIX.as_slice(), key].concat()
}

fn shown(key: Arc<dyn Key>) -> Arc<CertifiedKey> {
    Arc::new(CertifiedKey::new(vec![spki(&key.public()).into()], Arc::new(Own(key))))
}

#[derive(Clone, Debug)]
struct Own(Arc<dyn Key>);

impl SigningKey for Own {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ED25519
    }
}

impl Signer for Own {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self.0.sign(message))
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}

/// Checks the peer's signature by the expected key, whichever key the peer shows. If none is
/// expected, by that one.
#[derive(Debug)]
struct Pinned(Option<Vec<u8>>, Arc<CryptoProvider>);

type Checked = Result<HandshakeSignatureValid, Error>;

impl Pinned {
    fn check(&self, message: &[u8], shown: &[u8], signature: &DigitallySignedStruct) -> Checked {
        let algorithms = &self.1.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(
            message,
            &self.0.as_deref().unwrap_or(shown).into(),
            signature,
            algorithms,
        )
    }
}

/// The methods that rustls's two verifiers have in common.
macro_rules! pinned {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Checked {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Checked {
            self.check(message, shown, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SCHEME]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    pinned!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Pinned {
    pinned!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use ::aws_lc_rs::signature::Ed25519KeyPair;

    use super::*;

    /// Shows one key and signs with another.
    #[derive(Debug)]
    struct Impostor(PublicKey, Arc<dyn Key>);

    impl Key for Impostor {
        fn public(&self) -> PublicKey {
            self.0
        }

        fn sign(&self, message: &[u8]) -> Vec<u8> {
            self.1.sign(message)
        }
    }

    #[tokio::test]
    async fn only_the_two_expected_keys_get_a_channel() {
        let [hub, gate, other] =
            [(); 3].map(|()| Arc::new(Ed25519KeyPair::generate().unwrap()) as Arc<dyn Key>);
        let meet = async |client: &Arc<dyn Key>, server: &Arc<dyn Key>| {
            let (a, b) = tokio::io::duplex(1 << 16);
            let (connector, name) = connector(client.clone(), &gate.public()).unwrap();
            let accepting = acceptor(server.clone(), &hub.public()).unwrap().accept(b);
            let (connected, accepted) = tokio::join!(connector.connect(name, a), accepting);
            (connected.is_ok(), accepted.is_ok())
        };
        let posing_as = |key: &Arc<dyn Key>| Arc::new(Impostor(key.public(), other.clone())) as _;
        assert_eq!(meet(&hub, &gate).await, (true, true));
        for stranger in [other.clone(), posing_as(&hub)] {
            assert!(!meet(&stranger, &gate).await.1);
        }
        for stranger in [other.clone(), posing_as(&gate)] {
            assert!(!meet(&hub, &stranger).await.0);
        }
    }
}
