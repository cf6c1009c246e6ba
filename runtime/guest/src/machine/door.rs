//! Takes each new channel from the host, on vsock or on a serial port, and answers its knock.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use lazaret_guest_protocol::frame;
use lazaret_guest_protocol::machine::{Greeting, KNOCK, VSOCK_PORT, Window};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::PAUSE;

/// Where channels come from.
pub(crate) enum Door {
    Vsock(OwnedFd),
    /// The number of the port that the last one came on.
    Serial(u8),
}

impl Door {
    pub(crate) fn vsock() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::VSOCK, SocketType::STREAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let address = libc::sockaddr_vm {
            svm_family: libc::AF_VSOCK as libc::sa_family_t,
            svm_reserved1: 0,
            svm_port: VSOCK_PORT,
            svm_cid: libc::VMADDR_CID_ANY,
            svm_zero: [0; 4],
        };
        let length = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the address is as long as stated, and the call only reads it.
        if unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) } < 0 {
            return Err(io::Error::last_os_error());
        }
        rustix::net::listen(&socket, 8)?;
        Ok(Self::Vsock(socket))
    }

    pub(crate) fn serial() -> io::Result<Self> {
        Ok(Self::Serial(2))
    }

    pub(super) fn next(&mut self) -> io::Result<(File, Greeting)> {
        let channel = self.knocked()?;
        let greeting = frame::read_blocking(&channel)?;
        if let Self::Serial(last) = self {
            *last = 3 - *last;
        }
        Ok((channel, greeting))
    }

    /// The next channel, once its knock is answered.
    pub(super) fn knocked(&self) -> io::Result<File> {
        let mut channel = match self {
            Self::Vsock(socket) => {
                File::from(rustix::net::accept_with(socket, SocketFlags::CLOEXEC)?)
            }
            // A port appears some time after its driver, and is busy until the guest has let go.
            Self::Serial(last) => port(3 - *last).inspect_err(|_| std::thread::sleep(PAUSE))?,
        };
        let (mut window, mut byte, mut nonce) = (Window::default(), [0], [0; KNOCK.len()]);
        loop {
            match (channel.read(&mut byte)?, &self) {
                (0, Self::Vsock(_)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                // The driver has yet to hear that the host is there.
                (0, Self::Serial(_)) => std::thread::sleep(PAUSE),
                _ if window.ends_with(byte[0], &KNOCK) => break,
                _ => {}
            }
        }
        channel.read_exact(&mut nonce)?;
        channel.write_all(&nonce)?;
        Ok(channel)
    }
}

fn port(number: u8) -> io::Result<File> {
    let is_it = |path: &Path| {
        let name = path.to_string_lossy();
        name.starts_with("/dev/vport") && name.ends_with(&format!("p{number}"))
    };
    let path = fs::read_dir("/dev")?.flatten().map(|entry| entry.path()).find(|path| is_it(path));
    File::options().read(true).write(true).open(path.ok_or(io::ErrorKind::NotFound)?)
}
