//! Decides who may use an agent. Anything unknown, unreachable or erroring is a refusal.

mod admitted;
mod attestation;
mod basis;
mod behalf;
mod caller;
mod calls;
mod chains;
mod claim;
mod ear;
mod exchange;
mod identity;
mod partners;
mod pass;
mod passport;
mod policies;
mod rates;
mod refusals;
mod roster;
mod signed_head;
pub(crate) mod speaker;
mod status;
mod submitters;
mod tokens;
mod verifier;
mod voucher;
pub(crate) mod wire;

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use http::HeaderMap;
use lazaret_identity::request_signature::{self, Request};
use tokio::sync::{Mutex, watch};

pub(crate) use admitted::{Admitted, quota_counter};
pub(crate) use attestation::policy_id;
use basis::Basis;
use behalf::check_path;
pub(crate) use behalf::invalid_statement;
pub(crate) use caller::Caller;
pub(crate) use chains::carried_chain;
pub(crate) use exchange::Offer;
use identity::Identified;
pub(crate) use partners::{Admit, Revocation, Terms};
pub(crate) use pass::{Hearing, Pass};
use roster::{Roster, Standing};
pub(crate) use signed_head::SignedHead;
pub(crate) use submitters::Submitter;

use crate::agents::{Agent, Site};
use crate::appraiser::Appraiser;
use crate::config::Config;
use crate::providers::{ClientChain, Providers};
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::Resolver;
use crate::state::Keys;
use crate::store::Store;
use crate::telemetry::trace::Context;
use crate::text;

#[derive(Debug)]
pub(crate) struct Admission {
    keys: Arc<Keys>,
    store: Store,
    in_force: RwLock<InForce>,
    chains: chains::Chains,
    tokens: tokens::Tokens,
    published: status::Published,
    refusals: refusals::Budget,
    rates: rates::Rates,
    appraiser: Arc<Appraiser>,
    /// Held for each of the operator's changes.
    changing: Mutex<()>,
    /// Held to read the roster, so that an older one never takes the place of a newer.
    reading: Mutex<()>,
    changes: watch::Sender<Arc<Config>>,
}

/// What every admission is held to now, however long ago it was made.
#[derive(Debug)]
struct InForce {
    roster: Arc<Roster>,
    /// Counts the rosters.
    version: u64,
    providers: Arc<Providers>,
    /// `None` until the hub serves.
    resolver: Option<Resolver>,
}

/// A request, and the client certificate of the connection that it came on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Inbound<'a> {
    pub(crate) request: Request<'a>,
    pub(crate) certificate: Option<&'a ClientChain>,
}

/// The configuration in force. It also wakes after any partner's terms change.
pub(crate) type Changes = watch::Receiver<Arc<Config>>;

impl Admission {
    pub(crate) async fn open(
        keys: Arc<Keys>,
        store: Store,
        appraiser: Arc<Appraiser>,
    ) -> Result<Arc<Self>> {
        let roster = Roster::read(&store).await?.into();
        Ok(Arc::new(Self {
            keys,
            store,
            in_force: RwLock::new(InForce {
                roster,
                version: 0,
                providers: Arc::default(),
                resolver: None,
            }),
            chains: chains::Chains::default(),
            tokens: tokens::Tokens::default(),
            published: status::Published::default(),
            refusals: refusals::Budget::new(),
            rates: rates::Rates::default(),
            appraiser,
            changing: Mutex::default(),
            reading: Mutex::default(),
            changes: watch::Sender::default(),
        }))
    }

    pub(crate) fn changes(&self) -> Changes {
        self.changes.subscribe()
    }

    /// Holds what was admitted earlier to this configuration too.
    pub(crate) fn enforce(&self, site: &Site) {
        let mut in_force = self.in_force.write().unwrap_or_else(PoisonError::into_inner);
        (in_force.providers, in_force.resolver) =
            (site.providers.clone(), Some(site.resolver.clone()));
        drop(in_force);
        self.appraiser.configure(&site.config, site.written.clone());
        self.changes.send_replace(site.config.clone());
    }

    /// Puts the operator's decisions in force as they are stored.
    pub(crate) async fn reread(&self) -> Result<()> {
        let _turn = self.reading.lock().await;
        let roster = Roster::read(&self.store).await?;
        let mut in_force = self.in_force.write().unwrap_or_else(PoisonError::into_inner);
        (in_force.roster, in_force.version) = (roster.into(), in_force.version + 1);
        drop(in_force);
        self.reconsider();
        Ok(())
    }

    /// Has what was admitted earlier looked at again.
    pub(crate) fn reconsider(&self) {
        self.changes.send_modify(|_| ());
    }

    /// Whether something that the hub signed at this second is from before it was restored.
    fn is_void(&self, issued: i64) -> bool {
        self.store.restored().is_some_and(|restored| issued < restored.timestamp())
    }

