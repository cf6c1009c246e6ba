//! Manifests and OCSP responses: as a cache fetches them, and when they are missing or altered.

use chrono::TimeDelta;
use lazaret_attestation::gpu::{self, Findings, RimQuery, StatusQuery};
use lazaret_attester::simulated::gpu::{Fault, Gpu, bundle};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::gpu::{BINDING, codes, named, now};

fn bare_bundle(gpu: &Gpu) -> Vec<u8> {
    bundle(std::slice::from_ref(gpu), &BINDING, false, now()).unwrap()
}

fn verify_hopper(files: &[Vec<u8>]) -> Findings {
    gpu::verify(&bare_bundle(&Gpu::hopper()), &BINDING, &named(files.to_vec()), now())
}

fn rim_code(file: &str, query: Option<&RimQuery>) -> &'static str {
    gpu::check_rim(file.as_bytes(), query, now()).map_or_else(|it| it.code.as_str(), |_| "ok")
}

#[test]
fn what_is_needed_and_fetched_is_enough_to_verify() {
    for device in [Gpu::hopper(), Gpu::blackwell()] {
        let bundle = bare_bundle(&device);
        let needs = gpu::needs(&bundle, &[], now()).unwrap();
        let (mut files, mut statuses) = (Vec::new(), needs.statuses);
        for query in &needs.rims {
            let answer = device.rim_answer(query.id(), now()).unwrap().unwrap().into_bytes();
            let checked = gpu::check_rim(&answer, Some(query), now()).unwrap();
            let imported = gpu::check_rim(&gpu::read_rim_answer(&answer).unwrap(), None, now());
            assert_eq!([&checked.key, &imported.unwrap().key], [&query.key(); 2]);
            assert!(checked.simulated && checked.key.starts_with("simulated/"));
            assert_eq!(checked.expires, now() + TimeDelta::days(365));
            statuses.extend(checked.statuses);
            files.push(answer);
        }
        for query in statuses {
            let stored: StatusQuery =
                serde_json::from_value(serde_json::to_value(&query).unwrap()).unwrap();
            let answer = device.ocsp_answer(&stored.request(&[7; 16]), now()).unwrap();
            let checked = stored.check(&answer, Some(&[7; 16]), now()).unwrap();
            assert_eq!(checked.key, query.key());
            assert_eq!((checked.issued, checked.expires), (now(), now() + TimeDelta::days(1)));
            files.push(answer);
        }
        assert!(files.iter().all(|file| gpu::is_collateral(file) && !gpu::is_evidence(file)));
        assert!(gpu::is_evidence(&bundle) && !gpu::is_collateral(&bundle));
        assert!(codes(&gpu::verify(&bundle, &BINDING, &named(files), now()), "").is_empty());
    }
}

#[test]
fn nothing_is_fetched_for_an_unproved_gpu() {
    for fault in [Fault::ForeignRoot, Fault::ReportForged, Fault::CertificateExpired] {
        assert!(gpu::needs(&bare_bundle(&Gpu::hopper().fault(fault)), &[], now()).is_err());
    }
}

#[test]
fn a_fetched_answer_must_be_authentic_current_and_the_one_asked_for() {
    let needs = gpu::needs(&bare_bundle(&Gpu::hopper()), &[], now()).unwrap();
    let driver_rim = |gpu: Gpu| gpu.rims(now()).unwrap()[0].clone();
    for (gpu, code) in [
        (Gpu::hopper(), "ok"),
        (Gpu::hopper().driver("590.1"), "rim_invalid"),
        (Gpu::blackwell(), "rim_invalid"),
        (Gpu::hopper().fault(Fault::RimExpired), "certificate_time"),
    ] {
        assert_eq!(rim_code(&driver_rim(gpu), Some(&needs.rims[0])), code);
    }

    let check = |gpu: Gpu, asked: usize, at| {
        let answer = gpu.ocsp_answer(&needs.statuses[asked].request(&[1; 16]), at).unwrap();
        needs.statuses[0].check(&answer, Some(&[1; 16]), now()).is_ok()
    };
    assert!(check(Gpu::hopper(), 0, now() + TimeDelta::minutes(1)));
    assert!(!check(Gpu::hopper(), 0, now() + TimeDelta::hours(1)));
    assert!(!check(Gpu::hopper(), 1, now()));
    for fault in [Fault::OcspOtherNonce, Fault::OcspForged, Fault::OcspExpired] {
        assert!(!check(Gpu::hopper().fault(fault), 0, now()), "{fault:?}");
    }
    let try_later = [0x30, 3, 0x0a, 1, 3];
    assert!(needs.statuses[0].check(&try_later, None, now()).is_err());
}

#[test]
fn every_file_is_needed_and_none_is_passed_over() {
    let files = Gpu::hopper().collateral(now()).unwrap();
    for index in 0..files.len() {
        let mut rest = files.clone();
        rest.remove(index);
        let findings = verify_hopper(&rest);
        let waived = codes(&findings, "allow_missing_ocsp = true");
        if index < 2 {
            assert_eq!(waived, ["rim_missing"; 2]);
        } else {
            assert_eq!((codes(&findings, ""), waived), (vec!["ocsp_missing"], vec![]));
        }
    }
    let other = Gpu::hopper().unit(9).driver("590.1").collateral(now()).unwrap();
    for (extra, code) in [(0, "rim_invalid"), (2, "collateral_mismatch")] {
        let findings = verify_hopper(&[files.clone(), vec![other[extra].clone()]].concat());
        assert_eq!(codes(&findings, ""), [code]);
    }
}

