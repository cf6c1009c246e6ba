//! Choosing among editions of collateral.

use chrono::TimeDelta;
use lazaret_attestation::vendor::{Item, Key, complete};
use lazaret_attester::simulated::{Fault, Platform};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::simulation::{BINDING, codes, evidence, files, flipped, now, policy, with_files};

fn items(files: &[Vec<u8>]) -> Vec<Item> {
    let issuers: Vec<_> =
        files.iter().flat_map(|file| Item::read(file, &[]).unwrap_or_default()).collect();
    files.iter().flat_map(|file| Item::read(file, &issuers).unwrap()).collect()
}

#[test]
fn the_newer_edition_decides_whoever_has_it() {
    for (platform, fault) in [
        (Platform::snp(), Fault::IntermediateRevoked),
        (Platform::tdx(), Fault::CertificateRevoked),
    ] {
        let at = |platform: &Platform, hours| {
            platform.evidence(BINDING.report_data(), now() - TimeDelta::hours(hours)).unwrap()
        };
        let (old, new) = (at(&platform, 2), at(&platform.clone().fault(fault), 1));
        for (sent, held, learns) in [(&old, &new, false), (&new, &old, true)] {
            let held = items(&files(held));
            let find = |key: &Key| held.iter().find(|item| item.key() == key).cloned();
            let completed = complete(sent, &find, now()).unwrap();
            assert_eq!(codes(&completed.evidence, &[&policy("")]), ["certificate_revoked"]);
            assert_eq!((completed.missing.len(), !completed.newer.is_empty()), (0, learns));
        }
    }
}

#[test]
fn completing_evidence_excuses_none_of_its_faults() {
    use Fault::*;
    let faults = [
        ForeignRoot,
        CertificateExpired,
        CertificateForged,
        IntermediateForged,
        IntermediateNotCa,
        IntermediateRevoked,
        CrlExpired,
        CrlNotYetValid,
        CrlForged,
    ];
    for platform in [Platform::snp(), Platform::tdx()] {
        for fault in faults {
            let found = match complete(&evidence(&platform.clone().fault(fault)), &|_| None, now())
            {
                Ok(completed) => codes(&completed.evidence, &[&policy("")]),
                Err(reason) => vec![reason.code.as_str()],
            };
            assert!(
                !found.is_empty() && (fault != ForeignRoot || found == ["untrusted_root"]),
                "{fault:?}: {found:?}"
            );
        }
    }
}

#[test]
fn a_flipped_bit_never_gives_another_edition() {
    let mut random = SmallRng::seed_from_u64(5);
    for platform in [Platform::snp(), Platform::tdx()] {
        let good = evidence(&platform);
        let all = items(&files(&good));
        let edition =
            |item: &Item| (item.key().clone(), item.number(), item.issued(), item.expires());
        for item in &all {
            for _ in 0..40 {
                let changed = flipped(item.file(), random.random_range(0..8 * item.file().len()));
                assert!(Item::read(&changed, &all).into_iter().flatten().all(|read| edition(
                    &read
                ) == edition(
                    item
                )));
                let _ = complete(&with_files(&good, [changed]), &|_| None, now());
            }
        }
    }
}

fn intel() -> serde_json::Value {
    serde_json::from_slice(&files(&evidence(&Platform::tdx()))[0]).unwrap()
}

#[test]
fn an_item_holds_nothing_that_its_sender_added() {
    let (clean, mut padded) = (intel(), serde_json::Map::new());
    for (name, value) in clean.as_object().unwrap() {
        let more = |chain| format!("{}\n{chain}{chain}", "padding ".repeat(1000)).into();
        let chain = value.as_str().filter(|_| name.ends_with("issuer_chain"));
        padded.insert(name.clone(), chain.map_or(value.clone(), more));
    }
    let read = |all: serde_json::Value| Item::read(all.to_string().as_bytes(), &[]).unwrap();
    assert!(read(padded.into()) == read(clean));
}

#[test]
fn the_unsigned_algorithm_must_be_the_signed_one() {
    const ECDSA_SHA256: [u8; 8] = [0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2];
    let mut crl = hex::decode(intel()["root_ca_crl"].as_str().unwrap()).unwrap();
    assert!(Item::read(&crl, &[]).is_ok());
    let outer = crl.windows(8).rposition(|bytes| bytes == ECDSA_SHA256).unwrap();
    crl[outer + 7] = 3;
    assert_eq!(Item::read(&crl, &[]).unwrap_err().code.as_str(), "crl_signature");
}

#[test]
fn a_document_of_intels_is_kept_only_as_it_was_signed() {
    for name in ["tcb_info", "qe_identity"] {
        let mut all = intel();
        all[name] = format!("{} ", all[name].as_str().unwrap()).into();
        let refusal = Item::read(all.to_string().as_bytes(), &[]).unwrap_err();
        assert_eq!(refusal.code.as_str(), "collateral_signature");
    }
}

#[test]
fn a_forged_pck_crl_is_not_kept() {
    let mut all = intel();
    let crl = hex::decode(all["pck_crl"].as_str().unwrap()).unwrap();
    all["pck_crl"] = hex::encode(flipped(&crl, 8 * crl.len() - 1)).into();
    let refusal = Item::read(all.to_string().as_bytes(), &[]).unwrap_err();
    assert_eq!(refusal.code.as_str(), "crl_signature");
}
