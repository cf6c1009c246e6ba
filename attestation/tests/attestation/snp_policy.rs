//! Each key of a policy's `snp` table, on evidence that fails that key and no other.

use lazaret_attestation::{Unchecked, appraise, inspect};
use lazaret_attester::simulated::Platform;

use crate::simulation::*;

const CURRENT_TCB: usize = 0x38;
const COMMITTED_TCB: usize = 0x1e0;
const LAUNCH_TCB: usize = 0x1f0;
const COMMITTED_BUILD: usize = 0x1ec;

/// Each component's name, its byte in a TCB, and its level on the simulated platform.
const COMPONENTS: [(&str, usize, u8); 4] =
    [("bootloader", 0, 4), ("tee", 1, 1), ("snp", 6, 29), ("microcode", 7, 222)];
const PROVISIONAL: &str = "snp.allow_provisional_firmware = true\n";

fn patched(offset: usize, bytes: &[u8]) -> Platform {
    Platform::snp().patch(offset, bytes)
}

/// The simulated platform's own levels.
fn floor(more: &str) -> String {
    format!("snp.floors.milan = {{ bootloader = 4, tee = 1, snp = 29, microcode = 222{more} }}\n")
}

#[test]
fn each_component_of_each_tcb_must_reach_the_floor() {
    assert_accepts(&floor(""), &Platform::snp());
    for (name, byte, level) in COMPONENTS {
        let (lower, higher) = (level - 1, level + 1);
        let raised = floor("").replace(&format!("{name} = {level}"), &format!("{name} = {higher}"));
        let says = format!("reported {name} is {level} and must be at least {higher}");
        assert_says(&raised, &Platform::snp(), "tcb_below_floor", &says);

        for (which, offset) in [("launch", LAUNCH_TCB), ("committed", COMMITTED_TCB)] {
            let says = format!("{which} {name} is {lower} and must be at least {level}");
            let old = patched(offset + byte, &[lower]);
            assert_says(&(floor("") + PROVISIONAL), &old, "tcb_below_floor", &says);
        }
    }
}

#[test]
fn a_floor_holds_for_its_product_only() {
    let genoa = floor("").replace("milan", "genoa");
    assert_says(&genoa, &Platform::snp(), "tcb_below_floor", "no floor for Milan");
    assert_accepts(&(genoa.replace("222", "255") + &floor("")), &Platform::snp());
}

#[test]
fn a_missing_floor_is_never_reported_as_checked() {
    let evidence = evidence(&Platform::snp());
    let envelope = serde_json::to_vec(&evidence).unwrap();
    let waiver = "snp.allow_missing_floor = true";
    for (keys, checked) in [("", false), (waiver, false), (&floor(""), true)] {
        let report = inspect(&envelope, &[], Some(&policy(keys)), now());
        assert!(report.accepted(), "{report}");
        assert_eq!(report.unchecked.contains(&Unchecked::TcbFloor), !checked, "{keys}");
    }
    let appraisal = appraise(&evidence, &BINDING, &[&policy(waiver)], now()).unwrap();
    assert_eq!(appraisal.warnings(), ["a policy has no floor for Milan, and accepts any firmware"]);
}

#[test]
fn provisional_firmware_needs_the_policys_leave() {
    for (name, byte, level) in COMPONENTS {
        let updated = patched(CURRENT_TCB + byte, &[level + 1]);
        let says = format!("{name} {} runs and {level} is committed", level + 1);
        assert_says("", &updated, "tcb_provisional", &says);
        assert_accepts(PROVISIONAL, &updated);

        let impossible = patched(COMMITTED_TCB + byte, &[level + 1]);
        assert_says(PROVISIONAL, &impossible, "tcb_mismatch", &format!("committed {name}"));
    }
    let updated = patched(COMMITTED_BUILD, &[28]);
    assert_says("", &updated, "tcb_provisional", "1.55.29 runs and 1.55.28 is committed");
    assert_accepts(PROVISIONAL, &updated);
}

#[test]
fn the_firmware_version_must_reach_the_floor() {
    let at_least = |version| floor(&format!(", firmware = '{version}'")) + PROVISIONAL;
    for version in ["1.55.29", "1.55.3", "1.54.200", "0.200.200"] {
        assert_accepts(&at_least(version), &Platform::snp());
    }
    for version in ["1.55.30", "1.56.0", "2.0.0"] {
        let says = format!("current firmware is 1.55.29 and must be at least {version}");
        assert_says(&at_least(version), &Platform::snp(), "tcb_below_floor", &says);
    }
    let old = patched(COMMITTED_BUILD, &[28]);
    assert_says(&at_least("1.55.29"), &old, "tcb_below_floor", "committed firmware is 1.55.28");
}

