//! Who gets which devices next: first come, first served, within quotas.
//!
//! A request that lacks devices holds up all behind it, so a large one cannot starve. One that is
//! over a quota holds up only those who share that quota.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use crate::records::{Claim, Lock, Record};
use crate::{Address, Error, Host};

/// The limits on leases.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Rules {
    /// The most GPUs that one agent holds at once.
    pub per_agent: Option<usize>,
    /// The most GPUs that are held for one partner at once.
    pub per_partner: Option<usize>,
    /// The most requests that wait.
    pub queue: usize,
    /// The longest that one waits.
    pub wait: Duration,
}

impl Default for Rules {
    fn default() -> Self {
        Self { per_agent: None, per_partner: None, queue: 256, wait: Duration::from_secs(600) }
    }
}

/// A request for a lease.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// How many GPUs.
    pub count: usize,
    /// The agent that will use them.
    pub agent: &'a str,
    /// The partner that it will run for.
    pub partner: Option<&'a str>,
}

#[derive(Clone, Debug)]
pub(crate) struct Tenant {
    pub(crate) agent: String,
    pub(crate) partner: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Account<'a> {
    Agent(&'a str),
    Partner(&'a str),
}

impl Tenant {
    /// The quotas that apply.
    fn quotas(&self, rules: Rules) -> impl Iterator<Item = (Account<'_>, usize)> {
        let agent = rules.per_agent.map(|quota| (Account::Agent(&self.agent), quota));
        agent
            .into_iter()
            .chain(self.partner.as_deref().map(Account::Partner).zip(rules.per_partner))
    }
}

#[derive(Debug)]
pub(crate) enum Turn {
    Waiting,
    Refused(Error),
    /// The claims are here until the request comes for them. It counts against quotas either way.
    Granted(Vec<Claim>),
}

/// A request, from its arrival to the end of its lease.
#[derive(Debug)]
struct Entry {
    count: usize,
    tenant: Tenant,
    turn: Turn,
    /// Devices that it has just failed to get ready.
    passed_over: BTreeSet<Address>,
}

#[derive(Debug)]
pub(crate) struct Stock {
    pub(crate) window: u64,
    pub(crate) _listed: Lock,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    pub(crate) devices: BTreeMap<Address, Stock>,
    pub(crate) rules: Rules,
    /// By order of arrival.
    entries: BTreeMap<u64, Entry>,
    arrivals: u64,
}

impl Queue {
    pub(crate) fn join(&mut self, count: usize, tenant: Tenant) -> u64 {
        self.arrivals += 1;
        let entry = Entry { count, tenant, turn: Turn::Waiting, passed_over: BTreeSet::new() };
        self.entries.insert(self.arrivals, entry);
        self.arrivals
    }

    pub(crate) fn leave(&mut self, number: u64) {
        self.entries.remove(&number);
    }

    pub(crate) fn waiting_before(&self, number: u64) -> usize {
        let earlier = self.entries.range(..number);
        earlier.filter(|(_, entry)| matches!(entry.turn, Turn::Waiting)).count()
    }

    /// Takes what `serve` has decided for a request.
    pub(crate) fn collect(&mut self, number: u64) -> Turn {
        match self.entries.get_mut(&number).map(|entry| &mut entry.turn) {
            Some(Turn::Waiting) => Turn::Waiting,
            Some(Turn::Granted(claims)) => Turn::Granted(mem::take(claims)),
            Some(Turn::Refused(error)) => Turn::Refused(mem::replace(error, Error::Interrupted)),
            None => Turn::Refused(Error::Interrupted),
        }
    }

    /// Puts a request back in its place, to be served without `address`.
    pub(crate) fn pass_over(&mut self, number: u64, address: Address) {
        if let Some(entry) = self.entries.get_mut(&number) {
            entry.turn = Turn::Waiting;
            entry.passed_over.insert(address);
        }
    }

    pub(crate) fn reconsider(&mut self, number: u64) {
        if let Some(entry) = self.entries.get_mut(&number) {
            entry.passed_over.clear();
        }
    }

    /// Grants or refuses what can be, and says whether anything was. It reads records and tries
    /// locks, but waits for nothing.
    pub(crate) fn serve(&mut self, host: &Host) -> bool {
        let is_usable = |address: &Address| {
            Record::read(host, *address).is_ok_and(|record| !record.is_quarantined())
        };
        let usable: Vec<_> = self.devices.keys().copied().filter(is_usable).collect();
        let mut held = BTreeMap::<Account<'_>, usize>::new();
        for entry in self.entries.values().filter(|entry| matches!(entry.turn, Turn::Granted(_))) {
            for (account, _) in entry.tenant.quotas(self.rules) {
                *held.entry(account).or_default() += entry.count;
            }
        }

        let (mut decided, mut stalled, mut short) = (Vec::new(), BTreeSet::new(), false);
        for (&number, entry) in &self.entries {
            if !matches!(entry.turn, Turn::Waiting) {
                continue;
            }
            if let Some(error) = self.refusal(entry, usable.len()) {
                decided.push((number, Turn::Refused(error)));
                continue;
            }
            let quotas = || entry.tenant.quotas(self.rules);
            let exceeded = quotas().filter(|(account, quota)| {
                held.get(account).copied().unwrap_or_default() + entry.count > *quota
            });
            stalled.extend(exceeded.map(|(account, _)| account));
            if short || quotas().any(|(account, _)| stalled.contains(&account)) {
                continue;
            }
            match claim(host, &usable, entry) {
                Ok(Some(claims)) => {
                    for (account, _) in quotas() {
                        *held.entry(account).or_default() += entry.count;
                    }
                    decided.push((number, Turn::Granted(claims)));
                }
                Ok(None) => short = true,
                Err(error) => decided.push((number, Turn::Refused(error))),
            }
        }

        let any = !decided.is_empty();
        for (number, turn) in decided {
            self.entries.entry(number).and_modify(|entry| entry.turn = turn);
        }
        any
    }

    /// Why no amount of waiting would help.
    fn refusal(&self, entry: &Entry, usable: usize) -> Option<Error> {
        let (count, listed) = (entry.count, self.devices.len());
        if count == 0 {
            return Some(Error::NoneRequested);
        }
        if count > listed {
            return Some(Error::TooMany { count, listed });
        }
        match entry.tenant.quotas(self.rules).find(|(_, quota)| count > *quota) {
            Some((Account::Agent(_), quota)) => {
                Some(Error::OverQuota { count, quota, per: "agent" })
            }
            Some((Account::Partner(_), quota)) => {
                Some(Error::OverQuota { count, quota, per: "partner" })
            }
            None => (count > usable).then_some(Error::Quarantined { count, usable }),
        }
    }
}

/// All or none, so that two processes never wait for each other's half.
fn claim(host: &Host, usable: &[Address], entry: &Entry) -> Result<Option<Vec<Claim>>, Error> {
    let mut claims = Vec::new();
    for &address in usable.iter().filter(|address| !entry.passed_over.contains(address)) {
        // Its last holder may have quarantined it since the first look, which took no lock.
        let claim = Claim::try_new(host, address)?;
        claims.extend(claim.filter(|claim| !claim.record.is_quarantined()));
        if claims.len() == entry.count {
            return Ok(Some(claims));
        }
    }
    Ok(None)
}
