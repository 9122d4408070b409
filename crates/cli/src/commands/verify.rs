use std::path::PathBuf;

use packmat_files::{Interface, NonFiniteTensor};
use packmat_tensor::counted;

use crate::reading::ReadingFlags;
use crate::report::{Report, sections, table};
use crate::terminal::follow;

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
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut verify = packmat_files::Verify::new(self.file);
        verify.reading = self.reading.options();
        verify.interface = Interface::Command;
        let report = follow(verify.prepare()?)?;

        let non_finite = &report.non_finite;
        let caveat = if report.checksums {
            "all checksums match"
        } else {
            "the file has no checksums, so changed values would go unseen"
        };
        let mut last_line = format!("ok: {}; {caveat}", counted(report.tensor_count, "tensor"));
        if !non_finite.is_empty() {
            last_line += &format!(
                "; but there is NaN or infinity in {}",
                counted(non_finite.len(), "tensor")
            );
        }
        let row = |found: &NonFiniteTensor| {
            [found.name.clone(), found.nans.to_string(), found.infinities.to_string()]
        };
        let text = sections([
            table(["tensor", "NaN", "infinity"], non_finite.iter().map(row)),
            last_line + "\n",
        ]);
        Report::new(text, &report)
    }
}
