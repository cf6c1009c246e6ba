//! Sets up loopback so that every address is the sandbox's own, and listens where programs dial.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use lazaret_guest_protocol::{Failure, Purpose, Setup, Step};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::failure::During;

const LOOPBACK_INDEX: [u8; 4] = 1_u32.to_ne_bytes();

pub(crate) struct Network {
    pub(crate) listeners: Vec<(TcpListener, Purpose)>,
    pub(crate) resolver: UdpSocket,
    pub(crate) ports: Ports,
}

#[derive(Clone, Copy)]
pub(crate) struct Ports {
    pub(crate) proxy: u16,
    pub(crate) server: u16,
}

impl Network {
    pub(crate) fn open(setup: &Setup) -> Result<Self, Failure> {
        let unused = |from: u16| {
            (from..u16::MAX).find(|port| !setup.egress_ports.contains(port)).unwrap_or(from)
        };
        let (proxy_port, server_port) = (unused(3128), unused(8080));
        let ports = setup.egress_ports.iter().map(|&port| (port, Purpose::Port(port)));
        let listeners = ports.chain([(proxy_port, Purpose::Proxy)]).map(|(port, purpose)| {
            // An IPv6 socket takes both families, where the kernel has IPv6 at all.
            TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
                .map(|listener| (listener, purpose))
                .during(Step::Network, format_args!("listen on port {port}"))
        });
        Ok(Self {
            listeners: listeners.collect::<Result<_, _>>()?,
            resolver: UdpSocket::bind((Ipv4Addr::LOCALHOST, 53))
                .during(Step::Network, "start the resolver")?,
            ports: Ports { proxy: proxy_port, server: server_port },
        })
    }
}

/// The layouts below are those of rtnetlink(7).
pub(crate) fn configure() -> io::Result<()> {
    let kernel = connect()?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    request(&kernel, libc::RTM_SETLINK, &[[0; 4], LOOPBACK_INDEX, up, up])?;

    // With 127.0.0.1 alone, glibc holds that there is no IPv4 and fails AI_ADDRCONFIG lookups.
    let address = [libc::AF_INET as u8, 8, 0, libc::RT_SCOPE_HOST];
    let local = attribute(libc::IFA_LOCAL);
    request(&kernel, libc::RTM_NEWADDR, &[address, LOOPBACK_INDEX, local, [127, 0, 0, 2]])?;

    // A local default route brings connections to literal addresses to the listeners too.
    let route = |family: libc::c_int| {
        let kind = [libc::RT_TABLE_LOCAL, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
        let everything = [family as u8, 0, 0, 0];
        let words = [everything, kind, [0; 4], attribute(libc::RTA_OIF), LOOPBACK_INDEX];
        request(&kernel, libc::RTM_NEWROUTE, &words)
    };
    // The kernel may have no IPv6.
    let _ = route(libc::AF_INET6);
    route(libc::AF_INET)
}

/// For gVisor, which takes no routes, but gives loopback every address in the subnet of one of its own.
pub(crate) fn claim_every_address() -> io::Result<()> {
    let (kernel, half) = (connect()?, [libc::AF_INET as u8, 1, 0, libc::RT_SCOPE_HOST]);
    [[64, 0, 0, 1], [192, 0, 0, 8]].into_iter().try_for_each(|address| {
        request(
            &kernel,
            libc::RTM_NEWADDR,
            &[half, LOOPBACK_INDEX, attribute(libc::IFA_LOCAL), address],
        )
    })
}

fn connect() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// The header of an attribute whose value is one word.
fn attribute(kind: u16) -> [u8; 4] {
    let ([a, b], [c, d]) = (8_u16.to_ne_bytes(), kind.to_ne_bytes());
    [a, b, c, d]
}

fn request(kernel: &OwnedFd, kind: u16, words: &[[u8; 4]]) -> io::Result<()> {
    let body = words.as_flattened();
    let length = 16 + body.len() as u32;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
    rustix::io::write(kernel, &message.concat())?;

    // A header, then the negated error number; the rest of the datagram is discarded.
    let mut answer = [0; 20];
    rustix::io::read(kernel, &mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
