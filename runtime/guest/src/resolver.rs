//! A name server that asks nobody: every name is 127.0.0.1, where the egress listeners are.

use std::io;

use tokio::net::UdpSocket;

const HEADER: usize = 12;
const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];

pub(crate) async fn serve(socket: std::net::UdpSocket) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let socket = UdpSocket::from_std(socket)?;
    let mut query = [0; 512];
    loop {
        if let Ok((length, asker)) = socket.recv_from(&mut query).await
            && let Some(reply) = query.get(..length).and_then(answer)
        {
            let _ = socket.send_to(&reply, asker).await;
        }
    }
}

/// The reply (RFC 1035) to a standard query with one question. Only type A has a record.
fn answer(query: &[u8]) -> Option<Vec<u8>> {
    let &[id_high, id_low, flags, _, 0, 1, ..] = query else { return None };
    let is_standard_query = flags & 0xf8 == 0;
    let mut name_end = HEADER;
    while let label @ 1.. = *query.get(name_end)? {
        name_end += 1 + usize::from(label);
    }
    let question = query.get(HEADER..name_end + 5).filter(|_| is_standard_query)?;
    let found = question.ends_with(&TYPE_A_CLASS_IN);

    // An authoritative answer with recursion available, echoing whether that was asked for.
    let mut reply =
        vec![id_high, id_low, 0x84 | flags & 1, 0x80, 0, 1, 0, found.into(), 0, 0, 0, 0];
    reply.extend(question);
    if found {
        reply.extend([0xc0, HEADER as u8]);
        reply.extend(TYPE_A_CLASS_IN);
        reply.extend(3600_u32.to_be_bytes());
        reply.extend([0, 4, 127, 0, 0, 1]);
    }
    Some(reply)
}
