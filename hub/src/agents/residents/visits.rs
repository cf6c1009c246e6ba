//! The operator inside a running sandbox: a command, or files in and out. None of them opens the
//! sandbox's way out, and the log gets only salted hashes of them.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use lazaret_provenance::{Hash, Salt};
use lazaret_runtime::Run;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::resident::{Resident, Running};
use super::saving::{not_running, patiently};
use super::{Residents, shelf};
use crate::log::{Digest, Operation, new_salt};
use crate::refusal::Result;

/// With this the operator can show later what a log entry's hashes stand for.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Logged")]
pub(crate) struct Receipt {
    #[schemars(with = "String")]
    pub(crate) entry: Hash,
    #[schemars(with = "String")]
    pub(crate) salt: Salt,
}

/// Keeps a sandbox from being paused or evicted.
#[derive(Debug)]
pub(super) struct Visitor {
    resident: Arc<Resident>,
    changes_it: bool,
}

#[derive(Debug)]
pub(crate) struct Visit {
    visitor: Visitor,
    running: Arc<Running>,
    pub(crate) receipt: Receipt,
}

impl Residents {
    pub(crate) async fn exec(
        &self,
        name: &str,
        command: Vec<String>,
        stdin: Bytes,
    ) -> Result<(Run, Visit)> {
        let salt = new_salt()?;
        let operation = Operation::Exec {
            command: Digest::of(&salt, serde_json::json!(command).to_string().as_bytes()),
            stdin: Digest::of(&salt, &stdin),
        };
        let visit = self.enter(name, salt, operation, true).await?;
        Ok((patiently(visit.running.server.exec(command, stdin)).await?, visit))
    }

    /// A private file for a tar on its way into this sandbox, and the most bytes that can fit there.
    pub(crate) fn inbound(&self, name: &str) -> Result<(NamedTempFile, u64)> {
        let resident = self.find(name)?;
        resident.running().ok_or_else(not_running)?;
        // Beside the content, a tar has a header and padding for each file.
        let most = resident.limits().resolve().disk.saturating_mul(2).saturating_add(8 << 20);
        Ok((self.shelf.scratch()?, most))
    }

    pub(crate) async fn copy_in(&self, name: &str, folder: &str, tar: &Path) -> Result<Receipt> {
        let salt = new_salt()?;
        let path = Digest::of(&salt, folder.as_bytes());
        let operation = Operation::CopyIn { path, content: digest(salt, tar).await? };
        let visit = self.enter(name, salt, operation, true).await?;
        patiently(visit.running.server.import(folder, tar)).await.map(|()| visit.receipt)
    }

    /// A file or folder of the sandbox as a tar.
    pub(crate) async fn copy_out(
        &self,
        name: &str,
        from: &str,
    ) -> Result<(std::fs::File, Receipt)> {
        let (salt, tar) = (new_salt()?, self.shelf.scratch()?.into_temp_path());
        let path = || Digest::of(&salt, from.as_bytes());
        let visit = self.enter(name, salt, Operation::CopyOut { path: path() }, false).await?;
        patiently(visit.running.server.export(from, &tar)).await?;
        let operation = Operation::CopiedOut { path: path(), content: digest(salt, &tar).await? };
        let entry = visit.visitor.resident.entry(operation)?;
        let receipt = Receipt { entry: entry.hash(), salt };
        self.store.log(entry).await?;
        Ok((shelf::apart(tar.to_path_buf(), move || std::fs::File::open(tar)).await?, receipt))
    }

    async fn enter(
        &self,
        name: &str,
        salt: Salt,
        operation: Operation<'static>,
        changes_it: bool,
    ) -> Result<Visit> {
        self.operate(name, async move |held| {
            let running = held.running().ok_or_else(not_running)?;
            let entry = held.entry(operation)?;
            let receipt = Receipt { entry: entry.hash(), salt };
            held.all.store.log(entry).await?;
            if changes_it {
                held.unsettle().await?;
            }
            Ok(Visit { visitor: Visitor::of(Arc::clone(&held), changes_it), running, receipt })
        })
        .await
    }
}

async fn digest(salt: Salt, file: &Path) -> Result<Digest> {
    let path = file.to_owned();
    shelf::apart(path.clone(), move || Digest::of_stream(&salt, std::fs::File::open(path)?)).await
}

impl Visitor {
    pub(super) fn of(resident: Arc<Resident>, changes_it: bool) -> Self {
        resident.change(|state| {
            state.visitors += 1;
            state.reconsider_eviction();
        });
        Self { resident, changes_it }
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.resident.visit();
        self.resident.change(|state| {
            state.visitors -= 1;
            state.reconsider_eviction();
            state.settled &= !self.changes_it;
        });
    }
}
