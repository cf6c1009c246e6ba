//! A partner's commands: `token`, `credential lodge`, `call` and `receipt get`.

use std::path::PathBuf;

use a2a::StreamResponse;
use clap::Args;
use futures_util::StreamExt;
use serde_json::{Value, json};
use url::Url;

use super::access::{Access, Attestation, split};
use super::output::{Output, note, time};
use super::transcript::{TaskArgs, Transcript};
use crate::partner::{Attester, Proof, Session, reply};
use crate::refusal::{Kind, Refusal, Result};

const RENEWAL_DUE: &str = "attestation_due";

#[derive(Debug, Args)]
#[command(mut_arg("key", |key| key.required(true)))]
pub(super) struct Token {
    /// The hub's address, such as http://127.0.0.1:7420
    hub_url: Url,
    #[command(flatten)]
    access: Access,
}

impl Token {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let hub = split(&self.hub_url).map_or(self.hub_url, |(hub, _)| hub);
        let token = self.access.open(&hub).await?.token().await?;
        output.result(&token, &token.access_token)
    }
}

#[derive(Debug, Args)]
#[command(mut_arg("key", |key| key.required(true)))]
pub(super) struct Lodge {
    /// The hub's address, such as http://127.0.0.1:7420
    hub_url: Url,
    #[command(flatten)]
    access: Access,
}

impl Lodge {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let hub = split(&self.hub_url).map_or(self.hub_url, |(hub, _)| hub);
        let lodged = self.access.open(&hub).await?.lodge().await?;
        let (holder, agents) = (&lodged.holder, lodged.agents.join(", "));
        let until = time(lodged.expires);
        output.result(
            &lodged,
            format!("the signature of {holder} admits it to {agents} until {until}"),
        )
    }
}

#[derive(Debug, Args)]
pub(super) struct Call {
    /// The agent's address, such as http://127.0.0.1:7420/agents/words/
    agent_url: Url,
    #[command(flatten)]
    task: TaskArgs,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    attestation: Attestation,
    /// Answer a task that is waiting for input
    #[arg(long = "task", value_name = "ID")]
    task_id: Option<String>,
    /// Start the task in an earlier task's context
    #[arg(long = "context", value_name = "ID")]
    context_id: Option<String>,
    /// Save the task's receipt in this file, once it has ended
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(super) struct GetReceipt {
    /// The link in the task's metadata, which ends in /agents/NAME/receipts/TASK
    url: Url,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    attestation: Attestation,
}

impl GetReceipt {
    pub(super) async fn fetch(self) -> Result<Vec<u8>> {
        let parts = self.url.as_str().rsplit_once("/receipts/");
        let parts = parts.and_then(|(agent, task)| Some((split(&agent.parse().ok()?)?, task)));
        let ((hub, agent), task) = parts.ok_or_else(|| {
            Kind::Usage.refuse("invalid_url", "a receipt's URL ends in /agents/NAME/receipts/TASK")
        })?;
        let (session, attester) = (self.access.open(&hub).await?, self.attestation.attester()?);
        let proof = attest(&session, &agent, attester.as_ref(), "attested").await?;
        session.receipt(&agent, task, proof.as_ref()).await
    }
}

impl Call {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let (hub, agent) = split(&self.agent_url).ok_or_else(|| {
            Kind::Usage.refuse("invalid_url", "an agent's URL ends in /agents/NAME/")
        })?;
        let attester = self.attestation.attester()?;
        let message = a2a::Message {
            task_id: self.task_id,
            context_id: self.context_id,
            ..self.task.message()?
        };
        let mut request = ("SendStreamingMessage", json!({ "message": message }));
        let session = self.access.open(&hub).await?;
        session.card(Some(&agent)).await?;

        let mut transcript = Transcript::new(&self.task, output);
        let mut proof = attest(&session, &agent, attester.as_ref(), "attested").await?;
        // A stream ends with its attestation, so it is left and joined again under a new one.
        while let Err(refusal) =
            follow(&session, &agent, &request, proof.as_ref(), &mut transcript).await
        {
            let Some(id) = transcript.task_id() else { return Err(refusal) };
            request = match &*refusal.code {
                code @ (RENEWAL_DUE | "attestation_expired") => {
                    let how = if code == RENEWAL_DUE {
                        "attested again, before expiry"
                    } else {
                        "attested again"
                    };
                    proof = attest(&session, &agent, attester.as_ref(), how).await?;
                    ("SubscribeToTask", json!({ "id": id }))
                }
                "task_ended" | "reader_too_slow" if request.0 != "GetTask" => {
                    ("GetTask", json!({ "id": id }))
                }
                _ => return Err(refusal),
            };
        }
        let ended = self.receipt.as_ref().zip(transcript.ended_task());
        // The answer comes first, whatever becomes of its receipt.
        let finished = transcript.finish();
        if let Some((path, task)) = ended {
            let receipt = session.receipt(&agent, &task, proof.as_ref()).await?;
            std::fs::write(path, receipt).map_err(|error| Refusal::file(path, error))?;
        }
        finished
    }
}

async fn attest(
    session: &Session,
    agent: &str,
    attester: Option<&Attester>,
    how: &str,
) -> Result<Option<Proof>> {
    let Some(attester) = attester else { return Ok(None) };
    let proof = session.attest(agent, attester).await?;
    match proof.as_ref().map(|proof| &proof.result) {
        None => note("the hub asks for no attestation here, so none was sent"),
        Some(result) if result.simulated => {
            note(format!(
                "{how}: {} (simulated: it proves nothing about this machine)",
                result.platform
            ));
        }
        Some(result) => note(format!("{how}: {}", result.platform)),
    }
    Ok(proof)
}

async fn follow(
    session: &Session,
    agent: &str,
    (method, params): &(&str, Value),
    proof: Option<&Proof>,
    transcript: &mut Transcript<'_>,
) -> Result<()> {
    let mut results = session.call(agent, method, params, proof).await?;
    loop {
        // Only a task that has a name can be joined again.
        let due = proof.and_then(Proof::renew_in).filter(|_| transcript.task_id().is_some());
        let next = match due.filter(|_| *method != "GetTask") {
            Some(due) => tokio::time::timeout(due, results.next()).await.map_err(|_| {
                Kind::Failed.refuse(RENEWAL_DUE, "the attestation is due for renewal")
            })?,
            None => results.next().await,
        };
        let Some(result) = next else { break };
        let event = match *method {
            "GetTask" => serde_json::from_value(result?).map(StreamResponse::Task),
            _ => serde_json::from_value(result?),
        };
        transcript.add(event.map_err(reply::unreadable)?)?;
        // A subscription would stay open for a turn that only this command's user can take.
        if transcript.needs_input() {
            break;
        }
    }
    Ok(())
}
