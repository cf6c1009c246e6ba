//! What an ANP agent says about itself, read from its Agent Description and put as a card.

use std::collections::HashSet;
use std::time::SystemTime;

use a2a::AgentCard;
use chrono::Utc;
use lazaret_agent_cards::anp::{Description, Interface, Offer};
use lazaret_identity::anp::verify_proof;
use lazaret_identity::{Did, Document, json};
use serde_json::{Value, json};
use url::Url;

use super::{Offered, check_status};
use crate::config::Signer;
use crate::peer::profile::{LARGEST_CARD, keys, untrusted};
use crate::peer::{Dialect, Endpoint, Link, Profile, invalid};
use crate::refusal::{Refusal, Result};
use crate::text;

const MOST_INTERFACES: usize = 32;

/// `allowed` narrows the agent's methods, unless it is empty.
pub(in crate::peer) async fn read(
    link: &Link,
    url: &Url,
    written: Option<&Url>,
    signer: Option<&Signer>,
    allowed: &[String],
) -> Result<Profile> {
    let description = Description::read(&fetch(link, url.clone()).await?).map_err(invalid)?;
    if let Some(signer) = signer {
        verify(link, url, &description, signer).await?;
    }
    let Interface { endpoint, has_tasks, mut methods } = interface(link, url, &description).await?;
    let endpoint = url.join(&endpoint).map_err(invalid)?;
    // Tasks, signatures and the credential go only where the operator wrote.
    if written.is_none() && endpoint.origin() != url.origin() {
        return Err(untrusted(
            "the agent's interface points to another origin; its operator can set `endpoint`",
        ));
    }

    let offers = |name: &&String| !has_tasks && methods.iter().any(|method| method.name == **name);
    if let Some(name) = allowed.iter().find(|name| !offers(name)) {
        return Err(invalid(format!(
            "`methods` names {}, which is not offered",
            text::quote(name)
        )));
    }
    let mut seen = HashSet::new();
    methods.retain(|method| {
        (allowed.is_empty() || allowed.contains(&method.name)) && seen.insert(method.name.clone())
    });
    let offered = if has_tasks { Offered::Tasks } else { Offered::Methods(methods) };
    let card = card(&description, &offered)?;
    let (url, anp) = (written.cloned().unwrap_or(endpoint), Some(offered.into()));
    let endpoint = Endpoint { url, dialect: Dialect::JsonRpc, tenant: None, anp };
    Ok(Profile { card, extended: None, endpoint, fetched: SystemTime::now() })
}

async fn fetch(link: &Link, url: Url) -> Result<Vec<u8>> {
    let reply = link.get(url).await?;
    check_status(reply.status)?;
    reply.whole(LARGEST_CARD).await
}

async fn verify(link: &Link, url: &Url, description: &Description, signer: &Signer) -> Result<()> {
    let (members, now) = (description.members(), Utc::now());
    let proved = match signer {
        Signer::Did(did) if did.document_url().is_some() => {
            resolve(link, did).await?.verify_assertion(members, now).is_ok()
        }
        _ => {
            let keys = keys(link, url, signer).await;
            keys.iter().any(|key| verify_proof(members, key, now).is_ok())
        }
    };
    proved.then_some(()).ok_or_else(|| {
        untrusted("the Agent Description has no proof by its `signer`, or it was changed since")
    })
}

/// The document may be on another host than the agent, so it gets no signature and no credential.
async fn resolve(link: &Link, did: &Did) -> Result<Document> {
    let (Link::Remote { client, .. }, Some(url)) = (link, did.document_url()) else {
        return Err(Refusal::internal("only a remote agent has a signer"));
    };
    let fetched = async {
        let request = lazaret_net::Request::get(url.parse()?).no_redirects();
        let reply = client.send(request.max_bytes(Document::MAX_SIZE as u64)).await?;
        if reply.status() != http::StatusCode::OK {
            return Err(format!("{url} answered {}", reply.status()).into());
        }
        Ok(Document::check(did, &reply.bytes().await?, Utc::now())?)
    };
    fetched.await.map_err(|cause: Box<dyn std::error::Error + Send + Sync>| {
        tracing::warn!(%did, cause = ?cause.to_string(), "a remote agent's signer cannot be resolved");
        untrusted("the agent's `signer` cannot be resolved; the operator's log has the cause")
    })
}

/// The agent's first interface, with the methods of all others that share its endpoint.
async fn interface(link: &Link, base: &Url, description: &Description) -> Result<Interface> {
    let mut whole: Option<Interface> = None;
    for offer in description.offers().take(MOST_INTERFACES) {
        let read = match offer {
            Offer::Embedded(document) => Interface::read(document),
            Offer::Linked(url) => match base.join(url) {
                Ok(url) if url.origin() == base.origin() => {
                    Interface::read(&json::parse(&fetch(link, url).await?).map_err(invalid)?)
                }
                _ => continue,
            },
        };
        match (read.map_err(invalid)?, &mut whole) {
            (first, None) => whole = Some(first),
            (more, Some(whole)) if more.endpoint == whole.endpoint => {
                whole.has_tasks |= more.has_tasks;
                whole.methods.extend(more.methods);
            }
            _ => {}
        }
    }
    let none = || invalid("its description offers no OpenRPC method on its own origin");
    whole.filter(|whole| !whole.methods.is_empty()).ok_or_else(none)
}

fn card(description: &Description, offered: &Offered) -> Result<AgentCard> {
    let skill =
        |id: &str, name: &str, about: &str| json!({ "id": id, "name": name, "description": about });
    let (skills, modes): (Value, &[_]) = match offered {
        Offered::Methods(methods) => (
            methods
                .iter()
                .map(|method| skill(&method.name, &method.name, &method.about()))
                .collect(),
            &["text/plain", "application/json"],
        ),
        Offered::Tasks => {
            let listed = description.members().get("capabilities").and_then(Value::as_array);
            let skills = listed.into_iter().flatten().filter_map(|capability| {
                let text = |name| capability.get(name)?.as_str();
                Some(skill(text("id")?, text("name")?, text("description")?))
            });
            (skills.collect(), &[])
        }
    };
    let card = json!({
        "name": description.name(),
        "description": description.text("description").unwrap_or_default(),
        "version": description.text("version").unwrap_or_default(),
        "supportedInterfaces": [],
        "defaultInputModes": modes,
        "defaultOutputModes": modes,
        "skills": skills,
    });
    // Many interfaces can add up, and the hub signs this card for anyone who asks.
    let card = Some(card.to_string()).filter(|card| card.len() <= LARGEST_CARD);
    let card = card.ok_or_else(|| invalid("its methods are too many to list; set `methods`"))?;
    lazaret_agent_cards::read(card.as_bytes()).map_err(invalid)
}
