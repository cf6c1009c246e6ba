//! What `rmcp` asks of a server, answered for one admitted request.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
    PaginatedRequestParams, ProtocolVersion, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::call::Call;
use super::open_calls::CallName;
use super::{arguments, interpreter};
use crate::admission::Admitted;
use crate::agents::Agent;
use crate::locked::Locked;
use crate::protocols::incoming::Incoming;
use crate::protocols::{Front, plain};
use crate::text::quote;

/// Those that have Streamable HTTP.
const REVISIONS: &[ProtocolVersion] = &[
    ProtocolVersion::V_2025_03_26,
    ProtocolVersion::V_2025_06_18,
    ProtocolVersion::V_2025_11_25,
    ProtocolVersion::V_2026_07_28,
];

/// What admission made of the request.
pub(super) enum Offer {
    One(Box<Admitted>),
    /// It names no agent, so it can call none.
    Listed(Vec<Arc<Agent>>),
}

pub(super) struct Server {
    pub(super) front: Front,
    offer: Offer,
    pub(super) request: Incoming,
    arguments: Mutex<Option<Value>>,
    pub(super) call_name: Option<CallName>,
    /// Cancelled once a call has a task.
    pub(super) began: CancellationToken,
}

impl Server {
    pub(super) fn new(
        front: Front,
        offer: Offer,
        request: Incoming,
        arguments: Option<Value>,
        call_name: Option<CallName>,
    ) -> Self {
        let (arguments, began) = (Mutex::new(arguments), CancellationToken::new());
        Self { front, offer, request, arguments, call_name, began }
    }

    async fn tool(&self, agent: &Arc<Agent>) -> Tool {
        if agent.config.is_interpreter() {
            let description = agent.config.description.clone();
            return Tool::new(agent.name.clone(), description, interpreter::schema());
        }
        let profile = agent.profile_if_quick().await;
        let card = plain::public_card(&self.front, agent, profile.as_deref());
        let skills = card.skills.iter().filter(|skill| skill.description != card.description);
        let skills: String =
            skills.map(|skill| format!("\n- {}: {}", skill.name, skill.description)).collect();
        Tool::new(agent.name.clone(), format!("{}{skills}", card.description), arguments::schema())
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("lazaret", crate::VERSION))
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        REVISIONS.into()
    }

    async fn list_tools(
        &self,
        page: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        if page.is_some_and(|page| page.cursor.is_some_and(|cursor| !cursor.is_empty())) {
            return Err(ErrorData::invalid_params("the first page has every tool", None));
        }
        let agents = match &self.offer {
            Offer::One(admitted) => std::slice::from_ref(admitted.agent()),
            Offer::Listed(agents) => agents,
        };
        let tools = join_all(agents.iter().map(|agent| self.tool(agent))).await;
        // The list is this caller's, and changes with its terms.
        let (ttl_ms, cache_scope) = (Some(0), Some(CacheScope::Private));
        Ok(ListToolsResult { ttl_ms, cache_scope, ..ListToolsResult::with_all_items(tools) })
    }

    async fn call_tool(
        &self,
        asked: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        match &self.offer {
            Offer::One(admitted) if admitted.agent().name == asked.name => {
                let given = self.arguments.locked().take();
                Ok(Call::new(self, admitted, context).answer(given).await.into())
            }
            _ => {
                let message = format!("there is no tool {} here", quote(&asked.name));
                Err(ErrorData::invalid_params(message, None))
            }
        }
    }
}
