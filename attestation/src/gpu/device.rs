//! One GPU: its report, proved to be signed by a chip that a pinned root vouches for.

use aws_lc_rs::digest::{SHA256, digest};
use x509_cert::der::asn1::ObjectIdentifier;

use super::{
    Architecture, Claims, RimQuery,
    asn1::{self, Element, OCTET_STRING, SEQUENCE},
    chain::{Chain, Purpose},
    inputs::Submitted,
    rim::Version,
    spdm::{Field, Report},
};
use crate::{Code, Hex, Reason, reason::require};

/// Where Hopper keeps its firmware id.
const COMPOSITE_ID: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.23.133.5.4.1");
/// DICE's TcbInfo, where Blackwell keeps it.
const TCB_INFO: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.23.133.5.4.1.1");
const TCB_FWIDS: u8 = asn1::context(6);
const TCB_FLAGS: u8 = 0x87;
const DEBUG_FLAG: u8 = 0x10;

pub(super) struct Device<'a> {
    pub(super) report: Report<'a>,
    pub(super) chain: Chain,
    pub(super) claims: Claims,
}

impl<'a> Device<'a> {
    pub(super) fn authenticate(gpu: &'a Submitted) -> Result<Self, Reason> {
        let report = Report::parse(&gpu.report)?;
        let chain = Chain::build(&gpu.certificates, Purpose::Device)?;
        let model = chain.leaf.name();
        // With any other depth, one chip could certify keys of its own and pass for many.
        let (Some(architecture), [chip, _provisioner, _family, _root]) =
            (Architecture::of_chip(&model), chain.issuers.as_slice())
        else {
            let message = format!("{model:?} has not the chain of a Hopper or Blackwell GPU");
            return Err(Reason::new(Code::EvidenceUnsupported, message));
        };
        require!(
            chain.signed(report.signed, report.signature),
            ReportSignature,
            "a GPU's report is not signed by its certificate, {model:?}"
        );

        let mut device = [0; 32];
        device.copy_from_slice(digest(&SHA256, chip.public_key()).as_ref());
        let claims = Claims {
            architecture,
            model,
            device: Hex(device),
            driver: report.driver()?,
            vbios: report.vbios()?,
            mode: report.mode()?,
            nonce: Hex(report.nonce),
            measurements_match: false,
        };
        Ok(Self { report, chain, claims })
    }

    pub(super) fn check_nonce(&self, nonce: &[u8; 32]) -> Result<(), Reason> {
        require!(
            self.report.nonce == *nonce,
            GpuNonce,
            "a GPU's report was made for another role, hub, nonce, subject or key; collect it again"
        );
        Ok(())
    }

    pub(super) fn check_fwid(&self, reported: &[u8]) -> Result<(), Reason> {
        require!(
            self.certified_fwid() == Some(reported),
            FwidMismatch,
            "a GPU reports the firmware id {}, which is not the one in its certificate",
            hex::encode(reported)
        );
        Ok(())
    }

    pub(super) fn check_not_debug(&self) -> Result<(), Reason> {
        let flags = self.tcb_info(TCB_FLAGS).and_then(|flags| flags.content.get(1));
        require!(
            flags.is_none_or(|flags| flags & DEBUG_FLAG == 0),
            Debug,
            "a GPU's certificate says that its firmware is open to debugging"
        );
        Ok(())
    }

    /// The driver's manifest and the VBIOS's.
    pub(super) fn rim_queries(&self) -> Result<[RimQuery; 2], Reason> {
        let Claims { architecture, driver, vbios, .. } = &self.claims;
        let text = |field| self.report.text(field);
        let (family, chip) = match (architecture, self.report.field(Field::Chip)) {
            (Architecture::Hopper, _) => ("NV_GPU_DRIVER", "GH100"),
            (Architecture::Blackwell, None) => ("NV_GPU_CC_DRIVER", "GB100"),
            (Architecture::Blackwell, Some(_)) => ("NV_GPU_CC_DRIVER", text(Field::Chip)?),
        };
        let board = [text(Field::Project)?, text(Field::ProjectSku)?, text(Field::ChipSku)?];
        let vbios_id = format!("NV_GPU_VBIOS_{}_{}", board.join("_"), hex::encode_upper(vbios.0));
        let query = |id, version| RimQuery::new(id, *architecture, chip, version);
        Ok([
            query(format!("{family}_{chip}_{driver}"), Version::Driver(driver.clone())),
            query(vbios_id, Version::Vbios(*vbios)),
        ])
    }

    fn certified_fwid(&self) -> Option<&[u8]> {
        let fwid = match self.claims.architecture {
            Architecture::Hopper => {
                let extension = Element::parse(self.chain.leaf.extension(COMPOSITE_ID)?)?;
                let [_version, _key, fwid] = extension.fields()?;
                fwid
            }
            Architecture::Blackwell => *self.tcb_info(TCB_FWIDS)?.items(TCB_FWIDS)?.first()?,
        };
        let [_algorithm, hash] = fwid.fields()?;
        hash.value(OCTET_STRING)
    }

    fn tcb_info(&self, tag: u8) -> Option<Element<'_>> {
        let fields = Element::parse(self.chain.leaf.extension(TCB_INFO)?)?.items(SEQUENCE)?;
        fields.into_iter().find(|field| field.tag == tag)
    }
}
