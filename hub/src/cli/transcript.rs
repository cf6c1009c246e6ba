//! What `run` and `call` share: making the message, and showing the task as it streams.

mod interpreted;

use std::collections::HashMap;
use std::io::{IsTerminal, Read, Write};
use std::path::{Component, Path, PathBuf};

use a2a::{Artifact, Message, Part, PartContent, Role, StreamResponse, Task, TaskState};
use clap::Args;

use super::output::{self, Output, note};
use crate::refusal::{Kind, Refusal, Result};
use crate::tasks::{
    GUEST_KEY, INTERPRETER_KEY, RESULT, STDERR, STDOUT, ending_code, task_of_reply,
};
use crate::text;

#[derive(Debug, Default, Args)]
pub(super) struct TaskArgs {
    /// The message, or `-` to read it from standard input
    #[arg(required_unless_present = "data")]
    text: Option<String>,
    /// JSON to send with it, such as '{"language": "shell"}' for an interpreter
    #[arg(long, value_name = "JSON")]
    data: Option<String>,
    /// A file to send with it
    #[arg(long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A folder in which to save the files that come back
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl TaskArgs {
    /// For a task that somebody else has sent.
    pub(super) fn saving_to(output: Option<PathBuf>) -> Self {
        Self { output, ..Self::default() }
    }

    pub(super) fn message(&self) -> Result<Message> {
        let text = match self.text.as_deref() {
            Some("-") => {
                let (stdin, mut bytes) = (Path::new("standard input"), Vec::new());
                std::io::stdin()
                    .read_to_end(&mut bytes)
                    .map_err(|error| Refusal::file(stdin, error))?;
                let not_text = || Refusal::file(stdin, "it is not text; use --file");
                Some(text::decode(bytes).ok_or_else(not_text)?)
            }
            text => text.map(String::from),
        };
        let data = self.data.as_ref().map(|data| lazaret_identity::json::parse(data.as_bytes()));
        let data = data.transpose().map_err(|error| {
            Kind::Usage.refuse("invalid_data", format!("--data is not JSON: {error}"))
        })?;
        let mut parts: Vec<_> =
            text.map(Part::text).into_iter().chain(data.map(Part::data)).collect();
        for path in &self.files {
            let part = Part::raw(
                crate::text::read_bytes(path).map_err(|error| Refusal::file(path, error))?,
            );
            let media_type = mime_guess::from_path(path).first_or_octet_stream();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            parts.push(part.with_filename(name).with_media_type(media_type.as_ref()));
        }
        Ok(Message::new(Role::User, parts))
    }
}

/// A task, put together from its events.
pub(super) struct Transcript<'a> {
    output: Output,
    folder: Option<&'a Path>,
    task: Option<Task>,
    /// An agent may answer with a message and no task.
    reply: Option<Message>,
    /// How many bytes of each artifact have been printed.
    printed: HashMap<String, usize>,
    mid_line: bool,
}

/// What is printed of an artifact: its text and data, and standard output even when it is binary.
fn printable(id: &str, parts: &[Part]) -> Vec<u8> {
    let bytes = parts.iter().map(|part| match &part.content {
        PartContent::Text(text) => text.as_bytes().into(),
        PartContent::Data(value) => format!("{value}\n").into(),
        PartContent::Url(url) => format!("{url}\n").into(),
        PartContent::Raw(bytes) if id == STDOUT => bytes.clone(),
        PartContent::Raw(_) => Vec::new(),
    });
    bytes.collect::<Vec<_>>().concat()
}

fn is_interpreters(artifact: &Artifact) -> bool {
    artifact.metadata.as_ref().is_some_and(|metadata| metadata.contains_key(INTERPRETER_KEY))
}

impl<'a> Transcript<'a> {
    pub(super) fn new(args: &'a TaskArgs, output: Output) -> Self {
        Self {
            output,
            folder: args.output.as_deref(),
            task: None,
            reply: None,
            printed: HashMap::new(),
            mid_line: false,
        }
    }

