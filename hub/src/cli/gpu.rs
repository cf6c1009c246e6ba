//! `gpu`: the devices that are passed through, which belong to the host and not to one hub.

use clap::Subcommand;
use lazaret_vfio::{Address, Host, Inventory, Listed, State};

use super::output::{self, Output, or_dash};
use crate::refusal::Result;

#[derive(Debug, Subcommand)]
pub(super) enum Gpu {
    /// List the GPUs that a hub on this host has taken, and who holds each
    List,
    /// Reset a GPU, and lift its quarantine if that works
    Clear {
        /// Its PCI address
        address: Address,
    },
}

impl Gpu {
    pub(super) fn run(self, output: Output) -> Result<()> {
        let inventory = Inventory::new(Host::local());
        if let Self::Clear { address } = self {
            tokio::task::block_in_place(|| inventory.clear(address))?;
        }
        let all = inventory.list();
        let header = ["ADDRESS", "ID", "GROUP", "DRIVER", "STATE"];
        output.rows(&all, output::listing(header, all.iter().map(row)))
    }
}

fn row(gpu: &Listed) -> [String; 5] {
    let id = gpu.vendor.as_ref().zip(gpu.device.as_ref()).map(|(a, b)| format!("{a}:{b}"));
    let state = match &gpu.state {
        State::Free => "free".into(),
        State::Leased(holder) => format!("leased to `{}`", holder.agent),
        State::NeedsReset => "to be reset".into(),
        State::Quarantined { reason } => format!("quarantined: {reason}"),
    };
    let group = gpu.group.map(|group| group.to_string());
    [gpu.address.to_string(), or_dash(id), or_dash(group), or_dash(gpu.driver.clone()), state]
}
