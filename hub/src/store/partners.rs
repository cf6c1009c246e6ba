//! Partners and trusted issuers, the credentials that the hub has issued, and revocations.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::{self, Row, Value, query};
use super::{Store, Topic, decode, encode};
use crate::config::Quota;
use crate::refusal::Result;

/// What the operator trusts a DID to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "PartnerRole")]
pub(crate) enum Role {
    /// Call, with a credential from the hub.
    Partner,
    /// Issue credentials to others.
    Issuer,
}

/// A partner's or issuer's present terms. They bound all its credentials, older ones too.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Partner {
    pub(crate) did: String,
    pub(crate) name: Option<String>,
    pub(crate) agents: Vec<String>,
    pub(crate) attestation: Option<String>,
    pub(crate) quota: Option<Quota>,
    /// How many times its credentials may be passed on.
    pub(crate) depth: u8,
    /// The names under which it may submit agents. Each may end in `*`.
    pub(crate) submits: Vec<String>,
    pub(crate) admitted: DateTime<Utc>,
    pub(crate) expires: DateTime<Utc>,
    pub(crate) revoked: Option<DateTime<Utc>>,
    /// Unlike `revoked`, this stays when it is admitted again.
    #[serde(skip)]
    pub(crate) last_revoked: Option<DateTime<Utc>>,
}

/// A credential that the hub issued.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Issued {
    pub(crate) id: String,
    pub(crate) partner: String,
    /// The hub's key that signed it.
    pub(crate) issuer: String,
    pub(crate) budget: Option<u32>,
    pub(crate) expires: DateTime<Utc>,
    pub(crate) revoked: Option<DateTime<Utc>>,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Partner => "partner",
            Self::Issuer => "issuer",
        }
    }
}

const TERMS: &str = "SELECT did, name, agents, attestation, quota, depth, admitted_at, expires_at,
                            revoked, revoked_at, submits
                     FROM partners WHERE";

type Time = DateTime<Utc>;
type Text = Option<String>;
type PartnerRow = (String, Text, String, Text, Text, u8, Time, Time, bool, Option<Time>, String);

impl Row for Partner {
    fn read(cells: Vec<Value>) -> sql::Result<Self> {
        let (
            did,
            name,
            agents,
            attestation,
            quota,
            depth,
            admitted,
            expires,
            revoked,
            last_revoked,
            submits,
        ) = PartnerRow::read(cells)?;
        let (agents, quota) = (decode(&agents)?, quota.as_deref().map(decode).transpose()?);
        let revoked = last_revoked.filter(|_| revoked);
        Ok(Self {
            did,
            name,
            agents,
            attestation,
            quota,
            depth,
            submits: decode(&submits)?,
            admitted,
            expires,
            revoked,
            last_revoked,
        })
    }
}

impl Row for Issued {
    fn read(cells: Vec<Value>) -> sql::Result<Self> {
        let (id, partner, issuer, budget, expires, revoked) = Row::read(cells)?;
        Ok(Self { id, partner, issuer, budget, expires, revoked })
    }
}

/// A new credential, with its text and its place in a status list.
pub(crate) struct NewCredential {
    pub(crate) issued: Issued,
    pub(crate) document: String,
    pub(crate) place: (String, u32),
}

impl Store {
    /// Sets a DID's terms, and records any credential that was issued under them.
    pub(crate) async fn set_terms(
        &self,
        role: Role,
        terms: Partner,
        credential: Option<NewCredential>,
        entry: Entry,
    ) -> Result<()> {
        let Partner { did, name, attestation, depth, admitted, expires, .. } = terms;
        let (agents, submits) = (encode(&terms.agents)?, encode(&terms.submits)?);
        let quota = terms.quota.as_ref().map(encode).transpose()?;
        let set = query(
            "INSERT INTO partners VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, 0, NULL, ?10)
             ON CONFLICT (role, did) DO UPDATE SET name = ?3, agents = ?4, attestation = ?5, quota = ?6,
                 depth = ?7, admitted_at = ?8, expires_at = ?9, revoked = 0, submits = ?10",
            (role.name(), did, name, agents, attestation, quota, depth, admitted, expires, submits),
        );
        let record = credential.map(|NewCredential { issued, document, place: (list, index) }| {
            let Issued { id, partner, issuer, budget, expires, .. } = issued;
            query(
                "INSERT INTO credentials VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)",
                (id, partner, issuer, budget, document, list, index, expires),
            )
        });
        let queries = [set].into_iter().chain(record).collect();
        self.publish(Topic::Roster, queries, Some(entry)).await.map(drop)
    }

