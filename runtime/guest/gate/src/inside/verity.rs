//! Puts the disks under dm-verity, as `/dev/dm-0` and `/dev/dm-1`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::AsRawFd;

use lazaret_gate::Disk;

use super::Told;

const DISKS: [(&str, &str); 2] = [("image", "/dev/vda"), ("own", "/dev/vdb")];
const TREES: &str = "/dev/vdc";

const CREATE: u8 = 3;
const RESUME: u8 = 6;
const LOAD: u8 = 9;
const READ_ONLY: u32 = 1;
/// The lengths of `struct dm_ioctl` and of `struct dm_target_spec`.
const HEADER: usize = 312;
const TARGET: usize = 40;

/// A disk that is wrong from the start is an error that the hub can be told. From then on the host
/// could only have changed it under a running task, so the kernel stops the machine.
pub(super) fn open(disks: &[Disk; 2]) -> Told<()> {
    let control = File::options().read(true).write(true).open("/dev/mapper/control")?;
    for (number, ((name, device), Disk { blocks, tree, root })) in
        DISKS.iter().zip(disks).enumerate()
    {
        let root = hex::encode(root);
        let table = format!("1 {device} {TREES} 4096 4096 {blocks} {tree} sha256 {root} -");
        let activate = |table: &str| {
            ask(&control, LOAD, name, Some((blocks * 8, table)))?;
            ask(&control, RESUME, name, None)
        };
        let check = || {
            ask(&control, CREATE, name, None)?;
            activate(&table)?;
            let whole = File::open(format!("/dev/dm-{number}"))?;
            if io::copy(&mut BufReader::with_capacity(1 << 20, whole), &mut io::sink())?
                != blocks * 4096
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            activate(&format!("{table} 1 panic_on_corruption"))
        };
        check().map_err(|error| {
            format!("the disk `{name}` is not the one that was measured ({error})")
        })?;
    }
    Ok(())
}

/// One request to the device mapper, with a target's sectors and table if it takes one.
fn ask(control: &File, request: u8, name: &str, target: Option<(u64, &str)>) -> io::Result<()> {
    let padded = |text: &str, length: usize| {
        let mut bytes = text.as_bytes().to_vec();
        bytes.resize(length, 0);
        bytes
    };
    let table = target.map(|(_, table)| padded(table, (table.len() + 1).next_multiple_of(8)));
    let size = HEADER + table.as_ref().map_or(0, |table| TARGET + table.len());
    // The version, the size, where targets start, how many, the open count and the flags.
    let fields = [4, 0, 0, size as u32, HEADER as u32, u32::from(target.is_some()), 0, READ_ONLY];
    let mut bytes: Vec<u8> = fields.into_iter().flat_map(u32::to_ne_bytes).collect();
    bytes.resize(48, 0);
    bytes.extend(padded(name, HEADER - 48));
    if let Some(((sectors, _), table)) = target.zip(table) {
        bytes.extend([0, sectors, 0].into_iter().flat_map(u64::to_ne_bytes));
        bytes.extend(padded("verity", 16).into_iter().chain(table));
    }
    let code = 0xc000_fd00 | (HEADER as libc::Ioctl) << 16 | libc::Ioctl::from(request);
    // SAFETY: the kernel reads and writes no more than `size` bytes, which is the buffer's length.
    match unsafe { libc::ioctl(control.as_raw_fd(), code, bytes.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
