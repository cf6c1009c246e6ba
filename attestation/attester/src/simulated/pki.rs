//! The simulated vendors' keys, certificates and CRLs.
//!
//! AMD signs with RSA-PSS, which `rcgen` does not offer, so the few structures needed are put
//! together here from `der`'s encoders.

use std::time::Duration;

use aws_lc_rs::{
    digest::{SHA384, digest},
    encoding::AsDer,
    rand::SystemRandom,
    signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, KeyPair, RsaKeyPair},
};
use chrono::{DateTime, TimeDelta, Utc};
use der::{
    Encode, Tag, TagNumber,
    asn1::{AnyRef, BitStringRef, GeneralizedTime, ObjectIdentifier, UtcTime},
};

use super::{Fault, Made, Platform};

const ROOT_SERIAL: u32 = 1;
const INTERMEDIATE_SERIAL: u32 = 2;
pub(super) const LEAF_SERIAL: u32 = 3;
pub(super) const TCB_SIGNER_SERIAL: u32 = 4;

pub(super) type Der = Vec<u8>;

pub(super) fn tagged(tag: Tag, content: &[u8]) -> Made<Der> {
    Ok(AnyRef::new(tag, content)?.to_der()?)
}

pub(super) fn sequence(items: &[Der]) -> Made<Der> {
    tagged(Tag::Sequence, &items.concat())
}

pub(super) fn oid(dotted: &str) -> Made<Der> {
    Ok(ObjectIdentifier::new(dotted)?.to_der()?)
}

pub(super) fn extension(id: &str, value: &[u8]) -> Made<Der> {
    sequence(&[oid(id)?, tagged(Tag::OctetString, value)?])
}

pub(super) fn explicit(number: u32, content: &[u8]) -> Made<Der> {
    tagged(Tag::ContextSpecific { constructed: true, number: TagNumber(number) }, content)
}

pub(super) fn time(at: DateTime<Utc>) -> Made<Der> {
    let since_epoch = Duration::from_secs(at.timestamp().try_into()?);
    // RFC 5280 asks for UTCTime as far as it reaches.
    Ok(match UtcTime::from_unix_duration(since_epoch) {
        Ok(time) => time.to_der()?,
        Err(_) => GeneralizedTime::from_unix_duration(since_epoch)?.to_der()?,
    })
}

/// When something is valid.
#[derive(Clone, Copy)]
pub(super) struct Period {
    pub(super) from: DateTime<Utc>,
    pub(super) until: DateTime<Utc>,
}

impl Period {
    pub(super) fn certificate(now: DateTime<Utc>, expired: bool) -> Made<Self> {
        if expired { Self::days(now, -366, -1) } else { Self::days(now, -1, 365) }
    }

    pub(super) fn document(now: DateTime<Utc>, expired: bool) -> Made<Self> {
        if expired { Self::days(now, -31, -1) } else { Self::days(now, -1, 30) }
    }

    pub(super) fn crl(platform: &Platform, now: DateTime<Utc>) -> Made<Self> {
        if platform.has(Fault::CrlNotYetValid) {
            return Self::days(now, 1, 30);
        }
        Self::document(now, platform.has(Fault::CrlExpired))
    }

    fn days(now: DateTime<Utc>, from: i64, until: i64) -> Made<Self> {
        let day = |n| now.checked_add_signed(TimeDelta::days(n)).ok_or("the time is out of range");
        Ok(Self { from: day(from)?, until: day(until)? })
    }
}

enum Key {
    Rsa(RsaKeyPair),
    /// Certificates take an ASN.1 signature; reports and Intel's documents take a fixed one.
    Ecdsa {
        asn1: EcdsaKeyPair,
        fixed: EcdsaKeyPair,
    },
}

/// A name and its key.
pub(super) struct Party {
    name: String,
    key: Key,
}

impl Party {
    pub(super) fn rsa(name: &str, pkcs8: &[u8]) -> Made<Self> {
        Ok(Self { name: name.to_owned(), key: Key::Rsa(RsaKeyPair::from_pkcs8(pkcs8)?) })
    }

