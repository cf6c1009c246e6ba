//! What an operator is shown of a device.

use serde::Serialize;

use crate::error::{Error, printable};
use crate::records::{self, Condition, Record};
use crate::sysfs::Pci;
use crate::{Address, Holder, Host};

/// A device and its state. All its text is printable. What the kernel does not say is `None`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Listed {
    /// Where it is.
    pub address: Address,
    /// Its vendor's id, as four hexadecimal digits.
    pub vendor: Option<String>,
    /// Its model's id, likewise.
    pub device: Option<String>,
    /// Its IOMMU group.
    pub group: Option<u32>,
    /// Whether it is a virtual function.
    pub virtual_function: bool,
    /// The driver that has it now.
    pub driver: Option<String>,
    /// Whether it can be leased.
    #[serde(flatten)]
    pub state: State,
}

/// Whether a device can be leased.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum State {
    /// It was reset after its last use.
    Free,
    /// A living process holds it.
    Leased(Holder),
    /// It has not been reset since its last use. The next lease sees to that.
    NeedsReset,
    /// Nobody gets it until an operator clears it.
    Quarantined {
        /// What went wrong.
        reason: String,
    },
}

pub(crate) fn describe(host: &Host, address: Address) -> Listed {
    let function = Pci { host, address };
    let id = |name| function.number(name).ok().map(|id| format!("{id:04x}"));
    Listed {
        address,
        vendor: id("vendor"),
        device: id("device"),
        group: function.group().ok().flatten(),
        virtual_function: function.is_virtual(),
        driver: function.driver().ok().flatten(),
        state: state(host, address)
            .unwrap_or_else(|error| State::Quarantined { reason: printable(&error.cause()) }),
    }
}

fn state(host: &Host, address: Address) -> Result<State, Error> {
    Ok(match Record::read(host, address)?.condition {
        Condition::Clean => State::Free,
        Condition::Leased(holder) if records::is_claimed(host, address)? => State::Leased(Holder {
            agent: printable(&holder.agent),
            partner: holder.partner.as_deref().map(printable),
            ..holder
        }),
        Condition::Leased(_) | Condition::Dirty => State::NeedsReset,
        Condition::Quarantined(reason) => State::Quarantined { reason: printable(&reason) },
    })
}
