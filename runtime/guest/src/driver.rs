//! Runs the program that brings up a machine's GPUs, and gives the sandbox the devices that it makes.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use lazaret_guest_protocol::launch::{Content, Entry, Plan};
use lazaret_guest_protocol::machine::Driver;

pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Not a pipe, which a daemon that the program leaves behind would hold open.
const OUTPUT: &str = "/driver-output";
const LAST_WORDS: usize = 512;

pub(crate) fn load(driver: &Driver, plan: &mut Plan) -> io::Result<()> {
    show_image(&plan.entries)?;
    let before = devices()?;
    let (program, arguments) = driver.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let output = fs::File::create(OUTPUT)?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", PATH).stdin(Stdio::null());
    let status = command.stderr(output.try_clone()?).stdout(output).status()?;
    if !status.success() {
        let said = fs::read(OUTPUT)?;
        let last = said.get(said.len().saturating_sub(LAST_WORDS)..).unwrap_or_default();
        return Err(io::Error::other(format!(
            "{status}: {}",
            String::from_utf8_lossy(last).trim()
        )));
    }

    // Only new ones, so that no pattern can name the machine's own. The channel's may come late.
    let is_given = |path: &&PathBuf| {
        let path = path.to_string_lossy();
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(start) => path.starts_with(start),
            None => path == *pattern,
        };
        driver.devices.iter().any(matches) && !path.starts_with("/dev/vport")
    };
    let given: Vec<_> = devices()?.difference(&before).filter(is_given).cloned().collect();
    if given.is_empty() {
        return Err(io::Error::other(format!("it made none of {}", driver.devices.join(", "))));
    }
    for path in given {
        if path.symlink_metadata()?.file_type().is_char_device() {
            fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        }
        let content = Content::Host { source: path.clone(), optional: false };
        plan.entries.push(Entry { path, content });
    }
    Ok(())
}

fn devices() -> io::Result<BTreeSet<PathBuf>> {
    fs::read_dir("/dev")?.map(|entry| Ok(entry?.path())).collect()
}

/// Puts the image's folders in the machine's own root, where the kernel too looks for firmware.
fn show_image(entries: &[Entry]) -> io::Result<()> {
    for Entry { path, content } in entries {
        let is_free = path == Path::new("/usr") || path.symlink_metadata().is_err();
        match content {
            Content::Link(text) if is_free && !path.exists() => symlink(text, path)?,
            Content::Host { source, .. } if is_free && source.is_dir() => {
                fs::create_dir_all(path)?;
                rustix::mount::mount_bind(source, path)?;
            }
            _ => {}
        }
    }
    Ok(())
}
