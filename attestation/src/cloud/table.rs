//! What the clouds' policy tables share.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Deserializer, de};

use crate::{Measured, Reason};

/// What a table has matched, or its objections, of which there is at least one.
pub type Judgement = Result<Measured, Vec<Reason>>;

/// Takes each key and value of a table, for a policy's digest. A key at its default is left out.
pub type Digest<'a> = &'a mut dyn FnMut(&str, &dyn fmt::Display);

pub(super) fn judgement(
    measured: Measured,
    checks: impl IntoIterator<Item = Result<(), Reason>>,
) -> Judgement {
    let objections: Vec<_> = checks.into_iter().filter_map(Result::err).collect();
    if objections.is_empty() { Ok(measured) } else { Err(objections) }
}

pub(super) fn not_empty<'de, D, T>(deserializer: D) -> Result<BTreeSet<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Ord,
{
    let set = BTreeSet::deserialize(deserializer)?;
    if set.is_empty() {
        return Err(de::Error::custom("the list is empty: name at least one value"));
    }
    Ok(set)
}
