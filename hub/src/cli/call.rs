//! A partner's commands: `token`, `credential lodge`, `call` and `connect`.

use std::net::SocketAddr;
use std::path::PathBuf;

use a2a::StreamResponse;
use clap::Args;
use clap::builder::Resettable;
use futures_util::StreamExt;
use lazaret_identity::Did;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::output::{Output, note, time};
use super::transcript::{TaskArgs, Transcript};
use crate::config::Span;
use crate::mutual::Prover;
use crate::partner::{
    Attester, Front, HubPolicy, Identity, Platform, Proof, Proxy, Session, read_key, reply,
};
use crate::refusal::{Kind, Refusal, Result};
use crate::server::{Stop, listener};

const RENEWAL_DUE: &str = "attestation_due";

#[derive(Debug, Args)]
pub(super) struct Access {
    /// The private key from `lazaret id new`
    #[arg(long, value_name = "FILE", requires = "credential")]
    pub(super) key: Option<PathBuf>,
    /// The credential from the hub's operator or from your issuer
    #[arg(long, value_name = "FILE", requires = "key")]
    credential: Option<PathBuf>,
    /// The key's name in the document of a did:web or did:wba [default: key-1]
    #[arg(long, value_name = "NAME", requires = "key")]
    key_id: Option<String>,
    /// Trust only the certificate authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Send nothing until the hub's own evidence satisfies the attestation policy in this file
    #[arg(long, value_name = "FILE")]
    hub_policy: Option<PathBuf>,
    /// How long the hub's proof is believed. It is asked for another after half of that
    #[arg(long, value_name = "TIME", default_value = "10m", requires = "hub_policy")]
    hub_proof_lifetime: Span,
}

impl Access {
    pub(super) async fn open(&self, hub: &Url) -> Result<Session> {
        let files = self.key.as_ref().zip(self.credential.as_ref());
        let identity = files
            .map(|(key, credential)| Identity::read(key, credential, self.key_id.as_deref()))
            .transpose()?;
        let policy = self.hub_policy.as_deref().map(super::attest::read_policy).transpose()?;
        let demand = policy.map(|policy| HubPolicy { policy, lifetime: self.hub_proof_lifetime.0 });
        let session = Session::open(hub, identity, self.ca.as_deref(), demand).await?;
        if let Some(proof) = session.hub_proof().await? {
            let caveat = if proof.simulated() { " (simulated: it proves nothing)" } else { "" };
            note(format!("the hub runs on {}{caveat}", proof.platform()));
        }
        Ok(session)
    }
}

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

#[derive(Debug, Args)]
struct Attestation {
    /// Prove to the hub what this machine runs
    #[arg(long, value_name = "PLATFORM", requires = "key")]
    attest: Option<Platform>,
    /// A vendor's certificate, CRL or TDX collateral, to send with the evidence
    #[arg(long, value_name = "FILE", requires = "attest")]
    collateral: Vec<PathBuf>,
}

impl Attestation {
    fn attester(&self) -> Result<Option<Attester>> {
        self.attest.map(|platform| Attester::new(platform, &self.collateral)).transpose()
    }
}

#[derive(Debug, Args)]
#[command(
    mut_arg("key", |key| key.required(true).requires(Resettable::Reset)),
    mut_arg("credential", |credential| credential.required_unless_present("for_hub"))
)]
pub(super) struct Connect {
    /// The hub's address, or one agent's to serve that agent alone. With --for-hub, your server's
    url: Url,
    /// Stand in front of an A2A server: attest to this hub, and pass on only what it has sealed
    #[arg(long, value_name = "DID", requires = "attest")]
    #[arg(conflicts_with_all = ["credential", "key_id", "ca", "hub_policy"])]
    for_hub: Option<Did>,
    /// With --for-hub: the URL is the endpoint of an MCP server
    #[arg(long, requires = "for_hub")]
    mcp: bool,
    /// Where clients reach the proxy
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7421")]
    listen: SocketAddr,
    /// Allow an address off loopback, which clients reach at this URL. All of them act as you
    #[arg(long, value_name = "URL")]
    expose: Option<Url>,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    attestation: Attestation,
}

impl Connect {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        const MOST_CONNECTIONS: usize = 512;
        if !self.listen.ip().is_loopback() && self.expose.is_none() {
            let message = match self.for_hub {
                Some(_) => "the card needs an address; to listen off loopback, add `--expose URL`",
                None => {
                    "whoever reaches the proxy acts as you; to listen off loopback, add `--expose URL`"
                }
            };
            return Err(Kind::Usage.refuse("not_loopback", message));
        }
        let cannot_listen = |error| {
            Kind::Failed
                .refuse("cannot_listen", format!("cannot listen on {}: {error}", self.listen))
        };
        let socket = TcpListener::bind(self.listen).await.map_err(cannot_listen)?;
        let local = format!("http://{}", socket.local_addr().map_err(cannot_listen)?);
        let url =
            self.expose.clone().map_or_else(|| local.parse().map_err(Refusal::internal), Ok)?;
        let shown = url.as_str().trim_end_matches('/').to_owned();
        let (router, ready) = match &self.for_hub {
            Some(hub) => (
                self.front(hub, &shown).await?,
                format!("attesting for {}; the hub's `url` for it is {shown}", self.url),
            ),
            None => {
                let (hub, agent) = split(&self.url).unzip();
                let hub = hub.unwrap_or(self.url);
                let (session, attester) =
                    (self.access.open(&hub).await?, self.attestation.attester()?);
                (
                    Proxy::open(session, agent, attester, url).await?,
                    format!("connected to {hub}; point A2A clients at {shown}"),
                )
            }
        };

        let mut stop = Stop::catch()?;
        output.ready(&json!({ "url": shown }), ready);
        tokio::select! {
            () = listener::serve(socket, || None, router, MOST_CONNECTIONS, CancellationToken::new()) => {}
            () = stop.requested() => {}
        }
        Ok(())
    }

    async fn front(&self, hub: &Did, url: &str) -> Result<axum::Router> {
        let (Some(key), Some(platform), Some(attester)) =
            (&self.access.key, self.attestation.attest, self.attestation.attester()?)
        else {
            return Err(Kind::Usage.refuse("usage", "`--for-hub` needs `--key` and `--attest`"));
        };
        let (key, prover) = (read_key(key)?, Prover::open(attester, platform).await?);
        Front::open(&self.url, self.mcp, hub.clone(), key, prover, url.into()).await
    }
}

/// The hub's URL and the agent's name.
fn split(agent_url: &Url) -> Option<(Url, String)> {
    let path =
        agent_url.path().trim_end_matches("/.well-known/agent-card.json").trim_end_matches('/');
    let (prefix, name) = path.rsplit_once("/agents/").filter(|(_, name)| !name.contains('/'))?;
    Some((agent_url.join(&format!("{prefix}/")).ok()?, name.into()))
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
