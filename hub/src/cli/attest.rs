//! `attest`: the partner's and the verifier's commands for evidence.

use std::io::Read;
use std::path::{Path, PathBuf};

use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
use clap::Subcommand;
use lazaret_attestation::{NamedBytes, Policy, inspect};

use super::output::{self, Output, note};
use crate::config::Source;
use crate::mutual::Bound;
use crate::partner::{Attester, Platform};
use crate::refusal::{Kind, Refusal, Result};

const LARGEST_FILE: u64 = 16 << 20;

#[derive(Debug, Subcommand)]
pub(super) enum Attest {
    /// Print this machine's evidence
    Collect {
        /// Where the evidence comes from
        #[arg(long, default_value = "auto")]
        platform: Platform,
        /// The 64 bytes for the hardware to sign, in hex [default: zeros]
        #[arg(long, value_name = "HEX", value_parser = report_data)]
        report_data: Option<[u8; 64]>,
        /// A vendor's certificate, CRL or TDX collateral, to include
        #[arg(long, value_name = "FILE")]
        collateral: Vec<PathBuf>,
    },
    /// Check the evidence of SEV-SNP, TDX, NVIDIA's GPUs or a cloud, offline
    Verify {
        /// The report, the quote, or the output of `attest collect`
        evidence: PathBuf,
        /// Certificates, CRLs, TDX collateral or an event log, in any order
        #[arg(long, value_name = "FILE", num_args = 1..)]
        collateral: Vec<PathBuf>,
        /// A TOML file with the keys of an [attestation.NAME] table, to apply as admission would
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        /// If the evidence is accepted, print a policy that accepts it instead of the report
        #[arg(long)]
        print_policy: bool,
        /// The time to check dates against: RFC 3339, a date, or seconds since 1970 [default: now]
        #[arg(long, value_name = "TIME", value_parser = time)]
        at: Option<DateTime<Utc>>,
    },
    /// Check the evidence of the confidential VM that ran a task, offline
    Guest(super::guest::Check),
}

impl Attest {
    pub(super) fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Guest(check) => check.run(output),
            Self::Collect { platform, report_data, collateral } => {
                let attester = Attester::new(platform, &collateral)?;
                let evidence = match (platform.has_gpus(), report_data) {
                    (false, data) => attester.of_cpu(data.unwrap_or([0; 64]))?,
                    (true, None) => attester.evidence(&Bound::sample().binding(None))?,
                    (true, Some(_)) => {
                        let message = "with GPUs the report data depends on their evidence, so it cannot be given";
                        return Err(Kind::Usage.refuse("invalid_report_data", message));
                    }
                };
                if platform.is_simulated() {
                    note("this evidence is simulated: it proves nothing about this machine");
                }
                output::json(&evidence)
            }
            Self::Verify { evidence, collateral, policy, print_policy, at } => {
                let named =
                    |path: &PathBuf| Ok(NamedBytes::new(path.display().to_string(), read(path)?));
                let collateral = collateral.iter().map(named).collect::<Result<Vec<_>>>()?;
                let policy = policy.as_deref().map(read_policy).transpose()?;
                let report = inspect(
                    &read(&evidence)?,
                    &collateral,
                    policy.as_ref(),
                    at.unwrap_or_else(Utc::now),
                );
                if !print_policy {
                    output.result(&report, &report)?;
                } else if let Some(policy) = report.starting_policy() {
                    output.result(&serde_json::json!({ "policy": policy }), &policy)?;
                } else {
                    // Standard output is probably a policy file by now.
                    note(&report);
                    if report.accepted() {
                        let message = "no policy can be written from this kind of evidence";
                        return Err(Kind::Failed.refuse("evidence_unsupported", message));
                    }
                }
                match report.reasons.first() {
                    None if report.accepted() => Ok(()),
                    code => {
                        let code = code.map_or("evidence_rejected", |code| code.as_str());
                        Err(Kind::Failed.refuse(code, "the evidence was rejected"))
                    }
                }
            }
        }
    }
}

/// A policy's keys alone, or under one `[attestation.NAME]` header as in a hub's configuration.
pub(super) fn read_policy(path: &Path) -> Result<Policy> {
    #[derive(serde::Deserialize)]
    struct Named {
        attestation: std::collections::BTreeMap<String, Policy>,
    }
    let source = Source::read(path)?;
    if !source.parse::<toml::Table>()?.contains_key("attestation") {
        return source.parse();
    }
    let mut policies = source.parse::<Named>()?.attestation.into_values();
    match (policies.next(), policies.next()) {
        (Some(policy), None) => Ok(policy),
        _ => Err(source.mistake(&["attestation"], "the file must hold exactly one policy")),
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| Refusal::file(path, error))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(Refusal::file(path, "it is larger than 16 MiB"));
    }
    // A Windows shell saves redirected text as UTF-16. No binary evidence starts like that.
    let utf16 = matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    Ok(utf16
        .then(|| crate::text::decode(bytes.clone()))
        .flatten()
        .map_or(bytes, String::into_bytes))
}

fn report_data(text: &str) -> Result<[u8; 64], &'static str> {
    hex::FromHex::from_hex(text).map_err(|_| "expected 128 hex digits")
}

pub(super) fn time(text: &str) -> Result<DateTime<Utc>, &'static str> {
    let midnight = |date: NaiveDate| date.and_time(NaiveTime::MIN).and_utc();
    // Shorter numbers are more likely a year or a date without its hyphens.
    let seconds = || DateTime::from_timestamp(text.parse().ok().filter(|_| text.len() >= 9)?, 0);
    (text.parse().ok().or_else(|| text.parse().ok().map(midnight)).or_else(seconds))
        .ok_or("expected a time such as 2026-07-20T00:00:00Z, or a date such as 2026-07-20")
}
