//! Encoding. It first chooses the scales, and then rounds each value to a level.
//!
//! ```text
//! for each 16 groups, side by side in the lanes:
//!     find each group's best scale and offset, as any real numbers          search
//!     find the best of those that the block can store                       header
//! round each value to its nearest level                                     rounding, lattice
//! put the bits in their places                                              write
//! ```
//!
//! With the correlations of the inputs, `calibrated` takes those steps for one group after another.
//! Nothing is fused and nothing is summed across lanes, so every target writes the same bytes.

mod calibrated;
mod groups;
mod header;
mod ladder;
mod lattice;
mod rescale;
mod rounding;
mod search;
mod steps;
mod write;

pub use calibrated::CalibratedEncoder;
use groups::{Chosen, GROUPS, Groups};
use packmat_simd::Target;
use rounding::RoundEach;
use write::Stored;

use super::Ggml;
use super::layout::BlockLayout;
use crate::{Error, InputStatistics, largest_magnitude};

/// The values that are encoded at a time, unless statistics ask for whole rows.
const PIECE: usize = 1 << 13;

impl Ggml {
    /// The types that can be encoded, widest first.
    #[doc(hidden)]
    pub const WRITTEN: &[Self] = &[
        Self::Q8_0,
        Self::Q6_K,
        Self::Q5_1,
        Self::Q5_K,
        Self::Q5_0,
        Self::Q4_1,
        Self::Q4_K,
        Self::Q4_0,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::Q3_K,
        Self::IQ3_S,
        Self::IQ3_XXS,
        Self::Q2_K,
        Self::IQ2_S,
        Self::IQ2_XS,
        Self::IQ2_XXS,
    ];

    pub(crate) fn written_names() -> String {
        Self::WRITTEN.iter().map(|codec| codec.name()).collect::<Vec<_>>().join(", ")
    }

    /// Fails unless it can be encoded.
    #[doc(hidden)]
    pub fn check_written(self) -> Result<(), Error> {
        if Self::WRITTEN.contains(&self) { Ok(()) } else { Err(Error::NotWritten(self)) }
    }

    /// Encodes whole blocks or, with statistics of the inputs, whole rows. Of those it uses only each
    /// column's importance. Nothing is clipped to the type's range: a value that it cannot hold is an error.
    #[doc(hidden)]
    pub fn encode(
        self,
        target: Target,
        statistics: Option<&InputStatistics>,
        values: &[f32],
        out: &mut [u8],
    ) -> Result<(), Error> {
        self.check_written()?;
        self.check_cols(statistics.map_or(values.len(), InputStatistics::cols))?;
        statistics
            .map_or(Ok(()), |statistics| Error::check_rows(statistics.cols(), values.len()))?;
        self.check_values(target, values, out)?;
        let piece = statistics.map_or(PIECE, InputStatistics::piece_len).max(self.block_len());
        for (values, out) in values.chunks(piece).zip(out.chunks_mut(self.bytes_for(piece))) {
            let importance = statistics.map(|statistics| statistics.importance(values.len()));
            encode_piece(target, self.layout()?, values, importance.as_deref(), out);
        }
        Ok(())
    }

    /// Fails unless it can hold `values`, and they fill `out`.
    fn check_values(self, target: Target, values: &[f32], out: &[u8]) -> Result<(), Error> {
        Error::check_length(self.bytes_for(values.len()), out.len())?;
        let limit = header::largest_value(self.layout()?);
        if largest_magnitude(target, values)? > limit {
            Error::check_each(values, |value| value.abs() <= limit)?;
        }
        Ok(())
    }
}

fn encode_piece(
    target: Target,
    layout: &'static BlockLayout,
    values: &[f32],
    importance: Option<&[f32]>,
    out: &mut [u8],
) {
    let len = layout.group_len;
    let mut headers = Vec::new();
    let mut stored = Stored::new(layout, values.len());
    for start in (0..values.len()).step_by(GROUPS * len) {
        let groups =
            Groups::new(target, layout, &values[start..], importance.map(|all| &all[start..]));
        let header = header::best(&groups);
        if layout.is_lattice() {
            let mut chosen = Chosen::default();
            groups.round(&header.grids(), &mut chosen);
            for (within, at) in (start..values.len()).take(GROUPS * len).enumerate() {
                stored.set(at, &chosen, within % len, within / len);
            }
        }
        headers.push(header);
    }
    if !layout.is_lattice() {
        target.run(RoundEach { layout, values, headers: &headers, numbers: &mut stored.numbers });
    }
    write::blocks(layout, &headers, &stored, out);
}
