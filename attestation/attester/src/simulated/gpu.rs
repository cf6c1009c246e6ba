//! A GPU that is not there: NVIDIA's formats under test roots, and stand-ins for its services.
//!
//! Every key is fixed and public, so this proves nothing, and passes only where `simulated` is
//! trusted by name.

use aws_lc_rs::digest::{SHA384, digest};
use base64::{Engine, engine::general_purpose::STANDARD};
use chrono::{DateTime, Utc};
use serde_json::json;

use super::{Failure, Made, gpu_ocsp, gpu_pki::Hierarchy, gpu_rim};
use crate::{Binding, Error};

/// The default driver version.
pub const DRIVER: &str = "580.95.05";
/// The default VBIOS version of [`Gpu::hopper`].
pub const HOPPER_VBIOS: &str = "96.00.74.00.1A";
/// The default VBIOS version of [`Gpu::blackwell`].
pub const BLACKWELL_VBIOS: &str = "97.00.88.00.0F";

/// A defect to build in, to test that a verifier refuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The device's chain ends in a root that has the test root's name and another key.
    ForeignRoot,
    /// The device's chain ends in the manifests' root.
    RootOfRims,
    /// The chip's certificate has expired.
    CertificateExpired,
    /// The chip's certificate is not signed by its issuer.
    CertificateForged,
    /// The chip's certificate is not marked as a CA.
    IssuerNotCa,
    /// The provisioner may have no CA below it.
    PathTooLong,
    /// The chip certifies a further CA, which issues the leaf.
    ExtraIssuer,
    /// The leaf is marked as a CA.
    LeafIsCa,
    /// The leaf's key usage does not include signing.
    LeafMayNotSign,
    /// The chip's certificate has a critical extension that no verifier knows.
    UnknownExtension,
    /// The leaf is an NVSwitch's.
    NotAGpu,
    /// The report is signed by another key.
    ReportForged,
    /// The report names other firmware than the certificate.
    OtherFwid,
    /// The report has no firmware id, as from an early driver.
    FwidMissing,
    /// Blackwell: the certificate says that the firmware is open to debugging.
    Debug,
    /// The measurement at this index, as manifests count, differs. The VBIOS's manifest covers 0
    /// to 11 and the driver's 12 to 40.
    Measurement(u8),
    /// The report lacks the measurement at this index.
    MeasurementMissing(u8),
    /// The video decoder is off.
    Nvdec0Off,
    /// The manifests' chain ends in a root that has the test root's name and another key.
    RimForeignRoot,
    /// The manifests' signer has expired.
    RimExpired,
    /// The manifests are signed by another key than their certificate's.
    RimForged,
    /// The manifests' signature refers to one element, not to the whole document.
    RimPartlySigned,
    /// Both manifests claim one index.
    RimOverlap,
    /// The manifests claim no index.
    RimEmpty,
    /// OCSP says that the chip is revoked.
    DeviceRevoked,
    /// OCSP says that the manifests' signer is revoked.
    RimSignerRevoked,
    /// OCSP knows no certificate.
    OcspUnknown,
    /// The OCSP responses have expired.
    OcspExpired,
    /// They are signed by another key than their responder's.
    OcspForged,
    /// They have a critical extension that no verifier knows.
    OcspUnknownExtension,
    /// They carry another nonce than the request.
    OcspOtherNonce,
    /// The responder's certificate is not for signing OCSP responses.
    OcspResponderUnauthorized,
    /// The responder's certificate is not signed by the CA that it answers for.
    OcspResponderForged,
    /// The responder's certificate has expired.
    OcspResponderExpired,
}

/// A simulated GPU. As made, it passes every check but trust in its root.
#[derive(Clone, Debug)]
#[must_use]
pub struct Gpu {
    pub(super) chip: &'static str,
    pub(super) unit: u8,
    pub(super) driver: String,
    pub(super) vbios: String,
    mode: Option<u16>,
    faults: Vec<Fault>,
}

impl Gpu {
    /// An H100, passed through alone.
    pub fn hopper() -> Self {
        Self::new("GH100", HOPPER_VBIOS)
    }

