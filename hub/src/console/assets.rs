//! The console's pages, which are built into the binary as they are written.

use axum::Router;
use axum::routing::get;
use http::header;

/// The path and the content of each file in `page/`, from the build script.
const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/page.rs"));

pub(super) fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(name, content)| {
        let path = if name == "index.html" { "/".into() } else { format!("/assets/{name}") };
        let kind = format!("{}; charset=utf-8", mime_guess::from_path(name).first_or_text_plain());
        router.route(&path, get(async move || ([(header::CONTENT_TYPE, kind)], content)))
    })
}