    fn in_force(&self) -> RwLockReadGuard<'_, InForce> {
        self.in_force.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn roster(&self) -> Arc<Roster> {
        self.in_force().roster.clone()
    }

    fn standing(&self, basis: &Basis) -> Result<Standing> {
        let in_force = self.in_force();
        in_force.roster.standing(basis, &self.keys, &in_force.providers)
    }

    /// Admits a request to an agent, or logs why not.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        site: &Site,
        agent: &Arc<Agent>,
        inbound: Inbound<'_>,
    ) -> Result<Admitted> {
        // Taken before anything is read, so that no later change is missed.
        let mut changes = self.changes();
        if !Arc::ptr_eq(&changes.borrow(), &site.config) {
            changes.mark_changed();
        }
        self.recording(Some(agent), async |known| {
            let who = self.identify(site, inbound, known).await?;
            let behalf = self.behalf(who.as_ref(), &agent.name, inbound.request.headers);
            let admitted = match who {
                None if agent.config.public => Admitted::anonymous(agent.clone(), changes),
                None => return Err(credential_required()),
                Some(who) => {
                    check_grant(agent, &who)?;
                    let attested = self.attested(site, agent, &who, inbound.request.headers)?;
                    Admitted::identified(agent.clone(), who, attested, self.clone(), changes)
                }
            };
            policies::check(&site.config, &agent.config, || admitted.facts().clone())?;
            self.rates.take(&site.config, &admitted, &self.store).await?;
            Ok(admitted.at(&site.url, behalf?).traced(Context::of(inbound.request.headers)))
        })
        .await
    }

    /// The agents that the sender of a request may use, once it has attested where that is asked.
    pub(crate) async fn usable(
        &self,
        site: &Site,
        inbound: Inbound<'_>,
    ) -> Result<Vec<Arc<Agent>>> {
        let who =
            self.recording(None, async |known| self.identify(site, inbound, known).await).await?;
        let granted =
            |agent: &Agent| who.as_ref().is_some_and(|who| who.terms.agents.contains(&agent.name));
        let usable = |agent: &&Arc<Agent>| {
            (agent.config.public || granted(agent))
                && policies::foresee(&site.config, &agent.config, who.as_ref()).is_ok()
        };
        Ok(site.agents().filter(usable).cloned().collect())
    }

    /// A first look at a request's head alone, so that a stranger cannot make the hub hold a large
    /// body unless the way is `open` to all. Passing it admits nobody. Returns the partner, if any.
    pub(crate) async fn screen(
        &self,
        site: &Site,
        agent: Option<&Agent>,
        open: bool,
        head: Inbound<'_>,
    ) -> Result<Option<String>> {
        self.recording(agent, async |_| match self.claim(site, head).await? {
            None if open => Ok(None),
            None => Err(credential_required()),
            Some(claim) => {
                self.shown(&claim, head, request_signature::verify_head).await?;
                let partner = self.standing(&claim.grant.basis)?.partner;
                self.check_status(&claim.grant.basis, crate::resolver::Freshness::Usual).await?;
                Ok(Some(partner))
            }
        })
        .await
    }
}

fn check_grant(agent: &Agent, who: &Identified) -> Result<()> {
    if agent.config.public || who.terms.agents.contains(&agent.name) {
        return Ok(());
    }
    Err(not_granted(&agent.name))
}

fn not_granted(agent: &str) -> Refusal {
    let message =
        format!("the credential does not allow {}; ask the hub's operator", text::quote(agent));
    Kind::Forbidden.refuse("agent_not_granted", message)
}

fn credential_required() -> Refusal {
    Kind::Unauthenticated.refuse(
        "credential_required",
        "send a bearer token from `lazaret token`, or a credential with a signed request",
    )
}

/// A header that carries authority. Two of them could be read differently by a proxy and the hub.
fn single_header<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>> {
    let mut values = headers.get_all(name).iter();
    match (values.next().map(ascii), values.next()) {
        (None, _) => Ok(None),
        (Some(Some(value)), None) => Ok(Some(value)),
        _ => Err(Kind::Unauthenticated
            .refuse("ambiguous_identity", format!("send one `{name}` header, in ASCII"))),
    }
}

/// As `to_str`, which takes a byte at a time. No header's value holds a control character but the tab.
fn ascii(value: &http::HeaderValue) -> Option<&str> {
    str::from_utf8(value.as_bytes()).ok().filter(|text| text.is_ascii())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_header_is_ascii_exactly_where_http_says_so() {
        let values =
            (0..=u16::MAX).flat_map(|two| http::HeaderValue::from_bytes(&two.to_be_bytes()));
        values.for_each(|value| assert_eq!(super::ascii(&value), value.to_str().ok()));
    }
}
