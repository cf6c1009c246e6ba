//! OCSP requests and responses (RFC 6960), one certificate at a time as NVIDIA's clients ask.

use aws_lc_rs::digest::{self, Algorithm, digest};
use chrono::{DateTime, TimeDelta, Utc};
use x509_cert::{
    AlgorithmIdentifier,
    der::asn1::{BitString, GeneralizedTime, ObjectIdentifier},
    ext::Extensions,
};

use super::asn1::{Element, INTEGER, OCTET_STRING, OID, SEQUENCE, context, encode};
use crate::{
    Code, Reason,
    reason::require,
    x509::{Certificate, check_period},
};

const BASIC: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.48.1.1");
const NONCE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.48.1.2");
const SHA1: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.14.3.2.26");
const SHA256: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.1");
const SHA384: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.2");
const SUCCESSFUL: [u8; 3] = [0x0a, 1, 0];

const MAX_BYTES: usize = 16 << 10;
/// An answer is dated by the responder's clock, and made after the request.
const CLOCK_SKEW: TimeDelta = TimeDelta::minutes(5);
/// For an answer that names no end.
const DEFAULT_LIFE: TimeDelta = TimeDelta::hours(1);

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Status {
    Good,
    Unknown,
    Revoked,
}

pub(super) struct Response<'a> {
    signed: &'a [u8],
    algorithm: AlgorithmIdentifier,
    signature: BitString,
    certificates: Vec<Certificate>,
    hash: &'static Algorithm,
    /// The hashes of the issuer's name and key, and the serial number.
    about: [&'a [u8]; 3],
    nonce: Option<Vec<u8>>,
    pub(super) status: Status,
    pub(super) issued: DateTime<Utc>,
    pub(super) expires: DateTime<Utc>,
}

/// SHA-1 only names the issuer, whose signature is then checked with its real key.
pub(super) fn request(subject: &Certificate, issuer: &Certificate, nonce: &[u8]) -> Vec<u8> {
    let sequence = |items: &[Vec<u8>]| encode(SEQUENCE, &items.concat());
    let hash =
        |bytes| encode(OCTET_STRING, digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, bytes).as_ref());
    let name = subject.issuer_der();
    let id = sequence(&[
        sequence(&[encode(OID, SHA1.as_bytes()), vec![0x05, 0]]),
        hash(&name),
        hash(issuer.public_key()),
        encode(INTEGER, subject.serial_number()),
    ]);
    let nonce = encode(OCTET_STRING, &encode(OCTET_STRING, nonce));
    let extensions = sequence(&[sequence(&[encode(OID, NONCE.as_bytes()), nonce])]);
    sequence(&[sequence(&[sequence(&[sequence(&[id])]), encode(context(2), &extensions)])])
}

/// Whether this starts as a response does, even one that reports an error.
pub(super) fn is_response(bytes: &[u8]) -> bool {
    let items = Element::parse(bytes).and_then(|response| response.items(SEQUENCE));
    items.is_some_and(|items| items.first().is_some_and(|status| status.tag == 0x0a))
}

impl<'a> Response<'a> {
    pub(super) fn parse(name: &str, der: &'a [u8]) -> Result<Self, Reason> {
        Some(der).filter(|der| der.len() <= MAX_BYTES).and_then(Self::read).ok_or_else(|| {
            let message = format!("{name} is no successful OCSP response about one certificate");
            Reason::new(Code::OcspInvalid, message)
        })
    }

