use packmat_kernels::Target;
use serde_json::json;

use crate::report::Report;

/// List the instruction sets that this CPU runs, best first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  PACKMAT_TARGET=scalar packmat targets")]
pub(crate) struct Targets {}

impl Targets {
    pub(crate) fn run(self) -> Report {
        let selected = Target::default();
        let line = |target: Target| {
            format!("{target}{}\n", if target == selected { " (selected)" } else { "" })
        };
        Report {
            text: Target::supported().map(line).collect(),
            json: json!({ "supported": Target::supported().map(Target::name).collect::<Vec<_>>(), "selected": selected.name() }),
        }
    }
}
