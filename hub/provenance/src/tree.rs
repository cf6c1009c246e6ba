//! An RFC 6962 Merkle tree that only grows, kept as its right edge.

use crate::Hash;

/// The roots of the tree's complete subtrees, largest first: one for each set bit of its size.
/// That is all that appending needs, so memory grows with the logarithm of the size.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tree {
    size: u64,
    edge: Vec<Hash>,
}

impl Tree {
    /// Takes up a tree from its size and [`edge`](Self::edge), unless they disagree.
    pub fn resume(size: u64, edge: &[u8]) -> Option<Self> {
        let (hashes, rest) = edge.as_chunks();
        (rest.is_empty() && hashes.len() == size.count_ones() as usize)
            .then(|| Self { size, edge: hashes.iter().copied().map(Hash).collect() })
    }

    /// Appends a leaf.
    pub fn push(&mut self, leaf: &[u8]) {
        let complete = self.edge.len().saturating_sub(self.size.trailing_ones() as usize);
        let merged = self.edge.drain(complete..).rfold(Hash::of(&[&[0], leaf]), parent);
        self.edge.push(merged);
        self.size += 1;
    }

    /// The number of leaves.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The Merkle tree hash.
    pub fn root(&self) -> Hash {
        self.edge.iter().copied().rev().reduce(parent).unwrap_or_else(|| Hash::of(&[]))
    }

    /// What must be stored, beside the size, to resume.
    pub fn edge(&self) -> Vec<u8> {
        self.edge.iter().flat_map(|hash| hash.0).collect()
    }
}

fn parent(right: Hash, left: Hash) -> Hash {
    Hash::of(&[&[1], &left.0, &right.0])
}
