//! A virtual processor's model, and the state in which QEMU and KVM start it.

use std::str::FromStr;

use crate::Error;
use crate::bytes::{PAGE, put};

/// A virtual processor's model. It is measured because a processor starts with its signature in RDX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vcpu(u32);

impl Vcpu {
    /// From family, model and stepping, as CPUID leaf 1 gives them in EAX.
    pub const fn from_signature(signature: u32) -> Self {
        Self(signature)
    }

    /// The save area (VMSA) of a processor that starts in real mode at `start`.
    pub(super) fn state(self, start: u32) -> [u8; PAGE] {
        let segments: [(u16, u16, u32); 10] = [
            (0, 0x93, 0),                        // ES
            (0xf000, 0x9b, start & 0xffff_0000), // CS
            (0, 0x93, 0),                        // SS
            (0, 0x93, 0),                        // DS
            (0, 0x93, 0),                        // FS
            (0, 0x93, 0),                        // GS
            (0, 0, 0),                           // GDTR
            (0, 0x82, 0),                        // LDTR
            (0, 0, 0),                           // IDTR
            (0, 0x8b, 0),                        // TR
        ];
        let registers: [(usize, u64); 13] = [
            (0x0d0, 0x1000),                  // EFER: SVME
            (0x148, 0x40),                    // CR4: MCE
            (0x158, 0x10),                    // CR0: ET
            (0x160, 0x400),                   // DR7
            (0x168, 0xffff_0ff0),             // DR6
            (0x170, 0x2),                     // RFLAGS
            (0x178, (start & 0xffff).into()), // RIP
            (0x268, 0x0007_0406_0007_0406),   // PAT
            (0x310, self.0.into()),           // RDX
            (0x3b0, 0x1),                     // SEV_FEATURES: SNP
            (0x3e8, 0x1),                     // XCR0
            (0x408, 0x1f80),                  // MXCSR
            (0x410, 0x37f),                   // x87 control word
        ];
        let mut page = [0; PAGE];
        for (at, (selector, attributes, base)) in (0..).step_by(16).zip(segments) {
            put(&mut page, at, &selector.to_le_bytes());
            put(&mut page, at + 2, &attributes.to_le_bytes());
            put(&mut page, at + 4, &0xffff_u32.to_le_bytes());
            put(&mut page, at + 8, &base.to_le_bytes());
        }
        for (at, value) in registers {
            put(&mut page, at, &value.to_le_bytes());
        }
        page
    }
}

impl FromStr for Vcpu {
    type Err = Error;

    /// From a name that QEMU's `-cpu` takes. The versions of a model share its signature.
    fn from_str(name: &str) -> Result<Self, Error> {
        let model = match name.rsplit_once("-v") {
            Some((model, version)) if version.parse::<u8>().is_ok() => model,
            _ => name,
        };
        match model {
            "EPYC" | "EPYC-IBPB" => Ok(Self(0x0080_0f12)),
            "EPYC-Rome" => Ok(Self(0x0083_0f10)),
            "EPYC-Milan" => Ok(Self(0x00a0_0f11)),
            "EPYC-Genoa" => Ok(Self(0x00a1_0f10)),
            "EPYC-Turin" => Ok(Self(0x00b0_0f00)),
            _ => Err(Error::UnknownVcpu(name.to_owned())),
        }
    }
}
