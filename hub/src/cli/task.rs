//! `lazaret task`: what tasks have done, and undoing, replaying or erasing that.

use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};

use super::output::{self, Output, time};
use super::{ConfigFile, drawing, watching};
use crate::agents::Undone;
use crate::governance::Difference;
use crate::log::Node;
use crate::operator::{Replay, Report};
use crate::refusal::{Kind, Result};
use crate::retention::Erased;
use crate::store::StoredEffect;

#[derive(Debug, Subcommand)]
pub(super) enum Task {
    /// List the latest tasks
    List(watching::List),
    /// Print what the log says of a task, and go on until the task ends
    Watch {
        /// The task's id
        task: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Print what a task has answered, and go on until it ends. The log records that you did
    Output {
        /// The task's id
        task: String,
        /// A folder in which to save its files
        #[arg(long = "output", value_name = "DIR")]
        folder: Option<std::path::PathBuf>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Draw a task and all that it has started, here and on other hubs
    Show {
        /// The task's id
        task: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Run a recorded task again, with no outside effect, and report the first difference
    Replay {
        /// The task's id
        task: String,
        /// Run it on this image instead of its own, to test an upgrade
        #[arg(long)]
        image: Option<String>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Erase the messages, artifacts and recordings of a task, and of those that it started here
    Erase {
        /// The task's id
        task: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// List a task's writes, and what came of each
    Effects {
        /// The task's id
        task: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Take back the reversible writes of a task that has ended, the last first
    Undo {
        /// The task's id
        task: String,
        /// Only the write with this number
        number: Option<u32>,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

const EFFECTS: [&str; 7] = ["NUMBER", "TIME", "EFFECT", "STATE", "STATUS", "UNDO", "ACTION"];

fn row(
    StoredEffect { number, state, made, status, has_undo, write, .. }: &StoredEffect,
) -> [String; 7] {
    let status = status.map_or("-".into(), |status| status.to_string());
    let undo = if *has_undo { "yes" } else { "-" }.into();
    [
        number.to_string(),
        time(*made),
        write.effect.to_string(),
        output::word(state),
        status,
        undo,
        write.what.clone(),
    ]
}

pub(super) fn erased(erased: Erased, output: Output) -> Result<()> {
    let Erased { tasks, sandboxes, unfinished } = erased;
    output.result(&erased, format!("erased: {tasks} tasks, {sandboxes} sandboxes"))?;
    if unfinished > 0 {
        let message = format!(
            "{unfinished} of its tasks have not ended, so they and its sandboxes are left; revoke it or \
             wait, and erase again"
        );
        return Err(Kind::Failed.refuse("tasks_not_ended", message));
    }
    Ok(())
}

fn report(report: Report, output: Output) -> Result<()> {
    let Report { replayed, ran_with: [then, now] } = &report;
    for name in ["image", "code"].into_iter().filter(|name| then.get(name) != now.get(name)) {
        let [then, now] =
            [then, now].map(|it| it.get(name).and_then(Value::as_str).unwrap_or("none"));
        output::note(format!("its {name} was {then}, and is now {now}"));
    }
    let Some(Difference { what, recorded, replayed: found, .. }) = &replayed.difference else {
        return output.result(
            &report,
            format!(
                "no difference: {}, and the same result",
                output::counted(replayed.actions as u64, "action")
            ),
        );
    };
    output::aside(&replayed.stderr);
    output.result(
        &report,
        format!("first difference: {what}\n  recorded: {recorded}\n  replayed: {found}"),
    )?;
    Err(Kind::Failed.refuse("replay_differs", "the replay differs from the recording"))
}

impl Task {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::List(list) => list.run(output).await,
            Self::Watch { task, hub } => watching::watch(&task, &hub, output).await,
            Self::Output { task, folder, hub } => {
                watching::print(&task, folder, &hub, output).await
            }
            Self::Show { task, hub } => {
                let node: Node = hub.ask(Method::GET, &["tasks", &task], "").await?;
                output.result(&node, drawing::tree(&node))
            }
            Self::Replay { task, image, hub } => {
                // The hub would look for a relative path beside its configuration.
                let here =
                    |path: &str| Some(std::path::absolute(path).ok()?.to_string_lossy().into());
                let image = image.map(|it| {
                    Some(&it).filter(|it| it.starts_with('.')).and_then(|it| here(it)).unwrap_or(it)
                });
                let body = json!(Replay { image }).to_string();
                report(hub.ask(Method::POST, &["tasks", &task, "replay"], body).await?, output)
            }
            Self::Erase { task, hub } => {
                erased(hub.ask(Method::POST, &["tasks", &task, "erase"], "").await?, output)
            }
            Self::Effects { task, hub } => {
                let all: Vec<StoredEffect> =
                    hub.ask(Method::GET, &["tasks", &task, "effects"], "").await?;
                output.rows(&all, output::listing(EFFECTS, all.iter().map(row)))
            }
            Self::Undo { task, number, hub } => {
                let body = json!({ "number": number }).to_string();
                let all: Vec<Undone> =
                    hub.ask(Method::POST, &["tasks", &task, "undo"], body).await?;
                output
                    .rows(&all, output::listing(EFFECTS, all.iter().map(|one| row(&one.effect))))?;
                let failed =
                    all.iter().find_map(|one| Some((one.effect.number, one.failure.as_ref()?)));
                failed.map_or(Ok(()), |(number, why)| {
                    Err(Kind::Failed
                        .refuse("undo_failed", format!("write {number} was not undone: {why}")))
                })
            }
        }
    }
}
