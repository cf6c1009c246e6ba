//! A platform without a TEE, which makes real SEV-SNP and TDX formats under a test root.
//!
//! Every key here is fixed and public, so anyone can make this evidence with any claim in it. It
//! exercises the exchange and the verifier, and a policy trusts it only by naming `simulated`.

pub mod gpu;
mod gpu_ocsp;
mod gpu_pki;
mod gpu_rim;
mod pki;
mod snp;
mod tdx;

use chrono::{DateTime, Utc};

use crate::{Error, Evidence, Kind};

/// The default SEV-SNP measurement, in hex: the SHA-384 of `lazaret simulated snp`.
pub const SNP_MEASUREMENT: &str = "081bb27ae6800aaa97b9aa83512c90df910984ca1d6b6918955153e6a74a77652be56db80915c6f28a94b57978ed91d9";

/// The default MRTD, in hex: the SHA-384 of `lazaret simulated mrtd`.
pub const TDX_MRTD: &str = "fac06051a17c9c8c864f3959827d5348360cd7f025d97e6a82292c5706920803ffe5aa40c3e6d7c31580cbcf1b3bdef9";

/// The default RTMR0 to RTMR3, in hex: the SHA-384 of `lazaret simulated rtmr0` and so on.
pub const TDX_RTMRS: [&str; 4] = [
    "e248d5a149ffc347462ebf308ac39b21c46f3f3e081b22d8b75b9775e68092075edfa1da5bbe5c62b32d3f28d3940092",
    "4d8f439570002d1db43ab434b64f5744ee1e20d0248a1e7abbc871e37bdc2db9c42c133bd0a07bd973c5d742d1b5d6be",
    "e550bbb489e8cbe90aa0b1fee107edd695ddab04aac4c09cd7d027cf8bc8e4b5263d4211b4d48603bd146438719672ad",
    "250dd8d3d6520a2a4c5b72705c1752caa8bb4758ded977ec26bbbd75046e3cd8dce095c64171f070aa30d12349df20be",
];

/// A defect to build into the evidence, to test that a verifier refuses it. One that the
/// platform's format cannot have changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The host may debug the guest.
    Debug,
    /// The chain ends in a root that has the test root's name and another key.
    ForeignRoot,
    /// The VCEK, VLEK or PCK certificate has expired.
    CertificateExpired,
    /// That certificate is not signed by its issuer.
    CertificateForged,
    /// TDX: the PCK certificate is on its issuer's CRL.
    CertificateRevoked,
    /// The intermediate certificate has expired.
    IntermediateExpired,
    /// The intermediate certificate is not signed by the root.
    IntermediateForged,
    /// The intermediate certificate is not marked as a CA.
    IntermediateNotCa,
    /// SEV-SNP: the intermediate's key usage does not include signing certificates.
    IntermediateMayNotCertify,
    /// The intermediate certificate has a critical extension that no verifier knows.
    IntermediateUnknownExtension,
    /// The intermediate certificate is on the root's CRL.
    IntermediateRevoked,
    /// SEV-SNP: the intermediate is the one for the other kind of signing key.
    IntermediateOfOtherKind,
    /// The CRLs have expired.
    CrlExpired,
    /// The CRLs are dated in the future.
    CrlNotYetValid,
    /// The intermediate's CRL (TDX) or the root's (SEV-SNP) is not signed by its issuer.
    CrlForged,
    /// SEV-SNP: no CRL is sent.
    CrlMissing,
    /// SEV-SNP: the certificate names another product than its root is for.
    OtherProduct,
    /// SEV-SNP: the certificate lacks one of its TCB extensions.
    TcbExtensionMissing,
    /// TDX: the TCB info has expired.
    TcbInfoExpired,
    /// TDX: the TCB info is for another FMSPC.
    OtherFmspc,
    /// TDX: the TCB info is for another PCE id.
    OtherPceId,
    /// TDX: the QE identity has expired.
    QeIdentityExpired,
    /// TDX: the quoting enclave is not the one that the QE identity describes.
    OtherQe,
    /// TDX: the quoting enclave is out of date.
    QeOutOfDate,
    /// TDX: the quoting enclave vouches for another attestation key.
    OtherAttestationKey,
    /// TDX: a service TD is bound to the guest, in a version 5 quote.
    ServiceTd,
    /// TDX: the TCB info is the one for SGX.
    SgxTcbInfo,
    /// TDX: the QE identity is the one for SGX's quoting enclave.
    SgxQeIdentity,
    /// TDX: the QE identity is of an older edition than the TCB info.
    QeIdentityOlder,
    /// TDX: the quoting enclave has another product id.
    QeOtherProduct,
    /// TDX: the quoting enclave can be debugged.
    QeDebug,
    /// TDX: the quoting enclave has an attribute that its identity does not.
    QeOtherAttributes,
    /// TDX: the quoting enclave has another MISCSELECT.
    QeOtherMiscselect,
    /// TDX: the certificate that signs Intel's documents is not signed by the root.
    TcbSignerForged,
    /// TDX: the TCB info requires a higher last SGX component.
    SgxComponentBehind,
    /// TDX: the TCB info requires a higher PCE SVN.
    PceBehind,
}

