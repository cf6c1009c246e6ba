//! The binding, the envelope and collection. The simulated platform is tested with the verifier.

#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod binding;
mod envelope;
mod machine;
mod tsm;