    fn read(der: &'a [u8]) -> Option<Self> {
        let [outcome, body] = Element::parse(der)?.fields()?;
        let [kind, basic] = body.inner(context(0))?.fields()?;
        if outcome.whole != SUCCESSFUL || kind.value(OID)? != BASIC.as_bytes() {
            return None;
        }
        let basic = basic.inner(OCTET_STRING)?.items(SEQUENCE)?;
        let ([data, algorithm, signature], rest) = basic.split_first_chunk()?;
        let certificates = match rest {
            [] => Vec::new(),
            [list] => list.inner(context(0))?.items(SEQUENCE)?,
            _ => return None,
        };

        let mut fields = data.items(SEQUENCE)?;
        let _version = optional(&mut fields, context(0));
        let ([_responder, _produced, answers], rest) = fields.split_first_chunk()?;
        let nonce = read_nonce(&mut rest.to_vec())?;
        let [answer] = answers.fields()?;
        let answer = answer.items(SEQUENCE)?;
        let ([id, status, issued], rest) = answer.split_first_chunk()?;
        let (mut rest, issued) = (rest.to_vec(), instant(*issued)?);
        let expires = match optional(&mut rest, context(0)) {
            Some(next) => instant(next.inner(context(0))?)?,
            None => issued + DEFAULT_LIFE,
        };
        // Only to refuse what is critical here.
        read_nonce(&mut rest)?;

        let [hash, name, key, serial] = id.fields()?;
        Some(Self {
            signed: data.whole,
            algorithm: algorithm.decode()?,
            signature: signature.decode()?,
            certificates: certificates
                .iter()
                .map(|certificate| Certificate::parse(certificate.whole))
                .collect::<Option<_>>()?,
            hash: match hash.decode::<AlgorithmIdentifier>()?.oid {
                oid if oid == SHA1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
                oid if oid == SHA256 => &digest::SHA256,
                oid if oid == SHA384 => &digest::SHA384,
                _ => return None,
            },
            about: [name.value(OCTET_STRING)?, key.value(OCTET_STRING)?, serial.value(INTEGER)?],
            nonce,
            status: match status.tag {
                0x80 => Status::Good,
                0xa1 => Status::Revoked,
                _ => Status::Unknown,
            },
            issued,
            expires,
        })
    }

    pub(super) fn is_about(&self, subject: &Certificate, issuer: &Certificate) -> bool {
        let [name, key, serial] = self.about;
        serial == subject.serial_number()
            && key == digest(self.hash, issuer.public_key()).as_ref()
            && name == digest(self.hash, &subject.issuer_der()).as_ref()
    }

    /// The issuer signs, or a responder that the issuer itself named for the job.
    pub(super) fn check_signature(
        &self,
        issuer: &Certificate,
        at: DateTime<Utc>,
    ) -> Result<(), Reason> {
        let signed = |signer: &Certificate| {
            signer.signed_p384(self.signed, &self.algorithm, &self.signature)
        };
        let is_delegate = |responder: &&Certificate| {
            responder.check_dates(at).is_ok() && issuer.delegated_ocsp_to(responder)
        };
        require!(
            self.certificates.iter().take(4).filter(is_delegate).chain([issuer]).any(signed),
            OcspInvalid,
            "an OCSP response is signed by neither {:?} nor a current responder of its own",
            issuer.name()
        );
        Ok(())
    }

    pub(super) fn check_nonce(&self, sent: &[u8]) -> Result<(), Reason> {
        require!(
            self.nonce == Some(encode(OCTET_STRING, sent)),
            OcspInvalid,
            "the OCSP response does not repeat the request's nonce"
        );
        Ok(())
    }

    pub(super) fn check_dates(
        &self,
        subject: &Certificate,
        at: DateTime<Utc>,
    ) -> Result<(), Reason> {
        let what = format!("the OCSP response about {:?}", subject.name());
        check_period(Code::OcspInvalid, &what, self.issued - CLOCK_SKEW, self.expires, at)
    }

    pub(super) fn check_good(&self, subject: &Certificate) -> Result<(), Reason> {
        let (code, problem) = match self.status {
            Status::Good => return Ok(()),
            Status::Unknown => (Code::OcspInvalid, "is unknown to its OCSP responder"),
            Status::Revoked => (Code::CertificateRevoked, "is revoked or on hold"),
        };
        Err(Reason::new(code, format!("the certificate {:?} {problem}", subject.name())))
    }
}

/// Takes the first field if it has this tag.
fn optional<'a>(fields: &mut Vec<Element<'a>>, tag: u8) -> Option<Element<'a>> {
    (fields.first()?.tag == tag).then(|| fields.remove(0))
}

/// Reads a structure's last field, its optional extensions. No other may be critical.
fn read_nonce(rest: &mut Vec<Element<'_>>) -> Option<Option<Vec<u8>>> {
    let extensions: Extensions = match optional(rest, context(1)) {
        Some(list) => list.inner(context(1))?.decode()?,
        None => Vec::new(),
    };
    let is_understood = extensions.iter().all(|found| !found.critical || found.extn_id == NONCE);
    let nonce = extensions.iter().find(|found| found.extn_id == NONCE);
    (is_understood && rest.is_empty()).then(|| nonce.map(|it| it.extn_value.as_bytes().to_vec()))
}

fn instant(time: Element<'_>) -> Option<DateTime<Utc>> {
    Some(DateTime::UNIX_EPOCH + time.decode::<GeneralizedTime>()?.to_unix_duration())
}
