//! A route of the operator's API: who may use it, and what it takes and gives. The last two are read
//! off its handler's signature, so the OpenAPI document cannot drift from the code.

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use axum::handler::Handler;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::request::Parts;
use http::{HeaderMap, Method, header};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio_util::io::ReaderStream;

use super::Door;
use crate::console::Right;
use crate::refusal::{Kind, Refusal, Result};

pub(super) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) right: Right,
    /// The command that does the same.
    pub(super) command: &'static str,
    pub(super) summary: &'static str,
    pub(super) handler: MethodRouter<Door>,
    pub(super) describe: fn(&mut Operation<'_>),
}

/// What is known of one OpenAPI operation so far.
pub(super) struct Operation<'a> {
    pub(super) schemas: &'a mut SchemaGenerator,
    pub(super) parameters: Vec<Value>,
    pub(super) members: Map<String, Value>,
}

/// `line` is a method and a path.
pub(super) fn route<H: Handler<T, Door> + Signature<A>, T: 'static, A>(
    line: &'static str,
    (right, command): (Right, &'static str),
    handler: H,
    summary: &'static str,
) -> Route {
    let (method, path) = line.split_once(' ').unwrap_or_default();
    let method: Method = method.parse().unwrap_or_default();
    let handler = on(method.clone().try_into().unwrap_or(MethodFilter::GET), handler);
    Route { method, path, right, command, summary, handler, describe: H::describe }
}

/// A JSON body, read strictly. An empty one is `{}`.
pub(super) struct Given<T>(pub(super) T);

/// The same, with its bytes as they came.
pub(super) struct Received<T>(pub(super) T, pub(super) Bytes);

/// The query's parameters.
pub(super) struct Asked<T>(pub(super) T);

/// JSON in the parameter `q`.
pub(super) struct Question<T>(pub(super) T);

/// Server-Sent Events, each of them JSON.
pub(super) struct Events<T>(pub(super) BoxStream<'static, T>);

/// An answer that is not JSON.
pub(super) struct Download {
    pub(super) media_type: &'static str,
    pub(super) headers: HeaderMap,
    pub(super) body: Body,
}

/// A document whose shape is another specification's, which the route's summary names.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Foreign<T>(pub(crate) T);

pub(super) fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    lazaret_identity::json::parse(body).map_err(Refusal::invalid_params)
}

impl<T: DeserializeOwned> FromRequest<Door> for Received<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, door: &Door) -> Result<Self> {
        let bytes = Bytes::from_request(request, door).await;
        let bytes = bytes.map_err(|cause| Kind::InvalidRequest.refuse("unreadable_body", cause))?;
        Ok(Self(read(if bytes.is_empty() { b"{}" } else { &bytes })?, bytes))
    }
}

impl<T: DeserializeOwned> FromRequest<Door> for Given<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, door: &Door) -> Result<Self> {
        Received::from_request(request, door).await.map(|Received(value, _)| Self(value))
    }
}

impl<T: DeserializeOwned> FromRequestParts<Door> for Asked<T> {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, _: &Door) -> Result<Self> {
        Query::try_from_uri(&head.uri).map(|Query(it)| Self(it)).map_err(Refusal::invalid_params)
    }
}

impl<T: DeserializeOwned> FromRequestParts<Door> for Question<T> {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, _: &Door) -> Result<Self> {
        let mut query = url::form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes());
        let text = query.find(|(name, _)| name == "q").map_or("{}".into(), |(_, text)| text);
        read(text.as_bytes()).map(Self)
    }
}

impl<T: Serialize + 'static> IntoResponse for Events<T> {
    fn into_response(self) -> Response {
        let events = self.0.map(|item| Event::default().json_data(item));
        Sse::new(events).keep_alive(KeepAlive::new()).into_response()
    }
}

impl Download {
    pub(super) fn new(media_type: &'static str, body: impl Into<Body>) -> Self {
        Self { media_type, headers: HeaderMap::new(), body: body.into() }
    }

