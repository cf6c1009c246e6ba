//! Addresses, groups, and what makes a host or a device unfit.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use lazaret_vfio::{Address, Rules, check};

use crate::machine::{A, AUDIO, B, GPU, Machine};
use crate::{at, functions, take};

#[test]
fn addresses_are_read_in_each_usual_form_and_no_other() {
    for text in ["0000:4a:1f.7", "4a:1f.7", "4A:1F.7", "00000000:4A:1F.7"] {
        assert_eq!(at(text).to_string(), "0000:4a:1f.7");
    }
    assert_eq!(serde_json::to_string(&at("10000:01:00.0")).unwrap(), "\"10000:01:00.0\"");
    assert_eq!(serde_json::from_str::<Address>("\"41:00.0\"").unwrap(), at(A));
    for text in ["", "41:00", "41:20.0", "41:00.8", "+1:00.0", "1:0.0", "../41:00.0", "\x1b[2Jé"] {
        let message = text.parse::<Address>().unwrap_err().to_string();
        assert!(message.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{message:?}");
    }
}

#[test]
fn each_defect_is_named_and_stops_the_configuration() {
    type Defect = fn(&Machine);
    let defects: [(&str, Defect); _] = [
        ("gpu_no_iommu", |m| {
            m.unset(A, "iommu_group");
            fs::remove_dir_all(m.path("sys/kernel/iommu_groups")).unwrap();
        }),
        ("gpu_no_iommu", |m| m.unset(A, "iommu_group")),
        ("gpu_no_iommu", |m| m.set(A, "iommu_group/name", "vfio-noiommu\n")),
        ("gpu_unsafe_interrupts", |m| m.write("sys/kernel/irq/9/chip_name", "IO-APIC\n")),
        ("gpu_unsafe_interrupts", |m| {
            m.write("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", "Y\n");
        }),
        ("gpu_acs_override", |m| m.write("proc/cmdline", "ro pcie_acs_override=downstream\n")),
        ("gpu_no_vfio", |m| fs::remove_dir_all(m.path("sys/bus/pci/drivers/vfio-pci")).unwrap()),
        ("gpu_records_unsafe", |m| {
            fs::create_dir_all(&m.host.records).unwrap();
            fs::set_permissions(&m.host.records, Permissions::from_mode(0o777)).unwrap();
        }),
        ("gpu_missing", |m| fs::remove_dir_all(m.attribute(A, "")).unwrap()),
        ("gpu_wrong_kind", |m| m.set(A, "class", "0x060400\n")),
        ("gpu_wrong_kind", |m| {
            m.set(A, "class", "0x010802\n");
            m.bind(A, "nvme");
        }),
        ("gpu_wrong_kind", |m| {
            m.set(A, "class", "0x020000\n");
            m.bind(A, "igb");
        }),
        ("gpu_no_reset", |m| m.unset(A, "reset")),
        ("gpu_no_reset", |m| m.set(A, "reset_method", "")),
        ("gpu_no_reset", |m| m.set(A, "reset_method", "pm bus\n")),
        ("gpu_boot_display", |m| m.set(A, "boot_vga", "1\n")),
        ("gpu_has_virtual_functions", |m| m.set(A, "sriov_numvfs", "4\n")),
        ("gpu_shared_group", |m| m.add("0000:41:01.0", 0x04_0300, 1)),
        ("gpu_shared_group", |m| m.add(AUDIO, 0x01_0601, 1)),
        ("gpu_shared_group", |m| m.add(AUDIO, GPU, 1)),
        ("gpu_shared_group", |m| m.set(A, "iommu_group/devices/AMDI0020:00", "")),
        ("gpu_shared_group", |m| {
            m.add(AUDIO, 0x04_0300, 1);
            m.set(A, "physfn", "");
        }),
        ("gpu_shared_group", |m| {
            m.add(AUDIO, 0x04_0300, 1);
            m.set(A, "class", "0x0c0330\n");
        }),
        ("gpu_io", |m| m.set(A, "resource", "0x10 0x0 0x14220c\n")),
    ];
    for (number, (code, defect)) in defects.into_iter().enumerate() {
        let machine = Machine::new();
        assert_eq!(machine.problems(&[A]), [""; 0]);
        defect(&machine);
        assert_eq!(machine.problems(&[A]), [code], "defect {number}");
        let inventory = machine.onlooker();
        assert_eq!(inventory.configure(&[at(A)], Rules::default()).unwrap_err().code(), code);
        assert!(inventory.list().is_empty());
    }
}

#[test]
fn all_problems_are_named_at_once_and_nothing_is_written() {
    let machine = Machine::new();
    machine.add("0000:41:01.0", GPU, 1);
    machine.add("0000:42:01.0", 0x02_0000, 2);
    machine.unset(B, "reset");
    let problems = check(&machine.host, &[at(A), at("41:01.0"), at(B), at(B)]);
    let causes: Vec<_> = problems.iter().map(|problem| problem.cause()).collect();
    let expected = [
        "0000:41:00.0 and 0000:41:01.0 are both listed, and share IOMMU group 1",
        "the kernel has no way to reset 0000:42:00.0",
        "0000:42:00.0 shares IOMMU group 2 with 0000:42:01.0",
        "0000:42:00.0 is listed twice",
    ];
    assert_eq!(causes, expected);
    assert_eq!(problems[3].to_string(), "0000:42:00.0 is listed twice; list it once");
    assert!(!machine.host.records.exists());
}

#[test]
fn another_users_records_are_refused() {
    let mut machine = Machine::new();
    fs::create_dir_all(&machine.host.records).unwrap();
    // Only root can give a folder away, and to anyone else root's are another user's.
    if std::os::unix::fs::chown(&machine.host.records, Some(4242), None).is_err() {
        machine.host.records = "/".into();
    }
    assert_eq!(machine.problems(&[A]), ["gpu_records_unsafe"]);
}

#[test]
fn a_hub_without_gpus_needs_and_touches_nothing() {
    let machine = Machine::new();
    fs::remove_dir_all(machine.path("sys")).unwrap();
    assert_eq!(machine.hub(&[], Rules::default()).capacity(), 0);
    assert!(!machine.host.records.exists());
}

#[tokio::test]
async fn a_card_brings_those_of_its_own_functions_that_can_be_reset() {
    let machine = Machine::new();
    machine.add("0000:40:01.1", 0x06_0400, 1);
    machine.bind("0000:40:01.1", "pcieport");
    machine.add(AUDIO, 0x04_0300, 1);
    machine.add("0000:41:00.2", 0x0c_0330, 1);
    machine.unset("0000:41:00.2", "reset");
    machine.set(A, "vfio-dev/vfio7/dev", "");
    machine.write("dev/vfio/devices/vfio7", "");

    let lease = take(&machine.hub(&[A], Rules::default()), 1, "a").await;
    assert_eq!(functions(&lease), [at(A), at(AUDIO)]);
    let gpu = &lease.gpus()[0];
    assert_eq!(gpu.functions[0].cdev, Some(machine.path("dev/vfio/devices/vfio7")));
    assert_eq!((gpu.group, &gpu.functions[1].cdev), (1, &None));
    assert!(machine.was_reset(AUDIO) && !machine.was_reset("0000:40:01.1"));
}

#[test]
fn the_window_holds_every_64_bit_bar() {
    let machine = Machine::new();
    let bars = [
        "0x0000206002000000 0x0000206002ffffff 0x000000000014220c",
        "0x0 0x0 0x0",
        "0x0000202000000000 0x0000203fffffffff 0x000000000014220c",
        "0x0 0x0 0x0",
        "0x00000000f0000000 0x00000000f0ffffff 0x0000000000040200",
        "0x0 0x0 0x0",
        "0x0 0x0 0x0",
        // This one is for the virtual functions that it might have.
        "0x0000300000000000 0x000030ffffffffff 0x000000000014220c",
    ];
    machine.set(A, "resource", bars.join("\n"));
    assert_eq!(machine.hub(&[A, B], Rules::default()).largest_window(), 256 << 30);
    assert_eq!(machine.hub(&[B], Rules::default()).largest_window(), 2 << 20);
}
