//! The named bits of an SEV-SNP report's guest policy and `PLATFORM_INFO`. Bits without a name
//! are passed over, since real machines set some that AMD has not documented.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Deserializer, de};

use super::Digest;
use crate::{Code, Reason};

/// One of the report's bit fields.
pub(super) struct Field {
    pub(super) key: &'static str,
    code: Code,
    /// Each bit's name, its number, and what is required of it where a policy is silent.
    bits: &'static [(&'static str, u8, Setting)],
}

pub(super) const GUEST_POLICY: Field = Field {
    key: "snp.guest_policy",
    code: Code::GuestConfiguration,
    bits: &[
        ("smt", 16, Setting::Any),
        ("single_socket", 20, Setting::Any),
        ("cxl", 21, Setting::Is(false)),
        ("aes_256_xts", 22, Setting::Any),
        ("rapl_disabled", 23, Setting::Any),
        ("ciphertext_hiding", 24, Setting::Any),
        ("page_swap_disabled", 25, Setting::Any),
    ],
};

pub(super) const PLATFORM_INFO: Field = Field {
    key: "snp.platform_info",
    code: Code::PlatformConfiguration,
    bits: &[
        ("smt", 0, Setting::Any),
        ("tsme", 1, Setting::Any),
        ("ecc", 2, Setting::Any),
        ("rapl_disabled", 3, Setting::Any),
        ("ciphertext_hiding", 4, Setting::Any),
        // Without it, a doctored memory module can give the host a second address for guest memory.
        ("alias_check_complete", 5, Setting::Is(true)),
        ("tio", 7, Setting::Any),
    ],
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Setting {
    Is(bool),
    Any,
}

/// What a policy requires of a field, where that is not the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Settings(BTreeMap<&'static str, Setting>);

pub(super) fn guest_policy<'de, D: Deserializer<'de>>(table: D) -> Result<Settings, D::Error> {
    GUEST_POLICY.read(table)
}

pub(super) fn platform_info<'de, D: Deserializer<'de>>(table: D) -> Result<Settings, D::Error> {
    PLATFORM_INFO.read(table)
}

impl Field {
    fn read<'de, D: Deserializer<'de>>(&self, table: D) -> Result<Settings, D::Error> {
        let mut settings = Settings::default();
        for (written, setting) in BTreeMap::<String, Setting>::deserialize(table)? {
            let Some((name, _, default)) = self.bits.iter().find(|bit| bit.0 == written) else {
                let names: Vec<_> = self.bits.iter().map(|bit| bit.0).collect();
                return Err(de::Error::custom(format_args!(
                    "`{}` has no bit `{written}`; it has {}",
                    self.key,
                    names.join(", ")
                )));
            };
            if setting != *default {
                settings.0.insert(name, setting);
            }
        }
        Ok(settings)
    }

    /// The bits of `value` that the settings refuse, each with its state.
    pub(super) fn refused(&self, settings: &Settings, value: u64) -> Vec<(&'static str, bool)> {
        let refused = |&(name, bit, default): &(&'static str, u8, Setting)| {
            let found = value >> bit & 1 == 1;
            (*settings.0.get(name).unwrap_or(&default) == Setting::Is(!found))
                .then_some((name, found))
        };
        self.bits.iter().filter_map(refused).collect()
    }

    pub(super) fn check(&self, settings: &Settings, value: u64) -> Result<(), Reason> {
        let describe = |(name, found): (&str, bool)| {
            format!("`{}.{name}` is {found} in the report and must be {}", self.key, !found)
        };
        let problems: Vec<_> = self.refused(settings, value).into_iter().map(describe).collect();
        if problems.is_empty() { Ok(()) } else { Err(Reason::new(self.code, problems.join("; "))) }
    }

    pub(super) fn digest(&self, settings: &Settings, digest: &mut Digest) {
        for (name, setting) in &settings.0 {
            let key = format!("{}.{name}", self.key);
            match setting {
                Setting::Is(state) => digest.add(&key, state),
                Setting::Any => digest.add(&key, "any"),
            }
        }
    }
}

impl<'de> Deserialize<'de> for Setting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Written;

        impl de::Visitor<'_> for Written {
            type Value = Setting;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("true, false or \"any\"")
            }

            fn visit_bool<E: de::Error>(self, state: bool) -> Result<Setting, E> {
                Ok(Setting::Is(state))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Setting, E> {
                match text {
                    "any" => Ok(Setting::Any),
                    _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
                }
            }
        }
        deserializer.deserialize_any(Written)
    }
}

impl schemars::JsonSchema for Settings {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Settings".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "object", "additionalProperties": { "enum": [true, false, "any"] } })
    }
}
