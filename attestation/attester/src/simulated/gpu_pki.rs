//! The certificates of simulated GPUs and of their manifests: ECDSA P-384 with SHA-384 throughout.

use chrono::{DateTime, Utc};
use der::{
    Encode, Tag,
    asn1::{BitStringRef, UintRef},
};

use super::{
    Made,
    gpu::{Fault, Gpu},
    pki::{
        Der, Party, Period, basic_constraints, distinguished_name, explicit, extension, oid,
        sequence, tagged, time,
    },
};
use crate::gpu::{TEST_DEVICE_ROOT, TEST_RIM_ROOT};

const DEVICE_ROOT: &str = "Simulated GPU Device Root";
const RIM_ROOT: &str = "Simulated GPU RIM Root";

/// Serial numbers, by which the OCSP responder knows whom it is asked about.
pub(super) const RIM_SIGNER_SERIAL: u32 = 20;
pub(super) const FIRST_CHIP_SERIAL: u32 = 1000;

/// A name and key, and what its certificate says.
pub(super) struct Member {
    name: String,
    key: Party,
    pub(super) serial: u32,
    pub(super) extensions: Vec<Der>,
    pub(super) expired: bool,
    pub(super) forged: bool,
}

impl Member {
    pub(super) fn new(name: &str, serial: u32, is_ca: bool) -> Made<Self> {
        Ok(Self {
            name: name.to_owned(),
            key: Party::p384(name)?,
            serial,
            extensions: vec![basic_constraints(is_ca)?],
            expired: false,
            forged: false,
        })
    }

    pub(super) fn public_key(&self) -> Made<Vec<u8>> {
        Ok([vec![0x04], self.key.coordinates()?].concat())
    }

    pub(super) fn name(&self) -> Made<Der> {
        distinguished_name(&self.name)
    }

    pub(super) fn certify(&self, subject: &Self, now: DateTime<Utc>) -> Made<Der> {
        let period = Period::certificate(now, subject.expired)?;
        let body = sequence(&[
            explicit(0, &2u8.to_der()?)?,
            subject.serial.to_der()?,
            algorithm()?,
            self.name()?,
            sequence(&[time(period.from)?, time(period.until)?])?,
            subject.name()?,
            subject.key_info()?,
            explicit(3, &sequence(&subject.extensions)?)?,
        ])?;
        sequence(&self.seal(body, subject.forged)?)
    }

    /// The body, the algorithm and the signature.
    pub(super) fn seal(&self, body: Der, forged: bool) -> Made<[Der; 3]> {
        let fixed = self.key.sign_fixed(if forged { b"other" } else { &body })?;
        let numbers = fixed.chunks(48).map(|half| Ok(UintRef::new(half)?.to_der()?));
        let signature = sequence(&numbers.collect::<Made<Vec<_>>>()?)?;
        Ok([body, algorithm()?, BitStringRef::from_bytes(&signature)?.to_der()?])
    }

    fn key_info(&self) -> Made<Der> {
        let curve = sequence(&[oid("1.2.840.10045.2.1")?, oid("1.3.132.0.34")?])?;
        sequence(&[curve, BitStringRef::from_bytes(&self.public_key()?)?.to_der()?])
    }
}

/// The members of a chain, from its leaf to its root.
pub(super) struct Hierarchy(pub(super) Vec<Member>);

