//! Finding the values of the inputs that must not be rounded.
//!
//! A few input columns of real models are hundreds of times the rest. Rounded, one of them would
//! set the step of its whole segment and wipe out its neighbours. So a product rounds a 0 in its
//! place, and multiplies it in f32 with the exact weights of its column.
//!
//! What is large depends on the row's *ordinary* values, and the outliers must not sway that
//! measure. The columns are dealt into 64 bins, and no bin counts for more than the median one:
//!
//! ```text
//! for each row:
//!     if its magnitudes are extreme: scale it by a power of two
//!     energy[bin] = sum of the squares of the columns bin, bin + 64, ...
//!     ordinary    = sum of min(energy[bin], median of the energies)
//!     mark the columns whose square exceeds share * ordinary
//! ```
//!
//! Rows that are multiplied together share their marks. That costs nothing, and a column that is
//! large in most rows is then exact in all.

use packmat_codecs::vector::four;
use packmat_simd::{Extras, Kernel, Simd, Target};

use crate::Rows;
use crate::slices::{CACHE_LINE, copy_scaled, largest_magnitude_or_nan};

const BINS: usize = 64;
const PREFETCH_BYTES: usize = 4096;
/// A row with any other energy is scaled, so that its largest magnitude is near 1.
const MODERATE_ENERGY: std::ops::Range<f32> = 1e-6..1e18;
/// Ordinary values with less energy than this are all outliers too: their own squares would not
/// be reliable.
const LEAST_ENERGY: f32 = 1e-24;

/// The inputs cannot be rounded well: one is not finite, or they have too many outliers.
#[derive(Debug)]
pub(crate) struct Unsuited;

/// The outliers of a few rows of inputs.
#[derive(Default)]
pub(crate) struct Outliers {
    /// For each row, a power of two that makes its energy moderate.
    gains: Vec<f32>,
    /// In rising order.
    columns: Vec<usize>,
    /// A bit for each column.
    marks: Vec<u64>,
}

/// What counts as an outlier, and how many there may be.
#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    /// How much energy one value may have, as a share of that of the ordinary ones.
    pub(crate) share: f32,
    /// With more columns than this, a more exact arithmetic is faster.
    pub(crate) most: usize,
}

impl Outliers {
    /// Looks at the rows of `x`. Without a tolerance, it leaves them as they are.
    pub(crate) fn find(
        &mut self,
        target: Target,
        x: Rows<'_>,
        tolerance: Option<Tolerance>,
    ) -> Result<(), Unsuited> {
        self.gains.clear();
        self.gains.resize(x.len(), 1.0);
        self.columns.clear();
        let Some(Tolerance { share, most }) = tolerance else { return Ok(()) };
        self.marks.clear();
        self.marks.resize(x.width().div_ceil(BINS), 0);
        target.run(Survey { x, share, gains: &mut self.gains, marks: &mut self.marks })?;
        for (word, &marks) in self.marks.iter().enumerate() {
            self.columns.extend(set_bits(marks).map(|bit| word * BINS + bit));
        }
        if self.columns.len() > most { Err(Unsuited) } else { Ok(()) }
    }

    #[inline(always)]
    pub(crate) fn columns(&self) -> &[usize] {
        &self.columns
    }

    /// What the inputs of `row` are multiplied by. Its results must be divided by that.
    #[inline(always)]
    pub(crate) fn gain(&self, row: usize) -> f32 {
        self.gains[row]
    }
}

/// Copies `from * gain` to `to`, with zeros at `outliers` and after the end. `from` starts at
/// column `first`, and the outliers lie within it.
#[inline(always)]
pub(crate) fn copy_ordinary<S: Simd>(
    s: S,
    from: &[f32],
    first: usize,
    gain: f32,
    outliers: &[usize],
    to: &mut [f32],
) {
    let (to, padding) = to.split_at_mut(from.len());
    copy_scaled(s, from, gain, to);
    if !padding.is_empty() {
        padding.fill(0.0);
    }
    for &column in outliers {
        to[column - first] = 0.0;
    }
}

