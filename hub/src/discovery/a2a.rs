//! Reads a domain's Agent Card and, where the domain is a hub, those of its agents.

use a2a::AgentCard;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::stream::{self, StreamExt};
use lazaret_identity::{Did, Jwk, json};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::Verification::{Invalid, Signed, Unreadable, Unsigned, Unverifiable, Verified};
use super::{AT_ONCE, Agent, Findings, MOST_AGENTS, Verdict, Web};
use crate::agents::card::ADMISSION_EXTENSION;
use crate::peer::CARD_PATHS;

const MOST_KEYS: usize = 32;

#[derive(Deserialize)]
struct Directory {
    agents: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    name: String,
    url: String,
}

#[derive(Deserialize)]
struct Header {
    jku: Option<String>,
    kid: Option<String>,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

pub(super) async fn search(web: &Web) -> Findings {
    let mut found = Findings::default();
    let outcome = list(web, &mut found.agents).await;
    found.problems.extend(outcome.err());
    found
}

async fn list(web: &Web, agents: &mut Vec<Agent>) -> Result<(), String> {
    let at = |path| web.base.join(path).map_err(|error| error.to_string());
    let mut is_hub = false;
    for path in CARD_PATHS {
        let url = at(path)?;
        let Some(bytes) = web.get(&url).await? else { continue };
        let card = lazaret_agent_cards::read(&bytes).map_err(|error| format!("{url}: {error}"))?;
        let mut extensions = card.capabilities.extensions.iter().flatten();
        is_hub = extensions.any(|extension| extension.uri == ADMISSION_EXTENSION);
        agents.push(checked(web, &url, &bytes, card).await);
        break;
    }
    if !is_hub {
        return Ok(());
    }
    let url = at("agents")?;
    let Some(bytes) = web.list(&url).await? else { return Ok(()) };
    let Directory { agents: listed } =
        json::parse(&bytes).map_err(|error| format!("{url} is not a directory: {error}"))?;
    let cards = stream::iter(listed.iter().take(MOST_AGENTS)).map(|agent| inspect(web, agent));
    agents.extend(cards.buffered(AT_ONCE).collect::<Vec<_>>().await);
    if listed.len() > MOST_AGENTS {
        return Err(format!("only the first {MOST_AGENTS} A2A agents are listed"));
    }
    Ok(())
}

async fn inspect(web: &Web, listed: &Listed) -> Agent {
    let read = async {
        let url = web.base.join(&listed.url).and_then(|url| url.join(CARD_PATHS[0]));
        let url = url.map_err(|error| error.to_string())?;
        let bytes = web.get(&url).await?.ok_or("it is listed, and not there")?;
        let card = lazaret_agent_cards::read(&bytes).map_err(|error| error.to_string())?;
        Ok(checked(web, &url, &bytes, card).await)
    };
    let unreadable =
        |cause| Agent::new("a2a", &listed.url, [&listed.name, ""], (Unreadable, cause));
    read.await.unwrap_or_else(unreadable)
}

async fn checked(web: &Web, url: &Url, bytes: &[u8], card: AgentCard) -> Agent {
    let (card, verdict) = verify(web, bytes, &card).await.unwrap_or_else(|bad| (card, bad));
    Agent::new("a2a", url.as_str(), [&card.name, &card.description], verdict)
}

/// Looks for keys where the first signature says, and otherwise at the domain's usual place.
async fn verify(
    web: &Web,
    bytes: &[u8],
    card: &AgentCard,
) -> Result<(AgentCard, Verdict), Verdict> {
    let signature = card.signatures.iter().flatten().next().ok_or((Unsigned, String::new()))?;
    let header = URL_SAFE_NO_PAD.decode(&signature.protected).ok();
    let Header { jku, kid } = (header.and_then(|header| json::parse(&header).ok()))
        .ok_or_else(|| (Invalid, "its signature's header cannot be read".into()))?;
    let own_key = kid.and_then(|kid| Did::from_key_id(&kid).ok()?.key().ok());

    let (keys, verdict) = match (jku, own_key) {
        (None, Some(key)) => (vec![key.clone().into()], (Signed, Did::of(&key).into())),
        (jku, _) => {
            let unknown = |cause: String| (Unverifiable, cause);
            let url = web.base.join(jku.as_deref().unwrap_or(".well-known/jwks.json"));
            let url = url.map_err(|error| unknown(format!("its `jku` is no URL: {error}")))?;
            let KeySet { keys } = json::parse(&web.keys(&url).await.map_err(unknown)?)
                .map_err(|error| unknown(format!("{url} is not a JWKS: {error}")))?;
            let usable = keys.iter().filter_map(|key| Jwk::deserialize(key).ok()).take(MOST_KEYS);
            (usable.collect(), (if web.is_own(&url) { Verified } else { Signed }, url.into()))
        }
    };
    let signed = lazaret_agent_cards::verify(bytes, &keys);
    Ok((signed.map_err(|error| (Invalid, error.to_string()))?, verdict))
}
