//! The exchange that opens each channel to a virtual machine.
//!
//! A serial port may still hold bytes of an earlier channel, so each side first looks for a mark:
//!
//! 1. The host sends [`KNOCK`] and a nonce of the same length; the machine sends the nonce back.
//! 2. The host sends a [`Greeting`]; the machine answers with a `Result<(), Failure>`.
//! 3. The machine hands the channel to the guest in its sandbox.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::launch::Plan;

/// The argument that makes the guest's executable a machine's first process, on vsock.
pub const OVER_VSOCK: &str = "machine-vsock";
/// The same on two virtio-serial ports, which take turns to be the channel.
pub const OVER_SERIAL: &str = "machine-serial";
/// The same in a confidential VM, where one port leads to [`GATE`] and no further.
pub const BEHIND_GATE: &str = "machine-gate";
/// In that VM's initial RAM disk, the program that attests. Its standard output is the port, and its
/// standard input a socket on which:
///
/// 1. It sends `()` once the disks are verified, and hears a `Result<(), Failure>` of mounting them.
/// 2. It sends a [`Greeting`] with no sandbox once the hub has proved itself.
/// 3. It relays the channel, from the machine's answer to that greeting on.
pub const GATE: &str = "gate";
/// Beside it, one frame with the [`Inner`], which is thus measured.
pub const SANDBOX: &str = "sandbox";
/// Where the gate puts the agent's certificate authority, which differs from hub to hub.
pub const SENT_CA: &str = "/sent-ca";
/// Where the machine listens on vsock.
pub const VSOCK_PORT: u32 = 1024;
/// What a channel starts with.
pub const KNOCK: [u8; 16] = *b"\xfflazaret knock\x001";
/// Where the first disk, the image, is mounted.
pub const IMAGE: &str = "/image";
/// Where the second, with what belongs to the agent, is mounted.
pub const AGENT: &str = "/own";

/// What a machine cannot know when it wakes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    /// The time since 1970.
    pub time: Duration,
    /// Random bytes, which set it apart from every other machine of the same snapshot.
    pub entropy: [u8; 32],
    /// The sandbox to make, on the first channel only.
    pub sandbox: Option<Inner>,
}

/// The sandbox inside a machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inner {
    /// Its namespaces and root folder. The machine makes the cgroup that this names.
    pub plan: Plan,
    /// Bytes of memory.
    pub memory: u64,
    /// Processes and threads, its guest among them.
    pub processes: u32,
    /// How to bring up the devices that are passed through.
    pub driver: Option<Driver>,
    /// Set in a confidential VM.
    pub sealed: Option<Sealed>,
}

/// A program of the image that the machine's root runs before there is a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    /// It and its arguments.
    pub command: Vec<String>,
    /// Which of the names that it adds to `/dev` the sandbox gets. A `*` may end one.
    pub devices: Vec<String>,
}

/// The one thing that a sandbox may run. It takes no other command, and copies no files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sealed {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Where it starts.
    pub folder: String,
}

/// Finds a mark in bytes that are read one at a time.
#[derive(Debug, Default)]
pub struct Window([u8; 16]);

impl Window {
    /// Takes the next byte, and says whether the latest ones are `mark`.
    pub fn ends_with(&mut self, byte: u8, mark: &[u8; 16]) -> bool {
        self.0.rotate_left(1);
        self.0[15] = byte;
        self.0 == *mark
    }
}
