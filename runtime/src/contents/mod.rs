//! What an agent's sandboxes see, on any tier: an image or the host's programs, and a folder of
//! the agent's own with its `/agent` and `/etc`.

mod code;
mod etc;
mod program;
mod view;

use std::fs;
use std::path::{Path, PathBuf};

use lazaret_guest_protocol::launch::Entry;

use self::view::View;
use crate::error::Context;
use crate::site::{Queue, Site};
use crate::{Enforcement, Error, Facts, Root, Spec};

/// Must be dropped before its site.
pub(crate) struct Contents {
    /// What goes in the root folder, parents first.
    pub(crate) entries: Vec<Entry>,
    /// Removed with this. A tier may keep more in it.
    pub(crate) folder: PathBuf,
    pub(crate) image: Option<Root>,
    code_digest: String,
    cleaner: Queue,
}

impl Contents {
    /// Copies the agent's files, and checks that its command can run in what it will see.
    pub(crate) fn gather(spec: &Spec, site: &Site) -> Result<Self, Error> {
        let mut contents = Self::code_only(spec, site)?;
        let (own, hidden) = (contents.own(), hidden(spec, site)?);
        let view = View::plan(spec, &hidden, &own, site.identity)?;
        etc::write(spec, &view.entries, &own).trying_to("make the agent's /etc")?;
        program::check(spec, &view)?;
        contents.entries = view.entries;
        Ok(contents)
    }

    /// Only copies them.
    pub(crate) fn code_only(spec: &Spec, site: &Site) -> Result<Self, Error> {
        let mut contents = Self {
            entries: Vec::new(),
            folder: site.folder.join(uuid::Uuid::new_v4().simple().to_string()),
            image: spec.image.clone(),
            code_digest: String::new(),
            cleaner: site.reaper.queue().clone(),
        };
        fs::create_dir_all(contents.own()).trying_to("make a folder for the agent")?;
        contents.code_digest = code::take(spec, &hidden(spec, site)?, &contents.own())?;
        Ok(contents)
    }

    /// Holds `etc`, and `agent` and `lazaret` if it has them. The same agent gives the same tree.
    pub(crate) fn own(&self) -> PathBuf {
        self.folder.join("own")
    }

    pub(crate) fn facts(&self, spec: &Spec, enforcement: Enforcement, landlock: bool) -> Facts {
        Facts {
            id: String::new(),
            tier: spec.tier,
            code_digest: self.code_digest.clone(),
            root: self.image.as_ref().map_or("unmeasured", |image| &image.digest).into(),
            enforcement,
            landlock,
            hypervisor: None,
            no_boundary: None,
            gpus: Vec::new(),
            worker: None,
            attested: None,
        }
    }
}

fn hidden(spec: &Spec, site: &Site) -> Result<Vec<PathBuf>, Error> {
    view::hidden_paths(spec.hidden.iter().chain([&site.state_dir]))
}

/// What QEMU is shown of the host, which has nothing of the hub's.
pub(crate) fn for_program(program: &Path, spec: &Spec, site: &Site) -> Result<Vec<Entry>, Error> {
    View::of_program(program, &hidden(spec, site)?)
        .trying_to(format_args!("read {}", program.display()))
}

impl Drop for Contents {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.folder);
        self.cleaner.push(move || drop(fs::remove_dir_all(folder)));
    }
}
