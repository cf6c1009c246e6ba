//! Measurements of Debian's firmware and kernel, held against independent tools and recordings.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod files;
mod mutation;
mod rehearsal;
mod snp;
mod tdx;
mod unlocked;