    pub(super) fn task_id(&self) -> Option<&str> {
        self.task.as_ref().map(|task| task.id.as_str())
    }

    /// Its id, even if the agent has answered with only a message.
    pub(super) fn ended_task(&self) -> Option<String> {
        let task = self.task.as_ref().filter(|task| task.status.state.is_terminal());
        task.map(|task| task.id.as_str())
            .or_else(|| task_of_reply(self.reply.as_ref()?))
            .map(String::from)
    }

    pub(super) fn needs_input(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.status.state == TaskState::InputRequired)
    }

    /// Takes an event. A snapshot of a task that was already being followed repeats nothing.
    pub(super) fn add(&mut self, event: StreamResponse) -> Result<()> {
        match (event, &mut self.task) {
            (StreamResponse::Task(task), _) => {
                task.artifacts.iter().flatten().try_for_each(|it| self.show(it, false))?;
                self.task = Some(task);
            }
            (StreamResponse::Message(message), _) => self.reply = Some(message),
            (StreamResponse::StatusUpdate(update), Some(task)) => {
                task.status = update.status;
                if let Some(proved) = update.metadata.and_then(|mut all| all.remove(GUEST_KEY)) {
                    task.metadata.get_or_insert_default().insert(GUEST_KEY.into(), proved);
                }
            }
            (StreamResponse::ArtifactUpdate(update), Some(task)) => {
                let (chunk, append) = (update.artifact, update.append == Some(true));
                let artifacts = task.artifacts.get_or_insert_default();
                match artifacts.iter_mut().find(|known| known.artifact_id == chunk.artifact_id) {
                    Some(known) if append => known.parts.extend(chunk.parts.iter().cloned()),
                    Some(known) => *known = chunk.clone(),
                    None => artifacts.push(chunk.clone()),
                }
                // Standard output is replaced only by more of itself. Anything else starts again.
                if !append && chunk.artifact_id != STDOUT && !is_interpreters(&chunk) {
                    self.printed.remove(&chunk.artifact_id);
                }
                self.show(&chunk, append)?;
            }
            _ => {
                return Err(
                    Kind::Failed.refuse("invalid_reply", "the stream did not start with a task")
                );
            }
        }
        Ok(())
    }

    fn show(&mut self, artifact: &Artifact, append: bool) -> Result<()> {
        let Artifact { artifact_id: id, parts, .. } = artifact;
        if !is_interpreters(artifact) {
            return self.print(id, parts, append);
        }
        if id == STDERR && !self.output.json {
            let (bytes, printed) =
                (printable(STDOUT, parts), self.printed.entry(id.clone()).or_default());
            let new = bytes.get(if append { 0 } else { *printed }..).unwrap_or_default();
            *printed += new.len();
            output::aside(&String::from_utf8_lossy(new));
        }
        Ok(())
    }

    fn print(&mut self, id: &str, parts: &[Part], append: bool) -> Result<()> {
        let (bytes, printed) = (printable(id, parts), self.printed.entry(id.into()).or_default());
        let new = bytes.get(if append { 0 } else { *printed }..).unwrap_or_default();
        if self.output.json || new.is_empty() {
            return Ok(());
        }
        *printed += new.len();
        self.mid_line = !new.ends_with(b"\n");
        output::content(new)
    }

    /// Prints the agent's last words, saves the files, and fails if the task did.
    pub(super) fn finish(mut self) -> Result<()> {
        let (task, reply) = (self.task.take(), self.reply.take());
        let status = task.as_ref().map(|task| &task.status);
        let spoken = status
            .filter(|status| !status.state.is_terminal() || status.state == TaskState::Completed);
        let said = reply.as_ref().or(spoken.and_then(|status| status.message.as_ref()));
        if let Some(said) = said {
            let gap = self.mid_line.then(|| Part::text("\n"));
            self.print(
                "",
                &gap.into_iter().chain(said.parts.iter().cloned()).collect::<Vec<_>>(),
                true,
            )?;
        }
        if self.mid_line && std::io::stdout().is_terminal() {
            output::raw(b"\n")?;
        }
        let proved = task.as_ref().and_then(|task| task.metadata.as_ref()?.get(GUEST_KEY));
        if proved.is_some_and(|proved| proved.get("simulated") == Some(&true.into())) {
            note("its confidential VM was simulated, and protected nothing");
        }
        match (&task, &reply) {
            (None, None) => {
                return Err(Kind::Failed.refuse("invalid_reply", "the hub sent no task"));
            }
            _ if !self.output.json => {}
            (Some(task), _) => output::json(task)?,
            (None, reply) => output::json(reply)?,
        }
        let artifacts = task.iter().flat_map(|task| task.artifacts.iter().flatten());
        let files = artifacts
            .filter(|artifact| artifact.artifact_id != STDOUT && !is_interpreters(artifact))
            .flat_map(|artifact| &artifact.parts);
        for part in files.chain(said.iter().flat_map(|said| &said.parts)) {
            let PartContent::Raw(bytes) = &part.content else { continue };
            let name = part.filename.as_deref().unwrap_or("file");
            match self.folder {
                Some(folder) => note(format!("saved {}", save(folder, name, bytes)?.display())),
                None if self.output.json => {}
                None => note(format!(
                    "received {} ({} bytes); `--output DIR` saves it",
                    text::quote(name),
                    bytes.len()
                )),
            }
        }
        task.as_ref().map_or(Ok(()), outcome)?;
        let mut artifacts = task.iter().flat_map(|task| task.artifacts.iter().flatten());
        let result = artifacts.find(|it| it.artifact_id == RESULT && is_interpreters(it));
        match result.and_then(|result| result.parts.first()).map(|part| &part.content) {
            Some(PartContent::Data(facts)) => interpreted::conclude(facts, self.output),
            _ => Ok(()),
        }
    }
}

