use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use lazaret_identity::Error;
use lazaret_identity::credential::{Format, Status, StatusEntry, StatusList};
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

const URL: &str = "https://example.com/status/1";
const SHORTEST: usize = 16 * 1024;

/// A list of `length` bytes, of which the first is given.
fn gzipped(first: u8, length: usize) -> String {
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(&[vec![first], vec![0; length - 1]].concat()).unwrap();
    base64url(zipped.finish().unwrap())
}

fn check(written: impl ToString) -> Result<StatusList, Error> {
    StatusList::verify(written.to_string().as_bytes(), URL, &implied(1), at(0))
}

fn document(patch: Value) -> Value {
    let list = json!({
        "@context": [V2], "id": URL, "issuer": key(1).did(),
        "type": ["VerifiableCredential", "BitstringStatusListCredential"],
        "credentialSubject": {
            "type": "BitstringStatusList", "statusPurpose": "revocation",
            "encodedList": format!("u{}", gzipped(0x80, SHORTEST)),
        },
    });
    patched(list, patch)
}

fn bitstring(patch: Value) -> Result<StatusList, Error> {
    check(proved(document(patch), &key(1), json!({})))
}

fn token_list(bits: u8, bytes: &[u8], patch: Value) -> Result<StatusList, Error> {
    let mut zipped = ZlibEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(bytes).unwrap();
    let claims = json!({ "sub": URL, "status_list": { "bits": bits, "lst": base64url(zipped.finish().unwrap()) } });
    check(jwt(&key(1), json!({ "typ": "statuslist+jwt" }), patched(claims, patch)))
}

fn revocation(index: u32) -> StatusEntry {
    StatusEntry::revocation(URL.into(), index)
}

/// The entry of a credential with these members.
fn entry_of(members: Value) -> StatusEntry {
    verified(jwt(&key(1), json!({ "typ": "vc+jwt" }), unsigned(members))).unwrap().status.remove(0)
}

fn token_entry(index: u32) -> StatusEntry {
    entry_of(json!({ "status": { "status_list": { "uri": URL, "idx": index } } }))
}

#[test]
fn byte_0x80_means_index_0() {
    let older = json!({
        "type": ["VerifiableCredential", "StatusList2021Credential"],
        "credentialSubject": { "encodedList": gzipped(0x80, SHORTEST) },
    });
    let rdfc = proved(document(json!({})), &key(1), json!({ "cryptosuite": "eddsa-rdfc-2022" }));
    for list in [bitstring(json!({})), bitstring(older), check(rdfc)].map(Result::unwrap) {
        let statuses = [0, 1, 7].map(|index| list.status(&revocation(index), at(0)).unwrap());
        assert_eq!(statuses, [Status::Revoked, Status::Good, Status::Good]);
        refused(list.status(&revocation(StatusList::ENTRIES), at(0)), "no entry");
    }
}

#[test]
fn a_token_list_counts_from_the_lowest_bit() {
    let statuses = |bits, byte| {
        let list = token_list(bits, &[byte], json!({})).unwrap();
        [0, 1, 2, 3].map(|index| list.status(&token_entry(index), at(0)).unwrap())
    };
    assert_eq!(statuses(1, 0x01), [Status::Revoked, Status::Good, Status::Good, Status::Good]);
    assert_eq!(
        statuses(2, 0b11_10_01_00),
        [Status::Good, Status::Revoked, Status::Suspended, Status::Revoked]
    );
    refused(
        token_list(8, &[0], json!({})).unwrap().status(&token_entry(u32::MAX), at(0)),
        "no entry",
    );
    refused(token_list(0, &[0], json!({})), "`bits`");
}

