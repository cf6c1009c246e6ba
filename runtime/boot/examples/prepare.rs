//! Makes a kernel folder or a disk for the test rig, without building the whole hub.

use std::path::Path;
use std::process::ExitCode;

use lazaret_boot::{Kernel, write_disk};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.as_slice() {
        [kind, package, folder] if kind == "kernel" => {
            Kernel::prepare(Path::new(package), Path::new(folder)).map(drop)
        }
        [kind, tree, disk] if kind == "disk" => write_disk(Path::new(tree), Path::new(disk)),
        _ => {
            eprintln!("usage: prepare kernel PACKAGE FOLDER | prepare disk TREE DISK");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = result {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
