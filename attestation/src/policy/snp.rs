//! A policy's `snp` table.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::{
    Assessment, Deadline, Digest, Measured, Root,
    floor::Floors,
    reference::{self, Terms},
    settings::{self, GUEST_POLICY, PLATFORM_INFO, Settings},
    values::{Entry, Time, not_empty},
};
use crate::{Code, Hex, Reason, SnpClaims, Unchecked, findings::Findings, reason::require};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct Snp {
    #[serde(default, deserialize_with = "not_empty")]
    measurements: BTreeSet<Image>,
    #[serde(default, deserialize_with = "vmpl")]
    vmpl: u32,
    #[serde(default)]
    allow_missing_crl: bool,
    #[serde(default)]
    vlek_providers: BTreeSet<String>,
    #[serde(default)]
    floors: Floors,
    #[serde(default)]
    allow_missing_floor: bool,
    #[serde(default)]
    allow_provisional_firmware: bool,
    #[serde(default, deserialize_with = "settings::guest_policy")]
    guest_policy: Settings,
    #[serde(default, deserialize_with = "settings::platform_info")]
    platform_info: Settings,
    #[serde(default, deserialize_with = "not_empty")]
    host_data: BTreeSet<Hex<32>>,
    #[serde(default, deserialize_with = "not_empty")]
    id_keys: BTreeSet<Hex<48>>,
    #[serde(default, deserialize_with = "not_empty")]
    author_keys: BTreeSet<Hex<48>>,
    #[serde(default)]
    min_guest_svn: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "Entry<Hex<48>, WrittenImage>")]
#[schemars(inline, !try_from, with = "Entry<Hex<48>, WrittenImage>")]
struct Image {
    measurement: Hex<48>,
    terms: Terms,
    /// Whether `measured` is written.
    declared: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct WrittenImage {
    measurement: Hex<48>,
    measured: Option<Measured>,
    because: Option<String>,
    valid_from: Option<Time>,
    valid_until: Option<Time>,
}

impl TryFrom<Entry<Hex<48>, WrittenImage>> for Image {
    type Error = &'static str;

    fn try_from(entry: Entry<Hex<48>, WrittenImage>) -> Result<Self, Self::Error> {
        Ok(match entry {
            Entry::Short(measurement) => Self { measurement, terms: Terms::PLAIN, declared: false },
            Entry::Table(table) => Self {
                measurement: table.measurement,
                declared: table.measured.is_some(),
                terms: Terms::new(
                    table.measured,
                    table.because,
                    table.valid_from,
                    table.valid_until,
                )?,
            },
        })
    }
}

fn vmpl<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        level @ 0..=3 => Ok(level),
        other => Err(de::Error::custom(format_args!("a VMPL is 0, 1, 2 or 3, not {other}"))),
    }
}

/// The sign that a cloud launched the guest with its own firmware. Not every cloud leaves one.
pub(super) fn firmware_only(claims: &SnpClaims) -> Option<&'static str> {
    let ids = [claims.family_id, claims.image_id].map(|id| u128::from_le_bytes(id.0));
    if claims.signing_key == "vlek" {
        Some("a cloud provider's VLEK signed the report")
    } else if ids == [1, 2] {
        Some("the guest has the family and image ids that Azure gives")
    } else {
        None
    }
}

