//! NUQ: groups of 256 four-bit indices after a table of 16 SFP bytes.

mod calibrated;
mod fit;

mod lookup;

use packmat_simd::{Kernel, Simd, Target};

use crate::vector::{Format, sealed::Encoder};
use crate::{Error, largest_magnitude, sfp};
pub use calibrated::InputStatistics;
use fit::Fitter;
pub use lookup::IntegerCentres;

const GROUP: usize = 256;
const CENTRES: usize = 16;

/// [`Codec::Nuq`](crate::Codec::Nuq) as a type.
#[derive(Debug)]
#[non_exhaustive]
pub struct Nuq;

impl Encoder for Nuq {
    const SCALED: bool = true;

    fn encode(target: Target, values: &[f32], factor: f32, out: &mut [u8]) -> Result<(), Error> {
        sfp::check_range(values, factor, largest_magnitude(target, values)? * factor.abs())?;
        let mut fitter = Fitter::new(target);
        let mut scaled = [0.0; GROUP];
        for (group, out) in values.chunks(GROUP).zip(out.chunks_mut(Nuq::GROUP_BYTES)) {
            let scaled = &mut scaled[..group.len()];
            for (scaled, value) in scaled.iter_mut().zip(group) {
                *scaled = value * factor;
            }
            let table = fitter.fit(scaled, &[1.0; GROUP][..group.len()]);
            let mut indices = [0; GROUP];
            target.run(Assign { table, values: scaled, indices: &mut indices });
            table.write_group(&indices, out);
        }
        Ok(())
    }
}

/// A group's centres, as SFP bytes in rising order.
#[derive(Clone, Copy, Default)]
struct Table {
    centres: [u8; CENTRES],
    /// Unused entries come first and are zero, as in gemma.cpp's tables: readers tell the two
    /// NUQ layouts apart by that pattern.
    unused: usize,
}

impl Table {
    fn new(rising: &[u8]) -> Self {
        let mut table = Self { centres: [0; CENTRES], unused: CENTRES - rising.len() };
        table.centres[table.unused..].copy_from_slice(rising);
        table
    }

    /// A value's index is the number of these that it exceeds.
    #[inline(always)]
    fn thresholds(self) -> [f32; CENTRES - 1] {
        let mut thresholds = [f32::NEG_INFINITY; CENTRES - 1];
        for i in self.unused..CENTRES - 1 {
            thresholds[i] = (sfp::value(self.centres[i]) + sfp::value(self.centres[i + 1])) / 2.0;
        }
        thresholds
    }

    fn write_group(self, indices: &[u8; GROUP], out: &mut [u8]) {
        let (header, nibbles) = out.split_at_mut(CENTRES);
        header.copy_from_slice(&self.centres);
        for (byte, [even, odd]) in nibbles.iter_mut().zip(indices.as_chunks().0) {
            *byte = even | odd << 4;
        }
    }
}

#[inline(always)]
fn nearest_index(thresholds: &[f32; CENTRES - 1], value: f32) -> u8 {
    let mut index = 0;
    for &threshold in thresholds {
        index += u32::from(value > threshold);
    }
    index as u8
}

struct Assign<'a> {
    table: Table,
    values: &'a [f32],
    indices: &'a mut [u8; GROUP],
}

impl Kernel for Assign<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let thresholds = self.table.thresholds();
        for (index, &value) in self.indices.iter_mut().zip(self.values) {
            *index = nearest_index(&thresholds, value);
        }
    }
}
