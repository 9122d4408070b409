use std::path::PathBuf;

use packmat_tensor::{NonFinite, counted};
use serde_json::json;

use crate::Host;
use crate::report::{Report, sections, table};
use crate::source::ReadingFlags;

/// Read a whole file, check its structure, checksums and streams, and list NaN and infinity
#[derive(clap::Args)]
#[command(after_help = "Example:\n  packmat verify model.sbs")]
pub(crate) struct Verify {
    /// An .sbs file, or anything else that pack reads
    file: PathBuf,
    #[command(flatten)]
    reading: ReadingFlags,
}

impl Verify {
    pub(crate) fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        let store = self.reading.open(&self.file, host)?;
        let non_finite = store.verify(&*host.watch(store.value_count()))?;
        packmat_formats::gemma::ModelConfig::of(&store)?;
        if let Some(error) = store.entries().iter().find_map(|entry| entry.expect_readable().err())
        {
            host.note(&format!("values that cannot be read are not checked, as in {error}"));
        }

        let tensors = store.entries().len();
        let caveat = if store.has_checksums() {
            "all checksums match"
        } else {
            "the file has no checksums, so changed values would go unseen"
        };
        let mut last_line = format!("ok: {}; {caveat}", counted(tensors, "tensor"));
        if !non_finite.is_empty() {
            last_line += &format!(
                "; but there is NaN or infinity in {}",
                counted(non_finite.len(), "tensor")
            );
        }
        let row = |found: &NonFinite| {
            [found.name.clone(), found.nans.to_string(), found.infinities.to_string()]
        };
        let listed = |found: &NonFinite| json!({ "name": found.name, "nans": found.nans, "infinities": found.infinities });
        let json = json!({
            "ok": true,
            "tensor_count": tensors,
            "checksums": store.has_checksums(),
            "non_finite": non_finite.iter().map(listed).collect::<Vec<_>>(),
        });
        let text = sections([
            table(["tensor", "NaN", "infinity"], non_finite.iter().map(row)),
            last_line + "\n",
        ]);
        Report::new(text, &json)
    }
}
