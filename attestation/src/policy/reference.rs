//! What a reference measurement says besides its value: what it covers, and when it holds.

use std::{collections::BTreeSet, fmt};

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Assessment, Deadline, Digest, values::Time};
use crate::{Code, Reason, reason::require};

/// How much of a guest's code a measurement covers, from least to most.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Measured {
    /// Only the firmware. On a cloud, any customer's VM matches.
    Firmware,
    /// The kernel, its command line and the initrd too.
    Boot,
    /// The application too.
    Workload,
}

impl Measured {
    /// The name used in policies and JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Firmware => "firmware",
            Self::Boot => "boot",
            Self::Workload => "workload",
        }
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Terms {
    measured: Measured,
    /// The operator's grounds for believing that a cloud's launch covers more than firmware.
    because: Option<String>,
    valid_from: Option<Time>,
    valid_until: Option<Time>,
}

impl Terms {
    pub(super) const PLAIN: Self =
        Self { measured: Measured::Boot, because: None, valid_from: None, valid_until: None };

    pub(super) fn new(
        measured: Option<Measured>,
        because: Option<String>,
        valid_from: Option<Time>,
        valid_until: Option<Time>,
    ) -> Result<Self, &'static str> {
        if valid_from.zip(valid_until).is_some_and(|(from, until)| from >= until) {
            return Err("`valid_from` must be before `valid_until`");
        }
        if because.as_ref().is_some_and(|why| why.trim().is_empty() || measured.is_none()) {
            return Err("`because` must give the reason for what `measured` declares: write both");
        }
        let measured = measured.unwrap_or(Self::PLAIN.measured);
        Ok(Self { measured, because, valid_from, valid_until })
    }

    pub(super) fn of_firmware(&self) -> Self {
        Self { measured: Measured::Firmware, ..self.clone() }
    }

    pub(super) fn deadline(&self, what: fmt::Arguments<'_>) -> Option<Deadline> {
        let description = format!("the validity of {what}");
        self.valid_until.map(|Time(at)| Deadline { at, description })
    }

    pub(super) fn digest(&self, digest: &mut Digest) {
        let Self { measured, because, valid_from, valid_until } = self;
        if *measured != Self::PLAIN.measured {
            digest.add("measured", measured);
        }
        digest.each("because", because);
        digest.each("valid_from", valid_from);
        digest.each("valid_until", valid_until);
    }

    fn check_dates(&self, at: DateTime<Utc>) -> Result<(), Reason> {
        let now = Time(at);
        let problem = match (self.valid_from, self.valid_until) {
            (Some(from), _) if now < from => format!("only from {from}"),
            (_, Some(until)) if now >= until => format!("only until {until}"),
            _ => return Ok(()),
        };
        let message = format!("the policy accepts this measurement {problem} (checked at {now})");
        Err(Reason::new(Code::MeasurementOutOfDate, message))
    }

    fn check_measured(
        &self,
        firmware_only: Option<&str>,
        accepted: &BTreeSet<Measured>,
    ) -> Result<Measured, Reason> {
        let sign = firmware_only.filter(|_| self.because.is_none());
        let measured = sign.map_or(self.measured, |_| Measured::Firmware);
        require!(
            accepted.contains(&measured),
            MeasuredTooLittle,
            "the measurement counts as \"{measured}\", which the policy's `accept_measured` does \
             not name{}",
            sign.map_or(
                "; if it covers more, its entry must say so with `measured`".into(),
                |sign| format!(
                    ": {sign}, so it counts for more only with `measured` and `because`"
                )
            )
        );
        Ok(measured)
    }
}

/// Judges the entries whose values match the evidence, and grants the best that holds.
/// `firmware_only` is the sign, if there is one, that the launch measured no more than firmware.
pub(super) fn assess<'a>(
    matching: impl Iterator<Item = &'a Terms>,
    firmware_only: Option<&str>,
    accepted: &BTreeSet<Measured>,
    assessment: &mut Assessment,
    mismatch: impl FnOnce() -> String,
) {
    let (mut granted, mut refusal) = (Vec::new(), None);
    for terms in matching {
        let in_date = terms.check_dates(assessment.at);
        match in_date.and_then(|()| terms.check_measured(firmware_only, accepted)) {
            Ok(measured) => granted.push((measured, terms.valid_until.map(|Time(until)| until))),
            Err(reason) => refusal = Some(reason),
        }
    }
    match granted.into_iter().max_by_key(|&(measured, until)| (measured, until.is_none(), until)) {
        Some((measured, until)) => {
            assessment.limit_measured(measured);
            assessment.limit_time(until);
        }
        None => assessment.check(Err(
            refusal.unwrap_or_else(|| Reason::new(Code::MeasurementMismatch, mismatch()))
        )),
    }
}
