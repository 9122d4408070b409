//! A panel of inputs: transformed, and rounded to planes of bytes.
//!
//! A word holds the four inputs that meet one step of the weights, one from each quarter of the
//! row. Each 64 words of a plane are a [`Chunk`] with a step size of its own.

use std::ops::Range;

use packmat_codecs::trellis::{MIDDLE, SEQUENCES, TrellisMatrix};
use packmat_simd::{Extras, Kernel, ROUNDER, Simd, Target};

use crate::families::bytes::LARGEST_BYTE;
use crate::scratch::{first_items, with_scratch};
use crate::slices::prefetch_values;
use crate::{Precision, Rows};

/// The sums of this many steps are exact in f32. Their levels fit into the first-level cache.
pub(super) const CHUNK_STEPS: usize = 64;
/// [`Simd::dot_i8_twice`] permits 2 more than this, which rounding can add.
const LARGEST_FOUR: f32 = 256.0;
/// Between these, the steps of all planes are normal numbers, and no sum overflows.
const LEAST_FULL_SCALE: f32 = 1e-30;
const MOST_FULL_SCALE: f32 = 1e30;
/// Sums count the levels from this byte. The half that is left to [`MIDDLE`] is added at the end.
const WHOLE_MIDDLE: i32 = 64;

/// A part of one plane.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub(super) words: [u32; CHUNK_STEPS],
    /// What a sum of products with the levels must start at.
    pub(super) first_sum: i32,
    pub(super) step: f32,
    /// What this chunk adds to [`Planes::offset`]. It is NaN if its values are out of range.
    offset: f32,
}

impl Default for Chunk {
    fn default() -> Self {
        Self { words: [0; CHUNK_STEPS], first_sum: 0, step: 0.0, offset: 0.0 }
    }
}

#[derive(Default)]
pub(in crate::families) struct Planes {
    /// The first chunk of every plane of every input, then the second, and so on.
    chunks: Vec<Chunk>,
    offsets: Vec<f32>,
    /// For each input, its values in the kept columns times their factors.
    kept: Vec<f32>,
    kept_per_input: usize,
    planes_per_input: usize,
}

impl Planes {
    pub(super) fn pack(
        &mut self,
        target: Target,
        matrix: &TrellisMatrix<'_>,
        precision: Precision,
        x: Rows<'_>,
    ) {
        let geometry = matrix.geometry();
        let batch = x.len();
        let planes_per_input = precision.planes();
        let planes = batch * planes_per_input;
        let chunks = first_items(&mut self.chunks, geometry.steps().div_ceil(CHUNK_STEPS) * planes);

        with_scratch(geometry.padded_cols(), |values| {
            let adds_fours = target.pairs_bytes();
            target.run(Prepare { matrix, x, planes_per_input, adds_fours, values, chunks });
        });

        self.offsets.clear();
        self.offsets.resize(batch, 0.0);
        for chunks in chunks.chunks(planes) {
            for (offset, planes) in self.offsets.iter_mut().zip(chunks.chunks(planes_per_input)) {
                *offset += planes.iter().map(|chunk| chunk.offset).sum::<f32>();
            }
        }
        self.kept.clear();
        for x in x.iter() {
            self.kept.extend(matrix.kept_columns().map(|(col, factor)| x[col] * factor));
        }
        self.kept_per_input = geometry.kept;
        self.planes_per_input = planes_per_input;
    }

    #[inline(always)]
    pub(super) fn batch(&self) -> usize {
        self.offsets.len()
    }

    /// The planes of all its inputs.
    #[inline(always)]
    pub(super) fn planes(&self) -> usize {
        self.offsets.len() * self.planes_per_input
    }

    #[inline(always)]
    pub(super) fn planes_per_input(&self) -> usize {
        self.planes_per_input
    }

    /// One chunk of each plane.
    #[inline(always)]
    pub(super) fn chunks(&self, index: usize) -> &[Chunk] {
        &self.chunks[index * self.planes()..][..self.planes()]
    }

    /// What must be added to each of an input's sums, before the row scale.
    #[inline(always)]
    pub(super) fn offset(&self, input: usize) -> f32 {
        self.offsets[input]
    }

    #[inline(always)]
    pub(super) fn kept(&self, input: usize) -> &[f32] {
        &self.kept[input * self.kept_per_input..][..self.kept_per_input]
    }
}

struct Prepare<'a> {
    matrix: &'a TrellisMatrix<'a>,
    x: Rows<'a>,
    planes_per_input: usize,
    /// Whether the product adds the terms of two quarters and two steps in 16 bits. `S` cannot
    /// tell: this kernel has no [`Extras`], so it may run as a plainer target than the product.
    adds_fours: bool,
    /// Room for one transformed input.
    values: &'a mut [f32],
    /// As in [`Planes`].
    chunks: &'a mut [Chunk],
}

