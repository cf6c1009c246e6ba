//! The crate's only unsafe code: `SNP_GET_EXT_REPORT`, as `linux/sev-guest.h` defines it.

#![allow(unsafe_code, reason = "the driver has no other interface than an ioctl")]

use std::{fs::File, io};

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

const GET_EXT_REPORT: Opcode = opcode::read_write::<Call>(b'S', 2);

/// `snp_guest_request_ioctl`.
#[repr(C)]
struct Call {
    message_version: u8,
    request: u64,
    response: u64,
    errors: u64,
}

/// `snp_ext_report_req`.
#[repr(C)]
struct Request {
    report_data: [u8; 64],
    vmpl: u32,
    reserved: [u8; 28],
    table: u64,
    table_length: u32,
}

const _: () = assert!(size_of::<Call>() == 32 && size_of::<Request>() == 112);

/// Returns the firmware's response and the host's certificate table.
pub(super) fn extended_report(
    device: &File,
    report_data: &[u8; 64],
    vmpl: u32,
) -> io::Result<(Vec<u8>, Vec<u8>)> {
    // The size of `snp_report_resp`, and the largest table that the driver takes.
    const RESPONSE: usize = 4000;
    const TABLE: u32 = 16 << 10;
    let (mut response, mut table) = (vec![0_u8; RESPONSE], vec![0_u8; TABLE as usize]);
    let mut request = Request {
        report_data: *report_data,
        vmpl,
        reserved: [0; 28],
        table: table.as_mut_ptr().expose_provenance() as u64,
        table_length: TABLE,
    };
    let mut call = Call {
        message_version: 1,
        request: (&raw mut request).expose_provenance() as u64,
        response: response.as_mut_ptr().expose_provenance() as u64,
        errors: 0,
    };
    // SAFETY: `Call` is this opcode's argument. The addresses in it lead to buffers of the sizes
    // that the driver writes, which outlive the call and for which any bytes are valid.
    let done = unsafe { ioctl(device, Updater::<GET_EXT_REPORT, Call>::new(&mut call)) };
    done.map(|()| (response, table)).map_err(|errno| {
        let cause = io::Error::from(errno);
        io::Error::new(cause.kind(), format!("{cause}; host and firmware say {:#x}", call.errors))
    })
}
