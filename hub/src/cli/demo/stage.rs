//! Runs this same executable in a temporary folder, showing each command and what it prints.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::cli::output::{self, Output};
use crate::refusal::{Kind, Refusal, Result};

pub(super) struct Stage {
    folder: TempDir,
    output: Output,
    scenes: Vec<&'static str>,
    hub: Option<Child>,
}

fn failed(cause: impl std::fmt::Display) -> Refusal {
    Kind::Failed.refuse("demo_failed", format!("the demo cannot go on: {cause}"))
}

impl Stage {
    pub(super) fn new(output: Output) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("lazaret-demo-").tempdir().map_err(failed)?;
        Ok(Self { folder, output, scenes: Vec::new(), hub: None })
    }

    pub(super) fn write(&self, name: &str, content: &str) -> Result<()> {
        let path = self.folder.path().join(name);
        path.parent().into_iter().try_for_each(std::fs::create_dir_all).map_err(failed)?;
        std::fs::write(path, content).map_err(failed)
    }

    pub(super) fn scene(&mut self, title: &'static str) -> Result<()> {
        self.scenes.push(title);
        self.line(&format!("\n{}. {title}\n", self.scenes.len()))
    }

    pub(super) fn say(&self, text: &str) -> Result<()> {
        text.lines().try_for_each(|line| self.line(&format!("     {line}")))
    }

    pub(super) fn claim(&self, claim: &str, holds: bool) -> Result<()> {
        if !holds {
            return Err(failed(format!("it is not true that {claim}")));
        }
        self.line(&format!("   checked: {claim}"))
    }

    pub(super) fn finish(&self, advice: &str) -> Result<()> {
        self.output.result(&json!({ "shown": self.scenes }), format!("\n{advice}"))
    }

    fn line(&self, line: &str) -> Result<()> {
        if self.output.json { Ok(()) } else { output::content(format!("{line}\n").as_bytes()) }
    }

    fn command(&self, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        command.args(args).current_dir(self.folder.path()).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(command)
    }

    /// Runs a command that must succeed, and returns its output, which `into` may redirect.
    pub(super) async fn lazaret(
        &self,
        args: &[&str],
        stdin: &str,
        into: Option<&str>,
    ) -> Result<String> {
        let (succeeded, stdout, stderr) = self.run(args, stdin, into).await?;
        if !succeeded {
            return Err(failed(stderr.trim()));
        }
        into.into_iter().try_for_each(|name| self.write(name, &stdout))?;
        Ok(stdout)
    }

    /// Runs a command that must be refused with this code.
    pub(super) async fn refused(&self, args: &[&str], code: &str) -> Result<()> {
        match self.run(args, "", None).await? {
            (false, _, stderr) if stderr.contains(&format!("error[{code}]")) => Ok(()),
            _ => Err(failed(format!("that should have been refused with `{code}`"))),
        }
    }

    async fn run(
        &self,
        args: &[&str],
        stdin: &str,
        into: Option<&str>,
    ) -> Result<(bool, String, String)> {
        let from = if stdin.is_empty() { "" } else { " < secret.txt" };
        let to = into.map(|name| format!(" > {name}")).unwrap_or_default();
        self.line(&format!("   $ lazaret {}{from}{to}", args.join(" ")))?;
        let mut child = self.command(args)?.stderr(Stdio::piped()).spawn().map_err(failed)?;
        if let Some(mut pipe) = child.stdin.take() {
            pipe.write_all(stdin.as_bytes()).await.map_err(failed)?;
        }
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (stdout, stderr) =
            tokio::try_join!(self.relay(stdout, into.is_none()), self.relay(stderr, true))?;
        Ok((child.wait().await.map_err(failed)?.success(), stdout, stderr))
    }

    async fn relay(&self, pipe: Option<impl AsyncRead + Unpin>, show: bool) -> Result<String> {
        let (mut lines, mut all) =
            (BufReader::new(pipe.ok_or_else(|| failed("no pipe"))?).lines(), String::new());
        while let Some(line) = lines.next_line().await.map_err(failed)? {
            if show {
                self.say(&line)?;
            }
            all.extend([&line, "\n"]);
        }
        Ok(all)
    }

    /// Starts the hub, and returns its URL once it is ready.
    pub(super) async fn serve(&mut self) -> Result<String> {
        self.line("   $ lazaret serve &")?;
        let log = self.folder.path().join("hub.log");
        let stderr = std::fs::File::create(&log).map_err(failed)?;
        let mut hub = self.command(&["serve", "--json"])?.stderr(stderr).spawn().map_err(failed)?;
        let mut stdout =
            BufReader::new(hub.stdout.take().ok_or_else(|| failed("no pipe"))?).lines();
        self.hub = Some(hub);
        let ready = stdout.next_line().await.map_err(failed)?.unwrap_or_default();
        let url = serde_json::from_str::<Value>(&ready)
            .ok()
            .and_then(|ready| Some(ready.get("url")?.as_str()?.to_owned()));
        let url = url.ok_or_else(|| failed(std::fs::read_to_string(log).unwrap_or_default()))?;
        self.say(&format!("serving at {url}"))?;
        Ok(url)
    }

    /// Stops the hub in good order, so that it leaves nothing outside the folder.
    pub(super) async fn close(mut self) -> Result<()> {
        if let Some(hub) = &mut self.hub
            && let Some(pid) = hub.id().and_then(|id| Pid::from_raw(id.cast_signed()))
        {
            kill_process(pid, Signal::TERM).map_err(failed)?;
            hub.wait().await.map_err(failed)?;
        }
        self.folder.close().map_err(failed)
    }
}
