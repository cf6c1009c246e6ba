//! Reads the rest of a refused request. A client that is still sending when the connection closes gets
//! a broken pipe, and never sees why it was refused.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, stream};

use crate::locked::Locked;

/// Only for those who are trusted to stop sending.
pub(super) async fn discard(request: Request, next: Next) -> Response {
    if request.body().is_end_stream() {
        return next.run(request).await;
    }
    let (head, body) = request.into_parts();
    let rest = Arc::new(Mutex::new(Some(body.into_data_stream().fuse())));
    let lent = rest.clone();
    let body = stream::poll_fn(move |context| match &mut *lent.locked() {
        Some(chunks) => chunks.poll_next_unpin(context),
        None => Poll::Ready(Some(Err(axum::Error::new("the request has been refused")))),
    });
    let response = next.run(Request::from_parts(head, Body::from_stream(body))).await;
    let rest = rest.locked().take_if(|_| !response.status().is_success());
    if let Some(mut chunks) = rest {
        while let Some(Ok(_)) = chunks.next().await {}
    }
    response
}
