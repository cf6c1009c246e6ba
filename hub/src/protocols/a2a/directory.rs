//! The agents that a caller may use: as a plain list, and as the answer of the hub's own agent.

use std::sync::Arc;

use a2a::{
    AgentSkill, ListTasksResponse, Message, Part, Role, SendMessageResponse, StreamResponse,
};
use axum::Json;
use axum::extract::{Request, State};
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Answer, Call, Reply};
use crate::agents::{Agent, card};
use crate::protocols::Front;
use crate::protocols::incoming::{Audience, Incoming};
use crate::refusal::{Kind, Refusal, Result};
use crate::tasks::not_found;

const MOST_TERMS: usize = 32;

#[derive(Serialize)]
struct Listing {
    name: String,
    description: String,
    url: String,
    skills: Vec<AgentSkill>,
}

/// One thing that a listing must have, in lower case.
enum Term {
    Skill(String),
    Tag(String),
    Word(String),
}

impl Listing {
    fn has(&self, term: &Term) -> bool {
        let tags = || self.skills.iter().flat_map(|skill| &skill.tags);
        let names = || self.skills.iter().flat_map(|skill| [&skill.id, &skill.name]);
        match term {
            Term::Skill(wanted) => names().any(|name| name.to_lowercase() == *wanted),
            Term::Tag(wanted) => tags().any(|tag| tag.to_lowercase() == *wanted),
            Term::Word(word) => {
                let prose = self
                    .skills
                    .iter()
                    .map(|skill| &skill.description)
                    .chain([&self.name, &self.description]);
                prose.chain(names()).chain(tags()).any(|text| text.to_lowercase().contains(word))
            }
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = Term> {
    text.split_whitespace().map(|word| Term::Word(word.to_lowercase()))
}

async fn search(front: &Front, usable: Vec<Arc<Agent>>, terms: Vec<Term>) -> Result<Vec<Listing>> {
    if terms.len() > MOST_TERMS {
        return Err(Refusal::invalid_params(format!("a search has at most {MOST_TERMS} terms")));
    }
    let list = |agent: Arc<Agent>| async move {
        let profile = agent.profile_if_quick().await;
        let skills = card::skills(&agent, profile.as_ref().map(|profile| &profile.card));
        let url = front.site.agent_url(&agent.name);
        Listing {
            name: agent.name.clone(),
            description: agent.config.description.clone(),
            url,
            skills,
        }
    };
    let mut listings = join_all(usable.into_iter().map(list)).await;
    listings.retain(|listing| terms.iter().all(|term| listing.has(term)));
    Ok(listings)
}

pub(crate) async fn directory(State(front): State<Front>, request: Request) -> Result<Json<Value>> {
    let request = Incoming::read(&front, Audience::Partners, request).await?;
    let usable = front.hub.admission.usable(&front.site, request.signed()).await?;
    let mut terms = Vec::new();
    for (name, value) in request.query() {
        match &*name {
            "skill" => terms.push(Term::Skill(value.to_lowercase())),
            "tag" => terms.push(Term::Tag(value.to_lowercase())),
            "q" => terms.extend(words(&value)),
            _ => {
                return Err(Refusal::invalid_params(
                    "the directory is searched by `skill`, `tag` and `q`",
                ));
            }
        }
    }
    Ok(Json(json!({ "agents": search(&front, usable, terms).await? })))
}

/// A call to the hub that names no agent. The hub itself answers with a message, and has no tasks.
pub(super) async fn perform(
    front: &Front,
    request: &Incoming,
    call: Result<Call>,
) -> Result<Reply> {
    let usable = front.hub.admission.usable(&front.site, request.signed()).await?;
    let answer = match call? {
        Call::Send { request, stream } => {
            let terms = request.message.parts.iter().filter_map(Part::as_text).flat_map(words);
            let found = search(front, usable, terms.take(MOST_TERMS + 1).collect()).await?;
            let lines: String = found
                .iter()
                .map(|agent| format!("{}: {}\n", agent.name, agent.description))
                .collect();
            let text =
                if found.is_empty() { "No agent that you may use matches.".into() } else { lines };
            let parts = vec![Part::text(text), Part::data(json!({ "agents": found }))];
            let context_id = request.message.context_id.or_else(|| Some(a2a::new_context_id()));
            let message = Message { context_id, ..Message::new(Role::Agent, parts) };
            if stream {
                return Ok(Reply::Stream(
                    stream::iter([Ok(Arc::new(StreamResponse::Message(message)))]).boxed(),
                ));
            }
            Answer::Sent(SendMessageResponse::Message(message))
        }
        Call::List(_) => Answer::Tasks(ListTasksResponse {
            tasks: Vec::new(),
            next_page_token: String::new(),
            page_size: 0,
            total_size: 0,
        }),
        Call::Get { id, .. } | Call::Cancel(id) | Call::Subscribe(id) => {
            return Err(not_found(&id));
        }
        Call::ExtendedCard => {
            return Err(
                Kind::Unsupported.refuse("tenant_required", "name an agent as the `tenant`")
            );
        }
        _ => {
            return Err(
                Kind::PushNotSupported.refuse("tenant_required", "name an agent as the `tenant`")
            );
        }
    };
    Ok(Reply::One(Box::new(answer)))
}
