//! Follows a domain's pages of Agent Descriptions.

use std::collections::HashSet;

use chrono::Utc;
use futures_util::stream::{self, StreamExt};
use lazaret_agent_cards::anp::{DISCOVERY_PATH, Description};
use lazaret_identity::{Did, Document, json};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::Verification::{Invalid, Signed, Unreadable, Unsigned, Unverifiable, Verified};
use super::{AT_ONCE, Agent, Findings, MOST_AGENTS, Verdict, Web};
use crate::text;

const MOST_PAGES: usize = 50;

#[derive(Deserialize)]
struct Page {
    items: Vec<Item>,
    next: Option<String>,
}

#[derive(Deserialize)]
struct Item {
    #[serde(rename = "@id")]
    url: String,
    #[serde(default)]
    name: String,
}

pub(super) async fn search(web: &Web) -> Findings {
    let mut items = Vec::new();
    let problems = list(web, &mut items).await.err().into_iter().collect();
    let agents = stream::iter(items).map(|item| inspect(web, item)).buffered(AT_ONCE);
    Findings { agents: agents.collect().await, problems }
}

/// Leaves in `items` whatever it has found, even if a later page fails.
async fn list(web: &Web, items: &mut Vec<Item>) -> Result<(), String> {
    let mut url = web.base.join(DISCOVERY_PATH).map_err(|error| error.to_string())?;
    let mut seen = HashSet::new();
    for number in 0..MOST_PAGES {
        let Some(bytes) = web.list(&url).await? else {
            return if number == 0 { Ok(()) } else { Err(format!("there is no page {url}")) };
        };
        let page: Page =
            json::parse(&bytes).map_err(|error| format!("{url} is not ANP's list: {error}"))?;
        for item in page.items.into_iter().filter(|item| seen.insert(item.url.clone())) {
            if items.len() == MOST_AGENTS {
                return Err(format!("only the first {MOST_AGENTS} ANP agents are listed"));
            }
            items.push(item);
        }
        let Some(next) = page.next.filter(|next| !next.is_empty()) else { return Ok(()) };
        url = url.join(&next).map_err(|error| format!("{url} has a bad `next`: {error}"))?;
    }
    Err(format!("only the first {MOST_PAGES} pages of ANP agents were read"))
}

async fn inspect(web: &Web, item: Item) -> Agent {
    let read = async {
        let url = web.base.join(&item.url).map_err(|error| error.to_string())?;
        let bytes = web.get(&url).await?.ok_or("it is listed, and not there")?;
        Ok((Description::read(&bytes).map_err(|error| error.to_string())?, url))
    };
    match read.await {
        Ok((description, url)) => {
            let about = [description.name(), description.text("description").unwrap_or_default()];
            let verdict = verify(web, &description, &url).await.unwrap_or_else(|verdict| verdict);
            Agent::new("anp", url.as_str(), about, verdict)
        }
        Err(cause) => Agent::new("anp", &item.url, [&item.name, ""], (Unreadable, cause)),
    }
}

async fn verify(web: &Web, description: &Description, url: &Url) -> Result<Verdict, Verdict> {
    let members = description.members();
    let proof = members.get("proof").ok_or((Unsigned, String::new()))?;
    let text = |name| proof.get(name).and_then(Value::as_str);
    if text("cryptosuite") != Some("eddsa-jcs-2022") {
        return Err((Unverifiable, "its proof is not one eddsa-jcs-2022 proof".into()));
    }
    let invalid = |error: lazaret_identity::Error| (Invalid, error.to_string());
    let signer = Did::from_key_id(text("verificationMethod").unwrap_or_default())
        .map_err(|error| (Unverifiable, error.to_string()))?;
    if let Some(claimed) = description.did().filter(|claimed| *claimed != signer.as_str()) {
        return Err((Invalid, format!("it claims {}, and {signer} signed", text::quote(claimed))));
    }
    let home = signer.document_url().and_then(|url| Url::parse(&url).ok());
    let document = match &home {
        Some(home) => {
            let bytes = web.keys(home).await.map_err(|cause| (Unverifiable, cause))?;
            Document::check(&signer, &bytes, Utc::now())
        }
        None => Document::implied(&signer),
    };
    document.and_then(|own| own.verify_assertion(members, Utc::now())).map_err(invalid)?;

    // A good description can still have been copied from elsewhere.
    let elsewhere = |own: &&str| url.join(own).map_or(true, |own| !is_same_host(&own, url));
    let domain = text("domain")
        .filter(|domain| ![url.host_str().unwrap_or_default(), url.authority()].contains(domain));
    if let Some(place) = description.text("url").filter(elsewhere).or(domain) {
        return Err((Invalid, format!("it was signed for {}", text::quote(place))));
    }
    Ok((if home.is_some_and(|home| web.is_own(&home)) { Verified } else { Signed }, signer.into()))
}

/// People type `localhost` and its address interchangeably.
fn is_same_host(one: &Url, other: &Url) -> bool {
    let local = crate::config::is_loopback(one) && crate::config::is_loopback(other);
    (local || one.host() == other.host()) && one.port() == other.port()
}
