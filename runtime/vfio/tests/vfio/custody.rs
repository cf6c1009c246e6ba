//! Resets, quarantine, recovery, and giving devices back.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::thread;

use lazaret_vfio::{Rules, State};
use serde_json::{Value, json};

use crate::machine::{A, AUDIO, B, GPU, Machine};
use crate::{addresses, at, is_quarantined, refusal, request, state, take, wait_for};

const LEASED: &str = r#"{"leased":{"agent":"a","partner":null,"pid":1,"since":1}}"#;

/// A record of version 1, for a device that was taken from the `nvidia` driver.
fn leave_record(machine: &Machine, condition: &str) {
    drop(machine.hub(&[A], Rules::default()));
    machine.was_reset(A);
    machine.write("sys/bus/pci/drivers/nvidia/bind", "");
    let former = json!({A: {"driver": "nvidia", "driver_override": null}});
    let record = format!(r#"{{"version":1,"condition":{condition},"former":{former}}}"#);
    fs::write(machine.record(A), record).unwrap();
}

fn was_given_back(machine: &Machine) -> bool {
    machine.read("sys/bus/pci/drivers/nvidia/bind") == A
}

#[tokio::test]
async fn a_device_is_reset_before_and_after_a_lease_and_others_see_who_has_it() {
    let machine = Machine::new();
    let hub = machine.hub(&[A], Rules::default());
    assert!(machine.was_reset(A));
    let lease = take(&hub, 1, "a\x1b[2J@p").await;
    assert!(machine.was_reset(A));

    let mut shown = serde_json::to_value(&machine.onlooker().list()[0]).unwrap();
    assert!(shown["since"].take().as_u64().unwrap() > 1_700_000_000);
    let expected = json!({
        "address": A, "vendor": "10de", "device": "2330", "group": 1, "virtual_function": false,
        "driver": "vfio-pci", "state": "leased", "agent": "a?[2J", "partner": "p",
        "pid": std::process::id(), "since": null,
    });
    assert_eq!(shown, expected);

    // Nothing that another process does may disturb the tenant.
    assert_eq!(machine.hub(&[A], Rules::default()).clear(at(A)).unwrap_err().code(), "gpu_in_use");
    assert!(!machine.was_reset(A));
    drop(lease);
    assert!(machine.was_reset(A));
    assert_eq!(state(&machine.onlooker(), A), State::Free);
    assert_eq!(fs::metadata(&machine.host.records).unwrap().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn the_nodes_are_the_tenants_alone_and_only_during_the_lease() {
    let machine = Machine::new();
    machine.set(A, "vfio-dev/vfio0/dev", "");
    machine.write("dev/vfio/devices/vfio0", "");
    let nodes = ["dev/vfio/1", "dev/vfio/devices/vfio0"].map(|node| machine.path(node));
    let owners = || nodes.each_ref().map(|n| fs::metadata(n).map(|m| (m.uid(), m.mode())).unwrap());
    let lease = take(&machine.hub(&[A], Rules::default()), 1, "a").await;
    let own = owners()[0].0;
    let tenant = if own == 0 { 4242 } else { own };
    fs::set_permissions(&nodes[0], Permissions::from_mode(0o666)).unwrap();
    lease.give_to(tenant).unwrap();
    assert_eq!(owners(), [(tenant, 0o100_600); 2]);
    fs::set_permissions(&nodes[1], Permissions::from_mode(0o666)).unwrap();
    // Even if it comes back unfit.
    machine.unset(A, "reset");
    drop(lease);
    assert_eq!(owners(), [(own, 0o100_600); 2]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_reset_quarantines_until_a_reset_works_for_the_operator() {
    let machine = Machine::new();
    let hub = machine.hub(&[A], Rules::default());
    let lease = take(&hub, 1, "a").await;
    let waiter = wait_for(&hub, 1, "b").await;
    machine.break_reset(A);
    drop(lease);
    assert!(is_quarantined(&hub, A));
    assert_eq!(waiter.await.unwrap().unwrap_err().code(), "gpu_quarantined");
    assert_eq!(machine.onlooker().clear(at(A)).unwrap_err().code(), "gpu_reset_failed");

    drop(hub);
    machine.mend_reset(A);
    let restarted = machine.hub(&[A], Rules::default());
    assert_eq!(refusal(&restarted, 1, "b").await, "gpu_quarantined");
    machine.onlooker().clear(at(A)).unwrap();
    assert!(machine.was_reset(A));
    take(&restarted, 1, "b").await;
    assert_eq!(restarted.clear(at(B)).unwrap_err().code(), "gpu_not_listed");
}

#[tokio::test]
async fn a_device_that_has_gone_bad_is_quarantined_and_another_is_leased() {
    type Fault = fn(&Machine);
    let faults: [Fault; _] = [
        |m| m.break_reset(A),
        |m| m.break_reset(AUDIO),
        |m| m.set(A, "config", [0xff; 12]),
        |m| m.set(A, "config", [0xde, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 2, 3]),
        |m| m.set(A, "config", []),
        |m| m.add("0000:41:01.0", GPU, 1),
        |m| m.set(A, "sriov_numvfs", "1\n"),
        |m| m.bind(AUDIO, "snd_hda_intel"),
        |m| fs::remove_dir_all(m.attribute(A, "")).unwrap(),
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        let machine = Machine::new();
        machine.add(AUDIO, 0x04_0300, 1);
        let hub = machine.hub(&[A, B], Rules::default());
        fault(&machine);
        assert_eq!(addresses(&take(&hub, 1, "a").await), [at(B)], "fault {number}");
        assert!(is_quarantined(&hub, A), "fault {number}");
    }
}

#[test]
fn a_virtual_function_keeps_its_variant_driver_and_is_known_by_its_class() {
    let machine = Machine::new();
    machine.set(A, "physfn", "");
    machine.bind(A, "xe_vfio_pci");
    machine.set(A, "config", [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 2, 3]);
    let hub = machine.hub(&[A], Rules::default());
    assert_eq!(state(&hub, A), State::Free);
    assert_eq!(machine.read("sys/bus/pci/drivers/xe_vfio_pci/unbind"), "");
    machine.set(A, "config", [0xff; 12]);
    assert_eq!(hub.clear(at(A)).unwrap_err().code(), "gpu_reset_failed");
}

#[tokio::test]
async fn a_record_that_makes_no_sense_is_a_quarantine() {
    for record in ["", "\x1b[2J", r#"{"version":2,"condition":"clean","former":{}}"#] {
        let machine = Machine::new();
        let hub = machine.hub(&[A], Rules::default());
        fs::write(machine.record(A), record).unwrap();
        assert_eq!(refusal(&hub, 1, "a").await, "gpu_quarantined");
        assert!(is_quarantined(&machine.hub(&[A], Rules::default()), A));
        hub.clear(at(A)).unwrap();
        take(&hub, 1, "a").await;
    }
}

#[tokio::test]
async fn nothing_goes_out_without_a_record_or_with_a_group_that_may_be_in_use() {
    for obstacle in ["var/gpus/0000:41:00.0.draft", "dev/vfio/1"] {
        let machine = Machine::new();
        let hub = machine.hub(&[A], Rules::default());
        let _ = fs::remove_file(machine.path(obstacle));
        fs::create_dir(machine.path(obstacle)).unwrap();
        assert_eq!(hub.try_lease(request(1, "a")).await.unwrap_err().code(), "gpu_io");
        assert!(!is_quarantined(&hub, A));
    }
}

#[test]
fn what_a_dead_holder_left_is_reset_at_the_next_start() {
    let machine = Machine::new();
    leave_record(&machine, LEASED);
    assert_eq!(state(&machine.onlooker(), A), State::NeedsReset);
    assert_eq!(state(&machine.hub(&[A], Rules::default()), A), State::Free);
    assert!(machine.was_reset(A));
}

#[test]
fn the_former_driver_is_recorded_before_it_is_unbound() {
    let machine = Machine::new();
    machine.bind(A, "nvidia");
    assert!(is_quarantined(&machine.hub(&[A], Rules::default()), A), "nothing here binds it");
    assert_eq!(machine.read("sys/bus/pci/drivers/nvidia/unbind"), A);
    assert_eq!(fs::read(machine.attribute(A, "driver_override")).unwrap(), b"vfio-pci");

    // A second try, from where the first left off, must not forget it.
    machine.unset(A, "driver");
    machine.onlooker().clear(at(A)).unwrap_err();
    let record: Value = serde_json::from_slice(&fs::read(machine.record(A)).unwrap()).unwrap();
    assert_eq!(record["former"][A]["driver"], "nvidia");
}

#[tokio::test]
async fn a_device_goes_back_when_nobody_lists_it_or_holds_it() {
    let machine = Machine::new();
    leave_record(&machine, "\"clean\"");
    let [hub, other] = [(); 2].map(|()| machine.hub(&[A], Rules::default()));
    other.configure(&[], Rules::default()).unwrap();
    assert!(!was_given_back(&machine));
    let lease = take(&hub, 1, "a").await;
    hub.configure(&[], Rules::default()).unwrap();
    assert!(!was_given_back(&machine));
    drop(lease);
    assert!(was_given_back(&machine));
    assert!(hub.list().is_empty());
}

#[test]
fn a_device_that_was_unlisted_between_runs_goes_back_only_after_a_reset() {
    let machine = Machine::new();
    leave_record(&machine, LEASED);
    machine.break_reset(A);
    let hub = machine.hub(&[], Rules::default());
    assert!(is_quarantined(&hub, A) && !was_given_back(&machine));
    machine.mend_reset(A);
    hub.configure(&[], Rules::default()).unwrap();
    assert!(is_quarantined(&hub, A) && !was_given_back(&machine));
    hub.clear(at(A)).unwrap();
    hub.configure(&[], Rules::default()).unwrap();
    assert!(was_given_back(&machine));
}

#[test]
fn an_unlisted_device_that_the_host_has_again_is_left_alone() {
    let machine = Machine::new();
    leave_record(&machine, LEASED);
    machine.bind(A, "nvidia");
    assert!(machine.hub(&[], Rules::default()).list().is_empty());
    assert!(!machine.was_reset(A));
    assert_eq!(machine.read("sys/bus/pci/drivers/nvidia/unbind"), "");
}

#[test]
fn records_that_others_could_have_written_are_not_acted_on() {
    let machine = Machine::new();
    leave_record(&machine, LEASED);
    fs::set_permissions(&machine.host.records, Permissions::from_mode(0o777)).unwrap();
    let hub = machine.hub(&[], Rules::default());
    assert_eq!(hub.clear(at(A)).unwrap_err().code(), "gpu_records_unsafe");
    assert!(!machine.was_reset(A));
}

#[test]
fn a_device_that_the_operator_had_put_on_vfio_is_only_forgotten() {
    let machine = Machine::new();
    let hub = machine.hub(&[A], Rules::default());
    machine.was_reset(A);
    hub.configure(&[], Rules::default()).unwrap();
    assert!(hub.list().is_empty() && !machine.was_reset(A));
}

#[test]
fn nothing_is_unbound_unless_that_can_be_recorded() {
    let machine = Machine::new();
    drop(machine.hub(&[B], Rules::default()));
    machine.bind(A, "nvidia");
    fs::create_dir(machine.record(A).with_extension("draft")).unwrap();
    machine.hub(&[A], Rules::default());
    assert_eq!(machine.read("sys/bus/pci/drivers/nvidia/unbind"), "");
}

#[test]
fn a_drivers_name_in_a_record_is_no_path() {
    let machine = Machine::new();
    leave_record(&machine, "\"clean\"");
    let record = fs::read_to_string(machine.record(A)).unwrap();
    fs::write(machine.record(A), record.replace("nvidia", "../drivers/nvidia")).unwrap();
    machine.hub(&[], Rules::default());
    assert!(!was_given_back(&machine));
}

/// Makes whoever opens the file wait until the test opens its other end.
fn make_pipe(path: &Path) {
    fs::remove_file(path).unwrap();
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

#[test]
fn a_quarantine_stands_while_it_is_being_cleared() {
    let machine = Machine::new();
    leave_record(&machine, r#"{"quarantined":"\u001b[2J"}"#);
    machine.bind(A, "nvidia");
    let steps = ["sys/bus/pci/drivers/nvidia/unbind", "sys/bus/pci/drivers_probe"];
    steps.iter().for_each(|step| make_pipe(&machine.path(step)));
    let midway = thread::scope(|scope| {
        scope.spawn(|| machine.onlooker().clear(at(A)));
        machine.read(steps[0]);
        let midway = state(&machine.onlooker(), A);
        machine.read(steps[1]);
        midway
    });
    assert_eq!(midway, State::Quarantined { reason: "?[2J".into() });
}

#[tokio::test]
async fn a_quarantine_that_comes_just_before_the_lock_is_seen() {
    let machine = Machine::new();
    let hub = machine.hub(&[A], Rules::default());
    let (record, next) = (machine.record(A), machine.path("next"));
    let clean = fs::read(&record).unwrap();
    fs::write(&next, r#"{"version":1,"condition":{"quarantined":""},"former":{}}"#).unwrap();
    make_pipe(&record);
    thread::spawn(move || {
        let mut first_look = fs::File::create(&record).unwrap();
        fs::rename(next, record).unwrap();
        first_look.write_all(&clean).unwrap();
    });
    assert!(hub.try_lease(request(1, "a")).await.unwrap().is_none());
}
