//! Certificates and CRLs, kept with the bytes that were signed so that no signature is checked
//! over a re-encoding.

use aws_lc_rs::signature::{ECDSA_P384_SHA384_ASN1, RSA_PSS_2048_8192_SHA384, UnparsedPublicKey};
use chrono::{DateTime, SecondsFormat, Utc};
use x509_cert::{
    AlgorithmIdentifier, TbsCertificate,
    crl::CertificateList,
    der::{
        Decode, Encode, Header, Reader, SliceReader,
        asn1::{BitString, ObjectIdentifier},
        oid::AssociatedOid,
    },
    ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage},
    name::Name,
    time::Time,
};

use crate::{Code, Reason};

const RSA_PSS: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.10");
const ECDSA_SHA384: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.4.3.3");
const OCSP_SIGNING: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.9");

#[derive(Clone)]
pub(crate) struct Certificate {
    der: Vec<u8>,
    parsed: x509_cert::Certificate,
}

impl Certificate {
    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        Some(Self { parsed: Decode::from_der(der).ok()?, der: der.to_vec() })
    }

    pub(crate) fn der(&self) -> &[u8] {
        &self.der
    }

    fn body(&self) -> &TbsCertificate {
        self.parsed.tbs_certificate()
    }

    /// The subject's common name.
    pub(crate) fn name(&self) -> String {
        common_name(self.body().subject())
    }

    pub(crate) fn issuer_name(&self) -> String {
        common_name(self.body().issuer())
    }

    pub(crate) fn public_key(&self) -> &[u8] {
        self.body().subject_public_key_info().subject_public_key.raw_bytes()
    }

    pub(crate) fn is_self_issued(&self) -> bool {
        self.body().subject() == self.body().issuer()
    }

    /// An extension's value. One that appears twice counts as missing.
    pub(crate) fn extension(&self, id: ObjectIdentifier) -> Option<&[u8]> {
        let mut found = self.body().extensions()?.iter().filter(|found| found.extn_id == id);
        let first = found.next()?;
        found.next().is_none().then(|| first.extn_value.as_bytes())
    }

    /// Whether this is a CA that signed `subject` as AMD signs.
    pub(crate) fn issued(&self, subject: &Self) -> bool {
        let Self { der, parsed } = subject;
        self.may_sign_certificates()
            && subject.body().issuer() == self.body().subject()
            && subject.body().signature() == parsed.signature_algorithm()
            && !subject.has_unknown_critical_extension(&[])
            && self.signed(der, parsed.signature_algorithm(), parsed.signature())
    }

    /// Whether this signed `crl` as AMD signs.
    pub(crate) fn issued_crl(&self, crl: &Crl) -> bool {
        let CertificateList { tbs_cert_list: body, signature_algorithm, signature } = &crl.parsed;
        body.issuer == *self.body().subject()
            && body.signature == *signature_algorithm
            && self.signed(&crl.der, signature_algorithm, signature)
    }

    pub(crate) fn period(&self) -> (DateTime<Utc>, DateTime<Utc>) {
        let validity = self.body().validity();
        (instant(validity.not_before), instant(validity.not_after))
    }

    pub(crate) fn check_dates(&self, at: DateTime<Utc>) -> Result<(), Reason> {
        let (from, until) = self.period();
        let what = format!("the certificate {:?}", self.name());
        check_period(Code::CertificateTime, &what, from, until, at)
    }

    fn may_sign_certificates(&self) -> bool {
        let body = self.body();
        matches!(body.get_extension::<BasicConstraints>(), Ok(Some((_, basic))) if basic.ca)
            && body
                .get_extension::<KeyUsage>()
                .is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
    }

    fn has_unknown_critical_extension(&self, also_known: &[ObjectIdentifier]) -> bool {
        let known = [&[BasicConstraints::OID, KeyUsage::OID], also_known].concat();
        let mut extensions = self.body().extensions().into_iter().flatten();
        extensions.any(|extension| extension.critical && !known.contains(&extension.extn_id))
    }

    /// The hash, mask and salt are fixed here, never taken from the signed object.
    fn signed(&self, der: &[u8], algorithm: &AlgorithmIdentifier, signature: &BitString) -> bool {
        let key = UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, self.public_key());
        algorithm.oid == RSA_PSS
            && signed_bytes(der)
                .zip(signature.as_bytes())
                .is_some_and(|(message, signature)| key.verify(message, signature).is_ok())
    }
}

/// What NVIDIA's chains and OCSP need.
impl Certificate {
    pub(crate) fn is_ca(&self) -> bool {
        self.constraints().is_some_and(|basic| basic.ca)
    }

    /// How many CAs may stand between this one and a leaf.
    pub(crate) fn path_limit(&self) -> usize {
        self.constraints()
            .and_then(|basic| basic.path_len_constraint)
            .map_or(usize::MAX, usize::from)
    }

