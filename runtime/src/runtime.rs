//! The entry point: owns what sandboxes leave on the host, and picks each agent's tier.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::error::Context;
#[cfg(target_os = "linux")]
use crate::site::Site;
use crate::template::Template;
use crate::{Built, Error, Pool, Spec};

const CLOSE_DEADLINE: Duration = Duration::from_secs(5);

/// Makes pools of sandboxes. Several runtimes, in one process or many, can share a state folder.
#[derive(Clone, Debug)]
pub struct Runtime {
    site: Arc<Site>,
}

impl Runtime {
    /// Opens a runtime that keeps its files in `sandboxes/` under `state_dir`, and removes whatever
    /// runtimes of that folder left behind when they were killed.
    ///
    /// On cgroup v2 this may move the calling process into a child of its own cgroup.
    pub fn open(state_dir: &Path) -> Result<Self, Error> {
        Ok(Self { site: Arc::new(Site::open(state_dir)?) })
    }

    /// Checks `spec`, copies its files, proves that one sandbox starts, and from then on keeps
    /// `size` of them ready. With a size of 0 each is launched when asked for.
    pub async fn pool(&self, spec: Spec, size: usize) -> Result<Pool, Error> {
        spec.validate()?;
        let site = self.site.clone();
        let preparing = tokio::task::spawn_blocking(move || {
            site.launcher(&spec).map(|launcher| Template::new(spec, launcher))
        });
        let template = preparing.await.trying_to("prepare an agent")??;
        Pool::fill(template.with_snapshot().await?, size).await
    }

    /// Checks `spec` and copies its files, for pools on workers.
    pub async fn portable(&self, spec: Spec) -> Result<Arc<crate::remote::Portable>, Error> {
        spec.validate()?;
        let site = self.site.clone();
        let staging =
            tokio::task::spawn_blocking(move || crate::remote::Portable::stage(site, spec));
        staging.await.trying_to("prepare an agent")?
    }

    /// Runs sandboxes for one hub elsewhere.
    pub fn workshop(&self, host: crate::remote::Host) -> crate::remote::Workshop {
        crate::remote::Workshop::new(self.site.clone(), host)
    }

    /// Builds the measured guest of an agent on the `confidential` tier, as a pool would, and
    /// copies its files into a folder if one is given. It needs no TEE and launches nothing.
    pub async fn build(&self, spec: Spec, into: Option<PathBuf>) -> Result<Built, Error> {
        spec.validate()?;
        let site = self.site.clone();
        let building = tokio::task::spawn_blocking(move || site.build(&spec, into.as_deref()));
        building.await.trying_to("build a guest")?
    }

    /// Waits, for a few seconds at most, until every pool, sandbox and clone of this runtime has
    /// been dropped and nothing of them is left on the host. Call it before the process exits.
    pub async fn close(self) {
        let mut site = self.site;
        let deadline = tokio::time::Instant::now() + CLOSE_DEADLINE;
        while tokio::time::Instant::now() < deadline {
            match Arc::try_unwrap(site) {
                Ok(last) => return drop(tokio::task::spawn_blocking(|| drop(last)).await),
                Err(shared) => site = shared,
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

#[cfg(target_os = "linux")]
impl Site {
    pub(crate) fn launcher(
        self: Arc<Self>,
        spec: &Spec,
    ) -> Result<Arc<dyn crate::tier::Launcher>, Error> {
        match spec.tier {
            crate::Tier::Process => crate::process::launcher(self, spec),
            crate::Tier::Gvisor => crate::gvisor::launcher(self, spec),
            crate::Tier::Microvm | crate::Tier::Confidential => {
                crate::microvm::launcher(self, spec)
            }
        }
    }

    fn build(&self, spec: &Spec, into: Option<&Path>) -> Result<Built, Error> {
        crate::microvm::q35::build(self, spec, into)
    }
}

#[cfg(not(target_os = "linux"))]
#[derive(Debug)]
struct Site;

#[cfg(not(target_os = "linux"))]
impl Site {
    fn open(_: &Path) -> Result<Self, Error> {
        Err(Error::NeedsLinux)
    }

    fn launcher(&self, _: &Spec) -> Result<Arc<dyn crate::tier::Launcher>, Error> {
        Err(Error::NeedsLinux)
    }

    fn build(&self, _: &Spec, _: Option<&Path>) -> Result<Built, Error> {
        Err(Error::NeedsLinux)
    }
}
