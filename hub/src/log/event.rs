//! Everything that the log records. An entry holds names, decisions and salted hashes: never a
//! payload, a secret or a URL's query. These shapes are a stored format, so they only ever grow.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use lazaret_provenance::delegation::Terms;
use lazaret_provenance::receipt::Call;
use lazaret_provenance::{Digest, Hash, Kept};
use serde::Serialize;

use super::{Attempt, Operation, Restored};
use crate::admission::Caller;
use crate::agents::Used;
use crate::config::{Moment, Money, Quota};
use crate::console::Operator;
use crate::governance::Tokens;
use crate::store::{Consent, Fate, Labels};
use crate::submissions::{Origin, Step};

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Event<'a> {
    HubStarted {
        hub: &'a str,
        version: &'a str,
        keys: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        replica: Option<&'a str>,
    },
    /// The first entry under a new origin. All before it are those of the old one's `checkpoint`.
    Restored {
        checkpoint: &'a str,
        /// When the backup was made.
        backup: DateTime<Utc>,
        keys: &'a str,
    },
    JoinTokenIssued {
        uses: u32,
        expires: DateTime<Utc>,
    },
    Worker {
        worker: &'a str,
        /// Set when it joins.
        #[serde(skip_serializing_if = "Option::is_none")]
        key: Option<&'a str>,
        state: crate::store::Duty,
    },
    KeysChanged {
        /// The root's new statement.
        keys: &'a str,
    },
    ConfigLoaded {
        /// SHA-256 of the file's text.
        digest: Hash,
        /// Stands for its policies and manifests too.
        edition: Option<Hash>,
        #[serde(skip_serializing_if = "Kept::is_empty")]
        kept: Kept,
    },
    /// An operator's request, before it is carried out.
    Operator {
        method: &'a str,
        path: &'a str,
        /// The Unix user that made it, on the socket.
        user: Option<u32>,
        /// Who made it in the console.
        #[serde(skip_serializing_if = "Option::is_none")]
        operator: Option<&'a Operator>,
        /// `deny` if no role of theirs allows it.
        #[serde(skip_serializing_if = "Option::is_none")]
        verdict: Option<&'a str>,
    },
    /// A link has been made that signs this operator in.
    ConsoleLink {
        operator: &'a Operator,
    },
    /// A session has been ended before its time.
    SignOut {
        operator: &'a Operator,
    },
    /// Somebody has proved who they are to the console. It is `deny` if they have no role.
    SignIn {
        operator: &'a Operator,
        verdict: &'a str,
    },
    PartnerAdmitted {
        partner: &'a str,
        credential: &'a str,
        agents: &'a [String],
        attestation: Option<&'a str>,
        quota: Option<Quota>,
        depth: u8,
        budget: Option<u32>,
        /// The names under which it may submit agents.
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        submits: &'a [String],
        expires: DateTime<Utc>,
        #[serde(skip_serializing_if = "Kept::is_empty")]
        kept: Kept,
    },
    PartnerRevoked {
        partner: &'a str,
    },
    IssuerTrusted {
        issuer: &'a str,
        agents: &'a [String],
        attestation: Option<&'a str>,
        quota: Option<Quota>,
        depth: u8,
        expires: DateTime<Utc>,
    },
    IssuerRevoked {
        issuer: &'a str,
    },
    CredentialRevoked {
        /// `None` for the hub.
        issuer: Option<&'a str>,
        credential: &'a str,
    },
    CredentialLodged {
        caller: &'a Caller,
        partner: &'a str,
        credential: Option<&'a str>,
    },
    CollateralStored {
        key: &'a str,
        source: &'a str,
        number: u32,
        issued: DateTime<Utc>,
        expires: DateTime<Utc>,
    },
    CollateralForgotten {
        key: &'a str,
    },
    SecretSet {
        name: &'a str,
    },
    SecretRemoved {
        name: &'a str,
    },
    /// The key that seals the store's secrets is now kept in this kind of place.
    MasterKeyMoved {
        to: &'a str,
    },
    TokenIssued {
        caller: &'a Caller,
        partner: &'a str,
        credential: Option<&'a str>,
        expires: DateTime<Utc>,
        #[serde(skip_serializing_if = "Kept::is_empty")]
        kept: Kept,
    },
    Refusal {
        code: &'a str,
        agent: Option<&'a str>,
        /// Known only if the request proved who sent it.
        caller: Option<&'a Caller>,
    },
    /// Refusals that came too fast to be recorded one by one.
    RefusalsSkipped {
        count: u64,
    },
    Appraisal {
        caller: &'a Caller,
        #[serde(skip_serializing_if = "Option::is_none")]
        agent: Option<&'a str>,
        /// The relying party, where it is not the hub.
        #[serde(skip_serializing_if = "Option::is_none")]
        audience: Option<&'a str>,
        verdict: &'a str,
        reasons: &'a [&'a str],
        policies: &'a [String],
        evidence: Hash,
        key: &'a str,
        platform: &'a str,
        measurement: Option<String>,
        measured: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        trusting: Option<&'a str>,
        #[serde(flatten)]
        repeatable: Repeatable,
    },
    /// A remote agent's evidence.
    AgentAppraisal {
        agent: &'a str,
        subject: &'a str,
        verdict: &'a str,
        reasons: &'a [&'a str],
        policy: String,
        evidence: Hash,
        key: &'a str,
        platform: &'a str,
        measurement: Option<String>,
        measured: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        trusting: Option<&'a str>,
        #[serde(flatten)]
        repeatable: Repeatable,
    },
    /// A confidential VM's evidence.
    GuestAppraisal {
        agent: &'a str,
        sandbox: &'a str,
        verdict: &'a str,
        reasons: &'a [&'a str],
        policy: String,
        evidence: Hash,
        key: &'a str,
        platform: &'a str,
        measurement: Option<String>,
        /// What the hub expected, as an entry of a policy's `measurements`.
        reference: serde_json::Value,
        gpus: usize,
        #[serde(flatten)]
        repeatable: Repeatable,
    },
    /// A step in the life of a submitted agent.
    Submission {
        agent: &'a str,
        signer: &'a str,
        #[serde(flatten)]
        step: Step<'a>,
    },
    Admission {
        agent: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        submitted: Option<&'a Origin>,
        caller: &'a Caller,
        partner: Option<&'a str>,
        /// The first of a chain, which the hub or a trusted issuer issued.
        credential: Option<&'a str>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        delegations: Vec<Delegation<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        provider: Option<&'a str>,
        appraisal: Option<Hash>,
        /// The request's body, as it was received.
        request: Digest,
        parts: Vec<Digest>,
        #[serde(skip_serializing_if = "Option::is_none")]
        terms: Option<&'a Terms>,
        /// The statement of the hub that asks for it.
        #[serde(skip_serializing_if = "Option::is_none")]
        on_behalf_of: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        replay_of: Option<&'a str>,
        #[serde(skip_serializing_if = "Kept::is_empty")]
        kept: Kept,
    },
    Sandbox {
        sandbox: &'a str,
        tier: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        worker: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        hypervisor: Option<&'a str>,
        /// Why the tier is no security boundary as it is run here.
        #[serde(skip_serializing_if = "Option::is_none")]
        no_boundary: Option<&'a str>,
        code: &'a str,
        root: &'a str,
        limits: String,
        /// The appraisal of a confidential VM.
        #[serde(skip_serializing_if = "Option::is_none")]
        appraisal: Option<Hash>,
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        gpus: &'a [String],
        #[serde(skip_serializing_if = "Option::is_none")]
        restored: Option<Restored>,
        /// The agent no longer knew the task, and is given its message as a new one.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        forgotten: bool,
    },
    Lifecycle {
        sandbox: &'a str,
        agent: &'a str,
        #[serde(flatten)]
        operation: Operation<'a>,
    },
    /// A task goes to a remote agent.
    Dispatch {
        url: &'a str,
        card_verified: bool,
        secret: Option<&'a str>,
        /// The appraisal of the key that the task is sealed to.
        #[serde(skip_serializing_if = "Option::is_none")]
        appraisal: Option<Hash>,
        #[serde(skip_serializing_if = "Labels::is_empty")]
        labels: Labels,
        /// What another hub is held to.
        #[serde(skip_serializing_if = "Option::is_none")]
        terms: Option<&'a Terms>,
    },
    Egress {
        /// `None` where the hub itself acts: to hand a task on, or to undo a write.
        sandbox: Option<&'a str>,
        /// Every task that was live in the sandbox.
        tasks: Vec<&'a str>,
        #[serde(flatten)]
        attempt: &'a Attempt<'a>,
    },
    ActionEnded {
        /// The entry that allowed it.
        action: Hash,
        status: Option<u16>,
        #[serde(skip_serializing_if = "Option::is_none")]
        failure: Option<&'a str>,
        wall_us: u64,
        bytes_out: u64,
        bytes_in: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        tokens: Option<Tokens>,
        /// The reply did not give its tokens, so these are what the request could have used.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        estimated: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        cost: Option<Money>,
    },
    /// A write has come to something other than an answer.
    Effect {
        number: u32,
        state: Fate,
    },
    Approval {
        approval: &'a str,
        state: Consent,
        what: &'a str,
        /// Why it was asked for.
        code: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        digest: Option<Hash>,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<&'a str>,
    },
    Hook {
        hook: &'a str,
        on: Moment,
        /// `None` if it gave none.
        verdict: Option<lazaret_policy::Verdict>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        redacted: bool,
    },
    /// A task, its context and its sandbox gain these labels.
    Labelled {
        labels: &'a Labels,
        source: &'a str,
    },
    /// An outside store gains these labels or, with none, is cleared by the operator.
    StoreLabelled {
        store: &'a str,
        labels: &'a Labels,
    },
    /// Labelled work answers its caller, or a webhook.
    Disclosure {
        to: &'a str,
        labels: &'a Labels,
        withheld: bool,
    },
    Output {
        artifact: usize,
        content: Digest,
    },
    Outcome {
        state: &'a a2a::TaskState,
        code: &'a str,
        message: Option<Digest>,
        #[serde(skip_serializing_if = "Option::is_none")]
        usage: Option<Used>,
        /// Stands for its artifacts and its message.
        result: Hash,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        calls: Vec<Call>,
        #[serde(skip_serializing_if = "Option::is_none")]
        peer: Option<&'a Peered>,
        /// Of the budget that another hub gave it.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        spent: &'a BTreeMap<String, u64>,
        #[serde(skip_serializing_if = "Kept::is_empty")]
        kept: Kept,
    },
    /// The hub that asked for a task has its receipt, and agrees with it.
    Acknowledgment {
        hub: &'a str,
        statement: &'a str,
    },
    Erased {
        /// `payloads`, which takes in recordings, or `recordings` alone.
        what: &'a str,
        by: super::By,
        /// Set if it was all of one partner's.
        #[serde(skip_serializing_if = "Option::is_none")]
        partner: Option<&'a str>,
        tasks: &'a [String],
    },
    /// This hub cosigns a log for the first time, or has been shown two states that contradict.
    Witness {
        origin: &'a str,
        verdict: &'a str,
        checkpoints: &'a [&'a str],
    },
    /// The task waits for its caller.
    Paused {
        state: &'a a2a::TaskState,
        message: Option<Digest>,
    },
    Push {
        origin: &'a str,
        attempt: u32,
        content: Digest,
    },
    /// An agent's `setup` has `started`, `finished` or `failed`.
    Setup {
        agent: &'a str,
        sandbox: &'a str,
        state: &'a str,
        image: &'a str,
        /// What it changed, and the image that results.
        #[serde(skip_serializing_if = "Option::is_none")]
        layer: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        root: Option<String>,
    },
}

/// One step from a credential's first holder toward the caller.
#[derive(Debug, Serialize)]
pub(crate) struct Delegation<'a> {
    pub(crate) issuer: &'a str,
    pub(crate) id: &'a str,
}

/// What it takes to repeat an appraisal, beside the entry's own members.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Repeatable {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) at: Option<DateTime<Utc>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) nonce: Option<String>,
    #[serde(skip_serializing_if = "Kept::is_empty")]
    pub(crate) kept: Kept,
}

/// What a remote agent has given to show for a task.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Peered {
    /// `verified`, `invalid` or `none`.
    pub(crate) receipt: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) why: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) hub: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) agent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) task: Option<String>,
    /// Of what came from there, under that task's salt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) result: Option<Hash>,
}