/// A simulated machine. As made, its evidence passes every check but trust in its root.
#[derive(Clone, Debug)]
#[must_use]
pub struct Platform {
    kind: Kind,
    measurement: Option<[u8; 48]>,
    tcb_status: String,
    advisories: Vec<String>,
    vlek_provider: Option<String>,
    faults: Vec<Fault>,
    patches: Vec<(usize, Vec<u8>)>,
}

impl Platform {
    /// An AMD Milan machine that makes version 3 reports at VMPL 0, signed by a VCEK.
    pub fn snp() -> Self {
        Self::new(Kind::SevSnp)
    }

    /// An Intel machine that makes version 4 quotes and is `UpToDate`.
    pub fn tdx() -> Self {
        Self::new(Kind::Tdx)
    }

    fn new(kind: Kind) -> Self {
        Self {
            kind,
            measurement: None,
            tcb_status: "UpToDate".to_owned(),
            advisories: Vec::new(),
            vlek_provider: None,
            faults: Vec::new(),
            patches: Vec::new(),
        }
    }

    /// Reports this launch measurement or MRTD instead of the default.
    pub fn measurement(mut self, measurement: [u8; 48]) -> Self {
        self.measurement = Some(measurement);
        self
    }

    /// TDX: has the TCB info give this status, in Intel's spelling, such as `OutOfDate`.
    pub fn tcb_status(mut self, status: &str) -> Self {
        self.tcb_status = status.to_owned();
        self
    }

    /// TDX: has the TCB info list this advisory for the platform's level.
    pub fn advisory(mut self, id: &str) -> Self {
        self.advisories.push(id.to_owned());
        self
    }

    /// SEV-SNP: signs with a VLEK that was issued to this cloud provider.
    pub fn vlek(mut self, provider: &str) -> Self {
        self.vlek_provider = Some(provider.to_owned());
        self
    }

    /// Builds in a defect.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// Overwrites bytes of the report or quote before it is signed, to set any other field.
    pub fn patch(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.patches.push((offset, bytes.to_vec()));
        self
    }

    /// Signs `report_data`, and sends along all the collateral that a verifier needs. That is
    /// valid from a day before `now`: certificates for a year, the rest for 30 days.
    pub fn evidence(&self, report_data: [u8; 64], now: DateTime<Utc>) -> Result<Evidence, Error> {
        let evidence = match self.kind {
            Kind::SevSnp => snp::evidence(self, &report_data, now),
            Kind::Tdx => tdx::evidence(self, &report_data, now),
            kind => Err(Failure(format!("{kind} is not simulated"))),
        };
        evidence.map_err(|Failure(cause)| Error::Simulation(cause))
    }

    fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    fn measurement_or(&self, default: &str) -> Made<Vec<u8>> {
        Ok(self.measurement.map_or_else(|| hex::decode(default), |bytes| Ok(bytes.to_vec()))?)
    }

    fn apply_patches(&self, signed: &mut [u8]) -> Made<()> {
        self.patches.iter().try_for_each(|(offset, bytes)| put(signed, *offset, bytes))
    }
}

/// Any step's error, as text: a caller can do nothing different about any of them.
struct Failure(String);

impl<E: std::fmt::Display> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

type Made<T> = Result<T, Failure>;

/// Sets a field of a fixed-layout structure.
fn put(structure: &mut [u8], offset: usize, bytes: &[u8]) -> Made<()> {
    let field = structure.get_mut(offset..).and_then(|rest| rest.get_mut(..bytes.len()));
    field
        .ok_or_else(|| format!("offset {offset} is outside the signed bytes"))?
        .copy_from_slice(bytes);
    Ok(())
}