impl Kernel for Prepare<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { matrix, x, planes_per_input, adds_fours, values, chunks } = self;
        let steps = matrix.geometry().steps();
        matrix.prefetch_for_product(s);
        let all_planes = x.len() * planes_per_input;
        let stride = x.stride();
        for (x, first_plane) in x.iter().zip((0..).step_by(planes_per_input)) {
            matrix.transform_input(s, x, values);
            let mut largest_step = 0f32;
            for (chunk, planes) in chunks.chunks_exact_mut(all_planes).enumerate() {
                let steps = chunk * CHUNK_STEPS..steps.min((chunk + 1) * CHUNK_STEPS);
                // Meanwhile, as many values of the next input are fetched.
                prefetch_values(
                    s,
                    x,
                    stride + SEQUENCES * steps.start..stride + SEQUENCES * steps.end,
                );
                let planes = &mut planes[first_plane..][..planes_per_input];
                round_chunk(s, quarters(values, steps), adds_fours, planes);
                largest_step = largest_step.max(planes[0].step);
            }
            // Below the least full scale, the steps are too coarse for the input.
            if largest_step < 2.0 * LEAST_FULL_SCALE / LARGEST_BYTE && x.iter().any(|&x| x != 0.0) {
                chunks[first_plane].offset = f32::NAN;
            }
        }
    }
}

/// The values of some steps.
#[inline(always)]
fn quarters(values: &mut [f32], steps: Range<usize>) -> [&mut [f32]; SEQUENCES] {
    let len = values.len() / SEQUENCES;
    let (first, rest) = values.split_at_mut(len);
    let (second, rest) = rest.split_at_mut(len);
    let (third, fourth) = rest.split_at_mut(len);
    [
        &mut first[steps.clone()],
        &mut second[steps.clone()],
        &mut third[steps.clone()],
        &mut fourth[steps],
    ]
}

#[inline(always)]
fn round_chunk<S: Simd>(
    s: S,
    mut values: [&mut [f32]; SEQUENCES],
    adds_fours: bool,
    planes: &mut [Chunk],
) {
    let mut step = 1.0;
    let mut least_full_scale = LEAST_FULL_SCALE;
    for plane in planes {
        let full_scale = full_scale(s, &values, adds_fours, least_full_scale);
        let sum = round_plane(s, &mut values, LARGEST_BYTE / full_scale, &mut plane.words);
        step *= full_scale / LARGEST_BYTE;
        plane.first_sum = (sum as i32).wrapping_mul(-WHOLE_MIDDLE);
        plane.step = step;
        plane.offset = (WHOLE_MIDDLE as f32 - MIDDLE) * sum * step;
        // The values are now what this plane left over, in its steps.
        least_full_scale = 0.5;
    }
}

/// The magnitude that the largest byte is to stand for, or NaN if there is none.
#[inline(always)]
fn full_scale<S: Simd>(
    s: S,
    values: &[&mut [f32]; SEQUENCES],
    adds_fours: bool,
    least: f32,
) -> f32 {
    // As integers, magnitudes keep their order and NaN is the greatest.
    let mut largest = s.splat_u32(0);
    for vector in 0..values[0].len() / S::LANES {
        for [first, second] in values.as_chunks().0 {
            let a = s.load(&first[vector * S::LANES..]);
            let b = s.load(&second[vector * S::LANES..]);
            largest = s.max_i32(largest, s.max_i32(s.as_int(s.abs(a)), s.as_int(s.abs(b))));
            if adds_fours {
                largest = s.max_i32(largest, s.as_int(full_scale_of_fours(s, a, b)));
            }
        }
    }
    let largest = s.min(s.as_f32(largest), s.splat(MOST_FULL_SCALE));
    match s.extremes(largest, largest) {
        [_, MOST_FULL_SCALE] => f32::NAN,
        [_, largest] => largest.max(least),
    }
}

/// The full scale at which those of one sign, among two neighbouring lanes of `a` and `b`, add up to at
/// most [`LARGEST_FOUR`]. For values like a bell curve, it is seldom above their largest.
#[inline(always)]
fn full_scale_of_fours<S: Simd>(s: S, a: S::F32, b: S::F32) -> S::F32 {
    let sums = s.add(a, b);
    let magnitudes = s.add(s.abs(a), s.abs(b));
    let sums = s.add(sums, s.swap_lanes(sums, 1));
    let magnitudes = s.add(magnitudes, s.swap_lanes(magnitudes, 1));
    // The values of the weaker sign cancel, and the others count twice.
    s.mul(s.add(magnitudes, s.abs(sums)), s.splat(LARGEST_BYTE / LARGEST_FOUR / 2.0))
}

/// Rounds `values * factor` to bytes, leaves in `values` what that lost, and gives their sum.
#[inline(always)]
fn round_plane<S: Simd>(
    s: S,
    values: &mut [&mut [f32]; SEQUENCES],
    factor: f32,
    words: &mut [u32; CHUNK_STEPS],
) -> f32 {
    let mut sum = s.splat(0.0);
    for (vector, words) in words[..values[0].len()].chunks_exact_mut(S::LANES).enumerate() {
        let mut word = s.splat_u32(0);
        let mut bytes = [sum; SEQUENCES];
        for quarter in 0..SEQUENCES {
            let values = &mut values[quarter][vector * S::LANES..];
            let scaled = s.mul(s.load(values), s.splat(factor));
            let rounded = s.add(scaled, s.splat(ROUNDER));
            let shift = 8 * quarter as u8;
            word = s.select(s.splat_u32(0xFF << shift), s.shl_u32(s.as_int(rounded), shift), word);
            bytes[quarter] = s.sub(rounded, s.splat(ROUNDER));
            s.store(s.sub(scaled, bytes[quarter]), values);
        }
        sum = s.add(sum, s.add(s.add(bytes[0], bytes[1]), s.add(bytes[2], bytes[3])));
        s.store_int(word, words);
    }
    s.sum(sum)
}
