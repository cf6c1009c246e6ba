//! Collects evidence in an Azure confidential VM, where only the paravisor can ask the hardware.
//!
//! The paravisor copies one index of its vTPM into its claims, has the hardware sign their hash,
//! and leaves the result in another index. The claims name the key that signs the vTPM's quotes.

use std::{
    fs, io,
    net::TcpStream,
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64URL};
use serde_json::{Value, json};

use crate::{
    Error, Evidence, HclReport, Kind, Machine, Vtpm, http,
    tpm::{self, Tpm},
};

/// Every Azure VM has this chassis asset tag.
const ASSET_TAG: &str = "7783-7084-3265-9085-8269-3286-77";
const DEVICE: &str = "dev/tpmrm0";
const REPORT_INDEX: u32 = 0x0140_0001;
const USER_DATA_INDEX: u32 = 0x0140_0002;
const ATTESTATION_KEY: u32 = 0x8100_0003;

#[derive(Debug)]
pub(crate) struct Paravisor {
    machine: Machine,
    kind: Kind,
}

impl Paravisor {
    pub(crate) fn find(machine: &Machine) -> Result<Option<Self>, Error> {
        // Any other machine's TPM is left alone, and lack of access to it is no finding.
        let tag = fs::read_to_string(machine.root.join("sys/class/dmi/id/chassis_asset_tag"));
        let device = machine.root.join(DEVICE);
        if !tag.is_ok_and(|tag| tag.trim() == ASSET_TAG) || !device.exists() {
            return Ok(None);
        }
        let report = Tpm::open(&device)?.nv_read(REPORT_INDEX)?.unwrap_or_default();
        Ok(HclReport::read(&report).map(|hcl| Self { machine: machine.clone(), kind: hcl.kind }))
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence, Error> {
        let mut tpm = Tpm::open(&self.machine.root.join(DEVICE))?;
        let report = self.report(&mut tpm, report_data)?;
        let mut vtpm = quote(&mut tpm, report_data)?;
        let mut certificates = Vec::new();
        match HclReport::read(&report) {
            Some(HclReport { kind: Kind::AzureTdx, hardware, .. }) => {
                vtpm.td_quote = self.td_quote(hardware).map_err(|cause| Error::Service {
                    service: "Azure's instance metadata service",
                    cause: cause.to_string(),
                })?;
            }
            // A verifier can get these from AMD, so evidence without them is still of use.
            _ => certificates = self.certificates().unwrap_or_default(),
        }
        Ok(Evidence::new(self.kind, report).with_vtpm(vtpm).with_collateral(certificates))
    }

    /// The paravisor renews its report only every few seconds, so this waits for one with our data.
    fn report(&self, tpm: &mut Tpm, report_data: &[u8; 64]) -> Result<Vec<u8>, Error> {
        // The VM has one index for user data, which threads would overwrite for each other.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        tpm.nv_write(USER_DATA_INDEX, report_data)?;
        loop {
            let report = tpm.nv_read(REPORT_INDEX)?.unwrap_or_default();
            if user_data(&report).is_some_and(|data| data == report_data) {
                return Ok(report);
            }
            if started.elapsed() >= self.machine.patience {
                return Err(tpm::failed(
                    "the paravisor's report does not hold the requested user data; another \
                     process may be attesting, so try again",
                ));
            }
            thread::sleep(Duration::from_millis(250));
        }
    }

    fn td_quote(&self, td_report: &[u8]) -> io::Result<Vec<u8>> {
        let request = json!({ "report": BASE64URL.encode(td_report) }).to_string();
        let answer = self.ask("POST /acc/tdquote", &request)?;
        BASE64URL.decode(text(&answer, "quote")?).map_err(io::Error::other)
    }

    fn certificates(&self) -> io::Result<Vec<Vec<u8>>> {
        let answer = self.ask("GET /metadata/THIM/amd/certification", "")?;
        Ok(vec![text(&answer, "vcekCert")?.into(), text(&answer, "certificateChain")?.into()])
    }

    fn ask(&self, request: &str, json: &str) -> io::Result<Value> {
        let Machine { metadata, patience, .. } = self.machine;
        let stream = TcpStream::connect_timeout(&metadata, patience)?;
        stream.set_read_timeout(Some(patience))?;
        let head = format!("{request} HTTP/1.1\r\nHost: {}\r\nMetadata: true", metadata.ip());
        Ok(serde_json::from_slice(&http::exchange(stream, &head, json, patience)?)?)
    }
}

fn quote(tpm: &mut Tpm, report_data: &[u8; 64]) -> Result<Vtpm, Error> {
    // A register that is extended meanwhile would not match the quote.
    for _ in 0..5 {
        let pcrs = tpm.pcrs()?;
        let (quote, signature) = tpm.quote(ATTESTATION_KEY, &Vtpm::qualifying_data(report_data))?;
        if tpm.pcrs()? == pcrs {
            return Ok(Vtpm { quote, signature, pcrs, td_quote: Vec::new() });
        }
    }
    Err(tpm::failed("its registers keep changing"))
}

fn user_data(report: &[u8]) -> Option<Vec<u8>> {
    let claims = serde_json::from_slice(HclReport::read(report)?.claims).ok()?;
    hex::decode(text(&claims, "user-data").ok()?).ok()
}

fn text<'a>(object: &'a Value, name: &str) -> io::Result<&'a str> {
    let text = object.get(name).and_then(Value::as_str);
    text.ok_or_else(|| io::Error::other(format!("the answer has no `{name}`")))
}
