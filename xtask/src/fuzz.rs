//! Runs the targets in `fuzz/`.

use anyhow::Result;

use crate::shell::{Run, cargo, require, root};

#[derive(clap::Args)]
pub(crate) struct Fuzz {
    /// The parsers [default: all]
    parsers: Vec<String>,
    /// How long to fuzz each
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

impl Fuzz {
    pub(crate) fn run(self) -> Result<()> {
        require("cargo-fuzz", "cargo install --locked cargo-fuzz")?;
        cargo("test --package packmat-formats --test formats mutated")
            .env("PACKMAT_FUZZ_CORPUS", root().join("fuzz/corpus"))
            .run()?;
        let all = cargo("fuzz list").read()?.lines().map(String::from).collect();
        // The parsers are safe Rust, so overflow checks find more in them than a sanitizer would.
        let limits =
            format!("-max_total_time={} -rss_limit_mb=1024 -malloc_limit_mb=256", self.seconds);
        let run = |parser: String| {
            cargo(&format!(
                "fuzz run --release --debug-assertions --sanitizer none {parser} -- {limits}"
            ))
            .run()
        };
        if self.parsers.is_empty() { all } else { self.parsers }.into_iter().try_for_each(run)
    }
}
