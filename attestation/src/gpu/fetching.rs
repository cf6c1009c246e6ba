//! For a cache of collateral: what to ask NVIDIA's services for, and checks of their answers.

use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    Architecture,
    chain::{self, Chain, Purpose},
    device::Device,
    inputs::{self, Inputs},
    ocsp::{self, Response},
    rim::{Rim, Version},
};
use crate::{Code, NamedBytes, Reason, encoding::as_text, reason::require, x509::Certificate};

/// The collateral that some GPUs need, without repeats.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Needs {
    /// The manifests. Each brings further status queries, which [`check_rim`] returns.
    pub rims: Vec<RimQuery>,
    /// The devices' certificates.
    pub statuses: Vec<StatusQuery>,
    /// Whether the GPUs are under the test root, of which NVIDIA knows nothing.
    pub simulated: bool,
}

/// A manifest or an OCSP response that is authentic and in date.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checked {
    /// The same for every edition, and equal to its query's.
    pub key: String,
    /// For a manifest, which has no date, when its signer's certificate began.
    pub issued: DateTime<Utc>,
    /// When verification will begin to refuse it.
    pub expires: DateTime<Utc>,
    /// Whether it is under the test root. Its key then starts with `simulated/`.
    pub simulated: bool,
    /// For a manifest, the certificates that signed it.
    pub statuses: Vec<StatusQuery>,
}

/// What a bundle or a bare report needs. Nothing is named until every chain and signature has
/// verified, so a stranger cannot choose what is fetched. `collateral` gives a bare report's chain.
pub fn needs(
    evidence: &[u8],
    collateral: &[NamedBytes],
    at: DateTime<Utc>,
) -> Result<Needs, Reason> {
    let inputs = Inputs::of_file(evidence, collateral)?;
    let mut needs = Needs::default();
    for (index, gpu) in inputs.gpus.iter().enumerate() {
        let device = Device::authenticate(gpu)?;
        device.chain.check_dates(at)?;
        require!(
            index == 0 || needs.simulated == device.chain.simulated,
            UntrustedRoot,
            "the bundle mixes real and simulated GPUs"
        );
        needs.simulated = device.chain.simulated;
        needs.rims.extend(device.rim_queries()?.map(|query| query.under(needs.simulated)));
        needs.statuses.extend(StatusQuery::along(&device.chain).into_iter().skip(1));
    }
    needs.rims.sort_by_key(RimQuery::key);
    needs.rims.dedup_by_key(|query| query.key());
    needs.statuses.sort_by_cached_key(StatusQuery::key);
    needs.statuses.dedup_by_key(|query| query.key());
    Ok(needs)
}

/// Keeps what anyone can sign from ever taking the place of NVIDIA's in a cache.
fn labelled(key: &str, simulated: bool) -> String {
    if simulated { format!("simulated/{key}") } else { key.to_owned() }
}

/// A manifest to fetch. It serializes, so that a cache can ask again later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RimQuery {
    id: String,
    key: String,
    architecture: Architecture,
    version: Version,
    simulated: bool,
}

impl RimQuery {
    pub(super) fn new(
        id: String,
        architecture: Architecture,
        chip: &str,
        version: Version,
    ) -> Self {
        Self { id, key: version.key(chip), architecture, version, simulated: false }
    }

    fn under(self, simulated: bool) -> Self {
        Self { simulated, ..self }
    }

    /// The last segment of the RIM service's URL, `/v1/rim/{id}`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The name to cache the manifest under.
    pub fn key(&self) -> String {
        labelled(&self.key, self.simulated)
    }

    pub(super) fn is_met_by(&self, rim: &Rim) -> bool {
        self.architecture == rim.architecture && self.version == rim.version
    }
}

/// Takes the manifest out of the RIM service's JSON. Its other fields are unsigned, and not read.
pub fn read_rim_answer(json: &[u8]) -> Result<Vec<u8>, Reason> {
    #[derive(Deserialize)]
    struct Answer {
        rim: String,
    }
    let Answer { rim } = serde_json::from_slice(json).map_err(|error| {
        Reason::new(Code::RimInvalid, format!("the RIM service's answer is unreadable: {error}"))
    })?;
    let document = as_text(&inputs::decoded(rim.as_bytes())).to_vec();
    require!(document.starts_with(b"<"), RimInvalid, "the RIM service's answer holds no XML");
    Ok(document)
}

