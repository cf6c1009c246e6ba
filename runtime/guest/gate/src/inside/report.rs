//! The VM's one piece of evidence, given only to the hub that its launch names.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use chrono::DateTime;
use lazaret_attester::{Binding, Evidence, Kind, Role, gpu};
use lazaret_gate::{Challenge, Orders, Platform, PublicKey, did_key};
use rustix::mount::{MountFlags, mount};

use super::{Told, simulated};

/// Where `HOST_DATA` is in a report, and `MRCONFIGID` in a version 4 quote.
pub(super) const HOST_DATA: usize = 0xc0;
pub(super) const MRCONFIGID: usize = 232;

pub(super) fn make(orders: &Orders, challenge: &Challenge, key: &PublicKey) -> Told<Evidence> {
    let Challenge { hub, nonce, sandbox, hub_key, time } = challenge;
    let key = &did_key(key);
    let binding =
        Binding { role: Role::Guest, hub, nonce, subject: sandbox, key, gpu_evidence: None };
    let now = DateTime::from_timestamp_secs(time.as_secs().try_into()?).unwrap_or_default();
    let gpus = match (orders.gpus, orders.simulated) {
        (0, _) => None,
        (_, None) => Some(gpu::collect(&binding)?),
        (_, Some(_)) => Some(simulated::gpus(&binding, now)?),
    };
    let data = Binding { gpu_evidence: gpus.as_deref(), ..binding }.report_data();
    let evidence = match orders.simulated {
        Some(firmware) => simulated::platform(orders.platform, firmware)?.evidence(data, now)?,
        None => {
            // Only this way: the host could play a cloud's vTPM, and so write the report itself.
            mount("config", "/sys/kernel/config", "configfs", MountFlags::empty(), None)?;
            lazaret_attester::Platform::detect_in("/sys/kernel/config/tsm/report".as_ref())?
                .evidence(data)?
        }
    };

    let from = |offset| evidence.report().get(offset..).unwrap_or_default().to_vec();
    let named = match (orders.platform, evidence.kind(), orders.simulated) {
        (Platform::Snp, Kind::SevSnp, _) => from(HOST_DATA),
        (Platform::Tdx, Kind::Tdx, Some(_)) => from(MRCONFIGID),
        (Platform::Tdx, Kind::Tdx, None) => own_mrconfigid()?,
        (_, kind, _) => return Err(format!("it runs on {kind}").into()),
    };
    if !named.starts_with(&orders.platform.name_of(hub_key)) {
        return Err("it was launched for another hub's key".into());
    }
    Ok(gpus.into_iter().fold(evidence, Evidence::with_gpus))
}

/// From the TDX module itself. A quote comes by way of the host, which could write anything in it.
fn own_mrconfigid() -> io::Result<Vec<u8>> {
    const GET_REPORT: libc::Ioctl = 0xc440_5401;
    // `struct tdx_report_req`: the report data, and then the report.
    let mut request = [0_u8; 64 + 1024];
    let device = File::open("/dev/tdx_guest")?;
    // SAFETY: the call reads and writes that structure, and `request` is as long.
    if unsafe { libc::ioctl(device.as_raw_fd(), GET_REPORT, request.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(request[64 + 576..64 + 624].into())
}
