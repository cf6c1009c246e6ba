//! Firecracker, under its jailer: a user, a root folder and a seccomp filter of its own.
//!
//! Firecracker owns its jail until its sockets are made, and from then on only two files to save to.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use lazaret_guest_protocol::machine::{OVER_VSOCK, VSOCK_PORT};
use lazaret_guest_protocol::warden::Job;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::blueprint::{Blueprint, share};
use super::memory::{self, MEMORY, MOST_STATE, STATE};
use super::{Controls, Driver, filters, greeting};
use crate::error::{Context, blocking};
use crate::outcome::printable;
use crate::site::{Charge, Site, find_program};
use crate::tier::Pending;
use crate::{Error, Microvm};

const OLDEST: (u32, u32) = (1, 16);
const INSTALL: &str = "Install `firecracker` and `jailer` 1.16 or later from Firecracker's releases, \
    or name them under [microvm].\nTo use QEMU instead, set hypervisor = \"qemu\" there.";
const API: &str = "api.sock";
const VSOCK: &str = "vsock.sock";
const DISKS: [&str; 2] = ["image", "own"];
const JAIL_ID: &str = "vm";
const FIRST_RETRY: Duration = Duration::from_micros(500);
const SLOWEST_RETRY: Duration = Duration::from_millis(20);
/// A connection that was opened just as the machine woke can be lost without a word.
const KNOCK_DEADLINE: Duration = Duration::from_secs(3);
const LONGEST_ANSWER: usize = 16 << 10;

pub(super) struct Firecracker {
    name: String,
    program: PathBuf,
    jailer: PathBuf,
    seccomp: bool,
}

impl Firecracker {
    pub(super) fn find(settings: &Microvm, site: &Site) -> Result<Self, Error> {
        let blocked =
            |cause: &str, fix: &str| Err(Error::Blocked { cause: cause.into(), fix: fix.into() });
        if settings.emulation {
            return Err(Error::invalid(
                "Firecracker cannot emulate a processor",
                "Set hypervisor = \"qemu\", or remove `emulation`.",
            ));
        }
        let program = find_program("firecracker", settings.program.as_deref(), INSTALL)?;
        let jailer = find_program("jailer", settings.jailer.as_deref(), INSTALL)?;
        let name = super::version_of(&program)?;
        let mut numbers =
            name.trim_start_matches("Firecracker v").split('.').map_while(|n| n.parse().ok());
        if numbers.next().zip(numbers.next()) < Some(OLDEST) {
            return blocked(
                &format!("{} is `{name}`, which is too old", program.display()),
                INSTALL,
            );
        }
        if !rustix::process::geteuid().is_root() {
            let fix = "Run the hub as root, or set hypervisor = \"qemu\" under [microvm].";
            return blocked("Firecracker's jailer needs root", fix);
        }
        if site.cgroup.folders().is_empty() {
            let fix = "Start the hub in a delegated cgroup: in a service, set Delegate=yes.";
            return blocked("the hub has no cgroup to put Firecracker in", fix);
        }
        let closed = rustix::fs::StatVfsMountFlags::NODEV | rustix::fs::StatVfsMountFlags::NOEXEC;
        if rustix::fs::statvfs(&site.folder).is_ok_and(|disk| disk.f_flag.intersects(closed)) {
            let cause = format!("{} is mounted nodev or noexec", site.state_dir.display());
            return blocked(&cause, "Firecracker's jails are made there: move the hub's folder.");
        }
        if settings.seccomp {
            filters::check_built_in(&program)?;
        }
        super::check_kvm()?;
        Ok(Self { name, program, jailer, seccomp: settings.seccomp })
    }
}

impl Driver for Firecracker {
    fn name(&self) -> &str {
        &self.name
    }

    fn program(&self) -> &Path {
        &self.program
    }

