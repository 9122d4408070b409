//! The tests of the vector code, on every target.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, command, cross_cargo, release_cargo, require, root};
use crate::{assembly, wasm};

const PACKAGES: &str =
    "-p packmat-simd -p packmat-codecs -p packmat-kernels -p packmat-relayout -p packmat-formats";
/// The integration tests of those.
const TESTS: &str = "--test primitives --test codecs --test kernels --test layouts --test formats";
/// The tests of the others read files, which WebAssembly cannot.
const WASM_PACKAGES: &str = "-p packmat-simd -p packmat-kernels";
/// It factorises a large matrix, as other tests do small ones.
const TOO_SLOW_TO_EMULATE: &str = "the_feedback_of_a_diagonal";
const ARM: &str = "aarch64-unknown-linux-gnu";
const INSTALL_QEMU: &str = "apt-get install qemu-user";

#[derive(clap::Args)]
pub(crate) struct TestTargets {
    /// The targets that must run
    #[arg(default_values = ["scalar", "sse4", "avx2", "avxvnni", "avx512", "avx512vnni", "avx512vbmi", "neon", "neondot", "neoni8mm", "wasm128"])]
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

/// What an emulated machine is there for.
struct Job {
    /// The target that it must choose by itself.
    best: &'static str,
    /// Those that the kernels' tests run on. It has lower ones too, but other machines test those.
    targets: Vec<&'static str>,
}

impl Job {
    fn only(best: &'static str) -> Self {
        Self { best, targets: vec![best] }
    }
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
                bochs.env("RUN_AVX512_CPU", cpu).env(
                    "RUN_AVX512_ENV",
                    "PACKMAT_EXPECT_TARGET PACKMAT_TEST_TARGETS PACKMAT_REFERENCE",
                );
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

    /// Runs the tests, and gives the targets that passed. Without a job, those are all that it has.
    fn test(&self, tests: &[PathBuf], job: Option<&Job>) -> Result<Vec<String>> {
        let mut ran = Vec::new();
        for test in tests {
            let name = test.file_name().unwrap_or_default().to_string_lossy();
            let mut command = self.command(test)?;
            command
                .args(["--show-output", "--quiet"])
                .env_remove("PACKMAT_TARGET")
                .env_remove("PACKMAT_TEST_TARGETS");
            if let Some(Job { best, targets }) = job {
                command.env("PACKMAT_EXPECT_TARGET", best);
                command.env("PACKMAT_TEST_TARGETS", targets.join(","));
                command.args(["--skip", TOO_SLOW_TO_EMULATE]);
            }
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
                    .filter(|target| job.is_none_or(|job| job.targets.contains(target)))
                    .map(String::from),
            );
        }
        Ok(ran)
    }
}

fn reference() -> Option<PathBuf> {
    env::var_os("PACKMAT_REFERENCE").and_then(|folder| std::path::absolute(folder).ok())
}

pub(crate) fn native_tests() -> Result<Vec<PathBuf>> {
    build_only(release_cargo("test", TESTS))
}

fn cross_tests(mut cargo: Command, packages: &str) -> Result<Vec<PathBuf>> {
    cargo.args(["test", "--release", "--test", "*"]).args(packages.split(' '));
    build_only(cargo)
}

/// Gives the paths of the tests that `cargo_test` would run.
fn build_only(mut cargo_test: Command) -> Result<Vec<PathBuf>> {
    let messages =
        cargo_test.args(["--no-run", "--message-format=json-render-diagnostics"]).read()?;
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

type Machines = Vec<(Job, Machine)>;
/// Machines, each with the targets that passed on it.
type Ran = Vec<(Machine, Vec<String>)>;

fn test_on_each(machines: Machines, tests: &[PathBuf]) -> Result<Ran> {
    let test = |(job, machine): (Job, Machine)| {
        let targets = machine.test(tests, Some(&job))?;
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
        let machines = nearly_avx2.map(|cpu| (Job::only("sse4"), Machine::Qemu(cpu)));
        ran.extend(test_on_each(machines.into(), &detection)?);
    }
    Ok(ran)
}

fn test_other_architectures(arm: Machines, wants_wasm: bool) -> Result<Ran> {
    let mut ran = Vec::new();
    if !arm.is_empty() {
        let tests = cross_tests(arm_cargo()?, PACKAGES)?;
        assembly::check(&assembly::ARM, &tests)?;
        ran = test_on_each(arm, &tests)?;
    }
    if wants_wasm {
        let tests = cross_tests(wasm::cargo(wasm::Vectors::Yes)?, WASM_PACKAGES)?;
        ran.push((Machine::Node, Machine::Node.test(&tests, None)?));
    }
    Ok(ran)
}

impl TestTargets {
    pub(crate) fn run(self) -> Result<()> {
        let tests = native_tests()?;
        let mut ran = vec![(Machine::Native, Machine::Native.test(&tests, None)?)];
        let wanted = |name: &str| self.targets.iter().any(|target| target == name);
        let native = |name: &str| ran[0].1.iter().any(|target| target == name);
        let mut others = Machines::new();
        if cfg!(target_arch = "x86_64") {
            // On these an instruction of a higher target is fatal, so passing shows that none ran.
            others.extend([
                (Job::only("scalar"), Machine::Qemu("qemu64")),
                (Job::only("sse4"), Machine::Qemu("Nehalem")),
                (Job { best: "neon", targets: vec!["neon", "scalar"] }, Machine::Arm("cortex-a53")),
                (Job::only("neondot"), Machine::Arm("neoverse-n1")),
                (Job::only("neoni8mm"), Machine::Arm("max,sve=off,pauth=off")),
            ]);
            if !native("avx2") {
                others.push((Job::only("avx2"), Machine::Qemu("Haswell")));
            }
            others.retain(|(job, _)| wanted(job.best));
            // One boot serves all the levels.
            let mut targets = vec!["avx512vbmi", "avx512vnni", "avx512", "avxvnni"];
            targets.retain(|name| wanted(name) && (self.emulate_avx512 || !native(name)));
            match targets[..] {
                [] => {}
                ["avx512"] => {
                    others.push((Job::only("avx512"), Machine::Bochs("corei7_skylake_x")))
                }
                _ => others
                    .push((Job { best: "avx512vbmi", targets }, Machine::Bochs("sapphire_rapids"))),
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
