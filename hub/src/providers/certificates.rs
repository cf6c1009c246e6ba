//! Client certificates. The handshake proves only that the client has the key. Whose certificate
//! it is gets decided here, for each request, so that a reload or an expiry counts at once.

use std::collections::HashSet;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::DateTime;
use lazaret_provenance::Hash;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, DistinguishedName, RootCertStore};
use url::Url;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{KeyUsage, SubjectAltName};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;

use super::{Confirmation, Lineage, Provider, Providers, Vouched, is_spiffe_id, more_telling};
use crate::config::{Config, ProviderConfig};
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

const MOST_INTERMEDIATES: usize = 8;

/// What a client sent in the handshake, its own certificate first.
#[derive(Debug, Clone)]
pub(crate) struct ClientChain(Arc<(CertificateDer<'static>, Vec<CertificateDer<'static>>)>);

#[derive(Debug)]
pub(super) struct Authority {
    /// One for each root, by the hash of its name and key, so that a chain's root is known.
    verifiers: Vec<(Hash, Arc<dyn ClientCertVerifier>)>,
    revoked: HashSet<Hash>,
}

impl ClientChain {
    pub(crate) fn of(certificates: &[CertificateDer<'static>]) -> Option<Self> {
        certificates.split_first().map(|(own, rest)| Self(Arc::new((own.clone(), rest.into()))))
    }

    /// What binds a token to it (RFC 8705).
    pub(crate) fn confirmation(&self) -> Confirmation {
        Confirmation::Certificate(URL_SAFE_NO_PAD.encode(digest(&SHA256, &self.0.0)))
    }
}

fn listed_as(issuer: &Name, serial: &SerialNumber) -> Hash {
    Hash::of(&[&issuer.to_der().unwrap_or_default(), serial.as_bytes()])
}

fn invalid(cause: impl std::fmt::Display) -> Refusal {
    Kind::Unauthenticated
        .refuse("invalid_certificate", format!("the client certificate is not valid: {cause}"))
}

fn revoked() -> Refusal {
    Kind::Unauthenticated.refuse("certificate_revoked", "the client certificate is revoked")
}

fn untrusted() -> Refusal {
    invalid("its issuer is not one that the hub trusts")
}

/// `None` if the certificate is not under this root at all.
fn explain(error: rustls::Error) -> Option<Refusal> {
    use CertificateError as E;
    let rustls::Error::InvalidCertificate(cause) = error else { return Some(invalid(error)) };
    Some(match cause {
        E::UnknownIssuer | E::BadSignature => return None,
        E::Revoked => revoked(),
        E::Expired | E::ExpiredContext { .. } => invalid("it or one of its issuers has expired"),
        E::NotValidYet | E::NotValidYetContext { .. } => invalid("its dates have not begun"),
        E::InvalidPurpose | E::InvalidPurposeContext { .. } => {
            invalid("its extended key usage leaves out client authentication")
        }
        E::UnknownRevocationStatus => invalid("the hub has no CRL from one of its issuers"),
        E::ExpiredRevocationList | E::ExpiredRevocationListContext { .. } => {
            invalid("the hub's CRL is out of date")
        }
        other => invalid(other),
    })
}

impl Authority {
    pub(super) fn load(
        config: &Config,
        name: &str,
        provider: &ProviderConfig,
    ) -> Result<Option<Self>> {
        let Some(path) = &provider.client_ca else { return Ok(None) };
        let mistake = |key, cause: &str| config.source.mistake(&["providers", name, key], cause);
        let pem =
            text::read(&config.resolve(path)).map_err(|e| mistake("client_ca", &e.message))?;
        let mut roots = RootCertStore::empty();
        let whole = CertificateDer::pem_slice_iter(pem.as_bytes())
            .all(|root| root.is_ok_and(|root| roots.add(root).is_ok()));
        if !whole || roots.is_empty() {
            return Err(mistake("client_ca", "the file must hold whole PEM certificates"));
        }

        let (mut lists, mut revoked) = (Vec::new(), HashSet::new());
        if let Some(path) = provider.crl.as_ref().map(|path| config.resolve(path)) {
            let bytes = crate::text::read_bytes(&path)
                .map_err(|e| mistake("crl", &Refusal::file(&path, e).message))?;
            let unreadable = || mistake("crl", "the file must hold CRLs in PEM, or one in DER");
            lists = match text::decode(bytes.clone()).filter(|text| text.contains("-----BEGIN")) {
                Some(pem) => CertificateRevocationListDer::pem_slice_iter(pem.as_bytes())
                    .collect::<Result<_, _>>()
                    .map_err(|_| unreadable())?,
                None => vec![bytes.into()],
            };
            if lists.is_empty() {
                return Err(unreadable());
            }
            for list in &lists {
                let list =
                    <CertificateList>::from_der(list).map_err(|_| unreadable())?.tbs_cert_list;
                let entries = list.revoked_certificates.iter().flatten();
                revoked.extend(entries.map(|entry| listed_as(&list.issuer, &entry.serial_number)));
            }
        }
        let crypto = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifiers = roots.roots.into_iter().map(|root| {
            let id = Hash::of(&[&root.subject, &root.subject_public_key_info]);
            let root = RootCertStore { roots: vec![root] }.into();
            let verifier = WebPkiClientVerifier::builder_with_provider(root, crypto.clone());
            let verifier =
                verifier.with_crls(lists.clone()).enforce_revocation_expiration().build();
            Ok((id, verifier.map_err(|error| mistake("crl", &error.to_string()))?))
        });
        Ok(Some(Self { verifiers: verifiers.collect::<Result<_>>()?, revoked }))
    }

