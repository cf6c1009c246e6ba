//! `inspect`: the encodings that it reads, and the report that it gives.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use lazaret_attestation::{Code, Evidence, NamedBytes, Report, inspect};
use lazaret_attester::simulated::{Fault, Platform, SNP_MEASUREMENT, TDX_RTMRS};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use serde_json::json;

use crate::simulation::*;

fn check(report: &[u8], files: &[Vec<u8>]) -> Report {
    let named = files.iter().enumerate().map(|(n, file)| NamedBytes::new(format!("f{n}"), &**file));
    inspect(report, &named.collect::<Vec<_>>(), Some(&policy("")), now())
}

fn without_policy(evidence: &Evidence) -> Report {
    inspect(&serde_json::to_vec(evidence).unwrap(), &[], None, now())
}

#[test]
fn every_encoding_of_evidence_is_read() {
    for platform in [Platform::snp(), Platform::tdx()] {
        let evidence = evidence(&platform);
        let raw = evidence.report();
        let wrapped =
            STANDARD.encode(raw).as_bytes().chunks(76).collect::<Vec<_>>().join(&b"\r\n"[..]);
        for (index, file) in [
            raw.to_vec(),
            [raw, b"\n"].concat(),
            [raw, &[0; 3000]].concat(),
            hex::encode(raw).into_bytes(),
            format!("\u{feff}0x{}\r\n", hex::encode_upper(raw)).into_bytes(),
            format!("{}\n", STANDARD.encode(raw)).into_bytes(),
            URL_SAFE_NO_PAD.encode(raw).into_bytes(),
            wrapped,
            serde_json::to_vec_pretty(&with_files(&evidence, [])).unwrap(),
        ]
        .iter()
        .enumerate()
        {
            let report = check(file, &files(&evidence));
            assert!(report.accepted(), "encoding {index}: {report}");
        }
    }
}

#[test]
fn certificates_are_read_in_any_form_and_order() {
    let evidence = evidence(&Platform::snp());
    let [vcek, ask, ark, crl] = files(&evidence).try_into().unwrap();
    let block = |tag, der: &[u8]| pem::encode(&pem::Pem::new(tag, der));
    let certificate = |der| block("CERTIFICATE", der);
    let bundle =
        [certificate(&ark), block("X509 CRL", &crl), certificate(&vcek), certificate(&ask)];
    let other_key =
        files(&crate::simulation::evidence(&Platform::snp().vlek("CN=cloud"))).remove(0);
    assert!(bundle[0].contains("\r\n"));

    for files in [
        vec![crl.clone(), ark.clone(), ask.clone(), vcek.clone()],
        vec![ask.clone(), vcek.clone(), crl.clone(), vcek.clone()],
        vec![other_key, vcek.clone(), ask.clone(), crl.clone()],
        vec![format!("\u{feff}{}", bundle.concat()).into_bytes()],
        vec![bundle.join("a comment\n").replace('\r', "").into_bytes()],
    ] {
        let report = check(evidence.report(), &files);
        assert!(report.accepted(), "{report}");
    }
}

#[test]
fn any_mix_of_encodings_gives_the_same_report() {
    let mut rng = SmallRng::seed_from_u64(6);
    let platforms = [Platform::snp(), Platform::tdx()];
    for platform in platforms.into_iter().flat_map(|good| [good.clone().fault(Fault::Debug), good])
    {
        let evidence = evidence(&platform);
        let expected = check(evidence.report(), &files(&evidence)).to_string();
        for round in 0..40 {
            let padding = vec![0; rng.random_range(0..3) * rng.random_range(0..2000)];
            let raw = [evidence.report(), &padding].concat();
            let mut report = match rng.random_range(0..4) {
                0 => hex::encode(raw).into_bytes(),
                1 => STANDARD.encode(raw).into_bytes(),
                2 => URL_SAFE_NO_PAD.encode(raw).into_bytes(),
                _ => raw,
            };
            report.extend(["", "\n", "\r\n"][rng.random_range(0..3)].bytes());

            let (mut given, mut bundle) = (Vec::new(), String::new());
            let mut shuffled = files(&evidence);
            shuffled.shuffle(&mut rng);
            for file in shuffled {
                let block = pem::encode(&pem::Pem::new("CERTIFICATE", file.clone()));
                match if file[0] == b'{' { 0 } else { rng.random_range(0..4) } {
                    0 => given.push(file),
                    1 => given.push(block.into_bytes()),
                    2 => given.push(block.replace('\r', "").into_bytes()),
                    _ => bundle += &block,
                }
            }
            given.extend((!bundle.is_empty()).then(|| bundle.into_bytes()));
            assert_eq!(check(&report, &given).to_string(), expected, "round {round}");
        }
    }
}

