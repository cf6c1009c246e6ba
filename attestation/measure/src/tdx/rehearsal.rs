//! Reads the ACPI tables of a launch to come from a plain, emulated VM of the same shape.
//!
//! QEMU builds them when they are first read, from where the firmware has put the PCI devices. So
//! the firmware runs until it has them, and then they are read again through QEMU's test protocol.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::Acpi;
use crate::Error;
use crate::bytes::array;

const POLL: Duration = Duration::from_millis(10);
/// The chipset's routing of PCI interrupts, in the configuration space as OVMF maps it. OVMF sets
/// it to lines 10 and 11 after it has fetched the tables, and before it boots anything.
const ROUTING: u64 = 0xe000_0000 + (0x1f << 15) + 0x60;
const ROUTED: &str = "0x0a0a0b0b";

/// Guest memory that fw_cfg's request and its answer may overwrite, once the guest is stopped.
const REQUEST: u32 = 0x10_0000;
const ANSWER: u64 = 0x10_1000;
const LARGEST_FILE: u32 = 4 << 20;
const DIRECTORY: u16 = 0x19;
const DIRECTORY_ENTRY: usize = 64;
const LONGEST_DIRECTORY: u32 = 64 << 10;

impl Acpi {
    /// Runs `qemu` with `arguments` until the firmware has its tables, and at most for `deadline`.
    ///
    /// The arguments are those of the launch, with the same firmware, memory, processors and devices
    /// but no `tdx-guest` object. They need no kernel. What TDX and its processors imply must be
    /// spelled out: `-machine q35,smm=off,pic=off -accel tcg -cpu max,vendor=GenuineIntel,phys-bits=46`.
    pub fn rehearse(qemu: &Path, arguments: &[String], deadline: Duration) -> Result<Acpi, Error> {
        let clock = Clock { start: Instant::now(), deadline };
        let failed = |cause, said| Error::Rehearsal { qemu: qemu.to_owned(), cause, said };
        let folder = tempfile::tempdir().map_err(|cause| failed(cause, String::new()))?;
        run(qemu, arguments, folder.path(), clock).map_err(|cause| {
            let mut said = Vec::new();
            let errors = File::open(folder.path().join("errors"));
            let _ = errors.and_then(|file| file.take(2000).read_to_end(&mut said));
            failed(cause, String::from_utf8_lossy(&said).trim().to_owned())
        })
    }
}

fn run(qemu: &Path, arguments: &[String], folder: &Path, clock: Clock) -> io::Result<Acpi> {
    let mut command = Command::new(qemu);
    command.args(arguments).args(["-qtest-log", "none"]);
    let mut listen = |name: &str| {
        let path = folder.join(name);
        command.arg(format!("-{name}"));
        command.arg(format!("unix:{}", path.to_string_lossy().replace(',', ",,")));
        UnixListener::bind(path)
    };
    let (monitor, test) = (listen("qmp")?, listen("qtest")?);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    let mut qemu = Running(command.stderr(File::create(folder.join("errors"))?).spawn()?);
    let (mut monitor, mut test) = (qemu.accept(&monitor, clock)?, qemu.accept(&test, clock)?);

    monitor.execute("qmp_capabilities")?;
    while test.ask(&format!("read {ROUTING:#x} 4"))? != ROUTED {
        std::thread::sleep(POLL);
    }
    monitor.execute("stop")?;
    let directory = test.item(DIRECTORY, LONGEST_DIRECTORY)?;
    let mut file = |name: &str| {
        let missing = || io::Error::other(format!("it offers no {name} of a usual size"));
        let (key, size) = find(&directory, name).ok_or_else(missing)?;
        test.item(key, size)
    };
    Ok(Acpi {
        loader: file("etc/table-loader")?,
        rsdp: file("etc/acpi/rsdp")?,
        tables: file("etc/acpi/tables")?,
    })
}

