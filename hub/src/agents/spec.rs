//! Turns an agent's table into what the runtime needs to make its sandboxes.

use lazaret_broker::Broker;
use lazaret_image::{Image, Settings, Tag};
use lazaret_runtime::{CA_VARIABLES, Mode, Spec};

use super::Loader;
use crate::config::{AgentConfig, Setup};
use crate::images::{self, Images, SetupRun};
use crate::refusal::{Kind, Result};

/// An image's values for these and for [`CA_VARIABLES`] were meant for the place where it was built,
/// and would lead a program away from the broker.
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];

pub(super) async fn of(config: &AgentConfig, broker: &Broker, loader: &Loader<'_>) -> Result<Spec> {
    let hub = loader.config;
    let mut image = base_image(config, loader).await?;
    let command = match &image {
        Some(image) if config.command.is_empty() => command_of(image.settings(), config)?,
        _ => config.command.clone(),
    };
    if let Some((setup, base)) = config.setup.as_ref().zip(image.as_ref()) {
        image = Some(set_up(config, setup, base, loader).await?);
    }
    let mut spec = shared(&command, config, image.as_ref(), loader);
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
    images::make_disk(&spec, hub)?;
    Ok(behind(broker, spec))
}

/// The agent's image before any setup. It is fetched if the cache lacks it.
pub(super) async fn base_image(config: &AgentConfig, loader: &Loader<'_>) -> Result<Option<Image>> {
    let Some(source) = &config.image else { return Ok(None) };
    Images::open(loader.config, Some(&loader.hub.secrets))?.get(source, Tag::Keep).await.map(Some)
}

fn command_of(image: &Settings, config: &AgentConfig) -> Result<Vec<String>> {
    let command = [&image.entrypoint[..], config.args.as_ref().unwrap_or(&image.cmd)].concat();
    if command.is_empty() {
        let message = "its image has no entrypoint and no command; add a `command`";
        return Err(Kind::Usage.refuse("invalid_config", message));
    }
    Ok(command)
}

/// What the agent and its setup have in common.
fn shared(
    command: &[String],
    config: &AgentConfig,
    image: Option<&Image>,
    loader: &Loader<'_>,
) -> Spec {
    let (mut spec, hub) = (Spec::new(command), loader.config);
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
    spec.files = config.files.as_ref().map(|path| hub.resolve(path));
    spec.hidden = hub.hidden();
    spec
}

fn behind(broker: &Broker, mut spec: Spec) -> Spec {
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
    let mut spec = shared(&setup.command, agent, Some(base), loader);
    spec.mode = Mode::Setup;
    spec.env.extend(setup.env.clone());
    spec.files = setup.files.as_ref().map(|path| config.resolve(path)).or(spec.files);
    spec.limits = setup.limits(&agent.limits);
    spec.snapshot = false;
    let spec = behind(&broker, spec);
    SetupRun { hub, config, name, agent, setup, base, broker }.image(spec).await
}
