//! Finds a domain's ANP and A2A agents, and checks who signed what each says about itself. All of
//! it is a stranger's, so every list is cut off and every fetch has a size and a time.

mod a2a;
mod anp;
mod web;

use serde::Serialize;

pub(crate) use web::Web;

/// For each protocol.
const MOST_AGENTS: usize = 500;
const AT_ONCE: usize = 8;

/// How far an agent's own document can be believed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verification {
    /// Signed by a key that the domain publishes.
    Verified,
    /// Signed by a key that the domain does not vouch for.
    Signed,
    Unsigned,
    /// It has a signature that could not be checked.
    Unverifiable,
    /// Its signature is wrong, or is for another agent or place.
    Invalid,
    /// It is listed, and cannot be fetched or read.
    Unreadable,
}

/// A verification, and the signer or the cause.
type Verdict = (Verification, String);

#[derive(Debug, Serialize)]
pub(crate) struct Agent {
    pub(crate) protocol: &'static str,
    pub(crate) name: String,
    pub(crate) description: String,
    /// Of its Agent Description or its card.
    pub(crate) url: String,
    pub(crate) verification: Verification,
    /// The signer of a good signature, and otherwise what is wrong.
    pub(crate) detail: String,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Findings {
    pub(crate) agents: Vec<Agent>,
    /// Why the list may be incomplete.
    pub(crate) problems: Vec<String>,
}

impl Agent {
    fn new(protocol: &'static str, url: &str, about: [&str; 2], verdict: Verdict) -> Self {
        let cut = |text: &str, most| text.chars().take(most).collect();
        let ([name, description], (verification, detail)) = (about, verdict);
        Self {
            protocol,
            name: cut(name, 200),
            description: cut(description, 2000),
            url: cut(url, 2000),
            verification,
            detail: cut(&detail, 2000),
        }
    }
}

pub(crate) async fn search(web: &Web) -> Findings {
    let (mut all, more) = tokio::join!(anp::search(web), a2a::search(web));
    all.agents.extend(more.agents);
    all.problems.extend(more.problems);
    all.problems.dedup();
    all
}
