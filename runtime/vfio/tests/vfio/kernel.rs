//! A real kernel, and the devices that `interop-tests/tiers/emulated-host --iommu` describes.
//!
//! Run this test binary there, with the arguments `kernel:: --ignored --test-threads 1`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use lazaret_vfio::{Host, Inventory, Lease, Rules, State, check};

use crate::{addresses, at, functions, is_quarantined, refusal, request, state, take, wait_for};

const EDU: &str = "0000:01:00.0";
const CARD: &str = "0000:02:00.0";
const AUDIO: &str = "0000:02:00.1";
const PHYSICAL: &str = "0000:03:00.0";
const VIRTUAL: &str = "0000:03:00.1";

fn host() -> Host {
    assert!(Path::new("/machine/iommu").exists(), "this would unbind a real machine's devices");
    Host::local()
}

fn hub(devices: &[&str]) -> Inventory {
    let inventory = Inventory::new(host());
    let devices: Vec<_> = devices.iter().map(|address| at(address)).collect();
    inventory.configure(&devices, Rules::default()).unwrap();
    inventory
}

fn problems(devices: &[&str]) -> Vec<&'static str> {
    let devices: Vec<_> = devices.iter().map(|address| at(address)).collect();
    check(&host(), &devices).iter().map(|problem| problem.code()).collect()
}

fn attribute(address: &str, name: &str) -> PathBuf {
    host().root.join(format!("sys/bus/pci/devices/{address}/{name}"))
}

fn driver(address: &str) -> Option<String> {
    let link = fs::read_link(attribute(address, "driver")).ok()?;
    Some(link.file_name()?.to_str()?.to_owned())
}

fn node(lease: &Lease) -> String {
    format!("/dev/vfio/{}", lease.gpus()[0].group)
}

/// Where `edu` keeps the address for its interrupts. A reset clears that, and the kernel restores it
/// only if it had turned them on.
const TRACE: u64 = 0x44;

fn leave_a_trace() {
    let config = File::options().write(true).open(attribute(EDU, "config")).unwrap();
    config.write_all_at(&[0x50], TRACE).unwrap();
}

fn has_a_trace() -> bool {
    let mut byte = [0];
    File::open(attribute(EDU, "config")).unwrap().read_exact_at(&mut byte, TRACE).unwrap();
    byte != [0]
}

/// Runs [`helper`] in another process, until it says that it is ready.
fn start(role: &str, change: impl FnOnce(&mut Command) -> &mut Command) -> Child {
    let mut command = Command::new("/proc/self/exe");
    command.args(["kernel::helper", "--exact", "--ignored", "--nocapture"]);
    command.env("LAZARET_TEST_ROLE", role).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = change(&mut command).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("ready")));
    child
}

fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

