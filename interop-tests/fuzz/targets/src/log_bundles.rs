//! Bundles, receipts, checkpoints, and the keys and paths that go with them.

use std::sync::LazyLock;

use chrono::TimeDelta;
use lazaret_identity::vouch::{Purpose, VouchedKeys};
use lazaret_provenance::bundle::{self, Header, Item, Period, Reader, Trust};
use lazaret_provenance::proof::{self, Span};
use lazaret_provenance::receipt::{Included, Receipt, Summary};
use lazaret_provenance::tile::{self, Tiles};
use lazaret_provenance::{Checkpoint, Entry, Hash, Salt, Tree, Update, VerifierKey, WitnessKey};
use serde_json::json;

use crate::{NOW, Parser, Seeds, key, round_trip, text, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (bundles, only_the_log_verifies),
    (|| vec![RECEIPT.to_kept()], only_what_was_signed_verifies),
    (|| texts([lines().join("\n")]), logged_entries),
    (|| texts([Update { old: 2, proof: vec![Hash::of(&[])], checkpoint: cosigned() }]), update),
    (|| texts([log_key()]), |input| round_trip::<VerifierKey>(input).map(drop)),
    (|| texts([witness()]), |input| round_trip::<WitnessKey>(input).map(drop)),
    (|| texts(["2/x001/x234/067.p/8", "entries/000"]), tile_path),
];

const KEPT: &[u8] = b"kept";
static LOG: LazyLock<Log> = LazyLock::new(|| Log::of(lines()));
static RECEIPT: LazyLock<Receipt> = LazyLock::new(|| LOG.receipt().unwrap());
static VOUCHED: LazyLock<String> =
    LazyLock::new(|| VouchedKeys::sign(key(0), &[(Purpose::Log, key(1).did())]).unwrap());

/// One task's entries, a minute apart. `@` stands for the hash of the first.
fn lines() -> Vec<String> {
    let kinds = (0..).zip(["admission", "sandbox", "dispatch", "egress", "outcome"]);
    let line = |(minute, kind)| {
        let (time, kept) = (NOW + TimeDelta::minutes(minute), json!({ "a": [Hash::of(&[KEPT])] }));
        json!({ "kind": kind, "task": "1", "agent": "a", "parent": "@", "time": time, "kept": kept })
    };
    kinds.map(|it| line(it).to_string()).collect()
}

struct Log {
    entries: Vec<Entry>,
    tiles: Tiles,
    /// At each size.
    trees: Vec<Tree>,
}

impl Log {
    fn of(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut log = Self { entries: vec![], tiles: Tiles::new(), trees: vec![Tree::default()] };
        for (index, line) in (0..).zip(lines) {
            let first = log.entries.first().map(|it| it.hash().to_string()).unwrap_or_default();
            let entry = Entry { salt: Salt([1; 16]), text: line.as_ref().replace('@', &first) };
            let (leaf, mut tree) = (Entry::leaf(&entry.hash()), log.trees.last().unwrap().clone());
            tile::push(&mut log.tiles, index, &leaf);
            tree.push(&leaf);
            log.trees.push(tree);
            log.entries.push(entry);
        }
        log
    }

    fn note(&self, size: usize) -> String {
        Checkpoint::sign(log_key().name(), &self.trees[size], key(1)).unwrap()
    }

    fn hashes(&self, spans: impl IntoIterator<Item = Span>) -> Vec<Hash> {
        spans.into_iter().map(|span| tile::hash(&span, &self.tiles).unwrap()).collect()
    }

    fn receipt(&self) -> Option<Receipt> {
        let size = self.entries.len();
        let included = (0..).zip(&self.entries).map(|(index, entry)| {
            Included::new(index, entry.clone(), self.hashes(proof::inclusion(index, size as u64)))
        });
        let hub = (key(0).did(), VOUCHED.clone(), key(1));
        Receipt::sign(hub, self.note(size), included.collect(), &Summary::default())
    }
}

fn log_key() -> VerifierKey {
    let origin = Checkpoint::origin_prefix(key(0).did()) + "1";
    VerifierKey::new(&origin, key(1).public().clone()).unwrap()
}

fn witness() -> WitnessKey {
    WitnessKey::new("witness", key(2).public().clone()).unwrap()
}

fn cosigned() -> String {
    LOG.note(1) + &WitnessKey::cosign(&LOG.note(1), ("witness", key(2)), NOW).unwrap()
}

