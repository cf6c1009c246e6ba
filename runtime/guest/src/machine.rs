//! A virtual machine's first process. It mounts the disks and makes one sandbox, just as the
//! `process` tier would, so the agent has a second boundary to cross before the hypervisor's.
//!
//! From then on it only takes each new channel, sets the clock and the entropy, and hands it on.
#![allow(unsafe_code)]

mod door;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use lazaret_guest_protocol::launch::{Cgroups, Launched};
use lazaret_guest_protocol::machine::{AGENT, GATE, Greeting, IMAGE, Inner, SANDBOX};
use lazaret_guest_protocol::{Failure, Step, descriptors, frame};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::system::RebootCommand;
use rustix::time::{ClockId, Timespec};

pub(crate) use self::door::Door;
use crate::driver;
use crate::failure::During;
use crate::init::{self, Footing};
use crate::launch::{self, Release, Side};
use crate::meter::Counters;

const PAUSE: Duration = Duration::from_millis(5);
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

pub(crate) fn run(live: fn() -> io::Result<()>) -> io::Result<()> {
    if !rustix::process::getpid().is_init() {
        return Err(io::Error::other("this is not a machine's first process"));
    }
    if let Err(error) = live() {
        // To exit would bury this under the kernel's report of a panic.
        eprintln!("lazaret-guest: {error}");
        std::thread::sleep(20 * PAUSE);
        let _ = rustix::system::reboot(RebootCommand::Restart);
    }
    Ok(())
}

pub(crate) fn live(open_door: fn() -> io::Result<Door>) -> io::Result<()> {
    boot().map_err(|failure| io::Error::other(failure.detail))?;
    let mut door = open_door()?;
    let (channels, for_guest) = UnixStream::pair()?;
    let mut for_guest = Some(for_guest);
    loop {
        let Ok((channel, mut greeting)) = door.next() else { continue };
        let woken = wake(&greeting);
        let (Some(inner), Ok(())) = (&mut greeting.sandbox, &woken) else {
            if frame::write_blocking(&channel, &woken).is_ok() && woken.is_ok() {
                descriptors::send(&channels, &[channel.as_fd()])?;
            }
            continue;
        };
        let counters = match furnish(inner, ["/dev/vda", "/dev/vdb"]) {
            Ok(counters) => Some(counters),
            Err(failure) => {
                frame::write_blocking(&channel, &Err::<(), _>(failure))?;
                continue;
            }
        };
        let footing = Footing { channels: for_guest.take(), counters, ..Footing::default() };
        match launch::split(&inner.plan, 0)? {
            Side::Inside(root) => {
                drop((door, channels));
                return init::live(channel.into(), root, footing);
            }
            Side::Outside(launched, release) => announce(&channel, launched, release)?,
        }
    }
}

/// A confidential VM has one channel in its life. The gate holds the port and the key, in a process
/// of its own, so neither is ever in the memory that the sandbox is forked from.
pub(crate) fn live_behind_gate() -> io::Result<()> {
    let mut inner: Inner = frame::read_blocking(File::open(Path::new("/").join(SANDBOX))?)?;
    let gate = File::open(Path::new("/").join(GATE))?;
    boot().map_err(|failure| io::Error::other(failure.detail))?;
    let door = Door::serial()?;
    let port = loop {
        if let Ok(port) = door.knocked() {
            break port;
        }
    };
    let (channel, theirs) = UnixStream::pair()?;
    Command::new(format!("/proc/self/fd/{}", gate.as_raw_fd()))
        .env("PATH", driver::PATH)
        .stdin(OwnedFd::from(theirs))
        .stdout(port)
        .spawn()?;
    drop(gate);

    frame::read_blocking::<()>(&channel)?;
    let furnished = furnish(&mut inner, ["/dev/dm-0", "/dev/dm-1"]);
    frame::write_blocking(&channel, &furnished.as_ref().map(drop))?;
    let greeting = frame::read_blocking(&channel)?;
    match wake(&greeting).and(furnished) {
        Err(failure) => frame::write_blocking(&channel, &Err::<(), _>(failure))?,
        Ok(counters) => match launch::split(&inner.plan, 0)? {
            Side::Inside(root) => {
                let (counters, sealed) = (Some(counters), inner.sealed);
                return init::live(
                    channel.into(),
                    root,
                    Footing { counters, sealed, ..Footing::default() },
                );
            }
            Side::Outside(launched, release) => announce(&channel, launched, release)?,
        },
    }
    stop_with_the_guest();
    loop {
        std::thread::park();
    }
}

