//! An agent that is ready to be loaded on any worker: a private copy of its code, and what its
//! confidential VMs must prove.

use std::fmt;
use std::sync::Arc;

use super::Line;
use super::launcher::Remote;
use super::wire::{Design, WantedGpus};
use crate::contents::Contents;
use crate::microvm::q35::{self, Guard};
use crate::site::Site;
use crate::template::Template;
use crate::{Error, Pool, Spec, Tier};

/// What [`Runtime::portable`](crate::Runtime::portable) makes.
pub struct Portable {
    pub(super) spec: Spec,
    pub(super) guard: Option<Guard>,
    /// Dropped before the site, whose folder it is in.
    pub(super) code: Contents,
    pub(super) site: Arc<Site>,
}

impl Portable {
    /// It blocks.
    pub(crate) fn stage(site: Arc<Site>, spec: Spec) -> Result<Arc<Self>, Error> {
        let code = Contents::code_only(&spec, &site)?;
        // The hub measures for itself. A worker that launches anything else fails the appraisal.
        let guard = (spec.tier == Tier::Confidential)
            .then(|| Guard::of(&spec, q35::build(&site, &spec, None)?.reference));
        Ok(Arc::new(Self { guard: guard.transpose()?, spec, code, site }))
    }

    /// As [`Runtime::pool`](crate::Runtime::pool), on one worker. It ends with the line.
    pub async fn pool(self: &Arc<Self>, line: Arc<dyn Line>, size: usize) -> Result<Pool, Error> {
        let launcher = Arc::new(Remote::load(self.clone(), line).await?);
        let template = Template::new(self.spec.clone(), launcher).on_a_worker();
        Pool::fill(template.with_snapshot().await?, size).await
    }

    /// As [`Pool::saves_memory`].
    pub fn saves_memory(&self) -> bool {
        self.spec.tier == Tier::Microvm && self.spec.gpus.is_none()
    }

    /// With the trees that the worker has been given.
    pub(super) fn design(&self, image: Option<&str>, files: Option<&str>) -> Design {
        let spec = self.spec.clone();
        Design {
            tier: spec.tier,
            mode: spec.mode,
            command: spec.command,
            search_path: spec.env.get("PATH").cloned(),
            image: spec.image.zip(image).map(|(root, tree)| (root.digest, tree.into())),
            workdir: spec.workdir,
            files: files.map(String::from),
            mounts: spec.mounts,
            limits: spec.limits,
            ca_certificate: spec.ca_certificate,
            tools: spec.tools,
            tee: spec.confidential.map(|tee| (tee.platform, tee.simulated, tee.vcpu)),
            gpus: spec.gpus.map(|gpus| WantedGpus {
                count: gpus.count,
                agent: gpus.agent,
                driver: gpus.driver,
                devices: gpus.devices,
                window: gpus.window,
            }),
        }
    }
}

impl fmt::Debug for Portable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Portable").field("tier", &self.spec.tier).finish_non_exhaustive()
    }
}
