//! In a cluster, the records and the code of submitted agents go through the store to every replica.

use std::sync::Arc;

use lazaret_image::Digest;
use tokio::task::block_in_place;

use super::{Record, Submissions};
use crate::refusal::Result;
use crate::store::Topic;

impl Submissions {
    pub(super) async fn reread(&self) -> Result<()> {
        let _turn = self.reading.lock().await;
        let records = Record::all(&self.store).await?;
        self.book
            .send_modify(|book| (book.number, book.records) = (book.number + 1, records.into()));
        Ok(())
    }

    /// Takes up another replica's change. Its code follows, since a stop must not wait for that.
    pub(crate) async fn follow(self: &Arc<Self>) -> Result<()> {
        self.reread().await?;
        let this = self.clone();
        tokio::spawn(async move { this.fetch_code().await });
        Ok(())
    }

    /// Before a change: the edition that the records are of, in a cluster.
    pub(super) async fn catch_up(&self) -> Result<Option<i64>> {
        if !self.store.is_shared() {
            return Ok(None);
        }
        let edition = self.store.editions().await?.remove(&Topic::Submissions);
        self.reread().await.map(|()| edition)
    }

    pub(super) async fn share(&self, record: &Record, version: Digest, code: &[u8]) -> Result<()> {
        if self.store.is_shared() {
            self.store
                .share_code(&version.to_string(), (&record.name, record.owner.as_str()), code)
                .await?;
        }
        Ok(())
    }

    /// Gives the shelf what only the store has, and the store what only the shelf has, as after a move.
    pub(crate) async fn fetch_code(&self) -> Result<()> {
        let book = self.now();
        if !self.store.is_shared() || book.records.is_empty() {
            return Ok(());
        }
        let shared = self.store.shared_versions().await?;
        for record in book.records.iter() {
            for version in record.kept() {
                let (digest, name) = (version.digest, version.digest.to_string());
                let Some(files) = version.read().ok().and_then(|it| it.files) else { continue };
                match (self.shelf.has(digest), shared.contains(&name)) {
                    (false, true) => {
                        let code = self.store.shared_code(&name).await?;
                        code.iter()
                            .try_for_each(|code| block_in_place(|| self.shelf.put(digest, code)))?;
                    }
                    (true, false) => {
                        if let Ok(code) = block_in_place(|| self.shelf.code(digest, files)) {
                            self.share(record, digest, &code).await?;
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
