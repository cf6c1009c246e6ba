//! A policy's `tdx` table.

use std::collections::BTreeSet;

use dcap_qvl::tcb_info::TcbStatus;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Assessment, Deadline, Digest, Measured,
    reference::{self, Terms},
    values::{Entry, Time, not_empty},
};
use crate::{
    Hex, Reason, TdxClaims, TdxTcb,
    reason::{printable, require},
    tdx::{check_service_tds, check_status},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct Tdx {
    #[serde(default, deserialize_with = "not_empty")]
    measurements: BTreeSet<Image>,
    #[serde(default)]
    min_evaluation_data_number: u32,
    #[serde(default)]
    accept_statuses: BTreeSet<Status>,
    #[serde(default)]
    accept_advisories: BTreeSet<String>,
    #[serde(default, deserialize_with = "not_empty")]
    xfam: BTreeSet<Hex<8>>,
    #[serde(default, deserialize_with = "not_empty")]
    mr_config_ids: BTreeSet<Hex<48>>,
    #[serde(default)]
    service_tds: BTreeSet<Hex<48>>,
}

/// MRTD covers only the firmware, so RTMR0 to RTMR2 (hardware, kernel, initrd) are required too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenImage")]
#[schemars(inline, !try_from, with = "WrittenImage")]
struct Image {
    /// MRTD, then RTMR0 to RTMR3.
    registers: [Option<Hex<48>>; 5],
    terms: Terms,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct WrittenImage {
    mrtd: Hex<48>,
    rtmr0: Hex<48>,
    rtmr1: Hex<48>,
    rtmr2: Hex<48>,
    rtmr3: Option<Hex<48>>,
    measured: Option<Measured>,
    because: Option<String>,
    valid_from: Option<Time>,
    valid_until: Option<Time>,
}

impl TryFrom<WrittenImage> for Image {
    type Error = &'static str;

    fn try_from(table: WrittenImage) -> Result<Self, Self::Error> {
        let WrittenImage { mrtd, rtmr0, rtmr1, rtmr2, rtmr3, .. } = table;
        Ok(Self {
            registers: [Some(mrtd), Some(rtmr0), Some(rtmr1), Some(rtmr2), rtmr3],
            terms: Terms::new(table.measured, table.because, table.valid_from, table.valid_until)?,
        })
    }
}

impl Image {
    /// The quote's registers that are not this image's.
    fn differences(&self, claims: &TdxClaims) -> Vec<(&'static str, Hex<48>)> {
        let names = ["mrtd", "rtmr0", "rtmr1", "rtmr2", "rtmr3"].into_iter();
        let found = names.zip([claims.measurement].into_iter().chain(claims.rtmr));
        let pairs = found.zip(self.registers);
        let differing = pairs.filter(|((_, found), wanted)| wanted.is_some_and(|it| it != *found));
        differing.map(|(register, _)| register).collect()
    }
}

/// A status to accept besides `UpToDate`: for good, or for a grace period.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "Entry<TcbStatus, WrittenStatus>")]
#[schemars(inline, !try_from, with = "Entry<String, WrittenStatus>")]
struct Status {
    name: String,
    until: Option<Time>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct WrittenStatus {
    #[schemars(with = "String")]
    status: TcbStatus,
    until: Option<Time>,
}

impl TryFrom<Entry<TcbStatus, WrittenStatus>> for Status {
    type Error = &'static str;

    fn try_from(entry: Entry<TcbStatus, WrittenStatus>) -> Result<Self, Self::Error> {
        let (status, until) = match entry {
            Entry::Short(status) => (status, None),
            Entry::Table(WrittenStatus { status, until }) => (status, until),
        };
        match status {
            TcbStatus::Revoked => Err("no policy can accept the status Revoked"),
            TcbStatus::UpToDate if until.is_some() => Err("UpToDate is always accepted"),
            _ => Ok(Self { name: status.to_string(), until }),
        }
    }
}

/// The sign that the registers hold no kernel, as under Azure's paravisor.
pub(super) fn firmware_only(claims: &TdxClaims) -> Option<&'static str> {
    let [_, rtmr1, ..] = claims.rtmr;
    (rtmr1.0 == [0; 48]).then_some("nothing was measured into RTMR1")
}

impl Tdx {
    pub(super) fn names_images(&self) -> bool {
        !self.measurements.is_empty()
    }

    pub(super) fn assess_image(
        &self,
        claims: &TdxClaims,
        accepted: &BTreeSet<Measured>,
        assessment: &mut Assessment,
    ) {
        let images = || self.measurements.iter();
        let matching = images().filter(|image| image.differences(claims).is_empty());
        let terms = matching.map(|image| &image.terms);
        reference::assess(terms, firmware_only(claims), accepted, assessment, || {
            let nearest = images().map(|image| image.differences(claims)).min_by_key(Vec::len);
            let differing = nearest.into_iter().flatten();
            let differing: Vec<_> =
                differing.map(|(name, found)| format!("{name} is {found}")).collect();
            format!(
                "no entry of the policy's `tdx.measurements` matches; unlike in the nearest, {}",
                differing.join(", ")
            )
        });
    }

    pub(super) fn assess_platform(&self, claims: &TdxClaims, assessment: &mut Assessment) {
        assessment.check(self.check_xfam(claims));
        assessment.check(self.check_mr_config_id(claims));
        assessment.check(check_service_tds(claims, &self.service_tds));
        // Without a rating the quote has failed to verify, and is refused already.
        if let Some(tcb) = &claims.tcb {
            assessment.check(self.check_edition(tcb));
            let status = self.grant_status(tcb, assessment);
            assessment.check(status.and_then(|()| self.check_advisories(tcb)));
        }
    }

    pub(super) fn deadlines(&self) -> impl Iterator<Item = Deadline> {
        let images = self.measurements.iter().filter_map(|Image { registers, terms }| {
            let [mrtd, _, rtmr1, ..] = *registers;
            let (mrtd, rtmr1) = mrtd.zip(rtmr1)?;
            terms.deadline(format_args!("the TDX measurement with MRTD {mrtd} and RTMR1 {rtmr1}"))
        });
        images.chain(self.accept_statuses.iter().filter_map(|Status { name, until }| {
            let description = format!("the grace period for the TDX status {name}");
            until.map(|Time(at)| Deadline { at, description })
        }))
    }

    pub(super) fn digest(&self, digest: &mut Digest) {
        let Self {
            measurements,
            min_evaluation_data_number,
            accept_statuses,
            accept_advisories,
            xfam,
            mr_config_ids,
            service_tds,
        } = self;
        for Image { registers, terms } in measurements {
            let registers: String = registers.iter().flatten().map(Hex::to_string).collect();
            digest.add("tdx.measurements", registers);
            terms.digest(digest);
        }
        digest.if_set("tdx.min_evaluation_data_number", min_evaluation_data_number);
        for Status { name, until } in accept_statuses.iter().filter(|it| it.name != "UpToDate") {
            digest.add("tdx.accept_statuses", name);
            digest.each("until", until);
        }
        digest.each("tdx.accept_advisories", accept_advisories);
        digest.each("tdx.xfam", xfam);
        digest.each("tdx.mr_config_ids", mr_config_ids);
        digest.each("tdx.service_tds", service_tds);
    }

    fn grant_status(&self, tcb: &TdxTcb, assessment: &mut Assessment) -> Result<(), Reason> {
        let Err(refusal) = check_status(tcb) else { return Ok(()) };
        let entries = self.accept_statuses.iter().filter(|entry| entry.name == tcb.status);
        let (status, now) = (&tcb.status, Time(assessment.at));
        match entries.map(|entry| entry.until).max_by_key(|until| (until.is_none(), *until)) {
            Some(None) => Ok(()),
            Some(Some(until)) if now < until => {
                assessment.limit_time(Some(until.0));
                let warning = format!("a grace period runs until {until}: {}", refusal.message);
                assessment.warn(printable(&warning));
                Ok(())
            }
            Some(Some(until)) => Err(Reason::new(
                refusal.code,
                format!(
                    "the grace period ended at {until} (checked at {now}): {}",
                    refusal.message
                ),
            )),
            None => Err(Reason::new(
                refusal.code,
                format!("the policy's `tdx.accept_statuses` lacks {status}: {}", refusal.message),
            )),
        }
    }

    /// Accepting a status must not accept every flaw that is later found under it.
    fn check_advisories(&self, tcb: &TdxTcb) -> Result<(), Reason> {
        let others = tcb.advisories.iter().filter(|id| !self.accept_advisories.contains(*id));
        let others: Vec<_> = others.map(String::as_str).collect();
        require!(
            others.is_empty(),
            AdvisoryNotAccepted,
            "the platform is open to {}, which the policy's `tdx.accept_advisories` does not name",
            others.join(", ")
        );
        Ok(())
    }

    /// Intel keeps signing older editions, which still rate a flawed platform as up to date.
    fn check_edition(&self, tcb: &TdxTcb) -> Result<(), Reason> {
        require!(
            tcb.evaluation_data_number >= self.min_evaluation_data_number,
            CollateralTooOld,
            "Intel's collateral has evaluation data number {}, and the policy's \
             `tdx.min_evaluation_data_number` is {}",
            tcb.evaluation_data_number,
            self.min_evaluation_data_number
        );
        Ok(())
    }

    fn check_xfam(&self, claims: &TdxClaims) -> Result<(), Reason> {
        require!(
            self.xfam.is_empty() || self.xfam.contains(&claims.xfam),
            GuestConfiguration,
            "the guest's XFAM {} is not in the policy's `tdx.xfam`",
            claims.xfam
        );
        Ok(())
    }

    fn check_mr_config_id(&self, claims: &TdxClaims) -> Result<(), Reason> {
        require!(
            self.mr_config_ids.is_empty() || self.mr_config_ids.contains(&claims.mr_config_id),
            LaunchIdentity,
            "the MRCONFIGID {} is not in the policy's `tdx.mr_config_ids`",
            claims.mr_config_id
        );
        Ok(())
    }
}