    /// Revokes a DID and, for good, the credentials that the hub issued to it as a partner.
    /// False if it is unknown.
    pub(crate) async fn revoke_partner(&self, role: Role, did: &str, entry: Entry) -> Result<bool> {
        let statements = [
            "UPDATE partners SET revoked_at = CASE WHEN revoked = 1 THEN revoked_at ELSE ?1 END,
                 revoked = 1 WHERE did = ?2 AND role = ?3",
            "UPDATE credentials SET revoked_at = coalesce(revoked_at, ?1)
             WHERE partner = ?2 AND ?3 = 'partner'",
        ];
        let now = Utc::now();
        let queries = statements.map(|statement| query(statement, (now, did, role.name())));
        self.publish(Topic::Roster, queries.into(), Some(entry)).await
    }

    /// Revokes a credential of the hub's own, or of this issuer. False if the hub issued no such.
    pub(crate) async fn revoke_credential(
        &self,
        issuer: Option<&str>,
        id: &str,
        entry: Entry,
    ) -> Result<bool> {
        let revoke = match issuer {
            None => query(
                "UPDATE credentials SET revoked_at = coalesce(revoked_at, ?) WHERE id = ?",
                (Utc::now(), id),
            ),
            Some(issuer) => query(
                "INSERT INTO revocations VALUES (?, ?, ?)
                 ON CONFLICT (issuer, id) DO UPDATE SET revoked_at = revocations.revoked_at",
                (issuer, id, Utc::now()),
            ),
        };
        self.publish(Topic::Roster, vec![revoke], Some(entry)).await
    }

    pub(crate) async fn partners(&self, role: Role) -> Result<Vec<Arc<Partner>>> {
        // Reading the table through and sorting here is quicker than the index and SQLite's sorter.
        let mut all: Vec<Arc<Partner>> =
            self.readers.all(query(format!("{TERMS} role || '' = ?"), (role.name(),))).await?;
        all.sort_unstable_by(|a, b| (a.admitted, &a.did).cmp(&(b.admitted, &b.did)));
        Ok(all)
    }

    pub(crate) async fn terms(&self, role: Role, did: &str) -> Result<Option<Partner>> {
        let row = query(format!("{TERMS} role = ? AND did = ?"), (role.name(), did));
        Ok(self.readers.first(row).await?)
    }

    /// The DIDs of the partners and issuers that have this name.
    pub(crate) async fn named(&self, name: &str) -> Result<Vec<String>> {
        let dids = query("SELECT DISTINCT did FROM partners WHERE name = ?", (name,));
        Ok(self.readers.all(dids).await?)
    }

    /// The hub's credentials that had not expired a month ago, since a task can outlive its
    /// credential, and each partner's last. The oldest is first.
    pub(crate) async fn credentials(&self, partner: Option<&str>) -> Result<Vec<Arc<Issued>>> {
        let mut rows = query(
            "SELECT id, partner, issuer, budget, expires_at, revoked_at FROM credentials AS it
             WHERE (expires_at > ?
                    OR rowid = (SELECT max(rowid) FROM credentials WHERE partner = it.partner))",
            (Utc::now() - chrono::Days::new(31),),
        );
        if let Some(partner) = partner {
            rows.push(" AND partner = ?", (partner,));
        }
        rows.push(" ORDER BY rowid", ());
        Ok(self.readers.all(rows).await?)
    }

    /// Other issuers' credentials that the operator has revoked: issuer, id and when.
    pub(crate) async fn revocations(&self) -> Result<Vec<(String, String, DateTime<Utc>)>> {
        Ok(self.readers.all(query("SELECT issuer, id, revoked_at FROM revocations", ())).await?)
    }

    /// The entries in use in one of the hub's status lists, and whether each is revoked.
    pub(crate) async fn status_entries(&self, list: &str) -> Result<Vec<(u32, bool)>> {
        let rows =
            "SELECT status_index, revoked_at IS NOT NULL FROM credentials WHERE status_list = ?";
        Ok(self.readers.all(query(rows, (list,))).await?)
    }
}
