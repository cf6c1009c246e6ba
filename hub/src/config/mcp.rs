//! `[mcp.NAME]`, and an agent's `tools`.

mod pins;

use std::fmt;
use std::str::FromStr;

use lazaret_policy::Effect;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

pub(crate) use super::agent::interpreter::INTERPRETER_TOOLS;
pub(crate) use pins::{Definition, LONGEST_TOOL_NAME, LockFile, Tools};

use super::{AgentConfig, Config};
use crate::refusal::Result;
use crate::text;

/// What the name of a server starts with, wherever it stands among those of agents.
const PREFIX: &str = "mcp:";
const LONGEST_NAME: usize = 32;

const OVER_HTTP: &[&str] = &["url", "credential", "must_attest", "signer", "limits"];
const HTTP_LIMITS: &[&str] = &["timeout", "output"];
const OVER_STDIO: &[&str] = &[
    "command", "image", "args", "setup", "snapshot", "files", "mounts", "env", "tier", "limits",
    "egress", "secrets", "manifest", "profile", "pool",
];
const STDIO_LIMITS: &[&str] = &[
    "timeout",
    "output",
    "memory",
    "processes",
    "forks",
    "disk",
    "cpus",
    "io",
    "idle",
    "sandboxes",
];

/// An MCP server. Its keys are some of an agent's, and mean the same.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "AgentConfig")]
pub(crate) struct ServerConfig {
    /// Named `mcp:NAME`.
    pub(crate) table: AgentConfig,
    /// From the lock file.
    pub(crate) pins: Tools,
}

/// Allows the tools of one server whose names fit a pattern.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ToolRule {
    server: String,
    /// `*` stands for any run of characters.
    tool: String,
    pub(crate) effect: Option<Effect>,
    pub(crate) ask: bool,
    pub(crate) cost: Option<f64>,
    pub(crate) undo: Option<toml::Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ToolTable")]
pub(super) struct RuleTable {
    tool: String,
    effect: Option<Effect>,
    #[serde(default)]
    ask: bool,
    cost: Option<f64>,
    #[schemars(with = "Option<super::schema::WrittenUndo>")]
    undo: Option<toml::Value>,
}

impl From<AgentConfig> for ServerConfig {
    fn from(table: AgentConfig) -> Self {
        Self { table, pins: Tools::new() }
    }
}

impl ServerConfig {
    fn is_stdio(&self) -> bool {
        self.table.url.is_none()
    }

    fn mistake(&self, name: &str, config: &Config) -> Option<(String, String)> {
        let (table, written) = (&self.table, config.source.table(&["mcp", name]));
        let (kind, keys, limits) = match self.is_stdio() {
            true => ("an MCP server that runs in a sandbox", OVER_STDIO, STDIO_LIMITS),
            false => ("an MCP server that has a `url`", OVER_HTTP, HTTP_LIMITS),
        };
        let written_limits = config.source.table(&["mcp", name, "limits"]);
        let foreign_limits = written_limits.keys().filter(|key| !limits.contains(&key.as_str()));
        let foreign = written.keys().filter(|key| !keys.contains(&key.as_str())).cloned();
        if let Some(key) = foreign.chain(foreign_limits.map(|key| format!("limits.{key}"))).next() {
            return Some((key.clone(), format!("`{key}` does not apply to {kind}")));
        }
        let setups = table.setup.iter().map(|setup| ("setup.", &setup.secrets, &setup.env));
        for (place, secrets, env) in [("", &table.secrets, &table.env)].into_iter().chain(setups) {
            if let Some(variable) = secrets.keys().find(|name| env.contains_key(*name)) {
                let message = format!("`{variable}` is both in `env` and in `secrets`");
                return Some((format!("{place}env"), message));
            }
            let mut names = secrets.values().flat_map(|binding| binding.secrets());
            if let Some(refusal) = names.find_map(|name| crate::secrets::check_name(name).err()) {
                return Some((format!("{place}secrets"), refusal.message));
            }
        }
        let credential = table.credential.as_ref();
        if let Some(Err(refusal)) = credential.map(|sent| crate::secrets::check_name(&sent.secret))
        {
            return Some(("credential".into(), refusal.message));
        }
        if let Some(Err(refusal)) = table.must_attest.as_ref().map(|name| config.policy(name)) {
            return Some(("must_attest".into(), refusal.message));
        }
        let by_document = |signer: &super::Signer| matches!(signer, super::Signer::Did(did) if did.document_url().is_some());
        let rules = [
            (
                !is_server_name(name),
                "",
                "a server's name is also that of a Python module: use up to 32 letters, digits and `_`, starting with a letter",
            ),
            (
                self.is_stdio() && table.image.is_none() && table.command.is_empty(),
                "command",
                "add a `command` or an `image`, or a `url` for a server that runs elsewhere",
            ),
            (
                written.contains_key("command") && table.command.is_empty(),
                "command",
                "name a program, or leave it out to run the image's own",
            ),
            (
                table.args.is_some() && !table.command.is_empty(),
                "args",
                "`args` follow an image's entrypoint, which `command` replaces; put them in `command`",
            ),
            (
                table.image.is_none() && table.setup.is_some(),
                "setup",
                "`setup` changes an image; add an `image`",
            ),
            (
                table.setup.as_ref().is_some_and(|setup| setup.command.is_empty()),
                "setup",
                "`setup` needs a command",
            ),
            (table.url.as_ref().is_some_and(|url| !super::is_plain(url)), "url", super::PLAIN_URL),
            (
                table.signer.is_some() && table.must_attest.is_none(),
                "signer",
                "it names who must attest; add `must_attest`",
            ),
            (
                table.signer.as_ref().is_some_and(by_document),
                "signer",
                "pin a key: a did:key, a did:jwk or a JWK",
            ),
            (
                table.limits.resolve().output > 128 << 20,
                "limits.output",
                "it can be 128MiB at most",
            ),
            (
                table.snapshot == Some(true) && table.tier == lazaret_runtime::Tier::Confidential,
                "snapshot",
                "a confidential VM cannot be restored from a snapshot",
            ),
        ];
        let broken = rules.into_iter().find(|(broken, ..)| *broken);
        broken.map(|(_, key, message)| (key.into(), message.into()))
    }
}

