//! What is too large for a row: in a folder, or in S3-compatible storage that replicas share.
//!
//! An object is listed as garbage before it is written, and the commit that names it strikes it from
//! that list. So a crash leaves none behind. Its name ends in its SHA-256, which each read checks.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use chrono::{TimeDelta, Utc};
use futures_util::StreamExt;
use lazaret_provenance::Hash;
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, GetResult, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::Store;
use super::sql::{Query, query};
use super::writer::Reach;
use crate::config::ObjectsConfig;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::private_folder;

/// The longest body that stays in its row.
pub(super) const LARGEST_INLINE: usize = 256 << 10;
/// How long one that is being written, or has been replaced, is left to whoever may be at it.
const GRACE: TimeDelta = TimeDelta::hours(6);
const SWEPT_AT_ONCE: u32 = 256;

#[derive(Debug, Clone, Default)]
pub(crate) struct Objects {
    /// Where new ones go. Without any, bodies stay in their rows.
    main: Option<Arc<dyn ObjectStore>>,
    /// The state folder's own, which keeps what was written before `[objects]` was.
    earlier: Option<Arc<dyn ObjectStore>>,
    /// The URL of `main`, if the operator has chosen it.
    url: Option<String>,
}

fn in_folder(path: &Path) -> Result<Arc<dyn ObjectStore>> {
    private_folder(path).map_err(|error| Refusal::file(path, error))?;
    let folder = LocalFileSystem::new_with_prefix(path).map_err(|e| Refusal::file(path, e))?;
    Ok(Arc::new(folder.with_fsync(true).with_automatic_cleanup(true)))
}

fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    tracing::error!("the object store failed: {cause}");
    Kind::Busy.refuse("store_unavailable", "the hub cannot use its object store; try again later")
}

fn check(name: &str, digest: &[u8]) -> Result<()> {
    if name.ends_with(&hex::encode(digest)) {
        return Ok(());
    }
    tracing::error!(object = name, "an object is not what was stored");
    Err(Kind::Internal.refuse("object_damaged", "what the object store holds has been changed"))
}

impl Objects {
    /// `folder` is this hub's own. It takes no new objects in a cluster, where others must read them.
    pub(crate) fn open(
        config: Option<&ObjectsConfig>,
        folder: PathBuf,
        is_own_usable: bool,
    ) -> Result<Self> {
        let own = (config.is_none() && is_own_usable) || folder.exists();
        let own = own.then(|| in_folder(&folder)).transpose()?;
        let Some(ObjectsConfig { url, endpoint, region, .. }) = config else {
            return Ok(Self {
                main: own.clone().filter(|_| is_own_usable),
                earlier: own,
                url: None,
            });
        };
        let plain = endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme() == "http");
        let retry = RetryConfig {
            max_retries: 2,
            retry_timeout: Duration::from_secs(10),
            ..RetryConfig::default()
        };
        let mut s3 = AmazonS3Builder::from_env()
            .with_bucket_name(url.host_str().unwrap_or_default())
            .with_client_options(ClientOptions::new().with_timeout(Duration::from_mins(30)))
            .with_allow_http(plain)
            .with_retry(retry);
        if let Some(endpoint) = endpoint {
            s3 = s3.with_endpoint(endpoint.as_str().trim_end_matches('/'));
        }
        s3 = region.iter().fold(s3, AmazonS3Builder::with_region);
        let s3 = s3
            .build()
            .map_err(|e| Kind::Usage.refuse("invalid_config", format!("[objects]: {e}")))?;
        let main = Arc::new(PrefixStore::new(s3, url.path()));
        Ok(Self {
            main: Some(main),
            earlier: own,
            url: Some(url.as_str().trim_end_matches('/').into()),
        })
    }

    pub(super) fn takes(&self, body: &str) -> bool {
        self.main.is_some() && body.len() > LARGEST_INLINE
    }

    fn main(&self) -> Result<&Arc<dyn ObjectStore>> {
        self.main.as_ref().ok_or_else(|| unavailable("the configuration has no [objects]"))
    }

    /// A name that no other write has had.
    pub(super) fn name(kind: &str, digest: &[u8]) -> String {
        format!("v1/{kind}/{}-{}", uuid::Uuid::new_v4().simple(), hex::encode(digest))
    }

    pub(super) async fn put(&self, name: &str, body: String) -> Result<()> {
        self.main()?.put(&name.into(), body.into()).await.map(drop).map_err(unavailable)
    }

    async fn find(&self, name: &str) -> Result<GetResult> {
        if let Some(earlier) = &self.earlier
            && let Ok(found) = earlier.get(&name.into()).await
        {
            return Ok(found);
        }
        self.main()?.get(&name.into()).await.map_err(unavailable)
    }

    pub(super) async fn get(&self, name: &str) -> Result<String> {
        let bytes = self.find(name).await?.bytes().await.map_err(unavailable)?;
        check(name, &Hash::of(&[&bytes]).0)?;
        String::from_utf8(bytes.into()).map_err(Refusal::internal)
    }

    async fn delete(&self, name: &str) -> Result<()> {
        for place in [self.main()?].into_iter().chain(&self.earlier) {
            match place.delete(&name.into()).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(unavailable(error)),
            }
        }
        Ok(())
    }
}

