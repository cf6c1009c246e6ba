//! Roughly what a body will take once parsed, worked out beforehand: two bytes of it can take hundreds.

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::tasks::{OBJECT_WEIGHT, VALUE_WEIGHT};

/// Deeper than `prost` goes.
const DEEPEST: u8 = 128;

/// A body can be JSON or a gRPC message, and its first byte tells which. Anything else is not parsed.
pub(super) fn weight(body: &[u8]) -> usize {
    let text = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body).trim_ascii_start();
    match (text, body) {
        ([b'{' | b'[', ..], _) => of_json(text),
        (_, [0, _, _, _, _, message @ ..]) => {
            let (mut rest, mut weight) = (message, 0);
            let _ = walk(Shape::Request, (&mut rest, 0), DEEPEST, &mut weight);
            // What could not be followed is taken for the worst.
            weight + rest.len() * OBJECT_WEIGHT / 2
        }
        _ => 0,
    }
}

fn of_json(text: &[u8]) -> usize {
    let (mut weight, mut quoted, mut escaped) = (0, false, false);
    for byte in text {
        match byte {
            _ if escaped => escaped = false,
            b'"' => quoted = !quoted,
            _ if quoted => escaped = *byte == b'\\',
            b'{' => weight += OBJECT_WEIGHT,
            b'[' | b',' => weight += VALUE_WEIGHT,
            _ => {}
        }
    }
    weight
}

/// The messages in a `SendMessageRequest` that repeat or nest. Of A2A's other requests, no such
/// message is read.
#[derive(Clone, Copy)]
enum Shape {
    Request,
    Configuration,
    Message,
    Part,
    Struct,
    Member,
    Value,
    List,
}

impl Shape {
    /// The message in one of its fields, and that one's own weight.
    fn field(self, number: u32) -> Option<(Self, usize)> {
        Some(match (self, number) {
            (Self::Request, 2) => (Self::Message, 0),
            (Self::Request, 3) => (Self::Configuration, 0),
            (Self::Message, 5) => (Self::Part, OBJECT_WEIGHT),
            (Self::Request, 4) | (Self::Message, 6) | (Self::Part | Self::Value, 5) => {
                (Self::Struct, OBJECT_WEIGHT)
            }
            (Self::Struct, 1) => (Self::Member, 0),
            (Self::Part, 4) | (Self::Member, 2) | (Self::List, 1) => (Self::Value, 0),
            (Self::Value, 6) => (Self::List, 0),
            _ => return None,
        })
    }
}

/// Reads fields until `after` bytes are left. As in `prost`, one may run on past its message's end.
fn walk(
    shape: Shape,
    (rest, after): (&mut &[u8], usize),
    depth: u8,
    weight: &mut usize,
) -> Option<()> {
    while rest.len() > after {
        let (number, kind) = decode_key(rest).ok()?;
        let length: usize = match kind {
            WireType::Varint => decode_varint(rest).ok().map(|_| 0)?,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => decode_varint(rest).ok()?.try_into().ok()?,
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        *weight += VALUE_WEIGHT;
        match shape.field(number).filter(|_| kind == WireType::LengthDelimited) {
            Some((inner, own)) => {
                let after = rest.len().checked_sub(length)?;
                *weight += own;
                walk(inner, (&mut *rest, after), depth.checked_sub(1)?, weight)?;
            }
            None => *rest = rest.get(length..)?,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use a2a_pb::pbconv::to_proto_send_message_request;
    use prost::Message;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn structure_is_weighed_wherever_it_is_and_text_that_looks_like_it_is_not() {
        let weights = |part: Value, of_message: &Value, of_request: &Value| {
            let message = json!({
                "messageId": "m", "role": "ROLE_USER", "parts": [part], "metadata": of_message,
            });
            let request = json!({ "message": message, "metadata": of_request });
            let text = request.to_string();
            let proto = to_proto_send_message_request(&serde_json::from_value(request).unwrap());
            [text.into_bytes(), [vec![0; 5], proto.encode_to_vec()].concat()].map(|it| weight(&it))
        };
        let (dense, none) = (json!({ "list": vec![json!({ "a": "b" }); 100] }), json!({}));
        let heavy = [
            weights(json!({ "data": dense }), &none, &none),
            weights(json!({ "text": "", "metadata": dense }), &none, &none),
            weights(json!({ "text": "" }), &dense, &none),
            weights(json!({ "text": "" }), &none, &dense),
        ];
        assert!(
            heavy.as_flattened().iter().all(|weight| *weight > 100 * OBJECT_WEIGHT),
            "{heavy:?}"
        );
        let light = weights(json!({ "text": dense.to_string() }), &none, &none);
        assert!(light.iter().all(|weight| *weight < 10 * OBJECT_WEIGHT), "{light:?}");
    }
}
