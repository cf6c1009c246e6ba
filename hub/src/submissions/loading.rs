//! Makes an agent of an approved version, after checking its statement and its code against the
//! digest that was approved.

use std::sync::Arc;
use std::time::Duration;

use lazaret_image::{Digest, Image, Reference, Tag};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::record::{Approved, changed};
use super::{Book, Edit, Origin, Record, Step, Submissions, shelf, stopped};
use crate::agents::{Agent, Site};
use crate::config::{Config, HeldImage, ImageSource};
use crate::hub::Hub;
use crate::images::{Images, Lent};
use crate::refusal::{Kind, Refusal, Result};

/// A partner's registry could otherwise drip a layer for ever.
const DEADLINE: Duration = Duration::from_mins(30);

/// An agent, and the fingerprint of what it was loaded from.
pub(crate) type Loaded = (Arc<Agent>, u64);

pub(crate) struct Load {
    pub(crate) hub: Arc<Hub>,
    pub(crate) config: Arc<Config>,
    pub(crate) record: Arc<Record>,
    pub(crate) ended: CancellationToken,
    /// What is served now. It keeps its sandboxes if nothing has changed.
    pub(crate) before: Option<Loaded>,
}

impl Load {
    pub(crate) async fn run(self) -> Result<Loaded> {
        let late =
            Kind::Failed.refuse("load_too_slow", format!("it did not load within {DEADLINE:?}"));
        let refusal = match tokio::time::timeout(DEADLINE, self.load()).await.unwrap_or(Err(late)) {
            Ok(loaded) => return Ok(loaded),
            Err(refusal) => refusal,
        };
        // That sandbox has had no task and no way out, so its last words are only the owner's own.
        if refusal.code == "agent_did_not_start" {
            let whose = (self.record.name.as_str(), self.record.owner.as_str());
            self.hub.store.add_printed(whose, None, &format!("{refusal}\n")).await?;
        }
        let advice = match &*refusal.code {
            "registry_denied" => "; a partner's image gets a login only with `--registry-login`",
            "image_too_large" => "; for a partner's image, the size is `submissions.image`",
            "private_address" | "registry_forbidden" => {
                "; for a partner's address, `allow_private` counts only with `--allow-private`"
            }
            _ => "",
        };
        Err(Refusal { message: format!("{refusal}{advice}"), ..refusal })
    }

    async fn load(&self) -> Result<Loaded> {
        let Self { hub, record, .. } = self;
        let (name, shelf) = (record.name.as_str(), &hub.submissions.shelf);
        let approved = record.in_service().ok_or_else(stopped)?;
        let (digest, statement) = (approved.version.digest, approved.version.read()?);
        let mut config = approved.grant.apply(&statement.manifest, &self.config)?;
        hub.submissions.fetch_code().await?;
        let code = statement.files.map(|files| block_in_place(|| shelf.code(digest, files)));
        let code = code.transpose()?;
        let reference = statement.manifest.reference()?;
        let origin = Origin {
            signer: record.owner.clone(),
            digest,
            revision: statement.revision,
            files: statement.files,
            image: reference.as_ref().map(Reference::to_string),
            reaches_private: approved.grant.allow_private,
            ended: self.ended.clone(),
        };
        let image = match reference {
            Some(reference) => Some(self.image(approved, reference).await?),
            None => None,
        };
        let agent = config.agents.get_mut(name).ok_or_else(|| changed("name"))?;
        agent.submitted = Some(origin.into());
        agent.image = image.map(|image| ImageSource::Held(HeldImage(image)));

        let fingerprint = Site::fingerprint_of(hub, &config, name).await?;
        if let Some(before) = self.before.clone().filter(|(_, old)| *old == fingerprint) {
            return Ok(before);
        }
        // From the very bytes that were checked. The runtime then takes a copy of its own.
        let unpacked =
            code.map(|code| block_in_place(|| shelf.unpack(&code, config.upload_bounds())));
        let unpacked = unpacked.transpose()?;
        if let Some((agent, unpacked)) = config.agents.get_mut(name).zip(unpacked.as_ref()) {
            agent.files = Some(unpacked.path());
        }
        hub.store.log(record.entry(Step::Loading { digest })?).await?;
        Ok((Site::load_submitted(hub, &config, name).await?, fingerprint))
    }

    /// A cache checks an image only as it arrives, so what it unpacked to is noted then, and each
    /// later load is held to that.
    async fn image(&self, approved: &Approved, reference: Reference) -> Result<Image> {
        let (submissions, Approved { version, grant, .. }) = (&self.hub.submissions, approved);
        let folder = submissions.shelf.images(version.digest);
        if version.tree.is_none() && folder.exists() {
            tokio::fs::remove_dir_all(&folder)
                .await
                .map_err(|error| Refusal::file(&folder, error))?;
        }
        let lent = Lent { login: grant.registry_login, private: grant.allow_private };
        let images = Images::apart(&self.config, &self.hub.secrets, &folder, lent)?;
        let image = images.get(&ImageSource::Registry(reference), Tag::Keep).await?;
        let found = block_in_place(|| {
            let files = shelf::inventory(&image.tree())?;
            let all = serde_json::to_vec(&(image.digest(), image.settings(), files));
            all.map(|all| Digest::of(&all)).map_err(Refusal::internal)
        })?;
        match version.tree {
            None => submissions.note_tree(&self.record.name, version.digest, found).await?,
            Some(noted) if noted != found => return Err(changed("image")),
            Some(_) => {}
        }
        // A virtual machine's disk is made again from the files that were just checked.
        if self.before.is_none() && image.disk().exists() {
            std::fs::remove_file(image.disk())
                .map_err(|error| Refusal::file(&image.disk(), error))?;
        }
        Ok(image)
    }
}

impl Submissions {
    async fn note_tree(self: &Arc<Self>, name: &str, version: Digest, tree: Digest) -> Result<()> {
        let name = name.to_owned();
        let note = move |_: &Self, book: &Book| {
            let mut record = Record::clone(book.holder(&name)?);
            let approved =
                record.versions.approved.as_mut().filter(|it| it.version.digest == version);
            approved.ok_or_else(stopped)?.version.tree = Some(tree);
            Ok(Some(Edit { record, entry: None, code: None }))
        };
        self.change(note).await
    }
}
