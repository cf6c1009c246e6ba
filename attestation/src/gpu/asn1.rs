//! Walks DER structures that `x509-cert` has no type for, keeping the bytes as received.

use x509_cert::der::{Decode, Reader, SliceReader, asn1::AnyRef};

pub(super) const INTEGER: u8 = 0x02;
pub(super) const OCTET_STRING: u8 = 0x04;
pub(super) const OID: u8 = 0x06;
pub(super) const SEQUENCE: u8 = 0x30;

/// The tag of a constructed `[number]`.
pub(super) const fn context(number: u8) -> u8 {
    0xa0 | number
}

#[derive(Clone, Copy)]
pub(super) struct Element<'a> {
    pub(super) tag: u8,
    /// With its tag and length.
    pub(super) whole: &'a [u8],
    pub(super) content: &'a [u8],
}

impl<'a> Element<'a> {
    /// The element that fills `der`.
    pub(super) fn parse(der: &'a [u8]) -> Option<Self> {
        Some(Self { tag: *der.first()?, whole: der, content: AnyRef::from_der(der).ok()?.value() })
    }

    pub(super) fn value(self, tag: u8) -> Option<&'a [u8]> {
        (self.tag == tag).then_some(self.content)
    }

    /// The one element that this wraps.
    pub(super) fn inner(self, tag: u8) -> Option<Self> {
        Self::parse(self.value(tag)?)
    }

    pub(super) fn items(self, tag: u8) -> Option<Vec<Self>> {
        let mut reader = SliceReader::new(self.value(tag)?).ok()?;
        let mut items = Vec::new();
        while !reader.is_finished() {
            items.push(Self::parse(reader.tlv_bytes().ok()?)?);
        }
        Some(items)
    }

    /// The items of a sequence that has exactly `N`.
    pub(super) fn fields<const N: usize>(self) -> Option<[Self; N]> {
        self.items(SEQUENCE)?.try_into().ok()
    }

    pub(super) fn decode<T: Decode<'a>>(self) -> Option<T> {
        T::from_der(self.whole).ok()
    }
}

pub(super) fn encode(tag: u8, content: &[u8]) -> Vec<u8> {
    let digits: Vec<_> = content.len().to_be_bytes().into_iter().skip_while(|d| *d == 0).collect();
    let length = match content.len() {
        short @ 0..0x80 => vec![short as u8],
        _ => [vec![0x80 | digits.len() as u8], digits].concat(),
    };
    [&[tag], length.as_slice(), content].concat()
}
