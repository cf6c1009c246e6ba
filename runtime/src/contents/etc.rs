//! An agent's `/etc`: its image's, if it has one, with the few files that every sandbox has for
//! itself. None of them says anything of the host.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use lazaret_guest_protocol::launch::{Content, Entry};
use lazaret_guest_protocol::{AGENT_ID, CA_BUNDLE, HOSTNAME};
use rustix::fs::{AtFlags, CWD, Timestamps};

use crate::{Spec, Tier};

/// Each name of a file counts, so hard links cannot make the copy larger than this.
const LARGEST: u64 = 256 << 20;
const ENTRY: u64 = 4096;

/// Distributions disagree on where the system's bundle is.
const OTHER_BUNDLES: [&str; 3] =
    ["etc/ssl/cert.pem", "etc/pki/tls/cert.pem", "etc/pki/tls/certs/ca-bundle.crt"];
const FOLDERS: [&str; 6] =
    ["etc", "etc/ssl", "etc/ssl/certs", "etc/pki", "etc/pki/tls", "etc/pki/tls/certs"];

/// Writes `etc` in `own`, with a place for each of the `entries` that is to be mounted in it.
pub(super) fn write(spec: &Spec, entries: &[Entry], own: &Path) -> io::Result<()> {
    let of_image = spec.image.as_ref().map(|image| image.tree.join("etc"));
    if let Some(etc) = of_image.filter(|etc| etc.symlink_metadata().is_ok_and(|etc| etc.is_dir())) {
        copy(&etc, &own.join("etc"), &mut { LARGEST })?;
    }
    // Parents first, so that no link of the image's is left on the way to anything written below.
    for folder in FOLDERS.map(|folder| own.join(folder)) {
        if folder.ends_with("certs") || !folder.symlink_metadata().is_ok_and(|found| found.is_dir())
        {
            remove(&folder)?;
            fs::create_dir(folder)?;
        }
    }
    // What is measured must be the same on every hub, so such a machine is sent its authority.
    let measured = spec.tier == Tier::Confidential;
    let passwd = format!(
        "agent:x:{AGENT_ID}:{AGENT_ID}::/tmp:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    );
    for (path, text) in [
        ("etc/passwd", passwd.as_str()),
        ("etc/group", &format!("agent:x:{AGENT_ID}:\nnogroup:x:65534:\n")),
        ("etc/hosts", &format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n")),
        ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
        ("etc/resolv.conf", "nameserver 127.0.0.1\n"),
        (CA_BUNDLE.trim_start_matches('/'), if measured { "" } else { &spec.ca_certificate }),
    ] {
        remove(&own.join(path))?;
        fs::write(own.join(path), text)?;
    }
    for path in OTHER_BUNDLES.map(|path| own.join(path)) {
        remove(&path)?;
        symlink(CA_BUNDLE, path)?;
    }
    for entry in entries.iter().filter(|entry| entry.path.starts_with("/etc")) {
        make_place(entry, own)?;
    }
    even_out(own, true, measured)
}

/// Only an agent with no image has such entries, so the only links here are those made above.
fn make_place(Entry { path, content }: &Entry, own: &Path) -> io::Result<()> {
    let place = own.join(path.strip_prefix("/").unwrap_or(path));
    if place.symlink_metadata().is_ok() {
        return Ok(());
    }
    place.parent().map_or(Ok(()), fs::create_dir_all)?;
    match content {
        Content::Host { source, .. } if !source.is_dir() => fs::write(place, ""),
        Content::Link(text) => symlink(text, place),
        _ => fs::create_dir(place),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

fn copy(from: &Path, to: &Path, room: &mut u64) -> io::Result<()> {
    let (kind, size) = from.symlink_metadata().map(|found| (found.file_type(), found.len()))?;
    let too_large = || io::Error::other("the image's holds more than 256 MiB");
    *room = room.checked_sub(size.max(ENTRY)).ok_or_else(too_large)?;
    if kind.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if kind.is_file() {
        fs::copy(from, to)?;
    } else if kind.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(&name), room)?;
        }
    }
    Ok(())
}

/// Opens a tree to the agent whatever the hub's umask, and dates it to 1970, so that a disk made
/// from it is the same each time. The agent's own files keep their times, which Python compares,
/// unless they are `measured`.
fn even_out(path: &Path, dating_files: bool, measured: bool) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            let child = entry?.path();
            even_out(
                &child,
                dating_files && (measured || !child.ends_with("own/agent")),
                measured,
            )?;
        }
    } else if metadata.is_file() && !dating_files {
        return Ok(());
    }
    if !metadata.is_symlink() {
        let mode = if metadata.mode() & 0o111 == 0 { 0o644 } else { 0o755 };
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    let (last_access, last_modification) = Default::default();
    let times = Timestamps { last_access, last_modification };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