    fn no_boundary(&self) -> Option<&'static str> {
        (!self.seccomp).then_some("no seccomp filter")
    }

    fn spawn(
        &self,
        charge: &mut Charge,
        blueprint: &Blueprint,
        from: Option<&Path>,
    ) -> Result<Box<dyn Controls>, Error> {
        let jail = charge
            .folder
            .join(self.program.file_name().unwrap_or_default())
            .join(JAIL_ID)
            .join("root");
        let [image, own] = blueprint.disks.clone();
        let needed = match from {
            None => [("vmlinux", blueprint.kernel.clone()), ("initrd", blueprint.initrd.clone())],
            Some(folder) => [MEMORY, STATE].map(|name| (name, folder.join(name))),
        };
        fs::create_dir_all(&jail).trying_to("make a jail")?;
        for (name, file) in DISKS.into_iter().zip([image, own]).chain(needed) {
            share(&file, &jail.join(name))
                .trying_to(format_args!("give Firecracker {}", file.display()))?;
        }

        let user =
            charge.id.ok_or_else(|| Error::Launch("there is no user for Firecracker".into()))?;
        for name in [STATE, MEMORY] {
            let made = File::create_new(jail.join(format!("new.{name}")));
            made.and_then(|file| fchown(file, Some(user), None)).trying_to("make a jail")?;
        }
        let (user, largest) =
            (user.to_string(), format!("fsize={}", blueprint.memory + MOST_STATE));
        let (program, base) = (self.program.to_string_lossy(), charge.folder.to_string_lossy());
        let arguments = [
            ["--id", JAIL_ID].as_slice(),
            &["--exec-file", &program, "--chroot-base-dir", &base],
            &["--uid", &user, "--gid", &user, "--resource-limit", &largest],
            &["--", "--api-sock", API, "--level", "Warn"],
        ];
        let arguments = arguments.concat().into_iter().map(String::from).collect();
        charge.run(
            Job { program: self.jailer.clone(), arguments, apart: true, ..Job::default() },
            None,
            &[],
        )?;
        Ok(Box::new(Jailed {
            jail,
            filtered: charge.pid.filter(|_| self.seccomp),
            restoring: from.is_some(),
            memory: blueprint.memory,
        }))
    }
}

struct Jailed {
    jail: PathBuf,
    /// The process that must prove to have a seccomp filter.
    filtered: Option<i32>,
    restoring: bool,
    memory: u64,
}

impl Controls for Jailed {
    fn start<'a>(&'a self, blueprint: &'a Blueprint) -> Pending<'a, ()> {
        Box::pin(async move {
            let mut pause = FIRST_RETRY;
            while self.call(Method::GET, "/version", &Value::Null).await.is_err() {
                sleep(pause).await;
                pause = SLOWEST_RETRY.min(pause * 5 / 4);
            }
            self.filtered.map_or(Ok(()), filters::check_installed)?;
            let calls = if self.restoring { restoring() } else { booting(blueprint) };
            for (path, body) in calls {
                self.call(Method::PUT, &path, &body).await?;
            }
            // No code of the agent's runs before the greeting.
            take_back(&self.jail).trying_to("close Firecracker's jail")
        })
    }

    fn dial(&self) -> Pending<'_, UnixStream> {
        let dial = async || {
            let mut stream = self.connect(VSOCK).await?;
            stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
            // Its answer is `OK` and a number, or else it hangs up. The knock skips the rest.
            stream.read_u8().await?;
            greeting::knock(&mut stream).await.map(|()| stream)
        };
        Box::pin(async move {
            let mut pause = FIRST_RETRY;
            loop {
                if let Ok(Ok(stream)) = timeout(KNOCK_DEADLINE, dial()).await {
                    return Ok(stream);
                }
                sleep(pause).await;
                pause = SLOWEST_RETRY.min(pause * 2);
            }
        })
    }

    fn save<'a>(&'a self, folder: &'a Path, _: bool) -> Pending<'a, ()> {
        Box::pin(async move {
            self.call(Method::PATCH, "/vm", &json!({ "state": "Paused" })).await?;
            let files = json!({ "snapshot_path": "new.state", "mem_file_path": "new.memory" });
            let created = self.call(Method::PUT, "/snapshot/create", &files).await;
            let (jail, folder, most) = (self.jail.clone(), folder.to_owned(), self.memory);
            let take = move || {
                let taken = [(STATE, MOST_STATE), (MEMORY, most)].map(|(name, most)| {
                    let new = jail.join(format!("new.{name}"));
                    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
                    let file =
                        File::options().read(true).write(true).custom_flags(flags).open(new)?;
                    let copied = memory::create(&folder.join(name))
                        .and_then(|copy| memory::copy(&file, &copy, most));
                    file.set_len(0).and(copied)
                });
                taken.into_iter().collect()
            };
            created.and(blocking("keep a machine's snapshot", take).await)
        })
    }

    fn go_on(&self) -> Pending<'_, ()> {
        Box::pin(async { self.call(Method::PATCH, "/vm", &json!({ "state": "Resumed" })).await })
    }
}

