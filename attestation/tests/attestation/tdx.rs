//! Each TDX check, on evidence that fails that check and no other. These also pin the codes that
//! are read from `dcap-qvl`'s messages.

use lazaret_attestation::Evidence;
use lazaret_attester::simulated::{Fault, Platform, TDX_RTMRS};
use serde_json::Value;

use crate::simulation::*;

/// Where the body, the RTMRs and the signature data start in a version 4 quote.
pub(crate) const BODY: usize = 48;
pub(crate) const RTMRS: usize = BODY + 328;
const SIGNATURE_DATA: usize = BODY + 584 + 4;

fn patched(offset: usize, bytes: &[u8]) -> Platform {
    Platform::tdx().patch(offset, bytes)
}

fn faulty(fault: Fault) -> Platform {
    Platform::tdx().fault(fault)
}

fn edit_collateral(evidence: &Evidence, edit: impl FnOnce(&mut Value)) -> Evidence {
    let mut collateral = serde_json::from_slice(&files(evidence)[0]).unwrap();
    edit(&mut collateral);
    with_files(evidence, [collateral.to_string().into_bytes()])
}

#[test]
fn the_header_must_say_tdx_from_intel() {
    assert_refused(patched(0, &[6]), "evidence_unsupported");
    assert_refused(patched(2, &[3]), "evidence_unsupported");
    assert_refused(patched(12, &[0]), "evidence_unsupported");
    assert_refused(faulty(Fault::ServiceTd).patch(4, &[0]), "sgx_quote");
    assert_refused(faulty(Fault::ServiceTd).patch(4, &[0x82]), "evidence_unsupported");
}

#[test]
fn the_chain_must_lead_to_a_pinned_root() {
    let any_root = parse(&format!("roots = ['intel', 'simulated']\n{}", measurements()));
    assert_eq!(codes(&evidence(&faulty(Fault::ForeignRoot)), &[&any_root]), ["untrusted_root"]);
    for fault in [
        Fault::CertificateForged,
        Fault::IntermediateForged,
        Fault::TcbSignerForged,
        Fault::IntermediateNotCa,
        Fault::IntermediateUnknownExtension,
    ] {
        assert_refused(faulty(fault), "chain_signature");
    }
}

#[test]
fn a_simulated_chain_without_its_root_does_not_pass_as_intels() {
    let good = evidence(&Platform::tdx());
    let mut quote = good.report().to_vec();
    let begin = b"-----BEGIN";
    let root = quote.windows(begin.len()).rposition(|window| window == begin).unwrap();
    quote[root..].fill(b'\n');
    assert_eq!(codes(&with_report(&good, quote), &[&parse(&measurements())]), ["crl_signature"]);
}

#[test]
fn certificates_must_be_in_date_and_not_revoked() {
    assert_refused(faulty(Fault::CertificateExpired), "certificate_time");
    assert_refused(faulty(Fault::IntermediateExpired), "certificate_time");
    assert_refused(faulty(Fault::CertificateRevoked), "certificate_revoked");
    assert_refused(faulty(Fault::IntermediateRevoked), "certificate_revoked");
    assert_refused(faulty(Fault::CrlForged), "crl_signature");
}

#[test]
fn collateral_must_be_in_date() {
    use Fault::{CrlExpired, CrlNotYetValid, QeIdentityExpired, TcbInfoExpired};
    for fault in [CrlExpired, CrlNotYetValid, TcbInfoExpired, QeIdentityExpired] {
        assert_refused(faulty(fault), "collateral_time");
    }
}

#[test]
fn collateral_must_be_present_and_for_this_platform() {
    let good = evidence(&Platform::tdx());
    assert_eq!(codes(&with_files(&good, []), &[&policy("")]), ["collateral_missing"]);
    assert_refused(faulty(Fault::OtherFmspc), "collateral_mismatch");
    assert_refused(faulty(Fault::SgxTcbInfo), "collateral_mismatch");
    assert_refused(faulty(Fault::SgxQeIdentity), "qe_identity");
    assert_refused(faulty(Fault::OtherPceId), "collateral_mismatch");

    let no_pck_crl = edit_collateral(&good, |json| json["pck_crl"] = json["root_ca_crl"].clone());
    assert_eq!(codes(&no_pck_crl, &[&policy("")]), ["collateral_mismatch"]);
}

#[test]
fn intels_documents_are_checked_as_signed() {
    let stale = evidence(&Platform::tdx().tcb_status("OutOfDate").fault(Fault::QeOutOfDate));
    for document in ["tcb_info", "qe_identity"] {
        let forged = edit_collateral(&stale, |json| {
            json[document] =
                json[document].as_str().unwrap().replace("OutOfDate", "UpToDate").into();
        });
        assert_eq!(codes(&forged, &[&policy("")]), ["collateral_signature"]);
    }
}

#[test]
fn a_chain_in_the_collateral_does_not_replace_the_quotes() {
    let shared = edit_collateral(&evidence(&Platform::tdx()), |json| {
        json["pck_certificate_chain"] = json["tcb_info_issuer_chain"].clone();
    });
    assert_eq!(codes(&shared, &[&policy("")]), ACCEPTED);
}

