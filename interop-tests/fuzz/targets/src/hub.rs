//! What the files that are included from the hub's binary import from the rest of it.

#[path = "../../../../hub/src/tasks/weight.rs"]
#[allow(dead_code, reason = "only its constants are needed")]
pub(crate) mod tasks;

pub(crate) mod refusal {
    pub(crate) type Refusal = String;
    pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;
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
