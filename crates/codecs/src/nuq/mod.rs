//! NUQ: groups of 256 four-bit indices after a table of 16 SFP bytes.

mod calibrated;
mod fit;

use packmat_simd::{Kernel, ROUNDER, Simd, Target};

use crate::vector::{Format, Sfp, four, sealed::Encoder, split_bf16};
use crate::{Codec, Error, largest_magnitude, sfp};
pub use calibrated::InputStatistics;
use fit::Fitter;

const GROUP: usize = 256;
const CENTRES: usize = 16;

/// [`Codec::Nuq`] as a type.
#[derive(Debug)]
#[non_exhaustive]
pub struct Nuq;

impl Format for Nuq {
    const CODEC: Codec = Codec::Nuq;
    const BITS: usize = 4;
    const GROUP: usize = GROUP;
    const HEADER_BYTES: usize = CENTRES;
    /// The low and the high bytes of the centres as bf16.
    type Header<S: Simd> = [S::Table; 2];

    #[inline(always)]
    fn header<S: Simd>(s: S, group: &[u8]) -> [S::Table; 2] {
        s.map_table(
            &group[..CENTRES].as_chunks().0[0],
            #[inline(always)]
            |bytes| sfp::to_bf16_planes(s, bytes),
        )
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, header: [S::Table; 2], bytes: &[u8]) -> [S::F32; 4] {
        let pairs = s.load_i8_as_i16(bytes);
        let even = s.and(pairs, s.splat_u32(0x000F_000F));
        let odd = s.and(s.shl_u32(pairs, 4), s.splat_u32(0x0F00_0F00));
        look_up(s, header, s.deal_u8(s.or(even, odd)))
    }

    #[inline(always)]
    fn decode_shuffled<S: Simd>(s: S, header: [S::Table; 2], bytes: &[u8]) -> [S::F32; 4] {
        look_up(s, header, s.load_nibbles(bytes))
    }

    #[inline(always)]
    fn shuffled_position<S: Simd>(index: usize) -> usize {
        let (byte, half) = (S::zipped_position(index), 2 * S::LANES);
        2 * (byte % half) + byte / half
    }
}

#[inline(always)]
fn look_up<S: Simd>(s: S, [low, high]: [S::Table; 2], indices: S::Int) -> [S::F32; 4] {
    split_bf16(s, s.zip_u8(s.lookup(low, indices), s.lookup(high, indices)))
}

impl Nuq {
    /// The magnitude of an entry from [`integer_tables`](Self::integer_tables) is below this.
    pub const INTEGER_LIMIT: u32 = 1 << 13;

    /// Rounds SFP tables to i16, as low and high bytes, and returns the value of one unit. All
    /// centres within a factor of 512 of the largest stay exact.
    ///
    /// It converts the first `count` of `tables`, and perhaps some more, whose results mean nothing.
    #[inline(always)]
    pub fn integer_tables<S: Simd>(
        s: S,
        tables: &[[u8; 16]; 16],
        count: usize,
        planes: &mut [[[u8; 16]; 16]; 2],
    ) -> f32 {
        let mut largest = [0; CENTRES];
        for table in &tables[..count] {
            for i in 0..CENTRES {
                largest[i] = largest[i].max(table[i] & 0x7F);
            }
        }
        let binade = sfp::value(largest.into_iter().fold(1, u8::max)).to_bits() & 0x7F80_0000;
        let unit = f32::from_bits(binade) / (Self::INTEGER_LIMIT / 2) as f32;
        let per_unit = s.splat(f32::from_bits((254 << 23) - unit.to_bits()));
        let [low, high] = planes;
        for at in (0..count * CENTRES).step_by(4 * S::LANES) {
            let centres = Sfp::decode(s, (), &tables.as_flattened()[at..]);
            let rounded = four(
                #[inline(always)]
                |i| s.as_int(s.mul_add(centres[i], per_unit, s.splat(ROUNDER))),
            );
            s.store_int(s.narrow_u32(rounded), &mut low.as_flattened_mut()[at..]);
            s.store_int(
                s.narrow_u32(four(
                    #[inline(always)]
                    |i| s.shr_u32(rounded[i], 8),
                )),
                &mut high.as_flattened_mut()[at..],
            );
        }
        unit
    }
}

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
