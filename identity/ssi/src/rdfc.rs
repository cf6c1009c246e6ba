//! RDF Dataset Canonicalization (RDFC-1.0, section 4), with a limit on its work.
//!
//! `ssi` has only the older URDNA2015, fixed to SHA-256, and it cannot be stopped: a few identical
//! blank nodes make it list every permutation of them in memory.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::digest;

use crate::Error;
use crate::meter::Meter;
use crate::quads::{Quad, Term};

/// The hash that orders blank nodes. It is the one that the cryptosuite signs with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hash {
    /// For Ed25519 and P-256.
    Sha256,
    /// For P-384.
    Sha384,
}

/// Blank nodes in the order in which they were given labels.
#[derive(Clone, Default)]
struct Issuer(Vec<usize>);

struct State<'a> {
    algorithm: &'static digest::Algorithm,
    mentions: &'a BTreeMap<usize, Vec<&'a Quad>>,
    first_degree: BTreeMap<usize, String>,
    canonical: Issuer,
    steps: Meter,
    hashed: Meter,
}

pub(crate) fn canonicalize(quads: &BTreeSet<Quad>, hash: Hash) -> Result<String, Error> {
    let mut mentions: BTreeMap<usize, Vec<&Quad>> = BTreeMap::new();
    for quad in quads {
        for node in blanks(quad).map(|(_, node)| node).collect::<BTreeSet<_>>() {
            mentions.entry(node).or_default().push(quad);
        }
    }
    // This also bounds the recursion, which labels one more node at each level.
    Meter::new(128, "blank nodes").add(mentions.len())?;
    let mut state = State {
        algorithm: match hash {
            Hash::Sha256 => &digest::SHA256,
            Hash::Sha384 => &digest::SHA384,
        },
        mentions: &mentions,
        first_degree: BTreeMap::new(),
        canonical: Issuer::default(),
        steps: Meter::new(10_000, "steps to tell blank nodes apart"),
        hashed: Meter::new(2 * 1024 * 1024, "bytes hashed to tell blank nodes apart"),
    };
    state.label_all()?;
    Ok(write(quads, |node| format!("_:c14n{}", state.canonical.issue(node))))
}

impl Issuer {
    fn get(&self, node: usize) -> Option<usize> {
        self.0.iter().position(|issued| *issued == node)
    }

    fn issue(&mut self, node: usize) -> usize {
        self.get(node).unwrap_or_else(|| {
            self.0.push(node);
            self.0.len() - 1
        })
    }
}

impl State<'_> {
    fn hash(&mut self, text: &str) -> Result<String, Error> {
        self.steps.add(1)?;
        self.hashed.add(text.len())?;
        Ok(hex::encode(digest::digest(self.algorithm, text.as_bytes())))
    }

    /// Section 4.4.3, steps 3 to 5.
    fn label_all(&mut self) -> Result<(), Error> {
        let mut groups: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (&node, quads) in self.mentions {
            let label = |other| if other == node { "_:a" } else { "_:z" }.into();
            let hash = self.hash(&write(quads.iter().copied(), label))?;
            self.first_degree.insert(node, hash.clone());
            groups.entry(hash).or_default().push(node);
        }
        let (unique, alike): (Vec<_>, Vec<_>) = groups.into_values().partition(|g| g.len() == 1);
        self.canonical = Issuer(unique.concat());
        for group in alike {
            let mut results = vec![];
            for node in group {
                if self.canonical.get(node).is_none() {
                    results.push(self.n_degree(node, Issuer(vec![node]))?);
                }
            }
            results.sort_by(|(a, _), (b, _)| a.cmp(b));
            for node in results.into_iter().flat_map(|(_, issuer)| issuer.0) {
                self.canonical.issue(node);
            }
        }
        Ok(())
    }

    /// Section 4.8.3, with 4.7.3.
    fn n_degree(&mut self, node: usize, mut issuer: Issuer) -> Result<(String, Issuer), Error> {
        let mut groups: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for quad in self.mentions.get(&node).into_iter().flatten() {
            self.steps.add(1)?;
            for (position, other) in blanks(quad).filter(|(_, other)| *other != node) {
                let label = match (self.canonical.get(other), issuer.get(other)) {
                    (Some(n), _) => format!("_:c14n{n}"),
                    (None, Some(n)) => format!("_:b{n}"),
                    (None, None) => self.first_degree.get(&other).cloned().unwrap_or_default(),
                };
                let predicate = if position == 'g' { "" } else { &quad.predicate };
                let hash = self.hash(&format!("{position}{predicate}{label}"))?;
                groups.entry(hash).or_default().push(other);
            }
        }
        let mut data = String::new();
        for (hash, mut order) in groups {
            order.sort_unstable();
            let mut least = self.path(&order, issuer.clone())?;
            while next_permutation(&mut order) {
                let candidate = self.path(&order, issuer.clone())?;
                if candidate.0 < least.0 {
                    least = candidate;
                }
            }
            data.extend([hash, least.0]);
            issuer = least.1;
        }
        Ok((self.hash(&data)?, issuer))
    }

    /// Section 4.8.3, steps 5.4.1 to 5.4.5, without the early exits, which change no result.
    fn path(&mut self, order: &[usize], mut issuer: Issuer) -> Result<(String, Issuer), Error> {
        self.steps.add(order.len())?;
        let mut path = String::new();
        let mut unseen = vec![];
        for &node in order {
            if let Some(n) = self.canonical.get(node) {
                path += &format!("_:c14n{n}");
                continue;
            }
            if issuer.get(node).is_none() {
                unseen.push(node);
            }
            path += &format!("_:b{}", issuer.issue(node));
        }
        for node in unseen {
            let label = issuer.issue(node);
            let (hash, next) = self.n_degree(node, issuer)?;
            path += &format!("_:b{label}<{hash}>");
            issuer = next;
        }
        Ok((path, issuer))
    }
}

fn blanks(quad: &Quad) -> impl Iterator<Item = (char, usize)> {
    let terms = [('s', Some(&quad.subject)), ('o', Some(&quad.object)), ('g', quad.graph.as_ref())];
    terms.into_iter().filter_map(|(position, term)| match term {
        Some(Term::Blank(node)) => Some((position, *node)),
        _ => None,
    })
}

/// Sorted N-Quads.
fn write<'a>(
    quads: impl IntoIterator<Item = &'a Quad>,
    mut label: impl FnMut(usize) -> String,
) -> String {
    let mut term = |term: &Term| match term {
        Term::Blank(node) => label(*node),
        Term::Written(text) => text.clone(),
    };
    let line = |quad: &Quad| {
        let graph = quad.graph.as_ref().map(|graph| term(graph) + " ").unwrap_or_default();
        format!("{} {} {} {graph}.\n", term(&quad.subject), quad.predicate, term(&quad.object))
    };
    let mut lines: Vec<String> = quads.into_iter().map(line).collect();
    lines.sort_unstable();
    lines.concat()
}

/// Steps to the next arrangement in lexicographic order, if there is one.
fn next_permutation(order: &mut [usize]) -> bool {
    let Some(at) = order.windows(2).rposition(|pair| pair.first() < pair.last()) else {
        return false;
    };
    let Some([pivot, tail @ ..]) = order.get_mut(at..) else { return false };
    if let Some(larger) = tail.iter_mut().rfind(|item| **item > *pivot) {
        std::mem::swap(pivot, larger);
    }
    tail.reverse();
    true
}
