//! The gate's life, in the order that the library describes.

mod firmware;
mod report;
mod simulated;
mod verity;

use std::error::Error;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use lazaret_gate::tls::{self, Key};
use lazaret_gate::{Challenge, Orders, Proof, Welcome};
use lazaret_guest_protocol::channel::Channel;
use lazaret_guest_protocol::machine::{Greeting, SENT_CA};
use lazaret_guest_protocol::{Failure, frame};

/// Its text goes to the hub in clear, which is safe: the VM has no secret of anybody's yet.
type Told<T> = Result<T, Box<dyn Error>>;

const BUFFER: usize = 64 << 10;

pub(crate) fn run() -> io::Result<()> {
    let orders = Orders::read(&fs::read_to_string("/proc/cmdline")?);
    let orders = orders.ok_or(io::ErrorKind::InvalidInput)?;
    let machine = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let port = File::from(io::stdout().as_fd().try_clone_to_owned()?);

    let challenge: Challenge = frame::read_blocking(&port)?;
    let (key, proof) = match prove(&orders, &challenge, &machine) {
        Ok(proved) => proved,
        Err(error) => {
            frame::write_blocking(&port, &Err::<Proof, _>(error.to_string()))?;
            // Leaving first could turn the machine off before the answer is out.
            return io::copy(&mut &port, &mut io::sink()).map(drop);
        }
    };
    frame::write_blocking(&port, &Ok::<_, String>(proof))?;

    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let acceptor = tls::acceptor(key, &challenge.hub_key)?;
        let mut hub = acceptor.accept(Channel::new(port.into())?).await?;
        let Welcome { time, entropy, ca_certificate } = frame::read_opening(&mut hub).await?;
        fs::write(SENT_CA, ca_certificate)?;
        frame::write_blocking(&machine, &Greeting { time, entropy, sandbox: None })?;
        let mut machine = Channel::new(machine.into())?;
        tokio::io::copy_bidirectional_with_sizes(&mut hub, &mut machine, BUFFER, BUFFER).await?;
        Ok(())
    })
}

fn prove(orders: &Orders, challenge: &Challenge, machine: &File) -> Told<(Arc<dyn Key>, Proof)> {
    verity::open(&orders.disks)?;
    frame::write_blocking(machine, &())?;
    let mounted: Result<(), Failure> = frame::read_blocking(machine)?;
    mounted.map_err(|failure| failure.detail)?;

    let key = Arc::new(Ed25519KeyPair::generate().map_err(|_| "there is no randomness")?);
    let evidence = report::make(orders, challenge, &key.public())?;
    let proof = Proof { key: key.public(), evidence: serde_json::to_vec(&evidence)? };
    Ok((key, proof))
}
