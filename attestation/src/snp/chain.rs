//! Finds the path from a VCEK or VLEK, through AMD's intermediate, to a pinned root.

use std::sync::LazyLock;

use chrono::{DateTime, Utc};
use lazaret_attester::test_root;
use sev::certs::snp::builtin::{genoa, milan, turin};

use crate::{
    Code, Reason,
    memo::Memo,
    policy::Root,
    reason::require,
    x509::{Certificate, Crl},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Product {
    Milan,
    Genoa,
    Turin,
}

impl Product {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Milan => "Milan",
            Self::Genoa => "Genoa",
            Self::Turin => "Turin",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SigningKey {
    Vcek,
    Vlek,
}

impl SigningKey {
    fn certificate_name(self) -> &'static str {
        match self {
            Self::Vcek => "SEV-VCEK",
            Self::Vlek => "SEV-VLEK",
        }
    }
}

pub(crate) struct Anchor {
    pub(crate) root: Root,
    pub(crate) product: Product,
    pub(crate) certificate: Certificate,
    /// Stands in when the collateral has no intermediate, and is checked like any other.
    pub(crate) ask: Option<Certificate>,
}

/// The only roots there are. One that failed to parse would be absent, and so not trusted.
pub(crate) static ANCHORS: LazyLock<Vec<Anchor>> = LazyLock::new(|| {
    let from_pem = |text| Certificate::parse(pem::parse(text).ok()?.contents());
    let amd = |product, ark, ask| {
        Some(Anchor { root: Root::Amd, product, certificate: from_pem(ark)?, ask: from_pem(ask) })
    };
    let simulated = Certificate::parse(test_root::SNP).map(|certificate| Anchor {
        root: Root::Simulated,
        product: Product::Milan,
        certificate,
        ask: None,
    });
    let anchors = [
        amd(Product::Milan, milan::ARK, milan::ASK),
        amd(Product::Genoa, genoa::ARK, genoa::ASK),
        amd(Product::Turin, turin::ARK, turin::ASK),
        simulated,
    ];
    anchors.into_iter().flatten().collect()
});

/// Three certificates, each signed by the next.
pub(super) struct Chain<'a> {
    pub(super) leaf: &'a Certificate,
    intermediate: &'a Certificate,
    anchor: &'static Anchor,
}

impl<'a> Chain<'a> {
    /// `signed_report` chooses, where there are certificates for several chips or TCBs.
    pub(super) fn build(
        certificates: &'a [Certificate],
        key: SigningKey,
        signed_report: impl Fn(&Certificate) -> bool,
    ) -> Result<Self, Reason> {
        let (mut leaves, mut intermediates) = (Vec::new(), Vec::new());
        for certificate in certificates {
            if certificate.is_self_issued() {
                check_pinned(certificate)?;
            } else if is_leaf(certificate) {
                leaves.push(certificate);
            } else {
                intermediates.push(certificate);
            }
        }
        if leaves.len() > 1 {
            leaves.sort_by_cached_key(|leaf| !signed_report(leaf));
        }
        let leaf = *leaves.first().ok_or_else(|| {
            let name = key.certificate_name();
            Reason::new(Code::CollateralMissing, format!("the report needs its {name} certificate"))
        })?;

        let issuer = leaf.issuer_name();
        if intermediates.is_empty() {
            let built_in = ANCHORS.iter().filter_map(|anchor| anchor.ask.as_ref());
            intermediates.extend(built_in.filter(|ask| ask.name() == issuer));
            require!(
                !intermediates.is_empty(),
                CollateralMissing,
                "the chain needs the intermediate certificate {issuer:?}"
            );
        }
        let mut chain = None;
        for intermediate in intermediates {
            let anchor = ANCHORS.iter().find(|anchor| issued(&anchor.certificate, intermediate));
            let anchor = anchor.ok_or_else(|| {
                let message = format!("no pinned root signed {:?}", intermediate.name());
                Reason::new(Code::ChainSignature, message)
            })?;
            if chain.is_none() && issued(intermediate, leaf) {
                chain = Some(Self { leaf, intermediate, anchor });
            }
        }
        chain.ok_or_else(|| {
            let name = leaf.name();
            let message =
                format!("no CA among the certificates signed {name:?}, whose issuer is {issuer:?}");
            Reason::new(Code::ChainSignature, message)
        })
    }

