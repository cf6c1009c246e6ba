//! An operator's statement of which GPUs to accept. Whatever it does not name is refused.

use std::{collections::BTreeSet, fmt::Display};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Architecture, Claims, DriverVersion, Findings, Mode, Unchecked, VbiosVersion, inputs::MAX_GPUS,
};
use crate::{Code, Reason, reason::require};

/// The table `gpu` of a policy. It can only be deserialized, so one that exists is valid.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "Table")]
#[schemars(inline, !try_from, with = "Table")]
pub struct Policy(Table);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(inline)]
struct Table {
    #[schemars(with = "BTreeSet<String>")]
    architectures: BTreeSet<Architecture>,
    #[schemars(with = "BTreeSet<String>")]
    modes: BTreeSet<Mode>,
    #[schemars(with = "BTreeSet<String>")]
    drivers: BTreeSet<DriverVersion>,
    #[schemars(with = "Option<String>")]
    min_driver: Option<DriverVersion>,
    #[schemars(with = "BTreeSet<String>")]
    vbios: BTreeSet<VbiosVersion>,
    #[schemars(with = "BTreeSet<String>")]
    min_vbios: BTreeSet<VbiosVersion>,
    min_count: usize,
    max_count: usize,
    allow_missing_ocsp: bool,
    allow_missing_fwid: bool,
    allow_unchecked_switches: bool,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            architectures: BTreeSet::new(),
            modes: BTreeSet::new(),
            drivers: BTreeSet::new(),
            min_driver: None,
            vbios: BTreeSet::new(),
            min_vbios: BTreeSet::new(),
            min_count: 1,
            max_count: MAX_GPUS,
            allow_missing_ocsp: false,
            allow_missing_fwid: false,
            allow_unchecked_switches: false,
        }
    }
}

impl TryFrom<Table> for Policy {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        let families: BTreeSet<_> = table.min_vbios.iter().map(family).collect();
        Err(if table.architectures.is_empty() {
            "`gpu.architectures` must name \"hopper\" or \"blackwell\"".into()
        } else if table.modes.is_empty() {
            "`gpu.modes` must name \"spt\", \"mpt\", \"ppcie\" or \"unstated\"".into()
        } else if table.drivers.is_empty() && table.min_driver.is_none() {
            "set `gpu.drivers` or `gpu.min_driver`".into()
        } else if table.vbios.is_empty() && table.min_vbios.is_empty() {
            "set `gpu.vbios` or `gpu.min_vbios`".into()
        } else if families.len() < table.min_vbios.len() {
            "`gpu.min_vbios` has two floors that start with the same number".into()
        } else if table.min_count > table.max_count || !(1..=MAX_GPUS).contains(&table.max_count) {
            format!("`gpu.max_count` must be from 1 to {MAX_GPUS}, and at least `gpu.min_count`")
        } else {
            return Ok(Self(table));
        })
    }
}

/// A VBIOS version starts with its chip's number, and those of two chips do not compare.
fn family(version: &VbiosVersion) -> u8 {
    let [family, ..] = version.0;
    family
}

impl Policy {
    /// Everything that this policy has against the findings, apart from their own `reasons`.
    /// `None` stands for evidence that has no GPUs.
    pub fn objections(&self, findings: Option<&Findings>, trusts_simulated: bool) -> Vec<Reason> {
        let table = &self.0;
        let Some(findings) = findings else { return Vec::from_iter(table.check_count(0).err()) };
        let mut checks = vec![
            check_root(findings, trusts_simulated),
            table.check_count(findings.claims.len()),
            check_rims_given(&findings.unchecked),
        ];
        checks.extend(findings.unchecked.iter().map(|unchecked| table.check_waived(*unchecked)));
        for gpu in &findings.claims {
            checks.extend([table.check_kind(gpu), table.check_driver(gpu), table.check_vbios(gpu)]);
        }
        let mut objections = Findings::default();
        objections.refuse(checks.into_iter().filter_map(Result::err));
        objections.reasons
    }