/// The key and the size of a file in fw_cfg's directory.
fn find(directory: &[u8], name: &str) -> Option<(u16, u32)> {
    let entry = directory.get(4..)?.chunks(DIRECTORY_ENTRY).find(|entry| {
        entry.get(8..).and_then(|text| text.split(|byte| *byte == 0).next())
            == Some(name.as_bytes())
    })?;
    let (size, key) = (u32::from_be_bytes(array(entry, 0)?), u16::from_be_bytes(array(entry, 4)?));
    (1..=LARGEST_FILE).contains(&size).then_some((key, size))
}

#[derive(Clone, Copy)]
struct Clock {
    start: Instant,
    deadline: Duration,
}

impl Clock {
    fn left(self) -> io::Result<Duration> {
        let left = self.deadline.saturating_sub(self.start.elapsed());
        if left.is_zero() { Err(self.late()) } else { Ok(left) }
    }

    fn late(self) -> io::Error {
        let why = format!("the firmware had not fetched them after {:?}", self.deadline);
        io::Error::new(io::ErrorKind::TimedOut, why)
    }
}

struct Running(Child);

impl Running {
    fn accept(&mut self, listener: &UnixListener, clock: Clock) -> io::Result<Channel> {
        listener.set_nonblocking(true)?;
        loop {
            match listener.accept() {
                Ok((stream, _)) => {
                    stream.set_nonblocking(false)?;
                    return Ok(Channel { stream: BufReader::new(stream), clock });
                }
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(cause),
                Err(_) => {}
            }
            if let Some(status) = self.0.try_wait()? {
                return Err(io::Error::other(format!("it ended with {status}")));
            }
            std::thread::sleep(clock.left()?.min(POLL));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Both protocols answer a line with a line.
struct Channel {
    stream: BufReader<UnixStream>,
    clock: Clock,
}

impl Channel {
    fn line(&mut self) -> io::Result<String> {
        self.stream.get_ref().set_read_timeout(Some(self.clock.left()?))?;
        let mut line = String::new();
        match (&mut self.stream).take(3 * u64::from(LARGEST_FILE)).read_line(&mut line) {
            Ok(0) => Err(io::Error::other("it ended early")),
            Ok(_) => Ok(line),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Err(self.clock.late()),
            Err(cause) => Err(cause),
        }
    }

    fn send(&mut self, line: &str) -> io::Result<()> {
        self.stream.get_mut().write_all(format!("{line}\n").as_bytes())
    }

    /// A command of QMP, which may send a greeting or events before its answer.
    fn execute(&mut self, command: &str) -> io::Result<()> {
        self.send(&format!(r#"{{"execute":"{command}"}}"#))?;
        while !self.line()?.starts_with(r#"{"return""#) {}
        Ok(())
    }

    /// A command of qtest.
    fn ask(&mut self, command: &str) -> io::Result<String> {
        self.send(command)?;
        let line = self.line()?;
        let answer = line.strip_prefix("OK").map(|answer| answer.trim().to_owned());
        answer.ok_or_else(|| io::Error::other(format!("it refused {command:?}")))
    }

    /// Has fw_cfg copy an item into the guest's memory, padded with zeros, and reads it from there.
    fn item(&mut self, key: u16, size: u32) -> io::Result<Vec<u8>> {
        const SELECT_AND_READ: u16 = 0x0a;
        let request = format!("{key:04x}{SELECT_AND_READ:04x}{size:08x}{ANSWER:016x}");
        self.ask(&format!("write {REQUEST:#x} 16 0x{request}"))?;
        self.ask("outl 0x514 0")?;
        self.ask(&format!("outl 0x518 {:#x}", REQUEST.swap_bytes()))?;
        if self.ask(&format!("read {REQUEST:#x} 4"))? != "0x00000000" {
            return Err(io::Error::other("its fw_cfg device did not answer"));
        }
        let answer = self.ask(&format!("read {ANSWER:#x} {size}"))?;
        hex::decode(answer.trim_start_matches("0x")).map_err(io::Error::other)
    }
}
