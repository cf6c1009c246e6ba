//! How often callers may be admitted, and be given nonces and tokens. A lone hub does not store the counts,
//! so a restart begins them again.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::time::Instant;

use super::Admitted;
use crate::config::{Cap, Config};
use crate::locked::Locked;
use crate::refusal::{Kind, Result};
use crate::store::{Allowance, Span, Store};

/// Whose count it is, by kind and name, and its period.
type Key = (&'static str, String, Duration);

/// Each nonce is stored, and each token logged. In a minute, one caller gets this many of either, and
/// all of a partner's callers this.
const RATION: [u32; 2] = [600, 6000];
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Rates {
    /// The requests so far, and when that count ends.
    requests: Mutex<HashMap<Key, (u64, Instant)>>,
    nonces: Ration,
    tokens: Ration,
}

/// What each partner has been given in its present minute.
#[derive(Debug, Default)]
struct Ration(Mutex<HashMap<String, Given>>);

#[derive(Debug)]
struct Given {
    ends: Instant,
    all: u32,
    by_caller: HashMap<String, u32>,
}

impl Ration {
    fn take(&self, partner: &str, caller: &str, (code, what): (&'static str, &str)) -> Result<()> {
        let (mut partners, now) = (self.0.locked(), Instant::now());
        partners.retain(|_, given| given.ends > now);
        let none = || Given { ends: now + MINUTE, all: 0, by_caller: HashMap::new() };
        let (given, [each, all]) = (partners.entry(partner.into()).or_insert_with(none), RATION);
        if given.all >= all || given.by_caller.get(caller).is_some_and(|own| *own >= each) {
            let message = format!("a caller gets {each} {what} a minute, and a partner {all}");
            return Err(Kind::Quota.refuse(code, message).lasting(given.ends - now));
        }
        given.all += 1;
        *given.by_caller.entry(caller.into()).or_default() += 1;
        Ok(())
    }
}

impl Rates {
    pub(super) fn take_nonce(&self, partner: &str, caller: &str) -> Result<()> {
        self.nonces.take(partner, caller, ("too_many_nonces", "nonces"))
    }

    pub(super) fn take_token(&self, partner: &str, caller: &str) -> Result<()> {
        self.tokens.take(partner, caller, ("too_many_tokens", "tokens"))
    }

    /// A request that its partner's rate refuses does not count against the agent's, so one
    /// partner can take no more of that than its own allows.
    pub(super) async fn take(
        &self,
        config: &Config,
        admitted: &Admitted,
        store: &Store,
    ) -> Result<()> {
        let name = &admitted.agent().name;
        let of_agent = config.agents.get(name).map(|agent| &agent.budget);
        if of_agent.is_none_or(|budget| budget.requests.0.is_empty())
            && !config.budgets.limits_requests()
        {
            return Ok(());
        }
        let caller = admitted.facts();
        let partner = caller.partner.as_ref().unwrap_or(&caller.kind);
        let budgets = [("partner", partner, config.budgets.of(caller)), ("agent", name, of_agent)];
        let caps = budgets.into_iter().flat_map(|(whose, name, budget)| {
            let caps = budget.into_iter().flat_map(|budget| &budget.requests.0);
            caps.map(move |cap| ((whose, name.clone(), cap.per.unwrap_or_default()), cap))
        });
        let (caps, now): (Vec<_>, _) = (caps.collect(), Instant::now());
        let refuse = |((whose, ..), cap): &(Key, &Cap), left: Duration| {
            let (most, seconds) = (&cap.written, left.as_secs() + 1);
            let message =
                format!("the {whose}'s budget allows {most} requests; try again in {seconds}s");
            Err(Kind::Quota.refuse("rate_limited", message).lasting(left))
        };
        if store.is_shared() && !caps.is_empty() {
            let allowance = |((whose, name, period), cap): &(Key, &Cap)| Allowance {
                name: format!("requests {} {whose} {name}", period.as_millis()),
                most: cap.most.try_into().unwrap_or(u32::MAX),
                span: Span::Every(*period),
            };
            let used_up = store.count_request(caps.iter().map(allowance).collect()).await?;
            let left = |ends: DateTime<Utc>| (ends - Utc::now()).to_std().unwrap_or_default();
            let used_up = used_up.and_then(|(at, ends)| Some((caps.get(at)?, left(ends))));
            return used_up.map_or(Ok(()), |(cap, left)| refuse(cap, left));
        }
        let mut counts = self.requests.locked();
        for one @ (key, cap) in &caps {
            let (used, ends) =
                counts.get(key).copied().filter(|(_, ends)| *ends > now).unwrap_or((0, now));
            if used >= cap.most {
                return refuse(one, ends - now);
            }
        }
        for (key, _) in caps {
            let period = key.2;
            let (used, ends) = counts.entry(key).or_insert((0, now));
            (*used, *ends) = if *ends > now { (*used + 1, *ends) } else { (1, now + period) };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn new_callers_get_a_partner_no_more_nonces_until_its_minute_ends() {
        let rates = Rates::default();
        let given = (0..9999).filter(|n| rates.take_nonce("flood", &n.to_string()).is_ok());
        assert_eq!(given.count(), 6000);
        assert!(rates.take_nonce("quiet", "0").is_ok());
        tokio::time::advance(MINUTE).await;
        assert!(rates.take_nonce("flood", "0").is_ok());
    }
}
