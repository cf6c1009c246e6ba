//! `lazaret config`: checks a configuration without starting anything, and describes it to editors.

use clap::Subcommand;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output};
use crate::config::{Config, schema};
use crate::refusal::Result;

#[derive(Debug, Subcommand)]
pub(super) enum Configuration {
    /// Check the file, with the policies, certificates, keys and folders that it names
    ///
    /// It starts nothing, contacts nobody and writes nothing. Whether this host can give a tier is
    /// for `doctor` to say, and whether an agent starts for `run`.
    Check(ConfigFile),
    /// Print the JSON Schema of lazaret.toml, for an editor
    Schema,
}

impl Configuration {
    pub(super) fn run(self, output: Output) -> Result<()> {
        let Self::Check(file) = self else { return output::json(&schema::document()) };
        let config = crate::server::check(Config::load(&file.config)?)?;
        let (path, agents) = (config.source.path(), Vec::from_iter(config.agents.keys()));
        let count = output::counted(agents.len() as u64, "agent");
        output.result(
            &json!({ "config": path, "agents": agents }),
            format!("{} is valid, with {count}", path.display()),
        )
    }
}
