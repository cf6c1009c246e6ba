//! What only the `gvisor` tier has: `runsc`, and what keeps that in its place.

use std::fs;
use std::process::Command;

use lazaret_runtime::Tier;

use crate::child::output;
use crate::harness::*;

#[track_caller]
fn is_not_gvisor() -> bool {
    only_where(rig().is_gvisor(), "gVisor")
}

#[tokio::test]
async fn the_agent_talks_to_gvisors_kernel_and_the_log_names_its_release() {
    if is_not_gvisor() {
        return;
    }
    let hub = Hub::new();
    let mut spec = shell("grep -c gvisor /proc/cmdline");
    spec.gvisor.platform = Some("ptrace".into());
    let sandbox = hub.sandbox(spec).await;
    let facts = sandbox.facts().clone();
    assert_eq!((facts.tier, facts.landlock, facts.no_boundary), (Tier::Gvisor, false, None));
    let release = facts.hypervisor.unwrap().replace("runsc", "runsc version");
    assert_eq!(output(Command::new("runsc").arg("--version")).lines().next(), Some(&*release));
    let run = sandbox.run(Default::default(), std::sync::Arc::new(NoEgress));
    assert_eq!(finish(run).await.success(), "1");
}

#[tokio::test]
async fn runsc_itself_has_none_of_the_hosts_files_or_networks() {
    if is_not_gvisor() {
        return;
    }
    let hub = Hub::new();
    let (watch, secret) = (hub.watch(), hub.write("secret", "host"));
    let _sandbox = hub.sandbox(shell("true")).await;
    // The warden and the keeper come first in the line of descent, and stay outside.
    let processes = watch.until(1).await.concat();
    let inside: Vec<_> =
        processes.iter().filter(|&&pid| status(pid, "NSpid").unwrap().contains('\t')).collect();
    assert!(
        inside.len() >= 3 && inside.len() + 2 == processes.len(),
        "{inside:?} of {processes:?}"
    );
    for pid in inside {
        assert!(fs::metadata(format!("/proc/{pid}/root{}", secret.display())).is_err());
        let network = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        assert_ne!(network(&pid.to_string()), network("self"));
        assert_eq!(status(*pid, "NoNewPrivs").unwrap(), "1");
    }
}

#[tokio::test]
async fn a_runsc_that_cannot_work_is_named_and_leaves_nothing() {
    if is_not_gvisor() {
        return;
    }
    let hub = Hub::new();
    let script = hub.path("script");
    output(
        Command::new("sh")
            .args(["-c", r#"printf '#!/bin/sh\necho runsc version 1' >"$0"; chmod 755 "$0""#])
            .arg(&script),
    );
    for (program, platform, words) in [
        (Some(hub.path("absent")), None, "absent is not an executable file"),
        (Some("/usr/bin/true".into()), None, "is not gVisor's runsc"),
        (Some(script), None, "must be statically linked"),
        (None, Some("kvm".into()), "use the microvm tier"),
    ] {
        let mut spec = shell("true");
        (spec.gvisor.program, spec.gvisor.platform) = (program, platform);
        let refusal = hub.refusal(spec).await;
        assert!(refusal.contains(words), "{refusal}");
    }
    let places = footprint(&hub.path("site/state"));
    let holds_a_folder =
        |place| fs::read_dir(place).unwrap().flatten().any(|entry| entry.path().is_dir());
    eventually("nothing is left", || !places.iter().any(holds_a_folder)).await;
    assert!(!has_mounts_in(hub.home.path()));
}

#[tokio::test]
async fn a_change_to_a_mount_reaches_a_running_agent() {
    if has_no_mounts() {
        return;
    }
    let hub = Hub::new();
    let file = hub.write("data/file", "old");
    let mut spec =
        shell(&format!("cat {0}; until grep -q new {0}; do sleep 0.05; done", file.display()));
    spec.mounts = vec![hub.path("data")];
    let mut run = hub.start(spec).await;
    assert_eq!(run.next().await, Some(lazaret_runtime::Event::Stdout("old".into())));
    fs::rename(hub.write("data/next", "new"), file).unwrap();
    finish(run).await.success();
}
