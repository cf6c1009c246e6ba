//! Signed manifests for a simulated GPU. They are written in canonical form, and signed as written.

use std::ops::Range;

use aws_lc_rs::digest::{SHA384, digest};
use base64::{Engine, engine::general_purpose::STANDARD};
use chrono::{DateTime, Utc};

use super::{
    Made,
    gpu::{Fault, Gpu, measurement, simulated_hash},
    gpu_pki::Hierarchy,
};

const SWID: &str = r#"xmlns="http://standards.iso.org/iso/19770/-2/2015/schema.xsd""#;
const HASHES: &str = r#"xmlns:hash="http://www.w3.org/2001/04/xmlenc#sha384""#;
const DSIG: &str = "http://www.w3.org/2000/09/xmldsig#";
const MORE: &str = "http://www.w3.org/2001/04/xmldsig-more#";
const C14N: &str = "http://www.w3.org/2006/12/xml-c14n11";

pub(super) fn driver(gpu: &Gpu, now: DateTime<Utc>) -> Made<String> {
    let first = if gpu.has(Fault::RimOverlap) { 11 } else { 12 };
    manifest(gpu, &gpu.driver, first..41, now)
}

pub(super) fn vbios(gpu: &Gpu, now: DateTime<Utc>) -> Made<String> {
    manifest(gpu, &gpu.vbios, 0..12, now)
}

fn manifest(gpu: &Gpu, version: &str, active: Range<u8>, now: DateTime<Utc>) -> Made<String> {
    let resource = |index| {
        let is_active = active.contains(&index) && !gpu.has(Fault::RimEmpty);
        let active = if is_active { "True" } else { "False" };
        let [first, second] = [simulated_hash("unused"), measurement(index, true)].map(hex::encode);
        let attributes = format!(
            r#" active="{active}" alternatives="2" index="{index}" size="48" type="Measurement" hash:Hash0="{first}" hash:Hash1="{second}""#
        );
        element("Resource", &attributes, "") + "\n"
    };
    let chip = gpu.chip;
    let content = [
        element("Entity", r#" name="Lazaret simulated platform" role="tagCreator""#, ""),
        element("Meta", &format!(r#" colloquialVersion="{version}" product="{chip}""#), ""),
        element("Payload", "", &(0..64).map(resource).collect::<String>()),
    ]
    .concat();
    let attributes = format!(r#" {SWID} {HASHES} name="{chip}" tagId="simulated""#);
    let document = |content: &str| element("SoftwareIdentity", &attributes, content);
    let signature = signature(gpu, &document(&content), now)?;
    Ok(document(&(content + &signature)))
}

fn signature(gpu: &Gpu, document: &str, now: DateTime<Utc>) -> Made<String> {
    let method = |name, id: &str| element(name, &format!(r#" Algorithm="{id}""#), "");
    let transforms = [&format!("{DSIG}enveloped-signature"), C14N];
    let reference = [
        element("ds:Transforms", "", &transforms.map(|id| method("ds:Transform", id)).concat()),
        method("ds:DigestMethod", &format!("{MORE}sha384")),
        element("ds:DigestValue", "", &STANDARD.encode(digest(&SHA384, document.as_bytes()))),
    ];
    let uri = if gpu.has(Fault::RimPartlySigned) { "#payload" } else { "" };
    let info = [
        method("ds:CanonicalizationMethod", C14N),
        method("ds:SignatureMethod", &format!("{MORE}ecdsa-sha384")),
        element("ds:Reference", &format!(r#" URI="{uri}""#), &reference.concat()),
    ]
    .concat();

    // Taken alone, an element declares every namespace that is in scope.
    let alone = element("ds:SignedInfo", &format!(r#" {SWID} xmlns:ds="{DSIG}" {HASHES}"#), &info);
    let signers = Hierarchy::rims(gpu)?;
    let message = if gpu.has(Fault::RimForged) { "other" } else { &alone };
    let value = signers.leaf()?.sign_fixed(message.as_bytes())?;
    let certificate = |der| element("ds:X509Certificate", "", &STANDARD.encode(der));
    let certificates: String = signers.certificates(now)?.into_iter().map(certificate).collect();
    let parts = [
        element("ds:SignedInfo", "", &info),
        element("ds:SignatureValue", "", &STANDARD.encode(value)),
        element("ds:KeyInfo", "", &element("ds:X509Data", "", &certificates)),
    ];
    Ok(element("ds:Signature", &format!(r#" xmlns:ds="{DSIG}""#), &parts.concat()))
}

fn element(name: &str, attributes: &str, content: &str) -> String {
    format!("<{name}{attributes}>{content}</{name}>")
}
