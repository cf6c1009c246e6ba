//! Damaged evidence is refused, and nothing panics. The random choices are seeded.

use chrono::{DateTime, Utc};
use lazaret_attestation::{Evidence, appraise, inspect};
use lazaret_attester::simulated::{Fault, Platform};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::simulation::*;

/// Flips one bit in each of the first `length` bytes in turn.
fn each_flip(bytes: &[u8], length: usize, mut rebuild: impl FnMut(Vec<u8>) -> Evidence) {
    let (mut rng, policy) = (SmallRng::seed_from_u64(1), policy(""));
    for byte in 0..length {
        let bit = byte * 8 + rng.random_range(0..8);
        assert_ne!(codes(&rebuild(flipped(bytes, bit)), &[&policy]), ACCEPTED, "bit {bit}");
    }
}

#[test]
fn a_flipped_bit_in_a_report_is_refused() {
    let good = evidence(&Platform::snp());
    each_flip(good.report(), good.report().len(), |report| with_report(&good, report));
}

#[test]
fn a_flipped_bit_in_a_certificate_or_crl_is_refused() {
    let good = evidence(&Platform::snp());
    for (index, file) in files(&good).iter().enumerate() {
        each_flip(file, file.len(), |changed| {
            let mut files = files(&good);
            files[index] = changed;
            with_files(&good, files)
        });
    }
}

#[test]
fn a_flipped_bit_in_a_quotes_signed_bytes_is_refused() {
    // The header and body; the signature and key; the QE's report and its signature.
    let signed = [0..632, 636..764, 770..1218];
    let (good, policy) = (evidence(&Platform::tdx()), policy(""));
    let mut rng = SmallRng::seed_from_u64(2);
    for byte in signed.into_iter().flatten().step_by(5) {
        let quote = flipped(good.report(), byte * 8 + rng.random_range(0..8));
        assert_ne!(codes(&with_report(&good, quote), &[&policy]), ACCEPTED, "byte {byte}");
    }
}

#[test]
fn evidence_cut_at_any_length_is_refused() {
    let policy = policy("");
    for good in [evidence(&Platform::snp()), evidence(&Platform::tdx())] {
        for length in 0..good.report().len() {
            let cut = &good.report()[..length];
            let bare = Evidence::new(good.kind(), cut.to_vec());
            assert_eq!(codes(&bare, &[&policy]), ["evidence_malformed"], "{length} bytes");
            assert_eq!(inspect(cut, &[], None, now()).reasons[0].as_str(), "evidence_malformed");
        }
    }
}

#[test]
fn collateral_cut_at_any_length_is_refused() {
    let policy = policy("");
    for good in [evidence(&Platform::snp()), evidence(&Platform::tdx())] {
        for file in good.collateral() {
            for length in 0..file.len() {
                let cut = with_files(&good, [file[..length].to_vec()]);
                assert_eq!(codes(&cut, &[&policy]), ["collateral_unrecognized"], "{length} bytes");
            }
        }
    }
}

#[test]
fn random_damage_never_changes_the_claims_that_are_admitted() {
    let (mut rng, policy) = (SmallRng::seed_from_u64(3), policy(""));
    for good in [evidence(&Platform::snp()), evidence(&Platform::tdx())] {
        let original = appraise(&good, &BINDING, &[&policy], now()).unwrap();
        for _ in 0..400 {
            let mut parts = files(&good);
            parts.push(good.report().to_vec());
            let chosen = rng.random_range(0..parts.len());
            let part = &mut parts[chosen];
            let start = rng.random_range(0..part.len());
            let end = part.len().min(start + rng.random_range(0..4));
            let alphabet = b"\0\x01\x7f\x80\xff09afAZ-\"\n";
            let count = if rng.random() { end - start } else { rng.random_range(0..4) };
            part.splice(start..end, (0..count).map(|_| alphabet[rng.random_range(0..14)]));

            let damaged = Evidence::new(good.kind(), parts.pop().unwrap()).with_collateral(parts);
            if let Ok(appraisal) = appraise(&damaged, &BINDING, &[&policy], now()) {
                assert_eq!(appraisal.claims(), original.claims());
            }
        }
    }
}

#[test]
fn any_signed_content_is_judged_without_a_panic() {
    let (mut rng, policy) = (SmallRng::seed_from_u64(4), policy(""));
    for (platform, signed) in [(Platform::snp(), 0x2a0), (Platform::tdx(), 632)] {
        let mut admitted = 0;
        for _ in 0..200 {
            let noise: [u8; 4] = rng.random();
            let odd = platform.clone().patch(rng.random_range(0..signed - 4), &noise);
            let envelope = serde_json::to_vec(&evidence(&odd)).unwrap();
            let report = inspect(&envelope, &[], Some(&policy), now());
            if report.accepted() {
                admitted += 1;
                let again = inspect(&envelope, &[], Some(&starting(&report)), now());
                assert!(again.accepted(), "{odd:?}: {again}");
            }
        }
        assert!((1..200).contains(&admitted));
    }
}

#[test]
fn what_was_verified_once_still_expires_and_can_be_revoked() {
    let (policy, later) = (policy(""), now() + chrono::TimeDelta::days(31));
    for (platform, expired) in
        [(Platform::snp(), "crl_expired"), (Platform::tdx(), "collateral_time")]
    {
        let good = evidence(&platform);
        assert_eq!(codes(&good, &[&policy]), ACCEPTED);
        assert_eq!(appraise(&good, &BINDING, &[&policy], later).unwrap_err().codes(), [expired]);

        let mut revoking = files(&good);
        revoking.pop();
        revoking.extend(files(&evidence(&platform.fault(Fault::IntermediateRevoked))).pop());
        assert_eq!(codes(&with_files(&good, revoking), &[&policy]), ["certificate_revoked"]);
    }
}

#[test]
fn extreme_times_are_refused() {
    for platform in [Platform::snp(), Platform::tdx()] {
        for at in [DateTime::<Utc>::MIN_UTC, DateTime::<Utc>::MAX_UTC] {
            assert!(appraise(&evidence(&platform), &BINDING, &[&policy("")], at).is_err());
            assert!(platform.evidence([0; 64], at).is_err());
        }
    }
}
