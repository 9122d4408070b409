//! The plug-in for llama.cpp: building it, proving it right, and racing it.

mod adapter;
mod build;
mod check;
mod context_race;
mod race;
mod server;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use self::build::{Effort, LlamaCpp, Options};
pub(crate) use self::check::CheckPlugin;
pub(crate) use self::context_race::BenchContext;
pub(crate) use self::race::BenchPlugin;
use crate::shell::{Run, cargo};

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// llama.cpp's source tree
    tree: PathBuf,
    #[command(flatten)]
    options: Options,
    /// Arguments for llama-server; without any, it is only built
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

impl Serve {
    pub(crate) fn run(self) -> Result<()> {
        let llama_cpp = LlamaCpp::configure(&self.tree, &self.options, Effort::Optimised)?;
        llama_cpp.build_plugin(cargo("build --release --package packmat-ggml"))?;
        llama_cpp.build(&["llama-server", "llama-bench"])?;
        let mut server = llama_cpp.with_plugin("llama-server", "");
        eprintln!(
            "\nTo start the server with the plug-in:\n\n    LD_PRELOAD={} {} -m model.gguf\n",
            llama_cpp.plugin().display(),
            server.get_program().display(),
        );
        if self.arguments.is_empty() {
            return Ok(());
        }
        server.args(self.arguments).current_dir(std::env::current_dir()?).run()
    }
}
