//! Collects SEV-SNP evidence through `/dev/sev-guest`, which Linux has had since 5.19.

mod ioctl;

use std::{fs::File, io, path::PathBuf};

use crate::{Error, Evidence, Kind, Machine, tsm};

/// The firmware's status for a VMPL that is more privileged than the guest's own.
const INVALID_PARAMETER: u32 = 0x16;

#[derive(Debug)]
pub(crate) struct SevGuest {
    path: PathBuf,
    device: File,
}

impl SevGuest {
    pub(crate) fn find(machine: &Machine) -> Result<Option<Self>, Error> {
        let path = machine.root.join("dev/sev-guest");
        match File::options().read(true).write(true).open(&path) {
            Ok(device) => Ok(Some(Self { path, device })),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::io(path, cause)),
        }
    }

    pub(crate) fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence, Error> {
        collect(report_data, |vmpl| {
            ioctl::extended_report(&self.device, report_data, vmpl)
                .map_err(|cause| Error::io(self.path.clone(), cause))
        })
    }
}

/// The device does not tell the guest's VMPL, so this asks at each until one is allowed.
fn collect(
    report_data: &[u8; 64],
    ask: impl Fn(u32) -> Result<(Vec<u8>, Vec<u8>), Error>,
) -> Result<Evidence, Error> {
    let failed = |cause| Error::Service { service: "the SEV-SNP firmware", cause };
    for vmpl in 0..=3 {
        let (response, table) = ask(vmpl)?;
        match read(&response).ok_or(Error::BadAnswer("the firmware's response is cut short"))? {
            (0, report) => return tsm::wrap(Kind::SevSnp, report.to_vec(), &table, report_data),
            (INVALID_PARAMETER, _) => {}
            (status, _) => return Err(failed(format!("status {status:#x}"))),
        }
    }
    Err(failed("it refuses every VMPL".to_owned()))
}

/// The status and the report of a `MSG_REPORT_RSP`.
fn read(response: &[u8]) -> Option<(u32, &[u8])> {
    let (status, rest) = response.split_first_chunk()?;
    let length = u32::from_le_bytes(*rest.first_chunk()?) as usize;
    Some((u32::from_le_bytes(*status), response.get(32..)?.get(..length)?))
}

#[cfg(test)]
#[allow(clippy::indexing_slicing, clippy::unwrap_used)]
mod tests {
    use super::*;

    fn answer(status: u32, length: u32, vmpl: u32) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let mut response = [status.to_le_bytes(), length.to_le_bytes()].concat();
        response.resize(4000, 0);
        response[32 + 0x30] = vmpl as u8;
        response[32 + 0x50..][..64].fill(7);
        let vlek = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1_u128.to_be_bytes();
        Ok((response, [&vlek[..], &[48, 0, 0, 0, 4, 0, 0, 0], &[0; 24], b"vlek"].concat()))
    }

    #[test]
    fn the_report_is_for_the_first_level_allowed() {
        let ask = |vmpl| answer(if vmpl < 2 { INVALID_PARAMETER } else { 0 }, 1184, vmpl);
        let evidence = collect(&[7; 64], ask).unwrap();
        assert_eq!((evidence.report().len(), evidence.report()[0x30]), (1184, 2));
        assert_eq!(evidence.collateral().collect::<Vec<_>>(), [b"vlek"]);
    }

    #[test]
    fn an_unusable_response_is_an_error() {
        for (data, status, length, says) in [
            (7, 0x27, 0, "status 0x27"),
            (7, INVALID_PARAMETER, 0, "every VMPL"),
            (7, 0, 4000, "cut short"),
            (8, 0, 1184, "requested report data"),
        ] {
            let error = collect(&[data; 64], |vmpl| answer(status, length, vmpl)).unwrap_err();
            assert!(error.to_string().contains(says), "{error}");
        }
    }
}
