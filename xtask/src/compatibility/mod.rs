//! Files that the earlier releases write must open with the same values.

mod packings;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, cargo, command, target_dir};

/// The commit of each release, with the options that it added to those of the one before.
const RELEASES: [(&str, &[&str]); 2] =
    [("ed1c045", &packings::OF_0_1), ("04b3031", &packings::OF_0_2)];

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

pub(crate) fn check() -> Result<()> {
    let build = || cargo("build --quiet --locked --package packmat");
    let present = Release::build(build(), &target_dir())?;
    let mut options = Vec::new();
    for (commit, added) in RELEASES {
        let source = check_out(commit)?;
        let mut build_earlier = build();
        // Unoptimised code builds fastest, and the files are small.
        build_earlier.current_dir(&source).env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        let earlier = Release::build(build_earlier, &source.join("target"))?;
        options.extend(added);
        packings::check(&earlier, &present, &options, tempfile::tempdir()?.path())?;
        println!("{commit}: files of {} kinds open with the same values", options.len());
    }
    Ok(())
}

fn check_out(commit: &str) -> Result<PathBuf> {
    let folder = target_dir().join("releases").join(commit);
    fs::create_dir_all(&folder)?;
    let archive = folder.with_extension("tar");
    command("git", "archive --output").arg(&archive).arg(commit).run()?;
    command("tar", "-xf").arg(&archive).current_dir(&folder).run()?;
    Ok(folder)
}
