//! Writes a policy that accepts one piece of good evidence, for an operator to edit.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    Measured,
    settings::{GUEST_POLICY, PLATFORM_INFO, Settings},
    snp, tdx,
    values::Time,
};
use crate::{
    Claims, Report, SnpClaims, TdxClaims, Unchecked,
    cloud::{BOOT_PCRS, TokenClaims, VtpmClaims},
    gpu,
};

const ACCEPT_FIRMWARE: &str = "accept_measured = [\"firmware\", \"boot\", \"workload\"]";

/// `None` for rejected evidence, whose claims may be false.
pub(crate) fn starting_policy(report: &Report) -> Option<String> {
    let claims = report.claims.as_ref().filter(|_| report.accepted())?;
    let mut lines = vec!["[attestation.known-good]".to_owned()];
    if report.simulated {
        lines.push("roots = [\"simulated\"] # anyone can forge this evidence".into());
    }
    write_gpus(&mut lines, report);
    if let Some(vtpm) = &report.vtpm {
        write_azure(&mut lines, vtpm);
    }
    match claims {
        Claims::SevSnp(claims) => write_snp(&mut lines, claims, report)?,
        Claims::Tdx(claims) => write_tdx(&mut lines, claims, report)?,
        Claims::Token(token) => write_token(&mut lines, token),
    }
    Some(lines.join("\n"))
}

fn write_gpus(lines: &mut Vec<String>, report: &Report) {
    let values = |field: fn(&gpu::Claims) -> serde_json::Value| {
        report
            .gpus
            .iter()
            .filter_map(|gpu| field(gpu).as_str().map(String::from))
            .collect::<BTreeSet<_>>()
    };
    lines.extend(list("gpu.architectures", values(|gpu| json!(gpu.architecture))));
    lines.extend(list("gpu.modes", values(|gpu| json!(gpu.mode))));
    lines.extend(list("gpu.drivers", values(|gpu| json!(gpu.driver))));
    lines.extend(list("gpu.vbios", values(|gpu| json!(gpu.vbios))));
    // A missing OCSP response is not waived, since a hub fetches it.
    let waivers = [
        (gpu::Unchecked::Fwid, "allow_missing_fwid"),
        (gpu::Unchecked::Switches, "allow_unchecked_switches"),
    ];
    let needed = waivers
        .into_iter()
        .filter(|(skipped, _)| report.unchecked.contains(&Unchecked::Gpu(*skipped)));
    write_waivers(lines, needed.map(|(_, key)| format!("gpu.{key} = true")).collect());
}

fn write_azure(lines: &mut Vec<String>, vtpm: &VtpmClaims) {
    let boot = vtpm.pcrs.iter().enumerate().filter(|(index, _)| BOOT_PCRS.contains(index));
    let boot: Vec<_> = boot.map(|(index, value)| format!("pcr{index} = \"{value}\"")).collect();
    lines.extend(list("azure.paravisors", [vtpm.paravisor]));
    lines.push(format!("azure.pcrs = [{{ {} }}]", boot.join(", ")));
    write_waivers(
        lines,
        Vec::from_iter((!vtpm.secure_boot).then(|| "azure.allow_insecure_boot = true".into())),
    );
}

fn write_token(lines: &mut Vec<String>, token: &TokenClaims) {
    let waivers = match token {
        TokenClaims::Maa(claims) => {
            lines.push(
                "# Anyone can create an issuer. Keep this one only if you know whose it is.".into(),
            );
            lines.extend(list("maa.issuers", [&claims.issuer]));
            lines.extend(list("maa.paravisors", [claims.paravisor]));
            [
                Some(ACCEPT_FIRMWARE.into()),
                (!claims.secure_boot).then(|| "maa.allow_insecure_boot = true".into()),
            ]
        }
        TokenClaims::ConfidentialSpace(claims) => {
            lines.extend(list("confidential_space.images", [&claims.image_digest]));
            lines.extend(list("confidential_space.hardware", [&claims.hardware]));
            lines.extend(list("confidential_space.projects", [&claims.project]));
            let command = claims
                .command_overridden
                .then(|| "confidential_space.allow_command_override = true".into());
            [list("confidential_space.env_overrides", &claims.env_overrides), command]
        }
    };
    write_waivers(lines, waivers.into_iter().flatten().collect());
}

fn write_snp_image(lines: &mut Vec<String>, claims: &SnpClaims) {
    let measurement = claims.measurement;
    lines.extend([
        "# A report does not say what its measurement covers. With firmware alone, any VM".into(),
        "# that boots it matches. If yours covers the kernel, declare \"boot\" and drop the".into(),
        "# next key.".into(),
        ACCEPT_FIRMWARE.into(),
    ]);
    if let Some(sign) = snp::firmware_only(claims) {
        lines.push(format!("# That needs `because` too, since {sign}."));
    }
    lines.push(format!(
        "snp.measurements = [{{ measurement = \"{measurement}\", measured = \"firmware\" }}]"
    ));
}

