//! Says where a replay first departs from its recording.

use a2a::Part;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Ended;
use crate::tasks::content_of;
use crate::text;

/// The bytes that are shown on each side of a difference.
const AROUND: usize = 40;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Difference {
    /// `request`, `request_body`, `not_recorded`, `artifact`, `state` or `message`.
    pub(crate) kind: String,
    pub(crate) what: String,
    pub(crate) recorded: String,
    pub(crate) replayed: String,
}

impl Difference {
    pub(super) fn new(kind: &str, what: String, both: [&str; 2]) -> Self {
        let [recorded, replayed] = both.map(text::cut);
        Self { kind: kind.into(), what, recorded, replayed }
    }

    pub(super) fn not_recorded(number: Option<u32>, line: &str) -> Self {
        let what = number.map_or("an action".into(), |number| format!("action {number}"));
        let why = "nothing: a WebSocket, a tunnel and what is over the limit are not recorded";
        Self::new("not_recorded", what, [why, line])
    }

    /// A request that no rule allows never comes as far as a recording, so those are compared by what
    /// the log has of the task and of its replay.
    pub(crate) fn with_denials(
        found: Option<Self>,
        [recorded, replayed]: [Vec<[String; 2]>; 2],
    ) -> Option<Self> {
        let lacks = |all: &[[String; 2]], line: &String| all.iter().all(|[other, _]| other != line);
        let new = replayed.iter().find(|[line, _]| lacks(&recorded, line));
        let gone = recorded.iter().find(|[line, code]| code == "no_rule" && lacks(&replayed, line));
        let both =
            new.map(|[line, _]| ["nothing", line]).or(gone.map(|[line, _]| [line, "nothing"]));
        let denied = both.map(|both| Self::new("request", "a denied request".into(), both));
        match found {
            Some(Self { ref kind, .. })
                if kind.starts_with("request") || kind == "not_recorded" =>
            {
                found
            }
            _ => denied.or(found),
        }
    }

    /// Shows the first byte at which two contents differ.
    pub(super) fn within(kind: &str, what: String, both: [&[u8]; 2]) -> Self {
        let at = both[0].iter().zip(both[1]).take_while(|(one, other)| one == other).count();
        let [recorded, replayed] = both.map(|bytes| {
            let near = bytes.get(at.saturating_sub(AROUND)..bytes.len().min(at + AROUND));
            format!("{:?}", String::from_utf8_lossy(near.unwrap_or_default()))
        });
        let place = if both[0] == both[1] { "after" } else { "at" };
        Self::new(kind, format!("{what}, {place} byte {at}"), [&recorded, &replayed])
    }
}

impl Ended {
    pub(super) fn difference(&self, replayed: &Self) -> Option<Difference> {
        let contents = |kind, what: String, both: [&[Part]; 2]| {
            let [recorded, replayed] = both.map(content_of);
            (recorded != replayed).then(|| Difference::within(kind, what, [&recorded, &replayed]))
        };
        // An A2A agent makes up its artifacts' ids, so only their names are compared.
        let artifact = |at: usize| {
            let both = [self, replayed].map(|ended| ended.artifacts.get(at));
            let [one, other] = both.map(|it| match it {
                Some(artifact) => text::quote(artifact.name.as_deref().unwrap_or_default()),
                None => "nothing".into(),
            });
            match both {
                [Some(a), Some(b)] if one == other => {
                    contents("artifact", format!("the artifact {one}"), [&a.parts, &b.parts])
                }
                _ => Some(Difference::new(
                    "artifact",
                    format!("artifact {}", at + 1),
                    [&one, &other],
                )),
            }
        };
        let [was, is] = [self, replayed].map(|ended| format!("{:?}", ended.state).to_lowercase());
        ((0..self.artifacts.len().max(replayed.artifacts.len())).find_map(artifact))
            .or_else(|| {
                (was != is)
                    .then(|| Difference::new("state", "the task's state".into(), [&was, &is]))
            })
            .or_else(|| {
                contents("message", "the last message".into(), [&self.message, &replayed.message])
            })
    }
}
