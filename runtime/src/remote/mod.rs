//! Sandboxes on another machine.
//!
//! A worker only launches, stops, meters and saves, as any tier does, and passes the guest's channel
//! on. The session, and for a confidential VM its appraisal and its TLS, stay with the hub. Who the
//! worker is, and which one to use, is for the caller to settle.

mod host;
#[cfg(target_os = "linux")]
mod launcher;
#[cfg(target_os = "linux")]
mod machine;
#[cfg(target_os = "linux")]
mod portable;
#[cfg(target_os = "linux")]
mod tree;
#[cfg(target_os = "linux")]
mod wire;
#[cfg(not(target_os = "linux"))]
mod without_linux;
#[cfg(target_os = "linux")]
mod workshop;

use std::io;
use std::pin::Pin;

pub use host::Host;
#[cfg(target_os = "linux")]
pub use portable::Portable;
#[cfg(not(target_os = "linux"))]
pub use without_linux::{Portable, Workshop};
#[cfg(target_os = "linux")]
pub use workshop::Workshop;

use crate::ByteStream;

/// The way to one worker.
pub trait Line: Send + Sync {
    /// What the log and errors call it.
    fn worker(&self) -> &str;

    /// A new stream, whose other end goes to [`Workshop::serve`]. All end if the worker is lost.
    fn open(&self) -> Opening<'_>;
}

/// What [`Line::open`] returns.
pub type Opening<'a> = Pin<Box<dyn Future<Output = io::Result<Box<dyn ByteStream>>> + Send + 'a>>;