#[test]
fn a_bare_report_needs_its_own_chain_and_no_other() {
    let report = Gpu::hopper().report(&[0; 32]).unwrap();
    let [own, other] = [Gpu::hopper(), Gpu::blackwell()].map(|gpu| gpu.chain(now()).unwrap());
    for (chains, code) in [
        (vec![], "collateral_missing"),
        (vec![other.as_str()], "report_signature"),
        (vec![&own, "text"], "collateral_unrecognized"),
        (
            vec![&own, other.split_inclusive("END CERTIFICATE-----").nth(3).unwrap()],
            "collateral_mismatch",
        ),
    ] {
        assert_eq!(gpu::inspect(&report, &named(chains), now()).reasons[0].code.as_str(), code);
    }
}

#[test]
fn the_newest_status_decides() {
    let earlier = now() - TimeDelta::hours(1);
    let revoked = Gpu::hopper().fault(Fault::DeviceRevoked);
    for (good_at, revoked_at, passes) in
        [(earlier, now(), false), (now(), now(), false), (now(), earlier, true)]
    {
        let mut files = vec![revoked.collateral(revoked_at).unwrap().remove(2)];
        files.extend(Gpu::hopper().collateral(good_at).unwrap());
        assert_eq!(verify_hopper(&files).reasons.is_empty(), passes);
    }
}

#[test]
fn a_manifest_may_be_respelled_but_not_wrapped_or_extended() {
    let [rim, _] = Gpu::hopper().rims(now()).unwrap();
    let respelled = rim.replace("></Resource>\n", " />\r\n").replace("\"True\"", "'&#84;rue'");
    assert_eq!(rim_code(&format!("<?xml version=\"1.0\"?>\n{respelled}\n"), None), "ok");

    let signature = rim.split_once("</Payload>").unwrap().1.trim_end_matches("</SoftwareIdentity>");
    let open = rim.split_inclusive('>').next().unwrap();
    let before = |mark: &str, added: &str| rim.replacen(mark, &format!("{added}{mark}"), 1);
    for (altered, code) in [
        (rim.replacen("\"True\"", "\"False\"", 1), "rim_signature"),
        (rim.replace(signature, ""), "rim_signature"),
        (before("</Soft", signature), "rim_signature"),
        (
            rim.replace(signature, "").replace("</Payload>", &format!("{signature}</Payload>")),
            "rim_signature",
        ),
        (before("</ds:Signature>", "<ds:Object><Payload/></ds:Object>"), "rim_signature"),
        (before("</ds:X509Data>", "<Payload/>"), "rim_signature"),
        (format!("{open}<Payload/>{rim}</SoftwareIdentity>"), "rim_signature"),
        (before("<Payload", "<!-- -->"), "rim_invalid"),
        (format!("<!DOCTYPE a [<!ENTITY b \"c\">]>{rim}"), "rim_invalid"),
        (before("<Payload", &"<a b='/>'>".repeat(20_000)), "rim_invalid"),
    ] {
        assert_eq!(rim_code(&altered, None), code);
    }
}

#[test]
fn a_flipped_bit_in_an_ocsp_response_never_passes_as_good() {
    let evidence = bare_bundle(&Gpu::hopper());
    let query = gpu::needs(&evidence, &[], now()).unwrap().statuses.remove(0);
    let answer = Gpu::hopper().ocsp_answer(&query.request(&[1; 16]), now()).unwrap();
    let mut random = SmallRng::seed_from_u64(1);
    for index in 0..answer.len() {
        let mut flipped = answer.clone();
        flipped[index] ^= 1 << random.random_range(0..8);
        assert!(query.check(&flipped, None, now()).is_err(), "byte {index}");
    }
}

#[test]
fn damaged_input_is_refused_without_a_panic() {
    let device = Gpu::blackwell();
    let mut parts = vec![device.report(&[0; 32]).unwrap(), device.chain(now()).unwrap().into()];
    parts.extend(device.collateral(now()).unwrap().into_iter().skip(1).take(2));
    let inspect = |parts: &[Vec<u8>]| gpu::inspect(&parts[0], &named(parts[1..].to_vec()), now());
    assert!(inspect(&parts).reasons.is_empty());
    let mut random = SmallRng::seed_from_u64(2);
    for round in 0..200 {
        let mut damaged = parts.clone();
        let part = &mut damaged[round % parts.len()];
        let at = random.random_range(0..part.len() - 40);
        if random.random() {
            part.truncate(at);
        } else {
            random.fill(&mut part[at..at + 16]);
        }
        let _ = (gpu::is_evidence(part), gpu::is_collateral(part));
        assert!(!inspect(&damaged).reasons.is_empty(), "round {round}");
    }
}

#[test]
fn a_good_status_for_another_gpu_is_no_answer() {
    let leaf = |gpu: &Gpu| gpu::needs(&bare_bundle(gpu), &[], now()).unwrap().statuses.remove(0);
    let other = Gpu::hopper().unit(9);
    let answer = other.ocsp_answer(&leaf(&other).request(&[1; 16]), now()).unwrap();
    let refusal = leaf(&Gpu::hopper()).check(&answer, Some(&[1; 16]), now()).unwrap_err();
    assert!(refusal.message.contains("is not about"), "{refusal}");
}

#[test]
fn the_rim_services_answer_must_hold_xml() {
    assert!(gpu::read_rim_answer(br#"{"rim": "bm8gWE1M"}"#).is_err());
}
