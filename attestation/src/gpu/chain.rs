//! Orders certificates into a chain, and checks it against the pinned roots.

use aws_lc_rs::{
    digest::{SHA256, digest},
    signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey},
};
use chrono::{DateTime, Utc};
use lazaret_attester::gpu::{TEST_DEVICE_ROOT, TEST_RIM_ROOT};

use crate::{Code, Reason, reason::require, x509::Certificate};

/// The SHA-256 of "NVIDIA Device Identity CA".
const DEVICE_ROOT: &str = "102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48";
/// The SHA-256 of "NVIDIA CoRIM signing Root CA".
const RIM_ROOT: &str = "12977b5115acb0381179279fffeb5a8c4d264971ebb32298023a465fa41df5d1";

const MAX_CERTIFICATES: usize = 8;

/// What a root vouches for. Neither stands in for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Device,
    Rim,
}

/// A pinned root's purpose, and whether it is the simulated one.
pub(super) fn pinned(certificate: &Certificate) -> Option<(Purpose, bool)> {
    let der = certificate.der();
    match hex::encode(digest(&SHA256, der)).as_str() {
        DEVICE_ROOT => Some((Purpose::Device, false)),
        RIM_ROOT => Some((Purpose::Rim, false)),
        _ if der == TEST_DEVICE_ROOT => Some((Purpose::Device, true)),
        _ if der == TEST_RIM_ROOT => Some((Purpose::Rim, true)),
        _ => None,
    }
}

/// Certificates that are each signed by the next, up to a pinned root. Dates are checked apart.
#[derive(Clone)]
pub(super) struct Chain {
    pub(super) leaf: Certificate,
    pub(super) issuers: Vec<Certificate>,
    pub(super) simulated: bool,
}

impl Chain {
    /// Takes certificates in any order, with repeats. One that belongs nowhere is refused.
    pub(super) fn build(given: &[Certificate], purpose: Purpose) -> Result<Self, Reason> {
        let mut rest: Vec<_> = given.iter().collect();
        rest.sort_by_key(|certificate| certificate.der());
        rest.dedup_by_key(|certificate| certificate.der());
        require!(
            rest.len() <= MAX_CERTIFICATES,
            CollateralUnrecognized,
            "a chain has {} certificates; the limit is {MAX_CERTIFICATES}",
            rest.len()
        );
        let is_lowest = |candidate: &&Certificate| {
            !rest.iter().any(|subject| candidate.is_named_as_issuer_of(subject))
        };
        let leaf = rest.iter().copied().filter(is_lowest).min_by_key(|it| it.is_ca()).ok_or_else(
            || Reason::new(Code::CollateralMissing, "the signer's certificate chain was not given"),
        )?;

        let mut issuers = Vec::new();
        let mut top = leaf;
        while !top.is_self_issued() {
            rest.retain(|certificate| certificate.der() != top.der());
            let issuer = rest.iter().copied().find(|issuer| issuer.is_named_as_issuer_of(top));
            let issuer = issuer.ok_or_else(|| {
                let missing = format!("the certificate of {:?} was not given", top.issuer_name());
                Reason::new(Code::CollateralMissing, missing)
            })?;
            check_link(top, issuer, issuers.len())?;
            issuers.push(issuer.clone());
            top = issuer;
        }
        let simulated = check_root(top, purpose)?;
        require!(
            rest.into_iter().all(|certificate| pinned(certificate).is_some()),
            CollateralMismatch,
            "a certificate was given that is no part of the chain of {:?}",
            leaf.name()
        );
        Ok(Self { leaf: leaf.clone(), issuers, simulated })
    }

    pub(super) fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        [&self.leaf].into_iter().chain(&self.issuers)
    }

    /// Each certificate but the root, with its issuer.
    pub(super) fn links(&self) -> impl Iterator<Item = (&Certificate, &Certificate)> {
        self.certificates().zip(&self.issuers)
    }

    pub(super) fn check_dates(&self, at: DateTime<Utc>) -> Result<(), Reason> {
        self.certificates().try_for_each(|certificate| certificate.check_dates(at))
    }

    /// Whether the leaf may sign, and made this signature: ECDSA P-384, big-endian R and S.
    pub(super) fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, self.leaf.public_key());
        !self.leaf.is_ca() && self.leaf.may_sign_data() && key.verify(message, signature).is_ok()
    }
}

fn check_link(subject: &Certificate, issuer: &Certificate, cas_below: usize) -> Result<(), Reason> {
    require!(
        cas_below <= issuer.path_limit() && issuer.issued_p384(subject),
        ChainSignature,
        "the certificate {:?} is not validly issued by {:?}",
        subject.name(),
        issuer.name()
    );
    Ok(())
}

fn check_root(root: &Certificate, purpose: Purpose) -> Result<bool, Reason> {
    match pinned(root) {
        Some((found, simulated)) if found == purpose => Ok(simulated),
        _ => Err(Reason::new(
            Code::UntrustedRoot,
            format!("the chain ends in a root, {:?}, that is not pinned for this use", root.name()),
        )),
    }
}