#[inline(always)]
fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

struct Survey<'a> {
    x: Rows<'a>,
    share: f32,
    gains: &'a mut [f32],
    marks: &'a mut [u64],
}

impl Kernel for Survey<'_> {
    type Output = Result<(), Unsuited>;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Self::Output {
        for (row, gain) in self.x.iter().zip(self.gains) {
            let mut energies = energies_of(s, row, 1.0);
            if !MODERATE_ENERGY.contains(&sum(s, &energies, f32::INFINITY)) {
                let largest = largest_magnitude_or_nan(row);
                if !largest.is_finite() {
                    return Err(Unsuited);
                }
                let binade = f32::from_bits(largest.to_bits() & 0x7F80_0000);
                *gain = binade.clamp(f32::MIN_POSITIVE, f32::MIN_POSITIVE.recip()).recip();
                energies = energies_of(s, row, *gain);
            }
            let ordinary = sum(s, &energies, typical(&energies));
            if ordinary < LEAST_ENERGY && *gain < 1.0 {
                // Scaling the row down may have flushed its small values to zero.
                return Err(Unsuited);
            }
            let allowed = if ordinary < LEAST_ENERGY { 0.0 } else { self.share * ordinary };
            let limit = allowed.sqrt();
            let mut suspects = 0;
            for bin in 0..BINS {
                suspects |= u64::from(energies[bin] >= allowed) << bin;
            }
            for bin in set_bits(suspects) {
                for column in (bin..row.len()).step_by(BINS) {
                    self.marks[column / BINS] |=
                        u64::from(row[column].abs() * *gain > limit) << bin;
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn energies_of<S: Simd>(s: S, row: &[f32], gain: f32) -> [f32; BINS] {
    let (rounds, rest) = row.as_chunks::<BINS>();
    let mut sums = [s.splat(0.0); BINS];
    for round in rounds {
        // This is a product's first look at its inputs, and a large batch is far from the core.
        for offset in (0..size_of_val(round)).step_by(CACHE_LINE) {
            s.prefetch_far(bytemuck::cast_slice(round), PREFETCH_BYTES + offset);
        }
        for v in 0..BINS / S::LANES {
            let scaled = s.mul(s.load(&round[v * S::LANES..]), s.splat(gain));
            sums[v] = s.mul_add(scaled, scaled, sums[v]);
        }
    }
    let mut energies = [0.0; BINS];
    for v in 0..BINS / S::LANES {
        s.store(sums[v], &mut energies[v * S::LANES..]);
    }
    for (energy, value) in energies.iter_mut().zip(rest) {
        *energy += (value * gain) * (value * gain);
    }
    energies
}

/// Nearly the median, for far less work: that of the second smallest of each four. It takes 24
/// bins to sway it.
#[inline(always)]
fn typical(energies: &[f32; BINS]) -> f32 {
    const FOURS: usize = BINS / 4;
    let mut seconds = [0; FOURS];
    for i in 0..FOURS {
        // As integers, energies keep their order.
        let [a, b, c, d] = four(
            #[inline(always)]
            |j| energies[j * FOURS + i].to_bits(),
        );
        seconds[i] = a.min(b).max(c.min(d)).min(a.max(b).min(c.max(d)));
    }
    // Counting takes no branches, and so is quicker than selecting.
    let mut below = [0; FOURS];
    for other in seconds {
        for i in 0..FOURS {
            below[i] += u32::from(other < seconds[i]);
        }
    }
    let mut median = 0;
    for i in 0..FOURS {
        median = median.max(if below[i] <= FOURS as u32 / 2 { seconds[i] } else { 0 });
    }
    f32::from_bits(median)
}

/// The sum of the energies, none counting for more than `most`.
#[inline(always)]
fn sum<S: Simd>(s: S, energies: &[f32; BINS], most: f32) -> f32 {
    let mut sum = s.splat(0.0);
    for energies in energies.chunks_exact(S::LANES) {
        sum = s.add(sum, s.min(s.splat(most), s.load(energies)));
    }
    s.sum(sum)
}
