//! An agent's call to a model, and the usage in the reply. Nothing is sent.

#[path = "../../../../hub/src/governance/tokens.rs"]
mod metering;

use bytes::Bytes;
use lazaret_broker::Target;
use metering::Call;
use serde_json::{Value, json};

use crate::config::{Api, Model};
use crate::{Parser, Seeds, after};

/// The first byte chooses one of [`ENDPOINTS`].
pub(crate) const PARSERS: &[Parser] = &[(requests, request), (replies, reply)];

const ENDPOINTS: [(Api, &str); 4] = [
    (Api::Openai, "chat/completions"),
    (Api::Openai, "responses"),
    (Api::Anthropic, "messages"),
    (Api::Gemini, "models/m:generateContent"),
];

fn call(endpoint: u8, body: &[u8]) -> Option<Call> {
    let (api, path) = ENDPOINTS.get(usize::from(endpoint))?;
    let target = Target::parse(&format!("POST https://a.test/v1/{path}")).unwrap();
    let model = Model { api: *api, hosted_tools: false };
    Call::read(&model, &target, Some(&body.to_vec().into())).ok()
}

fn requests() -> Seeds {
    let all = [
        json!({ "model": "m", "stream": true, "stream_options": { "a": 1 }, "n": 2 }),
        json!({ "model": "m", "tools": [{ "type": "function" }], "web_search_options": null }),
        json!({ "model": "m", "tools": [{ "type": "bash_1" }], "max_tokens": 9 }),
        json!({ "tools": { "functionDeclarations": [] }, "mcp_servers": null }),
    ];
    (0..).zip(all).flat_map(|(endpoint, body)| after(endpoint, [body.to_string()])).collect()
}

/// The model that is priced is the one that is called, and an amendment only asks for usage.
fn request(input: &[u8]) -> Option<()> {
    let (endpoint, body) = input.split_first()?;
    let Call { name, api, prices, estimate, amended } = call(*endpoint, body)?;
    let mut sent: Value = lazaret_identity::json::parse(body).unwrap();
    assert!(api == Api::Gemini || sent["model"] == name);
    assert!(sent["mcp_servers"].is_null() && sent["web_search_options"].is_null());
    assert!((1..=1 << 18).contains(&estimate.output) && estimate.cost(&prices).0 > 0);
    if let Some(amended) = amended {
        if !sent["stream_options"].is_object() {
            sent["stream_options"] = json!({});
        }
        sent["stream_options"]["include_usage"] = true.into();
        assert_eq!(lazaret_identity::json::parse::<Value>(&amended).unwrap(), sent);
        assert_eq!(call(*endpoint, &amended).unwrap().amended, None);
    }
    Some(())
}

fn replies() -> Seeds {
    let chat = json!({ "prompt_tokens": 9, "prompt_tokens_details": { "cached_tokens": 2 } });
    let usage = json!({ "input_tokens": 9, "output_tokens": 4, "cache_read_input_tokens": 2 });
    let gemini = json!({ "promptTokenCount": 9, "thoughtsTokenCount": 4 });
    let all = [
        json!({ "choices": [], "usage": chat }),
        json!({ "response": { "usage": usage } }),
        json!({ "type": "message_delta", "usage": usage }),
        json!({ "candidates": [{ "finishReason": "STOP" }], "usageMetadata": gemini }),
    ];
    let forms = |event| [format!("{event}"), format!("data: {event}\r\n\r\ndata: [DONE]")];
    (0..).zip(all).flat_map(|(endpoint, event)| after(endpoint, forms(event))).collect()
}

/// However a reply is split, it is counted alike, and the agent gets all of it but for the usage
/// that it did not ask for.
fn reply(input: &[u8]) -> Option<()> {
    let (endpoint, body) = input.split_first()?;
    let call = call(*endpoint, br#"{"model":"m","stream":true}"#)?;
    let read = |streamed, size| {
        let (mut reader, mut passed) = (call.reader(streamed), Vec::new());
        body.chunks(size).for_each(|chunk| passed.extend(reader.push(Bytes::from(chunk.to_vec()))));
        passed.extend(reader.finish());
        (passed, reader.counted())
    };
    let counts = [false, true].map(|streamed| {
        let (passed, (tokens, complete)) = read(streamed, usize::MAX);
        assert_eq!(read(streamed, 7), (passed.clone(), (tokens, complete)));
        let mut passed = passed.split_inclusive(|byte| *byte == b'\n').peekable();
        for line in body.split_inclusive(|byte| *byte == b'\n') {
            if passed.next_if_eq(&line).is_none() {
                let event: Value = serde_json::from_slice(&line[b"data:".len()..]).unwrap();
                assert!(streamed && call.amended.is_some() && event["choices"] == json!([]));
            }
        }
        assert_eq!(passed.next(), None);
        assert_eq!(tokens.cost(&call.prices).0 > 0, tokens.all_input() + tokens.output > 0);
        complete
    });
    counts.contains(&true).then_some(())
}