fn bundles() -> Seeds {
    let bundle = |header: &Header, places: Span| {
        let lines = places.map(|index| bundle::line(index, &LOG.entries[index as usize]));
        header.line() + &bundle::kept_line(KEPT) + &lines.collect::<String>()
    };
    let mut whole = Header::new(&LOG.note(5));
    (whole.hub, whole.witnessed) =
        (Some((key(0).did().clone(), VOUCHED.clone())), vec![cosigned()]);
    let (mut part, time) = (whole.clone(), Some(NOW + TimeDelta::seconds(150)));
    let [before, after] = [0..2, 4..5].map(|span| LOG.hashes(proof::subtrees(span)));
    part.period = Some(Period { since: time, until: time, first: 2, before, after });
    part.proofs = vec![(1, LOG.hashes(proof::consistency(1, 5)))];
    texts([bundle(&whole, 0..5), bundle(&part, 2..4)])
}

fn only_the_log_verifies(input: &[u8]) -> Option<()> {
    let mut trust = Trust::default();
    (trust.keys, trust.witnesses) = (vec![log_key()], vec![vec![witness()]]);
    let mut reader = Reader::open(input, trust).ok()?;
    let items: Vec<_> =
        std::iter::from_fn(|| reader.read().transpose()).collect::<Result<_, _>>().ok()?;
    let report = reader.finish().ok()?;
    assert_eq!(report.checkpoint.root, LOG.trees[report.checkpoint.size as usize].root());
    let mut indexes = report.entries;
    for item in items {
        match item {
            Item::Kept(_, content) => assert_eq!(content, KEPT),
            Item::Entry(index, _, entry) => {
                assert_eq!(indexes.next(), Some(index));
                assert_eq!(entry.get(), LOG.entries[index as usize].text);
            }
        }
    }
    assert!(indexes.is_empty());
    Some(())
}

fn only_what_was_signed_verifies(input: &[u8]) -> Option<()> {
    let receipt = Receipt::read(input).ok()?;
    assert_eq!(Receipt::read(&receipt.to_kept()).unwrap().to_kept(), receipt.to_kept());
    let hop = receipt.verify(&|hub| hub == key(0).did()).ok()?;
    assert_eq!(hop.predicate, RECEIPT.verify(&|_| true).unwrap().predicate);
    assert!(receipt.entries == RECEIPT.entries && hop.calls.is_empty());
    Some(())
}

/// Another hub can log and sign anything. Its receipt is judged on what the entries say.
fn logged_entries(input: &[u8]) -> Option<()> {
    let receipt = Log::of(text(input)?.split('\n').take(8)).receipt()?;
    let verdict = Receipt::read(&receipt.to_kept()).unwrap().verify(&|_| true);
    let code = verdict.as_ref().err().map(|failure| failure.code);
    assert!(!matches!(code, Some("entry_not_in_log" | "receipt_signature")), "{code:?}");
    verdict.ok().map(drop)
}

fn update(input: &[u8]) -> Option<()> {
    let Update { old, proof, checkpoint: note } = round_trip(input)?;
    let claimed = Checkpoint::read(&note).ok()?;
    // No proof leads to a root that was made without this hash.
    assert!(old == 0 || !proof::extends(claimed.tree(), (old, Hash::of(&[input])), &proof));
    if let Ok((time, _)) = witness().open(&note) {
        assert_eq!((time, claimed.root), (NOW, LOG.trees[1].root()));
    }
    assert_eq!(Checkpoint::open(&note, &log_key()).ok()?, claimed);
    assert_eq!(log_key().own_part(&note).unwrap(), LOG.note(claimed.size as usize));
    Some(())
}

/// A tile has one path.
fn tile_path(input: &[u8]) -> Option<()> {
    let tile::Path { level, index, width, .. } = tile::Path::read(text(input)?)?;
    let mut digits = index.to_string().into_bytes();
    digits.splice(..0, vec![b'0'; digits.len().next_multiple_of(3) - digits.len()]);
    let mut groups: Vec<_> = digits.chunks(3).map(|it| format!("x{}", text(it).unwrap())).collect();
    groups.last_mut().unwrap().remove(0);
    let level = level.map_or("entries".into(), |level| level.to_string());
    let part = if width == tile::WIDTH { String::new() } else { format!(".p/{width}") };
    assert_eq!(text(input)?, format!("{level}/{}{part}", groups.join("/")));
    Some(())
}
