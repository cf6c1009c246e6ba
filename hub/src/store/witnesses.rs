//! The checkpoints that this hub has cosigned for others, and those that others have for it.

use lazaret_provenance::Entry;

use super::Store;
use super::sql::query;
use super::writer::Reach;
use crate::refusal::Result;

impl Store {
    pub(crate) async fn witnessed(&self, origin: &str) -> Result<Option<String>> {
        let find = query("SELECT checkpoint FROM witnessed WHERE origin = ?", (origin,));
        Ok(self.readers.first(find).await?)
    }

    /// Moves on from the size `old`. False if another request has done that first.
    pub(crate) async fn witness(
        &self,
        origin: &str,
        (old, size): (u64, u64),
        checkpoint: String,
        entry: Option<Entry>,
    ) -> Result<bool> {
        let witness = "INSERT INTO witnessed VALUES (?1, ?2, ?3) ON CONFLICT (origin) DO UPDATE
                       SET size = ?2, checkpoint = ?3 WHERE witnessed.size = ?4";
        self.change_all(
            Reach::Cluster,
            vec![query(witness, (origin, size, checkpoint, old))],
            entry,
        )
        .await
    }

    /// Each witness's key, and the latest checkpoint that it has cosigned.
    pub(crate) async fn cosigned(&self) -> Result<Vec<(String, String)>> {
        Ok(self.readers.all(query("SELECT * FROM cosigned ORDER BY 1", ())).await?)
    }

    /// One of this hub's checkpoints, with those that it has so far.
    pub(crate) async fn with_cosignatures(&self, note: String) -> Result<String> {
        let all = self.cosigned().await?;
        let lines: String = all.iter().filter_map(|(_, one)| one.strip_prefix(&note)).collect();
        Ok(note + &lines)
    }

    pub(crate) async fn set_cosigned(&self, witness: String, checkpoint: String) -> Result<()> {
        let set = "INSERT INTO cosigned VALUES (?1, ?2) ON CONFLICT (witness) DO UPDATE SET checkpoint = ?2";
        self.change_all(Reach::Cluster, vec![query(set, (witness, checkpoint))], None)
            .await
            .map(drop)
    }
}
