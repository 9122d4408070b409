//! Choosing each I8 group's step and zero point, and rounding its values.

use half::bf16;
use packmat_simd::{Kernel, ROUNDER, Simd, Target};

use super::{GROUP, GROUP_BYTES, HEADER_BYTES};
use crate::Error;
use crate::vector::four;

/// The groups that are encoded together.
const BATCH: usize = u32::BITS as usize;

pub(super) fn encode(target: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
    let batches = values.chunks(BATCH * GROUP).zip(out.chunks_mut(BATCH * GROUP_BYTES));
    for (batch, out) in batches {
        let done =
            target.run(EncodeOrdinary { groups: batch.as_chunks().0, out: out.as_chunks_mut().0 });
        if done == u32::MAX {
            continue;
        }
        for (index, (group, out)) in
            batch.chunks(GROUP).zip(out.chunks_mut(GROUP_BYTES)).enumerate()
        {
            if done >> index & 1 == 0 {
                if !group.iter().all(|x| x.is_finite()) {
                    return Error::check_each(values, f32::is_finite);
                }
                encode_by_search(group, out);
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn round_up_to_bf16(positive: f32) -> f32 {
    f32::from_bits(positive.to_bits().wrapping_add(0xFFFF) & 0xFFFF_0000)
}

#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) step: f32,
    zero: f32,
}

impl Grid {
    #[inline(always)]
    fn header(self) -> [u8; 4] {
        (self.step.to_bits() >> 16 | self.zero.to_bits() & 0xFFFF_0000).to_le_bytes()
    }

    #[inline(always)]
    pub(super) fn of_header(header: &[u8]) -> Self {
        let [step, zero] =
            [0, 2].map(|at| bf16::from_le_bytes([header[at], header[at + 1]]).to_f32());
        Self { step, zero }
    }

    #[inline(always)]
    pub(super) fn decode(self, byte: i8) -> f32 {
        self.step * f32::from(byte) - self.zero * self.step
    }

    #[inline(always)]
    pub(super) fn quantize(self, x: f32) -> i8 {
        (f64::from(x) / f64::from(self.step) + f64::from(self.zero)).round_ties_even() as i8
    }

    /// Infinite if some byte would decode to no finite number.
    fn squared_error(self, group: &[f32]) -> f64 {
        let error: f64 = group
            .iter()
            .map(|&x| (f64::from(self.decode(self.quantize(x))) - f64::from(x)).powi(2))
            .sum();
        if error.is_nan() || !self.decode(0).is_finite() { f64::INFINITY } else { error }
    }
}

/// Encodes up to [`BATCH`] whole groups. Nothing saturates, and the zero point is an integer, so that
/// zeros stay exact. How well values fall on a grid is luck, so the better of two is taken.
struct EncodeOrdinary<'a> {
    groups: &'a [[f32; GROUP]],
    out: &'a mut [[u8; GROUP_BYTES]],
}

impl Kernel for EncodeOrdinary<'_> {
    /// A bit for each group that this way suits; none if a value is not finite.
    type Output = u32;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> u32 {
        // In passes, so that no group waits for its own divisions.
        let Some(extremes) = Extremes::of(s, self.groups) else { return 0 };
        let candidates = Candidates::spanning(&extremes);
        let choices = candidates.choose(s, self.groups);

        let mut done = 0;
        for (index, (group, out)) in self.groups.iter().zip(self.out).enumerate().take(BATCH) {
            let choice = choices[index];
            let grid = Grid {
                step: candidates.steps[choice][index],
                zero: candidates.zeros[choice][index],
            };
            // bf16 holds every integer up to 256.
            done |=
                u32::from((1e-30..1e30).contains(&grid.step) && grid.zero.abs() <= 256.0) << index;
            write_group(s, group, grid, candidates.inverses[choice][index], out);
        }
        done
    }
}

/// The least and the greatest value of each group.
struct Extremes {
    lows: [f32; BATCH],
    highs: [f32; BATCH],
}

impl Extremes {
    /// There are none if a value is not finite.
    #[inline(always)]
    fn of<S: Simd>(s: S, groups: &[[f32; GROUP]]) -> Option<Self> {
        let mut lows = [0.0; BATCH];
        let mut highs = [0.0; BATCH];
        let mut nan = s.splat(0.0);
        for (index, group) in groups.iter().enumerate().take(BATCH) {
            let mut low = s.load(group);
            let mut high = s.load(group);
            let mut sum = s.splat(0.0);
            for block in group.chunks_exact(2 * S::LANES) {
                let a = s.load(block);
                let b = s.load(&block[S::LANES..]);
                low = s.min(low, s.min(a, b));
                high = s.max(high, s.max(a, b));
                // A value times 0 is NaN exactly if it is not finite.
                sum = s.mul_add(s.mul_add(a, s.splat(0.0), b), s.splat(0.0), sum);
            }
            [lows[index], highs[index]] = s.extremes(low, high);
            nan = s.add(nan, sum);
        }
        if s.sum(nan).is_nan() { None } else { Some(Self { lows, highs }) }
    }
}

/// Two grids for each group.
struct Candidates {
    steps: [[f32; BATCH]; 2],
    inverses: [[f32; BATCH]; 2],
    zeros: [[f32; BATCH]; 2],
}

impl Candidates {
    /// The two finest steps that span a group are among three neighbours in bf16.
    #[inline(always)]
    fn spanning(extremes: &Extremes) -> Self {
        /// A little under the 255 steps between the bytes, which leaves room for rounding.
        const STEPS: f32 = 254.99;
        let mut steps = [[0.0; BATCH]; 2];
        let mut inverses = [[0.0; BATCH]; 2];
        let mut zeros = [[0.0; BATCH]; 2];
        for index in 0..BATCH {
            let low = extremes.lows[index];
            let high = extremes.highs[index];
            let middle = round_up_to_bf16((high - low) / STEPS).to_bits();
            let finer = f32::from_bits(middle.wrapping_sub(1 << 16));
            let coarser = f32::from_bits(middle.wrapping_add(1 << 16));
            let spans = rounded(high * finer.recip()) - rounded(low * finer.recip()) <= 255.0;
            steps[0][index] = f32::from_bits(middle);
            steps[1][index] = if spans { finer } else { coarser };
            for choice in 0..2 {
                inverses[choice][index] = steps[choice][index].recip();
                zeros[choice][index] = -128.0 - rounded(low * inverses[choice][index]);
            }
        }
        Self { steps, inverses, zeros }
    }

    /// For each group, the grid on which it errs less.
    #[inline(always)]
    fn choose<S: Simd>(&self, s: S, groups: &[[f32; GROUP]]) -> [usize; BATCH] {
        let Self { steps, inverses, .. } = self;
        let mut excess = [s.splat(0.0); BATCH];
        for (index, group) in groups.iter().enumerate().take(BATCH) {
            excess[index] = excess_error(s, group, [inverses[0][index], inverses[1][index]]);
        }
        let mut choices = [0; BATCH];
        for first in (0..BATCH).step_by(4) {
            let sums = s.sum4(four(
                #[inline(always)]
                |i| excess[first + i],
            ));
            for index in first..first + 4 {
                let ratio = steps[1][index] * inverses[0][index];
                choices[index] = usize::from(
                    sums[index - first] < USUAL_ERROR * (1.0 - ratio * ratio) - USUAL_BIAS,
                );
            }
        }
        choices
    }
}

/// `inverse` is that of the grid's step.
#[inline(always)]
fn write_group<S: Simd>(
    s: S,
    group: &[f32; GROUP],
    grid: Grid,
    inverse: f32,
    out: &mut [u8; GROUP_BYTES],
) {
    let (header, bytes) = out.split_at_mut(HEADER_BYTES);
    header.copy_from_slice(&grid.header());
    let inverse = s.splat(inverse);
    let zero = s.splat_u8((grid.zero + ROUNDER).to_bits() as u8);
    for (block, to) in group.chunks_exact(4 * S::LANES).zip(bytes.chunks_exact_mut(4 * S::LANES)) {
        let rounded = four(
            #[inline(always)]
            // Not fused, so that every target writes the same bytes.
            |i| s.as_int(s.add(s.mul(s.load(&block[i * S::LANES..]), inverse), s.splat(ROUNDER))),
        );
        s.store_int(s.add_u8(s.narrow_u32(rounded), zero), to);
    }
}

#[inline(always)]
fn rounded(x: f32) -> f32 {
    (x + ROUNDER) - ROUNDER
}

/// The sum of a group's squared errors if they are spread evenly, in 64ths of a step.
const USUAL_ERROR: f32 = (GROUP * 64 * 64 / 12) as f32;

/// What [`excess_error`] falls short by: for each value, the mean of the numbers below 64.
const USUAL_BIAS: f32 = GROUP as f32 * 31.5;

/// The lanes add up to the squared errors on the second grid, minus those on the first. Each error
/// is a whole number of 64ths of its step, so the sum is exact, and the same on every target.
#[inline(always)]
fn excess_error<S: Simd>(s: S, group: &[f32; GROUP], inverses: [f32; 2]) -> S::F32 {
    let mut sum = s.splat_u32(0);
    for values in group.chunks_exact(S::LANES) {
        let mut errors = [s.splat_u32(0); 2];
        for grid in 0..2 {
            let steps = s.mul(s.load(values), s.splat(inverses[grid]));
            errors[grid] = s.as_int(s.add(steps, s.splat(ROUNDER / 64.0 + 0.5)));
        }
        // Each half is an error plus 32. The upper gives `f * (f - 64)`, which is the error's square
        // minus 32², and the lower `f * (63 - f)`, the negative of that less `f`.
        let both = s.and(
            s.or(s.and(errors[0], s.splat_u32(63)), s.shl_u32(errors[1], 16)),
            s.splat_u32(0x003F_003F),
        );
        sum = s.dot_i16(both, s.xor(both, s.splat_u32(0xFFC0_003F)), sum);
    }
    s.i32_to_f32(sum)
}

/// Encodes a short, constant, extreme or far-from-zero group. There the rounding of the header
/// to bf16 dominates, so it tries several headers, gemma.cpp's among them.
fn encode_by_search(group: &[f32], out: &mut [u8]) {
    let (low, high) =
        group.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let largest = low.abs().max(high.abs());
    if largest == 0.0 {
        return out.fill(0);
    }
    let to_bf16 = |x: f32| bf16::from_f32(x).to_f32();
    let per_unit = 255.0 / if high > low { high - low } else { 1.0 };
    let original = Grid {
        step: to_bf16(per_unit.recip()),
        zero: to_bf16((-per_unit).mul_add(low, -128.0).trunc()),
    };
    let symmetric =
        [64.0, 127.0].map(|steps| Grid { step: round_up_to_bf16(largest / steps), zero: 0.0 });
    // A zero point is only good to 8 bits, so leave more and more room for it to miss.
    let centred = [0.0, 0.125, 0.25, 0.5, 1.0].map(|room| {
        let step = round_up_to_bf16(
            (high / 255.0 - low / 255.0 + room * (largest / (128.0 * 255.0)))
                .max(f32::from_bits(1)),
        );
        Grid { step, zero: to_bf16(-0.5 - low.midpoint(high) / step) }
    });

    let grids = [original].into_iter().chain(symmetric).chain(centred);
    let scored = grids.map(|grid| (grid.squared_error(group), grid));
    let best = scored.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(original, |(_, grid)| grid);
    let (header, bytes) = out.split_at_mut(HEADER_BYTES);
    header.copy_from_slice(&best.header());
    for (byte, &x) in bytes.iter_mut().zip(group) {
        *byte = best.quantize(x) as u8;
    }
}
