//! The verifiers against real and simulated evidence, through the public interface only.

#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod admission;
mod bounds;
mod cloud_swtpm;
mod cloud_tokens;
mod cloud_vtpm;
mod event_log;
mod formats;
mod gpu;
mod gpu_admission;
mod gpu_collateral;
mod gpu_recorded;
mod mutation;
mod policy;
mod recorded;
mod references;
mod samples;
mod simulation;
mod snp;
mod snp_policy;
mod starting_policy;
mod tdx;
mod tdx_policy;
mod vendor;
