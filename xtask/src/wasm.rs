//! Building for WebAssembly, and timing that under Node.

use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, command, cross_cargo, require, target_dir};

const TRIPLE: &str = "wasm32-unknown-unknown";

#[derive(Clone, Copy)]
pub(crate) enum Vectors {
    No,
    Yes,
}

impl Vectors {
    fn folder(self) -> &'static str {
        match self {
            Self::No => "wasm",
            Self::Yes => "wasm128",
        }
    }
}

pub(crate) fn cargo(vectors: Vectors) -> Result<Command> {
    let mut cargo = cross_cargo(TRIPLE, vectors.folder())?;
    if let Vectors::Yes = vectors {
        cargo.env("CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUSTFLAGS", "-C target-feature=+simd128");
    }
    Ok(cargo)
}

/// Node's quick first compiler is left out, since a function that is running never leaves its code.
pub(crate) fn node(script: &str) -> Result<Command> {
    require("node", "apt-get install nodejs")?;
    Ok(command("node", &format!("--no-liftoff {script}")))
}

/// With vectors, the compiler would vectorise the target `scalar` too. So that gets a build of its own.
pub(crate) fn bench() -> Result<()> {
    let mut race = node("benches/wasm/race.mjs")?;
    for vectors in [Vectors::No, Vectors::Yes] {
        cargo(vectors)?.args(["build", "--release", "--package", "packmat-wasm-bench"]).run()?;
        let programs = target_dir().join(vectors.folder()).join(TRIPLE).join("release");
        race.arg(programs.join("packmat_wasm_bench.wasm"));
    }
    race.run()
}
