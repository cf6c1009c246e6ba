//! The content of messages and artifacts: what of it is hashed, and how its chunks join.

use a2a::{Artifact, Part, PartContent};
use lazaret_provenance::Salt;

use crate::log::Digest;

/// How a chunk joins the artifact that has its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Join {
    Replace,
    Append,
    /// Text that continues the artifact's last part.
    Continue,
}

pub(super) fn digest(salt: &Salt, parts: &[Part]) -> Digest {
    Digest::of(salt, &content_of(parts))
}

/// The parts' contents, one after another.
pub(crate) fn content_of(parts: &[Part]) -> Vec<u8> {
    let content = |part: &'_ Part| -> Vec<u8> {
        match &part.content {
            PartContent::Text(text) | PartContent::Url(text) => text.as_bytes().into(),
            PartContent::Raw(bytes) => bytes.clone(),
            PartContent::Data(value) => {
                let mut sorted = value.clone();
                sorted.sort_all_objects();
                sorted.to_string().into()
            }
        }
    };
    parts.iter().map(content).collect::<Vec<_>>().concat()
}

/// Adds a chunk to its artifact, and returns the position of that.
pub(super) fn merge(artifacts: &mut Vec<Artifact>, chunk: Artifact, join: Join) -> usize {
    let known = artifacts.iter_mut().enumerate().find(|(_, a)| a.artifact_id == chunk.artifact_id);
    let Some((position, artifact)) = known else {
        artifacts.push(chunk);
        return artifacts.len() - 1;
    };
    match (join, artifact.parts.last_mut().map(|part| &mut part.content)) {
        (Join::Replace, _) => {
            *artifact = chunk;
            return position;
        }
        (Join::Continue, Some(PartContent::Text(text))) => {
            text.extend(chunk.parts.iter().filter_map(Part::as_text));
        }
        _ => artifact.parts.extend(chunk.parts),
    }
    if let Some(more) = chunk.metadata {
        artifact.metadata.get_or_insert_default().extend(more);
    }
    position
}
