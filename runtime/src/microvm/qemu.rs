//! QEMU's `microvm` machine, with its seccomp sandbox on, in namespaces and a read-only root folder
//! of its own. Under root it has its own user too.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream as Socket;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use lazaret_guest_protocol::launch::{Content, Entry};
use lazaret_guest_protocol::machine::OVER_SERIAL;
use lazaret_guest_protocol::warden::Job;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::blueprint::Blueprint;
use super::clock::clock_rate;
use super::memory::{self, MEMORY, MOST_STATE, STATE};
use super::qmp::Qmp;
use super::{Controls, Driver, greeting};
use crate::error::{Context, blocking};
use crate::site::{Charge, Site, find_program};
use crate::tier::Pending;
use crate::{Error, Spec, contents};

pub(super) const INSTALL: &str =
    "Install QEMU 7.2 or later (qemu-system-x86), or name it under [microvm].";
pub(super) const SANDBOX: &str =
    "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// The processors take turns on one thread. With a thread each, QEMU before 8.1 may keep running
/// code that another has since patched, and the kernel, which patches itself at boot, then panics.
pub(super) const EMULATOR: &str = "tcg,thread=single,tb-size=64";
/// Is there if a saved machine waits for its next channel on its second port.
const SECOND_PORT: &str = "second-port";
const LOOK: Duration = Duration::from_millis(2);
const BUFFER: usize = 256 << 10;

pub(super) struct Qemu {
    name: String,
    program: PathBuf,
    emulation: bool,
    shown: Vec<Entry>,
    /// The group that may open `/dev/kvm`.
    kvm_group: Option<u32>,
    /// The memory file that was last restored from, and its sealed copy.
    sealed: Mutex<Option<(Identity, Arc<File>)>>,
}

/// A file's inode, and when it was written.
type Identity = (u64, i64, i64);

impl Qemu {
    pub(super) fn find(spec: &Spec, site: &Site) -> Result<Self, Error> {
        let settings = &spec.microvm;
        let program = find_program("qemu-system-x86_64", settings.program.as_deref(), INSTALL)?;
        let name = name_of(&program)?;
        let kvm = (!settings.emulation).then(super::check_kvm).transpose()?;
        let kvm_group = kvm.as_ref().map(|kvm| group_for("/dev/kvm", kvm)).transpose()?.flatten();
        let mut shown = contents::for_program(&program, spec, site)?;
        shown.extend(kvm.as_ref().map(|_| show("/dev/kvm", Path::new("/dev/kvm"))));
        Ok(Self {
            name,
            program,
            emulation: settings.emulation,
            shown,
            kvm_group,
            sealed: Mutex::default(),
        })
    }

    /// QEMU opens a memory file for writing even to map it privately. So clones get a copy that
    /// nobody can write to, or one that broke out of its guest could change every later one.
    fn sealed(&self, memory: &File) -> io::Result<Arc<File>> {
        let metadata = memory.metadata()?;
        let identity = (metadata.ino(), metadata.mtime(), metadata.mtime_nsec());
        let mut last = self.sealed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, copy)) = last.as_ref().filter(|(of, _)| *of == identity) {
            return Ok(copy.clone());
        }
        let copy = new_memory(metadata.len())?;
        memory::copy(memory, &copy, u64::MAX)?;
        fcntl_add_seals(&copy, SealFlags::WRITE | SealFlags::SEAL)?;
        Ok(last.insert((identity, Arc::new(copy))).1.clone())
    }

    /// Descriptors 3 to 5 are sockets, and 6 is any memory file.
    fn arguments(&self, blueprint: &Blueprint, memory: &str, restoring: bool) -> Vec<String> {
        let (accelerator, cpu, clock) = match self.emulation {
            // Emulated timers are too uneven for the kernel to measure its clock's rate by.
            true => {
                (EMULATOR, "max,la57=off", format!("tsc=reliable tsc_early_khz={}", clock_rate()))
            }
            false => ("kvm", "host", String::new()),
        };
        let size = blueprint.memory;
        let throttle =
            blueprint.io.map(|rate| format!(",throttling.bps-read={rate}")).unwrap_or_default();
        let mut words = format!(
            "-nodefaults -no-user-config -display none -no-reboot -sandbox {SANDBOX} \
             -machine microvm,acpi=on,rtc=on,memory-backend=ram -accel {accelerator} -cpu {cpu} \
             -smp {} -m {size}B -object {memory},id=ram,size={size} -serial stdio \
             -chardev socket,id=qmp,fd=3 -mon chardev=qmp,mode=control \
             -kernel /machine/vmlinux -initrd /machine/initrd -device virtio-serial-device,max_ports=3",
            blueprint.cpus
        );
        for (port, fd) in [(1, 4), (2, 5)] {
            words += &format!(
                " -chardev socket,id=p{port},fd={fd} -device virtserialport,chardev=p{port},nr={port}"
            );
        }
        for disk in ["image", "own"] {
            words += &format!(
                " -drive id={disk},file=/machine/{disk},if=none,format=raw,readonly=on,file.locking=off{throttle} \
                 -device virtio-blk-device,drive={disk}"
            );
        }
        words += if restoring { " -incoming defer" } else { "" };
        let command_line = Blueprint::command_line(&format!("reboot=t {clock}"), OVER_SERIAL);
        words.split(' ').map(String::from).chain(["-append".into(), command_line]).collect()
    }
}

