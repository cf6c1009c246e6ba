//! Work is bounded by counting it, so a document is refused alike on every machine.

use crate::Error;

/// A count of work that fails when it passes its limit.
pub(crate) struct Meter {
    what: &'static str,
    limit: usize,
    used: usize,
}

impl Meter {
    pub(crate) const fn new(limit: usize, what: &'static str) -> Self {
        Self { what, limit, used: 0 }
    }

    pub(crate) fn add(&mut self, amount: usize) -> Result<(), Error> {
        self.used = self.used.saturating_add(amount);
        at_most(self.used, self.limit, self.what)
    }
}

pub(crate) fn at_most(count: usize, limit: usize, what: &'static str) -> Result<(), Error> {
    if count > limit { Err(Error::TooComplex { what, limit }) } else { Ok(()) }
}