    /// A B200, passed through alone.
    pub fn blackwell() -> Self {
        Self::new("GB100", BLACKWELL_VBIOS)
    }

    fn new(chip: &'static str, vbios: &str) -> Self {
        let (driver, vbios) = (DRIVER.to_owned(), vbios.to_owned());
        Self { chip, unit: 0, driver, vbios, mode: Some(0), faults: Vec::new() }
    }

    /// Makes it another chip of its kind. The default is unit 0.
    pub fn unit(self, unit: u8) -> Self {
        Self { unit, ..self }
    }

    /// Runs this driver version.
    pub fn driver(self, version: &str) -> Self {
        Self { driver: version.to_owned(), ..self }
    }

    /// Runs this VBIOS version.
    pub fn vbios(self, version: &str) -> Self {
        Self { vbios: version.to_owned(), ..self }
    }

    /// Reports this mode (0 is SPT, 1 MPT and 2 PPCIE), or none.
    pub fn mode(self, mode: Option<u16>) -> Self {
        Self { mode, ..self }
    }

    /// Builds in a defect.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// The SPDM request and its signed response.
    pub fn report(&self, nonce: &[u8; 32]) -> Result<Vec<u8>, Error> {
        made(|| self.sign_report(nonce))
    }

    /// The device's chain in PEM, from the leaf up.
    pub fn chain(&self, now: DateTime<Utc>) -> Result<String, Error> {
        made(|| {
            let chain = Hierarchy::device(self)?.certificates(now)?;
            let blocks = chain.into_iter().map(|der| pem::Pem::new("CERTIFICATE", der));
            Ok(pem::encode_many(&blocks.collect::<Vec<_>>()))
        })
    }

    /// The driver's manifest and the VBIOS's, in XML.
    pub fn rims(&self, now: DateTime<Utc>) -> Result<[String; 2], Error> {
        made(|| Ok([gpu_rim::driver(self, now)?, gpu_rim::vbios(self, now)?]))
    }

    /// What the RIM service answers at `/v1/rim/{id}`, if the id is one of this GPU's.
    pub fn rim_answer(&self, id: &str, now: DateTime<Utc>) -> Result<Option<String>, Error> {
        let family = if self.chip == "GH100" { "DRIVER" } else { "CC_DRIVER" };
        let ids = [
            format!("NV_GPU_{family}_{}_{}", self.chip, self.driver),
            format!("NV_GPU_VBIOS_1010_0200_882_{}", self.vbios.replace('.', "")),
        ];
        let found = ids.into_iter().zip(self.rims(now)?).find(|(known, _)| known == id);
        Ok(found.map(|(id, rim)| {
            let sha256 = hex::encode(digest(&aws_lc_rs::digest::SHA256, rim.as_bytes()));
            let rim = STANDARD.encode(rim);
            json!({ "id": id, "rim": rim, "sha256": sha256, "rim_format": "TCG" }).to_string()
        }))
    }

    /// What the OCSP service answers about any certificate of this kind of GPU or its manifests.
    /// The answer is valid for a day from `now`.
    pub fn ocsp_answer(&self, request: &[u8], now: DateTime<Utc>) -> Result<Vec<u8>, Error> {
        made(|| gpu_ocsp::answer(self, request, now))
    }

    /// Both manifests, then every OCSP response that a verifier needs.
    pub fn collateral(&self, now: DateTime<Utc>) -> Result<Vec<Vec<u8>>, Error> {
        let rims = self.rims(now)?.map(String::into_bytes).to_vec();
        Ok([rims, made(|| gpu_ocsp::all(self, now))?].concat())
    }

    pub(super) fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    pub(super) fn fwid(&self) -> Vec<u8> {
        simulated_hash(&format!("firmware {}", self.vbios))
    }

