//! Replay of a CC event log against a quote's RTMRs.

use aws_lc_rs::digest::{SHA384, digest};
use lazaret_attestation::{Code, NamedBytes, inspect};
use lazaret_attester::simulated::Platform;

use crate::{simulation::*, tdx::RTMRS};

const EV_NO_ACTION: u32 = 3;
const EV_IPL: u32 = 13;

/// An event's register index (RTMR0 is 1), its type, and the byte that fills its digest.
type Event = (u32, u32, u8);

const BOOT: [Event; 4] = [(1, EV_IPL, 1), (1, EV_IPL, 2), (2, EV_IPL, 3), (3, EV_IPL, 4)];

fn log(events: &[Event]) -> Vec<u8> {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let mut log = words(&[1, EV_NO_ACTION, 0, 0, 0, 0, 0, 33]);
    log.extend(b"Spec ID Event03\0");
    log.extend(words(&[0, 0x0200_0200, 1, 48 << 16 | 0x0c]));
    log.push(0);
    for &(index, event_type, byte) in events {
        log.extend(words(&[index, event_type, 1]));
        log.extend([0x0c, 0].iter().chain(&[byte; 48]));
        log.extend(words(&[4, 0xda7a]));
    }
    log
}

/// Checks logs against a quote that follows `BOOT`, in which RTMR3 was extended later.
fn checker() -> impl Fn(&[u8]) -> Vec<Code> {
    let extend = |register: &[u8], byte| {
        digest(&SHA384, &[register, &[byte; 48]].concat()).as_ref().to_vec()
    };
    let zero = [0; 48];
    let rtmrs =
        [extend(&extend(&zero, 1), 2), extend(&zero, 3), extend(&zero, 4), extend(&zero, 5)];
    let evidence = evidence(&Platform::tdx().patch(RTMRS, &rtmrs.concat()));
    let envelope = serde_json::to_vec(&evidence).unwrap();
    move |log| {
        let mut reasons = inspect(&envelope, &[NamedBytes::new("ccel", log)], None, now()).reasons;
        reasons.retain(|code| *code != Code::SimulatedRoot);
        reasons
    }
}

#[test]
fn a_log_that_replays_is_accepted() {
    let check = checker();
    for filler in [[].as_slice(), &[0xff; 99], &[0; 99]] {
        assert_eq!(check(&[&log(&BOOT), filler].concat()), []);
    }
    for more in [(1, EV_NO_ACTION, 9), (4, EV_IPL, 5)] {
        assert_eq!(check(&log(&[BOOT.as_slice(), &[more]].concat())), []);
    }
}

#[test]
fn a_changed_dropped_added_or_reordered_event_is_refused() {
    let check = checker();
    let [a, b, c, d] = BOOT;
    for events in [
        vec![a, b, (2, EV_IPL, 9), d],
        vec![a, b, c],
        vec![a, b, c, d, (4, EV_IPL, 9)],
        vec![b, a, c, d],
        vec![],
    ] {
        assert_eq!(check(&log(&events)), [Code::EventLogMismatch], "{events:?}");
    }
}

#[test]
fn a_broken_log_is_refused() {
    let check = checker();
    assert_eq!(check(&log(&[(5, EV_IPL, 1)])), [Code::EventLogMalformed]);
    let hidden = [log(&BOOT), vec![0xff; 16], b"more".to_vec()].concat();
    assert_eq!(check(&hidden), [Code::EventLogMalformed]);

    let whole = log(&BOOT);
    for length in 0..whole.len() {
        assert_ne!(check(&whole[..length]), [], "cut to {length} bytes");
    }
}
