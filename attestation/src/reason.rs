//! Why evidence is refused: stable codes, and messages that carry the facts.

use std::fmt;

use serde::{Serialize, Serializer};

macro_rules! codes {
    ($($(#[$doc:meta])+ $variant:ident = $name:literal,)+) => {
        /// The stable name of a cause for refusal.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])+ $variant,)+
        }

        impl Code {
            /// The code as it appears in JSON and messages.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

codes! {
    /// The bytes are no report, quote or envelope, or are cut short or too large.
    EvidenceMalformed = "evidence_malformed",
    /// The version, algorithm or processor is not one that this build verifies.
    EvidenceUnsupported = "evidence_unsupported",
    /// The quote is from an SGX enclave, not a TDX guest.
    SgxQuote = "sgx_quote",
    /// A collateral file is of no known format, or there is too much collateral.
    CollateralUnrecognized = "collateral_unrecognized",
    /// A certificate or Intel's collateral is needed and was not given.
    CollateralMissing = "collateral_missing",
    /// The collateral is for another platform.
    CollateralMismatch = "collateral_mismatch",
    /// Intel's TCB info or QE identity is not signed by its certificate.
    CollateralSignature = "collateral_signature",
    /// Intel's TCB info, QE identity or a CRL with them is not valid at the time.
    CollateralTime = "collateral_time",
    /// The root is not pinned, or the policy does not name it.
    UntrustedRoot = "untrusted_root",
    /// The evidence is simulated, and no policy names the simulated root.
    SimulatedRoot = "simulated_root",
    /// A certificate is not signed by a CA that leads to a pinned root.
    ChainSignature = "chain_signature",
    /// A certificate is not valid at the time.
    CertificateTime = "certificate_time",
    /// A certificate is on a CRL.
    CertificateRevoked = "certificate_revoked",
    /// The policy requires AMD's CRL, and none was given.
    CrlMissing = "crl_missing",
    /// A CRL is not signed by the right issuer.
    CrlSignature = "crl_signature",
    /// AMD's CRL is not valid at the time.
    CrlExpired = "crl_expired",
    /// The signature on the report or quote is wrong.
    ReportSignature = "report_signature",
    /// The report is unsigned, or its certificates are for the other kind of key.
    SigningKey = "signing_key",
    /// The report, its certificate and the root are not for one AMD product.
    ProductMismatch = "product_mismatch",
    /// The reported TCB is not the certified one, or it or the committed one is above the current
    /// one.
    TcbMismatch = "tcb_mismatch",
    /// The VCEK is for another chip.
    ChipIdMismatch = "chip_id_mismatch",
    /// The quoting enclave's report is not signed by the PCK, or names another key.
    QeReport = "qe_report",
    /// The quoting enclave is not the one that Intel describes.
    QeIdentity = "qe_identity",
    /// The TDX module is not one that Intel describes.
    ModuleIdentity = "module_identity",
    /// The platform, module or quoting enclave is below every level that Intel lists.
    NoMatchingTcbLevel = "no_matching_tcb_level",
    /// Intel rates the TCB as out of date.
    TcbOutOfDate = "tcb_out_of_date",
    /// Intel has revoked the TCB.
    TcbRevoked = "tcb_revoked",
    /// The TCB has another status than `UpToDate`, such as `ConfigurationNeeded`.
    TcbStatus = "tcb_status",
    /// The quote or its collateral fails a check that has no code of its own.
    QuoteInvalid = "quote_invalid",
    /// The host can debug or profile the guest.
    Debug = "debug",
    /// The guest can be migrated.
    Migratable = "migratable",
    /// Reserved bits of the guest's policy or attributes have the wrong value.
    ReservedBits = "reserved_bits",
    /// The TD attribute `SEPT_VE_DISABLE` is clear.
    SeptVeDisableClear = "sept_ve_disable_clear",
    /// A service TD is bound to the guest.
    ServiceTdBound = "service_td_bound",
    /// The event log cannot be read.
    EventLogMalformed = "event_log_malformed",
    /// The event log does not replay to the quote's RTMRs.
    EventLogMismatch = "event_log_mismatch",
    /// Appraisal was given no policy.
    NoPolicy = "no_policy",
    /// The policy names no measurement for this platform.
    PlatformNotAllowed = "platform_not_allowed",
    /// The measurement is not one that the policy names.
    MeasurementMismatch = "measurement_mismatch",
    /// The report was requested at another VMPL than the policy's.
    VmplMismatch = "vmpl_mismatch",
    /// The VLEK belongs to a cloud provider that the policy does not name.
    VlekNotAllowed = "vlek_not_allowed",
    /// The report data is for another role, hub, nonce, subject, key or GPU evidence.
    BindingMismatch = "binding_mismatch",
    /// A component or the firmware is below the policy's floor, or the policy has no floor for
    /// the product.
    TcbBelowFloor = "tcb_below_floor",
    /// The firmware is provisional: the host can still roll it back.
    TcbProvisional = "tcb_provisional",
    /// A mitigation that the policy requires is not in place.
    MitigationMissing = "mitigation_missing",
    /// The guest's policy or features are not what the policy allows.
    GuestConfiguration = "guest_configuration",
    /// The platform's settings are not what the policy allows.
    PlatformConfiguration = "platform_configuration",
    /// The host's data, the configuration id or the guest's identity is not the policy's.
    LaunchIdentity = "launch_identity",
    /// The policy names the measurement, and not for this time.
    MeasurementOutOfDate = "measurement_out_of_date",
    /// The evidence covers less of the guest's code than the policy requires.
    MeasuredTooLittle = "measured_too_little",
    /// Intel lists an advisory that the policy does not accept.
    AdvisoryNotAccepted = "advisory_not_accepted",
    /// The collateral is of an older edition than the policy's floor.
    CollateralTooOld = "collateral_too_old",
    /// The policy demands GPUs that the evidence lacks, or names none that it has.
    GpuNotAllowed = "gpu_not_allowed",
    /// A GPU's report is for another nonce.
    GpuNonce = "gpu_nonce",
    /// A GPU's certificate is for other firmware than its report.
    FwidMismatch = "fwid_mismatch",
    /// A reference manifest is needed and was not given.
    RimMissing = "rim_missing",
    /// A reference manifest is malformed, or is for another version.
    RimInvalid = "rim_invalid",
    /// A reference manifest is not signed by its certificate.
    RimSignature = "rim_signature",
    /// A GPU's measurement is not one that its manifests allow.
    RimMismatch = "rim_mismatch",
    /// A certificate's status is needed and was not given.
    OcspMissing = "ocsp_missing",
    /// An OCSP response is malformed, out of date or not signed by the right responder.
    OcspInvalid = "ocsp_invalid",
    /// The paravisor's claims are not the ones that the hardware signed.
    RuntimeClaimsMismatch = "runtime_claims_mismatch",
    /// The TPM's quote is not by the attested key, for this exchange and these registers.
    TpmQuote = "tpm_quote",
    /// A cloud's token is malformed, expired, or not signed by that cloud.
    CloudToken = "cloud_token",
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// One cause for refusal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Reason {
    /// Which check failed.
    pub code: Code,
    /// What it found, as one bounded line that is safe to print. It quotes no policy measurement.
    pub message: String,
}

impl Reason {
    pub(crate) fn new(code: Code, message: impl AsRef<str>) -> Self {
        Self { code, message: printable(message.as_ref()) }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

/// Adds to `known` each reason whose code it does not have yet.
pub(crate) fn add_new(known: &mut Vec<Reason>, more: impl IntoIterator<Item = Reason>) {
    for reason in more {
        if known.iter().all(|other| other.code != reason.code) {
            known.push(reason);
        }
    }
}

/// Returns from the check with a [`Reason`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $code:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Reason::new($crate::Code::$code, format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// A refusal by [`appraise`](crate::appraise), with at least one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Rejection {
    pub(crate) reasons: Vec<Reason>,
}

impl Rejection {
    /// Every failure that was found.
    pub fn reasons(&self) -> &[Reason] {
        &self.reasons
    }

    /// The reasons' codes.
    pub fn codes(&self) -> Vec<&'static str> {
        self.reasons.iter().map(|reason| reason.code.as_str()).collect()
    }
}

impl From<Reason> for Rejection {
    fn from(reason: Reason) -> Self {
        Self { reasons: vec![reason] }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reasons: Vec<_> = self.reasons.iter().map(Reason::to_string).collect();
        f.write_str(&reasons.join("; "))
    }
}

impl std::error::Error for Rejection {}

/// Messages quote names from certificates and files, which an attacker chooses and a terminal or
/// log would otherwise obey.
pub(crate) fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 800;
    let mut line = String::new();
    for character in text.chars().take(MAX_CHARS) {
        match character {
            ' '..='~' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    if text.chars().nth(MAX_CHARS).is_some() {
        line.push_str("...");
    }
    line
}