fn is_server_name(name: &str) -> bool {
    name.len() <= LONGEST_NAME
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The characters that MCP allows in the name of a tool.
fn is_tool_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}

impl ToolRule {
    pub(crate) fn server(&self) -> &str {
        &self.server
    }

    /// False only if no tool fits both.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        match (self.tool.split_once('*'), other.tool.split_once('*')) {
            (None, _) => other.matches(&self.server, &self.tool),
            (_, None) => self.matches(&other.server, &other.tool),
            (Some((a, _)), Some((b, _))) => {
                self.server == other.server && (a.starts_with(b) || b.starts_with(a))
            }
        }
    }

    pub(crate) fn matches(&self, server: &str, tool: &str) -> bool {
        let mut parts = self.tool.split('*');
        let (first, last) = (parts.next().unwrap_or_default(), parts.next_back());
        let Some(rest) = tool.strip_prefix(first).filter(|_| server == self.server) else {
            return false;
        };
        let Some(last) = last else { return rest.is_empty() };
        parts
            .try_fold(rest, |rest, part| rest.split_once(part).map(|(_, after)| after))
            .is_some_and(|rest| rest.ends_with(last))
    }
}

impl fmt::Display for ToolRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.server, self.tool)
    }
}

impl FromStr for ToolRule {
    type Err = String;

    fn from_str(pattern: &str) -> Result<Self, String> {
        let fits = |(server, tool): &(&str, &str)| {
            is_server_name(server)
                && !tool.is_empty()
                && tool.chars().all(|c| c == '*' || is_tool_character(c))
        };
        let (server, tool) = pattern.split_once('.').filter(fits).ok_or_else(|| {
            let pattern = text::quote(pattern);
            format!("{pattern} names no tool; write SERVER.TOOL, where TOOL may hold `*`")
        })?;
        let (server, tool) = (server.into(), tool.into());
        Ok(Self { server, tool, effect: None, ask: false, cost: None, undo: None })
    }
}

/// Takes the table, or its pattern alone. An untagged enum would lose the place of a mistake.
impl<'de> Deserialize<'de> for ToolRule {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = ToolRule;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a pattern such as "github.search_*", or a table with `tool`"#)
            }

            fn visit_str<E: Error>(self, pattern: &str) -> Result<ToolRule, E> {
                pattern.parse().map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<ToolRule, A::Error> {
                let RuleTable { tool, effect, ask, cost, undo } =
                    RuleTable::deserialize(MapAccessDeserializer::new(table))?;
                if cost.is_some_and(|cost| !cost.is_finite() || cost < 0.0) {
                    return Err(A::Error::custom("`cost` must be zero or more"));
                }
                Ok(ToolRule { effect, ask, cost, undo, ..self.visit_str::<A::Error>(&tool)? })
            }
        }
        from.deserialize_any(Either)
    }
}

impl AgentConfig {
    /// Its name under `[mcp]`, if it is an MCP server.
    pub(crate) fn mcp_name(&self) -> Option<&str> {
        self.name.strip_prefix(PREFIX)
    }

