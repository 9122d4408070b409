//! I8: groups of 128 bytes `q` after a bf16 step and zero point. A value is `(q - zero) * step`.

use half::bf16;
use packmat_simd::{Kernel, ROUNDER, Simd, Target};

use crate::vector::{Format, four, sealed::Encoder};
use crate::{Codec, Error};

/// [`Codec::I8`] as a type.
#[derive(Debug)]
#[non_exhaustive]
pub struct I8;

impl Format for I8 {
    const CODEC: Codec = Codec::I8;
    const BITS: usize = 8;
    const GROUP: usize = 128;
    const HEADER_BYTES: usize = 4;
    /// The step and the value of `q = 0`, in every lane.
    type Header<S: Simd> = [S::F32; 2];

    #[inline(always)]
    fn header<S: Simd>(s: S, group: &[u8]) -> [S::F32; 2] {
        let both = s.splat_u32(bytemuck::pod_read_unaligned(&group[..4]));
        let step = s.as_f32(s.shl_u32(both, 16));
        let zero = s.as_f32(s.and(both, s.splat_u32(0xFFFF_0000)));
        [step, s.mul_add(s.sub(s.splat(-0.0), zero), step, s.splat(-0.0))]
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, [step, offset]: [S::F32; 2], bytes: &[u8]) -> [S::F32; 4] {
        // Both factors have 8 bits, so the product is exact and targets without FMA agree.
        four(
            #[inline(always)]
            |i| s.mul_add(s.i32_to_f32(s.load_i8_as_i32(&bytes[S::LANES * i..])), step, offset),
        )
    }
}

impl Encoder for I8 {
    fn encode(target: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
        const BATCH: usize = u32::BITS as usize;
        let batches = values.chunks(BATCH * I8::GROUP).zip(out.chunks_mut(BATCH * I8::GROUP_BYTES));
        for (batch, out) in batches {
            let done = target
                .run(EncodeOrdinary { groups: batch.as_chunks().0, out: out.as_chunks_mut().0 });
            for (index, (group, out)) in
                batch.chunks(I8::GROUP).zip(out.chunks_mut(I8::GROUP_BYTES)).enumerate()
            {
                if done >> index & 1 == 0 {
                    if !group.iter().all(|x| x.is_finite()) {
                        return Error::find(values, f32::is_finite);
                    }
                    encode_by_search(group, out);
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn round_up_to_bf16(positive: f32) -> f32 {
    f32::from_bits(positive.to_bits().wrapping_add(0xFFFF) & 0xFFFF_0000)
}

#[derive(Clone, Copy)]
struct Grid {
    step: f32,
    zero: f32,
}

impl Grid {
    #[inline(always)]
    fn header(self) -> [u8; 4] {
        (self.step.to_bits() >> 16 | self.zero.to_bits() & 0xFFFF_0000).to_le_bytes()
    }

    fn quantize(self, x: f32) -> i8 {
        (f64::from(x) / f64::from(self.step) + f64::from(self.zero)).round_ties_even() as i8
    }

    /// Infinite if some byte would decode to no finite number.
    fn squared_error(self, group: &[f32]) -> f64 {
        let decode = |q: i8| self.step * f32::from(q) - self.zero * self.step;
        let error: f64 = group
            .iter()
            .map(|&x| (f64::from(decode(self.quantize(x))) - f64::from(x)).powi(2))
            .sum();
        if error.is_nan() || !decode(0).is_finite() { f64::INFINITY } else { error }
    }
}

/// Encodes up to 32 whole groups. The step is rounded up, so that nothing saturates, and the
/// zero point is an integer, so that zeros stay exact.
struct EncodeOrdinary<'a> {
    groups: &'a [[f32; I8::GROUP]],
    out: &'a mut [[u8; I8::GROUP_BYTES]],
}

impl Kernel for EncodeOrdinary<'_> {
    /// A bit for each group that this way suits.
    type Output = u32;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> u32 {
        // Three passes, so that no group waits for its own divisions.
        let (mut lows, mut highs) = ([0.0; 32], [0.0; 32]);
        for (index, group) in self.groups.iter().enumerate().take(32) {
            let (mut low, mut high) = (s.load(group), s.load(group));
            let mut nan = s.splat(0.0);
            for block in group.chunks_exact(2 * S::LANES) {
                let (a, b) = (s.load(block), s.load(&block[S::LANES..]));
                (low, high) = (s.min(low, s.min(a, b)), s.max(high, s.max(a, b)));
                nan = s.add(nan, s.add(a, b));
            }
            [lows[index], highs[index]] = s.extremes(low, high);
            if s.sum(nan).is_nan() {
                highs[index] = f32::INFINITY;
            }
        }

        let (mut steps, mut inverses, mut zeros) = ([0.0; 32], [0.0; 32], [0.0; 32]);
        for index in 0..32 {
            steps[index] = round_up_to_bf16((highs[index] - lows[index]) / 255.0);
            inverses[index] = steps[index].recip();
            zeros[index] = (-128.0 - lows[index] * inverses[index] + ROUNDER) - ROUNDER;
        }

        let mut done = 0;
        for (index, (group, out)) in self.groups.iter().zip(self.out).enumerate().take(32) {
            let grid = Grid { step: steps[index], zero: zeros[index] };
            // bf16 holds every integer up to 256.
            done |=
                u32::from((1e-30..1e30).contains(&grid.step) && grid.zero.abs() <= 256.0) << index;
            let (header, bytes) = out.split_at_mut(I8::HEADER_BYTES);
            header.copy_from_slice(&grid.header());
            let (inverse, offset) = (s.splat(inverses[index]), s.splat(grid.zero + ROUNDER));
            for (block, to) in
                group.chunks_exact(4 * S::LANES).zip(bytes.chunks_exact_mut(4 * S::LANES))
            {
                let rounded = four(
                    #[inline(always)]
                    |i| {
                        // Not fused, so that every target writes the same bytes.
                        let q = s.add(s.mul(s.load(&block[i * S::LANES..]), inverse), offset);
                        s.as_int(
                            s.min(s.max(q, s.splat(ROUNDER - 128.0)), s.splat(ROUNDER + 127.0)),
                        )
                    },
                );
                s.store_int(s.narrow_u32(rounded), to);
            }
        }
        done
    }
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
            (high / 255.0 - low / 255.0 + room * (largest / 32_640.0)).max(f32::from_bits(1)),
        );
        Grid { step, zero: to_bf16(-0.5 - low.midpoint(high) / step) }
    });

    let grids = [original].into_iter().chain(symmetric).chain(centred);
    let scored = grids.map(|grid| (grid.squared_error(group), grid));
    let best = scored.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(original, |(_, grid)| grid);
    let (header, bytes) = out.split_at_mut(I8::HEADER_BYTES);
    header.copy_from_slice(&best.header());
    for (byte, &x) in bytes.iter_mut().zip(group) {
        *byte = best.quantize(x) as u8;
    }
}
