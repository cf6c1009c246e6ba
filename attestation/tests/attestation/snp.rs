//! Each SEV-SNP check, on evidence that fails that check and no other.

use lazaret_attester::simulated::{Fault, Platform};

use crate::simulation::*;

fn patched(offset: usize, bytes: &[u8]) -> Platform {
    Platform::snp().patch(offset, bytes)
}

fn faulty(fault: Fault) -> Platform {
    Platform::snp().fault(fault)
}

#[test]
fn only_listed_versions_and_algorithms_are_read() {
    assert_refused(patched(0, &[1]), "evidence_unsupported");
    assert_refused(patched(0, &[6]), "evidence_unsupported");
    assert_refused(patched(0x34, &[2]), "evidence_unsupported");
    for version in [patched(0, &[2]).patch(0x188, &[0; 3]), patched(0, &[4]), patched(0, &[5])] {
        assert_eq!(codes(&evidence(&version), &[&policy("")]), ACCEPTED);
    }
}

#[test]
fn the_signing_key_must_be_of_the_kind_that_the_report_names() {
    assert_refused(patched(0x48, &[7 << 2]), "signing_key");
    assert_refused(patched(0x48, &[1 << 1]), "signing_key");
    let claims_vlek = evidence(&patched(0x48, &[1 << 2]));
    assert_eq!(codes(&claims_vlek, &[&policy("accept_measured = ['firmware']")]), ["signing_key"]);
    assert_refused(faulty(Fault::IntermediateOfOtherKind), "signing_key");

    // A provider's VLEK must not pass as a chip's own key, even from the VCEKs' intermediate.
    let vlek = faulty(Fault::IntermediateOfOtherKind).vlek("CN=cloud").patch(0x48, &[0]);
    assert!(codes(&evidence(&vlek), &[&policy("")]).contains(&"signing_key"));
}

#[test]
fn a_vlek_needs_its_provider_named() {
    let vlek = evidence(&Platform::snp().vlek("CN=cloud"));
    let naming =
        |names| policy(&format!("accept_measured = ['firmware']\nsnp.vlek_providers = {names}"));
    assert_eq!(codes(&vlek, &[&naming("[]")]), ["vlek_not_allowed"]);
    assert_eq!(codes(&vlek, &[&naming("['CN=other']")]), ["vlek_not_allowed"]);
    assert_eq!(codes(&vlek, &[&naming("['CN=cloud']")]), ACCEPTED);
}

#[test]
fn the_chain_must_lead_to_a_pinned_root() {
    let any_root = parse(&format!("roots = ['amd', 'simulated']\n{}", measurements()));
    let foreign = evidence(&faulty(Fault::ForeignRoot));
    assert_eq!(codes(&foreign, &[&any_root]), ["untrusted_root"]);

    let mut without_root = files(&foreign);
    without_root.remove(2);
    assert_eq!(codes(&with_files(&foreign, without_root), &[&any_root]), ["chain_signature"]);
    for fault in [
        Fault::CertificateForged,
        Fault::IntermediateForged,
        Fault::IntermediateNotCa,
        Fault::IntermediateMayNotCertify,
        Fault::IntermediateUnknownExtension,
    ] {
        assert_eq!(codes(&evidence(&faulty(fault)), &[&any_root]), ["chain_signature"]);
    }
    let bare = codes(&with_files(&foreign, []), &[&any_root]);
    assert_eq!(bare, ["collateral_missing", "crl_missing"]);
}

#[test]
fn certificates_must_be_in_date() {
    assert_refused(faulty(Fault::CertificateExpired), "certificate_time");
    assert_refused(faulty(Fault::IntermediateExpired), "certificate_time");

    let later = now() + chrono::TimeDelta::days(2);
    let early = faulty(Fault::CrlMissing).evidence(BINDING.report_data(), later).unwrap();
    assert_eq!(codes(&early, &[&policy("snp.allow_missing_crl = true")]), ["certificate_time"]);
}

#[test]
fn the_crl_must_be_signed_in_date_and_not_list_the_chain() {
    let waived = policy("snp.allow_missing_crl = true");
    for (fault, code) in [
        (Fault::CrlForged, "crl_signature"),
        (Fault::CrlExpired, "crl_expired"),
        (Fault::CrlNotYetValid, "crl_expired"),
        (Fault::IntermediateRevoked, "certificate_revoked"),
    ] {
        assert_refused(faulty(fault), code);
        assert_eq!(codes(&evidence(&faulty(fault)), &[&waived]), [code]);
    }
}

#[test]
fn a_clean_crl_does_not_hide_one_that_revokes() {
    let revoking = files(&evidence(&faulty(Fault::IntermediateRevoked))).pop();
    let both = evidence(&Platform::snp()).with_collateral(revoking);
    assert_eq!(codes(&both, &[&policy("")]), ["certificate_revoked"]);
}

#[test]
fn a_crl_is_required_unless_every_policy_waives_it() {
    let without = evidence(&faulty(Fault::CrlMissing));
    let waived = policy("snp.allow_missing_crl = true");
    assert_eq!(codes(&without, &[&waived]), ACCEPTED);
    assert_eq!(codes(&without, &[&waived, &policy("")]), ["crl_missing"]);
}

#[test]
fn the_signature_and_its_padding_are_checked() {
    let good = evidence(&Platform::snp());
    // The guest SVN, R, R's padding, S and S's padding.
    for byte in [0x04, 0x2a0, 0x2a0 + 48, 0x2e8, 0x2e8 + 48] {
        let changed = with_report(&good, flipped(good.report(), byte * 8));
        assert_eq!(codes(&changed, &[&policy("")]), ["report_signature"], "byte {byte:#x}");
    }
}

#[test]
fn report_certificate_and_root_must_be_for_one_product() {
    assert_refused(faulty(Fault::OtherProduct), "product_mismatch");
    assert_refused(patched(0x189, &[0x11]), "product_mismatch");
}

#[test]
fn each_tcb_component_must_be_the_certified_one_and_not_above_the_current() {
    for component in [0, 1, 6, 7] {
        assert_refused(patched(0x180 + component, &[0]), "tcb_mismatch");
        let lowered = patched(0x38 + component, &[0]).patch(0x1e0 + component, &[0]);
        assert_refused(lowered, "tcb_mismatch");
    }
    assert_refused(faulty(Fault::TcbExtensionMissing), "tcb_mismatch");
}

#[test]
fn the_chip_id_must_be_the_certified_one_unless_masked() {
    assert_refused(patched(0x1a0 + 63, &[1]), "chip_id_mismatch");
    assert_eq!(codes(&evidence(&patched(0x1a0, &[0; 64])), &[&policy("")]), ACCEPTED);
}

#[test]
fn the_guest_policy_must_keep_the_host_out() {
    assert_refused(faulty(Fault::Debug), "debug");
    assert_refused(patched(0x0a, &[0b111]), "migratable");
    assert_refused(patched(0x0a, &[0b001]), "reserved_bits");
}

#[test]
fn measurement_and_vmpl_must_be_the_policys() {
    assert_refused(Platform::snp().measurement([7; 48]), "measurement_mismatch");
    assert_refused(patched(0x30, &[1]), "vmpl_mismatch");

    let level_one = policy("snp.vmpl = 1");
    assert_eq!(codes(&evidence(&patched(0x30, &[1])), &[&level_one]), ACCEPTED);
    assert_eq!(codes(&evidence(&Platform::snp()), &[&level_one]), ["vmpl_mismatch"]);
}
