//! Running other programs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The variable that keeps the targets above one out of a build.
pub(crate) const BUILD_UP_TO: &str = "PACKMAT_BUILD_UP_TO";

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

pub(crate) fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A program with space-separated arguments, to run in the workspace.
pub(crate) fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(root());
    command
}

pub(crate) fn cargo(arguments: &str) -> Command {
    command("cargo", arguments)
}

/// cargo for another architecture, which builds in `folder` of the target directory. Its standard
/// library is rustup's, or that of the toolchain in `PACKMAT_CROSS_RUST`.
pub(crate) fn cross_cargo(triple: &str, folder: &str) -> Result<Command> {
    let toolchain = env::var_os("PACKMAT_CROSS_RUST").map(|folder| Path::new(&folder).join("bin"));
    let path = env::join_paths(
        toolchain.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())),
    )?;
    let libraries =
        command("rustc", "--print target-libdir --target").arg(triple).env("PATH", &path).read()?;
    ensure!(
        Path::new(libraries.trim()).exists(),
        "Rust's standard library for {triple} is missing; run `rustup target add {triple}`, or see PACKMAT_CROSS_RUST in docs/targets.md"
    );
    let mut cargo = cargo("");
    cargo
        .env("PATH", path)
        .env("CARGO_BUILD_TARGET", triple)
        .env_remove(BUILD_UP_TO)
        .env("CARGO_TARGET_DIR", target_dir().join(folder));
    Ok(cargo)
}

/// `cargo build` or `cargo test` with optimisation, for the targets that `arguments` name.
///
/// Cargo takes a dependency's features from the selected packages, and would build the kernels anew
/// for each selection. So there is only one, and it has every target.
pub(crate) fn release_cargo(subcommand: &str, arguments: &str) -> Command {
    let packages = "--workspace --exclude xtask --exclude packmat-benches --exclude packmat-wasm-bench --exclude packmat-python";
    let mut cargo = cargo(&format!("{subcommand} --release {packages} {arguments}"));
    cargo.env_remove(BUILD_UP_TO);
    cargo
}

/// Builds the commands, the demo and the libraries for other programs.
pub(crate) fn release_build() -> Command {
    release_cargo("build", "--lib --bins --example demo")
}

/// Runs [`release_build`], and gives the folder of its results.
pub(crate) fn build_release() -> Result<PathBuf> {
    release_build().run()?;
    Ok(target_dir().join("release"))
}

/// Gives the copy's path. A running program may have an older one mapped, so that is replaced and never
/// written over.
pub(crate) fn copy_into(file: &Path, folder: &Path) -> Result<PathBuf> {
    let copy = folder.join(file.file_name().unwrap_or_default());
    let partial = copy.with_extension("partial");
    fs::create_dir_all(folder)
        .and_then(|()| fs::copy(file, &partial))
        .and_then(|_| fs::rename(&partial, &copy))
        .with_context(|| format!("cannot copy {file:?} into {folder:?}"))?;
    Ok(copy)
}

pub(crate) fn require(program: &str, how_to_install: &str) -> Result<()> {
    let found = Command::new(program).arg("--version").output();
    found
        .map(drop)
        .with_context(|| format!("{program} is missing; install it with `{how_to_install}`"))
}

/// Builds what CMake has configured in `folder`, on all cores.
pub(crate) fn cmake_build(folder: &Path) -> Result<Command> {
    let mut cmake = command("cmake", "--build");
    cmake.arg(folder).args(["--parallel", &std::thread::available_parallelism()?.to_string()]);
    Ok(cmake)
}

/// What a program wrote. Bytes that are not UTF-8 are replaced, since a model with random weights writes any.
pub(crate) struct Printed {
    pub(crate) output: String,
    pub(crate) log: String,
}

pub(crate) trait Run {
    /// Fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;

    /// The same, and gives its standard output.
    fn read(&mut self) -> Result<String>;

    /// Keeps its standard error too, and shows the end of what it wrote only if it fails.
    fn quietly(&mut self) -> Result<Printed>;

    fn read_json(&mut self) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.read()?)?)
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run {:?}", self.get_program()))?;
        ensure!(output.status.success(), "{self:?} failed: {}", output.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    fn quietly(&mut self) -> Result<Printed> {
        const SHOWN_LINES: usize = 40;
        let end = |text: &str| {
            let lines = Vec::from_iter(text.lines());
            lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")
        };
        let ended =
            self.output().with_context(|| format!("cannot run {:?}", self.get_program()))?;
        let [output, log] =
            [ended.stdout, ended.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        ensure!(ended.status.success(), "{self:?} failed:\n{}\n{}", end(&log), end(&output));
        Ok(Printed { output, log })
    }
}
