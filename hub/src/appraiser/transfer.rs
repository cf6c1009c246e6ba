//! The operator's side of collateral: listing it, and carrying it to a hub that has no network.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::Utc;
use lazaret_attestation::vendor::Item;
use lazaret_attestation::{Evidence, Reason};
use lazaret_identity::json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Appraiser, Gathered, Listed, Source};
use crate::refusal::{Kind, Refusal, Result};

const FORMAT: u32 = 1;
const OPERATOR: &str = "the operator";

/// An export. This is a stored format.
#[derive(Serialize, Deserialize)]
struct Bundle {
    lazaret_collateral: u32,
    items: Vec<Carried>,
}

#[derive(Serialize, Deserialize)]
struct Carried {
    /// For people. An import goes by the file alone.
    key: String,
    file: String,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Transferred {
    pub(crate) stored: Vec<String>,
    /// The hub has the same edition, or a newer one.
    pub(crate) kept: Vec<String>,
}

fn refused(reason: Reason) -> Refusal {
    Kind::Failed.refuse(reason.code.as_str(), reason.message)
}

/// The files in an export, or else the file itself.
fn unpacked(file: Vec<u8>) -> Result<Vec<Vec<u8>>> {
    let text =
        crate::text::decode(file.clone()).filter(|text| text.contains("\"lazaret_collateral\""));
    let Some(text) = text else { return Ok(vec![file]) };
    let broken = |cause: String| {
        Kind::Failed
            .refuse("collateral_unrecognized", format!("the export cannot be read: {cause}"))
    };
    let bundle: Value = json::parse(text.as_bytes()).map_err(|error| broken(error.to_string()))?;
    if bundle.get("lazaret_collateral").is_none_or(|format| *format != FORMAT) {
        return Err(broken("its format needs a newer Lazaret".into()));
    }
    let Bundle { items, .. } =
        serde_json::from_value(bundle).map_err(|error| broken(error.to_string()))?;
    items
        .iter()
        .map(|item| STANDARD.decode(&item.file).map_err(|error| broken(error.to_string())))
        .collect()
}

impl Appraiser {
    pub(crate) async fn list(&self) -> Result<Vec<Listed>> {
        Ok(self.shelf().await?.all().values().map(|held| held.listed(Utc::now())).collect())
    }

    pub(crate) async fn export(&self) -> Result<Value> {
        let carried = |item: &Item| Carried {
            key: item.key().to_string(),
            file: STANDARD.encode(item.file()),
        };
        let items = self.shelf().await?.all().values().map(|held| carried(&held.item)).collect();
        Ok(serde_json::json!(Bundle { lazaret_collateral: FORMAT, items }))
    }

    /// Takes exports and the vendors' own files, each with its name, in any order. Nothing is
    /// stored unless all are authentic.
    pub(crate) async fn import(&self, files: Vec<(String, Vec<u8>)>) -> Result<Transferred> {
        let shelf = self.shelf().await?;
        let mut known = shelf.issuers();
        let read = move || {
            let named = |name: &str, refusal: Refusal| Refusal {
                message: format!("{name}: {refusal}"),
                ..refusal
            };
            let mut all = Vec::new();
            for (name, file) in files {
                all.extend(
                    unpacked(file)
                        .map_err(|refusal| named(&name, refusal))?
                        .into_iter()
                        .map(|file| (name.clone(), file)),
                );
            }
            let issuers =
                all.iter().flat_map(|(_, file)| Item::read(file, &[]).unwrap_or_default());
            known.extend(issuers.filter(super::shelf::is_issuer));
            let items = all.iter().map(|(name, file)| {
                Item::read(file, &known).map_err(|reason| named(name, refused(reason)))
            });
            items.collect::<Result<Vec<_>>>()
        };
        let mut transferred = Transferred::default();
        for item in tokio::task::spawn_blocking(read).await.map_err(Refusal::internal)??.concat() {
            let key = item.key().to_string();
            match shelf.offer(item, Source::Import).await? {
                true => transferred.stored.push(key),
                false => transferred.kept.push(key),
            }
        }
        Ok(transferred)
    }

    /// Fetches all that this evidence needs and does not bring, and then all else that is held.
    pub(crate) async fn fetch_for(
        self: &Arc<Self>,
        evidence: Vec<Evidence>,
    ) -> Result<Vec<Listed>> {
        let (place, shelf) = (self.queue.place(OPERATOR, OPERATOR)?, self.shelf().await?);
        let before: Vec<_> =
            shelf.all().keys().filter(|key| key.name.can_worsen()).cloned().collect();
        for evidence in &evidence {
            let Gathered { outage, newer, .. } =
                self.gather(&place, evidence, None).await?.map_err(refused)?;
            for item in newer {
                shelf.offer(item, Source::Attester).await?;
            }
            outage.map_or(Ok(()), Err)?;
        }
        for key in before
            .iter()
            .filter(|key| self.vendors().is_some_and(|vendors| vendors.url(key).is_some()))
        {
            self.fetch(key, None).await?;
        }
        self.list().await
    }

    pub(crate) async fn forget(&self, key: &str) -> Result<()> {
        self.shelf().await?.forget(key).await
    }
}
