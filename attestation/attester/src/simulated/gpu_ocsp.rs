//! The OCSP responder for simulated GPUs. Each CA answers through a delegate.

use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use chrono::{DateTime, TimeDelta, Utc};
use der::{
    Decode, Encode, Tag,
    asn1::{AnyRef, GeneralizedTime},
};

use super::{
    Made,
    gpu::{Fault, Gpu},
    gpu_pki::{FIRST_CHIP_SERIAL, Hierarchy, Member, RIM_SIGNER_SERIAL, unknown_extension},
    pki::{Der, explicit, extension, oid, sequence, tagged},
};

const NONCE: &str = "1.3.6.1.5.5.7.48.1.2";

/// A response for each certificate that has a status, the chip's first.
pub(super) fn all(gpu: &Gpu, now: DateTime<Utc>) -> Made<Vec<Der>> {
    let (device, rims) = (Hierarchy::device(gpu)?, Hierarchy::rims(gpu)?);
    let links = device.links().skip(1).chain(rims.links());
    links.map(|(subject, issuer)| respond(gpu, issuer, subject.serial, None, now)).collect()
}

/// Answers a request that names its issuer by SHA-1, as NVIDIA's SDK does.
pub(super) fn answer(gpu: &Gpu, request: &[u8], now: DateTime<Utc>) -> Made<Der> {
    let body = item(AnyRef::from_der(request)?, 0)?;
    let id = item(item(item(body, 0)?, 0)?, 0)?;
    let serial = item(id, 3)?.decode_as()?;
    let nonce = match item(body, 1) {
        Ok(list) => Some(item(item(AnyRef::from_der(list.value())?, 0)?, 1)?.value()),
        Err(_) => None,
    };
    for issuer in Hierarchy::device(gpu)?.0.iter().chain(&Hierarchy::rims(gpu)?.0) {
        if certificate_id(issuer, serial)? == id.to_der()? {
            return respond(gpu, issuer, serial, nonce, now);
        }
    }
    Err("the OCSP request names no issuer of this GPU".into())
}

fn item(list: AnyRef<'_>, index: usize) -> Made<AnyRef<'_>> {
    let items: Vec<AnyRef<'_>> = list.decode_as()?;
    Ok(*items.get(index).ok_or("the OCSP request is cut short")?)
}

fn certificate_id(issuer: &Member, serial: u32) -> Made<Der> {
    let hash =
        |bytes: Der| tagged(Tag::OctetString, digest(&SHA1_FOR_LEGACY_USE_ONLY, &bytes).as_ref());
    let sha1 = sequence(&[oid("1.3.14.3.2.26")?, tagged(Tag::Null, &[])?])?;
    sequence(&[sha1, hash(issuer.name()?)?, hash(issuer.public_key()?)?, serial.to_der()?])
}

fn respond(
    gpu: &Gpu,
    issuer: &Member,
    serial: u32,
    nonce: Option<&[u8]>,
    now: DateTime<Utc>,
) -> Made<Der> {
    let day = |n| now.checked_add_signed(TimeDelta::days(n)).ok_or("the time is out of range");
    let (from, until) =
        if gpu.has(Fault::OcspExpired) { (day(-2)?, day(-1)?) } else { (now, day(1)?) };
    let is_revoked = gpu.has(Fault::DeviceRevoked)
        && serial == FIRST_CHIP_SERIAL + u32::from(gpu.unit)
        || gpu.has(Fault::RimSignerRevoked) && serial == RIM_SIGNER_SERIAL;
    let status = match (is_revoked, gpu.has(Fault::OcspUnknown)) {
        (true, _) => explicit(1, &time(from)?)?,
        (false, true) => vec![0x82, 0],
        (false, false) => vec![0x80, 0],
    };
    let id = certificate_id(issuer, serial)?;
    let mut single = vec![id, status, time(from)?, explicit(0, &time(until)?)?];
    if gpu.has(Fault::OcspUnknownExtension) {
        single.push(explicit(1, &sequence(&[unknown_extension()?])?)?);
    }
    let single = sequence(&single)?;

    let responder = responder(gpu)?;
    let mut data = vec![explicit(1, &responder.name()?)?, time(from)?, sequence(&[single])?];
    if let Some(nonce) = nonce {
        let nonce = if gpu.has(Fault::OcspOtherNonce) { &[0x04, 1, 0] } else { nonce };
        data.push(explicit(1, &sequence(&[extension(NONCE, nonce)?])?)?);
    }
    let mut basic = responder.seal(sequence(&data)?, gpu.has(Fault::OcspForged))?.to_vec();
    basic.push(explicit(0, &sequence(&[issuer.certify(&responder, now)?])?)?);
    let basic = tagged(Tag::OctetString, &sequence(&basic)?)?;
    let body = sequence(&[oid("1.3.6.1.5.5.7.48.1.1")?, basic])?;
    sequence(&[tagged(Tag::Enumerated, &[0])?, explicit(0, &body)?])
}

fn responder(gpu: &Gpu) -> Made<Member> {
    let mut responder = Member::new("Simulated OCSP Responder", 30, false)?;
    responder.expired = gpu.has(Fault::OcspResponderExpired);
    responder.forged = gpu.has(Fault::OcspResponderForged);
    let unauthorized = gpu.has(Fault::OcspResponderUnauthorized);
    let usage = if unauthorized { "1.3.6.1.5.5.7.3.3" } else { "1.3.6.1.5.5.7.3.9" };
    responder.extensions.push(extension("2.5.29.37", &sequence(&[oid(usage)?])?)?);
    Ok(responder)
}

/// Unlike a certificate, a response has GeneralizedTime for every date.
fn time(at: DateTime<Utc>) -> Made<Der> {
    let since_epoch = Duration::from_secs(at.timestamp().try_into()?);
    Ok(GeneralizedTime::from_unix_duration(since_epoch)?.to_der()?)
}
