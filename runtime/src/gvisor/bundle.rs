//! All that `runsc` sees of the host: itself, an OCI configuration, the guest, and the agent's root.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use lazaret_guest_protocol::HOSTNAME;
use lazaret_guest_protocol::gvisor::{ASIDE, DEVICES, ROOT, RUNSC, SERVED, SPARE};
use lazaret_guest_protocol::launch::{Content, Entry, IN_GVISOR};
use serde_json::json;

use crate::contents::Contents;
use crate::site::GUEST;

/// The folder of the keeper's that holds `config.json`.
pub(super) const BUNDLE: &str = "/bundle";
const GUEST_PATH: &str = "/lazaret-guest";

/// For the guest to set the sandbox up with, under gVisor. It drops them before any agent runs.
const CAPABILITIES: [&str; 6] = [
    "CAP_DAC_OVERRIDE",
    "CAP_NET_ADMIN",
    "CAP_SETFCAP",
    "CAP_SETUID",
    "CAP_SYS_ADMIN",
    "CAP_SYS_RESOURCE",
];

pub(super) struct Bundle {
    /// The keeper's root folder, parents first.
    pub(super) entries: Vec<Entry>,
    /// What the guest must bring into the agent's `/tmp`.
    pub(super) aside: Vec<(PathBuf, bool)>,
}

impl Bundle {
    /// Its files are the same for each of an agent's sandboxes, and go with the `contents`.
    pub(super) fn write(contents: &Contents, runsc: &Path) -> io::Result<Self> {
        let own = |name: &str| contents.folder.join(name);
        file(&own("guest"), GUEST)?;
        file(&own("config.json"), configuration().to_string().as_bytes())?;
        make_dev(&own("dev"))?;

        let host =
            |path, source| Entry { path, content: Content::Host { source, optional: false } };
        let served = |path: &Path| below(SERVED, path);
        let in_root = |path: &str| served(&below(ROOT, Path::new(path)));
        let mut entries = vec![
            host(RUNSC.into(), runsc.into()),
            host(Path::new(BUNDLE).join("config.json"), own("config.json")),
            host(served(Path::new(GUEST_PATH)), own("guest")),
            host(in_root("/dev"), own("dev")),
        ];
        // gVisor mounts the first four by itself, and cannot make their places in a read-only root.
        let outer = ["/dev", "/proc", "/sys", "/tmp", SPARE].map(|path| served(Path::new(path)));
        let inner = ["/in", "/out", "/proc", "/tmp"].map(in_root);
        entries.extend(
            outer.into_iter().chain(inner).map(|path| Entry { path, content: Content::Folder }),
        );

        let mut aside = Vec::new();
        for Entry { path, content } in &contents.entries {
            let place = if path.starts_with("/tmp") {
                aside.push((path.clone(), matches!(content, Content::Folder)));
                ASIDE
            } else {
                ROOT
            };
            entries.push(Entry { path: served(&below(place, path)), content: content.clone() });
        }
        Ok(Self { entries, aside })
    }
}

fn configuration() -> serde_json::Value {
    let namespaces = ["ipc", "mount", "network", "pid", "uts"].map(|kind| json!({ "type": kind }));
    json!({
        "ociVersion": "1.0.0",
        "hostname": HOSTNAME,
        "root": { "path": SERVED, "readonly": true },
        "process": {
            "args": [GUEST_PATH, IN_GVISOR],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "noNewPrivileges": true,
            "capabilities": { "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES },
        },
        "linux": { "namespaces": namespaces },
    })
}

/// The agent's `/dev`, with empty files for the guest to mount gVisor's devices on.
fn make_dev(dev: &Path) -> io::Result<()> {
    for folder in [dev, &dev.join("shm")] {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    DEVICES.iter().try_for_each(|name| file(&dev.join(name), &[]))?;
    [("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")]
        .iter()
        .try_for_each(|(name, text)| symlink(text, dev.join(name)))
}

/// Open to gVisor's user, whatever the hub's umask.
fn file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::write(path, bytes)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn below(folder: &str, path: &Path) -> PathBuf {
    Path::new(folder).join(path.strip_prefix("/").unwrap_or(path))
}
