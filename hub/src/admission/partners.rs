//! The operator's side of admission: admitting partners, trusting issuers, and taking either back.

use std::sync::Arc;
use std::time::Duration;

use chrono::{SubsecRound, Utc};
use lazaret_identity::Did;
use lazaret_identity::credential::{self, Budget, Claims, Format, StatusEntry};
use lazaret_identity::vouch::Purpose;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Admission;
use crate::config::{Config, Quota};
use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Blob, Issued, Keeping, NewCredential, Partner, Role};
use crate::text;

const LONGEST_ADMISSION: Duration = Duration::from_hours(24 * 3653);
const LONGEST_NAME: usize = 200;

/// A name, a policy and a quota are kept unless these say to drop them, so that a renewal cannot
/// by mistake.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Terms {
    #[schemars(with = "String")]
    pub(crate) did: Did,
    pub(crate) name: Option<String>,
    pub(crate) agents: Vec<String>,
    pub(crate) attestation: Option<String>,
    #[serde(default)]
    pub(crate) drop_attestation: bool,
    pub(crate) quota: Option<Quota>,
    #[serde(default)]
    pub(crate) drop_quota: bool,
    /// `None` keeps it too.
    pub(crate) depth: Option<u8>,
    /// And these.
    pub(crate) submits: Option<Vec<String>>,
    /// In seconds.
    pub(crate) expires_in: u64,
}

/// The terms of a partner, and what goes into its new credential alone.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Admit {
    pub(crate) terms: Terms,
    pub(crate) budget: Option<u32>,
}

/// A credential to revoke: the hub's own, or that of this issuer.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Revocation {
    #[schemars(with = "Option<String>")]
    pub(crate) issuer: Option<Did>,
    pub(crate) id: String,
}

fn wrong<T>(message: impl std::fmt::Display) -> Result<T> {
    Err(Kind::Usage.refuse("invalid_terms", message))
}

impl Terms {
    /// `submitted` are the names that partners hold, whether or not those agents run just now.
    fn over(
        self,
        old: Option<&Partner>,
        usual_depth: u8,
        (config, submitted): (&Config, &[String]),
    ) -> Result<Partner> {
        let Self {
            did,
            name,
            mut agents,
            attestation,
            drop_attestation,
            quota,
            drop_quota,
            depth,
            submits,
            expires_in,
        } = self;
        let name = name.or_else(|| old?.name.clone());
        let attestation =
            attestation.or_else(|| old?.attestation.clone()).filter(|_| !drop_attestation);
        let quota = quota.or_else(|| old?.quota).filter(|_| !drop_quota);
        let depth = depth.or(old.map(|old| old.depth)).unwrap_or(usual_depth);
        agents.sort();
        agents.dedup();
        let submits = submits.or_else(|| Some(old?.submits.clone())).unwrap_or_default();
        let is_pattern =
            |one: &str| one == "*" || text::is_name(one.strip_suffix('*').unwrap_or(one));
        if let Some(pattern) = submits.iter().find(|one| !is_pattern(one)) {
            let (pattern, rule) = (text::quote(pattern), text::NAME_RULE);
            return wrong(format!("{pattern} names no agent: {rule}, and `*` only at the end"));
        }
        let is_partners = |agent: &String| {
            submitted.contains(agent) || (submits.contains(agent) && text::is_name(agent))
        };
        agents
            .iter()
            .filter(|agent| !is_partners(agent))
            .try_for_each(|agent| config.knows(agent))?;
        attestation.iter().try_for_each(|policy| config.policy(policy).map(drop))?;
        if agents.is_empty() && submits.is_empty() {
            return wrong("name at least one agent");
        }
        if !(1..=LONGEST_ADMISSION.as_secs()).contains(&expires_in) {
            return wrong("an admission lasts from one second to ten years");
        }
        if name.as_ref().is_some_and(|name| name.len() > LONGEST_NAME) {
            return wrong(format!("a name has at most {LONGEST_NAME} bytes"));
        }
        if depth > credential::MAX_DEPTH {
            return wrong(format!(
                "a credential can be passed on {} times at most",
                credential::MAX_DEPTH
            ));
        }
        let admitted = Utc::now().trunc_subsecs(0);
        let expires = admitted + Duration::from_secs(expires_in);
        Ok(Partner {
            did: did.into(),
            name,
            agents,
            attestation,
            quota,
            depth,
            submits,
            admitted,
            expires,
            revoked: None,
            last_revoked: None,
        })
    }
}

impl Admission {
    /// Makes one change at a time, and puts it in force.
    async fn change<T, F>(self: &Arc<Self>, change: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (this, change) = (self.clone(), change(self.clone()));
        // Apart from the request, so that hanging up cannot leave it stored and not in force.
        let changing = tokio::spawn(async move {
            let _turn = this.changing.lock().await;
            this.store.current().await?;
            let changed = change.await?;
            this.reread().await.map_err(|refusal| {
                let message = "the change is stored, and not in force until this command succeeds or the hub restarts";
                Refusal { message: message.into(), ..refusal }
            })?;
            this.store.settled().await;
            Ok(changed)
        });
        changing.await.map_err(Refusal::internal)?
    }

