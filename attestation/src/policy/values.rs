//! The forms that values take in a policy: lists, times, and entries with a short spelling.

use std::{collections::BTreeSet, fmt, marker::PhantomData};

use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat, Utc};
use serde::{
    Deserialize, Deserializer,
    de::{self, value},
};

pub(super) fn not_empty<'de, D, T>(deserializer: D) -> Result<BTreeSet<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Ord,
{
    let set = BTreeSet::deserialize(deserializer)?;
    if set.is_empty() {
        return Err(de::Error::custom("an empty list accepts nothing: name at least one value"));
    }
    Ok(set)
}

/// An RFC 3339 time, or a date, which stands for its first moment in UTC. Quotes are optional.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Time(pub(super) DateTime<Utc>);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Written;

        impl<'de> de::Visitor<'de> for Written {
            type Value = Time;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a date such as 2027-03-01, or a time such as 2027-03-01T12:00:00Z")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Time, E> {
                let midnight = |date: NaiveDate| date.and_time(NaiveTime::MIN).and_utc();
                let time = text.parse().or_else(|_| text.parse().map(midnight));
                time.map(Time).map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
            }

            /// TOML hands over its own dates as a table with one private key.
            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Time, A::Error> {
                match map.next_entry::<String, String>()? {
                    Some((key, text)) if key.starts_with("$__toml") => self.visit_str(&text),
                    _ => Err(de::Error::invalid_type(de::Unexpected::Map, &self)),
                }
            }
        }
        deserializer.deserialize_any(Written)
    }
}

/// An entry of a list: the string `S`, or the table `T` where there is more to say.
pub(super) enum Entry<S, T> {
    Short(S),
    Table(T),
}

// An untagged enum would lose the cause and the line of a mistake.
impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> Deserialize<'de> for Entry<S, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<S, T>(PhantomData<(S, T)>);

        impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> de::Visitor<'de> for Either<S, T> {
            type Value = Entry<S, T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string or a table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                S::deserialize(value::StrDeserializer::new(text)).map(Entry::Short)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(value::MapAccessDeserializer::new(map)).map(Entry::Table)
            }
        }
        deserializer.deserialize_any(Either(PhantomData))
    }
}

impl schemars::JsonSchema for Time {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "description": "A date, or an RFC 3339 time." })
    }
}

impl<S: schemars::JsonSchema, T: schemars::JsonSchema> schemars::JsonSchema for Entry<S, T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Entry".into()
    }

    fn json_schema(all: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "anyOf": [all.subschema_for::<S>(), all.subschema_for::<T>()] })
    }
}
