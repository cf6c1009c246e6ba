//! Links that have not been used, and sessions. They live in one hub's memory, so none outlasts a
//! restart or is ever in a backup.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, Utc};
use lazaret_provenance::Hash;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Operator;
use crate::config::OidcConfig;
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};

const LINK_LIFETIME: Duration = Duration::from_mins(5);
/// Of sessions, and of links. One operator's oldest makes way for their newest.
const MOST_EACH: usize = 32;

/// Both are found by the hash of their secret, so a lookup's time tells nothing of any.
#[derive(Debug, Default)]
pub(crate) struct Sessions(Mutex<Book>);

#[derive(Debug, Default)]
struct Book {
    links: HashMap<Hash, Session>,
    sessions: HashMap<Hash, Session>,
}

#[derive(Debug, Clone)]
pub(super) struct Session {
    pub(super) operator: Arc<Operator>,
    since: DateTime<Utc>,
    expires: DateTime<Utc>,
    /// The rules under which a provider's word gave its roles.
    under: Option<OidcConfig>,
    ended: CancellationToken,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SignedIn {
    #[serde(flatten)]
    pub(crate) operator: Operator,
    pub(crate) since: DateTime<Utc>,
    pub(crate) expires: DateTime<Utc>,
}

/// A session takes both halves. The cookie is out of scripts' reach, and the token out of that of
/// other sites, and of other ports on this host, to which a browser sends the cookie too.
#[derive(Debug, Clone, Copy)]
pub(super) struct Proof<'a> {
    pub(super) cookie: &'a str,
    pub(super) token: &'a str,
}

pub(super) fn random() -> Result<String> {
    lazaret_identity::random::<32>().map(|it| URL_SAFE_NO_PAD.encode(it)).map_err(Refusal::internal)
}

impl Proof<'_> {
    fn key(self) -> Hash {
        Hash::of(&[&Hash::of(&[self.cookie.as_bytes()]).0, self.token.as_bytes()])
    }
}

impl Session {
    fn is_live(&self) -> bool {
        Utc::now() < self.expires && !self.ended.is_cancelled()
    }

    pub(super) fn sign_out(&self) {
        self.ended.cancel();
    }

    /// Returns when it expires or is ended.
    pub(super) async fn over(self) {
        let left = (self.expires - Utc::now()).to_std().unwrap_or_default();
        let _ = tokio::time::timeout(left, self.ended.cancelled()).await;
    }

    pub(super) fn shown(&self) -> SignedIn {
        SignedIn { operator: (*self.operator).clone(), since: self.since, expires: self.expires }
    }
}

fn insert(all: &mut HashMap<Hash, Session>, key: Hash, new: Session) {
    let whose = |it: &Session| (it.operator.name.clone(), it.operator.subject.clone());
    let own: Vec<_> = all.values().filter(|it| it.is_live() && whose(it) == whose(&new)).collect();
    if own.len() >= MOST_EACH {
        own.into_iter().min_by_key(|it| it.since).into_iter().for_each(Session::sign_out);
    }
    all.retain(|_, it| it.is_live());
    all.insert(key, new);
}

impl Sessions {
    fn book(&self) -> MutexGuard<'_, Book> {
        self.0.locked()
    }

    /// A code that can be redeemed once, and when it expires.
    pub(super) fn invite(
        &self,
        operator: Operator,
        under: Option<OidcConfig>,
    ) -> Result<(String, DateTime<Utc>)> {
        let (code, since, ended) = (random()?, Utc::now(), CancellationToken::new());
        let expires = since + LINK_LIFETIME;
        let link = Session { operator: operator.into(), since, expires, under, ended };
        insert(&mut self.book().links, Hash::of(&[code.as_bytes()]), link);
        Ok((code, expires))
    }

    /// Uses up a code, for a session that lasts this long.
    pub(super) fn redeem(&self, code: &str, proof: Proof<'_>, lasts: Duration) -> Result<Session> {
        let mut book = self.book();
        let link = book.links.remove(&Hash::of(&[code.as_bytes()])).filter(Session::is_live);
        let link = link.ok_or_else(|| {
            let message =
                "this link has been used or has expired; `lazaret console` prints another";
            Kind::Unauthenticated.refuse("invalid_link", message)
        })?;
        let session = Session { since: Utc::now(), expires: Utc::now() + lasts, ..link };
        insert(&mut book.sessions, proof.key(), session.clone());
        Ok(session)
    }

    /// `oidc` is what the configuration says now.
    pub(super) fn find(&self, proof: Proof<'_>, oidc: Option<&OidcConfig>) -> Option<Session> {
        let holds = |it: &&Session| it.is_live() && it.under.iter().all(|it| Some(it) == oidc);
        self.book().sessions.get(&proof.key()).filter(holds).cloned()
    }

    /// Ends whatever was given under other rules than these.
    pub(super) fn follow(&self, oidc: Option<&OidcConfig>) {
        let book = self.book();
        let all = book.links.values().chain(book.sessions.values());
        all.filter(|it| it.under.iter().any(|it| Some(it) != oidc)).for_each(Session::sign_out);
    }

    /// Oldest first.
    pub(crate) fn list(&self) -> Vec<SignedIn> {
        let book = self.book();
        let mut all: Vec<_> =
            book.sessions.values().filter(|it| it.is_live()).map(Session::shown).collect();
        all.sort_by_key(|it| it.since);
        all
    }

    /// Ends these operators' links and sessions, and returns the sessions.
    pub(crate) fn end(&self, is_meant: impl Fn(&Operator) -> bool) -> Vec<SignedIn> {
        let mut ended = self.list();
        ended.retain(|it| is_meant(&it.operator));
        let book = self.book();
        let all = book.links.values().chain(book.sessions.values());
        all.filter(|it| is_meant(&it.operator)).for_each(Session::sign_out);
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::console::Role;

    const PROOF: Proof = Proof { cookie: "ab", token: "c" };

    fn invite(sessions: &Sessions, name: &str) -> String {
        sessions
            .invite(Operator::invited(name.into(), vec![Role::Viewer]).unwrap(), None)
            .unwrap()
            .0
    }

    #[test]
    fn a_link_expires() {
        let sessions = Sessions::default();
        let code = invite(&sessions, "ada");
        sessions.book().links.values_mut().for_each(|link| link.expires -= LINK_LIFETIME);
        assert!(sessions.redeem(&code, PROOF, LINK_LIFETIME).is_err());
    }

    #[test]
    fn one_operators_links_crowd_out_nobody_elses() {
        let sessions = Sessions::default();
        let (hers, his) = (invite(&sessions, "ada"), invite(&sessions, "bob"));
        (0..10 * MOST_EACH).for_each(|_| drop(invite(&sessions, "bob")));
        assert_eq!(sessions.book().links.len(), MOST_EACH + 1);
        assert!(sessions.redeem(&his, PROOF, LINK_LIFETIME).is_err());
        assert!(sessions.redeem(&hers, PROOF, LINK_LIFETIME).is_ok());
        assert!(sessions.find(PROOF, None).is_some());
        assert!(sessions.find(Proof { cookie: "a", token: "bc" }, None).is_none());
    }
}