    /// Gives `add` each key and value, for a digest. Order, repeats, spelling and defaults written
    /// out do not change them.
    pub fn describe(&self, mut add: impl FnMut(&str, &dyn Display)) {
        // No `..` in this pattern: a new key must not be left out unnoticed.
        let Table {
            architectures,
            modes,
            drivers,
            min_driver,
            vbios,
            min_vbios,
            min_count,
            max_count,
            allow_missing_ocsp,
            allow_missing_fwid,
            allow_unchecked_switches,
        } = &self.0;
        let plain = |driver: &DriverVersion| driver.numbers().map(|it| it.to_string()).join(".");
        architectures.iter().for_each(|it| add("gpu.architectures", &it.name()));
        modes.iter().for_each(|it| add("gpu.modes", &it.name()));
        drivers.iter().for_each(|it| add("gpu.drivers", &plain(it)));
        min_driver.iter().for_each(|it| add("gpu.min_driver", &plain(it)));
        vbios.iter().for_each(|it| add("gpu.vbios", it));
        min_vbios.iter().for_each(|it| add("gpu.min_vbios", it));
        add("gpu.min_count", min_count);
        add("gpu.max_count", max_count);
        add("gpu.allow_missing_ocsp", allow_missing_ocsp);
        add("gpu.allow_missing_fwid", allow_missing_fwid);
        add("gpu.allow_unchecked_switches", allow_unchecked_switches);
    }
}

fn check_root(findings: &Findings, trusts_simulated: bool) -> Result<(), Reason> {
    require!(
        trusts_simulated || !findings.simulated,
        SimulatedRoot,
        "a GPU is simulated, which anyone can forge; it passes only under a policy whose `roots` \
         names \"simulated\""
    );
    Ok(())
}

/// No policy can waive this: only the manifests show that secure boot is on and debug is off.
pub(super) fn check_rims_given(unchecked: &[Unchecked]) -> Result<(), Reason> {
    for (missing, part) in [(Unchecked::DriverRim, "driver"), (Unchecked::VbiosRim, "VBIOS")] {
        require!(
            !unchecked.contains(&missing),
            RimMissing,
            "NVIDIA's reference manifest for a GPU's {part} was not given or fetched"
        );
    }
    Ok(())
}

impl Table {
    fn check_count(&self, count: usize) -> Result<(), Reason> {
        require!(
            (self.min_count..=self.max_count).contains(&count),
            GpuNotAllowed,
            "the evidence proves {count} GPUs, and the policy asks for {} to {}",
            self.min_count,
            self.max_count
        );
        Ok(())
    }

    fn check_waived(&self, unchecked: Unchecked) -> Result<(), Reason> {
        let (code, problem, key) = match unchecked {
            Unchecked::Ocsp if !self.allow_missing_ocsp => {
                (Code::OcspMissing, "a certificate's status is not known", "allow_missing_ocsp")
            }
            Unchecked::Fwid if !self.allow_missing_fwid => {
                (Code::FwidMismatch, "a GPU's driver reports no firmware id", "allow_missing_fwid")
            }
            Unchecked::Switches if !self.allow_unchecked_switches => {
                (Code::GpuNotAllowed, "the switches are not verified", "allow_unchecked_switches")
            }
            _ => return Ok(()),
        };
        Err(Reason::new(code, format!("{problem}, and the policy does not set `gpu.{key}`")))
    }

    fn check_kind(&self, gpu: &Claims) -> Result<(), Reason> {
        require!(
            self.architectures.contains(&gpu.architecture),
            GpuNotAllowed,
            "the policy's `gpu.architectures` does not name {:?}",
            gpu.architecture.name()
        );
        require!(
            self.modes.contains(&gpu.mode),
            GpuNotAllowed,
            "the policy's `gpu.modes` does not name {:?}",
            gpu.mode.name()
        );
        Ok(())
    }

    fn check_driver(&self, gpu: &Claims) -> Result<(), Reason> {
        check_version("driver", &gpu.driver, ("drivers", &self.drivers), self.min_driver.as_ref())
    }

    fn check_vbios(&self, gpu: &Claims) -> Result<(), Reason> {
        let floor = self.min_vbios.iter().find(|floor| family(floor) == family(&gpu.vbios));
        require!(
            floor.is_some() || self.min_vbios.is_empty(),
            GpuNotAllowed,
            "the policy's `gpu.min_vbios` has no floor for the chip of VBIOS {}",
            gpu.vbios
        );
        check_version("VBIOS", &gpu.vbios, ("vbios", &self.vbios), floor)
    }
}

fn check_version<V: Ord + Display>(
    part: &str,
    found: &V,
    (key, listed): (&str, &BTreeSet<V>),
    floor: Option<&V>,
) -> Result<(), Reason> {
    require!(
        listed.is_empty() || listed.contains(found),
        GpuNotAllowed,
        "the {part} {found} is not in the policy's `gpu.{key}`"
    );
    let Some(floor) = floor else { return Ok(()) };
    require!(
        found >= floor,
        TcbBelowFloor,
        "a GPU's {part} is {found}; the policy requires {floor}"
    );
    Ok(())
}
