//! Writes the log, or one period of it, as a bundle.

use std::collections::HashSet;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use futures_util::{Stream, StreamExt, stream};
use lazaret_provenance::bundle::{self, Header, MARGIN, Period};
use lazaret_provenance::proof::{self, Span};
use lazaret_provenance::tile::Tiles;
use lazaret_provenance::{Checkpoint, Hash};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Catalog, Question};
use crate::refusal::Result;
use crate::store::Leaf;

const PAGE: u64 = 1024;
/// A piece of the bundle ends once it has this many bytes.
const PIECE: usize = 1 << 20;
/// What is named again after this many others is given again.
const MOST_REMEMBERED: usize = 1 << 14;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Export {
    pub(crate) since: Option<DateTime<Utc>>,
    pub(crate) until: Option<DateTime<Utc>>,
    /// With what the entries name under `kept`.
    pub(crate) deep: bool,
    /// The sizes of the checkpoints that its reader has.
    pub(crate) earlier: Vec<u64>,
}

struct Writing {
    catalog: Arc<Catalog>,
    places: Span,
    read: std::vec::IntoIter<Leaf>,
    /// `None` unless it is deep.
    given: Option<HashSet<Hash>>,
}

impl Catalog {
    /// How many entries the bundle has, and its lines.
    pub(crate) async fn export(
        self: &Arc<Self>,
        asked: Export,
    ) -> Result<(u64, impl Stream<Item = Result<String>> + use<>)> {
        // Read first, so that none is newer than the bundle's own.
        let witnessed: Vec<_> = self.store.cosigned().await?.into_iter().map(|it| it.1).collect();
        // The whole log needs no index, and so can be had whatever state that is in.
        let (mut header, places) = match asked.since.or(asked.until) {
            None => {
                let head = self.sequencer.checkpoint().await?;
                (Header::new(&head.checkpoint), 0..head.size)
            }
            Some(_) => self.period(&asked, &witnessed).await?,
        };
        (header.hub, header.witnessed) =
            (Some((self.keys.did.clone(), self.keys.statement())), witnessed);
        let (count, given) = (places.end - places.start, asked.deep.then(HashSet::new));
        let writing =
            Writing { catalog: self.clone(), places, read: Vec::new().into_iter(), given };
        let pieces = stream::try_unfold(writing, async |mut writing| {
            let piece = writing.piece().await?;
            Ok((!piece.is_empty()).then_some((piece, writing)))
        });
        Ok((count, stream::iter([Ok(header.line())]).chain(pieces)))
    }

    async fn period(
        self: &Arc<Self>,
        asked: &Export,
        witnessed: &[String],
    ) -> Result<(Header, Span)> {
        let edition = self.current().await?;
        let (size, since, until) = (edition.checkpoint.size, asked.since, asked.until);
        let [wide_since, wide_until] =
            [(since, -MARGIN), (until, MARGIN)].map(|(at, more)| at?.checked_add_signed(more));
        let times =
            Question { since: wide_since, until: wide_until, ..Question::default() }.times();
        let mut places = self.index().await?.around(times.clone(), size).await?;
        let time = async |place| {
            let leaf = self.store.leaves([place]).await?.pop();
            Result::<_>::Ok(
                leaf.and_then(|it| it.record().time()).unwrap_or_default().timestamp_micros(),
            )
        };
        while !places.is_empty() && time(places.start).await? < times.start {
            places.start += 1;
        }
        while !places.is_empty() && time(places.end - 1).await? >= times.end {
            places.end -= 1;
        }
        // The neighbours are what shows that the period goes no further.
        let places = places.start.saturating_sub(1)..size.min(places.end + 1);

        let (mut header, mut tiles) = (Header::new(&edition.note), Tiles::new());
        let before = self.hashes(proof::subtrees(0..places.start), &mut tiles).await?;
        let after = self.hashes(proof::subtrees(places.end..size), &mut tiles).await?;
        header.period = Some(Period { since, until, first: places.start, before, after });
        let seen = witnessed.iter().filter_map(|note| Some(Checkpoint::read(note).ok()?.size));
        for old in seen.chain(asked.earlier.iter().copied()).collect::<Vec<_>>() {
            header
                .proofs
                .push((old, self.hashes(proof::consistency(old, size), &mut tiles).await?));
        }
        Ok((header, places))
    }
}

impl Writing {
    /// Empty at the end.
    async fn piece(&mut self) -> Result<String> {
        let (mut piece, store) = (String::new(), &self.catalog.store);
        while piece.len() < PIECE {
            let Some(leaf) = self.read.next() else {
                if self.places.is_empty() {
                    break;
                }
                let page: Vec<_> = self.places.by_ref().take(PAGE as usize).collect();
                self.read = store.leaves(page).await?.into_iter();
                continue;
            };
            if let Some(given) =
                self.given.as_mut().filter(|_| leaf.entry.text.contains("\"kept\":"))
            {
                let record = leaf.record();
                if given.len() > MOST_REMEMBERED {
                    given.clear();
                }
                for digest in record.kept().into_values().flatten() {
                    if given.insert(digest) {
                        let content = store.kept(digest, record.text("task")).await?;
                        piece.extend(content.map(|content| bundle::kept_line(&content)));
                    }
                }
            }
            piece += &bundle::line(leaf.index, &leaf.entry);
        }
        Ok(piece)
    }
}
