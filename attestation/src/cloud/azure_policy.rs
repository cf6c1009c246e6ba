//! The policy table `azure`: which paravisors to believe, and what their vTPM must have measured.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Digest, Judgement, VtpmClaims,
    table::{judgement, not_empty},
};
use crate::{Hex, Measured, Reason, reason::require};

/// Between them these cover the boot loader, secure boot's state, the kernel, the initrd and the
/// command line, under GRUB or in a unified kernel image.
pub(crate) const BOOT_PCRS: [usize; 6] = [4, 7, 8, 9, 11, 12];

/// The table `azure`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct AzurePolicy {
    /// Apart from `snp.measurements`, since any other guest could make up claims and registers.
    #[serde(deserialize_with = "not_empty")]
    paravisors: BTreeSet<Hex<48>>,
    #[serde(default, deserialize_with = "not_empty")]
    pcrs: BTreeSet<Image>,
    #[serde(default)]
    allow_insecure_boot: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "BTreeMap<String, Hex<32>>")]
#[schemars(inline, !try_from, with = "BTreeMap<String, Hex<32>>")]
struct Image(BTreeMap<usize, Hex<32>>);

impl TryFrom<BTreeMap<String, Hex<32>>> for Image {
    type Error = String;

    fn try_from(table: BTreeMap<String, Hex<32>>) -> Result<Self, String> {
        if table.is_empty() {
            return Err("a table of PCRs must name at least one".to_owned());
        }
        // The guest can reset some of the higher ones, and then give them any value.
        let register = |(name, value): (String, _)| {
            let index = (0..16).find(|index| name == format!("pcr{index}"));
            Ok((index.ok_or_else(|| format!("{name:?} is not one of `pcr0` to `pcr15`"))?, value))
        };
        table.into_iter().map(register).collect::<Result<_, _>>().map(Self)
    }
}

impl Image {
    fn differences(&self, claims: &VtpmClaims) -> Vec<String> {
        let registers = claims.pcrs.iter().enumerate();
        registers
            .filter(|(index, found)| self.0.get(index).is_some_and(|wanted| wanted != *found))
            .map(|(index, found)| format!("pcr{index} is {found}"))
            .collect()
    }

    fn covers_boot(&self) -> bool {
        BOOT_PCRS.iter().all(|index| self.0.contains_key(index))
    }
}

impl AzurePolicy {
    /// `Boot` where a matching table names all the boot registers, and otherwise `Firmware`.
    pub fn judge(&self, claims: &VtpmClaims) -> Judgement {
        let boot = |image: &Image| image.covers_boot() && image.differences(claims).is_empty();
        let measured = if self.pcrs.iter().any(boot) { Measured::Boot } else { Measured::Firmware };
        let checks = [
            check_paravisor(&self.paravisors, &claims.paravisor, "azure"),
            self.check_pcrs(claims),
            check_secure_boot(claims.secure_boot || self.allow_insecure_boot, "azure"),
        ];
        judgement(measured, checks)
    }

    /// Feeds the table to a policy's digest.
    pub fn digest(&self, add: Digest<'_>) {
        let Self { paravisors, pcrs, allow_insecure_boot } = self;
        paravisors.iter().for_each(|paravisor| add("azure.paravisors", paravisor));
        for Image(image) in pcrs {
            let values: Vec<_> =
                image.iter().map(|(index, value)| format!("{index}={value}")).collect();
            add("azure.pcrs", &values.join(","));
        }
        if *allow_insecure_boot {
            add("azure.allow_insecure_boot", allow_insecure_boot);
        }
    }

    fn check_pcrs(&self, claims: &VtpmClaims) -> Result<(), Reason> {
        let nearest = self.pcrs.iter().map(|image| image.differences(claims)).min_by_key(Vec::len);
        let nearest = nearest.unwrap_or_default();
        require!(
            nearest.is_empty(),
            MeasurementMismatch,
            "no entry of the policy's `azure.pcrs` matches; unlike in the nearest, {}",
            nearest.join(", ")
        );
        Ok(())
    }
}

pub(super) fn check_paravisor(
    named: &BTreeSet<Hex<48>>,
    found: &Hex<48>,
    table: &str,
) -> Result<(), Reason> {
    require!(
        named.contains(found),
        MeasurementMismatch,
        "the measurement {found} is not in the policy's `{table}.paravisors`"
    );
    Ok(())
}

pub(super) fn check_secure_boot(on_or_waived: bool, table: &str) -> Result<(), Reason> {
    require!(
        on_or_waived,
        GuestConfiguration,
        "secure boot is off: turn it on, or set `{table}.allow_insecure_boot = true` in the policy"
    );
    Ok(())
}