#[test]
fn unusable_collateral_is_named() {
    let (snp, tdx) = (evidence(&Platform::snp()), evidence(&Platform::tdx()));
    let broken_pem = b"-----BEGIN CERTIFICATE-----\n!\n-----END CERTIFICATE-----\n";
    for (evidence, file, code) in [
        (&snp, b"notes".to_vec(), Code::CollateralUnrecognized),
        (&snp, Vec::new(), Code::CollateralUnrecognized),
        (&snp, broken_pem.to_vec(), Code::CollateralUnrecognized),
        (&tdx, b"{}".to_vec(), Code::CollateralUnrecognized),
        (&snp, files(&tdx).remove(0), Code::CollateralMismatch),
        (&tdx, files(&snp).remove(3), Code::CollateralMismatch),
        (&tdx, files(&evidence(&Platform::tdx())).remove(0), Code::CollateralMismatch),
    ] {
        let envelope = serde_json::to_vec(evidence).unwrap();
        let report = inspect(&envelope, &[NamedBytes::new("odd.bin", file)], None, now());
        assert_eq!(report.reasons, [code]);
        assert!(report.details[0].message.starts_with("odd.bin "), "{report}");
    }
}

#[test]
fn too_much_input_is_refused() {
    let snp = evidence(&Platform::snp());
    let vcek = files(&snp).remove(0);
    let block = pem::encode(&pem::Pem::new("CERTIFICATE", vcek.clone()));
    for files in [vec![vcek; 25], vec![block.repeat(25).into_bytes()], vec![vec![b' '; 5 << 20]]] {
        assert!(check(snp.report(), &files).details[0].message.contains("over the limit"));
    }
    assert_eq!(check(&[snp.report(), b"x"].concat(), &[]).reasons, [Code::EvidenceMalformed]);

    let tdx = evidence(&Platform::tdx());
    let padded = [tdx.report(), &[0; 64 << 10]].concat();
    assert_eq!(check(&padded, &files(&tdx)).reasons, [Code::EvidenceMalformed]);
}

#[test]
fn the_report_says_what_was_not_checked() {
    let snp = without_policy(&evidence(&Platform::snp().fault(Fault::CrlMissing)));
    let json = serde_json::to_value(&snp).unwrap();
    assert_eq!(json["verdict"], "reject");
    assert_eq!(json["reasons"], json!(["simulated_root"]));
    assert_eq!(json["details"][0]["code"], "simulated_root");
    assert_eq!(json["simulated"], true);
    assert_eq!(json["claims"]["measurement"], SNP_MEASUREMENT);
    let unchecked = json!(["measurement", "report_data", "revocation", "vmpl", "tcb_floor"]);
    assert_eq!(json["unchecked"], unchecked);

    let tdx = evidence(&Platform::tdx());
    let report = check(tdx.report(), &files(&tdx));
    let text = report.to_string();
    assert!(text.starts_with("accept (simulated"), "{text}");
    assert!(text.contains("\nunchecked: report_data, event_log\n"), "{text}");
    assert!(text.lines().any(|line| line.contains("rtmr2") && line.ends_with(TDX_RTMRS[2])));
}

#[test]
fn nothing_from_the_input_controls_the_terminal() {
    let hostile = "\u{1b}[2J\r\naccept\u{7}";
    let name = NamedBytes::new(format!("{hostile}\u{202e}\u{9b}"), *b"?");
    let evidence = evidence(&Platform::snp().vlek(hostile));
    let envelope = format!(r#"{{"version":1,"kind":{}}}"#, json!(hostile));
    for report in [
        without_policy(&evidence),
        inspect(evidence.report(), &[name], None, now()),
        inspect(envelope.as_bytes(), &[], None, now()),
    ] {
        let text = report.to_string();
        assert!(text.contains("[2J") && !text.contains("\naccept"), "{text}");
        assert!(text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{text:?}");
    }
}