fn write_snp(lines: &mut Vec<String>, claims: &SnpClaims, report: &Report) -> Option<()> {
    let SnpClaims { tcb, vmpl, .. } = claims;
    if report.vtpm.is_none() {
        write_snp_image(lines, claims);
    }
    lines.push(format!("snp.vmpl = {vmpl}"));
    lines.extend(list("snp.vlek_providers", &claims.vlek_provider));

    let levels = [tcb.reported, tcb.committed, tcb.launch].map(|tcb| tcb.components());
    let mut floor = Vec::new();
    for (name, _) in tcb.reported.components() {
        let same = levels.iter().flatten().filter(|(other, _)| *other == name);
        let lowest = same.map(|(_, level)| level).min()?;
        if name != "fmc" || tcb.reported.fmc.is_some() {
            floor.push(format!("{name} = {lowest}"));
        }
    }
    floor.push(format!("firmware = \"{}\"", claims.firmware.min(claims.committed_firmware)));
    if let Some(vectors) = claims.mitigations {
        // A TOML integer has 63 bits.
        floor
            .push(format!("mitigations = {:#x}", vectors.launch & vectors.current & u64::MAX >> 1));
    }
    lines.push("# This machine's levels. Raise them as AMD publishes fixes.".into());
    let product = claims.product?.to_lowercase();
    lines.push(format!("snp.floors.{product} = {{ {} }}", floor.join(", ")));

    lines.extend(list("snp.host_data", Some(claims.host_data).filter(|data| data.0 != [0; 32])));
    lines.extend(list("snp.id_keys", claims.id_key));
    lines.extend(list("snp.author_keys", claims.author_key));
    if claims.id_key.is_some() {
        lines.push(format!("snp.min_guest_svn = {}", claims.guest_svn));
    }

    let mut waivers = Vec::new();
    if report.unchecked.contains(&Unchecked::Revocation) {
        waivers.push("snp.allow_missing_crl = true".to_owned());
    }
    if !snp::uncommitted(claims).is_empty() {
        waivers.push("snp.allow_provisional_firmware = true".into());
    }
    for (field, value) in [(GUEST_POLICY, claims.policy), (PLATFORM_INFO, claims.platform_info)] {
        let refused = field.refused(&Settings::default(), value).into_iter();
        waivers.extend(refused.map(|(name, _)| format!("{}.{name} = \"any\"", field.key)));
    }
    write_waivers(lines, waivers);
    Some(())
}

fn write_tdx(lines: &mut Vec<String>, claims: &TdxClaims, report: &Report) -> Option<()> {
    let tcb = claims.tcb.as_ref()?;
    lines.push(format!("tdx.min_evaluation_data_number = {}", tcb.evaluation_data_number));
    lines.extend(list("tdx.xfam", [claims.xfam]));
    lines.extend(list("tdx.mr_config_ids", Some(claims.mr_config_id).filter(|id| id.0 != [0; 48])));

    let measured = tdx::firmware_only(claims).map_or(Measured::Boot, |_| Measured::Firmware);
    let mut waivers = Vec::from_iter(
        (measured == Measured::Firmware && report.vtpm.is_none()).then(|| ACCEPT_FIRMWARE.into()),
    );
    if tcb.status != "UpToDate" {
        let until = report.valid_until.map(|until| format!(", until = {}", Time(until)));
        let (status, until) = (quoted(&tcb.status), until.unwrap_or_default());
        waivers.push(format!("tdx.accept_statuses = [{{ status = {status}{until} }}]"));
    }
    waivers.extend(list("tdx.accept_advisories", &tcb.advisories));
    waivers.extend(list("tdx.service_tds", &claims.service_tds));
    write_waivers(lines, waivers);
    if report.vtpm.is_some() {
        return Some(());
    }

    lines.push("\n[[attestation.known-good.tdx.measurements]]".into());
    lines.push(format!("measured = \"{measured}\"\nmrtd = \"{}\"", claims.measurement));
    let registers = claims.rtmr.iter().enumerate();
    lines.extend(registers.map(|(index, value)| format!("rtmr{index} = \"{value}\"")));
    Some(())
}

fn write_waivers(lines: &mut Vec<String>, waivers: Vec<String>) {
    if !waivers.is_empty() {
        lines.push("# This evidence needs what follows, which is weaker than the defaults.".into());
        lines.extend(waivers);
    }
}

/// No line for an empty list.
fn list(key: &str, values: impl IntoIterator<Item: ToString>) -> Option<String> {
    let values: Vec<_> = values.into_iter().map(|value| quoted(&value.to_string())).collect();
    (!values.is_empty()).then(|| format!("{key} = [{}]", values.join(", ")))
}

/// Names come from certificates, and must not be able to end the string and add a key.
fn quoted(text: &str) -> String {
    let escape = |character| match character {
        ' '..='~' if !matches!(character, '"' | '\\') => String::from(character),
        _ => format!("\\U{:08X}", u32::from(character)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