    /// Where its table is in the file.
    pub(crate) fn table_keys(&self) -> [&str; 2] {
        self.mcp_name().map_or(["agents", &self.name], |name| ["mcp", name])
    }
}

impl Config {
    /// `None` unless the server is remote.
    pub(crate) fn mcp_origin(&self, server: &str) -> Option<String> {
        Some(self.mcp.get(server)?.table.url.as_ref()?.origin().ascii_serialization())
    }

    /// An agent, or a stdio server by the name `mcp:NAME`.
    pub(crate) fn sandboxed(&self, name: &str) -> Option<&AgentConfig> {
        match name.strip_prefix(PREFIX) {
            Some(name) => self.mcp.get(name).filter(|server| server.is_stdio()).map(|it| &it.table),
            None => self.agents.get(name),
        }
    }

    /// Every agent, remote ones too, and every stdio server.
    pub(crate) fn all_sandboxed(&self) -> impl Iterator<Item = &AgentConfig> {
        let servers = self.mcp.values().filter(|server| server.is_stdio());
        self.agents.values().chain(servers.map(|server| &server.table))
    }

    pub(crate) fn all_sandboxed_mut(&mut self) -> impl Iterator<Item = &mut AgentConfig> {
        let servers = self.mcp.values_mut().filter(|server| server.is_stdio());
        self.agents.values_mut().chain(servers.map(|server| &mut server.table))
    }

    pub(crate) fn mcp_server(&self, name: &str) -> Result<&ServerConfig> {
        super::find(&self.mcp, name, "unknown_server", "mcp")
    }

    /// The servers that an agent's rules name.
    pub(crate) fn servers_of<'a>(
        &'a self,
        agent: &'a AgentConfig,
    ) -> impl Iterator<Item = (&'a String, &'a ServerConfig)> {
        self.mcp.iter().filter(|(name, _)| agent.tools.iter().any(|rule| rule.server == **name))
    }

    pub(super) fn prepare_mcp(&mut self) -> Result<()> {
        let mut pinned = match self.mcp.is_empty() {
            true => Default::default(),
            false => LockFile::read(&LockFile::beside(self.source.path()))?.servers,
        };
        for (name, ServerConfig { table, pins }) in &mut self.mcp {
            *pins = pinned.remove(name).unwrap_or_default();
            table.prestart = true;
            table.name = format!("{PREFIX}{name}");
            // Each agent that uses it has a pool of its own, and a caller keeps its sandbox.
            table.pool.get_or_insert(0);
        }
        for (name, server) in &self.mcp {
            if let Some((key, message)) = server.mistake(name, self) {
                let keys: Vec<_> = ["mcp", name].into_iter().chain(key.split('.')).collect();
                return Err(self.source.mistake(&keys, message));
            }
        }
        for (name, agent) in &self.agents {
            if let Some(refusal) = agent.tools.iter().find_map(|rule| self.check_tool(rule).err()) {
                return Err(self.source.mistake(&["agents", name, "tools"], refusal));
            }
        }
        Ok(())
    }

    /// Checks that a rule names an MCP server, or some of an interpreter's tools.
    pub(crate) fn check_tool(&self, rule: &ToolRule) -> Result<()> {
        let server = rule.server();
        if self.interpreter(server).is_none() {
            return self.mcp_server(server).map(drop);
        }
        let message = if !INTERPRETER_TOOLS.keys().any(|tool| rule.matches(server, tool)) {
            let tools: Vec<_> = INTERPRETER_TOOLS.keys().map(String::as_str).collect();
            format!("`{rule}` names none of an interpreter's tools: {}", tools.join(", "))
        } else if rule.undo.is_some() {
            "an interpreter's command has no `undo`".into()
        } else {
            return Ok(());
        };
        Err(crate::refusal::Kind::Usage.refuse("invalid_config", message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_the_whole_name_on_its_own_server() {
        for (pattern, tool, fits) in [
            ("s.get", "get", true),
            ("s.get", "get_all", false),
            ("s.get*", "get", true),
            ("s.get*", "forget", false),
            ("s.*", "a.b", true),
            ("s.*_issue", "create_issues", false),
            ("s.a*b*b", "ab", false),
            ("s.a*b*b", "a-b-b", true),
            ("s.ab*ba", "aba", false),
            ("other.*", "get", false),
        ] {
            assert_eq!(pattern.parse::<ToolRule>().unwrap().matches("s", tool), fits, "{pattern}");
        }
        for pattern in ["*", "s", "s.", "*.get", "s.a b"] {
            assert!(pattern.parse::<ToolRule>().is_err(), "{pattern}");
        }
    }
}
