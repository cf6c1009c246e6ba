//! `sandbox exec`.

use std::io::{IsTerminal, Read, Write};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Args;
use futures_util::StreamExt;
use http::Method;
use serde_json::json;

use super::Named;
use crate::cli::output::{self, Output};
use crate::operator::{self, Client, ExecLine};
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};

/// In base64 it still fits the largest request that the operators' socket takes.
const LARGEST_INPUT: usize = 64 << 20;

#[derive(Debug, Args)]
pub(in crate::cli) struct Exec {
    #[command(flatten)]
    sandbox: Named,
    /// The program and its arguments, after `--`. Standard input is read to its end first, unless
    /// it is a terminal
    #[arg(required = true, last = true)]
    command: Vec<String>,
}

fn input() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if !std::io::stdin().is_terminal() {
        let read = std::io::stdin().take(LARGEST_INPUT as u64 + 1).read_to_end(&mut bytes);
        read.map_err(|error| Refusal::file(Path::new("standard input"), error))?;
    }
    if bytes.len() > LARGEST_INPUT {
        let message = "standard input may have 64 MiB; use `lazaret sandbox copy` for more";
        return Err(Kind::Usage.refuse("too_large", message));
    }
    Ok(bytes)
}

/// Takes the bytes up to where a character is cut off, so that a terminal is shown whole ones.
fn whole_characters(held: &mut Vec<u8>) -> Vec<u8> {
    let tail = held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let whole = held.len() - if is_cut { tail.len() } else { 0 };
    held.drain(..whole).collect()
}

fn show(stdout: &[u8], stderr: &[u8]) -> Result<()> {
    match std::io::stderr().is_terminal() {
        true => output::aside(&String::from_utf8_lossy(stderr)),
        // There is nowhere left to report that standard error has failed.
        false => drop(std::io::stderr().write_all(stderr)),
    }
    output::content(stdout)
}

impl Exec {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let Self { sandbox: Named { name, hub }, command } = self;
        let body = json!(operator::Exec { command, stdin: STANDARD.encode(input()?) }).to_string();
        let (mut stdout, mut stderr, mut receipt) = (Vec::new(), Vec::new(), None);
        let ended = Client::with(&hub.config, async |hub| {
            let response =
                hub.send(Method::POST, &["sandboxes", &name, "exec"], body.into()).await?;
            let mut lines = reply::events(response);
            let decode = |text| STANDARD.decode(text).map_err(reply::unreadable);
            while let Some(line) = lines.next().await {
                match line? {
                    ExecLine::Logged(logged) => receipt = Some(logged),
                    ExecLine::Stdout(text) => stdout.extend(decode(text)?),
                    ExecLine::Stderr(text) => stderr.extend(decode(text)?),
                    ExecLine::Exited(code) => return Ok(code),
                    ExecLine::Failed(cause) => {
                        return Err(Kind::Failed.refuse("exec_failed", cause));
                    }
                }
                if !output.json {
                    show(&whole_characters(&mut stdout), &whole_characters(&mut stderr))?;
                }
            }
            Err(reply::unreadable("it ended before the command did"))
        })
        .await;
        if !output.json {
            show(&stdout, &stderr)?;
        } else if receipt.is_some() {
            let (stdout, stderr) =
                (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
            let code = ended.as_ref().ok();
            output::json(
                &json!({ "exit_code": code, "stdout": stdout, "stderr": stderr, "logged": receipt }),
            )?;
        }
        match ended? {
            0 => Ok(()),
            code => std::process::exit(code),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_character_that_is_cut_off_is_held_back() {
        let mut held = b"\xffa\xc3\xa9\xf0\x9f".to_vec();
        assert_eq!(
            (whole_characters(&mut held), &*held),
            (b"\xffa\xc3\xa9".into(), &b"\xf0\x9f"[..])
        );
        held.extend(b"\xff");
        assert_eq!((whole_characters(&mut held).len(), held.len()), (3, 0));
    }
}
