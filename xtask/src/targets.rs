//! The tests of the vector code, on every target.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, cargo, command, cross_cargo, require, root};
use crate::{assembly, wasm};

const PACKAGES: &str =
    "-p packmat-simd -p packmat-codecs -p packmat-kernels -p packmat-relayout -p packmat-formats";
/// The tests of the others read files, which WebAssembly cannot.
const WASM_PACKAGES: &str = "-p packmat-simd -p packmat-kernels";
const ARM: &str = "aarch64-unknown-linux-gnu";
const INSTALL_QEMU: &str = "apt-get install qemu-user";

#[derive(clap::Args)]
pub(crate) struct TestTargets {
    /// The targets that must run
    #[arg(default_values = ["scalar", "sse4", "avx2", "avxvnni", "avx512", "avx512vnni", "neon", "neondot", "wasm128"])]
    targets: Vec<String>,
    /// Use Bochs for AVX-512 and AVX-VNNI even if this CPU has them
    #[arg(long)]
    emulate_avx512: bool,
}

enum Machine {
    Native,
    Qemu(&'static str),
    Bochs(&'static str),
    Arm(&'static str),
    Node,
}

impl Machine {
    fn describe(&self) -> String {
        match self {
            Self::Native => "this CPU".into(),
            Self::Qemu(cpu) => format!("qemu, {cpu}"),
            Self::Bochs(cpu) => format!("Bochs, {cpu}"),
            Self::Arm(cpu) => format!("qemu, {cpu}"),
            Self::Node => "Node".into(),
        }
    }

    fn command(&self, test: &Path) -> Result<Command> {
        let mut runner = match self {
            Self::Native => return Ok(command(test, "")),
            Self::Qemu(cpu) => require("qemu-x86_64", INSTALL_QEMU)
                .map(|()| command("qemu-x86_64", &format!("-cpu {cpu}")))?,
            Self::Arm(cpu) => require("qemu-aarch64", INSTALL_QEMU).map(|()| {
                command("qemu-aarch64", &format!("-cpu {cpu} -L /usr/aarch64-linux-gnu"))
            })?,
            Self::Node => wasm::node("xtask/run-wasm.mjs")?,
            Self::Bochs(cpu) => {
                // It names the packages that it lacks.
                let mut bochs = command(root().join("xtask/run-avx512"), "");
                let data = ["codecs", "formats"]
                    .map(|name| root().join("crates").join(name).join("tests/data"));
                bochs
                    .env("RUN_AVX512_CPU", cpu)
                    .env("RUN_AVX512_ENV", "PACKMAT_EXPECT_TARGET PACKMAT_REFERENCE");
                bochs.env(
                    "RUN_AVX512_FILES",
                    env::join_paths(
                        data.into_iter().chain(reference().map(|folder| folder.join("edgetpu"))),
                    )?,
                );
                bochs
            }
        };
        runner.arg(test);
        Ok(runner)
    }

    /// Runs the tests, which loop over all that the machine supports, and gives those targets.
    fn test(&self, tests: &[PathBuf], best: Option<&str>) -> Result<Vec<String>> {
        let mut ran = Vec::new();
        for test in tests {
            let name = test.file_name().unwrap_or_default().to_string_lossy();
            let mut command = self.command(test)?;
            command
                .args(["--show-output", "--quiet"])
                .env_remove("PACKMAT_TARGET")
                .envs(best.map(|best| ("PACKMAT_EXPECT_TARGET", best)));
            if name.starts_with("formats") {
                // Of the formats' tests only these run vector code, and Bochs is too slow for Lyra's.
                command
                    .args(["edgetpu::", "gguf::decoding::"])
                    .args((!matches!(self, Self::Bochs(_))).then_some("lyra::real"));
                command.args(reference().map(|_| "--include-ignored"));
            }
            let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
            let [out, err] =
                [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            ensure!(output.status.success(), "{name} failed on {}:\n{out}{err}", self.describe());
            println!(
                "{}, {name}: {}",
                self.describe(),
                out.lines().rfind(|line| line.starts_with("test result")).unwrap_or_default()
            );
            ran.extend(
                out.lines()
                    .filter_map(|line| line.strip_prefix("targets under test: "))
                    .flat_map(str::split_whitespace)
                    .map(String::from),
            );
        }
        Ok(ran)
    }
}

fn reference() -> Option<PathBuf> {
    env::var_os("PACKMAT_REFERENCE").and_then(|folder| std::path::absolute(folder).ok())
}

/// Builds the integration tests and gives their paths.
fn build_tests(mut cargo: Command, packages: &str) -> Result<Vec<PathBuf>> {
    let arguments = format!(
        "test --release --no-run --message-format json-render-diagnostics --test * {packages}"
    );
    let messages = cargo.args(arguments.split(' ')).read()?;
    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut tests: Vec<PathBuf> =
        artifacts.filter_map(|message| Some(message["executable"].as_str()?.into())).collect();
    tests.sort();
    Ok(tests)
}

fn arm_cargo() -> Result<Command> {
    require(
        "aarch64-linux-gnu-gcc",
        "apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
    )?;
    let mut cargo = cross_cargo(ARM, "arm")?;
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    Ok(cargo)
}

/// Machines, each with the best target that it has.
type Machines = Vec<(&'static str, Machine)>;
/// Machines, each with the targets that passed on it.
type Ran = Vec<(Machine, Vec<String>)>;

fn test_on_each(machines: Machines, tests: &[PathBuf]) -> Result<Ran> {
    let test = |(best, machine): (&str, Machine)| {
        let targets = machine.test(tests, Some(best))?;
        Ok((machine, targets))
    };
    machines.into_iter().map(test).collect()
}

fn test_other_x86(machines: Machines, tests: &[PathBuf], wants_sse4: bool) -> Result<Ran> {
    let mut ran = test_on_each(machines, tests)?;
    if cfg!(target_arch = "x86_64") && wants_sse4 {
        let is_detection = |test: &&PathBuf| test.to_string_lossy().contains("/primitives-");
        let detection: Vec<_> = tests.iter().filter(is_detection).cloned().collect();
        let nearly_avx2 = ["SandyBridge", "Haswell,-fma", "Haswell,-xsave"];
        let machines = nearly_avx2.map(|cpu| ("sse4", Machine::Qemu(cpu)));
        ran.extend(test_on_each(machines.into(), &detection)?);
    }
    Ok(ran)
}

fn test_other_architectures(arm: Machines, wants_wasm: bool) -> Result<Ran> {
    let mut ran = Vec::new();
    if !arm.is_empty() {
        let tests = build_tests(arm_cargo()?, PACKAGES)?;
        assembly::check(&assembly::ARM, &tests)?;
        ran = test_on_each(arm, &tests)?;
    }
    if wants_wasm {
        let tests = build_tests(wasm::cargo(wasm::Vectors::Yes)?, WASM_PACKAGES)?;
        ran.push((Machine::Node, Machine::Node.test(&tests, None)?));
    }
    Ok(ran)
}

impl TestTargets {
    pub(crate) fn run(self) -> Result<()> {
        let tests = build_tests(cargo(""), PACKAGES)?;
        let mut ran = vec![(Machine::Native, Machine::Native.test(&tests, None)?)];
        let wanted = |name: &str| self.targets.iter().any(|target| target == name);
        let native = |name: &str| ran[0].1.iter().any(|target| target == name);
        let mut others = Machines::new();
        if cfg!(target_arch = "x86_64") {
            // On these an instruction of a higher target is fatal, so passing shows that none ran.
            others
                .extend([("scalar", Machine::Qemu("qemu64")), ("sse4", Machine::Qemu("Nehalem"))]);
            others.extend((!native("avx2")).then_some(("avx2", Machine::Qemu("Haswell"))));
            others.extend([
                ("neon", Machine::Arm("cortex-a53")),
                ("neondot", Machine::Arm("neoverse-n1")),
            ]);
            others.retain(|(best, _)| wanted(best));
            // One boot serves all the levels.
            let emulated = |name: &str| wanted(name) && (self.emulate_avx512 || !native(name));
            if emulated("avx512vnni") || emulated("avxvnni") {
                others.push(("avx512vnni", Machine::Bochs("sapphire_rapids")));
            } else if emulated("avx512") {
                others.push(("avx512", Machine::Bochs("corei7_skylake_x")));
            }
        }
        let (arm, x86): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|(_, machine)| matches!(machine, Machine::Arm(_)));
        // An emulator takes one core, which leaves the others for the cross builds.
        let (emulated, crossed) = thread::scope(|scope| {
            let emulating = scope.spawn(|| test_other_x86(x86, &tests, wanted("sse4")));
            let crossed = test_other_architectures(arm, wanted("wasm128"));
            (emulating.join().expect("it does not panic"), crossed)
        });
        ran.extend(emulated?);
        ran.extend(crossed?);

        println!();
        for target in &self.targets {
            let machines: Vec<_> = ran
                .iter()
                .filter(|(_, targets)| targets.contains(target))
                .map(|(machine, _)| machine.describe())
                .collect();
            ensure!(!machines.is_empty(), "the target {target} did not run");
            println!("{target:<11} ran on {}", machines.join("; "));
        }
        if reference().is_none() {
            println!(
                "PACKMAT_REFERENCE is not set, so the tests on Lyra's and the Edge TPU's own files did not run."
            );
        }
        Ok(())
    }
}

pub(crate) fn native_tests() -> Result<Vec<PathBuf>> {
    build_tests(cargo(""), PACKAGES)
}