/// Checks a manifest, as XML or as the service's JSON. Give the query if it was fetched for one.
pub fn check_rim(
    file: &[u8],
    query: Option<&RimQuery>,
    at: DateTime<Utc>,
) -> Result<Checked, Reason> {
    let document = inputs::as_rim(file)
        .ok_or_else(|| Reason::new(Code::RimInvalid, "this is no reference manifest"))?;
    let rim = Rim::authenticate("the manifest", &document)?;
    rim.chain.check_dates(at)?;
    let simulated = rim.chain.simulated;
    if let Some(query) = query {
        require!(query.is_met_by(&rim), RimInvalid, "{} came in place of {}", rim.key, query.id);
        require!(
            query.simulated == simulated,
            UntrustedRoot,
            "only one of {} and its GPU is simulated",
            query.id
        );
    }
    let (issued, until) = rim.chain.leaf.period();
    Ok(Checked {
        key: query.map_or_else(|| labelled(&rim.key, simulated), RimQuery::key),
        issued,
        expires: rim.chain.issuers.iter().map(|it| it.period().1).fold(until, DateTime::min),
        simulated,
        statuses: StatusQuery::along(&rim.chain),
    })
}

/// A certificate whose status to fetch. It serializes as its chain in PEM, which is verified again
/// when it is read: an exported response can only be checked together with its query.
#[derive(Clone)]
pub struct StatusQuery {
    subject: Certificate,
    issuer: Certificate,
    above: Vec<Certificate>,
    simulated: bool,
}

impl StatusQuery {
    fn along(chain: &Chain) -> Vec<Self> {
        let queries = chain.links().enumerate().map(|(index, (subject, issuer))| Self {
            subject: subject.clone(),
            issuer: issuer.clone(),
            above: chain.issuers.iter().skip(index + 1).cloned().collect(),
            simulated: chain.simulated,
        });
        queries.collect()
    }

    fn from_pem(text: &str) -> Result<Self, Reason> {
        let mut certificates = Vec::new();
        inputs::add_certificates(&mut certificates, "a status query", text.as_bytes())?;
        let root = certificates.iter().find_map(chain::pinned);
        let chain = Chain::build(&certificates, root.map_or(Purpose::Device, |(it, _)| it))?;
        let first = Self::along(&chain).into_iter().next();
        first.ok_or_else(|| Reason::new(Code::CollateralMissing, "a root has no status"))
    }

    /// The name to cache the response under.
    pub fn key(&self) -> String {
        let issuer = hex::encode(digest(&SHA256, self.issuer.public_key()));
        let serial = hex::encode(self.subject.serial_number());
        labelled(&format!("nvidia-ocsp/{issuer}/{serial}"), self.simulated)
    }

    /// The body to POST as `application/ocsp-request`. The nonce must be random.
    pub fn request(&self, nonce: &[u8; 16]) -> Vec<u8> {
        ocsp::request(&self.subject, &self.issuer, nonce)
    }

    /// Checks a response, and its nonce if one was sent. One that says "revoked" passes: it has to
    /// be cached, so that verification sees it.
    pub fn check(
        &self,
        response: &[u8],
        nonce: Option<&[u8; 16]>,
        at: DateTime<Utc>,
    ) -> Result<Checked, Reason> {
        let der = inputs::decoded(response);
        let response = Response::parse("the answer", &der)?;
        require!(
            response.is_about(&self.subject, &self.issuer),
            OcspInvalid,
            "the OCSP response is not about {:?}",
            self.subject.name()
        );
        response.check_signature(&self.issuer, at)?;
        nonce.map_or(Ok(()), |nonce| response.check_nonce(nonce))?;
        response.check_dates(&self.subject, at)?;
        Ok(Checked {
            key: self.key(),
            issued: response.issued,
            expires: response.expires,
            simulated: self.simulated,
            statuses: Vec::new(),
        })
    }
}

impl fmt::Debug for StatusQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StatusQuery").field(&self.subject.name()).finish()
    }
}

impl Serialize for StatusQuery {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let chain = [&self.subject, &self.issuer].into_iter().chain(&self.above);
        let blocks: Vec<_> = chain.map(|it| pem::Pem::new("CERTIFICATE", it.der())).collect();
        serializer.serialize_str(&pem::encode_many(&blocks))
    }
}

impl<'de> Deserialize<'de> for StatusQuery {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_pem(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
