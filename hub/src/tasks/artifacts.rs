//! What a program prints and writes, as artifacts, and a caller's files as it is given them.

use std::collections::HashSet;
use std::time::Duration;

use a2a::{Artifact, Part};
use lazaret_runtime::Input;

use super::content::Join;

/// The id of the artifact that holds standard output.
pub(crate) const STDOUT: &str = "stdout";
/// Output that follows other output this closely shares an event with it. An event costs hundreds
/// of bytes, and a program may write one byte at a time.
pub(super) const GATHER: Duration = Duration::from_millis(20);

/// The part's own name less any folders, or one made from its number where that cannot be had.
pub(super) fn file_name(given: Option<&str>, number: usize, taken: &HashSet<String>) -> String {
    let base = given.and_then(|name| name.rsplit(['/', '\\']).next()).unwrap_or_default();
    let own = (!base.is_empty()).then(|| [base.to_owned(), format!("part-{number}-{base}")]);
    let numbered = (number..).map(|number| format!("part-{number}"));
    (own.into_iter().flatten().chain(numbered))
        .find(|name| Input::is_file_name(name) && !taken.contains(name))
        .unwrap_or_default()
}

pub(super) fn artifact(artifact_id: String, name: String, part: Part) -> Artifact {
    let (name, parts) = (Some(name), vec![part]);
    Artifact { artifact_id, name, description: None, parts, metadata: None, extensions: None }
}

pub(super) fn file(id: String, name: String, bytes: Vec<u8>) -> Artifact {
    let media_type = mime_guess::from_path(&name).first_or_octet_stream();
    let part = Part::raw(bytes).with_filename(&name).with_media_type(media_type.as_ref());
    artifact(id, name, part)
}

/// Standard output or standard error. It streams as text, never splitting a character. If it turns out not to be
/// text, streaming stops and the whole of it replaces the artifact as a file.
pub(super) struct Printed {
    id: &'static str,
    pub(super) all: Vec<u8>,
    sent: usize,
    looked_at: usize,
    binary: bool,
}

impl Printed {
    pub(super) fn to(id: &'static str) -> Self {
        Self { id, all: Vec::new(), sent: 0, looked_at: 0, binary: false }
    }

    pub(super) fn has_news(&self) -> bool {
        !self.binary && self.looked_at < self.all.len()
    }

    /// The whole characters that have not been sent.
    pub(super) fn take(&mut self) -> Option<(Artifact, Join)> {
        self.looked_at = self.all.len();
        let unsent = self.all.get(self.sent..).filter(|_| !self.binary)?;
        let broken = str::from_utf8(unsent).is_err_and(|error| error.error_len().is_some());
        self.binary = broken || unsent.contains(&0);
        let text = unsent.utf8_chunks().next()?.valid();
        if self.binary || text.is_empty() {
            return None;
        }
        let join = if self.sent == 0 { Join::Replace } else { Join::Continue };
        self.sent += text.len();
        Some((artifact(self.id.into(), self.id.into(), Part::text(text)), join))
    }

    pub(super) fn finish(mut self) -> Option<(Artifact, Join)> {
        let last = self.take();
        if self.sent < self.all.len() {
            return Some((
                file(self.id.into(), format!("{}.bin", self.id), self.all),
                Join::Replace,
            ));
        }
        let end = artifact(self.id.into(), self.id.into(), Part::text(""));
        last.or((self.sent > 0).then_some((end, Join::Continue)))
    }
}

#[cfg(test)]
mod tests {
    use a2a::PartContent;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// What a subscriber holds after `bytes` arrive in pieces, and whether it is still text.
    fn received(mut bytes: &[u8], random: &mut SmallRng) -> (Vec<u8>, bool) {
        let (mut stdout, mut chunks) = (Printed::to(STDOUT), Vec::new());
        while !bytes.is_empty() {
            let piece = bytes.split_off(..random.random_range(1..=bytes.len().min(5))).unwrap();
            stdout.all.extend_from_slice(piece);
            chunks.extend(random.random::<bool>().then(|| stdout.take()).flatten());
        }
        let mut held = (Vec::new(), true);
        for (mut chunk, join) in chunks.into_iter().chain(stdout.finish()) {
            match (chunk.parts.remove(0).content, join) {
                (PartContent::Text(text), Join::Continue) => held.0.extend(text.bytes()),
                (PartContent::Text(text), Join::Replace) => held = (text.into(), true),
                (PartContent::Raw(bytes), Join::Replace) => held = (bytes, false),
                other => panic!("{other:?}"),
            }
        }
        held
    }

    #[test]
    fn output_arrives_whole_however_it_is_split() {
        let mut random = SmallRng::seed_from_u64(7);
        let text = "aé→😀\n".repeat(4).into_bytes();
        for _ in 0..200 {
            assert_eq!(received(&text, &mut random), (text.clone(), true));
            for tail in [&b"\xff tail"[..], b"\0", b"\xf0\x9f"] {
                let binary = [&text, tail].concat();
                assert_eq!(received(&binary, &mut random), (binary, false));
            }
        }
    }
}
