//! `lazaret usage`: what each partner has used of each agent.

use chrono::Utc;
use clap::Args;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output};
use crate::config::Span;
use crate::operator::Client;
use crate::refusal::Result;
use crate::store::{Totals, Usage as Used};

#[derive(Debug, Args)]
pub(super) struct Usage {
    /// From the start of the day, in UTC, that was this long ago
    #[arg(long, default_value = "30d")]
    since: Span,
    /// Only this partner: its DID, `provider:NAME`, `anonymous` or `operator`
    #[arg(long)]
    partner: Option<String>,
    #[command(flatten)]
    hub: ConfigFile,
}

impl Usage {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let since = (Utc::now() - self.since.0).date_naive().to_string();
        let ask = async |hub: &Client| hub.get(&["spending"], json!({ "since": since })).await;
        let mut all: Vec<Used> = Client::with(&self.hub.config, ask).await?;
        all.retain(|one| self.partner.as_ref().is_none_or(|partner| *partner == one.partner));
        output.rows(&all, usage_table(&all))
    }
}

pub(super) fn usage_table(all: &[Used]) -> String {
    let row = |Used { partner, agent, used }: &Used| {
        let Totals { tasks, cpu_us, actions, bytes_out, bytes_in, tokens_in, tokens_out, cost } =
            used;
        [
            partner.clone(),
            agent.clone(),
            tasks.to_string(),
            format!("{:.3} s", *cpu_us as f64 / 1e6),
            actions.to_string(),
            output::size(*bytes_out),
            output::size(*bytes_in),
            tokens_in.to_string(),
            tokens_out.to_string(),
            format!("{:.4}", cost.units()),
        ]
    };
    let header = [
        "PARTNER",
        "AGENT",
        "TASKS",
        "CPU",
        "ACTIONS",
        "OUT",
        "IN",
        "TOKENS IN",
        "TOKENS OUT",
        "COST",
    ];
    output::listing(header, all.iter().map(row))
}
