//! Azure's evidence from collection to verification, with `swtpm` as the vTPM. The tests play the
//! paravisor through `tpm2-tools`, and the metadata service on loopback.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    os::unix::net::UnixStream,
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
    time::Duration,
};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use lazaret_attestation::{Code, Evidence, Kind, cloud::open_vtpm, inspect};
use lazaret_attester::{Machine, Platform, simulated};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{
    cloud_vtpm::{DATA, paravisor, runtime_claims},
    simulation::now,
};

struct Vm {
    root: TempDir,
    swtpm: Child,
    metadata: TcpListener,
}

impl Vm {
    fn start() -> Option<Self> {
        if ["swtpm", "tpm2"]
            .iter()
            .any(|name| Command::new(name).arg("--version").output().is_err())
        {
            lazaret_testkit::skip("swtpm and tpm2-tools");
            return None;
        }
        let root = tempdir().unwrap();
        let dmi = root.path().join("sys/class/dmi/id");
        fs::create_dir_all(&dmi).unwrap();
        fs::write(dmi.join("chassis_asset_tag"), "7783-7084-3265-9085-8269-3286-77\n").unwrap();
        fs::create_dir(root.path().join("dev")).unwrap();
        let arguments = "socket --tpm2 --tpmstate dir=. --flags not-need-init,startup-clear \
             --server type=unixio,path=dev/tpmrm0 --ctrl type=unixio,path=dev/tpmrm0.ctrl";
        let mut swtpm = Command::new("swtpm");
        swtpm.args(arguments.split(' ')).current_dir(&root).stderr(Stdio::null());
        let metadata = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut vm = Self { swtpm: swtpm.spawn().unwrap(), root, metadata };
        for socket in ["dev/tpmrm0", "dev/tpmrm0.ctrl"] {
            while UnixStream::connect(vm.root.path().join(socket)).is_err() {
                assert!(vm.swtpm.try_wait().unwrap().is_none(), "swtpm did not start");
                thread::yield_now();
            }
        }
        Some(vm)
    }

    fn tpm2(&self, arguments: &str) -> Vec<u8> {
        let mut tool = Command::new("tpm2");
        tool.args(arguments.split(' ')).env("TPM2TOOLS_TCTI", "swtpm:path=dev/tpmrm0");
        let output = tool.current_dir(&self.root).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    /// Makes the attestation key and a report for [`DATA`], and returns the hardware's evidence.
    fn provision(&self, platform: &simulated::Platform) -> Evidence {
        let key = self.tpm2(
            "createprimary -C e -G rsa2048:rsassa-sha256:null -c key \
             -a fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|sign",
        );
        self.tpm2("evictcontrol -c key 0x81000003");
        let key = String::from_utf8(key).unwrap();
        let modulus = hex::decode(key.split_once("\nrsa: ").unwrap().1.trim()).unwrap();
        let (mut report, hardware) = paravisor(platform, &runtime_claims(&modulus, &DATA));
        report.resize(2000, 0);
        fs::write(self.root.path().join("report"), report).unwrap();
        self.tpm2("nvdefine 0x1400001 -s 2000");
        self.tpm2("nvwrite 0x1400001 -C o -i report");
        hardware
    }

    fn detect(&self, patience: u64) -> Result<Platform, lazaret_attester::Error> {
        let detected = Platform::detect_on(&Machine {
            root: self.root.path().to_owned(),
            metadata: self.metadata.local_addr().unwrap(),
            patience: Duration::from_secs(patience),
        });
        self.metadata.set_nonblocking(true).unwrap();
        assert!(self.metadata.accept().is_err(), "detection dialled the metadata service");
        self.metadata.set_nonblocking(false).unwrap();
        detected
    }

    /// Answers one request, and gives its head and body.
    fn answer(&self, status: u16, body: Value) -> JoinHandle<(String, Vec<u8>)> {
        let listener = self.metadata.try_clone().unwrap();
        thread::spawn(move || {
            let (mut stream, mut head) =
                (BufReader::new(listener.accept().unwrap().0), String::new());
            while stream.read_line(&mut head).unwrap() > 2 {}
            let length = head.split_once("Content-Length: ").unwrap().1.trim().parse().unwrap();
            let mut request = vec![0; length];
            stream.read_exact(&mut request).unwrap();
            write!(stream.get_mut(), "HTTP/1.1 {status} \r\n\r\n{body}").unwrap();
            assert!(head.contains("\r\nMetadata: true\r\n"), "{head}");
            (head, request)
        })
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.swtpm.kill();
        let _ = self.swtpm.wait();
    }
}

#[test]
fn snp_evidence_is_collected_and_opened() {
    let Some(vm) = Vm::start() else { return };
    let hardware = vm.provision(&simulated::Platform::snp());
    vm.tpm2(&format!("pcrextend 9:sha256={}", "09".repeat(32)));
    let platform = vm.detect(60).unwrap();
    let asked = vm.answer(200, json!({ "vcekCert": "vcek", "certificateChain": "chain" }));
    let evidence = platform.evidence(DATA).unwrap();
    assert!(asked.join().unwrap().0.starts_with("GET /metadata/THIM/amd/certification "));
    assert_eq!(vm.tpm2("nvread 0x1400002 -C o -s 64"), DATA);

    let sent = Evidence::from_json(&serde_json::to_vec(&evidence).unwrap()).unwrap();
    let (inner, claims) = open_vtpm(&sent).unwrap();
    assert_eq!((sent.kind(), inner.report()), (Kind::AzureSnp, hardware.report()));
    assert_eq!(inner.collateral().collect::<Vec<_>>(), [&b"vcek"[..], b"chain"]);
    assert_eq!(claims.report_data.0, DATA);
    assert_eq!(claims.pcrs[9].0, digest(&SHA256, &[[0; 32], [9; 32]].concat()).as_ref());

    vm.answer(503, json!({}));
    assert_eq!(platform.evidence(DATA).unwrap().collateral().len(), 0);
}

#[test]
fn tdx_evidence_gets_its_quote_from_the_metadata_service() {
    let Some(vm) = Vm::start() else { return };
    let hardware = vm.provision(&simulated::Platform::tdx());
    // Another program may have left the index at another size.
    vm.tpm2("nvdefine 0x1400002 -s 32");
    let platform = vm.detect(60).unwrap();
    let asked = vm.answer(200, json!({ "quote": URL_SAFE_NO_PAD.encode(hardware.report()) }));
    let evidence = platform.evidence(DATA).unwrap();
    let (head, request) = asked.join().unwrap();
    assert!(head.starts_with("POST /acc/tdquote "), "{head}");
    assert_eq!(
        request,
        json!({ "report": URL_SAFE_NO_PAD.encode([0x81; 1024]) }).to_string().as_bytes()
    );

    let evidence = evidence.with_collateral(hardware.collateral().map(<[u8]>::to_vec));
    let inner = serde_json::to_vec(&open_vtpm(&evidence).unwrap().0).unwrap();
    assert_eq!(inspect(&inner, &[], None, now()).reasons, [Code::SimulatedRoot]);

    vm.answer(503, json!({}));
    let error = platform.evidence(DATA).unwrap_err();
    assert!(error.to_string().contains("metadata service failed: status 503"), "{error}");
}

#[test]
fn a_missing_or_stale_report_gives_no_evidence() {
    let Some(vm) = Vm::start() else { return };
    assert_eq!(vm.detect(0).unwrap_err().code(), "no_tee");
    vm.provision(&simulated::Platform::snp());
    let error = vm.detect(0).unwrap().evidence([1; 64]).unwrap_err();
    assert!(error.to_string().contains("requested user data"), "{error}");
}