impl Hierarchy {
    pub(super) fn device(gpu: &Gpu) -> Made<Self> {
        let (kind, unit) = (gpu.chip, gpu.unit);
        let model = if gpu.has(Fault::NotAGpu) { "LS10" } else { kind };
        let name = format!("{model} simulated firmware {unit}");
        let mut leaf = Member::new(&name, 5, gpu.has(Fault::LeafIsCa))?;
        leaf.extensions.push(firmware_extension(gpu, &leaf)?);
        if gpu.has(Fault::LeafMayNotSign) {
            let key_agreement_only = BitStringRef::new(3, &[0b1000])?.to_der()?;
            leaf.extensions.push(extension("2.5.29.15", &key_agreement_only)?);
        }

        let name = format!("{kind} simulated chip {unit}");
        let serial = FIRST_CHIP_SERIAL + u32::from(unit);
        let mut chip = Member::new(&name, serial, !gpu.has(Fault::IssuerNotCa))?;
        chip.expired = gpu.has(Fault::CertificateExpired);
        chip.forged = gpu.has(Fault::CertificateForged);
        if gpu.has(Fault::UnknownExtension) {
            chip.extensions.push(unknown_extension()?);
        }

        let mut provisioner = Member::new(&format!("Simulated {kind} Provisioner"), 3, true)?;
        if gpu.has(Fault::PathTooLong) {
            let no_ca_below = sequence(&[true.to_der()?, 0u8.to_der()?])?;
            provisioner.extensions = vec![extension("2.5.29.19", &no_ca_below)?];
        }
        let serial = if kind == "GH100" { 10 } else { 11 };
        let family = Member::new(&format!("Simulated {kind} Identity"), serial, true)?;
        let name = if gpu.has(Fault::RootOfRims) { RIM_ROOT } else { DEVICE_ROOT };

        let mut members = vec![leaf];
        if gpu.has(Fault::ExtraIssuer) {
            members.push(Member::new("Simulated further issuer", 4, true)?);
        }
        members.extend([chip, provisioner, family, root(name, gpu.has(Fault::ForeignRoot))?]);
        Ok(Self(members))
    }

    pub(super) fn rims(gpu: &Gpu) -> Made<Self> {
        let mut signer = Member::new("Simulated RIM Signer", RIM_SIGNER_SERIAL, false)?;
        signer.expired = gpu.has(Fault::RimExpired);
        let issuer = Member::new("Simulated Reference Value CA", 21, true)?;
        Ok(Self(vec![signer, issuer, root(RIM_ROOT, gpu.has(Fault::RimForeignRoot))?]))
    }

    pub(super) fn leaf(&self) -> Made<&Party> {
        Ok(&self.0.first().ok_or("an empty chain")?.key)
    }

    /// Each member but the root, with its issuer.
    pub(super) fn links(&self) -> impl Iterator<Item = (&Member, &Member)> {
        self.0.iter().zip(self.0.iter().skip(1))
    }

    pub(super) fn certificates(&self, now: DateTime<Utc>) -> Made<Vec<Der>> {
        let root = self.0.last().ok_or("an empty chain")?;
        let top = match root.name.as_str() {
            _ if root.serial == FOREIGN_SERIAL => root.certify(root, now),
            DEVICE_ROOT => Ok(TEST_DEVICE_ROOT.to_vec()),
            _ => Ok(TEST_RIM_ROOT.to_vec()),
        };
        self.links().map(|(subject, issuer)| issuer.certify(subject, now)).chain([top]).collect()
    }
}

const FOREIGN_SERIAL: u32 = 2;

fn root(name: &str, foreign: bool) -> Made<Member> {
    if foreign {
        return Ok(Member {
            name: name.to_owned(),
            ..Member::new("foreign", FOREIGN_SERIAL, true)?
        });
    }
    Member::new(name, 1, true)
}

/// Hopper's composite device id, or Blackwell's TcbInfo.
fn firmware_extension(gpu: &Gpu, leaf: &Member) -> Made<Der> {
    let fwid = sequence(&[oid("2.16.840.1.101.3.4.2.2")?, tagged(Tag::OctetString, &gpu.fwid())?])?;
    if gpu.chip == "GH100" {
        return extension("2.23.133.5.4.1", &sequence(&[1u8.to_der()?, leaf.key_info()?, fwid])?);
    }
    let flags = vec![0x87, 5, 0, if gpu.has(Fault::Debug) { 0x90 } else { 0x80 }, 0, 0, 1];
    extension("2.23.133.5.4.1.1", &sequence(&[explicit(6, &fwid)?, flags])?)
}

/// Critical, under the enterprise number that is reserved for examples.
pub(super) fn unknown_extension() -> Made<Der> {
    sequence(&[oid("1.3.6.1.4.1.32473.1")?, true.to_der()?, tagged(Tag::OctetString, &[])?])
}

fn algorithm() -> Made<Der> {
    sequence(&[oid("1.2.840.10045.4.3.3")?])
}
