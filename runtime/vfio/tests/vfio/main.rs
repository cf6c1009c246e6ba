//! Leases on a made-up machine, and on a real kernel inside `emulated-host --iommu`.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod checks;
mod custody;
mod kernel;
mod machine;
mod queue;

use std::time::Duration;

use lazaret_vfio::{Address, Error, Inventory, Lease, Request, State};
use tokio::task::JoinHandle;

fn at(address: &str) -> Address {
    address.parse().unwrap()
}

/// `who` is `agent` or `agent@partner`.
fn request(count: usize, who: &str) -> Request<'_> {
    let (agent, partner) = who.split_once('@').map_or((who, None), |(a, p)| (a, Some(p)));
    Request { count, agent, partner }
}

async fn take(inventory: &Inventory, count: usize, who: &str) -> Lease {
    inventory.try_lease(request(count, who)).await.unwrap().expect("nothing is free")
}

async fn refusal(inventory: &Inventory, count: usize, who: &str) -> &'static str {
    inventory.lease(request(count, who)).await.unwrap_err().code()
}

type Waiter = JoinHandle<Result<Lease, Error>>;

async fn wait_for(inventory: &Inventory, count: usize, who: &str) -> Waiter {
    let (inventory, who) = (inventory.clone(), who.to_owned());
    let waiter = tokio::spawn(async move { inventory.lease(request(count, &who)).await });
    settle().await;
    waiter
}

/// Paused time moves only when no task and no blocking thread has anything left to do.
async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

async fn served(waiter: Waiter) -> Lease {
    settle().await;
    assert!(waiter.is_finished(), "it is still waiting");
    waiter.await.unwrap().unwrap()
}

fn state(inventory: &Inventory, address: &str) -> State {
    inventory.list().into_iter().find(|listed| listed.address == at(address)).unwrap().state
}

fn is_quarantined(inventory: &Inventory, address: &str) -> bool {
    matches!(state(inventory, address), State::Quarantined { .. })
}

fn addresses(lease: &Lease) -> Vec<Address> {
    lease.gpus().iter().map(|gpu| gpu.address).collect()
}

fn functions(lease: &Lease) -> Vec<Address> {
    lease.gpus()[0].functions.iter().map(|function| function.address).collect()
}
