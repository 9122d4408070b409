//! Rotary position embeddings.

use packmat_simd::{Extras, Kernel, Simd, Target};
use packmat_tensor::counted;

use super::heads::whole_heads;
use crate::scratch::try_zeros;
use crate::{Error, RowsMut};

/// Which values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairs {
    /// Each of the first half, with its like in the second, as in Transformers.
    Halves,
    /// Each even one with the next, as in the llama models of GGUF files.
    Neighbours,
}

/// Rotary position embeddings (RoPE) for some positions. Each pair of a head's values turns by its
/// token's position times a frequency of its own. Make them once for all layers.
///
/// The angles are computed in f64, so each result is within `2e-7` times the length of its turned
/// pair, at any position below 2^24.
///
/// ```
/// use packmat_kernels::attention::{Pairs, Rotations};
/// use packmat_kernels::{RowsMut, Target};
///
/// let rotations = Rotations::new(Pairs::Halves, &Rotations::frequencies(10_000.0, 2), 0..2)?;
/// let mut keys = [1.0, 0.0, 1.0, 0.0]; // two tokens with one head of 2
/// rotations.apply(Target::default(), RowsMut::new(&mut keys, 2)?, 2)?;
/// assert_eq!(keys[..2], [1.0, 0.0]);
/// assert!((keys[2] - 1f32.cos()).abs() < 1e-6);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotations {
    pairs: Pairs,
    tokens: usize,
    pairs_in_a_head: usize,
    /// For each position, each pair.
    cosines: Vec<f32>,
    sines: Vec<f32>,
}

impl Rotations {
    /// The usual frequencies for `len` values of a head. They fall from 1 to nearly one over `base`,
    /// which a `config.json` calls `rope_theta`.
    pub fn frequencies(base: f64, len: usize) -> Vec<f64> {
        (0..len / 2).map(|pair| base.powf(-2.0 * pair as f64 / len as f64)).collect()
    }

    /// There is a frequency for each pair, in radians from one position to the next. It keeps 8 bytes
    /// for each pair at each position. The positions may be a range, or any others, such as those of
    /// several sequences' next tokens.
    ///
    /// # Errors
    ///
    /// It fails if a frequency is not finite, or if there is not that much memory.
    pub fn new(
        pairs: Pairs,
        frequencies: &[f64],
        positions: impl IntoIterator<Item = usize, IntoIter: ExactSizeIterator>,
    ) -> Result<Self, Error> {
        let positions = positions.into_iter();
        if let Some(frequency) = frequencies.iter().find(|frequency| !frequency.is_finite()) {
            return Err(Error::Invalid(format!(
                "a pair cannot turn with the frequency {frequency}"
            )));
        }
        let tokens = positions.len();
        let pairs_in_a_head = frequencies.len();
        let mut cosines = try_zeros(tokens.saturating_mul(pairs_in_a_head))?;
        let mut sines = try_zeros(cosines.len())?;
        let angles = positions.flat_map(|at| frequencies.iter().map(move |turn| at as f64 * turn));
        for (index, angle) in (0..cosines.len()).zip(angles) {
            let (sine, cosine) = angle.sin_cos();
            sines[index] = sine as f32;
            cosines[index] = cosine as f32;
        }
        Ok(Self { pairs, tokens, pairs_in_a_head, cosines, sines })
    }

    /// The same, but the turned values are also multiplied by `gain`, as YaRN asks. That adds a rounding.
    #[must_use]
    pub fn scaled(mut self, gain: f32) -> Self {
        self.cosines.iter_mut().chain(&mut self.sines).for_each(|factor| *factor *= gain);
        self
    }

    /// Turns each head of `head_len` values in `x`, which has a row for each position. If there are
    /// too few frequencies for a whole head, its last values stay.
    ///
    /// # Errors
    ///
    /// It fails if `x` has other rows, if those are not whole heads, or if there are too many
    /// frequencies.
    pub fn apply(&self, target: Target, x: RowsMut<'_>, head_len: usize) -> Result<(), Error> {
        let [_, width] = x.shape();
        x.check_shape("what is turned", [self.tokens, width])?;
        whole_heads(width, head_len)?;
        let pairs = self.pairs_in_a_head;
        if pairs > head_len / 2 {
            return Err(Error::Invalid(format!(
                "a head of {head_len} has no room for {}",
                counted(pairs, "pair")
            )));
        }
        target.run(Turn { rotations: self, x, head_len });
        Ok(())
    }
}

struct Turn<'a> {
    rotations: &'a Rotations,
    x: RowsMut<'a>,
    head_len: usize,
}

impl Kernel for Turn<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(mut self, _: S) {
        let Rotations { pairs, tokens, pairs_in_a_head: count, .. } = *self.rotations;
        for token in 0..tokens {
            let cosines = &self.rotations.cosines[token * count..][..count];
            let sines = &self.rotations.sines[token * count..][..count];
            for head in self.x.row(token).chunks_exact_mut(self.head_len) {
                match pairs {
                    Pairs::Halves => {
                        let (first, second) = head[..2 * count].split_at_mut(count);
                        for pair in 0..count {
                            [first[pair], second[pair]] =
                                turned([first[pair], second[pair]], cosines[pair], sines[pair]);
                        }
                    }
                    Pairs::Neighbours => {
                        let both = &mut head.as_chunks_mut().0[..count];
                        for pair in 0..count {
                            both[pair] = turned(both[pair], cosines[pair], sines[pair]);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn turned([a, b]: [f32; 2], cosine: f32, sine: f32) -> [f32; 2] {
    [a * cosine - b * sine, b * cosine + a * sine]
}
