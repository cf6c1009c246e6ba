//! Images that the tests make, loaded through the crate's own interface. Registries are tested
//! through the real binary, in `interop-tests`.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::string_slice,
    reason = "these are tests"
)]

mod bounds;
mod cache;
mod formats;
mod layers;
mod model;
mod rig;