    /// Sets a partner's terms, and returns a new credential under them. It names a status list if
    /// the hub's `url` is known.
    pub(crate) async fn admit_partner(
        self: &Arc<Self>,
        (config, submitted): (Arc<Config>, Vec<String>),
        url: Option<String>,
        Admit { terms, budget }: Admit,
    ) -> Result<Value> {
        self.change(move |this| async move {
            let did = terms.did.clone();
            let partner =
                terms.over(this.roster().terms(Role::Partner, &did), 0, (&config, &submitted))?;
            let key = this.keys.generation(Purpose::Credentials);
            let (list, index) = this.free_status_entry(key.number).await?;
            let (id, issuer) = (uuid::Uuid::new_v4().urn().to_string(), key.key.did().clone());
            let validity = partner.admitted..partner.expires;
            let mut claims = Claims::new(
                id,
                issuer,
                did,
                this.keys.did.clone(),
                partner.agents.clone(),
                validity,
            );
            (claims.depth, claims.budget) = (partner.depth, budget.map(Budget::of_tasks));
            claims.status.extend(
                url.map(|url| StatusEntry::revocation(format!("{url}/status/{list}"), index)),
            );
            let credential =
                claims.issue(&key.key, Format::default()).map_err(Refusal::internal)?;
            let document = credential.to_string();
            if document.len() > credential::MAX_SIZE {
                return wrong("that many agents do not fit in one credential");
            }
            let Partner { agents, attestation, quota, depth, expires, .. } = &partner;
            let (attestation, quota, depth, expires) =
                (attestation.as_deref(), *quota, *depth, *expires);
            let keeping = Keeping::default().with("credential", [Blob::of(&document)]);
            let entry = Event::PartnerAdmitted {
                partner: &partner.did,
                credential: &claims.id,
                agents,
                attestation,
                quota,
                depth,
                budget,
                submits: &partner.submits,
                expires,
                kept: this.store.keep(keeping).await?,
            }
            .entry()?;
            let issued = Issued {
                id: claims.id,
                partner: partner.did.clone(),
                issuer: claims.issuer.into(),
                budget,
                expires,
                revoked: None,
            };
            let record = NewCredential { issued, document, place: (list, index) };
            this.store.set_terms(Role::Partner, partner, Some(record), entry).await?;
            Ok(credential)
        })
        .await
    }

    /// Admits whoever holds a credential from this issuer, within its terms.
    pub(crate) async fn trust_issuer(
        self: &Arc<Self>,
        (config, submitted): (Arc<Config>, Vec<String>),
        terms: Terms,
    ) -> Result<Partner> {
        self.change(move |this| async move {
            if this.keys.listed().iter().any(|own| own.key == terms.did) {
                return wrong("that is a key of the hub's own");
            }
            let roster = this.roster();
            let old = roster.terms(Role::Issuer, &terms.did);
            let issuer = Terms { submits: None, ..terms }.over(
                old,
                credential::MAX_DEPTH,
                (&config, &submitted),
            )?;
            let Partner { agents, attestation, quota, depth, expires, .. } = &issuer;
            let (attestation, quota, depth, expires) =
                (attestation.as_deref(), *quota, *depth, *expires);
            let entry = Event::IssuerTrusted {
                issuer: &issuer.did,
                agents,
                attestation,
                quota,
                depth,
                expires,
            }
            .entry()?;
            this.store.set_terms(Role::Issuer, issuer.clone(), None, entry).await?;
            Ok(issuer)
        })
        .await
    }

    /// Revokes a partner or an issuer, which also ends the tokens, streams and running tasks that
    /// rest on it.
    pub(crate) async fn revoke(self: &Arc<Self>, role: Role, did: Did) -> Result<()> {
        self.change(move |this| async move {
            let (event, code, what) = match role {
                Role::Partner => (
                    Event::PartnerRevoked { partner: did.as_str() },
                    "unknown_partner",
                    "a partner",
                ),
                Role::Issuer => (
                    Event::IssuerRevoked { issuer: did.as_str() },
                    "unknown_issuer",
                    "a trusted issuer",
                ),
            };
            if !this.store.revoke_partner(role, did.as_str(), event.entry()?).await? {
                return Err(Kind::NotFound.refuse(
                    code,
                    format!("{did} is not {what}; see `lazaret {} list`", role.name()),
                ));
            }
            Ok(())
        })
        .await
    }

    /// Revokes one credential, and so every delegation below it.
    pub(crate) async fn revoke_credential(
        self: &Arc<Self>,
        Revocation { issuer, id }: Revocation,
    ) -> Result<()> {
        self.change(move |this| async move {
            let is_own = |did: &Did| {
                *did == this.keys.did || this.keys.listed().iter().any(|own| own.key == *did)
            };
            let issuer = issuer.as_ref().filter(|did| !is_own(did)).map(Did::as_str);
            let entry = Event::CredentialRevoked { issuer, credential: &id }.entry()?;
            if !this.store.revoke_credential(issuer, &id, entry).await? {
                let advice =
                    "see `lazaret credential list`, or name another issuer with `--issuer`";
                return Err(Kind::NotFound.refuse(
                    "unknown_credential",
                    format!("the hub issued no credential {}; {advice}", text::quote(&id)),
                ));
            }
            Ok(())
        })
        .await
    }
}
