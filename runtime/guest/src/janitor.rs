//! Removes a runtime's cgroups and folder if its hub is killed. A hub that ends well does that
//! itself, and dismisses the janitor.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use lazaret_guest_protocol::frame;
use lazaret_guest_protocol::warden::Leftovers;
use rustix::process::{Pid, Signal};

const TRIES: u32 = 1000;
const PAUSE: Duration = Duration::from_millis(10);

pub(crate) fn run() -> io::Result<()> {
    let mut hub = crate::launch::take_channel()?;
    rustix::thread::set_name(c"lazaret-janitor")?;
    rustix::process::setsid()?;
    let Leftovers { cgroups, folder } = frame::read_blocking(&hub)?;
    let _ = io::copy(&mut hub, &mut io::sink());
    for _ in 0..TRIES {
        cgroups.iter().for_each(|cgroup| remove_cgroups(cgroup));
        // The folder names the cgroups, so the next hub needs it if any stays.
        if !cgroups.iter().any(|cgroup| cgroup.exists())
            && (fs::remove_dir_all(&folder).is_ok() || !folder.exists())
        {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

fn remove_cgroups(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir()).for_each(|c| remove_cgroups(&c));
    let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        let _ = rustix::process::kill_process(pid, Signal::KILL);
    }
    let _ = fs::remove_dir(folder);
}
