//! The 64 bytes of report data that tie evidence to one hub, nonce, subject and key.

use aws_lc_rs::digest::{Context, SHA512, digest};

/// The part that the attester plays. Evidence made for one role never passes for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A partner that calls an agent.
    Caller,
    /// A hub that proves itself to a partner.
    Hub,
    /// An agent elsewhere that proves itself before it gets work.
    RemoteAgent,
    /// A sandbox that the hub launched.
    Guest,
}

impl Role {
    fn label(self) -> &'static str {
        match self {
            Self::Caller => "lazaret/attestation/v1/caller",
            Self::Hub => "lazaret/attestation/v1/hub",
            Self::RemoteAgent => "lazaret/attestation/v1/remote-agent",
            Self::Guest => "lazaret/attestation/v1/guest",
        }
    }
}

/// What a piece of evidence is made for. Attester and verifier each build their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding<'a> {
    /// The attester's role.
    pub role: Role,
    /// The hub's DID.
    pub hub: &'a str,
    /// The verifier's single-use nonce, as it was sent.
    pub nonce: &'a str,
    /// The attester's DID.
    pub subject: &'a str,
    /// The `did:key` of a key made inside the TEE.
    pub key: &'a str,
    /// GPU evidence that goes with the CPU's, if there is any.
    pub gpu_evidence: Option<&'a [u8]>,
}

impl Binding<'_> {
    /// SHA-512 over the role's label and the other fields in order, each after its length as
    /// eight big-endian bytes. The last field is the SHA-512 of the GPU evidence, or empty.
    pub fn report_data(&self) -> [u8; 64] {
        let gpu = self.gpu_evidence.map(|evidence| digest(&SHA512, evidence));
        let texts = [self.role.label(), self.hub, self.nonce, self.subject, self.key];
        let gpu = gpu.as_ref().map(AsRef::as_ref).unwrap_or_default();

        let mut hash = Context::new(&SHA512);
        for field in texts.map(str::as_bytes).into_iter().chain([gpu]) {
            hash.update(&(field.len() as u64).to_be_bytes());
            hash.update(field);
        }
        let mut report_data = [0; 64];
        report_data.copy_from_slice(hash.finish().as_ref());
        report_data
    }
}
