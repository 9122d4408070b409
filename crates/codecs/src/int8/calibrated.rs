//! Rounding to I8 with error feedback. Each group has the grid that it would have had without.

use packmat_simd::Target;

use super::encode::{Grid, encode};
use super::{GROUP, GROUP_BYTES, HEADER_BYTES};
use crate::feedback::LevelChooser;
use crate::{Error, InputStatistics};

pub(super) fn encode_calibrated(
    statistics: &InputStatistics,
    target: Target,
    rows: &[f32],
    scale: f32,
    out: &mut [u8],
) -> Result<(), Error> {
    Error::check_rows(statistics.cols(), rows.len())?;
    encode(target, rows, scale, out)?;
    statistics.round(target, rows.len(), &mut Rounded { weights: rows, groups: out });
    Ok(())
}

/// Weights that each have their nearest byte to begin with.
struct Rounded<'a> {
    weights: &'a [f32],
    groups: &'a mut [u8],
}

impl LevelChooser for Rounded<'_> {
    #[inline(always)]
    fn round(&mut self, at: usize, offset: f32) -> f32 {
        let (header, bytes) = self.groups[at / GROUP * GROUP_BYTES..].split_at_mut(HEADER_BYTES);
        let (grid, weight) = (Grid::of_header(header), self.weights[at]);
        let nearest = grid.quantize(weight + offset);
        // A group of zeros has no step, and the ends of an extreme group's grid may overflow.
        if grid.step > 0.0 && grid.decode(nearest).is_finite() {
            bytes[at % GROUP] = nearest as u8;
        }
        weight - grid.decode(bytes[at % GROUP] as i8)
    }

    fn round_each(&mut self, _: Target) {}
}
