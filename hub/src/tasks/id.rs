//! A task's id: a random UUID, whose last bytes tell which agent it belongs to.
//!
//! ACP names a task without its agent, and admission is to an agent. Looking the id up first would
//! let a stranger read the store, and learn which tasks exist.

use lazaret_provenance::Hash;
use uuid::Uuid;

/// This leaves 90 random bits. An anonymous caller's only claim to a task is knowing its id.
type Mark = [u8; 4];

fn mark(agent: &str) -> Mark {
    Hash::of(&[agent.as_bytes()]).0.first_chunk().copied().unwrap_or_default()
}

pub(super) fn new(agent: &str) -> String {
    let mut bytes = Uuid::new_v4().into_bytes();
    if let Some(end) = bytes.last_chunk_mut() {
        *end = mark(agent);
    }
    Uuid::from_bytes(bytes).to_string()
}

/// For a caller that names no context. It gives no right, so it can start with the time, which keeps
/// the store's writes close together.
pub(super) fn new_context() -> String {
    let now = chrono::Utc::now().timestamp_millis().unsigned_abs();
    let random = Uuid::new_v4().as_bytes().last_chunk().copied().unwrap_or_default();
    uuid::Builder::from_unix_timestamp_millis(now, &random).into_uuid().to_string()
}

/// Whether a task with this id, if there is one, is a task of this agent.
pub(crate) fn belongs_to(id: &str, agent: &str) -> bool {
    Uuid::try_parse(id).is_ok_and(|id| id.as_bytes().ends_with(&mark(agent)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_random_and_names_one_agent() {
        let id = new("echo");
        assert_eq!(Uuid::try_parse(&id).unwrap().get_version_num(), 4);
        assert_ne!(id, new("echo"));
        assert!(belongs_to(&id, "echo") && !belongs_to(&id, "shell") && !belongs_to("x", "echo"));
    }
}
