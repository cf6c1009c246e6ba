//! What a hub tells its monitoring: metrics, traces and lines on standard error. None of it is
//! evidence, which is the provenance log's job, and none of it holds a payload or a secret.

mod export;
pub(crate) mod history;
pub(crate) mod lines;
pub(crate) mod metrics;
pub(crate) mod trace;

pub(crate) use export::Exporter;
