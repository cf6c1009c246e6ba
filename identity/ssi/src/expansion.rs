//! Runs `ssi`'s JSON-LD expansion, offline and in its strict mode.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::thread;

use serde_json::{Map, Value};
use ssi_json_ld::syntax::{self, Parse};
use ssi_json_ld::{CompactJsonLd, Expandable, ExpandedDocument, IriBuf, RemoteDocument};

use crate::Error;
use crate::contexts::BUILT_IN;
use crate::error::quote;

/// The processor's frames are very large in a debug build. Only the pages used cost memory.
const STACK: usize = 32 * 1024 * 1024;

static LOADER: LazyLock<HashMap<IriBuf, RemoteDocument>> = LazyLock::new(|| {
    let documents = BUILT_IN.iter().filter_map(|context| {
        let url = IriBuf::new(context.url.into()).ok()?;
        let document = convert(&context.document).ok()?;
        Some((url.clone(), RemoteDocument::new(Some(url), None, document)))
    });
    documents.collect()
});

/// Expands a document that has been surveyed, and hands the result to `read`.
///
/// Both run on a thread of their own, so that neither the processor's need for stack nor a panic
/// in it reaches the caller.
pub(crate) fn expand<T: Send>(
    document: &Map<String, Value>,
    read: impl FnOnce(&ExpandedDocument) -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let work = || {
        let document = CompactJsonLd(convert(&Value::Object(document.clone()))?);
        let expansion = pin!(document.expand(&*LOADER));
        match expansion.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(expanded)) => read(&expanded),
            Poll::Ready(Err(error)) => Err(Error::JsonLd(quote(&error.to_string()))),
            Poll::Pending => Err(Error::JsonLd("the processor waited for input".into())),
        }
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("json-ld".into()).stack_size(STACK);
        let running = thread
            .spawn_scoped(scope, work)
            .map_err(|error| Error::JsonLd(format!("no thread could be started: {error}")))?;
        running.join().map_err(|_| Error::JsonLd("the processor failed on it".into()))?
    })
}

/// Goes through text, which keeps numbers as they were written.
fn convert(value: &Value) -> Result<syntax::Value, Error> {
    let parsed = syntax::Value::parse_str(&value.to_string());
    parsed.map(|(value, _)| value).map_err(|error| Error::JsonLd(error.to_string()))
}