fn announce(channel: impl Write, launched: Launched, release: Option<Release>) -> io::Result<()> {
    frame::write_blocking(channel, &launched.failure.map_or(Ok(()), Err))?;
    release.map_or(Ok(()), |release| {
        stop_with_the_guest();
        release.give()
    })
}

/// Loads the drivers, and leaves the initial root, from which no sandbox can pivot.
fn boot() -> Result<(), Failure> {
    let modules = fs::read_dir("/modules").into_iter().flatten().flatten();
    let mut modules: Vec<_> = modules.map(|entry| entry.path()).collect();
    modules.sort();
    for module in modules {
        let load = |file| match rustix::system::finit_module(file, c"", 0) {
            // Such as one TEE's driver in another.
            Err(Errno::NODEV) => Ok(()),
            loaded => Ok(loaded?),
        };
        (File::open(&module).and_then(load).and_then(|()| fs::remove_file(&module)))
            .during(Step::Machine, format_args!("load {}", module.display()))?;
    }
    let change_root = || {
        mount("root", "/new", "tmpfs", MountFlags::empty())?;
        std::env::set_current_dir("/new")?;
        mount::mount_move(".", "/")?;
        rustix::process::chroot(".")?;
        fs::create_dir("/usr")?;
        mount("dev", "/dev", "devtmpfs", MountFlags::empty())?;
        mount("proc", "/proc", "proc", MountFlags::empty())?;
        mount("sys", "/sys", "sysfs", MountFlags::empty())?;
        mount("cgroup", "/cgroup", "cgroup2", MountFlags::empty())?;
        Ok::<_, io::Error>(rustix::thread::set_name(c"lazaret-guest")?)
    };
    change_root().during(Step::Machine, "mount the machine's own folders")
}

fn mount(source: &str, place: &str, kind: &str, flags: MountFlags) -> io::Result<()> {
    fs::create_dir_all(place)?;
    Ok(mount::mount(source, place, kind, flags, None)?)
}

/// Mounts the disks, brings up any devices, and makes the sandbox's cgroup.
fn furnish(inner: &mut Inner, disks: [&str; 2]) -> Result<Counters, Failure> {
    let Inner { plan, memory, processes, driver, .. } = inner;
    for (disk, place) in disks.into_iter().zip([IMAGE, AGENT]) {
        mount(disk, place, "squashfs", MountFlags::RDONLY)
            .during(Step::Machine, format_args!("mount {disk}"))?;
    }
    if let Some(driver) = driver {
        driver::load(driver, plan).during(Step::Machine, "load the GPU's driver")?;
    }
    let limit = || {
        let Cgroups::V2(cgroup) = &plan.cgroups else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        fs::write(cgroup.with_file_name("cgroup.subtree_control"), "+memory +pids")?;
        fs::create_dir(cgroup)?;
        fs::write(cgroup.join("memory.max"), memory.to_string())?;
        fs::write(cgroup.join("pids.max"), processes.to_string())?;
        io::Result::Ok(Counters {
            memory_events: File::open(cgroup.join("memory.events"))?,
            process_events: File::open(cgroup.join("pids.events"))?,
        })
    };
    limit().during(Step::Cgroup, "make the cgroup in the machine")
}

fn wake(Greeting { time, entropy, .. }: &Greeting) -> Result<(), Failure> {
    let now =
        Timespec { tv_sec: time.as_secs().cast_signed(), tv_nsec: time.subsec_nanos().into() };
    rustix::time::clock_settime(ClockId::Realtime, now).during(Step::Machine, "set the clock")?;
    let reseed = || {
        let random = File::open("/dev/urandom")?;
        // `struct rand_pool_info`: the bits to credit, the length, and the bytes.
        let pool = [&256_i32.to_ne_bytes()[..], &32_i32.to_ne_bytes(), entropy].concat();
        // SAFETY: the first call reads as many bytes as `pool` states, and the second reads none.
        let failed = unsafe {
            libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, pool.as_ptr()) < 0
                || libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) < 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    reseed().during(Step::Machine, "reseed the kernel's generator")
}

/// The end of the machine is how the host learns of the guest's, on a port that never closes.
fn stop_with_the_guest() {
    extern "C" fn stop(_: libc::c_int) {
        let _ = rustix::system::reboot(RebootCommand::Restart);
    }
    // SAFETY: the handler makes one system call, and touches no memory.
    unsafe { libc::signal(libc::SIGCHLD, stop as *const () as libc::sighandler_t) };
}
