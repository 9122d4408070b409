//! Python's virtual environments.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, command, require};

pub(crate) struct Environment(PathBuf);

impl Environment {
    /// Makes it, unless it is there already.
    pub(crate) fn at(folder: &Path) -> Result<Self> {
        let environment = Self(folder.into());
        if !environment.program("python").exists() {
            require("python3", "apt-get install python3-venv")?;
            command("python3", "-m venv").arg(folder).run()?;
        }
        Ok(environment)
    }

    pub(crate) fn program(&self, name: &str) -> PathBuf {
        self.0.join("bin").join(name)
    }

    pub(crate) fn python(&self, arguments: &str) -> Command {
        command(self.program("python"), &format!("-B {arguments}"))
    }

    pub(crate) fn pip(&self, arguments: &str) -> Command {
        self.python(&format!("-m pip --quiet {arguments}"))
    }
}
