//! ACP's message parts, to and from A2A's.

use a2a::{Part, PartContent};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use lazaret_identity::json;
use serde::{Deserialize, Serialize};

use crate::refusal::{Refusal, Result};

const TEXT: &str = "text/plain";
const JSON: &str = "application/json";
const BYTES: &str = "application/octet-stream";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct MessagePart {
    name: Option<String>,
    content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    content_encoding: Option<Encoding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_url: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Plain,
    Base64,
}

impl MessagePart {
    /// `None` for a part that is only a citation or a trajectory. A named part is a file.
    pub(super) fn into_part(self) -> Result<Option<Part>> {
        let Self { name, content_type, content, content_encoding, content_url } = self;
        let invalid = |cause: String| Refusal::invalid_params(format!("a part's content {cause}"));
        let part = match (content, content_url) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => return Err(invalid("is given twice: drop `content_url`".into())),
            (None, Some(url)) => Part::url(url),
            (Some(content), None) if content_encoding == Some(Encoding::Base64) => Part::raw(
                (STANDARD_PAD_INDIFFERENT.decode(content))
                    .map_err(|error| invalid(format!("is not base64: {error}")))?,
            ),
            (Some(content), None) if name.is_some() => Part::raw(content.into()),
            (Some(content), None) if content_type.as_deref() == Some(JSON) => Part::data(
                json::parse(content.as_bytes())
                    .map_err(|error| invalid(format!("is not JSON: {error}")))?,
            ),
            (Some(content), None) => Part::text(content),
        };
        Ok(Some(Part { filename: name, media_type: content_type, ..part }))
    }

    pub(super) fn of(part: &Part) -> Self {
        let typed = |usual: &str| Self {
            name: part.filename.clone(),
            content_type: Some(part.media_type.clone().unwrap_or_else(|| usual.into())),
            content_encoding: Some(Encoding::Plain),
            ..Self::default()
        };
        match &part.content {
            PartContent::Text(text) => Self { content: Some(text.clone()), ..typed(TEXT) },
            PartContent::Data(value) => Self { content: Some(value.to_string()), ..typed(JSON) },
            PartContent::Raw(bytes) => Self {
                content: Some(STANDARD.encode(bytes)),
                content_encoding: Some(Encoding::Base64),
                ..typed(BYTES)
            },
            PartContent::Url(url) if url::Url::parse(url).is_ok() => {
                Self { content_url: Some(url.clone()), ..typed(BYTES) }
            }
            // The SDK would refuse the whole run for one URL that it cannot parse.
            PartContent::Url(other) => {
                let content_type = Some("text/uri-list".into());
                Self { content: Some(other.clone()), content_type, ..typed(TEXT) }
            }
        }
    }
}
