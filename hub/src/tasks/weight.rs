//! What a value costs. Parsed JSON can take a hundred times the bytes that spell it.

use std::io;

/// A map's first node, and one value with its allocation.
pub(crate) const OBJECT_WEIGHT: usize = 640;
pub(crate) const VALUE_WEIGHT: usize = 64;

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Weight {
    /// As JSON.
    pub(super) bytes: usize,
    /// Roughly, once parsed.
    pub(super) memory: usize,
}

impl Weight {
    pub(super) fn of(value: &impl serde::Serialize) -> Self {
        let mut weight = Self::default();
        let endless = Self { bytes: usize::MAX, memory: usize::MAX };
        serde_json::to_writer(&mut weight, value).map_or(endless, |()| weight)
    }
}

/// The serializer writes each bracket and comma apart from any string's content.
impl io::Write for Weight {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len();
        self.memory += match bytes {
            b"{" => OBJECT_WEIGHT,
            b"[" | b"," => VALUE_WEIGHT,
            _ => bytes.len(),
        };
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn structure_weighs_more_than_text_that_looks_like_it() {
        let data = json!(vec![json!({ "a": 0 }); 100]);
        assert!(Weight::of(&data).memory > 100 * OBJECT_WEIGHT);
        assert_eq!(Weight::of(&data).bytes, data.to_string().len());
        assert!(Weight::of(&data.to_string()).memory < 2 * data.to_string().len());
    }
}