    pub(crate) fn may_sign_data(&self) -> bool {
        let usage = self.body().get_extension::<KeyUsage>();
        usage.is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.digital_signature()))
    }

    pub(crate) fn serial_number(&self) -> &[u8] {
        self.body().serial_number().as_bytes()
    }

    pub(crate) fn issuer_der(&self) -> Vec<u8> {
        // A name that was decoded can be encoded, and an empty one would match nothing.
        self.body().issuer().to_der().unwrap_or_default()
    }

    pub(crate) fn is_named_as_issuer_of(&self, subject: &Self) -> bool {
        subject.body().issuer() == self.body().subject()
    }

    /// Whether this is a CA that signed `subject` with ECDSA P-384 and SHA-384.
    pub(crate) fn issued_p384(&self, subject: &Self) -> bool {
        !subject.has_unknown_critical_extension(&[]) && self.certified_p384(subject)
    }

    /// Whether this CA made `responder` its signer of OCSP responses.
    pub(crate) fn delegated_ocsp_to(&self, responder: &Self) -> bool {
        let usage = responder.body().get_extension::<ExtendedKeyUsage>();
        matches!(usage, Ok(Some((_, usage))) if usage.0.contains(&OCSP_SIGNING))
            && !responder.has_unknown_critical_extension(&[ExtendedKeyUsage::OID])
            && self.certified_p384(responder)
    }

    /// Whether this key made an ASN.1 signature with ECDSA P-384 and SHA-384.
    pub(crate) fn signed_p384(
        &self,
        message: &[u8],
        algorithm: &AlgorithmIdentifier,
        signature: &BitString,
    ) -> bool {
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_ASN1, self.public_key());
        algorithm.oid == ECDSA_SHA384
            && signature.as_bytes().is_some_and(|signature| key.verify(message, signature).is_ok())
    }

    fn certified_p384(&self, subject: &Self) -> bool {
        let Self { der, parsed } = subject;
        self.may_sign_certificates()
            && self.is_named_as_issuer_of(subject)
            && subject.body().signature() == parsed.signature_algorithm()
            && signed_bytes(der).is_some_and(|message| {
                self.signed_p384(message, parsed.signature_algorithm(), parsed.signature())
            })
    }

    fn constraints(&self) -> Option<BasicConstraints> {
        self.body().get_extension().ok().flatten().map(|(_, basic)| basic)
    }
}

pub(crate) struct Crl {
    der: Vec<u8>,
    parsed: CertificateList,
}

impl Crl {
    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        Some(Self { parsed: Decode::from_der(der).ok()?, der: der.to_vec() })
    }

    pub(crate) fn issuer_name(&self) -> String {
        common_name(&self.parsed.tbs_cert_list.issuer)
    }

    pub(crate) fn lists(&self, certificate: &Certificate) -> bool {
        let mut revoked = self.parsed.tbs_cert_list.revoked_certificates.iter().flatten();
        revoked.any(|entry| entry.serial_number == *certificate.body().serial_number())
    }

    /// `None` if it does not say when it expires.
    pub(crate) fn period(&self) -> Option<(DateTime<Utc>, DateTime<Utc>)> {
        let body = &self.parsed.tbs_cert_list;
        Some((instant(body.this_update), instant(body.next_update?)))
    }

    pub(crate) fn check_dates(&self, code: Code, at: DateTime<Utc>) -> Result<(), Reason> {
        let what = format!("the CRL of {:?}", self.issuer_name());
        let (from, until) = self
            .period()
            .ok_or_else(|| Reason::new(code, format!("{what} does not say when it expires")))?;
        check_period(code, &what, from, until, at)
    }
}

pub(crate) fn check_period(
    code: Code,
    what: &str,
    from: DateTime<Utc>,
    until: DateTime<Utc>,
    at: DateTime<Utc>,
) -> Result<(), Reason> {
    let show = |time: DateTime<Utc>| time.to_rfc3339_opts(SecondsFormat::Secs, true);
    let problem = if at < from {
        format!("is not valid before {}", show(from))
    } else if at > until {
        format!("expired at {}", show(until))
    } else {
        return Ok(());
    };
    Err(Reason::new(code, format!("{what} {problem} (checked at {})", show(at))))
}

/// The first element of a certificate or CRL, as received.
fn signed_bytes(der: &[u8]) -> Option<&[u8]> {
    let mut reader = SliceReader::new(der).ok()?;
    Header::decode(&mut reader).ok()?;
    reader.tlv_bytes().ok()
}

fn common_name(name: &Name) -> String {
    name.common_name().ok().flatten().map(String::from).unwrap_or_default()
}

/// X.509 times end with the year 9999, well inside what `chrono` holds.
fn instant(time: Time) -> DateTime<Utc> {
    DateTime::UNIX_EPOCH + time.to_unix_duration()
}
