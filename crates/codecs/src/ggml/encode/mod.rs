//! Encoding. It first chooses the scales, and then rounds each value to a level.
//!
//! ```text
//! for each 16 groups, side by side in the lanes:
//!     find each group's best scale and offset, as any real numbers          search
//!     find the best of those that the block can store                       header
//! round each value: to its nearest level, or in view of the others' errors  rounding
//! put the bits in their places                                              write
//! ```
//!
//! Nothing is fused and nothing is summed across lanes, so every target writes the same bytes.

mod groups;
mod header;
mod rounding;
mod search;
mod write;

use groups::{GROUPS, Groups};
use packmat_simd::Target;
use rounding::Rounding;

use super::Ggml;
use crate::feedback::LevelChooser;
use crate::{Error, InputStatistics, largest_magnitude};

/// The values that are encoded at a time, unless statistics ask for whole rows.
const PIECE: usize = 1 << 13;

impl Ggml {
    /// The types that can be encoded, widest first.
    #[doc(hidden)]
    pub const WRITTEN: &[Self] = &[
        Self::Q8_0,
        Self::Q6_K,
        Self::Q5_K,
        Self::Q5_0,
        Self::Q4_K,
        Self::Q4_0,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    pub(crate) fn written_names() -> String {
        Self::WRITTEN.iter().map(|codec| codec.name()).collect::<Vec<_>>().join(", ")
    }

    /// Fails unless it can be encoded.
    #[doc(hidden)]
    pub fn check_written(self) -> Result<(), Error> {
        if Self::WRITTEN.contains(&self) { Ok(()) } else { Err(Error::NotWritten(self)) }
    }

    /// Encodes whole blocks or, with statistics of the inputs, whole rows. Nothing is clipped to the
    /// type's range: a value that it cannot hold is an error.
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
        statistics.map_or(Ok(()), |statistics| statistics.check_rows(values.len()))?;
        Error::check_length(self.bytes_for(values.len()), out.len())?;
        let layout = self.layout()?;
        let limit = header::largest_value(layout);
        if largest_magnitude(target, values)? > limit {
            Error::check_each(values, |value| value.abs() <= limit)?;
        }

        let piece = statistics.map_or(PIECE, InputStatistics::piece_len).max(self.block_len());
        for (values, out) in values.chunks(piece).zip(out.chunks_mut(self.bytes_for(piece))) {
            let importance = statistics.map(|statistics| statistics.importance(values.len()));
            let mut headers = Vec::new();
            for start in (0..values.len()).step_by(GROUPS * layout.group_len) {
                let importance = importance.as_ref().map(|all| &all[start..]);
                let groups = Groups::new(target, layout, &values[start..], importance);
                headers.push(header::best(&groups));
            }
            let mut rounding = Rounding::new(layout, values, &headers);
            match statistics {
                Some(statistics) => statistics.round(target, values.len(), &mut rounding),
                None => rounding.round_each(target),
            }
            write::blocks(layout, &headers, rounding.numbers(), out);
        }
        Ok(())
    }
}
