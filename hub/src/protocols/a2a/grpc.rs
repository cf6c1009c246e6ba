//! A2A 1.0 over gRPC, on the same listener.
//!
//! The framing is done here, and not by a generated server, because a request's signature and its
//! log entry are over the bytes that were received.

use std::convert::Infallible;

use a2a_pb::{pbconv, proto};
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, header};
use http_body_util::StreamBody;
use hyper::body::Frame;
use lazaret_agent_cards::Readers;
use prost::Message;
use serde::de::IgnoredAny;
use tonic::Status;

use super::{Answer, Call, Exchange, Method, Reply, Route, Version, cards};
use crate::protocols::{Front, problem};
use crate::refusal::{Kind, Refusal, Result};

const GRPC: &str = "application/grpc";

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(GRPC.as_bytes()))
}

pub(crate) fn grpc_refusal(refusal: &Refusal) -> Response {
    problem::grpc(refusal).into_http()
}

pub(crate) async fn grpc(
    State(front): State<Front>,
    Path(route): Path<Route>,
    request: Request,
) -> Response {
    if !is_grpc(request.headers()) {
        return http::StatusCode::UNSUPPORTED_MEDIA_TYPE.into_response();
    }
    let mut exchange = Exchange::new(front);
    let response = respond(&mut exchange, route, request).await;
    exchange.finish(response.unwrap_or_else(|refusal| grpc_refusal(&refusal)))
}

async fn respond(exchange: &mut Exchange, route: Route, request: Request) -> Result<Response> {
    let method = Method::current(&route.method.unwrap_or_default())?;
    let request = exchange.read(route.agent.as_deref(), request).await?;
    let (tenant, call) = match unframe(&request.body).and_then(|message| call(method, message)) {
        Ok((tenant, call)) => (Some(tenant), Version::require_current(&request).and(call)),
        Err(refusal) => (None, Err(refusal)),
    };
    let messages: BoxStream<'static, _> =
        match exchange.perform(&request, tenant.as_deref(), call).await? {
            Reply::One(answer) => stream::iter([Ok(encode(&exchange.front, *answer)?)]).boxed(),
            Reply::Stream(events) => {
                events.map(|event| Ok(frame(&pbconv::to_proto_stream_response(&*event?)))).boxed()
            }
        };
    Ok(response(messages))
}

/// A whole response that holds one signed card.
pub(crate) fn grpc_card(signed: serde_json::Value) -> Result<Response> {
    Ok(response(stream::iter([Ok(card_frame(signed)?)]).boxed()))
}

fn card_frame(signed: serde_json::Value) -> Result<Bytes> {
    Ok(frame(&pbconv::to_proto_agent_card(
        &serde_json::from_value(signed).map_err(Refusal::internal)?,
    )))
}

fn response(messages: BoxStream<'static, Result<Bytes>>) -> Response {
    let frames = stream::unfold(Some(messages), async |messages| {
        let mut messages = messages?;
        let status = match messages.next().await {
            Some(Ok(message)) => return Some((Frame::data(message), Some(messages))),
            Some(Err(refusal)) => problem::grpc(&refusal),
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        // Without its trailers the stream ends as an error, which is right.
        status.add_header(&mut trailers).ok()?;
        Some((Frame::trailers(trailers), None))
    });
    let headers = [(header::CONTENT_TYPE.as_str(), GRPC), ("grpc-accept-encoding", "identity")];
    (headers, Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))).into_response()
}

pub(crate) fn unframe(body: &[u8]) -> Result<&[u8]> {
    match body.split_first_chunk() {
        Some((&[0, a, b, c, d], message))
            if u32::from_be_bytes([a, b, c, d]) as usize == message.len() =>
        {
            Ok(message)
        }
        Some(([1, ..], _)) => {
            Err(Kind::UnknownMethod.refuse("compressed_request", "send the request uncompressed"))
        }
        _ => {
            Err(Kind::InvalidRequest.refuse("invalid_request", "the body must be one gRPC message"))
        }
    }
}

fn frame(message: &impl Message) -> Bytes {
    let encoded = message.encode_to_vec();
    [&[0][..], &(encoded.len() as u32).to_be_bytes(), &encoded].concat().into()
}

