//! Reading a whole model to find damage.

use std::ops::Range;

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
    let from_sfp = entry.dtype != DType::I8;
    let forbidden = |x: &f32| !x.is_finite() | from_sfp & (x.to_bits() == (-0f32).to_bits());
    let task = |range: Range<usize>| {
        let mut values = vec![0.0; range.len()];
        unscaled.read_f32(range.start, &mut values)?;
        // Without an early exit, the common case is vectorised.
        if !values.iter().fold(false, |any, x| any | forbidden(x)) {
            return Ok(());
        }
        let index = range.start + values.iter().take_while(|x| !forbidden(x)).count();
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