    pub(super) fn p256(name: &str) -> Made<Self> {
        use signature::{ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P256_SHA256_FIXED_SIGNING};
        let algorithms = [&ECDSA_P256_SHA256_ASN1_SIGNING, &ECDSA_P256_SHA256_FIXED_SIGNING];
        Self::ecdsa(name, "1.2.840.10045.3.1.7", 32, algorithms)
    }

    pub(super) fn p384(name: &str) -> Made<Self> {
        use signature::{ECDSA_P384_SHA384_ASN1_SIGNING, ECDSA_P384_SHA384_FIXED_SIGNING};
        let algorithms = [&ECDSA_P384_SHA384_ASN1_SIGNING, &ECDSA_P384_SHA384_FIXED_SIGNING];
        Self::ecdsa(name, "1.3.132.0.34", 48, algorithms)
    }

    /// The private key is a hash of the name: the same everywhere, and plainly no secret.
    fn ecdsa(
        name: &str,
        curve: &str,
        size: usize,
        [asn1, fixed]: [&'static EcdsaSigningAlgorithm; 2],
    ) -> Made<Self> {
        let hash = digest(&SHA384, format!("lazaret simulated key: {name}").as_bytes());
        let scalar: Vec<u8> = hash.as_ref().iter().copied().take(size).collect();
        let sec1 = sequence(&[
            1u8.to_der()?,
            tagged(Tag::OctetString, &scalar)?,
            explicit(0, &oid(curve)?)?,
        ])?;
        let key = Key::Ecdsa {
            asn1: EcdsaKeyPair::from_private_key_der(asn1, &sec1)?,
            fixed: EcdsaKeyPair::from_private_key_der(fixed, &sec1)?,
        };
        Ok(Self { name: name.to_owned(), key })
    }

    /// The same key under another name, which makes an impostor.
    pub(super) fn renamed(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// An ECDSA public key's two coordinates.
    pub(super) fn coordinates(&self) -> Made<Vec<u8>> {
        Ok(self.fixed()?.public_key().as_ref().iter().skip(1).copied().collect())
    }

    /// An ECDSA signature as big-endian R and S.
    pub(super) fn sign_fixed(&self, message: &[u8]) -> Made<Vec<u8>> {
        Ok(self.fixed()?.sign(&SystemRandom::new(), message)?.as_ref().to_vec())
    }

    fn fixed(&self) -> Made<&EcdsaKeyPair> {
        match &self.key {
            Key::Ecdsa { fixed, .. } => Ok(fixed),
            Key::Rsa(_) => Err("not an ECDSA key".into()),
        }
    }

    /// Issues a certificate. A `forged` one has a signature over other bytes.
    pub(super) fn certify(
        &self,
        subject: &Self,
        serial: u32,
        period: Period,
        extensions: &[Der],
        forged: bool,
    ) -> Made<Der> {
        let public_key = match &subject.key {
            Key::Rsa(key) => key.public_key().as_der()?.as_ref().to_vec(),
            Key::Ecdsa { asn1, .. } => asn1.public_key().as_der()?.as_ref().to_vec(),
        };
        let body = sequence(&[
            explicit(0, &2u8.to_der()?)?,
            serial.to_der()?,
            self.algorithm()?,
            distinguished_name(&self.name)?,
            sequence(&[time(period.from)?, time(period.until)?])?,
            distinguished_name(&subject.name)?,
            public_key,
            explicit(3, &sequence(extensions)?)?,
        ])?;
        self.seal(body, forged)
    }

    /// This root's certificate for itself.
    pub(super) fn certify_self(&self, now: DateTime<Utc>) -> Made<Der> {
        let period = Period::certificate(now, false)?;
        self.certify(self, ROOT_SERIAL, period, &[basic_constraints(true)?], false)
    }

    /// This root's certificate for its intermediate, with the platform's faults.
    pub(super) fn certify_intermediate(
        &self,
        subject: &Self,
        platform: &Platform,
        now: DateTime<Utc>,
    ) -> Made<Der> {
        let mut extensions = vec![basic_constraints(!platform.has(Fault::IntermediateNotCa))?];
        if platform.has(Fault::IntermediateMayNotCertify) {
            let crl_sign_only = BitStringRef::new(1, &[0b10])?.to_der()?;
            extensions.push(critical_extension("2.5.29.15", &crl_sign_only)?);
        }
        if platform.has(Fault::IntermediateUnknownExtension) {
            // Under the enterprise number that is reserved for examples.
            extensions.push(critical_extension("1.3.6.1.4.1.32473.1", &sequence(&[])?)?);
        }
        self.certify(
            subject,
            INTERMEDIATE_SERIAL,
            Period::certificate(now, platform.has(Fault::IntermediateExpired))?,
            &extensions,
            platform.has(Fault::IntermediateForged),
        )
    }

    /// This root's CRL, with the platform's faults.
    pub(super) fn root_crl(&self, platform: &Platform, period: Period, forged: bool) -> Made<Der> {
        let revoked = platform.has(Fault::IntermediateRevoked).then_some(INTERMEDIATE_SERIAL);
        self.crl(revoked, period, forged)
    }

    pub(super) fn crl(&self, revoked: Option<u32>, period: Period, forged: bool) -> Made<Der> {
        let mut body = vec![
            1u8.to_der()?,
            self.algorithm()?,
            distinguished_name(&self.name)?,
            time(period.from)?,
            time(period.until)?,
        ];
        if let Some(serial) = revoked {
            body.push(sequence(&[sequence(&[serial.to_der()?, time(period.from)?])?])?);
        }
        let crl_number = extension("2.5.29.20", &1u8.to_der()?)?;
        body.push(explicit(0, &sequence(&[crl_number])?)?);
        self.seal(sequence(&body)?, forged)
    }

    fn seal(&self, body: Der, forged: bool) -> Made<Der> {
        let message = if forged { b"something else" } else { body.as_slice() };
        let random = SystemRandom::new();
        let signature = match &self.key {
            Key::Rsa(key) => {
                let mut bytes = vec![0; key.public_modulus_len()];
                key.sign(&signature::RSA_PSS_SHA384, &random, message, &mut bytes)?;
                bytes
            }
            Key::Ecdsa { asn1, .. } => asn1.sign(&random, message)?.as_ref().to_vec(),
        };
        sequence(&[body, self.algorithm()?, BitStringRef::from_bytes(&signature)?.to_der()?])
    }

    /// RSA-PSS with SHA-384 as AMD signs, or ECDSA with SHA-256 as Intel does.
    fn algorithm(&self) -> Made<Der> {
        if let Key::Ecdsa { .. } = self.key {
            return sequence(&[oid("1.2.840.10045.4.3.2")?]);
        }
        let sha384 = sequence(&[oid("2.16.840.1.101.3.4.2.2")?, tagged(Tag::Null, &[])?])?;
        let parameters = sequence(&[
            explicit(0, &sha384)?,
            explicit(1, &sequence(&[oid("1.2.840.113549.1.1.8")?, sha384])?)?,
            explicit(2, &48u8.to_der()?)?,
        ])?;
        sequence(&[oid("1.2.840.113549.1.1.10")?, parameters])
    }
}

pub(super) fn distinguished_name(name: &str) -> Made<Der> {
    let part = |id, text: &str| {
        tagged(Tag::Set, &sequence(&[oid(id)?, tagged(Tag::Utf8String, text.as_bytes())?])?)
    };
    sequence(&[part("2.5.4.10", "Lazaret simulated platform")?, part("2.5.4.3", name)?])
}

pub(super) fn basic_constraints(ca: bool) -> Made<Der> {
    let value = if ca { sequence(&[true.to_der()?])? } else { sequence(&[])? };
    critical_extension("2.5.29.19", &value)
}

fn critical_extension(id: &str, value: &[u8]) -> Made<Der> {
    sequence(&[oid(id)?, true.to_der()?, tagged(Tag::OctetString, value)?])
}
