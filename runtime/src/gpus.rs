//! An agent's GPUs: what it asks for, and the lease that each of its sandboxes waits for.

use std::path::PathBuf;

use lazaret_vfio::{Inventory, Lease, Request};

use crate::{Error, Tier};

const MOST: u8 = 8;

/// The GPUs that each of an agent's sandboxes has to itself. QEMU runs such a machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpus {
    /// How many.
    pub count: u8,
    /// Where they are leased from.
    pub inventory: Inventory,
    /// Whose quota they count against.
    pub agent: String,
    /// A program of the image, with its arguments, that the machine's root runs to bring them up.
    pub driver: Vec<String>,
    /// Which of the names that it adds to `/dev` the sandbox gets. A `*` may end one.
    pub devices: Vec<String>,
    /// On the `microvm` tier, QEMU, if not the one on `PATH`.
    pub program: Option<PathBuf>,
    /// The bytes of address space to leave for each one's BARs, if more than the inventory's need.
    pub window: u64,
}

impl Gpus {
    /// With NVIDIA's devices.
    pub fn new(count: u8, inventory: Inventory, agent: &str, driver: Vec<String>) -> Self {
        let devices = vec!["/dev/nvidia*".into()];
        Self {
            count,
            inventory,
            agent: agent.into(),
            driver,
            devices,
            program: None,
            window: 1 << 30,
        }
    }

    pub(crate) fn validate(&self, tier: Tier) -> Result<(), Error> {
        let is_device = |name: &String| {
            let name =
                name.strip_prefix("/dev/").map(|name| name.strip_suffix('*').unwrap_or(name));
            name.is_some_and(|name| !name.is_empty() && !name.contains(['/', '*']))
        };
        let (problem, fix) = if !tier.is_vm() {
            (format!("the `{tier}` tier has no GPUs"), r#"Use tier = "microvm" or "confidential"."#)
        } else if !(1..=MOST).contains(&self.count) {
            ("`gpus` is out of range".into(), "Choose a value from 1 to 8.")
        } else if !(1 << 20..=1 << 42).contains(&self.window) {
            ("`gpus.window` is out of range".into(), "Choose a value from 1 MiB to 4 TiB.")
        } else if self.driver.first().is_none_or(String::is_empty) {
            ("`gpus` needs a `driver`".into(), "Name the program of the image that loads it.")
        } else if self.devices.is_empty() || !self.devices.iter().all(is_device) {
            ("`driver.devices` must name entries of /dev".into(), r#"Write ["/dev/nvidia*"], say."#)
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem, fix))
    }

    fn request<'a>(&'a self, partner: Option<&'a str>) -> Request<'a> {
        Request { count: self.count.into(), agent: &self.agent, partner }
    }

    pub(crate) async fn lease(&self, partner: Option<&str>) -> Result<Lease, Error> {
        Ok(self.inventory.lease(self.request(partner)).await?)
    }

    pub(crate) async fn lease_if_free(&self) -> Result<Option<Lease>, Error> {
        Ok(self.inventory.try_lease(self.request(None)).await?)
    }
}
