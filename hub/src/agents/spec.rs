//! Turns an agent's table into what the runtime needs to make its sandboxes.

use std::sync::Arc;

use lazaret_broker::Broker;
use lazaret_image::{Image, Tag};
use lazaret_runtime::{CA_VARIABLES, Mode, Spec};
use lazaret_vfio::{Host, Inventory};

use super::Loader;
use super::examiner::GuestExaminer;
use crate::config::{AgentConfig, Config, Setup};
use crate::images::{self, Images, SetupRun};
use crate::refusal::{Kind, Result};

/// An image's values for these and for [`CA_VARIABLES`] were meant for the place where it was built,
/// and would lead a program away from the broker.
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];

pub(super) async fn of(config: &AgentConfig, broker: &Broker, loader: &Loader<'_>) -> Result<Spec> {
    let mut image = base_image(config, loader).await?;
    let command = command_of(image.as_ref(), config)?;
    if let Some((setup, base)) = config.setup.as_ref().zip(image.as_ref()) {
        image = Some(set_up(config, setup, base, loader).await?);
    }
    let spec = own(&command, config, image, loader.config, &loader.hub.gpus)?;
    Ok(behind(broker, spec, config, loader))
}

/// All that is measured of an agent's sandboxes, which takes none of the hub's keys or devices.
pub(crate) async fn for_building(config: &AgentConfig, hub: &Config) -> Result<Spec> {
    let images = Images::open(hub, None)?;
    let mut image = match &config.image {
        Some(source) => Some(images.get(source, Tag::Keep).await?),
        None => None,
    };
    let command = command_of(image.as_ref(), config)?;
    if let Some((setup, base)) = config.setup.as_ref().zip(image.as_ref()) {
        image = Some(images.after_setup(config, setup, base).await?.ok_or_else(|| {
            let message = "its `setup` has not run yet; `lazaret run` or `lazaret serve` runs it";
            Kind::Usage.refuse("setup_pending", message)
        })?);
    }
    own(&command, config, image, hub, &Inventory::new(Host::local()))
}

fn own(
    command: &[String],
    config: &AgentConfig,
    image: Option<Image>,
    hub: &Config,
    gpus: &Inventory,
) -> Result<Spec> {
    let mut spec = shared(command, config, image.as_ref(), hub);
    if let Some(program) = spec.command.first_mut().filter(|program| program.starts_with("~/"))
        && image.is_none()
    {
        *program = hub.resolve(std::path::Path::new(program)).display().to_string();
    }
    spec.mode = match config.is_command() {
        true => Mode::Command { prestart: config.prestart },
        false => Mode::Server,
    };
    // Many images name a port, which the sandbox chooses for a server.
    if !config.is_command() && !config.env.contains_key("PORT") {
        spec.env.remove("PORT");
    }
    spec.mounts = config.mounts.iter().map(|path| hub.resolve(path)).collect();
    spec.limits = config.limits.resolve();
    spec.snapshot = config.snapshot.unwrap_or(true);
    spec.gpus = hub.gpus_of(config, gpus);
    super::tools::furnish(&mut spec, config, hub);
    if config.is_interpreter() {
        lazaret_runtime::interpreter::furnish(&mut spec);
    }
    images::make_disk(&spec, hub)?;
    Ok(spec)
}

/// The agent's image before any setup. It is fetched if the cache lacks it.
pub(super) async fn base_image(config: &AgentConfig, loader: &Loader<'_>) -> Result<Option<Image>> {
    let Some(source) = &config.image else { return Ok(None) };
    let images = Images::open(loader.config, Some(&loader.hub.secrets))?;
    Box::pin(images.get(source, Tag::Keep)).await.map(Some)
}

fn command_of(image: Option<&Image>, config: &AgentConfig) -> Result<Vec<String>> {
    let is_the_images = config.command.is_empty() && !config.is_interpreter();
    let Some(image) = image.map(Image::settings).filter(|_| is_the_images) else {
        return Ok(config.command.clone());
    };
    let command = [&image.entrypoint[..], config.args.as_ref().unwrap_or(&image.cmd)].concat();
    if command.is_empty() {
        let message = "its image has no entrypoint and no command; add a `command`";
        return Err(Kind::Usage.refuse("invalid_config", message));
    }
    Ok(command)
}

/// What the agent and its setup have in common.
fn shared(command: &[String], config: &AgentConfig, image: Option<&Image>, hub: &Config) -> Spec {
    let mut spec = Spec::new(command);
    if let Some(image) = image {
        spec.image = Some(images::root(image));
        spec.workdir.clone_from(&image.settings().workdir);
        spec.env.clone_from(&image.settings().env);
        spec.env.retain(|name, _| {
            !CA_VARIABLES.contains(&name.as_str())
                && !PROXY_VARIABLES.contains(&name.to_uppercase().as_str())
        });
    }
    spec.env.extend(config.env.clone());
    spec.tier = config.tier;
    spec.microvm = hub.microvm();
    spec.gvisor = hub.gvisor();
    spec.confidential = hub.confidential_for(config);
    spec.files = config.files.as_ref().map(|path| hub.resolve(path));
    spec.hidden = hub.hidden();
    spec
}

/// Adds what is this hub's own.
fn behind(broker: &Broker, mut spec: Spec, agent: &AgentConfig, loader: &Loader<'_>) -> Spec {
    if let Some(tier) = &mut spec.confidential {
        tier.examiner = Some(Arc::new(GuestExaminer {
            agent: agent.name.clone(),
            rules: loader.config.platform_rules(),
            keys: loader.hub.keys.clone(),
            store: loader.hub.store.clone(),
            appraiser: loader.hub.appraiser.clone(),
        }));
    }
    spec.env.extend(broker.environment());
    spec.ca_certificate = broker.ca_certificate().into();
    spec.egress_ports = broker.ports();
    spec
}

async fn set_up(
    agent: &AgentConfig,
    setup: &Setup,
    base: &Image,
    loader: &Loader<'_>,
) -> Result<Image> {
    let (name, Loader { hub, config, client, .. }) = (agent.name.as_str(), loader);
    let broker = Broker::new(name, setup.egress.clone(), setup.secrets.clone(), client.clone())
        .map_err(|error| Kind::Usage.refuse("invalid_config", format!("its setup: {error}")))?;
    let mut spec = shared(&setup.command, agent, Some(base), config);
    spec.mode = Mode::Setup;
    spec.env.extend(setup.env.clone());
    spec.files = setup.files.as_ref().map(|path| config.resolve(path)).or(spec.files);
    spec.limits = setup.limits(&agent.limits);
    spec.snapshot = false;
    // What the operator wrote is for the agent's own machine, which has another shape.
    spec.confidential.iter_mut().for_each(|tier| tier.rtmr0 = None);
    let spec = behind(&broker, spec, agent, loader);
    SetupRun { hub, config, name, agent, setup, base, broker }.image(spec).await
}
