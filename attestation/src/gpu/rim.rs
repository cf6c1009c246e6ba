//! Reference integrity manifests: the measurements that NVIDIA signs for a driver or a VBIOS.

use std::collections::BTreeMap;

use roxmltree::Node;
use serde::{Deserialize, Serialize};

use super::{
    Architecture, DriverVersion, VbiosVersion,
    chain::Chain,
    spdm::{self, Report},
    xml, xmldsig,
};
use crate::{Code, Reason, reason::require};

const SWID: &str = "http://standards.iso.org/iso/19770/-2/2015/schema.xsd";
const HASHES: &str = "http://www.w3.org/2001/04/xmlenc#sha384";

/// The video decoder's measurement, which means nothing while the decoder is off.
const NVDEC0_INDEX: u8 = 35;

/// A manifest does not say what it is for, but the two kinds of version look nothing alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Version {
    Driver(DriverVersion),
    Vbios(VbiosVersion),
}

impl Version {
    /// Its name in a cache. One driver serves many chips, and a VBIOS only one.
    pub(super) fn key(&self, chip: &str) -> String {
        match self {
            Self::Driver(version) => format!("nvidia-rim/driver/{chip}/{version}"),
            Self::Vbios(version) => format!("nvidia-rim/vbios/{version}"),
        }
    }
}

/// The values allowed at each active index.
type References = BTreeMap<u8, Vec<Vec<u8>>>;

/// A manifest whose signature leads to a pinned root.
pub(super) struct Rim {
    pub(super) name: String,
    pub(super) key: String,
    pub(super) architecture: Architecture,
    pub(super) version: Version,
    pub(super) chain: Chain,
    references: References,
}

impl Rim {
    pub(super) fn authenticate(name: &str, bytes: &[u8]) -> Result<Self, Reason> {
        let invalid = |problem: &str| Reason::new(Code::RimInvalid, format!("{name} {problem}"));
        let document = xml::parse(bytes).map_err(|problem| invalid(&problem))?;
        let root = document.root_element();
        if !root.has_tag_name((SWID, "SoftwareIdentity")) {
            return Err(invalid("is no SWID tag"));
        }
        let chain = xmldsig::verify(root, name)?;
        let (chip, version) =
            read_subject(root).ok_or_else(|| invalid("names no product and version"))?;
        let architecture = Architecture::of_chip(chip)
            .ok_or_else(|| invalid(&format!("is for {chip}, not a Hopper or Blackwell GPU")))?;
        let references =
            read_references(root).ok_or_else(|| invalid("has no sound list of measurements"))?;
        let key = version.key(chip);
        Ok(Self { name: name.to_owned(), key, architecture, version, chain, references })
    }

    pub(super) fn check_measurements(&self, report: &Report<'_>) -> Result<(), Reason> {
        let differs = |(index, allowed): &(&u8, &Vec<Vec<u8>>)| {
            let found = report.measurements.get(index);
            let is_waived = **index == NVDEC0_INDEX && report.nvdec0_is_off();
            !is_waived && !allowed.iter().any(|value| Some(&value.as_slice()) == found)
        };
        let indexes: Vec<_> = self.references.iter().filter(differs).map(|(at, _)| at).collect();
        require!(
            indexes.is_empty(),
            RimMismatch,
            "a GPU's measurements at {indexes:?} are not those of {} ({})",
            self.name,
            self.key
        );
        Ok(())
    }

    pub(super) fn check_disjoint(&self, other: &Self) -> Result<(), Reason> {
        require!(
            self.references.keys().all(|index| !other.references.contains_key(index)),
            RimInvalid,
            "{} and {} both claim one measurement",
            self.name,
            other.name
        );
        Ok(())
    }
}

/// Only children count, so that nothing is ever read from inside the signature.
fn only_child<'a, 'input>(root: Node<'a, 'input>, name: &str) -> Option<Node<'a, 'input>> {
    let mut found = root.children().filter(|node| node.has_tag_name((SWID, name)));
    found.next().filter(|_| found.next().is_none())
}

fn read_subject<'a>(root: Node<'a, '_>) -> Option<(&'a str, Version)> {
    let meta = only_child(root, "Meta")?;
    let text = meta.attribute("colloquialVersion")?;
    let version = text.parse().map(Version::Vbios).or_else(|_| text.parse().map(Version::Driver));
    Some((meta.attribute("product").filter(|chip| spdm::is_name(chip))?, version.ok()?))
}

fn read_references(root: Node<'_, '_>) -> Option<References> {
    let mut references = References::new();
    for resource in only_child(root, "Payload")?.children().filter(Node::is_element) {
        if !resource.has_tag_name((SWID, "Resource")) {
            return None;
        }
        if !resource.attribute("active")?.to_ascii_lowercase().parse::<bool>().ok()? {
            continue;
        }
        let number = |name| resource.attribute(name)?.parse::<u8>().ok();
        let size = usize::from(number("size")?);
        let allowed = (0..number("alternatives")?).map(|alternative| {
            let digits = resource.attribute((HASHES, format!("Hash{alternative}").as_str()))?;
            hex::decode(digits).ok().filter(|value| value.len() == size)
        });
        if references.insert(number("index")?, allowed.collect::<Option<_>>()?).is_some() {
            return None;
        }
    }
    (!references.is_empty()).then_some(references)
}
