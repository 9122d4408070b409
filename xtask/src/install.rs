//! Uses packmat as someone without the checkout would.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::npy;
use crate::python::Environment;
use crate::shell::{BUILD_UP_TO, Run, cargo, command, root, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LIBRARIES: [&str; 9] =
    ["simd", "blobstore", "fields", "codecs", "tensor", "kernels", "relayout", "formats", "files"];
const FEATURES: [&str; 8] = ["", "safetensors", "gguf", "npy", "gemma", "lyra", "edgetpu", "fcp"];
/// All that the small crates may depend on directly.
const ALLOWED: [(&str, &[&str]); 3] = [
    ("blobstore", &["memmap2", "rayon", "tempfile", "thiserror"]),
    ("fields", &["thiserror"]),
    ("codecs", &["bytemuck", "half", "multiversion", "packmat-simd", "thiserror"]),
];

/// It prints a product, and whether the type stubs are there.
const PYTHON_PROGRAM: &str = "import packmat, pathlib
folder = pathlib.Path(packmat.__file__).parent
is_typed = all((folder / name).exists() for name in ['py.typed', '_native.pyi'])
print(packmat.open('w.sbs')['w'].apply([2, 4]).tolist(), is_typed)";

struct Outside(PathBuf);

impl Outside {
    /// Has `builder` build unoptimised and without vectors, which is fastest, and in one folder for everything.
    fn building(&self, mut builder: Command, folder: &Path) -> Command {
        builder
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", self.0.join("target"))
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
            .env(BUILD_UP_TO, "scalar")
            .env("PIP_CACHE_DIR", self.0.join("pip-cache"));
        builder
    }

    fn cargo(&self, folder: &Path, arguments: &str) -> Command {
        self.building(cargo(arguments), folder)
    }

    fn package(&self, name: &str) -> PathBuf {
        self.0.join(format!("packages/{name}-{VERSION}"))
    }

    /// Unpacks the built packages, and lets them stand in for the registry's.
    fn unpack_packages(&self) -> Result<()> {
        cargo("package --workspace --exclude xtask --exclude packmat-benches --exclude packmat-python --allow-dirty --no-verify --quiet").run()?;
        fs::create_dir_all(self.0.join("packages/.cargo"))?;
        let mut patches = String::from("[patch.crates-io]\n");
        for name in LIBRARIES.map(|name| format!("packmat-{name}")).into_iter().chain(
            [
                "packmat-calibration",
                "packmat-console",
                "packmat",
                "packmat-llm",
                "packmat-c",
                "packmat-ggml",
            ]
            .map(String::from),
        ) {
            let archive = target_dir().join(format!("package/{name}-{VERSION}.crate"));
            command("tar", "-xzf").arg(archive).current_dir(self.0.join("packages")).run()?;
            ensure!(
                ["README.md", "LICENSE"].iter().all(|file| self.package(&name).join(file).exists()),
                "{name} lacks its README or licence"
            );
            patches += &format!("{name} = {{ path = {:?} }}\n", self.package(&name));
        }
        Ok(fs::write(self.0.join("packages/.cargo/config.toml"), patches)?)
    }

    fn pack_and_multiply(&self, installed: &str) -> Result<()> {
        let folder = self.0.join(installed);
        fs::write(folder.join("w.npy"), npy::of_f32("(2, 2)", &[1.0, 0.5, -1.0, 0.25]))?;
        fs::write(folder.join("x.npy"), npy::of_f32("(2,)", &[2.0, 4.0]))?;
        for arguments in ["pack w.npy -o w.sbs --codec sfp", "apply w.sbs w --input x.npy -o y.npy"]
        {
            command(folder.join("bin/packmat"), arguments).current_dir(&folder).read()?;
        }
        ensure!(
            fs::read(folder.join("y.npy"))?
                .ends_with(&npy::of_f32("", &[4.0, -1.0])[npy::HEADER_BYTES..]),
            "the product is wrong"
        );
        println!("installed {installed}, packed and multiplied");
        Ok(())
    }

    /// Installs the Python package from `source`, and uses it and its command.
    fn pip_install(&self, installed: &str, source: impl AsRef<OsStr>) -> Result<Environment> {
        let folder = self.0.join(installed);
        let environment = Environment::at(&folder)?;
        self.building(environment.pip("install"), &folder).arg(source).run()?;
        self.pack_and_multiply(installed)?;
        let printed = environment.python("-c").arg(PYTHON_PROGRAM).current_dir(&folder).read()?;
        ensure!(printed.trim() == "[4.0, -1.0] True", "Python printed {printed}");
        Ok(environment)
    }

    /// The wheel, which is of the last commit, stays in the target folder for pytest in `.ci/run`.
    fn install_python_package(&self, url: &str) -> Result<()> {
        // Given a name and a commit's hash, pip builds once and then takes the wheel from its cache.
        let commit = command("git", "rev-parse HEAD").read()?;
        let source = format!("git+{url}@{}#egg=packmat&subdirectory=crates/python", commit.trim());
        let environment = self.pip_install("with-pip-from-git", &source)?;

        let wheels = target_dir().join("unoptimised-wheel");
        if wheels.exists() {
            fs::remove_dir_all(&wheels)?;
        }
        let pip = environment.pip("wheel --no-deps --wheel-dir");
        self.building(pip, &self.0).arg(&wheels).arg(source).run()?;
        let wheel = wheels.read_dir()?.next().context("pip built no wheel")??.path();
        ensure!(wheel.to_string_lossy().contains("-abi3-"), "{wheel:?} is not for all versions");
        self.pip_install("with-pip-from-a-wheel", wheel).map(drop)
    }

    /// A project whose program is the example in the library's README.
    fn downstream(&self, library: &str) -> Result<PathBuf> {
        let name = format!("packmat-{library}");
        let folder = self.0.join(format!("packages/uses-{library}"));
        let readme = fs::read_to_string(self.package(&name).join("README.md"))?;
        let example = readme
            .split("```")
            .find_map(|part| part.strip_prefix("rust\n"))
            .context("the README has no example")?;
        let body: Vec<&str> = example.lines().filter(|line| !line.starts_with("# ")).collect();
        fs::create_dir_all(folder.join("src"))?;
        fs::write(
            folder.join("src/main.rs"),
            format!(
                "fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{}\nOk(())\n}}",
                body.join("\n")
            ),
        )?;
        let mut manifest = format!(
            "[package]\nname = \"uses-{library}\"\nedition = \"2024\"\n[dependencies]\n{name} = \"{VERSION}\"\n"
        );
        manifest.extend(example.contains("tempfile::").then_some("tempfile = \"3\"\n"));
        fs::write(folder.join("Cargo.toml"), manifest)?;
        fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
        Ok(folder)
    }
}

pub(crate) fn check() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let outside = Outside(folder.path().into());
    let url = format!("file://{}", root().display());
    outside
        .cargo(&outside.0, "install --quiet --locked --root from-git packmat --git")
        .arg(&url)
        .run()?;
    outside.pack_and_multiply("from-git")?;
    outside.install_python_package(&url)?;

    outside.unpack_packages()?;
    outside
        .cargo(&outside.package("packmat"), "install --quiet --path . --root")
        .arg(outside.0.join("from-packages"))
        .run()?;
    outside.pack_and_multiply("from-packages")?;

    for library in LIBRARIES {
        let project = outside.downstream(library)?;
        outside.cargo(&project, "run --quiet --release").run()?;
        if let Some((_, allowed)) = ALLOWED.iter().find(|(name, _)| *name == library) {
            let tree = outside.cargo(&project, &format!("tree --quiet --package packmat-{library} --edges normal --depth 1 --prefix none")).read()?;
            let found: Vec<&str> =
                tree.lines().skip(1).filter_map(|line| line.split(' ').next()).collect();
            ensure!(found == *allowed, "packmat-{library} depends on {found:?}");
        }
        println!("a project on packmat-{library} alone runs");
    }
    for feature in FEATURES {
        cargo("clippy --quiet --package packmat-formats --no-default-features --features")
            .args([feature, "--", "--deny", "warnings"])
            .run()?;
    }
    cargo("clippy --quiet --package packmat-kernels --no-default-features -- --deny warnings")
        .run()?;
    let tree =
        cargo("tree --package packmat-kernels --no-default-features --edges normal").read()?;
    for heavy in ["memmap2", "rayon", "tempfile"] {
        ensure!(!tree.contains(heavy), "packmat-kernels needs {heavy} even without features");
    }
    let tree = cargo("tree --workspace").read()?;
    ensure!(!tree.contains("pyo3"), "the workspace's tests would need Python");
    println!("each feature of packmat-formats builds by itself, and packmat-kernels without any");
    Ok(())
}
