//! Lists the console's files, for the binary to embed.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

const PAGE: &str = "src/console/page";

fn list(folder: &Path, into: &mut Vec<String>) -> Result<(), Box<dyn Error>> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            list(&path, into)?;
        } else if path
            .extension()
            .is_some_and(|it| ["css", "html", "js", "svg"].iter().any(|end| it == *end))
        {
            // Not a full path, since another checkout may share the build.
            let file = format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {path:?})");
            into.push(format!("({:?}, include_bytes!({file}))", path.strip_prefix(PAGE)?));
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PAGE}");
    let mut files = Vec::new();
    list(Path::new(PAGE), &mut files)?;
    files.sort();
    fs::write(Path::new(&env::var("OUT_DIR")?).join("page.rs"), format!("&[{}]", files.join(",")))?;
    Ok(())
}
