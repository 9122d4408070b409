use std::path::PathBuf;

use serde_json::json;

use crate::progress::Bar;
use crate::report::Report;
use crate::source::Reading;

/// Read a whole file, and check its structure, checksums and streams
#[derive(clap::Args)]
#[command(after_help = "Example:\n  packmat verify model.sbs")]
pub(crate) struct Verify {
    /// An .sbs file, or anything else that pack reads
    file: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

impl Verify {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let store = self.reading.open(&self.file)?;
        store.verify(&Bar::new(store.value_count())?)?;
        packmat_formats::gemma::ModelConfig::of(&store)?;
        let (tensors, checksums) = (store.entries().len(), store.has_checksums());
        let caveat = if checksums {
            "all checksums match"
        } else {
            "the file has no checksums, so changed values would go unseen"
        };
        Ok(Report {
            text: format!("ok: {tensors} tensors; {caveat}\n"),
            json: json!({ "ok": true, "tensor_count": tensors, "checksums": checksums }),
        })
    }
}
