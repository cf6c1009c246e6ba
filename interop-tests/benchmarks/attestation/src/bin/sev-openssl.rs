//! Prints the microseconds that `sev` takes to check the chain and report in a case's folder.
//! Parsing is left out of its time.

use std::{env, error::Error, fs, path::PathBuf};

use attestation_benchmark::microseconds;
use sev::{
    certs::snp::{Certificate, Chain, Verifiable, ca},
    firmware::guest::AttestationReport,
    parser::ByteParser,
};

fn main() -> Result<(), Box<dyn Error>> {
    let case = PathBuf::from(env::args_os().nth(1).ok_or("usage: sev-openssl CASE")?);
    let read = |name| fs::read(case.join(name));
    let chain = Chain {
        ca: ca::Chain::from_pem(&read("ark.pem")?, &read("ask.pem")?)?,
        vek: Certificate::from_der(&read("vek.der")?)?,
    };
    let report = AttestationReport::from_bytes(&read("report.bin")?)?;
    println!("{}", microseconds(|| assert!((&chain, &report).verify().is_ok())));
    Ok(())
}
