//! What the host and a code interpreter say to each other, on one connection for each command.
//!
//! The host sends [`Order`]s up to one that starts something, and the interpreter answers with
//! [`Reply`]s up to [`Reply::Done`]. Any further byte from the host, or its leaving, stops the command.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Where a sandbox has the programs that the interpreter runs code with.
pub const FOLDER: &str = "/lazaret/interpreter";

/// The working folder, and the only one whose files come back.
pub const HOME: &str = "/tmp";

/// From the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Create or replace this file below [`HOME`].
    File(String),
    /// Append to the file last created.
    Data(Bytes),
    /// Send this file back even if it does not change.
    Fetch(String),
    /// Run it, and send at most this many bytes of output and files.
    Run(Program, u64),
    /// Answer once nothing is being run. With `true`, write Python's variables to a file first.
    Settle(bool),
}

/// What to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    /// Nothing: only files come and go.
    None,
    /// Code for the one Python process that lasts.
    Python(String),
    /// A module for a new Node process.
    JavaScript(String),
    /// A script for a new shell.
    Shell(String),
    /// A program with its arguments, and its standard input.
    Command(Vec<String>, String),
}

/// From the interpreter.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Bytes from standard output.
    Stdout(Bytes),
    /// Bytes from standard error.
    Stderr(Bytes),
    /// A file that is new or changed, with its size. [`Reply::Data`] follows until it is whole.
    File(String, u64),
    /// Part of the file last announced.
    Data(Bytes),
    /// A file that is new or changed, and that there is no room for.
    LeftOut(String),
    /// A file that is gone.
    Removed(String),
    /// The last reply.
    Done(Done),
}

/// How a command ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Done {
    /// As a shell gives it: 128 and the number for a signal, and 127 for a program that is missing.
    pub exit_code: u8,
    /// Some output, or the name of some file, is missing.
    pub truncated: bool,
    /// Python has ended, and its variables are gone.
    pub variables_lost: bool,
}

/// The most files that one command sends, and that it lists without sending.
pub const MOST_FILES: usize = 256;

/// Whether a file can go by this name below [`HOME`], or below a command's `/in` or `/out`.
pub fn is_name(name: &str) -> bool {
    let is_plain = |part: &str| (1..=255).contains(&part.len()) && !matches!(part, "." | "..");
    name.len() <= 1024 && name.split('/').all(is_plain) && !name.contains(char::is_control)
}
