//! NUQ: groups of 256 four-bit indices after a table of 16 SFP bytes.

mod bytes;
mod calibrated;
mod fit;
mod floats;
mod shorts;

use packmat_simd::{Extras, Kernel, Simd, Target};

use crate::definition::{Definition, Validation};
use crate::vector::{Geometry, StreamFormat};
use crate::{Codec, Error, InputStatistics, largest_magnitude, sfp};
use fit::Fitter;

const GROUP: usize = 256;
const CENTRES: usize = 16;
const GROUP_BYTES: usize = Nuq::GEOMETRY.group_bytes();

pub(crate) struct Nuq;

impl Nuq {
    pub(crate) const DEFINITION: Definition = Definition {
        magnitudes: sfp::MAGNITUDES,
        validation: Validation::FiniteWithoutNegativeZero,
        encode,
        encode_calibrated: Some(InputStatistics::encode_nuq),
        for_embeddings: Some(Codec::I8),
    };
}

impl StreamFormat for Nuq {
    const GEOMETRY: Geometry = Geometry::header_first(CENTRES, GROUP, 4);
    /// The centres are decoded as SFP is.
    const EXTRAS: Extras = Extras::BYTE_TABLES;
    type Shorts = shorts::Shorts;
    type Bytes = bytes::Bytes;

    #[inline(always)]
    fn value(group: &[u8], index: usize) -> f32 {
        let centre = group[CENTRES + index / 2] >> (index % 2 * 4) & 15;
        sfp::VALUES[usize::from(codes(group)[usize::from(centre)])]
    }
}

/// A group's table.
#[inline(always)]
fn codes(group: &[u8]) -> &[u8; CENTRES] {
    &group[..CENTRES].as_chunks().0[0]
}

/// One vector of the tables of `groups`, from byte `at` of them all, and for each of its bytes the
/// largest [unified](sfp::unify) code in that table. Nothing makes a file keep its tables sorted.
#[inline(always)]
fn codes_and_largest<S: Simd, const N: usize>(
    s: S,
    groups: [&[u8]; N],
    at: usize,
) -> (S::Int, S::Int) {
    if 4 * S::LANES >= CENTRES {
        let tables = s.load_segments(
            #[inline(always)]
            |index| codes(groups[(at / CENTRES + index) % N]),
        );
        return (tables, s.spread_max_u8(sfp::unify(s, tables)));
    }
    let table = codes(groups[at / CENTRES]);
    let largest = table.iter().fold(0, |largest, code| largest.max(code & 0x7F));
    (s.load_int(&table[at % CENTRES..]), sfp::unify(s, s.splat_u8(largest)))
}

/// In each lane, the power of two at or below a unified code, over `divisor`, a power of two.
#[inline(always)]
fn binade_over<S: Simd>(s: S, unified: S::Int, divisor: usize) -> S::F32 {
    let exponent = s.shl_u32(s.and(unified, s.splat_u32(0xF8)), 20);
    s.as_f32(s.add_i32(exponent, s.as_int(s.splat(sfp::LOWEST_BINADE / divisor as f32))))
}

#[inline(always)]
fn block_bytes<S: Simd>(group: &[u8], block: usize) -> &[u8] {
    &group[CENTRES + block * 2 * S::LANES..][..2 * S::LANES]
}

/// The indices of a block, one per byte.
#[inline(always)]
fn indices_in_order<S: Simd>(s: S, group: &[u8], block: usize) -> S::Int {
    let pairs = s.load_i8_as_i16(block_bytes::<S>(group, block));
    let even = s.and(pairs, s.splat_u32(0x000F_000F));
    let odd = s.and(s.shl_u32(pairs, 4), s.splat_u32(0x0F00_0F00));
    s.or(even, odd)
}

/// Which value of a block [`Simd::load_nibbles`] puts into `byte`.
#[inline(always)]
fn nibble_position<S: Simd>(byte: usize) -> usize {
    let half = 2 * S::LANES;
    2 * (byte % half) + byte / half
}

fn encode(target: Target, values: &[f32], factor: f32, out: &mut [u8]) -> Result<(), Error> {
    sfp::check_range(values, factor, largest_magnitude(target, values)? * factor.abs())?;
    let mut fitter = Fitter::new(target);
    let mut scaled = [0.0; GROUP];
    for (group, out) in values.chunks(GROUP).zip(out.chunks_mut(GROUP_BYTES)) {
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
