//! Detection, diagnosis and Confidential Space, in a folder that stands for a machine's root.
//! Azure's vTPM is tested with its verifier.

use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixListener,
    thread,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use lazaret_attester::{Diagnosis, Error, Evidence, Kind, Machine, Platform};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

fn machine(files: &[(&str, &str)]) -> (TempDir, Machine) {
    let root = tempdir().unwrap();
    for (path, content) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let (metadata, patience) = (([127, 0, 0, 1], 0).into(), Duration::from_secs(60));
    let machine = Machine { root: root.path().to_owned(), metadata, patience };
    (root, machine)
}

/// The request that the launcher got, and what came of its `answer`.
fn launcher(answer: &str) -> (String, Result<Evidence, Error>) {
    let (_root, machine) = machine(&[("run/container_launcher/token", ""), ("dev/sev-guest", "")]);
    let socket = machine.root.join("run/container_launcher/teeserver.sock");
    let listener = UnixListener::bind(socket).unwrap();
    let platform = Platform::detect_on(&machine).unwrap();
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "detection dialled the launcher");
    listener.set_nonblocking(false).unwrap();

    let evidence = thread::spawn(move || platform.evidence([0xfb; 64]));
    let (mut stream, mut request) = (listener.accept().unwrap().0, [0; 1024]);
    let count = stream.read(&mut request).unwrap();
    // The client hangs up on an answer that is too long.
    let _ = stream.write_all(answer.as_bytes());
    drop(stream);
    (String::from_utf8(request[..count].to_vec()).unwrap(), evidence.join().unwrap())
}

#[test]
fn the_launcher_is_asked_for_a_token_with_the_report_data() {
    for rest in [
        "Content-Length: 5\r\n\r\na.b.c",
        "Transfer-Encoding: chunked\r\n\r\n2\r\na.\r\n3\r\nb.c\r\n0\r\n\r\n",
        "\r\na.b.c\n",
    ] {
        let (request, evidence) = launcher(&format!("HTTP/1.1 200 OK\r\n{rest}"));
        assert_eq!(evidence.unwrap(), Evidence::new(Kind::ConfidentialSpace, b"a.b.c".to_vec()));
        let (head, body) = request.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("POST /v1/token HTTP/1.1\r\n"), "{head}");
        let nonces = [URL_SAFE_NO_PAD.encode([0xfb; 64])];
        assert_eq!(
            serde_json::from_str::<Value>(body).unwrap(),
            json!({ "audience": "lazaret/attestation/v1", "nonces": nonces, "token_type": "OIDC" })
        );
    }
}

#[test]
fn a_launcher_that_fails_gives_no_evidence() {
    for (answer, says) in [
        ("HTTP/1.1 400 Bad Request\r\n\r\nno quota", "status 400: \"no quota\""),
        ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\na.b", "cut short"),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\na.\r\n", "cut short"),
        (&format!("HTTP/1.1 200 OK\r\n\r\n{}", "a".repeat(1 << 20)), "too long"),
        ("hello\r\n\r\n", "invalid HTTP version"),
    ] {
        let error = launcher(answer).1.unwrap_err();
        assert!(error.code() == "tee_failed" && error.to_string().contains(says), "{error}");
    }
}

#[test]
fn the_device_serves_where_configfs_does_not() {
    let (_root, machine) = machine(&[("dev/sev-guest", "")]);
    assert_eq!(Diagnosis::of(&machine).detail, "sev-snp, through /dev/sev-guest");
    let error = Platform::detect_on(&machine).unwrap().evidence([0; 64]).unwrap_err();
    assert!(matches!(error, Error::Io { .. }), "a plain file answers no ioctl: {error}");
}

#[test]
fn a_tpm_outside_azure_is_left_alone() {
    let (_root, machine) = machine(&[("dev/tpmrm0", ""), ("proc/cpuinfo", "flags: fpu sev_snp")]);
    assert_eq!(Platform::detect_on(&machine).unwrap_err().code(), "no_tee");
    assert_eq!(fs::read(machine.root.join("dev/tpmrm0")).unwrap(), b"");
    let diagnosis = Diagnosis::of(&machine);
    assert_eq!((diagnosis.kind, diagnosis.fix), (None, None));
}

#[test]
fn a_guest_without_its_driver_is_told_which_to_load() {
    for (file, fix) in [
        (("sys/devices/platform/sev-guest/uevent", ""), "sudo modprobe sev-guest"),
        (("proc/cpuinfo", "flags: fpu tdx_guest\n"), "sudo modprobe tdx-guest"),
    ] {
        let (_root, machine) = machine(&[file]);
        assert!(Diagnosis::of(&machine).fix.unwrap().starts_with(fix));
    }
}
