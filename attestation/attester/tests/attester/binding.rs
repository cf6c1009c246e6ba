//! The report data is a wire format: other implementations must reach the same bytes.

use std::collections::BTreeSet;

use lazaret_attester::{Binding, Role};

const BINDING: Binding<'static> = Binding {
    role: Role::Caller,
    hub: "did:example:hub",
    nonce: "nonce",
    subject: "did:example:partner",
    key: "did:example:tee",
    gpu_evidence: None,
};

/// The expected values were computed with Python's `hashlib`.
#[test]
fn report_data_matches_the_documented_construction() {
    assert_eq!(
        hex::encode(BINDING.report_data()),
        "ee7420ef85b7ab5476e70d3e2210c0a972a7533820b976f46fc426864fbbb69d\
         4fbf70b349f3d32929a8eb754b2bd0707c4c3aafbd066aa0378d75dde78cbf24"
    );
    assert_eq!(
        hex::encode(Binding { gpu_evidence: Some(b"gpu"), ..BINDING }.report_data()),
        "d7fce00afa1a56beb07c555f9172ed577d06b86fd2e6c4eb9cc72eed6819090e\
         595371cf74ae5d4c8f3557b871ab8e5797339937593cab2fc2c3c475671c0251"
    );
}

#[test]
fn roles_and_field_boundaries_are_kept_apart() {
    let bindings = [
        BINDING,
        Binding { role: Role::Hub, ..BINDING },
        Binding { role: Role::RemoteAgent, ..BINDING },
        Binding { role: Role::Guest, ..BINDING },
        Binding { hub: "did:example:hubn", nonce: "once", ..BINDING },
        Binding { subject: BINDING.key, key: BINDING.subject, ..BINDING },
        Binding { gpu_evidence: Some(b""), ..BINDING },
    ];
    let distinct: BTreeSet<_> = bindings.iter().map(Binding::report_data).collect();
    assert_eq!(distinct.len(), bindings.len());
}