    pub(super) fn root(&self) -> Root {
        self.anchor.root
    }

    pub(super) fn product(&self) -> Product {
        self.anchor.product
    }

    /// A VCEK comes from the product's ASK and a VLEK from its ASVK.
    pub(super) fn check_kind(&self, key: SigningKey) -> Result<(), Reason> {
        let issuer = match key {
            SigningKey::Vcek => format!("SEV-{}", self.product().name()),
            SigningKey::Vlek => format!("SEV-VLEK-{}", self.product().name()),
        };
        require!(
            self.leaf.name() == key.certificate_name() && self.intermediate.name() == issuer,
            SigningKey,
            "the report needs {:?} from {issuer:?}, and the chain has {:?} from {:?}",
            key.certificate_name(),
            self.leaf.name(),
            self.intermediate.name()
        );
        Ok(())
    }

    pub(super) fn check_dates(&self, at: DateTime<Utc>) -> Result<(), Reason> {
        let chain = [self.leaf, self.intermediate, &self.anchor.certificate];
        chain.into_iter().try_for_each(|certificate| certificate.check_dates(at))
    }

    /// AMD revokes only intermediates: every VCEK has serial number 0.
    pub(super) fn check_crl(&self, crl: &Crl, at: DateTime<Utc>) -> Result<(), Reason> {
        let root = &self.anchor.certificate;
        require!(
            root.issued_crl(crl),
            CrlSignature,
            "the CRL of {:?} is not signed by the chain's root {:?}",
            crl.issuer_name(),
            root.name()
        );
        require!(
            !crl.lists(self.intermediate),
            CertificateRevoked,
            "the certificate {:?} is on its root's CRL",
            self.intermediate.name()
        );
        crl.check_dates(Code::CrlExpired, at)
    }
}

/// Whether it is named as a VCEK or a VLEK.
pub(crate) fn is_leaf(certificate: &Certificate) -> bool {
    matches!(certificate.name().as_str(), "SEV-VCEK" | "SEV-VLEK")
}

/// A chip sends the same chain every time, and its RSA signatures cost as much as the report's.
fn issued(issuer: &Certificate, subject: &Certificate) -> bool {
    static VERIFIED: Memo<()> = Memo::new(4096, 16 << 10);
    let verify = || issuer.issued(subject).then_some(()).ok_or(());
    VERIFIED.get_or(&[issuer.der(), subject.der()], verify).is_ok()
}

/// A root in the collateral is never used, but whoever gave an unknown one should hear why.
fn check_pinned(root: &Certificate) -> Result<(), Reason> {
    require!(
        ANCHORS.iter().any(|anchor| anchor.certificate.der() == root.der()),
        UntrustedRoot,
        "the collateral holds a root named {:?} that is none of AMD's pinned roots",
        root.name()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::digest::{SHA256, digest};

    use super::*;

    /// The roots come from `sev`, and a new version of it must not change them unnoticed.
    #[test]
    fn amd_roots_have_their_known_fingerprints() {
        let found: Vec<_> = ANCHORS
            .iter()
            .filter(|anchor| anchor.root == Root::Amd)
            .map(|anchor| {
                let fingerprint = hex::encode(digest(&SHA256, anchor.certificate.der()));
                format!("{} {fingerprint}", anchor.product.name())
            })
            .collect();
        assert_eq!(
            found,
            [
                "Milan 69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
                "Genoa 4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
                "Turin 1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
            ]
        );
    }
}
