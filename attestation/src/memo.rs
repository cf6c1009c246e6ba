//! Remembers work that depends only on some bytes, such as a signature's check. Nothing that
//! depends on the time belongs here, so a result is the same with or without the memo.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
};

use aws_lc_rs::digest::{Context, SHA256};

pub(crate) struct Memo<T> {
    entries: Mutex<BTreeMap<Vec<u8>, T>>,
    max_entries: usize,
    /// Larger input is never remembered, which bounds the size of an entry made from it.
    max_input_bytes: usize,
}

impl<T: Clone> Memo<T> {
    pub(crate) const fn new(max_entries: usize, max_input_bytes: usize) -> Self {
        Self { entries: Mutex::new(BTreeMap::new()), max_entries, max_input_bytes }
    }

    /// `input` must hold all that `work` reads. Failures are not remembered.
    pub(crate) fn get_or<E>(
        &self,
        input: &[&[u8]],
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if input.iter().map(|part| part.len()).sum::<usize>() > self.max_input_bytes {
            return work();
        }
        let mut hash = Context::new(&SHA256);
        for part in input {
            hash.update(&part.len().to_be_bytes());
            hash.update(part);
        }
        let key = hash.finish();
        let lock = || self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = lock().get(key.as_ref()) {
            return Ok(known.clone());
        }

        let value = work()?;
        let mut entries = lock();
        if entries.len() >= self.max_entries {
            // Keys are hashes, so the next one is as good as a random choice.
            let next = entries.range(key.as_ref().to_vec()..).chain(entries.iter()).next();
            if let Some(evicted) = next.map(|(key, _)| key.clone()) {
                entries.remove(&evicted);
            }
        }
        entries.insert(key.as_ref().to_vec(), value.clone());
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_success_on_the_same_small_input_is_remembered() {
        let memo = Memo::new(8, 4);
        let get = |input: &[&[u8]], result: Result<u8, ()>| memo.get_or(input, || result);
        assert_eq!(get(&[b"a", b"bc"], Err(())), Err(()));
        assert_eq!(get(&[b"a", b"bc"], Ok(1)), Ok(1));
        assert_eq!(get(&[b"a", b"bc"], Ok(2)), Ok(1));
        assert_eq!(get(&[b"ab", b"c"], Ok(3)), Ok(3));
        assert_eq!(get(&[b"large"], Ok(4)), Ok(4));
        assert_eq!(get(&[b"large"], Ok(5)), Ok(5));
    }

    #[test]
    fn it_never_outgrows_its_bound() {
        let memo = Memo::new(8, 4);
        for byte in 0..100 {
            assert_eq!(memo.get_or(&[&[byte]], || Ok::<_, ()>(byte)), Ok(byte));
        }
        assert_eq!(memo.entries.lock().map(|entries| entries.len()).ok(), Some(8));
    }
}
