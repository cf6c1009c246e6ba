//! The frames that a host reads from a guest.

use std::fmt::Debug;

use futures_util::FutureExt;
use lazaret_guest_protocol::activity::{Activity, FileChange, LARGEST_REPORT, Program};
use lazaret_guest_protocol::files::{Item, Kind, Piece};
use lazaret_guest_protocol::interpreter::{self, Done, Reply};
use lazaret_guest_protocol::{End, Event, Failure, Purpose, Step, frame};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Parser, Seeds};

pub(crate) const PARSERS: &[Parser] = &[
    (events, |input| read::<Event>(input).map(drop)),
    (|| framed([Purpose::Proxy, Purpose::Port(443)]), |input| read::<Purpose>(input).map(drop)),
    (failures, |input| read::<Result<(), Failure>>(input).map(drop)),
    (pieces, |input| read::<Piece>(input).map(drop)),
    (|| framed([Reply::File("a/b".into(), 1), Reply::Done(Done::default())]), replies),
    (activities, activity),
];

fn framed<T: Serialize>(messages: impl IntoIterator<Item = T>) -> Seeds {
    let mut stream = Vec::new();
    messages.into_iter().for_each(|message| frame::append(&mut stream, &message).unwrap());
    vec![stream]
}

/// Each read takes its frame and no more, and what it gives is written and read as the same.
fn read<T: Serialize + DeserializeOwned + Debug>(mut stream: &[u8]) -> Option<Vec<T>> {
    let mut messages = Vec::new();
    while let Some((length, rest)) = stream.split_first_chunk() {
        let message: T = frame::read(&mut stream).now_or_never().unwrap().ok()?;
        assert_eq!(stream.len() + u32::from_le_bytes(*length) as usize, rest.len());
        let again: T = frame::read_blocking(framed([&message])[0].as_slice()).unwrap();
        assert_eq!(format!("{again:?}"), format!("{message:?}"));
        messages.push(message);
    }
    Some(messages).filter(|all| !all.is_empty())
}

fn events() -> Seeds {
    let (file, data) = (Event::File { name: "a".into(), size: 1 }, bytes::Bytes::from("b"));
    framed([Event::Stdout(data.clone()), file, Event::Data(data), Event::Ended(End::Exited(0))])
}

fn failures() -> Seeds {
    framed([Ok(()), Err(Failure { step: Step::Root, errno: Some(1), detail: "a".into() })])
}

fn pieces() -> Seeds {
    let item = |kind| Piece::Item(Item { path: "a/b".into(), mode: 0o644, modified: 1, kind });
    let link = item(Kind::Link("c".into()));
    framed([item(Kind::File(1)), Piece::Data("d".into()), link, Piece::End(Ok(()))])
}

/// A name that passes stays below the folder that it is joined to.
fn replies(input: &[u8]) -> Option<()> {
    for reply in read(input)? {
        if let Reply::File(name, _) = reply
            && interpreter::is_name(&name)
        {
            let mut parts = std::path::Path::new(&name).components();
            assert!(parts.all(|part| matches!(part, std::path::Component::Normal(_))));
        }
    }
    Some(())
}

fn activities() -> Seeds {
    let (called, arguments) = (Some("é\n".repeat(99)), Some("a\0b\0".into()));
    let programs = vec![Program { path: "/bin/a".into(), called, arguments, count: 2 }];
    let files = [("/tmp/a".into(), FileChange::Created)].into();
    let activity = Activity { programs, files, forks: u64::MAX, ..Activity::default() };
    framed([&activity, &activity])
}

/// Whatever a guest reports, what the host keeps is bounded and printable, and loses no start.
fn activity(input: &[u8]) -> Option<()> {
    let starts = |it: &Activity| {
        it.programs.iter().map(|it| it.count).fold(it.programs_left_out, u64::saturating_add)
    };
    let (mut kept, mut reported) = (Activity::default(), 0_u64);
    for report in read(input)? {
        reported = reported.saturating_add(starts(&report));
        kept.merge(report);
    }
    assert_eq!(starts(&kept), reported);
    assert!(framed([&kept])[0].len() <= LARGEST_REPORT);
    let programs = kept.programs.iter().flat_map(|it| it.called.iter().chain([&it.path]));
    for name in programs.chain(kept.files.keys()) {
        assert!(name.len() <= 255 && !name.contains(char::is_control));
    }
    Some(())
}
