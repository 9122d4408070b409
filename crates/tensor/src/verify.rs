//! Reading a whole model to find damage.

use rayon::prelude::*;

use crate::progress::{PIECE, TASK, ranges, report};
use crate::{DType, Entry, Error, Progress, Store};

impl Store {
    /// Reads everything. It checks the checksums, and that compressed streams hold only bytes
    /// that an encoder may write.
    pub fn verify(&self, progress: &dyn Progress) -> Result<(), Error> {
        for entry in self.entries() {
            if entry.dtype.is_compressed() && entry.dtype.codec().is_some() {
                entry.verify_checksum()?;
                verify_stream(entry, progress)?;
            } else {
                entry.for_each_piece(progress, |_| Ok(()))?;
            }
        }
        self.files.keys().try_for_each(|name| self.file(name).map(drop))?;
        self.blobs.keys().try_for_each(|key| self.blob(key).map(drop))
    }
}

fn verify_stream(entry: &Entry, progress: &dyn Progress) -> Result<(), Error> {
    let unscaled = Entry { scale: 1.0, ..entry.clone() };
    // SFP has no negative zero: that is what its reserved byte decodes to.
    let forbidden =
        |x: &f32| !x.is_finite() | (entry.dtype != DType::I8) & (x.to_bits() == (-0f32).to_bits());
    let mut values = vec![0.0; entry.shape.count().min(PIECE)];
    ranges(entry.shape.count(), PIECE).try_for_each(|range| {
        let values = &mut values[..range.len()];
        let tasks = values.par_chunks_mut(TASK).enumerate();
        tasks
            .try_for_each(|(task, values)| unscaled.read_f32(range.start + task * TASK, values))?;
        if let Some(index) = values.par_iter().with_min_len(TASK).position_first(forbidden) {
            let message = format!(
                "value {} is not valid {}: the file is damaged",
                range.start + index,
                entry.dtype
            );
            return Err(entry.locate(Error::invalid(message)));
        }
        report(progress, range.len())
    })
}