fn outcome(task: &Task) -> Result<()> {
    let (message, code) = (task.status.message.as_ref(), ending_code(task));
    let (id, cause) = (&task.id, message.and_then(Message::text).unwrap_or("no reason was given"));
    match &task.status.state {
        TaskState::Completed => Ok(()),
        TaskState::InputRequired | TaskState::AuthRequired => {
            note(format!("the task is waiting for you; `lazaret call --task {id}` answers it"));
            Ok(())
        }
        state if state.is_terminal() => Err(Kind::Failed
            .refuse(code.unwrap_or("task_failed").to_owned(), format!("{cause} (task {id})"))),
        _ => {
            Err(Kind::Failed
                .refuse("stream_ended", format!("the stream ended before task {id} did")))
        }
    }
}

/// Saves under `folder` whatever the name says, and beside any file that is already there.
fn save(folder: &Path, name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let name = text::harmless(name);
    let plain = Path::new(&name).components().filter(|part| matches!(part, Component::Normal(_)));
    let relative = Some(plain.collect::<PathBuf>()).filter(|path| path.file_name().is_some());
    let wanted = folder.join(relative.unwrap_or_else(|| "file".into()));
    let numbered = (1..).map(|number| wanted.with_added_extension(number.to_string()));
    let free =
        [wanted.clone()].into_iter().chain(numbered).find(|path| path.symlink_metadata().is_err());
    let path = free.unwrap_or_default();
    std::fs::create_dir_all(path.parent().unwrap_or(folder))
        .and_then(|()| std::fs::File::create_new(&path)?.write_all(bytes))
        .map_err(|error| Refusal::file(&path, error))?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_returned_file_cannot_leave_its_folder_or_replace_another() {
        let folder = tempfile::tempdir().unwrap();
        let saved = ["../../a.txt", "/a.txt", "b/c", ".."]
            .map(|name| save(folder.path(), name, b"").unwrap());
        assert_eq!(saved, ["a.txt", "a.txt.1", "b/c", "file"].map(|name| folder.path().join(name)));
    }
}
