//! The gate's parameters on the kernel's command line, where the launch measures them.

use std::fmt;

use crate::Platform;

/// A disk under dm-verity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    /// Its length, in blocks of 4096 bytes.
    pub blocks: u64,
    /// The block of the third disk at which its hash tree starts.
    pub tree: u64,
    /// The tree's root.
    pub root: [u8; 32],
}

/// What a gate is to verify and prove.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Orders {
    /// Whose report to give.
    pub platform: Platform,
    /// To simulate that platform, the length of the firmware.
    pub simulated: Option<usize>,
    /// How many GPUs must give evidence.
    pub gpus: u8,
    /// The image, and then what is the agent's own.
    pub disks: [Disk; 2],
}

impl fmt::Display for Orders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lazaret.platform={} lazaret.gpus={}", self.platform.as_str(), self.gpus)?;
        for (name, Disk { blocks, tree, root }) in ["image", "own"].into_iter().zip(&self.disks) {
            write!(f, " lazaret.{name}={blocks}:{tree}:{}", hex::encode(root))?;
        }
        self.simulated.map_or(Ok(()), |length| write!(f, " lazaret.simulated={length}"))
    }
}

impl Orders {
    /// Finds them in a whole command line.
    pub fn read(command_line: &str) -> Option<Self> {
        let value = |name: &str| {
            let mut words = command_line.split_whitespace();
            words.find_map(|word| {
                word.strip_prefix("lazaret.")?.strip_prefix(name)?.strip_prefix('=')
            })
        };
        let disk = |name| {
            let (blocks, rest) = value(name)?.split_once(':')?;
            let (tree, root) = rest.split_once(':')?;
            let root = hex::FromHex::from_hex(root).ok()?;
            Some(Disk { blocks: blocks.parse().ok()?, tree: tree.parse().ok()?, root })
        };
        let platform = value("platform")?;
        Some(Self {
            platform: [Platform::Snp, Platform::Tdx]
                .into_iter()
                .find(|p| p.as_str() == platform)?,
            simulated: value("simulated").map(str::parse).transpose().ok()?,
            gpus: value("gpus")?.parse().ok()?,
            disks: [disk("image")?, disk("own")?],
        })
    }
}
