//! The examples in `--help`, and completions for shells.

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::{Cli, output};
use crate::refusal::Result;

/// A line `[partner admit]` opens the examples of that command.
const EXAMPLES: &str = include_str!("examples.txt");

fn examples(path: &str) -> Option<&'static str> {
    let (_, rest) = EXAMPLES.split_once(&format!("[{path}]\n"))?;
    rest.split("\n[").next().map(str::trim_end)
}

/// The command line, with examples for the command that `words` lead to. Each run pays only for its own.
pub(super) fn with_examples(command: Command, path: &str, words: &[String]) -> Command {
    let indent = |text: &str| {
        text.lines()
            .map(|line| format!("\n  {line}").trim_end_matches(' ').to_owned())
            .collect::<String>()
    };
    let command = match examples(path) {
        Some(text) => command.after_help(format!("Examples:{}", indent(text))),
        None => command,
    };
    match words.iter().position(|word| command.find_subcommand(word).is_some()) {
        Some(at) => {
            let Some((name, rest)) = words.get(at..).and_then(<[_]>::split_first) else {
                return command;
            };
            let path = format!("{path} {name}");
            command.mut_subcommands(|it| {
                if it.get_name() == name { with_examples(it, path.trim(), rest) } else { it }
            })
        }
        None => command,
    }
}

pub(super) fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "lazaret", &mut script);
    output::raw(&script)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words of each command that does something.
    fn leaves(command: &Command, path: &str) -> Vec<String> {
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
        let below = shown.flat_map(|it| leaves(it, format!("{path} {}", it.get_name()).trim()));
        let own = (!command.is_subcommand_required_set()).then(|| path.to_owned());
        own.into_iter().chain(below).collect()
    }

    /// The arguments of each `lazaret` in a line of shell.
    fn calls(line: &str) -> Vec<Vec<String>> {
        let words = shlex::split(line).unwrap();
        let commands = words.split(|word| ["|", ">", "<", "&&", "&"].contains(&word.as_str()));
        commands
            .filter_map(|it| Some(it[it.iter().position(|it| it == "lazaret")?..].to_vec()))
            .collect()
    }

    /// Clap's tree takes more than a test's own stack in a debug build.
    fn with_room(test: fn()) {
        std::thread::Builder::new().stack_size(16 << 20).spawn(test).unwrap().join().unwrap();
    }

    #[test]
    fn each_command_has_an_example_that_it_accepts() {
        with_room(|| {
            let (all, mut wrong) = (leaves(&Cli::command(), ""), Vec::new());
            for path in &all {
                let text = examples(path).unwrap_or_default().replace("\\\n", " ");
                let calls: Vec<_> = text.lines().flat_map(calls).collect();
                if !calls.iter().any(|call| call[1..].join(" ").starts_with(path)) {
                    wrong.push(format!("`{path}` has no example"));
                }
                let errors =
                    calls.iter().filter_map(|call| Cli::command().try_get_matches_from(call).err());
                wrong.extend(errors.map(|error| format!("{path}: {error}")));
            }
            let headed = EXAMPLES.lines().filter_map(|it| it.strip_prefix('[')?.strip_suffix(']'));
            let stale = headed.filter(|path| !path.is_empty() && !all.iter().any(|it| it == path));
            wrong.extend(stale.map(|path| format!("there is no `{path}`")));
            assert!(wrong.is_empty(), "{}", wrong.join("\n"));
        });
    }

    #[test]
    fn each_route_names_a_command_that_exists() {
        with_room(|| {
            let (all, api) = (leaves(&Cli::command(), ""), crate::operator::openapi::document());
            let paths = api["paths"].as_object().unwrap().values();
            for operation in paths.flat_map(|path| path.as_object().unwrap().values()) {
                let command = operation["x-command"].as_str().unwrap().split(" --").next().unwrap();
                assert!(all.iter().any(|it| format!("lazaret {it}") == command), "{command}");
            }
        });
    }
}
