//! Reads what QEMU gave this machine to boot from: its firmware, and the items of `fw_cfg`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr;

use super::Told;

const MEMORY: u16 = 0x03;
const CPUS: u16 = 0x05;
const INITRD_SIZE: u16 = 0x0b;
const INITRD: u16 = 0x12;
const COMMAND_LINE_SIZE: u16 = 0x14;
const COMMAND_LINE: u16 = 0x15;
const FILES: u16 = 0x19;

const DMA_PORT: u16 = 0x514;
const READ: u32 = 2;
const SELECT: u32 = 8;
const PAGE: usize = 4096;
/// A request takes the start of the page, and the data the rest.
const REQUEST: usize = 16;

/// The firmware ends at 4 GiB.
pub(super) fn rom(length: usize) -> io::Result<Vec<u8>> {
    let memory = File::open("/dev/mem")?;
    let start = map(
        length,
        libc::PROT_READ,
        libc::MAP_SHARED,
        memory.as_raw_fd(),
        (1 << 32) - length as i64,
    )?;
    // SAFETY: that many bytes are mapped, for good, and nothing writes to a ROM.
    Ok(unsafe { std::slice::from_raw_parts(start, length) }.to_vec())
}

fn map(length: usize, access: i32, flags: i32, file: i32, offset: i64) -> io::Result<*mut u8> {
    // SAFETY: the kernel chooses the address, so no other mapping is replaced.
    match unsafe { libc::mmap(ptr::null_mut(), length, access, flags, file, offset) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        start => Ok(start.cast()),
    }
}

/// The device, read by DMA: a byte at a time through its port would take many seconds.
pub(super) struct Config {
    page: *mut u8,
    physical: u64,
}

impl Config {
    pub(super) fn open() -> io::Result<Self> {
        // SAFETY: this only lets the thread use these ports.
        if unsafe { libc::ioperm(DMA_PORT.into(), 8, 1) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_LOCKED | libc::MAP_POPULATE;
        let page = map(PAGE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)?;
        let mut entry = [0; 8];
        File::open("/proc/self/pagemap")?
            .read_exact_at(&mut entry, (page.addr() / PAGE * 8) as u64)?;
        match (u64::from_ne_bytes(entry) & ((1 << 55) - 1)) * PAGE as u64 {
            0 => Err(io::Error::other("a page has no physical address")),
            physical => Ok(Self { page, physical }),
        }
    }

    pub(super) fn memory(&mut self) -> Told<u64> {
        self.number(MEMORY, 8)
    }

    pub(super) fn cpus(&mut self) -> Told<u32> {
        Ok(self.number(CPUS, 2)?.try_into()?)
    }

    pub(super) fn initrd(&mut self) -> Told<Vec<u8>> {
        let size = self.number(INITRD_SIZE, 4)?;
        self.read(INITRD, size.try_into()?)
    }

    pub(super) fn command_line(&mut self) -> Told<String> {
        let size = self.number(COMMAND_LINE_SIZE, 4)?.saturating_sub(1);
        Ok(String::from_utf8(self.read(COMMAND_LINE, size.try_into()?)?)?)
    }

    pub(super) fn file(&mut self, name: &str) -> Told<Vec<u8>> {
        let count = u32::try_from(self.number(FILES, 4)?)?.swap_bytes() as usize;
        let listing = self.read(FILES, 4 + 64 * count)?;
        let (entries, _) = listing.get(4..).unwrap_or_default().as_chunks::<64>();
        let wanted = format!("{name}\0");
        let entry = entries.iter().find(|entry| entry[8..].starts_with(wanted.as_bytes()));
        let &[a, b, c, d, high, low, ..] = entry.ok_or_else(|| format!("QEMU gives no {name}"))?;
        self.read(u16::from_be_bytes([high, low]), u32::from_be_bytes([a, b, c, d]) as usize)
    }

    fn number(&mut self, item: u16, length: usize) -> Told<u64> {
        Ok(self
            .read(item, length)?
            .into_iter()
            .rfold(0, |number, byte| number << 8 | u64::from(byte)))
    }

    fn read(&mut self, item: u16, length: usize) -> Told<Vec<u8>> {
        let (mut all, mut control) = (Vec::new(), u32::from(item) << 16 | SELECT | READ);
        while let part @ 1.. = (length - all.len()).min(PAGE - REQUEST) {
            let request = u128::from(control) << 96
                | (part as u128) << 64
                | u128::from(self.physical + REQUEST as u64);
            let halves = [(DMA_PORT, self.physical >> 32), (DMA_PORT + 4, self.physical)];
            // SAFETY: the page is ours, and QEMU has written `part` bytes of it, and nothing else,
            // by the time that the second `out` returns.
            let failed = unsafe {
                self.page.cast::<[u8; REQUEST]>().write_volatile(request.to_be_bytes());
                for (port, half) in halves {
                    std::arch::asm!("out dx, eax", in("dx") port, in("eax") (half as u32).to_be());
                }
                all.extend(std::slice::from_raw_parts(self.page.add(REQUEST), part));
                self.page.cast::<u32>().read_volatile() != 0
            };
            if failed {
                return Err(format!("QEMU does not give the firmware's item {item}").into());
            }
            control = READ;
        }
        Ok(all)
    }
}