impl Jailed {
    /// By descriptor, since the path may be too long for a socket's address, or be a link.
    async fn connect(&self, socket: &str) -> io::Result<UnixStream> {
        let flags = libc::O_PATH | libc::O_NOFOLLOW;
        let socket = File::options().read(true).custom_flags(flags).open(self.jail.join(socket))?;
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }

    async fn call(&self, method: Method, path: &str, body: &Value) -> Result<(), Error> {
        let call = async {
            let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
            let request = Request::builder().method(method).uri(path).body(Full::new(body))?;
            let stream = TokioIo::new(self.connect(API).await?);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            let asking = async move {
                let (head, body) = sender.send_request(request).await?.into_parts();
                let body = Limited::new(body, LONGEST_ANSWER).collect().await?.to_bytes();
                Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head.status, body))
            };
            tokio::join!(asking, connection).0
        };
        let (status, body) =
            call.await.map_err(io::Error::other).trying_to("talk to Firecracker")?;
        if status.is_success() {
            return Ok(());
        }
        let fault: Value = serde_json::from_slice(&body).unwrap_or_default();
        let fault = fault.get("fault_message").and_then(Value::as_str).unwrap_or(status.as_str());
        Err(Error::Launch(format!("Firecracker refused {path}: {}", printable(fault))))
    }
}

/// The limit on a file's size would not keep Firecracker from filling the disk with many.
fn take_back(folder: &Path) -> io::Result<()> {
    lchown(folder, Some(0), Some(0))?;
    fs::set_permissions(folder, fs::Permissions::from_mode(0o711))?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            take_back(&entry.path())?;
        }
    }
    Ok(())
}

fn booting(blueprint: &Blueprint) -> Vec<(String, Value)> {
    let boot_args = Blueprint::command_line("reboot=k", OVER_VSOCK);
    // Tenths of a second, so that a burst is small.
    let limiter =
        blueprint.io.map(|rate| json!({ "bandwidth": { "size": rate / 10, "refill_time": 100 } }));
    let disks = DISKS.map(|name| {
        let disk = json!({
            "drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": true,
            "rate_limiter": limiter,
        });
        (format!("/drives/{name}"), disk)
    });
    let others = [
        (
            "/machine-config",
            json!({ "vcpu_count": blueprint.cpus, "mem_size_mib": blueprint.memory >> 20 }),
        ),
        (
            "/boot-source",
            json!({ "kernel_image_path": "vmlinux", "initrd_path": "initrd", "boot_args": boot_args }),
        ),
        ("/vsock", json!({ "guest_cid": 3, "uds_path": VSOCK })),
        ("/actions", json!({ "action_type": "InstanceStart" })),
    ];
    disks.into_iter().chain(others.map(|(path, body)| (path.into(), body))).collect()
}

/// The memory file is mapped privately, so clones share each page until they write to it.
fn restoring() -> Vec<(String, Value)> {
    let memory = json!({ "backend_type": "File", "backend_path": MEMORY });
    let load = json!({ "snapshot_path": STATE, "mem_backend": memory, "resume_vm": true });
    vec![("/snapshot/load".into(), load)]
}