#[test]
fn the_quoting_enclave_must_be_intels_and_vouch_for_the_key() {
    use Fault::{OtherQe, QeDebug, QeOtherAttributes, QeOtherMiscselect, QeOtherProduct};
    for fault in [OtherQe, QeDebug, QeOtherAttributes, QeOtherMiscselect, QeOtherProduct] {
        assert_refused(faulty(fault), "qe_identity");
    }
    assert_refused(faulty(Fault::OtherAttestationKey), "qe_report");

    let good = evidence(&Platform::tdx());
    for (byte, code) in [(BODY + 16, "report_signature"), (SIGNATURE_DATA + 134, "qe_report")] {
        let changed = with_report(&good, flipped(good.report(), byte * 8));
        assert_eq!(codes(&changed, &[&policy("")]), [code]);
    }
}

#[test]
fn only_an_up_to_date_tcb_is_accepted() {
    for (status, code) in [
        ("OutOfDate", "tcb_out_of_date"),
        ("OutOfDateConfigurationNeeded", "tcb_out_of_date"),
        ("SWHardeningNeeded", "tcb_status"),
        ("ConfigurationNeeded", "tcb_status"),
        ("Revoked", "tcb_revoked"),
        ("NoSuchStatus", "quote_invalid"),
    ] {
        assert_refused(Platform::tdx().tcb_status(status), code);
    }
    assert_refused(faulty(Fault::QeOutOfDate), "tcb_out_of_date");
    assert_refused(patched(BODY, &[1]), "tcb_out_of_date");
    assert_refused(patched(BODY + 2, &[0]), "no_matching_tcb_level");
}

#[test]
fn a_version_5_body_must_fit_its_type_and_have_a_listed_current_tcb() {
    // The body's type and size come first, and a TD 1.5 body ends with TEE_TCB_SVN2 and MRSERVICETD.
    let svn2 = BODY + 6 + 584;
    let td15 = faulty(Fault::ServiceTd).patch(svn2 + 16, &[0; 48]);
    assert_accepts("", &td15);
    assert_refused(td15.clone().patch(svn2 + 2, &[0]), "no_matching_tcb_level");
    assert_refused(td15.clone().patch(BODY, &[2]), "evidence_malformed");
    assert_refused(td15.patch(BODY + 2, &[0]), "evidence_malformed");
}

#[test]
fn the_module_must_be_one_that_intel_lists() {
    assert_refused(patched(BODY + 1, &[9]), "module_identity");
    assert_refused(patched(BODY + 64, &[1]), "module_identity");
    assert_refused(patched(BODY + 112, &[1]), "module_identity");
}

#[test]
fn the_attributes_must_keep_the_host_out() {
    for (bit, code) in [
        (0, "debug"),
        (4, "debug"),
        (6, "debug"),
        (1, "reserved_bits"),
        (17, "service_td_bound"),
        (28, "sept_ve_disable_clear"),
        (29, "migratable"),
    ] {
        let attributes: u64 = (1 << 28) ^ (1 << bit);
        assert_refused(patched(BODY + 120, &attributes.to_le_bytes()), code);
    }
    assert_refused(faulty(Fault::Debug), "debug");
    assert_refused(faulty(Fault::ServiceTd), "service_td_bound");
}

#[test]
fn mrtd_and_each_named_rtmr_must_be_the_policys() {
    assert_refused(Platform::tdx().measurement([7; 48]), "measurement_mismatch");
    for register in 0..3 {
        assert_refused(patched(RTMRS + 48 * register, &[7; 48]), "measurement_mismatch");
    }

    let other_application = evidence(&patched(RTMRS + 48 * 3, &[7; 48]));
    assert_eq!(codes(&other_application, &[&policy("")]), ACCEPTED);
    let rtmr3 = measurements().replace(" }]", &format!(", rtmr3 = '{}' }}]", TDX_RTMRS[3]));
    let strict = parse(&format!("roots = ['simulated']\n{rtmr3}"));
    assert_eq!(codes(&evidence(&Platform::tdx()), &[&strict]), ACCEPTED);
    assert_eq!(codes(&other_application, &[&strict]), ["measurement_mismatch"]);
}

#[test]
fn registers_from_two_entries_do_not_combine() {
    let entry = |mrtd: &str, rtmr: &str| {
        let (mrtd, rtmr) = (mrtd.repeat(48), rtmr.repeat(48));
        format!("{{ mrtd = '{mrtd}', rtmr0 = '{rtmr}', rtmr1 = '{rtmr}', rtmr2 = '{rtmr}' }}")
    };
    let entries = [entry("01", "02"), entry("03", "04")].join(", ");
    let two = parse(&format!("roots = ['simulated']\ntdx.measurements = [{entries}]"));
    let image = |mrtd, rtmr| evidence(&patched(RTMRS, &[rtmr; 144]).measurement([mrtd; 48]));
    assert_eq!(codes(&image(3, 4), &[&two]), ACCEPTED);
    assert_eq!(codes(&image(1, 4), &[&two]), ["measurement_mismatch"]);
}
