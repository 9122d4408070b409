//! Type-checking the crates for the systems that the tests do not run on.

use anyhow::Result;

use crate::shell::{Run, cross_cargo};

const TRIPLES: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

pub(crate) fn check() -> Result<()> {
    for triple in TRIPLES {
        // One folder for both, so that they share the macros and build scripts.
        cross_cargo(triple, "platforms")?
            .args(["check", "--quiet", "--locked", "--package=packmat", "--package=packmat-llm"])
            .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
            .env("RUSTFLAGS", "--deny warnings")
            .run()?;
        println!("the crates type-check for {triple}");
    }
    Ok(())
}
