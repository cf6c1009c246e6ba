//! What recorded tasks were answered, sealed.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;

use super::Store;
use super::sql::query;
use super::writer::Reach;
use crate::refusal::Result;

impl Store {
    /// Stores nothing for a task that has been erased meanwhile.
    pub(crate) async fn record(&self, task: String, number: u32, sealed: Vec<u8>) -> Result<()> {
        let record = query(
            "INSERT INTO recordings SELECT id, ?1, ?2, ?3 FROM tasks WHERE id = ?4 AND erased = 0
             ON CONFLICT (task, number) DO UPDATE SET made_at = ?2, sealed = ?3",
            (number, Utc::now(), sealed, task),
        );
        self.change_all(Reach::Own, vec![record], None).await.map(drop)
    }

    pub(crate) async fn recording(&self, task: &str) -> Result<Vec<(u32, Vec<u8>)>> {
        let all = query("SELECT number, sealed FROM recordings WHERE task = ? ORDER BY 1", (task,));
        Ok(self.readers.all(all).await?)
    }

    /// The last number, and the bytes in all.
    pub(crate) async fn recorded_so_far(&self, task: &str) -> Result<(u32, u32)> {
        let sums = "SELECT coalesce(max(number), 0), coalesce(sum(length(sealed)), 0)
                    FROM recordings WHERE task = ?";
        Ok(self.readers.first(query(sums, (task,))).await?.unwrap_or_default())
    }

    /// Some of the tasks that ended before this time, and still have a recording.
    pub(crate) async fn recorded_before(
        &self,
        time: DateTime<Utc>,
        most: u32,
    ) -> Result<Vec<String>> {
        let some = "SELECT DISTINCT task FROM recordings WHERE made_at < ?1 AND NOT EXISTS (
                        SELECT 1 FROM tasks WHERE id = task AND (ended = 0 OR updated_at >= ?1)
                    ) LIMIT ?2";
        Ok(self.readers.all(query(some, (time, most))).await?)
    }

    pub(crate) async fn erase_recordings(&self, tasks: &[String], entry: Entry) -> Result<()> {
        let erase = query("DELETE FROM recordings WHERE task IN ?", (tasks,));
        self.change_all(Reach::Cluster, vec![erase], Some(entry)).await.map(drop)
    }
}