    fn sign_report(&self, nonce: &[u8; 32]) -> Made<Vec<u8>> {
        let mut blocks = Vec::new();
        for index in (0..64).filter(|index| !self.has(Fault::MeasurementMissing(*index))) {
            let value = measurement(index, !self.has(Fault::Measurement(index)));
            blocks.push([&[index + 1, 1, 51, 0, 1, 48, 0], value.as_slice()].concat());
        }
        let record = blocks.concat();
        let [low, middle, high, _] = u32::try_from(record.len())?.to_le_bytes();
        let mut report = [
            [0x11, 0xe0, 0x01, 0xff].as_slice(),
            nonce,
            &[0, 0x11, 0x60, 0, 0, u8::try_from(blocks.len())?, low, middle, high],
            &record,
            &[0x5a; 32],
            &sized(&self.opaque_data()?)?,
        ]
        .concat();
        let message = if self.has(Fault::ReportForged) { b"other".as_slice() } else { &report };
        let signature = Hierarchy::device(self)?.leaf()?.sign_fixed(message)?;
        report.extend(signature);
        Ok(report)
    }

    fn opaque_data(&self) -> Made<Vec<u8>> {
        let mut vbios = [0; 5];
        hex::decode_to_slice(self.vbios.replace('.', ""), &mut vbios)?;
        let [a, b, c, d, oem] = vbios;
        let text = |text: &str| Some([text.as_bytes(), &[0]].concat());
        let fwid = if self.has(Fault::OtherFwid) { simulated_hash("other") } else { self.fwid() };
        let fields: [(u16, _); 8] = [
            (6, Some(vec![d, c, b, a, oem, 0, 0, 0])),
            (15, text("882")),
            (17, text("1010")),
            (18, text("0200")),
            (3, text(&self.driver)),
            (11, Some(vec![if self.has(Fault::Nvdec0Off) { 0x55 } else { 0xaa }])),
            (20, (!self.has(Fault::FwidMissing)).then_some(fwid)),
            (36, self.mode.map(|mode| mode.to_le_bytes().to_vec())),
        ];
        let mut data = Vec::new();
        for (id, value) in fields.into_iter().filter_map(|(id, value)| Some((id, value?))) {
            data.extend(id.to_le_bytes());
            data.extend(sized(&value)?);
        }
        Ok(data)
    }
}

/// What `nvattest collect-evidence` would print for `binding`. With `collateral`, the manifests
/// and OCSP responses are sent along, and a verifier has nothing to fetch.
pub fn bundle(
    gpus: &[Gpu],
    binding: &Binding<'_>,
    collateral: bool,
    now: DateTime<Utc>,
) -> Result<Vec<u8>, Error> {
    let nonce = crate::gpu::nonce(binding);
    let (mut evidences, mut files, mut versions) = (Vec::new(), Vec::new(), Vec::new());
    for gpu in gpus {
        evidences.push(json!({
            "arch": if gpu.chip == "GH100" { "HOPPER" } else { "BLACKWELL" },
            "nonce": hex::encode(nonce),
            "evidence": STANDARD.encode(gpu.report(&nonce)?),
            "certificate": STANDARD.encode(gpu.chain(now)?),
        }));
        // Signatures are random, so a verifier would not know a second copy for a repeat.
        let version = (gpu.chip, &gpu.driver, &gpu.vbios);
        if collateral && versions.contains(&version) {
            files.extend(made(|| gpu_ocsp::all(gpu, now))?.into_iter().take(1));
        } else if collateral {
            files.extend(gpu.collateral(now)?);
            versions.push(version);
        }
    }
    let files: Vec<_> = files.iter().map(|file| STANDARD.encode(file)).collect();
    let bundle = json!({
        "evidences": evidences, "collateral": files, "result_code": 0, "result_message": "Ok",
    });
    Ok(bundle.to_string().into_bytes())
}

/// The value at an index, as the manifests expect it or not.
pub(super) fn measurement(index: u8, expected: bool) -> Vec<u8> {
    simulated_hash(&format!("measurement {index} {expected}"))
}

pub(super) fn simulated_hash(label: &str) -> Vec<u8> {
    digest(&SHA384, format!("lazaret simulated gpu {label}").as_bytes()).as_ref().to_vec()
}

fn sized(bytes: &[u8]) -> Made<Vec<u8>> {
    Ok([&u16::try_from(bytes.len())?.to_le_bytes(), bytes].concat())
}

fn made<T>(make: impl FnOnce() -> Made<T>) -> Result<T, Error> {
    make().map_err(|Failure(cause)| Error::Simulation(cause))
}
