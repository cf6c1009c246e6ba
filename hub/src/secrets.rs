//! The operator's secrets, which are in clear only on their way to the broker.

use std::sync::Arc;

use zeroize::Zeroizing;

use crate::log::Event;
use crate::refusal::{Kind, Result};
use crate::state::Vault;
use crate::store::Store;
use crate::text;

pub(crate) const LARGEST_SECRET: usize = 16 * 1024;

#[derive(Debug, Clone)]
pub(crate) struct Secrets {
    pub(crate) store: Store,
    pub(crate) vault: Arc<Vault>,
}

fn place(name: &str) -> String {
    format!("secret {name}")
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    if text::is_name(name) {
        return Ok(());
    }
    let message = format!("{} cannot name a secret: {}", text::quote(name), text::NAME_RULE);
    Err(Kind::Usage.refuse("invalid_secret", message))
}

impl Secrets {
    pub(crate) async fn set(&self, name: &str, value: &[u8]) -> Result<()> {
        let wrong = |message: String| Err(Kind::Usage.refuse("invalid_secret", message));
        check_name(name)?;
        if !(1..=LARGEST_SECRET).contains(&value.len()) {
            return wrong(format!("a secret has 1 to {LARGEST_SECRET} bytes, on standard input"));
        }
        if !value.iter().all(|byte| matches!(byte, b' '..=b'~')) {
            return wrong("a secret is sent in a header, so it must be one line of ASCII".into());
        }
        let sealed = self.vault.seal(&place(name), value)?;
        self.store.set_secret(name.into(), sealed, Event::SecretSet { name }.entry()?).await
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let sealed = self.store.secret(name).await?;
        sealed.map(|sealed| self.vault.unseal(&place(name), &sealed)).transpose()
    }
}
