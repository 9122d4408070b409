//! What a release keeps of an earlier one: its Rust API, its flags and JSON keys, and its files.

mod commands;
mod files;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, cargo, command, require, target_dir};

/// Version 0.1.
const RELEASED: &str = "ed1c045";

#[derive(clap::Args)]
pub(crate) struct CheckCompatibility {
    /// The commit of the earlier release
    #[arg(default_value = RELEASED)]
    commit: String,
}

/// A folder with one release's commands.
struct Release(PathBuf);

impl Release {
    fn build(mut cargo_build: Command, target: &Path) -> Result<Self> {
        cargo_build.env("CARGO_TARGET_DIR", target).run()?;
        Ok(Self(target.join("debug")))
    }

    /// `line` starts with the name of one of its commands.
    fn command(&self, line: &str, folder: &Path) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = command(self.0.join(program), arguments);
        command.current_dir(folder);
        command
    }
}

impl CheckCompatibility {
    pub(crate) fn run(self) -> Result<()> {
        require("cargo-semver-checks", "cargo install --locked cargo-semver-checks")?;
        let source = self.check_out()?;
        check_api(&source)?;

        let build = || cargo("build --quiet --locked --workspace --bins");
        let mut build_earlier = build();
        // Unoptimised code builds fastest, and the files are small.
        build_earlier.current_dir(&source).env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        let earlier = Release::build(build_earlier, &source.join("target"))?;
        let present = Release::build(build(), &target_dir())?;

        let folder = tempfile::tempdir()?;
        files::check(&earlier, &present, folder.path())?;
        commands::check(&earlier, &present, folder.path())
    }

    fn check_out(&self) -> Result<PathBuf> {
        let folder = target_dir().join("releases").join(&self.commit);
        fs::create_dir_all(&folder)?;
        let archive = folder.with_extension("tar");
        command("git", "archive --output").arg(&archive).arg(&self.commit).run()?;
        command("tar", "-xf").arg(&archive).current_dir(&folder).run()?;
        Ok(folder)
    }
}

/// Whatever the version numbers say, only what a minor release may change is accepted.
fn check_api(earlier: &Path) -> Result<()> {
    let mut check = cargo("semver-checks --release-type minor --baseline-root");
    check.arg(earlier);
    for folder in earlier.join("crates").read_dir()? {
        let folder = folder?;
        let name = folder.file_name().to_string_lossy().into_owned();
        // The command's library and the Python module have no public API in Rust.
        if folder.path().join("src/lib.rs").exists() && !["cli", "python"].contains(&&*name) {
            check.arg(format!("--package=packmat-{name}"));
        }
    }
    check.run()
}