/// A `CancelTaskRequest` less its metadata, which is of no use and could be heavy once parsed.
#[derive(Clone, Message)]
struct Cancel {
    #[prost(string, tag = "1")]
    tenant: String,
    #[prost(string, tag = "2")]
    id: String,
}

/// The tenant, which is known even if the rest is wrong, and the call.
fn call(method: Method, bytes: &[u8]) -> Result<(String, Result<Call>)> {
    fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T> {
        T::decode(bytes).map_err(|error| Kind::InvalidRequest.refuse("invalid_request", error))
    }
    let (tenant, call) = match method {
        Method::Send | Method::Stream => {
            let request: proto::SendMessageRequest = decode(bytes)?;
            let call = send(&request)
                .map(|request| Call::Send { request, stream: method == Method::Stream });
            return Ok((request.tenant, call));
        }
        Method::Get => decode(bytes).map(|r: proto::GetTaskRequest| {
            (r.tenant, Call::Get { id: r.id, history: r.history_length })
        })?,
        Method::List => decode(bytes).map(|r: proto::ListTasksRequest| {
            let list = a2a::ListTasksRequest {
                page_size: r.page_size,
                ..pbconv::from_proto_list_tasks_request(&r)
            };
            (r.tenant, Call::List(list))
        })?,
        Method::Cancel => decode(bytes).map(|r: Cancel| (r.tenant, Call::Cancel(r.id)))?,
        Method::Subscribe => decode(bytes)
            .map(|r: proto::SubscribeToTaskRequest| (r.tenant, Call::Subscribe(r.id)))?,
        Method::SetWebhook => decode(bytes).map(|r: proto::TaskPushNotificationConfig| {
            (
                r.tenant.clone(),
                Call::SetWebhook(pbconv::from_proto_task_push_notification_config(&r)),
            )
        })?,
        Method::GetWebhook => {
            decode(bytes).map(|r: proto::GetTaskPushNotificationConfigRequest| {
                (r.tenant, Call::GetWebhook { task: r.task_id, id: r.id })
            })?
        }
        Method::ListWebhooks => {
            decode(bytes).map(|r: proto::ListTaskPushNotificationConfigsRequest| {
                (
                    r.tenant.clone(),
                    Call::ListWebhooks(
                        pbconv::from_proto_list_task_push_notification_configs_request(&r),
                    ),
                )
            })?
        }
        Method::DeleteWebhook => {
            decode(bytes).map(|r: proto::DeleteTaskPushNotificationConfigRequest| {
                (r.tenant, Call::DeleteWebhook { task: r.task_id, id: r.id })
            })?
        }
        Method::ExtendedCard => decode(bytes)
            .map(|r: proto::GetExtendedAgentCardRequest| (r.tenant, Call::ExtendedCard))?,
    };
    Ok((tenant, Ok(call)))
}

fn send(request: &proto::SendMessageRequest) -> Result<Box<a2a::SendMessageRequest>> {
    let request = pbconv::from_proto_send_message_request(request).map_err(|wrong| {
        Refusal::invalid_params(format!("{}: {}", wrong.field, wrong.description))
    })?;
    // It will be stored and passed on as JSON, so it must meet the rules for outside JSON.
    let json = serde_json::to_vec(&request).map_err(Refusal::invalid_params)?;
    lazaret_identity::json::parse::<IgnoredAny>(&json).map_err(Refusal::invalid_params)?;
    Ok(Box::new(request))
}

fn encode(front: &Front, answer: Answer) -> Result<Bytes> {
    Ok(match answer {
        Answer::Sent(sent) => frame(&pbconv::to_proto_send_message_response(&sent)),
        Answer::Task(task) => frame(&pbconv::to_proto_task(&task)),
        Answer::Tasks(tasks) => frame(&pbconv::to_proto_list_tasks_response(&tasks)),
        Answer::Webhook(config) => frame(&pbconv::to_proto_task_push_notification_config(&config)),
        Answer::Webhooks(page) => {
            frame(&pbconv::to_proto_list_task_push_notification_configs_response(&page))
        }
        Answer::Card(card) => card_frame(cards::signed_answer(front, &card, Readers::Current)?)?,
        Answer::Done => frame(&()),
    })
}