/// Lists an object that no row will name any longer.
pub(super) fn discard(object: &str, holder: &str, is_urgent: bool) -> Query {
    let due = if is_urgent { Utc::now() } else { Utc::now() + GRACE };
    query("INSERT INTO garbage VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (object, holder, due))
}

/// Goes in the commit that names it.
pub(super) fn keep(object: &str) -> Query {
    query("DELETE FROM garbage WHERE object = ?", (object,))
}

impl Store {
    /// Where an object is, if the operator has chosen a store for them.
    pub(crate) fn object_url(&self, name: &str) -> Option<String> {
        self.objects.url.as_ref().map(|url| format!("{url}/{name}"))
    }

    async fn new_object(&self, kind: &str, digest: &[u8], holder: &str) -> Result<String> {
        let name = Objects::name(kind, digest);
        self.change_all(Reach::Own, vec![discard(&name, holder, false)], None).await.map(|_| name)
    }

    /// Writes a large body, and returns the name that a commit must then [`keep`].
    pub(super) async fn put_body(&self, task: &str, body: String) -> Result<String> {
        let name = self.new_object("artifacts", &Hash::of(&[body.as_bytes()]).0, task).await?;
        self.objects.put(&name, body).await.map(|()| name)
    }

    /// The same for a sandbox's archive. `None` if that is to stay in the state folder.
    pub(crate) async fn put_archive(&self, sandbox: &str, path: &Path) -> Result<Option<String>> {
        if self.objects.url.is_none() {
            return Ok(None);
        }
        let open = async || tokio::fs::File::open(path).await.map_err(|e| Refusal::file(path, e));
        let (mut hasher, mut chunks) =
            (Context::new(&SHA256), ReaderStream::with_capacity(open().await?, 1 << 18));
        while let Some(chunk) = chunks.next().await {
            hasher.update(&chunk.map_err(|error| Refusal::file(path, error))?);
        }
        let name = self.new_object("sandboxes", hasher.finish().as_ref(), sandbox).await?;
        let mut object = BufWriter::new(self.objects.main()?.clone(), name.as_str().into());
        if let Err(error) = tokio::io::copy(&mut open().await?, &mut object).await {
            let _ = object.abort().await;
            return Err(unavailable(error));
        }
        object.shutdown().await.map_err(unavailable).map(|()| Some(name))
    }

    /// Writes an archive to a file, which must not be used if this fails.
    pub(crate) async fn get_archive(&self, name: &str, path: &Path) -> Result<()> {
        let unwritten = |error| Refusal::file(path, error);
        let (mut chunks, mut hasher) =
            (self.objects.find(name).await?.into_stream(), Context::new(&SHA256));
        let mut file = tokio::fs::File::create(path).await.map_err(unwritten)?;
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(unavailable)?;
            hasher.update(&chunk);
            file.write_all(&chunk).await.map_err(unwritten)?;
        }
        file.flush().await.map_err(unwritten)?;
        check(name, hasher.finish().as_ref())
    }

    /// Deletes the objects that are due.
    pub(crate) async fn sweep_objects(&self) -> Result<()> {
        let due = || {
            query(
                "SELECT object FROM garbage WHERE due_at <= ? LIMIT ?",
                (Utc::now(), SWEPT_AT_ONCE),
            )
        };
        while let names @ [_, ..] = &self.readers.all::<String>(due()).await?[..] {
            for name in names {
                self.objects.delete(name).await?;
            }
            let forget = query("DELETE FROM garbage WHERE object IN ?", (names,));
            self.change_all(Reach::Cluster, vec![forget], None).await?;
        }
        Ok(())
    }
}
