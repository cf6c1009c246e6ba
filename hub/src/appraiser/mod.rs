//! Appraises evidence for the whole hub, with the newest collateral that it holds or can fetch.

mod cloud_keys;
mod grounds;
mod queue;
mod shelf;
mod transfer;
mod upkeep;
mod vendors;

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;
use lazaret_attestation::cloud::IssuerKeys;
use lazaret_attestation::vendor::{self, Completed, Item, Key};
use lazaret_attestation::{
    Appraisal, Code, Evidence, Policy, Reason, Rejection, appraise_with_keys,
};
use tokio::sync::OnceCell;

use grounds::{Appraised, Grounds};
pub(crate) use queue::Place;
pub(crate) use shelf::Listed;
use shelf::{Shelf, Source};
pub(crate) use transfer::Transferred;
use vendors::Vendors;

use crate::config::Config;
use crate::mutual::Bound;
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::{Cache, Failure, Fetched, Freshness};
use crate::store::Store;

/// A VCEK names its issuer, which names its CRL.
const ROUNDS: usize = 3;
/// What a vendor said, or that it failed, holds for this long.
const REMEMBERED: Duration = Duration::from_secs(5);
/// Whose share the hub's own evidence takes.
const OWN: &str = "the hub itself";

type Verdict = Result<Appraisal, Rejection>;

#[derive(Debug)]
pub(crate) struct Appraiser {
    store: Store,
    /// Read when first needed, since that checks every signature in it.
    shelf: OnceCell<Shelf>,
    /// `None` until there is a configuration.
    vendors: RwLock<Option<Vendors>>,
    pauses: vendors::Pauses,
    fetches: Cache<Key, ()>,
    /// By their URL, and the place that stands for it.
    keys: Cache<(String, String), IssuerKeys>,
    queue: queue::Queue,
    warned: upkeep::Warned,
}

/// Evidence, what it must have been made for, and the policies that must all accept it.
#[derive(Debug)]
pub(crate) struct Case {
    pub(crate) evidence: Evidence,
    pub(crate) bound: Bound,
    pub(crate) policies: Vec<Policy>,
    /// Whose share of the appraiser it takes.
    pub(crate) partner: String,
}

/// Evidence with all the collateral that can be had.
struct Gathered {
    evidence: Evidence,
    /// Why something that it lacks could not be fetched.
    outage: Option<Refusal>,
    /// The attester's own editions, where they are newer than the hub's.
    newer: Vec<Item>,
}

impl Case {
    fn appraise(
        &self,
        evidence: Arc<Evidence>,
        keys: Option<Arc<IssuerKeys>>,
    ) -> (Verdict, Grounds) {
        let (binding, policies): (_, Vec<_>) =
            (self.bound.binding(evidence.gpus()), self.policies.iter().collect());
        let (at, nonce) = (Utc::now(), self.bound.nonce.clone());
        let verdict = appraise_with_keys(&evidence, &binding, &policies, keys.as_deref(), at);
        let is_accepted = verdict.is_ok();
        (verdict, Grounds(Some(Appraised { at, nonce, evidence, keys, is_accepted })))
    }
}

/// Whether newer collateral could change the verdict.
fn is_for_want_of_collateral(rejection: &Rejection) -> bool {
    use Code::*;
    let wanting = [
        CollateralMissing,
        CollateralTime,
        CrlMissing,
        CrlExpired,
        RimMissing,
        OcspMissing,
        OcspInvalid,
    ];
    rejection.reasons().iter().any(|reason| wanting.contains(&reason.code))
}

fn is_for_bad_news(rejection: &Rejection) -> bool {
    let news = [Code::CertificateRevoked, Code::TcbRevoked, Code::TcbOutOfDate];
    rejection.reasons().iter().any(|reason| news.contains(&reason.code))
}

impl Appraiser {
    pub(crate) fn new(store: Store) -> Arc<Self> {
        let (shelf, vendors, pauses, fetches, keys, queue, warned) = Default::default();
        Arc::new(Self { store, shelf, vendors, pauses, fetches, keys, queue, warned })
    }

