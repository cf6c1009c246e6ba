//! ANP: DID documents, discovery, Agent Descriptions, and tasks over JSON-RPC.

mod documents;
mod refusals;
mod rpc;

use axum::routing::{MethodRouter, get, post};

use super::Reloading;

pub(super) fn routes() -> Vec<(&'static str, MethodRouter<Reloading>)> {
    vec![
        ("GET /.well-known/did.json", get(documents::did)),
        ("GET /did.json", get(documents::did)),
        ("GET /anp/e1_{key}/did.json", get(documents::did)),
        ("GET /agents/{agent}/did.json", get(documents::did)),
        ("GET /agents/{agent}/e1_{key}/did.json", get(documents::did)),
        ("GET /.well-known/agent-descriptions", get(documents::collection)),
        ("GET /agents/{agent}/ad.json", get(documents::description)),
        ("GET /agents/{agent}/openrpc.json", get(documents::interface)),
        ("POST /agents/{agent}/anp", post(rpc::call)),
    ]
}
