//! Collection, against a folder and a thread that answer as the kernel's report interface does.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    process::Command,
    thread,
};

use lazaret_attester::{Error, Evidence, Kind, Platform};
use tempfile::{TempDir, tempdir};

const REPORT_DATA: [u8; 64] = [0xd7; 64];
const VCEK: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const ASK: u128 = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782;

fn entry(provider: &str, more: &[(&str, &[u8])]) -> TempDir {
    let entry = tempdir().unwrap();
    let always = [("provider", provider.as_bytes()), ("generation", b"7\n"), ("inblob", b"")];
    for (name, content) in always.iter().chain(more) {
        fs::write(entry.path().join(name), content).unwrap();
    }
    entry
}

/// Answers one request with a report that holds `inblob` at `offset`, as if after `writes` writes.
fn collect(entry: &TempDir, version: u8, offset: usize, writes: u32) -> Result<Evidence, Error> {
    let path = entry.path().to_owned();
    assert!(Command::new("mkfifo").arg(path.join("outblob")).status().unwrap().success());
    thread::spawn(move || {
        // Opening a pipe waits for its reader, so the report is made only when it is asked for.
        let mut outblob = OpenOptions::new().write(true).open(path.join("outblob")).unwrap();
        let mut report = vec![version; 1184];
        report[offset..offset + 64].copy_from_slice(&fs::read(path.join("inblob")).unwrap());
        fs::write(path.join("generation"), format!("{}\n", 7 + writes)).unwrap();
        outblob.write_all(&report).unwrap();
    });
    Platform::from_entry(entry.path())?.evidence(REPORT_DATA)
}

fn table(rows: &[(u128, &[u8])]) -> Vec<u8> {
    let (mut table, mut data) = (Vec::new(), Vec::<u8>::new());
    for (guid, content) in rows {
        table.extend(guid.to_be_bytes());
        table.extend((24 * (rows.len() as u32 + 1) + data.len() as u32).to_le_bytes());
        table.extend((content.len() as u32).to_le_bytes());
        data.extend(*content);
    }
    [table, vec![0; 24], data].concat()
}

#[test]
fn an_snp_report_comes_with_the_hosts_certificates() {
    let table = table(&[(VCEK, b"vcek"), (0xc10d, b"a cloud's own entry"), (ASK, b"ask")]);
    let entry = entry("sev_guest\n", &[("auxblob", &table), ("privlevel_floor", b"0\n")]);
    let evidence = collect(&entry, 3, 0x50, 1).unwrap();
    assert_eq!(evidence.kind(), Kind::SevSnp);
    assert_eq!(evidence.report()[0x50..0x90], REPORT_DATA);
    assert_eq!(evidence.collateral().collect::<Vec<_>>(), [&b"vcek"[..], b"ask"]);
}

#[test]
fn a_guest_under_a_paravisor_asks_at_its_own_level() {
    let files = [("auxblob", &b""[..]), ("privlevel", b""), ("privlevel_floor", b"2\n")];
    let entry = entry("sev_guest\n", &files);
    assert_eq!(collect(&entry, 3, 0x50, 1).unwrap().collateral().len(), 0);
    assert_eq!(fs::read(entry.path().join("privlevel")).unwrap(), b"2");
}

#[test]
fn both_versions_of_a_tdx_quote_are_collected() {
    for (version, offset) in [(4, 568), (5, 574)] {
        let evidence = collect(&entry("tdx_guest\n", &[]), version, offset, 1).unwrap();
        assert_eq!(evidence.kind(), Kind::Tdx);
    }
}

#[test]
fn a_second_writer_is_noticed() {
    let error = collect(&entry("tdx_guest\n", &[]), 4, 568, 2).unwrap_err();
    assert!(matches!(error, Error::Raced { .. }), "{error}");
}

#[test]
fn an_unusable_answer_is_an_error() {
    let other_data = collect(&entry("sev_guest\n", &[]), 3, 0x51, 1).unwrap_err();
    assert!(other_data.to_string().contains("requested report data"), "{other_data}");

    let whole = table(&[(VCEK, b"vcek")]);
    for length in [10, 24, whole.len() - 1] {
        let entry = entry("sev_guest\n", &[("auxblob", &whole[..length])]);
        let error = collect(&entry, 3, 0x50, 1).unwrap_err();
        assert!(error.to_string().contains("certificate table"), "{error}");
    }
}

#[test]
fn a_machine_without_a_tee_says_why() {
    let reports = tempdir().unwrap();
    let missing = Platform::detect_in(&reports.path().join("absent")).unwrap_err();
    assert_eq!(missing.code(), "no_tee");
    assert!(missing.to_string().contains("absent does not exist"), "{missing}");

    let no_provider = Platform::detect_in(reports.path()).unwrap_err();
    assert!(no_provider.to_string().contains("no report provider"), "{no_provider}");
    assert_eq!(fs::read_dir(reports.path()).unwrap().count(), 0, "the entry was left behind");

    let other = Platform::from_entry(entry("arm_cca_guest\n", &[]).path()).unwrap_err();
    assert!(other.to_string().contains("arm_cca_guest"), "{other}");
}
