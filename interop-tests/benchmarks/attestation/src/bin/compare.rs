//! Times Lazaret and each library in turns on recorded evidence, and fails if a target is missed.
//!
//! Lazaret starts from bytes and applies a policy; the libraries get their collateral parsed.
//! Recorded evidence answers no nonce, so this times `inspect`: `appraise` less one SHA-512.

use std::{
    collections::BTreeMap,
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use attestation_benchmark::{median, microseconds};
use lazaret_attestation::{NamedBytes, Policy, inspect};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 9;

/// Each case, its library, and the most that Lazaret may take as a share of the library's time.
const CASES: [(&str, Library, f64); 5] = [
    ("snp-milan-v5", Library::Sev, 0.5),
    ("snp-genoa-v3", Library::Sev, 0.5),
    ("snp-turin-v5", Library::Sev, 0.5),
    ("tdx-v4-uptodate", Library::DcapQvl, 1.1),
    ("tdx-v5-td15", Library::DcapQvl, 1.1),
];

#[derive(Clone, Copy)]
enum Library {
    Sev,
    DcapQvl,
}

fn main() -> Result<ExitCode> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("usage: compare EVIDENCE_FOLDER")?);
    let mut code = ExitCode::SUCCESS;
    println!("{:<18}{:>12}{:>12}{:>8}{:>8}", "case", "lazaret us", "library us", "ratio", "target");
    for (name, library, target) in CASES {
        let (ours, theirs) =
            compare(&folder.join(name), library).map_err(|error| format!("{name}: {error}"))?;
        let ratio = ours / theirs;
        println!("{name:<18}{ours:>12.0}{theirs:>12.0}{ratio:>8.2}{target:>8.2}");
        if ratio > target {
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}

fn compare(case: &Path, library: Library) -> Result<(f64, f64)> {
    let read = |name: &str| fs::read(case.join(name));
    let expected: serde_json::Value = serde_json::from_slice(&read("expected.json")?)?;
    let at = expected["verify_at"].as_str().ok_or("the case has no verify_at")?.parse()?;
    let (evidence, names) = match library {
        Library::Sev => (read("report.bin")?, &["vek.der", "ask.pem", "ark.pem", "crl.der"][..]),
        Library::DcapQvl => (read("quote.bin")?, &["collateral.json"][..]),
    };
    let present = names.iter().filter(|name| case.join(name).exists());
    let files = present.map(|name| Ok(NamedBytes::new(*name, read(name)?)));
    let files = files.collect::<Result<Vec<_>>>()?;

    let report = inspect(&evidence, &files, None, at);
    let text = report.starting_policy().ok_or_else(|| report.to_string())?;
    let config: BTreeMap<String, BTreeMap<String, Policy>> = toml::from_str(&text)?;
    let policy = config.values().flat_map(BTreeMap::values).next().ok_or("no policy")?;

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(microseconds(|| {
            assert!(inspect(&evidence, &files, Some(policy), at).accepted())
        }));
        theirs.push(match library {
            Library::Sev => sev(case)?,
            Library::DcapQvl => {
                let collateral = serde_json::from_slice(&read("collateral.json")?)?;
                let now = u64::try_from(at.timestamp())?;
                let verify = || dcap_qvl::verify::verify(&evidence, &collateral, now);
                microseconds(|| assert!(verify().is_ok()))
            }
        });
    }
    Ok((median(ours), median(theirs)))
}

fn sev(case: &Path) -> Result<f64> {
    let output =
        Command::new(env::current_exe()?.with_file_name("sev-openssl")).arg(case).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}
