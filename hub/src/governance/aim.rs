//! Where an action goes.

use std::fmt;
use std::sync::Arc;

use http::Method;
use lazaret_broker::{Form, Target};
use lazaret_policy::Place;
use serde_json::Value;

use crate::config::Pattern;
use crate::refusal::{Kind, Result};

#[derive(Debug, Clone)]
pub(crate) enum Aim {
    Url(Arc<Target>),
    Tool {
        server: String,
        tool: String,
        arguments: Value,
    },
    /// A remote agent that is handed a task.
    Agent(String),
}

impl Aim {
    /// Reads `METHOD URL`, `tcp://HOST:PORT`, `tool:SERVER.TOOL` or `agent:NAME`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let invalid = |why: &dyn fmt::Display| Kind::Usage.refuse("invalid_action", why);
        match text.split_once(':') {
            Some(("agent", name)) => Ok(Self::Agent(name.into())),
            Some(("tool", name)) => {
                let (server, tool) =
                    name.split_once('.').ok_or_else(|| invalid(&"write tool:SERVER.TOOL"))?;
                Ok(Self::tool(server, tool, Value::Object(Default::default())))
            }
            _ => Target::parse(text).map(|to| Self::Url(to.into())).map_err(|why| invalid(&why)),
        }
    }

    pub(crate) fn tool(server: &str, tool: &str, arguments: Value) -> Self {
        Self::Tool { server: server.into(), tool: tool.into(), arguments }
    }

    pub(crate) fn with_arguments(self, arguments: Value) -> Self {
        match self {
            Self::Tool { server, tool, .. } => Self::Tool { server, tool, arguments },
            other => other,
        }
    }

    pub(super) fn target(&self) -> Option<&Target> {
        match self {
            Self::Url(target) => Some(target),
            _ => None,
        }
    }

    pub(super) fn form(&self) -> Form {
        self.target().map_or(Form::Http, Target::form)
    }

    /// Whether the protocol itself says that it changes nothing.
    pub(super) fn is_safe(&self) -> bool {
        let is_safe = |method: &Method| matches!(method.as_str(), "GET" | "HEAD" | "OPTIONS");
        self.target()
            .is_some_and(|to| to.form() == Form::Http && to.possible_methods().iter().all(is_safe))
    }

    pub(crate) fn method(&self) -> &str {
        self.target().map_or("CALL", |target| target.method().as_str())
    }

    /// With no query, as the log has it.
    pub(crate) fn url(&self) -> String {
        match self {
            Self::Url(target) => target.logged_url(),
            Self::Tool { server, tool, .. } => format!("tool:{server}.{tool}"),
            Self::Agent(name) => format!("agent:{name}"),
        }
    }

    /// With its query.
    pub(super) fn whole_url(&self) -> String {
        self.target().map_or_else(|| self.url(), |target| target.url().to_string())
    }

    /// What is taken to keep whatever is written here.
    pub(super) fn store(&self) -> String {
        match self {
            Self::Url(target) => target.origin(),
            Self::Tool { server, .. } => format!("tool:{server}"),
            Self::Agent(_) => self.url(),
        }
    }

    /// What policies are asked about: a request once for each method that its server may take it for.
    pub(super) fn places<'a>(
        &'a self,
        methods: &'a [Method],
        model: Option<&'a str>,
    ) -> Vec<Place<'a>> {
        match self {
            Self::Url(to) => {
                let under = |method: &'a Method| Place::Http {
                    method: method.as_str(),
                    url: to.url(),
                    model,
                };
                methods.iter().map(under).collect()
            }
            Self::Tool { server, tool, arguments } => vec![Place::Tool { server, tool, arguments }],
            Self::Agent(name) => vec![Place::Agent { name }],
        }
    }

    /// Whether a pattern certainly covers it, which is what it takes to allow something.
    pub(super) fn fits(&self, pattern: &Pattern) -> bool {
        match (self, pattern) {
            (Self::Url(to), Pattern::Url(rule)) => {
                to.is_allowed_by_any([rule].into_iter()).is_some()
            }
            (Self::Tool { server, tool, .. }, Pattern::Tool(rule)) => rule.matches(server, tool),
            (Self::Agent(name), Pattern::Agent(other)) => name == other,
            _ => false,
        }
    }

    /// Whether a pattern may cover it, which is enough to restrict it.
    pub(super) fn resembles(&self, pattern: &Pattern) -> bool {
        match (self, pattern) {
            (Self::Url(to), Pattern::Url(rule)) => to.resembles(rule),
            _ => self.fits(pattern),
        }
    }
}

impl fmt::Display for Aim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(to) if to.form() != Form::Tunnel => {
                write!(f, "{} {}", to.method(), self.url())
            }
            _ => f.write_str(&self.url()),
        }
    }
}