impl Driver for Qemu {
    fn name(&self) -> &str {
        &self.name
    }

    fn program(&self) -> &Path {
        &self.program
    }

    fn no_boundary(&self) -> Option<&'static str> {
        self.emulation.then_some("software emulation")
    }

    fn spawn(
        &self,
        charge: &mut Charge,
        blueprint: &Blueprint,
        from: Option<&Path>,
    ) -> Result<Box<dyn Controls>, Error> {
        let open = || {
            let ((qmp, a), (first, b), (second, c)) =
                (Socket::pair()?, Socket::pair()?, Socket::pair()?);
            let mut given: Vec<OwnedFd> = vec![a.into(), b.into(), c.into()];
            let saved = from.map(|folder| folder.join(MEMORY)).filter(|memory| memory.exists());
            let (backend, file, shared) = match (from, saved) {
                (None, _) => {
                    let memory = Arc::new(new_memory(blueprint.memory)?);
                    (
                        "memory-backend-file,mem-path=/proc/self/fd/6,share=on",
                        Some(memory.clone()),
                        Some(memory),
                    )
                }
                (_, Some(saved)) => {
                    let memory = self.sealed(&File::open(saved)?)?;
                    ("memory-backend-file,mem-path=/proc/self/fd/6,share=off", Some(memory), None)
                }
                (_, None) => ("memory-backend-ram", None, None),
            };
            given
                .extend(file.as_ref().map(|file| file.try_clone()).transpose()?.map(OwnedFd::from));
            let running = Running {
                qmp: Qmp::new(watch(qmp)?).into(),
                ports: [first, second],
                second_is_next: from.is_some_and(|folder| folder.join(SECOND_PORT).exists()).into(),
                state: from
                    .map(|folder| File::open(folder.join(STATE)))
                    .transpose()?
                    .map(|state| (state, file.is_some())),
                shared,
                memory: blueprint.memory,
            };
            io::Result::Ok((running, given, backend))
        };
        let (running, given, backend) = open().trying_to("open a machine's files")?;
        let [image, own] = &blueprint.disks;
        let files = [
            ("vmlinux", &blueprint.kernel),
            ("initrd", &blueprint.initrd),
            ("image", image),
            ("own", own),
        ];
        let files = files.map(|(name, source)| show(&format!("/machine/{name}"), source));
        let job = Job {
            program: self.program.clone(),
            arguments: self.arguments(blueprint, backend, from.is_some()),
            apart: true,
            shown: Some(self.shown.iter().cloned().chain(files).collect()),
            user: charge.id.map(|id| (id, self.kvm_group.into_iter().collect())),
            ..Job::default()
        };
        charge.run(job, None, &given.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        Ok(Box::new(running))
    }
}

struct Running {
    qmp: tokio::sync::Mutex<Qmp>,
    /// A serial port cannot be closed and opened anew without a race, so two take turns.
    ports: [Socket; 2],
    second_is_next: AtomicBool,
    /// What to restore, and whether its memory is in a file apart.
    state: Option<(File, bool)>,
    /// The memory of a machine that booted, which the hub can copy for clones to share. Any other
    /// save has the memory in its state.
    shared: Option<Arc<File>>,
    memory: u64,
}

impl Controls for Running {
    fn start<'a>(&'a self, _: &'a Blueprint) -> Pending<'a, ()> {
        let start = async {
            let mut qmp = self.qmp.lock().await;
            qmp.execute("qmp_capabilities", json!({})).await?;
            let Some((state, apart)) = &self.state else { return Ok(()) };
            let mut stream = prepare_migration(&mut qmp, *apart).await?;
            qmp.execute("migrate-incoming", json!({ "uri": "fd:state" })).await?;
            let state = tokio::fs::File::from_std(state.try_clone()?);
            tokio::io::copy_buf(
                &mut tokio::io::BufReader::with_capacity(BUFFER, state),
                &mut stream,
            )
            .await?;
            drop(stream);
            finish_migration(&mut qmp).await?;
            qmp.execute("cont", json!({})).await.map(drop)
        };
        Box::pin(async { start.await.trying_to("start QEMU's machine") })
    }

