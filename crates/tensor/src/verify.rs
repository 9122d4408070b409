//! Reading a whole model to find damage.

use std::ops::Range;

use rayon::prelude::*;

use crate::progress::{PIECE, TASK, ranges, report};
use crate::{Codec, Entry, Error, Progress, Store};

impl Store {
    /// Reads everything. It checks the checksums, and that compressed streams hold only bytes
    /// that an encoder may write.
    pub fn verify(&self, progress: &dyn Progress) -> Result<(), Error> {
        for entry in self.entries() {
            if let Some(codec) = entry.dtype.codec().filter(|codec| !codec.is_standard()) {
                entry.verify_checksum()?;
                verify_stream(entry, codec, progress)?;
            } else {
                entry.for_each_piece(progress, |_| Ok(()))?;
            }
        }
        self.files.keys().try_for_each(|name| self.file(name).map(drop))?;
        self.blobs.keys().try_for_each(|key| self.blob(key).map(drop))
    }
}

fn verify_stream(entry: &Entry, codec: Codec, progress: &dyn Progress) -> Result<(), Error> {
    let unscaled = Entry { scale: 1.0, ..entry.clone() };
    let task = |range: Range<usize>| {
        let mut values = vec![0.0; range.len()];
        unscaled.read_f32(range.start, &mut values)?;
        let Some(index) = codec.first_invalid(&values) else { return Ok(()) };
        let index = range.start + index;
        let message = format!("value {index} is not valid {}: the file is damaged", entry.dtype);
        Err(entry.locate(Error::invalid(message)))
    };
    ranges(entry.shape.count(), PIECE).try_for_each(|piece| {
        let starts = piece.clone().into_par_iter().step_by(TASK);
        starts
            .find_map_first(|start| task(start..piece.end.min(start + TASK)).err())
            .map_or(Ok(()), Err)?;
        report(progress, piece.len())
    })
}