    pub(super) fn of_file(media_type: &'static str, file: std::fs::File) -> Self {
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 1 << 16);
        Self::new(media_type, Body::from_stream(chunks))
    }

    pub(super) fn with(mut self, name: &'static str, value: impl ToString) -> Result<Self> {
        self.headers.insert(name, value.to_string().try_into().map_err(Refusal::internal)?);
        Ok(self)
    }
}

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, self.media_type)], self.headers, self.body).into_response()
    }
}

impl<T> JsonSchema for Foreign<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Foreign".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object" })
    }
}

impl Operation<'_> {
    fn content<T: JsonSchema>(&mut self, media_type: &str) -> Value {
        json!({ media_type: { "schema": self.schemas.subschema_for::<T>() } })
    }

    fn takes(&mut self, content: Value) {
        self.members.insert("requestBody".into(), json!({ "content": content }));
    }

    fn gives(&mut self, description: &str, content: Value) {
        let responses = json!({
            "200": { "description": description, "content": content },
            "default": { "$ref": "#/components/responses/Refusal" },
        });
        self.members.insert("responses".into(), responses);
    }
}

/// A part of a handler's signature.
pub(super) trait Described {
    fn describe(_: &mut Operation<'_>) {}
}

impl Described for State<Door> {}

impl<T> Described for Option<axum::Extension<T>> {}

/// Its names are in the route's path.
impl<T> Described for Path<T> {}

impl<T: JsonSchema> Described for Given<T> {
    fn describe(operation: &mut Operation<'_>) {
        let content = operation.content::<T>("application/json");
        operation.takes(content);
    }
}

impl<T: JsonSchema> Described for Received<T> {
    fn describe(operation: &mut Operation<'_>) {
        Given::<T>::describe(operation);
    }
}

impl Described for Bytes {
    fn describe(operation: &mut Operation<'_>) {
        operation.takes(json!({ "application/octet-stream": {} }));
    }
}

impl Described for Body {
    fn describe(operation: &mut Operation<'_>) {
        Bytes::describe(operation);
    }
}

impl<T: JsonSchema> Described for Asked<T> {
    fn describe(operation: &mut Operation<'_>) {
        let whole = T::json_schema(operation.schemas);
        let required = whole.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
        for (name, schema) in
            whole.get("properties").and_then(Value::as_object).into_iter().flatten()
        {
            let required = required.iter().any(|it| it == name);
            let parameter =
                json!({ "name": name, "in": "query", "required": required, "schema": schema });
            operation.parameters.push(parameter);
        }
    }
}

impl<T: JsonSchema> Described for Question<T> {
    fn describe(operation: &mut Operation<'_>) {
        let content = operation.content::<T>("application/json");
        operation.parameters.push(json!({ "name": "q", "in": "query", "content": content }));
    }
}

impl<T: Described> Described for Result<T> {
    fn describe(operation: &mut Operation<'_>) {
        T::describe(operation);
    }
}

impl<T: JsonSchema> Described for Json<T> {
    fn describe(operation: &mut Operation<'_>) {
        let content = operation.content::<T>("application/json");
        operation.gives("Done.", content);
    }
}

impl<T: JsonSchema> Described for Events<T> {
    fn describe(operation: &mut Operation<'_>) {
        let content = operation.content::<T>("text/event-stream");
        operation.gives("A stream. The schema is that of each event's data.", content);
    }
}

impl Described for Download {
    fn describe(operation: &mut Operation<'_>) {
        operation.gives("The content.", json!({ "*/*": {} }));
    }
}

pub(super) trait Signature<Arguments> {
    fn describe(operation: &mut Operation<'_>);
}

macro_rules! signature {
    ($($argument:ident),*) => {
        impl<F, R, $($argument: Described),*> Signature<($($argument,)*)> for F
        where
            F: Fn($($argument),*) -> R,
            R: Future<Output: Described>,
        {
            fn describe(operation: &mut Operation<'_>) {
                $($argument::describe(operation);)*
                R::Output::describe(operation);
            }
        }
    };
}

signature!();
signature!(A);
signature!(A, B);
signature!(A, B, C);