    fn dial(&self) -> Pending<'_, UnixStream> {
        let dial = async {
            let [first, second] = &self.ports;
            let port =
                if self.second_is_next.fetch_not(Ordering::Relaxed) { second } else { first };
            let mut stream = watch(port.try_clone()?)?;
            greeting::knock(&mut stream).await.map(|()| stream)
        };
        Box::pin(async { dial.await.trying_to("reach the machine") })
    }

    fn save<'a>(&'a self, folder: &'a Path, for_clones: bool) -> Pending<'a, ()> {
        let shared = self.shared.clone().filter(|_| for_clones);
        let apart = shared.is_some();
        let save = async move {
            let mut qmp = self.qmp.lock().await;
            qmp.execute("stop", json!({})).await?;
            let mut state = tokio::fs::File::from_std(memory::create(&folder.join(STATE))?);
            let stream = prepare_migration(&mut qmp, apart).await?;
            qmp.execute("migrate", json!({ "uri": "fd:state" })).await?;
            let mut stream = tokio::io::BufReader::with_capacity(
                BUFFER,
                stream.take(self.memory * 9 / 8 + MOST_STATE),
            );
            let copied = tokio::io::copy_buf(&mut stream, &mut state).await;
            drop(stream);
            copied.and(finish_migration(&mut qmp).await)?;
            if self.second_is_next.load(Ordering::Relaxed) {
                File::create_new(folder.join(SECOND_PORT))?;
            }
            state.flush().await
        };
        Box::pin(async move {
            save.await.trying_to("save a machine")?;
            let (Some(shared), path) = (shared, folder.join(MEMORY)) else {
                return Ok(());
            };
            blocking("save a machine's memory", move || {
                memory::copy(&shared, &memory::create(&path)?, u64::MAX)
            })
            .await
        })
    }

    fn go_on(&self) -> Pending<'_, ()> {
        Box::pin(async {
            self.qmp
                .lock()
                .await
                .execute("cont", json!({}))
                .await
                .map(drop)
                .trying_to("resume a machine")
        })
    }
}

async fn prepare_migration(qmp: &mut Qmp, memory_apart: bool) -> io::Result<UnixStream> {
    let capabilities = json!([{ "capability": "x-ignore-shared", "state": memory_apart }]);
    qmp.execute("migrate-set-capabilities", json!({ "capabilities": capabilities })).await?;
    qmp.execute("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 })).await?;
    qmp.stream("state").await
}

async fn finish_migration(qmp: &mut Qmp) -> io::Result<()> {
    loop {
        let progress = qmp.execute("query-migrate", json!({})).await?;
        let machine = qmp.execute("query-status", json!({})).await?;
        let status = |of: &Value| of.get("status").and_then(Value::as_str).map(String::from);
        match (status(&progress).as_deref(), status(&machine).as_deref()) {
            (Some("failed" | "cancelled"), _) => return Err(io::Error::other("QEMU gave up")),
            (Some("completed"), Some("paused" | "postmigrate")) => return Ok(()),
            _ => tokio::time::sleep(LOOK).await,
        }
    }
}

/// Such as `QEMU 10.1.2`.
pub(super) fn name_of(program: &Path) -> Result<String, Error> {
    let version = super::version_of(program)?;
    Ok(format!("QEMU {}", version.split(' ').nth(3).unwrap_or("of an unknown version")))
}

/// The group that QEMU must be in to open a device.
pub(super) fn group_for(path: &str, device: &fs::Metadata) -> Result<Option<u32>, Error> {
    let only_roots =
        device.mode() & 0o6 != 0o6 && (device.gid() == 0 || device.mode() & 0o60 != 0o60);
    if rustix::process::geteuid().is_root() && only_roots {
        return Err(Error::Blocked {
            cause: format!("only root may open {path}, and QEMU runs as another user"),
            fix: format!("Give it to a group: chgrp kvm {path} && chmod 660 {path}"),
        });
    }
    Ok(Some(device.gid()).filter(|group| *group != 0))
}

pub(super) fn show(path: &str, source: &Path) -> Entry {
    Entry { path: path.into(), content: Content::Host { source: source.into(), optional: false } }
}

pub(super) fn watch(socket: Socket) -> io::Result<UnixStream> {
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

fn new_memory(bytes: u64) -> io::Result<File> {
    let memory =
        File::from(memfd_create("machine", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    memory.set_len(bytes)?;
    fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(memory)
}