#[test]
fn reads_back_what_it_publishes_until_that_expires() {
    let mut list = StatusList::new(URL.into());
    let last = StatusList::ENTRIES - 1;
    [9, last].into_iter().try_for_each(|index| list.revoke(index)).unwrap();
    refused(list.revoke(last + 1), "no entry");
    for format in [Format::DataIntegrity, Format::Jwt] {
        let read = check(
            list.issue(&key(1), format, Duration::from_secs(60), at(0), Some(at(100))).unwrap(),
        )
        .unwrap();
        let revoked =
            |index: &u32| read.status(&revocation(*index), at(99)).unwrap() == Status::Revoked;
        assert_eq!((0..=last).filter(revoked).collect::<Vec<_>>(), [9, last]);
        assert_eq!([0, 90].map(|now| read.lasts(at(now)).unwrap().as_secs()), [60, 10]);
        refused(read.status(&revocation(0), at(100)), "expired");
    }
}

#[test]
fn a_list_answers_only_for_its_own_url_and_purpose() {
    let suspension = entry_of(json!({ "credentialStatus": {
        "type": "BitstringStatusListEntry", "statusPurpose": "suspension",
        "statusListIndex": "0", "statusListCredential": URL,
    } }));
    let list =
        bitstring(json!({ "credentialSubject": { "statusPurpose": "suspension" } })).unwrap();
    assert_eq!(list.status(&suspension, at(0)), Ok(Status::Suspended));
    refused(list.status(&revocation(0), at(0)), "purpose");
    refused(list.status(&token_entry(0), at(0)), "purpose");
    let elsewhere = StatusEntry::revocation(format!("{URL}0"), 0);
    refused(bitstring(json!({})).unwrap().status(&elsewhere, at(0)), "purpose");
}

#[test]
fn refuses_a_list_that_is_not_the_issuers_for_this_url_and_time() {
    refused(check(document(json!({}))), "no `proof`");
    refused(check(proved(document(json!({})), &key(9), json!({}))), "not a key of");
    for (patch, cause) in [
        (json!({ "issuer": key(9).did() }), "issued by"),
        (json!({ "id": "https://example.com/status/2" }), "it is the list"),
        (json!({ "type": "VerifiableCredential" }), "`type`"),
        (json!({ "validFrom": at(6) }), "counts only from"),
    ] {
        refused(bitstring(patch), cause);
    }
    refused(token_list(1, &[0], json!({ "sub": "https://example.com/status/2" })), "`sub`");
    refused(token_list(1, &[0], json!({ "nbf": at(6).timestamp() })), "counts only from");
    let ending = token_list(1, &[0], json!({ "exp": at(10).timestamp(), "ttl": 5 })).unwrap();
    assert_eq!(ending.lasts(at(0)), Some(Duration::from_secs(5)));
    refused(ending.status(&token_entry(0), at(10)), "expired");
}

#[test]
fn refuses_a_list_that_is_short_damaged_or_a_zip_bomb() {
    let holding =
        |encoded: String| bitstring(json!({ "credentialSubject": { "encodedList": encoded } }));
    let largest = 2 << 20;
    holding(gzipped(0, largest)).unwrap();
    refused(holding(gzipped(0, largest + 1)), "holds more than");
    refused(token_list(1, &vec![0; largest + 1], json!({})), "holds more than");
    refused(holding(gzipped(0, SHORTEST - 1)), "fewer than");
    refused(holding(gzipped(0, SHORTEST).chars().take(40).collect()), "decompressed");
    refused(holding("a".repeat(StatusList::MAX_SIZE)), "too large");
}

#[test]
fn a_token_list_is_never_written_as_a_w3c_one() {
    let mut list = token_list(1, &[0], json!({})).unwrap();
    refused(list.revoke(0), "not a Bitstring Status List");
    refused(
        list.issue(&key(1), Format::Jwt, Duration::ZERO, at(0), None),
        "not a Bitstring Status List",
    );
    let mut claims = verified(proved(unsigned(json!({})), &key(1), json!({}))).unwrap();
    claims.status = vec![token_entry(0)];
    refused(claims.issue(&key(1), Format::Jwt), "not for a W3C credential");
}
