//! The gateway between an agent's sandboxes and the operator's MCP servers and interpreters.
//!
//! A sandbox asks through `endpoint` or `shell`. Each call is held to its pin in `server`, decided
//! by the sandbox's [`Gateway`], and made in the caller's own `session`.

mod callers;
mod code_mode;
mod endpoint;
mod fault;
mod incoming;
mod interpreter;
mod remote;
mod server;
mod session;
mod shell;
mod stdio;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use lazaret_broker::{Failure, Veto};
use rmcp::model::JsonObject;
use serde_json::Value;
use tokio::time::Instant;

pub(super) use code_mode::furnish;
pub(super) use endpoint::{LARGEST_REQUEST, read_whole, serve};
use interpreter::Interpreter;
pub(crate) use interpreter::definitions as interpreter_definitions;
use server::{FRESH, Obstacle, Server};
pub(crate) use session::Listing;

use super::{Gateway, Loader};
use crate::config::AgentConfig;
use crate::config::mcp::{Definition, INTERPRETER_TOOLS, LONGEST_TOOL_NAME, ToolRule};
use crate::refusal::Result;
use crate::text;

/// The servers that one agent may use.
#[derive(Debug, Default)]
pub(crate) struct Toolbox {
    rules: Vec<ToolRule>,
    servers: BTreeMap<String, Arc<Server>>,
    interpreters: BTreeMap<String, Arc<Interpreter>>,
    /// Whether some server may attest on simulated hardware, which tasks must then say.
    pub(super) simulated: bool,
}

/// Asks a server what it offers now, for the operator.
pub(crate) async fn survey(server: &str, loader: &Loader<'_>) -> Result<Listing> {
    Server::load(server, loader).await?.survey().await
}

impl Toolbox {
    pub(super) async fn load(agent: &AgentConfig, loader: &Loader<'_>) -> Result<Self> {
        let (mut servers, mut interpreters) = (BTreeMap::new(), BTreeMap::new());
        for rule in &agent.tools {
            let name = rule.server();
            if let Some(table) = loader.config.interpreter(name) {
                if !interpreters.contains_key(name) {
                    let interpreter = Box::pin(Interpreter::load(table, loader)).await?;
                    interpreters.insert(name.to_owned(), Arc::new(interpreter));
                }
                continue;
            }
            if !loader.config.mcp_server(name)?.pins.keys().any(|tool| rule.matches(name, tool)) {
                let advice =
                    format!("`lazaret mcp list {name}` shows them, and `pin` accepts them");
                tracing::warn!(agent = agent.name, "`{rule}` matches no pinned tool; {advice}");
            }
            if !servers.contains_key(name) {
                let server = Box::pin(Server::load(name, loader)).await?;
                servers.insert(name.to_owned(), Arc::new(server));
            }
        }
        let simulated = servers.values().any(|server| server.simulated)
            || interpreters.values().any(|it| it.source.simulated || it.source.tools.simulated);
        Ok(Self { rules: agent.tools.clone(), servers, interpreters, simulated })
    }

    /// Calls a pinned tool for the hub itself, as an undo does: no rule is asked and nothing is
    /// logged. A server in a sandbox has no way out meanwhile.
    pub(crate) async fn perform(
        &self,
        owner: &str,
        server: &str,
        tool: &str,
        arguments: Value,
    ) -> Result<Bytes, Failure> {
        let unsent = |veto| Failure { veto, maybe_sent: false };
        let Some(found) = self.servers.get(server) else {
            return Err(unsent(not_allowed(server, tool)));
        };
        let Value::Object(arguments) = arguments else {
            return Err(unsent(Veto::new("invalid_arguments", "a tool's arguments are an object")));
        };
        found.perform(owner, tool, arguments, None).await
    }

    /// The pinned tools that the rules allow: each one's server, name and definition.
    fn offered(&self) -> impl Iterator<Item = (&str, &str, &Definition)> {
        let servers = self.servers.iter().map(|(name, server)| (name, &server.pins));
        let interpreters = self.interpreters.keys().map(|name| (name, &*INTERPRETER_TOOLS));
        let pinned = servers.chain(interpreters).flat_map(|(name, pins)| {
            pins.iter().map(move |(tool, pinned)| (name.as_str(), tool.as_str(), pinned))
        });
        pinned.filter(|(server, tool, _)| self.allows(server, tool))
    }

    fn allows(&self, server: &str, tool: &str) -> bool {
        self.rules.iter().any(|rule| rule.matches(server, tool))
    }

    /// An agent's call to `SERVER.TOOL`. It gives the `CallToolResult` as JSON.
    async fn call(
        &self,
        gateway: &Arc<Gateway>,
        name: &str,
        arguments: JsonObject,
    ) -> Result<Bytes, Veto> {
        let (server, tool) = name.split_once('.').unwrap_or(("", name));
        // The name is the agent's, and goes into the log. What is cut is longer than any pinned.
        let [server, tool] = [server, tool].map(|part| {
            part.get(..part.floor_char_boundary(LONGEST_TOOL_NAME + 4)).unwrap_or_default()
        });
        if let Some(interpreter) =
            self.interpreters.get(server).filter(|_| self.allows(server, tool))
        {
            return Box::pin(interpreter.call(gateway, tool, arguments)).await;
        }
        match self.prepare(gateway, server, tool, arguments.clone()).await {
            Ok(perform) => {
                Box::pin(gateway.call_tool(server, tool, arguments.into(), perform)).await
            }
            Err(veto) => {
                gateway.deny_tool(server, tool, &veto).await;
                Err(veto)
            }
        }
    }

    /// Looks at the tool before anybody is asked to approve a call to it.
    async fn prepare(
        &self,
        gateway: &Arc<Gateway>,
        server: &str,
        tool: &str,
        arguments: JsonObject,
    ) -> Result<impl Future<Output = Result<Bytes, Failure>> + Send + use<>, Veto> {
        let found = self.servers.get(server).filter(|_| self.allows(server, tool));
        let server = found.ok_or_else(|| not_allowed(server, tool))?.clone();
        let owner = gateway
            .owner()
            .ok_or_else(|| Veto::new("task_waiting", "no task in this sandbox is working"))?;
        // An outage is no denial: the call may have an answer on record, or be held until it is over.
        let is_replay = gateway.occupants.working().iter().any(|task| task.is_replay());
        let check = async { if is_replay { Ok(()) } else { server.check(&owner, tool).await } };
        let outage = match gateway.occupants.unless_abandoned(check).await {
            Ok(()) => None,
            Err(Obstacle::Denied(veto)) => return Err(veto),
            Err(fault) => Some((fault, Instant::now())),
        };
        let (gateway, tool) = (gateway.clone(), tool.to_owned());
        Ok(Box::pin(async move {
            match outage {
                Some((fault, at)) if at.elapsed() < FRESH => Err(server.stopped_by(fault)),
                _ => server.perform(&owner, &tool, arguments, Some(&gateway)).await,
            }
        }))
    }
}

fn not_allowed(server: &str, tool: &str) -> Veto {
    let name = text::quote(format!("{server}.{tool}").trim_start_matches('.'));
    Veto::new("tool_not_allowed", format!("no rule in this agent's `tools` allows {name}"))
}
