use packmat_kernels::Target;
use serde_json::json;

use crate::report::Report;

/// List the instruction sets that this CPU runs, best first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  PACKMAT_TARGET=scalar packmat targets")]
pub(crate) struct Targets {}

impl Targets {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let selected = Target::default();
        let line = |target: Target| {
            format!("{target}{}\n", if target == selected { " (selected)" } else { "" })
        };
        let supported: Vec<_> = Target::supported().map(Target::name).collect();
        let json = json!({ "supported": supported, "selected": selected.name() });
        Report::new(Target::supported().map(line).collect(), &json)
    }
}
