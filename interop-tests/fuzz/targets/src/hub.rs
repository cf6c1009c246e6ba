//! What the files that are included from the hub's binary import from the rest of it.

#[path = "../../../../hub/src/tasks/weight.rs"]
#[allow(dead_code, reason = "only its constants are needed")]
pub(crate) mod tasks;

pub(crate) mod refusal {
    use std::fmt::Display;

    #[derive(Debug, Clone)]
    pub(crate) struct Refusal;
    pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

    pub(crate) enum Kind {
        Forbidden,
        InvalidRequest,
        UnknownMethod,
    }

    impl Kind {
        pub(crate) fn refuse(self, _: &str, _: impl Display) -> Refusal {
            Refusal
        }
    }

    impl Display for Refusal {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("refused")
        }
    }

    impl Refusal {
        pub(crate) fn internal(_: impl Display) -> Self {
            Self
        }

        pub(crate) fn invalid_params(_: impl Display) -> Self {
            Self
        }
    }
}

pub(crate) mod state {
    use std::sync::Arc;

    use lazaret_identity::vouch::{Purpose, VouchedKeys};
    use lazaret_identity::{Did, SigningKey};

    /// A root, which vouches for one other key.
    pub(crate) struct Keys {
        pub(crate) did: Did,
        key: Arc<SigningKey>,
    }

    impl Keys {
        pub(crate) fn new() -> Self {
            Self {
                did: crate::key(0).did().clone(),
                key: SigningKey::from_seed(&[1; 32]).unwrap().into(),
            }
        }

        pub(crate) fn current(&self, _: Purpose) -> Arc<SigningKey> {
            self.key.clone()
        }

        pub(crate) fn statement(&self) -> String {
            VouchedKeys::sign(crate::key(0), &[(Purpose::Requests, self.key.did())]).unwrap()
        }
    }
}

pub(crate) mod text {
    pub(crate) fn quote(text: &str) -> &str {
        text
    }
}

pub(crate) mod config {
    #[derive(Debug, Clone, Copy, PartialEq)]
    pub(crate) enum Api {
        Openai,
        Anthropic,
        Gemini,
    }

    #[derive(Debug, Clone, Copy)]
    pub(crate) struct Money(pub(crate) u64);

    #[derive(Debug, Clone, Copy)]
    pub(crate) struct Prices {
        pub(crate) input: Money,
        pub(crate) output: Money,
        pub(crate) cache_read: Option<Money>,
        pub(crate) cache_write: Option<Money>,
    }

    pub(crate) struct Model {
        pub(crate) api: Api,
        pub(crate) hosted_tools: bool,
    }

    impl Model {
        /// Allows `m*`, at the highest price that there is.
        pub(crate) fn prices(&self, name: &str) -> Option<Prices> {
            let (input, output) = (Money(u64::MAX), Money(u64::MAX));
            let prices = Prices { input, output, cache_read: None, cache_write: None };
            name.starts_with('m').then_some(prices)
        }
    }
}