    /// Whether a chain that passed under earlier files still counts under these.
    pub(super) fn check(&self, Lineage { root, certificates }: &Lineage) -> Result<()> {
        if self.verifiers.iter().all(|(id, _)| id != root) {
            return Err(untrusted());
        }
        if certificates.iter().any(|certificate| self.revoked.contains(certificate)) {
            return Err(revoked());
        }
        Ok(())
    }

    /// The chain's root. `None` if the certificate is not this authority's.
    fn verify(&self, ClientChain(chain): &ClientChain) -> Option<Result<Hash>> {
        let mut refusal = None;
        for (root, verifier) in &self.verifiers {
            match verifier.verify_client_cert(&chain.0, &chain.1, UnixTime::now()) {
                Ok(_) => return Some(Ok(*root)),
                Err(error) => refusal = refusal.or_else(|| explain(error)),
            }
        }
        refusal.map(Err)
    }
}

/// Its URIs and DNS names. The common name counts only without them, and is marked, since no name
/// constraint covers it.
fn names(certificate: &Certificate, trust_domain: Option<&str>) -> Result<Vec<String>> {
    let content = certificate.tbs_certificate();
    let alternatives = content.get_extension::<SubjectAltName>().map_err(invalid)?;
    let (mut uris, mut hosts) = (Vec::new(), Vec::new());
    for name in alternatives.into_iter().flat_map(|(_, names)| names.0) {
        match name {
            GeneralName::UniformResourceIdentifier(uri) => uris.push(uri.to_string()),
            GeneralName::DnsName(host) => hosts.push(host.to_string().to_ascii_lowercase()),
            _ => {}
        }
    }
    // Names of all kinds are compared as text, so one must not be able to pass as another.
    let is_host = |host: &String| !host.contains([':', '=']);
    if !hosts.iter().all(is_host) || uris.iter().any(|uri| Url::parse(uri).is_err()) {
        return Err(invalid("one of its URIs or DNS names is malformed"));
    }
    let usage = content.get_extension::<KeyUsage>().map_err(invalid)?;
    let issues = usage.is_some_and(|(_, usage)| usage.key_cert_sign() || usage.crl_sign());
    match (trust_domain, &uris[..]) {
        (Some(_), _) if issues => Err(invalid("an SVID's key may not sign certificates or CRLs")),
        (Some(domain), [id]) if is_spiffe_id(id, domain) => Ok(uris),
        (Some(domain), _) => Err(invalid(format!("its one URI must be a SPIFFE ID in {domain}"))),
        (None, []) if hosts.is_empty() => {
            let common = content.subject().common_name().map_err(invalid)?;
            Ok(vec![format!("CN={}", common.ok_or_else(|| invalid("it has no name"))?.value())])
        }
        (None, _) => Ok([uris, hosts].concat()),
    }
}

impl Provider {
    fn read_certificate(&self, chain: &ClientChain, root: Hash) -> Result<Vouched> {
        // All are remembered, or padding could hide an issuer from a later CRL.
        if chain.0.1.len() > MOST_INTERMEDIATES {
            return Err(invalid(format!("more than {MOST_INTERMEDIATES} others came with it")));
        }
        let read = |der: &CertificateDer<'_>| Certificate::from_der(der).map_err(invalid);
        let (own, above) =
            (read(&chain.0.0)?, chain.0.1.iter().map(read).collect::<Result<Vec<_>>>()?);
        let contents = [&own].into_iter().chain(&above).map(Certificate::tbs_certificate);
        let listed = contents.map(|content| listed_as(content.issuer(), content.serial_number()));
        let ends = own.tbs_certificate().validity().not_after.to_unix_duration();
        let names = names(&own, self.config.spiffe.as_deref())?;
        self.vouch(
            &names,
            Some(Lineage { root, certificates: listed.collect() }),
            DateTime::UNIX_EPOCH + ends,
            Some(chain.confirmation()),
        )
    }
}

impl Providers {
    /// The authorities to name to clients. None is asked for a certificate if there are none.
    pub(crate) fn client_authorities(&self) -> Vec<DistinguishedName> {
        let authorities = self.0.values().filter_map(|provider| provider.certificates.as_ref());
        let verifiers = authorities.flat_map(|authority| &authority.verifiers);
        verifiers.flat_map(|(_, verifier)| verifier.root_hint_subjects()).cloned().collect()
    }

    /// The first provider that accepts it counts.
    pub(crate) fn check_certificate(&self, chain: &ClientChain) -> Result<Vouched> {
        let mut refusal = None;
        for provider in self.0.values() {
            let Some(verdict) = provider.certificates.as_ref().and_then(|ca| ca.verify(chain))
            else {
                continue;
            };
            match verdict.and_then(|root| provider.read_certificate(chain, root)) {
                Ok(vouched) => return Ok(vouched),
                Err(next) => refusal = more_telling(refusal, next),
            }
        }
        Err(refusal.unwrap_or_else(untrusted))
    }
}
