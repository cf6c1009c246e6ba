//! Loading an agent: its digest, and errors that name what is missing and the fix.

use std::fs;
use std::path::Path;
use std::process::Command;

use lazaret_runtime::{Error, Spec, Tier, apparmor_profile};

use crate::child::output;
use crate::harness::*;

#[tokio::test]
async fn the_digest_is_of_what_the_sandbox_sees() {
    let hub = Hub::new();
    let script = hub.write("agent/main", "#!/bin/sh\necho one");
    let mut spec = command(&["./main"]);
    spec.files = Some(hub.path("agent"));
    let digest = async |spec: &Spec| hub.sandbox(spec.clone()).await.facts().code_digest.clone();
    let pool = hub.pool(spec.clone(), 0).await;
    let first = digest(&spec).await;
    hub.write("agent/.env", "not part of it");
    hub.write("agent/.env.local", "nor is this");
    assert_eq!(digest(&spec).await, first);

    fs::write(script, "#!/bin/sh\necho two").unwrap();
    assert_eq!(pool.take().await.unwrap().facts().code_digest, first);
    assert_eq!(finish(start(&pool).await).await.success(), "one");
    assert_eq!(hub.run(spec.clone()).await.success(), "two");

    let mut digests = vec![first, digest(&spec).await];
    hub.write("agent/data", "");
    digests.push(digest(&spec).await);
    set_mode(&hub.path("agent/data"), 0o644);
    digests.push(digest(&spec).await);
    fs::rename(hub.path("agent/data"), hub.path("agent/datum")).unwrap();
    digests.push(digest(&spec).await);
    spec.command.push("--flag".into());
    digests.push(digest(&spec).await);
    assert_eq!(digests.iter().collect::<std::collections::HashSet<_>>().len(), 6);
}

#[tokio::test]
async fn files_that_only_the_hub_can_read_reach_the_agent() {
    let hub = Hub::new();
    set_mode(&hub.write("agent/inner/prompt", "hello"), 0o600);
    set_mode(&hub.path("agent/inner"), 0o700);
    set_mode(&hub.path("agent"), 0o700);
    let mut spec = command(&["cat", "inner/prompt"]);
    spec.files = Some(hub.path("agent"));
    assert_eq!(hub.run(spec).await.success(), "hello");
}

#[tokio::test]
async fn a_virtual_environment_works_once_the_named_mounts_are_added() {
    if has_no_mounts() || lacks("python3") {
        return;
    }
    let hub = Hub::new();
    let (venv, base) = (hub.path("venv"), hub.path("base"));
    // An interpreter outside /usr, as pyenv and uv install them.
    let script = r#"umask 022; mkdir -p base/bin base/lib; cp /usr/bin/python3 base/bin
        ln -s "$(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))')" base/lib
        base/bin/python3 -m venv --without-pip venv
        echo 'word = "installed"' >"$(echo venv/lib/python*/site-packages)/library.py""#;
    output(Command::new("sh").args(["-ec", script]).current_dir(hub.home.path()));

    let program = venv.join("bin/python");
    let mut spec =
        command(&[program.to_str().unwrap(), "-c", "import library; print(library.word)"]);
    let refusal = hub.refusal(spec.clone()).await;
    assert!(refusal.contains(&format!("mounts = [{venv:?}]")), "{refusal}");

    spec.mounts.push(venv.clone());
    let refusal = hub.refusal(spec.clone()).await;
    assert!(refusal.contains(&format!("needs {}/bin/python3,", base.display())), "{refusal}");
    assert!(refusal.contains(&format!("mounts = [{venv:?}, {base:?}]")), "{refusal}");

    spec.mounts.push(base.clone());
    assert_eq!(hub.run(spec.clone()).await.success(), "installed");

    // The same inside `files`, with a copied interpreter: only `home` leads to the base.
    fs::remove_file(&program).unwrap();
    fs::copy(base.join("bin/python3"), &program).unwrap();
    spec.command[0] = "/agent/bin/python".into();
    (spec.files, spec.mounts) = (Some(venv), Vec::new());
    let refusal = hub.refusal(spec.clone()).await;
    assert!(refusal.contains(&format!("mounts = [{base:?}]")), "{refusal}");
    spec.mounts.push(base);
    assert_eq!(hub.run(spec).await.success(), "installed");
}

#[tokio::test]
async fn what_cannot_work_is_refused_by_name() {
    let hub = Hub::new();
    hub.write("agent/script", "#!/opt/none/bin/ruby\n");
    set_mode(&hub.write("agent/plain", ""), 0o644);
    std::os::unix::fs::symlink("loop", hub.path("agent/loop")).unwrap();
    let refused = async |change: &dyn Fn(&mut Spec), words: &str| {
        let mut spec = command(&["true"]);
        spec.files = Some(hub.path("agent"));
        change(&mut spec);
        let refusal = hub.refusal(spec).await;
        assert!(refusal.contains(words), "{words}: {refusal}");
    };
    for (program, words) in [
        ("", "names no program"),
        ("no-such-tool", "`no-such-tool` is not on the sandbox's PATH"),
        ("/agent/absent", "needs /agent/absent"),
        ("/agent/loop", "needs /agent/loop"),
        ("/agent/plain", "chmod +x"),
        ("/agent/script", "needs /opt/none/bin/ruby"),
    ] {
        refused(&|spec| spec.command = vec![program.into()], words).await;
    }
    for (mount, words) in [
        ("relative".into(), "is not a full path"),
        ("/".into(), "has for itself"),
        ("/proc/self".into(), "has for itself"),
        (hub.path("absent"), "cannot be opened"),
        (hub.path("site/state/sandboxes"), "is the hub's"),
    ] {
        let words = if rig().has_image() { "`mounts`" } else { words };
        refused(&|spec| spec.mounts = vec![mount.clone()], words).await;
    }
    refused(&|spec| spec.files = Some(hub.path("absent")), "is not a folder").await;
    refused(&|spec| spec.files = Some(hub.path("site/state")), "is the hub's").await;
    refused(&|spec| spec.limits.memory = 1, "limits.memory").await;
    refused(&|spec| spec.limits.disk = 0, "limits.disk").await;
    refused(&|spec| drop(spec.env.insert("A=B".into(), String::new())), "A=B").await;
}

#[tokio::test]
async fn a_tier_that_is_missing_is_never_replaced() {
    let mut spec = command(&["true"]);
    (spec.tier, spec.confidential) = (Tier::Confidential, None);
    let error = Hub::new().runtime.pool(spec, 1).await.unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }), "{error}");
    assert!(error.to_string().contains("`confidential` tier"), "{error}");
}

#[test]
fn the_apparmor_profile_attaches_to_exactly_the_given_path() {
    let profile = apparmor_profile(Path::new("/opt/my tools/*\"/lazaret"));
    assert!(
        profile.contains(r#"profile lazaret "/opt/my tools/\052\042/lazaret" flags"#),
        "{profile}"
    );
}
