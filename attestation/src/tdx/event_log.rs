//! Replays a CC event log (the TCG's crypto-agile format) to the RTMR values that it implies.

use aws_lc_rs::digest::{Context, SHA384};

use crate::{Code, EventLog, Hex, Reason, reason::require};

/// The first event is in the old format, with this much before its data's length.
const FIRST_EVENT_HEADER: usize = 28;
const SPEC_ID: &[u8] = b"Spec ID Event03\0";
const ALGORITHM_SHA384: u16 = 0x000c;
const EV_NO_ACTION: u32 = 3;

/// Far above the number of hash algorithms that the TCG has registered.
const MAX_ALGORITHMS: u32 = 32;

pub(crate) fn is_event_log(bytes: &[u8]) -> bool {
    bytes.get(FIRST_EVENT_HEADER + 4..).is_some_and(|data| data.starts_with(SPEC_ID))
}

pub(super) struct Replay {
    registers: [[u8; 48]; 4],
    events: usize,
}

pub(super) fn replay(log: &[u8]) -> Result<Replay, Reason> {
    let mut reader = Reader(log);
    read_events(&mut reader).ok_or_else(|| {
        let offset = log.len() - reader.0.len();
        let message = format!("the event log is malformed or cut short near byte {offset}");
        Reason::new(Code::EventLogMalformed, message)
    })
}

impl Replay {
    pub(super) fn summary(&self, rtmrs: &[Hex<48>; 4]) -> EventLog {
        let matches =
            |index: usize| self.registers.get(index) == rtmrs.get(index).map(|rtmr| &rtmr.0);
        EventLog { events: self.events, replay_matches_rtmr: std::array::from_fn(matches) }
    }

    pub(super) fn check(&self, rtmrs: &[Hex<48>; 4]) -> Result<(), Reason> {
        for (index, (replayed, quoted)) in self.registers.iter().zip(rtmrs).enumerate() {
            // Applications extend RTMR3 after the firmware has closed its log.
            let outside_log = index == 3 && *replayed == [0; 48];
            require!(
                outside_log || *replayed == quoted.0,
                EventLogMismatch,
                "the event log replays RTMR{index} to {}, and the quote has {quoted}",
                Hex(*replayed)
            );
        }
        Ok(())
    }
}

fn read_events(log: &mut Reader<'_>) -> Option<Replay> {
    let digest_sizes = read_digest_sizes(log)?;
    let mut replay = Replay { registers: [[0; 48]; 4], events: 0 };
    while !log.is_filler() {
        let (index, event_type) = (log.u32()?, log.u32()?);
        let mut sha384 = None;
        for _ in 0..log.u32()? {
            let algorithm = log.u16()?;
            let (_, size) = digest_sizes.iter().find(|(listed, _)| *listed == algorithm)?;
            let digest = log.take(usize::from(*size))?;
            if algorithm == ALGORITHM_SHA384 && sha384.replace(digest).is_some() {
                return None;
            }
        }
        log.sized()?;

        // Index 0 is MRTD, which the TDX module has already closed; RTMR0 is index 1.
        if let Some(rtmr) = index.checked_sub(1).filter(|_| event_type != EV_NO_ACTION) {
            let register = replay.registers.get_mut(usize::try_from(rtmr).ok()?)?;
            let mut hash = Context::new(&SHA384);
            hash.update(register);
            hash.update(sha384.filter(|digest| digest.len() == 48)?);
            *register = hash.finish().as_ref().try_into().ok()?;
            replay.events += 1;
        }
    }
    Some(replay)
}

/// The first event lists each algorithm with the size of its digests.
fn read_digest_sizes(log: &mut Reader<'_>) -> Option<Vec<(u16, u16)>> {
    log.take(FIRST_EVENT_HEADER)?;
    let mut event = Reader(log.sized()?);
    event.take(SPEC_ID.len() + 8)?; // the platform's class and the specification's version
    let count = event.u32().filter(|count| *count <= MAX_ALGORITHMS)?;
    (0..count).map(|_| Some((event.u16()?, event.u16()?))).collect()
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_le_bytes(self.take(2)?.try_into().ok()?))
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.take(4)?.try_into().ok()?))
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = usize::try_from(self.u32()?).ok()?;
        self.take(length)
    }

    /// The ACPI table has a fixed size, and firmware fills the rest with ones or zeros.
    fn is_filler(&self) -> bool {
        [0xff, 0].iter().any(|filler| self.0.iter().all(|byte| byte == filler))
    }
}
