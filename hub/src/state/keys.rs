//! The files under `keys/`.

use zeroize::Zeroizing;

use super::{Folder, create_private};
use crate::refusal::{Refusal, Result};
use crate::text;

pub(super) const MISSING: &str =
    "this key is missing; restore it from a backup, or for a replica from another replica";

/// Reads a file under `keys/`. It is made only while the store is new: a key that goes
/// missing later must be restored, since a new one would silently orphan what the old one made.
pub(super) fn key_file(
    folder: &Folder,
    name: &str,
    generate: impl FnOnce() -> Result<Zeroizing<String>>,
) -> Result<Zeroizing<String>> {
    let keys = folder.path().join("keys");
    let path = keys.join(name);
    if !path.exists() {
        if !folder.may_make_keys() {
            return Err(Refusal::file(&path, MISSING));
        }
        let content = generate()?;
        let made =
            std::fs::create_dir_all(&keys).and_then(|()| create_private(&path, content.as_bytes()));
        // Another replica that shares the folder may have been quicker.
        made.or_else(
            |error| if path.exists() { Ok(()) } else { Err(Refusal::file(&path, error)) },
        )?;
    }
    text::read(&path).map(Zeroizing::new)
}