impl Snp {
    pub(super) fn validate(&self) -> Result<(), &'static str> {
        if self.min_guest_svn > 0 && self.id_keys.is_empty() && self.author_keys.is_empty() {
            return Err(
                "`snp.min_guest_svn` needs `snp.id_keys` or `snp.author_keys`: a host can \
                        sign any SVN with a key of its own",
            );
        }
        self.floors.validate()
    }

    pub(super) fn names_images(&self) -> bool {
        !self.measurements.is_empty()
    }

    pub(super) fn assess_image(
        &self,
        claims: &SnpClaims,
        root: Root,
        accepted: &BTreeSet<Measured>,
        assessment: &mut Assessment,
    ) {
        let found = claims.measurement;
        let matching = self.measurements.iter().filter(|image| image.measurement == found);
        // A real launch covers only firmware unless its host asked for more, and no report says.
        // Without a product the chain has failed, which is the reason to give.
        let is_real = root != Root::Simulated && claims.product.is_some();
        let terms = matching.map(|image| match image.declared || !is_real {
            true => image.terms.clone(),
            false => image.terms.of_firmware(),
        });
        let terms: Vec<_> = terms.collect();
        reference::assess(terms.iter(), firmware_only(claims), accepted, assessment, || {
            format!("the measurement {found} is not in the policy's `snp.measurements`")
        });
    }

    pub(super) fn assess_platform(
        &self,
        claims: &SnpClaims,
        findings: &Findings,
        assessment: &mut Assessment,
    ) {
        for result in [
            self.check_vmpl(claims),
            self.check_vlek(claims),
            self.check_crl(&findings.unchecked),
            self.check_committed(claims),
            GUEST_POLICY.check(&self.guest_policy, claims.policy),
            PLATFORM_INFO.check(&self.platform_info, claims.platform_info),
            check_listed("host_data", &self.host_data, Some(claims.host_data)),
            check_listed("id_keys", &self.id_keys, claims.id_key),
            check_listed("author_keys", &self.author_keys, claims.author_key),
            self.check_guest_svn(claims),
        ] {
            assessment.check(result);
        }
        self.assess_floor(claims, findings.root, assessment);
    }

    pub(super) fn deadlines(&self) -> impl Iterator<Item = Deadline> {
        self.measurements.iter().filter_map(|Image { measurement, terms, .. }| {
            terms.deadline(format_args!("the SEV-SNP measurement {measurement}"))
        })
    }

    pub(super) fn digest(&self, digest: &mut Digest) {
        let Self {
            measurements,
            vmpl,
            allow_missing_crl,
            vlek_providers,
            floors,
            allow_missing_floor,
            allow_provisional_firmware,
            guest_policy,
            platform_info,
            host_data,
            id_keys,
            author_keys,
            min_guest_svn,
        } = self;
        for Image { measurement, terms, declared } in measurements {
            digest.add("snp.measurements", measurement);
            digest.if_set("declared", declared);
            terms.digest(digest);
        }
        digest.if_set("snp.vmpl", vmpl);
        digest.if_set("snp.allow_missing_crl", allow_missing_crl);
        digest.each("snp.vlek_providers", vlek_providers);
        floors.digest(digest);
        digest.if_set("snp.allow_missing_floor", allow_missing_floor);
        digest.if_set("snp.allow_provisional_firmware", allow_provisional_firmware);
        GUEST_POLICY.digest(guest_policy, digest);
        PLATFORM_INFO.digest(platform_info, digest);
        digest.each("snp.host_data", host_data);
        digest.each("snp.id_keys", id_keys);
        digest.each("snp.author_keys", author_keys);
        digest.if_set("snp.min_guest_svn", min_guest_svn);
    }

    fn assess_floor(&self, claims: &SnpClaims, root: Root, assessment: &mut Assessment) {
        // Without a product the chain has failed, and the evidence is refused already.
        let Some(product) = claims.product else { return };
        if let Some(floor) = self.floors.of(product) {
            assessment.floor_applied = true;
            assessment.check(floor.check_levels(claims));
            assessment.check(floor.check_mitigations(claims));
        } else if self.allow_missing_floor {
            assessment
                .warn(format!("a policy has no floor for {product}, and accepts any firmware"));
        } else if root != Root::Simulated || !self.floors.is_empty() {
            let message = format!(
                "the policy has no floor for {product}, so old firmware would pass: set \
                 `snp.floors.{}` (`lazaret attest verify --print-policy` prints one), or \
                 `snp.allow_missing_floor = true`",
                product.to_lowercase()
            );
            assessment.check(Err(Reason::new(Code::TcbBelowFloor, message)));
        }
    }

    fn check_vmpl(&self, claims: &SnpClaims) -> Result<(), Reason> {
        require!(
            claims.vmpl == self.vmpl,
            VmplMismatch,
            "the report is for VMPL {}, and the policy's `snp.vmpl` is {}",
            claims.vmpl,
            self.vmpl
        );
        Ok(())
    }

    fn check_vlek(&self, claims: &SnpClaims) -> Result<(), Reason> {
        let Some(provider) = &claims.vlek_provider else { return Ok(()) };
        require!(
            self.vlek_providers.contains(provider),
            VlekNotAllowed,
            "the report is signed by a VLEK of {provider:?}, which is not in the policy's \
             `snp.vlek_providers`"
        );
        Ok(())
    }

    fn check_crl(&self, unchecked: &[Unchecked]) -> Result<(), Reason> {
        require!(
            self.allow_missing_crl || !unchecked.contains(&Unchecked::Revocation),
            CrlMissing,
            "revocation cannot be checked: send AMD's CRL with the evidence, or set \
             `snp.allow_missing_crl = true` in the policy"
        );
        Ok(())
    }

    fn check_committed(&self, claims: &SnpClaims) -> Result<(), Reason> {
        let uncommitted = uncommitted(claims);
        require!(
            self.allow_provisional_firmware || uncommitted.is_empty(),
            TcbProvisional,
            "the host can still roll back its firmware ({}): it must commit the update, or the \
             policy must set `snp.allow_provisional_firmware = true`",
            uncommitted.join("; ")
        );
        Ok(())
    }

    fn check_guest_svn(&self, claims: &SnpClaims) -> Result<(), Reason> {
        require!(
            claims.guest_svn >= self.min_guest_svn,
            LaunchIdentity,
            "the guest SVN is {}, and the policy's `snp.min_guest_svn` is {}",
            claims.guest_svn,
            self.min_guest_svn
        );
        Ok(())
    }
}

/// What the host runs and has not committed to.
pub(super) fn uncommitted(claims: &SnpClaims) -> Vec<String> {
    let levels = claims.tcb.committed.below(claims.tcb.current);
    let levels = levels.map(|(name, old, new)| format!("{name} {new} runs and {old} is committed"));
    let (new, old) = (claims.firmware, claims.committed_firmware);
    let version = (new != old).then(|| format!("firmware {new} runs and {old} is committed"));
    levels.chain(version).collect()
}

/// A key that the policy leaves out allows any value.
fn check_listed<const N: usize>(
    key: &str,
    allowed: &BTreeSet<Hex<N>>,
    found: Option<Hex<N>>,
) -> Result<(), Reason> {
    require!(
        allowed.is_empty() || found.is_some_and(|found| allowed.contains(&found)),
        LaunchIdentity,
        "the policy's `snp.{key}` does not list what the report has: {}",
        found.map_or("none".to_owned(), |found| found.to_string())
    );
    Ok(())
}