#[tokio::test]
#[ignore = "a part of other tests"]
async fn helper() {
    let Ok(role) = std::env::var("LAZARET_TEST_ROLE") else { return };
    let (mut _lease, mut _group) = (None, None);
    match role.as_str() {
        "holder" => _lease = Some(take(&hub(&[EDU]), 1, "doomed").await),
        "user" => assert_eq!(problems(&[EDU]), ["gpu_needs_root"]),
        node => _group = Some(File::options().read(true).write(true).open(node).unwrap()),
    }
    println!("ready");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

#[test]
#[ignore = "needs emulated-host --iommu"]
fn unfit_devices_are_refused_and_left_alone() {
    assert_eq!(problems(&[EDU, CARD]), [""; 0]);
    assert_eq!(problems(&["04:01.0"]), ["gpu_shared_group"]);
    assert!(problems(&["04:01.0", "04:02.0"]).contains(&"gpu_shared_group"));
    assert_eq!(problems(&["00:14.0"]), ["gpu_no_reset"]);
    assert_eq!(problems(&[PHYSICAL]), ["gpu_wrong_kind"]);
    assert_eq!(problems(&["66:00.0"]), ["gpu_missing"]);
    kill(start("user", |command| command.uid(4242)));
    for unfit in ["0000:04:01.0", "0000:00:14.0"] {
        hub(&[]).configure(&[at(CARD), at(unfit)], Rules::default()).unwrap_err();
        assert_eq!((driver(CARD).as_deref(), driver(unfit)), (Some("virtio-pci"), None));
    }
}

#[tokio::test]
#[ignore = "needs emulated-host --iommu"]
async fn a_card_is_taken_from_its_driver_leased_and_given_back() {
    let hub = hub(&[CARD]);
    let lease = take(&hub, 1, "a").await;
    assert_eq!([CARD, AUDIO].map(|function| driver(function).unwrap()), ["vfio-pci"; 2]);
    assert_eq!(functions(&lease), [at(CARD)]);
    let node = node(&lease);
    lease.give_to(4242).unwrap();
    kill(start(&node, |command| command.uid(4242)));
    drop(lease);
    assert_eq!((state(&hub, CARD), fs::metadata(node).unwrap().uid()), (State::Free, 0));
    assert_eq!(driver(CARD).unwrap(), "vfio-pci");

    hub.configure(&[], Rules::default()).unwrap();
    assert_eq!([CARD, AUDIO].map(driver), [Some("virtio-pci".into()), None]);
    assert_eq!(fs::read_to_string(attribute(CARD, "driver_override")).unwrap(), "(null)\n");
}

#[tokio::test]
#[ignore = "needs emulated-host --iommu"]
async fn the_reset_reaches_the_device() {
    let hub = hub(&[EDU]);
    let lease = take(&hub, 1, "a").await;
    leave_a_trace();
    assert!(has_a_trace());
    drop(lease);
    assert!(!has_a_trace());
}

#[tokio::test]
#[ignore = "needs emulated-host --iommu"]
async fn a_waiter_gets_the_device_of_a_holder_that_was_killed() {
    let hub = hub(&[EDU]);
    let holder = start("holder", |command| command);
    assert!(matches!(state(&hub, EDU), State::Leased(by) if by.pid == holder.id()));
    assert!(hub.try_lease(request(1, "a")).await.unwrap().is_none());
    let waiter = wait_for(&hub, 1, "a").await;
    leave_a_trace();
    kill(holder);
    let _lease = waiter.await.unwrap().unwrap();
    assert!(!has_a_trace());
}

#[test]
#[ignore = "needs emulated-host --iommu"]
fn a_restart_resets_the_device_of_a_holder_that_was_killed() {
    let holder = start("holder", |command| command);
    leave_a_trace();
    kill(holder);
    assert_eq!(state(&Inventory::new(host()), EDU), State::NeedsReset);
    assert_eq!(state(&hub(&[EDU]), EDU), State::Free);
    assert!(!has_a_trace());
}

#[tokio::test]
#[ignore = "needs emulated-host --iommu"]
async fn a_device_that_a_hypervisor_still_has_open_is_not_reset_leased_or_unbound() {
    let hub = hub(&[EDU, CARD]);
    let lease = take(&hub, 1, "a").await;
    let hypervisor = start(&node(&lease), |command| command);
    leave_a_trace();
    drop(lease);
    assert_eq!(state(&hub, EDU), State::NeedsReset);
    assert_eq!(hub.clear(at(EDU)).unwrap_err().code(), "gpu_in_use");
    hub.configure(&[at(CARD)], Rules::default()).unwrap();
    assert_eq!(driver(EDU).unwrap(), "vfio-pci");
    hub.configure(&[at(EDU), at(CARD)], Rules::default()).unwrap();

    let other = take(&hub, 1, "b").await;
    assert_eq!(addresses(&other), [at(CARD)]);
    assert!(hub.try_lease(request(1, "c")).await.unwrap().is_none());
    let waiter = wait_for(&hub, 1, "c").await;
    assert!(has_a_trace());
    kill(hypervisor);
    let _lease = waiter.await.unwrap().unwrap();
    assert!(!has_a_trace());
}

#[tokio::test]
#[ignore = "needs emulated-host --iommu"]
async fn a_device_that_can_no_longer_be_reset_is_quarantined() {
    let hub = hub(&[EDU]);
    let lease = take(&hub, 1, "a").await;
    fs::write(attribute(EDU, "reset_method"), "\n").unwrap();
    drop(lease);
    assert!(is_quarantined(&hub, EDU));
    hub.clear(at(EDU)).unwrap_err();
    fs::write(attribute(EDU, "reset_method"), "default").unwrap();
    assert_eq!(refusal(&hub, 1, "a").await, "gpu_quarantined");
    hub.clear(at(EDU)).unwrap();
    take(&hub, 1, "a").await;
}

#[tokio::test]
#[ignore = "needs emulated-host --iommu"]
async fn a_virtual_function_is_leased_while_the_host_keeps_the_card() {
    fs::write(attribute(PHYSICAL, "sriov_drivers_autoprobe"), "0").unwrap();
    fs::write(attribute(PHYSICAL, "sriov_numvfs"), "1").unwrap();
    let hub = hub(&[VIRTUAL]);
    assert_eq!(functions(&take(&hub, 1, "a").await), [at(VIRTUAL)]);
    assert!(hub.list().iter().any(|listed| listed.virtual_function));
    assert_eq!(state(&hub, VIRTUAL), State::Free);
    assert_eq!(driver(PHYSICAL).unwrap(), "nvme");
    hub.configure(&[], Rules::default()).unwrap();
    assert_eq!(driver(VIRTUAL), None);
    fs::write(attribute(PHYSICAL, "sriov_numvfs"), "0").unwrap();
}