    /// Fetches as this configuration says from now on.
    pub(crate) fn configure(&self, config: &Config, client: lazaret_net::Client) {
        let mut vendors = Vendors { config: config.collateral.clone(), client };
        for file in vendors.config.cloud_keys.values_mut().filter(|place| !place.contains("://")) {
            *file = config.resolve(file.as_ref()).to_string_lossy().into();
        }
        *self.vendors.write().unwrap_or_else(PoisonError::into_inner) = Some(vendors);
    }

    fn vendors(&self) -> Option<Vendors> {
        self.vendors.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Takes up other replicas' collateral. It is authenticated again, which takes too long to wait for.
    pub(crate) fn reread(self: &Arc<Self>) {
        let this = self.clone();
        tokio::spawn(async move {
            while let Some(shelf) = this.shelf.get()
                && shelf.reread().await.is_err()
            {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        });
    }

    async fn shelf(&self) -> Result<&Shelf> {
        self.shelf.get_or_try_init(|| Shelf::open(self.store.clone())).await
    }

    /// A share of the appraiser's thread, unless the partner or the attester has had too much.
    pub(crate) fn place(&self, partner: &str, subject: &str) -> Result<Place<'_>> {
        self.queue.place(partner, subject)
    }

    /// The verdict. An error says that there is none: the hub is too busy, or lacks collateral that
    /// a vendor would not give it.
    pub(crate) async fn appraise(self: &Arc<Self>, case: Case) -> Result<(Verdict, Grounds)> {
        let place = self.place(&case.partner, &case.bound.subject)?;
        self.appraise_in(&place, case).await
    }

    /// As [`Self::appraise`], in a place that is already taken.
    pub(crate) async fn appraise_in(
        self: &Arc<Self>,
        place: &Place<'_>,
        case: Case,
    ) -> Result<(Verdict, Grounds)> {
        let case = Arc::new(case);
        let (verdict, grounds) = self.judge(place, &case).await?;
        match &verdict {
            Ok(appraisal) => self.warn_of(&case, appraisal),
            Err(_) => place.count_rejection(),
        }
        Ok((verdict, grounds))
    }

    /// The hub's own evidence with current collateral, since a partner fetches none. If that cannot
    /// be had it goes as it is, and the partner's verdict says what it lacks.
    pub(crate) async fn furnish(self: &Arc<Self>, evidence: Evidence) -> Evidence {
        let gather = async { self.gather(&self.place(OWN, OWN)?, &evidence, None).await };
        let (furnished, problem) = match gather.await {
            Ok(Ok(Gathered { evidence, outage, .. })) => {
                (Some(evidence), outage.map(|refusal| refusal.code.to_string()))
            }
            Ok(Err(reason)) => (None, Some(reason.to_string())),
            Err(refusal) => (None, Some(refusal.code.to_string())),
        };
        if let Some(problem) = problem {
            self.warned.give(format!("the hub's own evidence may lack collateral: {problem}"));
        }
        furnished.unwrap_or(evidence)
    }

    async fn judge(
        self: &Arc<Self>,
        place: &Place<'_>,
        case: &Arc<Case>,
    ) -> Result<(Verdict, Grounds)> {
        // Every policy must name a token's issuer before the hub goes to it.
        let keys_url =
            case.policies.iter().try_fold(None, |_, policy| policy.keys_url(&case.evidence));
        let (Gathered { evidence, outage, newer }, keys_url) = match keys_url {
            Err(reason) => return Ok((Err(reason.into()), Grounds::default())),
            Ok(url) => match self.gather(place, &case.evidence, Some(&case.partner)).await? {
                Err(reason) => return Ok((Err(reason.into()), Grounds::default())),
                Ok(gathered) => (gathered, url),
            },
        };
        let evidence = Arc::new(evidence);
        let attempt = async |freshness| {
            let keys = match &keys_url {
                Some(url) => Some(self.cloud_keys(url, freshness).await?),
                None => None,
            };
            let (case, evidence) = (case.clone(), evidence.clone());
            place.run(move || case.appraise(evidence, keys)).await
        };
        let (verdict, grounds) = attempt(Freshness::Usual).await?;
        self.learn(case, newer, &verdict).await?;
        match verdict {
            Err(rejection) if is_for_want_of_collateral(&rejection) => match (outage, &keys_url) {
                (Some(outage), _) => Err(outage),
                (None, Some(_)) => attempt(Freshness::Latest).await,
                (None, None) => Ok((Err(rejection), grounds)),
            },
            verdict => Ok((verdict, grounds)),
        }
    }

    /// Keeps an accepted attester's editions. Of a rejected one's, it keeps those that may revoke:
    /// the ones that it was rejected by, and those that follow an edition which the hub holds.
    async fn learn(&self, case: &Case, newer: Vec<Item>, verdict: &Verdict) -> Result<()> {
        let shelf = self.shelf().await?;
        let trusts_simulated = case.policies.iter().all(Policy::trusts_simulated);
        let keeps_all = verdict.as_ref().err().is_none_or(is_for_bad_news);
        for item in newer {
            let key = item.key();
            if (trusts_simulated || !key.simulated) && (keeps_all || shelf.holds(key)) {
                shelf.offer(item, Source::Attester).await?;
            }
        }
        Ok(())
    }

    async fn gather(
        self: &Arc<Self>,
        place: &Place<'_>,
        evidence: &Evidence,
        partner: Option<&str>,
    ) -> Result<Result<Gathered, Reason>> {
        let (shelf, vendors) = (self.shelf().await?, self.vendors());
        let (mut asked, mut failures, mut round) = (Vec::new(), Vec::new(), 0);
        loop {
            let (this, sent) = (self.clone(), evidence.clone());
            let complete =
                move || vendor::complete(&sent, &|key| this.shelf.get()?.get(key), Utc::now());
            let Completed { evidence, missing, newer, used, .. } = match place.run(complete).await?
            {
                Ok(completed) => completed,
                Err(reason) => return Ok(Err(reason)),
            };
            let fetchable = |key: &&Key| {
                !asked.contains(*key) && vendors.as_ref().is_some_and(|all| all.url(key).is_some())
            };
            // An attester's edition can be in date, and still be from before a revocation.
            let unconfirmed =
                newer.iter().map(Item::key).chain(&used).filter(|key| !shelf.is_confirmed(key));
            let wanted: BTreeSet<_> =
                missing.iter().chain(unconfirmed).filter(fetchable).cloned().collect();
            if wanted.is_empty() || round == ROUNDS {
                shelf.touch(&used).await?;
                let outage = failures.into_iter().find(|(key, _)| missing.contains(key));
                let outage = outage.map(|(_, refusal)| refusal);
                return Ok(Ok(Gathered { evidence, outage, newer }));
            }
            // Nobody can make up what the hub holds, and an outage must not use up a ration.
            let fetch = |key| self.fetch(key, partner.filter(|_| !shelf.holds(key)));
            let outcomes = join_all(wanted.iter().map(fetch).collect::<Vec<_>>()).await;
            for (key, outcome) in wanted.into_iter().zip(outcomes) {
                match outcome {
                    // Or a partner could bring about the outage that hides its own revocation.
                    Err(refusal) if refusal.kind == Kind::Quota => return Err(refusal),
                    Err(refusal) => failures.push((key.clone(), refusal)),
                    Ok(()) => {}
                }
                asked.push(key);
            }
            round += 1;
        }
    }

    /// Fetches an item and shelves it, once for all who ask together.
    async fn fetch(self: &Arc<Self>, key: &Key, partner: Option<&str>) -> Result<()> {
        let vendors = self
            .vendors()
            .ok_or_else(|| vendors::unavailable(key, "the hub has no configuration"))?;
        let remembered = REMEMBERED.min(vendors.config.refresh.0);
        let start = || {
            if partner.is_some_and(|partner| !self.queue.may_fetch(partner)) {
                let message = "this partner has caused too many fetches; try again in a minute";
                return Err(Kind::Quota.refuse("too_many_appraisals", message));
            }
            let (this, key) = (self.clone(), key.clone());
            let fetch = async move {
                let shelf = this.shelf().await?;
                for item in vendors.fetch(&key, shelf.issuers(), &this.pauses).await? {
                    shelf.offer(item, Source::Vendor).await?;
                }
                Ok(Fetched { value: (), size: 0, lasts: None })
            };
            Ok(async move { fetch.await.map_err(Failure::Answer) })
        };
        self.fetches.get(key, Freshness::Usual, remembered, start).await.map(drop)
    }
}
