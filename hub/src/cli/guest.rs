//! `image build` and `attest guest`: what a confidential VM should measure, and whether one did.

use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use clap::Args;
use lazaret_attestation::{Binding, Claims, Role, appraise};
use lazaret_identity::vouch::{Purpose, VouchedKeys};
use lazaret_identity::{Did, json};
use lazaret_runtime::{Platform, Runtime};
use serde_json::{Value, json};

use super::ConfigFile;
use super::attest::{read, read_policy, time};
use super::output::{Output, note};
use crate::agents::{GuestRecord, for_building};
use crate::config::Config;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Folder;
use crate::tasks::GUEST_KEY;

#[derive(Debug, Args)]
pub(super) struct Build {
    /// An agent on the confidential tier
    agent: String,
    /// A new or empty folder for its firmware, kernel, initrd, disks and `guest.json`
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    #[command(flatten)]
    hub: ConfigFile,
}

impl Build {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let config = Config::load(&self.hub.config)?;
        let spec = for_building(config.agent(&self.agent)?, &config).await?;
        let simulated = spec.confidential.as_ref().is_some_and(|tier| tier.simulated);
        let image = spec.image.as_ref().map(|image| image.digest.clone());
        self.into.as_deref().map_or(Ok(()), make_empty)?;
        let runtime = Runtime::open(Folder::beside(config.source.path())?.path())?;
        let built = runtime.build(spec, self.into.clone()).await;
        runtime.close().await;

        let built = built?;
        let (platform, entry) = (built.reference.platform().as_str(), built.reference.entry());
        let value = json!({
            "version": 1,
            "platform": platform,
            "simulated": simulated,
            "reference": entry,
            "code": built.code_digest,
            "image": image,
            "command_line": built.command_line,
            "qemu": built.arguments,
        });
        if let Some(path) = self.into.map(|folder| folder.join("guest.json")) {
            std::fs::write(&path, format!("{value:#}\n"))
                .map_err(|error| Refusal::file(&path, error))?;
        }
        let mut policy = json!({ platform: { "measurements": [entry] } });
        if let Some(policy) = policy.as_object_mut().filter(|_| simulated) {
            note("this guest is simulated: its measurement proves nothing about any machine");
            policy.insert("roots".into(), json!(["simulated"]));
        }
        output.result(&value, toml::to_string(&policy).map_err(Refusal::internal)?.trim_end())
    }
}

fn make_empty(folder: &Path) -> Result<()> {
    let first = std::fs::create_dir_all(folder).and_then(|()| Ok(folder.read_dir()?.next()));
    match first.map_err(|error| Refusal::file(folder, error))? {
        None => Ok(()),
        Some(_) => Err(Refusal::file(folder, "it is not empty, so it was left as it is")),
    }
}

#[derive(Debug, Args)]
pub(super) struct Check {
    /// The task in JSON, as `lazaret call --json` prints it
    task: PathBuf,
    /// The hub's DID
    #[arg(long, value_name = "DID")]
    hub: Did,
    /// A policy that names the guest's measurement, such as `lazaret image build` prints
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// The time to check dates against [default: now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    at: Option<DateTime<Utc>>,
}

impl Check {
    pub(super) fn run(self, output: Output) -> Result<()> {
        let policy = read_policy(&self.policy)?;
        let GuestRecord { entry, keys, nonce, sandbox, key, evidence, .. } = self.record()?;
        let (hub, gpu_evidence) = (self.hub.as_str(), evidence.gpus());
        let binding = Binding {
            role: Role::Guest,
            hub,
            nonce: &nonce,
            subject: &sandbox,
            key: &key,
            gpu_evidence,
        };
        let passed = appraise(&evidence, &binding, &[&policy], self.at.unwrap_or_else(Utc::now))
            .map_err(|rejection| {
                let code = rejection.codes().first().copied().unwrap_or("evidence_rejected");
                Kind::Failed.refuse(code, rejection)
            })?;

        let launched_for = |did: &Did| {
            let key = did.key().ok().and_then(|key| key.as_bytes().try_into().ok());
            key.is_some_and(|key| match passed.claims() {
                Claims::SevSnp(claims) => Platform::Snp.name_of(&key) == claims.host_data.0,
                Claims::Tdx(claims) => Platform::Tdx.name_of(&key) == claims.mr_config_id.0,
                _ => false,
            })
        };
        let vouched = VouchedKeys::verify(&keys, &self.hub).ok();
        if !vouched.is_some_and(|vouched| vouched.keys(Purpose::Requests).iter().any(launched_for))
        {
            let message = "the VM was launched for a key that this hub does not vouch for";
            return Err(Kind::Failed.refuse("launch_identity", message));
        }
        let (simulated, measurement) = (passed.simulated(), passed.measurement());
        let caveat =
            if simulated { " (simulated: this proves nothing about any machine)" } else { "" };
        let value = json!({
            "verdict": "accept",
            "simulated": simulated,
            "measurement": measurement,
            "gpus": passed.gpus().len(),
            "entry": entry,
        });
        output.result(
            &value,
            format!("accept{caveat}\nmeasurement: {measurement}\nlog entry: {entry}"),
        )
    }

    /// From a task, or from a reply that holds one.
    fn record(&self) -> Result<GuestRecord> {
        let bytes = read(&self.task)?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let whole: Value = json::parse(text).map_err(|error| Refusal::file(&self.task, error))?;
        let places = ["", "/task", "/result", "/result/task"];
        let found =
            places.iter().find_map(|place| whole.pointer(place)?.get("metadata")?.get(GUEST_KEY));
        let found = found.ok_or_else(|| {
            Kind::Failed.refuse("no_evidence", "this task did not run in a confidential VM")
        })?;
        serde_json::from_value(found.clone()).map_err(|error| Refusal::file(&self.task, error))
    }
}