#[test]
fn both_mitigation_vectors_must_have_the_required_bits() {
    let keys = floor(", mitigations = 0b101");
    let vectors =
        |launch, current| patched(0, &[5]).patch(0x1f8, &[launch]).patch(0x200, &[current]);
    assert_accepts(&keys, &vectors(0b101, 0b111));
    assert_says(&keys, &vectors(0b110, 0b111), "mitigation_missing", "launch mitigation vector");
    assert_says(&keys, &vectors(0b111, 0b011), "mitigation_missing", "current mitigation vector");
    assert_says(&keys, &Platform::snp(), "mitigation_missing", "version 3");
}

#[test]
fn each_named_bit_can_be_required_forbidden_or_left_open() {
    let guest = [
        ("smt", 16),
        ("single_socket", 20),
        ("cxl", 21),
        ("aes_256_xts", 22),
        ("rapl_disabled", 23),
        ("ciphertext_hiding", 24),
        ("page_swap_disabled", 25),
    ];
    let platform = [
        ("smt", 0),
        ("tsme", 1),
        ("ecc", 2),
        ("rapl_disabled", 3),
        ("ciphertext_hiding", 4),
        ("alias_check_complete", 5),
        ("tio", 7),
    ];
    for (table, offset, base, code, bits) in [
        ("guest_policy", 0x08, 1u64 << 17, "guest_configuration", guest),
        ("platform_info", 0x40, 1 << 5, "platform_configuration", platform),
    ] {
        for ((name, bit), state) in bits.into_iter().flat_map(|bit| [(bit, false), (bit, true)]) {
            let value = base & !(1 << bit) | u64::from(state) << bit;
            let (machine, key) =
                (patched(offset, &value.to_le_bytes()), format!("snp.{table}.{name}"));
            assert_accepts(&format!("{key} = {state}"), &machine);
            assert_accepts(&format!("{key} = 'any'"), &machine);
            assert_says(
                &format!("{key} = {}", !state),
                &machine,
                code,
                &format!("`{key}` is {state}"),
            );
        }
    }
}

#[test]
fn cxl_and_an_unfinished_alias_check_are_refused_by_default_and_unknown_bits_are_not() {
    assert_refused(patched(0x0a, &[0b10_0011]), "guest_configuration");
    assert_refused(patched(0x40, &[0x05]), "platform_configuration");
    assert_accepts("", &patched(0x40, &[0x65]));
}

#[test]
fn host_data_and_signing_keys_must_be_listed_ones() {
    for (key, offset, length) in
        [("host_data", 0xc0, 32), ("id_keys", 0xe0, 48), ("author_keys", 0x110, 48)]
    {
        let keys = format!("snp.{key} = ['{}']", "07".repeat(length));
        let with = |byte| patched(0x48, &[1]).patch(offset, &vec![byte; length]);
        assert_accepts(&keys, &with(7));
        assert_accepts("", &with(8));
        assert_says(&keys, &with(8), "launch_identity", key);
        assert_says(&keys, &Platform::snp(), "launch_identity", key);
    }
    let author = format!("snp.author_keys = ['{}']", "07".repeat(48));
    let not_enabled = patched(0x110, &[7; 48]);
    assert_says(&author, &not_enabled, "launch_identity", "has: none");
}

#[test]
fn the_guest_svn_must_reach_the_minimum() {
    let keys = format!("snp.id_keys = ['{}']\nsnp.min_guest_svn = 3", "07".repeat(48));
    let with = |svn| patched(0xe0, &[7; 48]).patch(0x04, &[svn]);
    assert_accepts(&keys, &with(3));
    assert_says(&keys, &with(2), "launch_identity", "guest SVN is 2");
}

#[test]
fn a_version_2_report_may_mask_its_chip_id() {
    let masked = evidence(&patched(0, &[2]).patch(0x188, &[0; 3]).patch(0x1a0, &[0; 64]));
    let appraisal = appraise(&masked, &BINDING, &[&policy(&floor(""))], now()).unwrap();
    assert_eq!(serde_json::to_value(appraisal.claims()).unwrap()["chip_id"], "00".repeat(64));
}
