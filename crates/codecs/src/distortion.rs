//! How far decoded values are from the originals.

use multiversion::multiversion;
use packmat_simd::Target;

use crate::Error;

/// Error statistics over pairs of values. Those of pieces [`merge`](Self::merge) into the whole's.
///
/// A NaN or an infinity counts as exact if it is matched, and as an infinite error if not.
///
/// ```
/// use packmat_codecs::{Distortion, Target};
///
/// let distortion = Distortion::between(Target::default(), &[3.0, 4.0], &[3.0, 4.5])?;
/// assert_eq!(distortion.exact(), 1);
/// assert_eq!(distortion.snr_db().round(), 20.0);
/// # Ok::<(), packmat_codecs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Distortion {
    count: u64,
    exact: u64,
    lost: u64,
    sign_flips: u64,
    signal: f64,
    noise: f64,
    max_error: f32,
}

impl Distortion {
    /// Compares two slices of the same length. The figures do not depend on the target.
    ///
    /// # Errors
    ///
    /// It fails if the lengths differ.
    pub fn between(_target: Target, original: &[f32], decoded: &[f32]) -> Result<Self, Error> {
        Error::check_length(original.len(), decoded.len())?;
        Ok(compare(original, decoded))
    }

    /// The statistics of both runs together.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            exact: self.exact + other.exact,
            lost: self.lost + other.lost,
            sign_flips: self.sign_flips + other.sign_flips,
            signal: self.signal + other.signal,
            noise: self.noise + other.noise,
            max_error: self.max_error.max(other.max_error),
        }
    }

    /// The number of pairs.
    pub fn count(self) -> u64 {
        self.count
    }

    /// How many values came back unchanged.
    pub fn exact(self) -> u64 {
        self.exact
    }

    /// Whether all did.
    #[doc(hidden)]
    pub fn is_exact(self) -> bool {
        self.exact == self.count()
    }

    /// How many values other than zero came back no nearer than a zero would be.
    #[doc(hidden)]
    pub fn lost(self) -> u64 {
        self.lost
    }

    /// How many values are negative on one side only, apart from those that decode to zero.
    pub fn sign_flips(self) -> u64 {
        self.sign_flips
    }

    /// The largest absolute difference.
    pub fn max_error(self) -> f32 {
        self.max_error
    }

    /// The sum of the squared differences.
    pub fn squared_error(self) -> f64 {
        self.noise
    }

    /// The ratio of the originals' energy to the error's, in decibels. Infinite without error.
    pub fn snr_db(self) -> f64 {
        if self.noise == 0.0 { f64::INFINITY } else { 10.0 * (self.signal / self.noise).log10() }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn compare(original: &[f32], decoded: &[f32]) -> Distortion {
    // Plain loops that the compiler vectorises. The sums run in a fixed number of lanes, so
    // their order is the same on every target.
    const PIECE: usize = 256;
    const LANES: usize = 16;
    let mut total = Distortion { count: original.len() as u64, ..Distortion::default() };
    let mut signal = [0.0; LANES];
    let mut noise = [0.0; LANES];
    let mut largest = 0;
    for (original, decoded) in original.chunks(PIECE).zip(decoded.chunks(PIECE)) {
        let mut values = [0.0f32; PIECE];
        let mut errors = [0.0f32; PIECE];
        let [mut exact, mut lost, mut flips] = [0u32; 3];
        for ((&x, &y), (value, error)) in
            original.iter().zip(decoded).zip(values.iter_mut().zip(&mut errors))
        {
            let same = (x == y) | x.is_nan() & y.is_nan();
            let magnitude = (x - y).abs().to_bits().min(f32::INFINITY.to_bits());
            *error = if same { 0.0 } else { f32::from_bits(magnitude) };
            *value = if x.is_finite() { x } else { 0.0 };
            largest = largest.max(error.to_bits());
            exact += u32::from(same);
            lost += u32::from((x != 0.0) & (*error >= x.abs()));
            flips += u32::from(((x < 0.0) != (y < 0.0)) & (y != 0.0));
        }
        for start in (0..PIECE).step_by(LANES) {
            for lane in 0..LANES {
                signal[lane] += f64::from(values[start + lane]).powi(2);
                noise[lane] += f64::from(errors[start + lane]).powi(2);
            }
        }
        total.exact += u64::from(exact);
        total.lost += u64::from(lost);
        total.sign_flips += u64::from(flips);
    }
    Distortion {
        signal: signal.iter().sum(),
        noise: noise.iter().sum(),
        max_error: f32::from_bits(largest),
        ..total
    }
}
