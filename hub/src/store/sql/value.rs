//! What goes into a statement and comes out of a row. Truths and times are whole numbers.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use lazaret_provenance::Hash;

use super::{Error, Result};
use crate::store::{Consent, Duty, Fate, Holder};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::store) enum Value {
    Null,
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
    Integers(Vec<i64>),
    Texts(Vec<String>),
    /// Only PostgreSQL takes these.
    Blobs(Vec<Vec<u8>>),
}

pub(in crate::store) trait Arguments {
    fn values(self) -> Vec<Value>;
}

pub(in crate::store) trait Cell: Sized {
    fn of(value: Value) -> Option<Self>;
}

pub(in crate::store) trait Row: Sized + Send + 'static {
    fn read(cells: Vec<Value>) -> Result<Self>;
}

macro_rules! arguments {
    ($($kind:ty => |$it:ident| $value:expr;)*) => {$(
        impl From<$kind> for Value {
            fn from($it: $kind) -> Self {
                $value
            }
        }
    )*};
}

arguments! {
    i64 => |it| Self::Integer(it);
    u64 => |it| Self::Integer(it.try_into().unwrap_or(i64::MAX));
    u32 => |it| Self::Integer(it.into());
    u16 => |it| Self::Integer(it.into());
    u8 => |it| Self::Integer(it.into());
    bool => |it| Self::Integer(it.into());
    DateTime<Utc> => |it| Self::Integer(it.timestamp_micros());
    String => |it| Self::Text(it);
    &String => |it| Self::Text(it.clone());
    &str => |it| Self::Text(it.into());
    Vec<u8> => |it| Self::Bytes(it);
    &[u8] => |it| Self::Bytes(it.into());
    Hash => |it| Self::Bytes(it.0.into());
    Vec<i64> => |it| Self::Integers(it);
    &[String] => |it| Self::Texts(it.into());
    Vec<Vec<u8>> => |it| Self::Blobs(it);
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

macro_rules! cells {
    ($($kind:ty => $variant:ident($it:ident) $value:expr;)*) => {$(
        impl Cell for $kind {
            fn of(value: Value) -> Option<Self> {
                let Value::$variant($it) = value else { return None };
                $value
            }
        }

        impl Row for $kind {
            fn read(cells: Vec<Value>) -> Result<Self> {
                next(&mut cells.into_iter())
            }
        }
    )*};
}

cells! {
    i64 => Integer(it) Some(it);
    u64 => Integer(it) it.try_into().ok();
    u32 => Integer(it) it.try_into().ok();
    u16 => Integer(it) it.try_into().ok();
    u8 => Integer(it) it.try_into().ok();
    bool => Integer(it) Some(it != 0);
    DateTime<Utc> => Integer(it) DateTime::from_timestamp_micros(it);
    String => Text(it) Some(it);
    Vec<u8> => Bytes(it) Some(it);
    [u8; 16] => Bytes(it) it.try_into().ok();
    Hash => Bytes(it) it.try_into().ok().map(Hash);
}

/// Stores an enum under the name that JSON has for it.
macro_rules! by_name {
    ($($kind:ty),*) => {$(
        arguments! { $kind => |it| serde_json::json!(it).as_str().into(); }
        cells! { $kind => Text(it) serde_json::from_value(it.into()).ok(); }
    )*};
}
by_name!(Consent, Duty, Fate, Holder);

impl<T: Cell> Cell for Option<T> {
    fn of(value: Value) -> Option<Self> {
        if value == Value::Null { Some(None) } else { T::of(value).map(Some) }
    }
}

impl<T: Cell + Send + 'static> Row for Option<T> {
    fn read(cells: Vec<Value>) -> Result<Self> {
        next(&mut cells.into_iter())
    }
}

impl<T: Row + Sync> Row for Arc<T> {
    fn read(cells: Vec<Value>) -> Result<Self> {
        T::read(cells).map(Self::new)
    }
}

impl Row for Vec<Value> {
    fn read(cells: Vec<Value>) -> Result<Self> {
        Ok(cells)
    }
}

impl Arguments for Vec<Value> {
    fn values(self) -> Vec<Value> {
        self
    }
}

impl Arguments for () {
    fn values(self) -> Vec<Value> {
        Vec::new()
    }
}

fn next<T: Cell>(cells: &mut impl Iterator<Item = Value>) -> Result<T> {
    let wrong = || Error::data(format!("a stored value is no {}", std::any::type_name::<T>()));
    cells.next().and_then(T::of).ok_or_else(wrong)
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Into<Value>, $($rest: Into<Value>),*> Arguments for ($first, $($rest),*) {
            #[allow(non_snake_case)]
            fn values(self) -> Vec<Value> {
                let ($first, $($rest),*) = self;
                vec![$first.into(), $($rest.into()),*]
            }
        }

        impl<$first: Cell + Send + 'static, $($rest: Cell + Send + 'static),*> Row for ($first, $($rest),*) {
            fn read(cells: Vec<Value>) -> Result<Self> {
                let cells = &mut cells.into_iter();
                Ok((next(cells)?, $(next::<$rest>(cells)?),*))
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L);
