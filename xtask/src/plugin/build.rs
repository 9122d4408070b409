//! Building llama.cpp's programs, and the plug-in for them.

use std::fs;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::peers::llama_cpp_source;
use crate::shell::{Run, cmake_build, command, copy_into, release_build, require, target_dir};

const PLUGIN: &str = "libggml-packmat.so";

#[derive(clap::Args)]
pub(super) struct Options {
    /// The folder to build llama.cpp in [default: build-packmat in its tree]
    #[arg(long, value_name = "DIR")]
    build: Option<PathBuf>,
    /// A setting for llama.cpp's build, such as GGML_OPENMP=OFF
    #[arg(short = 'D', value_name = "NAME=VALUE")]
    settings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    Optimised,
    /// Only ggml is optimised, and little, which builds in half the time.
    Quick,
}

/// A configured build.
pub(super) struct LlamaCpp {
    tree: PathBuf,
    folder: PathBuf,
}

impl LlamaCpp {
    pub(super) fn configure(tree: &Path, options: &Options, effort: Effort) -> Result<Self> {
        let tree = absolute(tree)?;
        ensure!(tree.join("include/llama.h").exists(), "{tree:?} is not llama.cpp's source tree");
        require("cmake", "apt-get install cmake g++")?;
        let folder = absolute(options.build.clone().unwrap_or_else(|| tree.join("build-packmat")))?;
        // The plug-in finds ggml's functions only in shared libraries.
        let mut cmake = command("cmake", "-DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON");
        if effort == Effort::Quick {
            let for_ggml = folder.join("optimise.cmake");
            fs::create_dir_all(&folder)?;
            fs::write(&for_ggml, "add_compile_options(-O1 -w)")?;
            cmake.args(
                ["C", "CXX"].map(|language| format!("-DCMAKE_{language}_FLAGS_RELEASE=-DNDEBUG")),
            );
            cmake.arg(format!("-DCMAKE_PROJECT_ggml_INCLUDE={}", for_ggml.display()));
        }
        cmake.args(options.settings.iter().map(|setting| format!("-D{setting}")));
        cmake.arg("-S").arg(&tree).arg("-B").arg(&folder).read()?;
        Ok(Self { tree, folder })
    }

    /// A build for checks and races, with the plug-in. By default it is of the llama.cpp that the other
    /// races use.
    pub(super) fn for_chores(
        tree: Option<PathBuf>,
        mut options: Options,
        effort: Effort,
        programs: &[&str],
    ) -> Result<Self> {
        let tree = tree.map_or_else(llama_cpp_source, Ok)?;
        let name = if effort == Effort::Quick { "build-packmat-quick" } else { "build-packmat" };
        options.build.get_or_insert_with(|| tree.join(name));
        // These would download the server's web page, and need a library that only downloads use.
        options.settings.extend(
            ["LLAMA_BUILD_UI=OFF", "LLAMA_USE_PREBUILT_UI=OFF", "LLAMA_OPENSSL=OFF"]
                .map(String::from),
        );
        let llama_cpp = Self::configure(&tree, &options, effort)?;
        llama_cpp.build_plugin(release_build())?;
        llama_cpp.build(programs)?;
        Ok(llama_cpp)
    }

    pub(super) fn build(&self, programs: &[&str]) -> Result<()> {
        // Standard output is for the tables.
        cmake_build(&self.folder)?
            .arg("--target")
            .args(programs)
            .stdout(std::io::stderr())
            .read()
            .map(drop)
    }

    /// Puts it beside the programs, where no later build of the workspace replaces it.
    pub(super) fn build_plugin(&self, mut cargo: Command) -> Result<()> {
        cargo.env("LLAMA_CPP_DIR", &self.tree).run()?;
        copy_into(&target_dir().join("release").join(PLUGIN), &self.folder.join("bin")).map(drop)
    }

    pub(super) fn plugin(&self) -> PathBuf {
        self.folder.join("bin").join(PLUGIN)
    }

    pub(super) fn alone(&self, program: &str, arguments: &str) -> Command {
        let mut command = command(self.folder.join("bin").join(program), arguments);
        command.env_remove("GGML_BACKEND_PATH").env_remove("LD_PRELOAD");
        command
    }

    pub(super) fn with_plugin(&self, program: &str, arguments: &str) -> Command {
        let mut command = self.alone(program, arguments);
        command.env("LD_PRELOAD", self.plugin());
        command
    }
}
