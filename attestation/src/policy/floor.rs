//! The oldest SEV-SNP firmware to accept. AMD's collateral rates none, so the operator must.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Digest;
use crate::{FirmwareVersion, Reason, SnpClaims, SnpTcb, reason::require};

/// Levels are comparable only within one product.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct Floors {
    milan: Option<Floor>,
    genoa: Option<Floor>,
    turin: Option<Floor>,
}

/// Every component is required, so that none is left open by oversight.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct Floor {
    fmc: Option<u8>,
    bootloader: u8,
    tee: u8,
    snp: u8,
    microcode: u8,
    #[serde(default)]
    #[schemars(with = "String")]
    firmware: FirmwareVersion,
    #[serde(default)]
    mitigations: u64,
}

impl Floors {
    fn all(&self) -> impl Iterator<Item = (&'static str, &Floor)> {
        let Self { milan, genoa, turin } = self;
        let all = [("Milan", milan), ("Genoa", genoa), ("Turin", turin)];
        all.into_iter().filter_map(|(product, floor)| Some((product, floor.as_ref()?)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    pub(super) fn of(&self, product: &str) -> Option<&Floor> {
        self.all().find_map(|(name, floor)| (name == product).then_some(floor))
    }

    pub(super) fn validate(&self) -> Result<(), &'static str> {
        if self.all().any(|(product, floor)| floor.fmc.is_some() != (product == "Turin")) {
            return Err("`snp.floors.turin` must set `fmc`, and no other product has one");
        }
        Ok(())
    }

    pub(super) fn digest(&self, digest: &mut Digest) {
        for (product, floor) in self.all() {
            let Floor { fmc, bootloader, tee, snp, microcode, firmware, mitigations } = floor;
            digest
                .add("snp.floors", format_args!("{product} {bootloader} {tee} {snp} {microcode}"));
            digest.each("fmc", fmc);
            digest.if_set("firmware", firmware);
            digest.if_set("mitigations", mitigations);
        }
    }
}

impl Floor {
    /// A guest launched on old firmware may have been broken into before the update, and the host
    /// can go back to the committed one. The current TCB is never below the reported one.
    pub(super) fn check_levels(&self, claims: &SnpClaims) -> Result<(), Reason> {
        let &Self { fmc, bootloader, tee, snp, microcode, firmware, .. } = self;
        let floor = SnpTcb { fmc, bootloader, tee, snp, microcode };
        let tcb = &claims.tcb;
        let mut lagging = Vec::new();
        for (which, tcb) in
            [("reported", tcb.reported), ("committed", tcb.committed), ("launch", tcb.launch)]
        {
            lagging.extend(tcb.below(floor).map(|(name, found, required)| {
                format!("{which} {name} is {found} and must be at least {required}")
            }));
        }
        for (which, found) in
            [("current", claims.firmware), ("committed", claims.committed_firmware)]
        {
            if found < firmware {
                lagging
                    .push(format!("{which} firmware is {found} and must be at least {firmware}"));
            }
        }
        require!(
            lagging.is_empty(),
            TcbBelowFloor,
            "the host is below the policy's `snp.floors`: {}",
            lagging.join("; ")
        );
        Ok(())
    }

    pub(super) fn check_mitigations(&self, claims: &SnpClaims) -> Result<(), Reason> {
        let required = self.mitigations;
        let Some(vectors) = claims.mitigations else {
            require!(
                required == 0,
                MitigationMissing,
                "the policy requires the mitigations {required:#x}, and a version {} report lists \
                 none: the host's firmware must make version 5",
                claims.report_version
            );
            return Ok(());
        };
        for (which, found) in [("launch", vectors.launch), ("current", vectors.current)] {
            require!(
                found & required == required,
                MitigationMissing,
                "the {which} mitigation vector is {found:#x}, and the policy requires the bits \
                 {required:#x}"
            );
        }
        Ok(())
    }
}
