//! Attention over a cache of keys and values or over the caller's own, and rotary position embeddings.
//!
//! ```
//! use packmat_kernels::attention::{Attention, Cache, CacheType};
//! use packmat_kernels::{Rows, RowsMut};
//!
//! // Four heads of queries share two heads of keys and values, each of 8.
//! let mut cache = Cache::new(CacheType::F16, 2, 8)?;
//! let mut out = [0.0; 32];
//! for value in [1.0, 3.0] {
//!     cache.push(Rows::new(&[0.5; 16], 16)?, Rows::new(&[value; 16], 16)?)?;
//!     let queries = Rows::new(&[1.0; 32], 32)?;
//!     Attention::causal().apply(queries, &cache, RowsMut::new(&mut out, 32)?)?;
//! }
//! // The second token found both keys alike.
//! assert_eq!(out, [2.0; 32]);
//! # Ok::<(), packmat_kernels::Error>(())
//! ```

mod adjustments;
mod block;
mod bytes;
mod cache;
mod corrections;
mod driver;
mod element;
mod fetching;
mod floats;
mod heads;
mod job;
mod lines;
mod mask;
mod outliers;
mod page;
mod plan;
mod results;
mod rotations;
mod slab;
mod softmax;
mod source;
mod step;
mod streamed;
mod task;
mod widening;

pub use cache::{Cache, CacheType};
pub use heads::Heads;
pub use job::Job;
use mask::{AdditiveMask, Mask};
use packmat_simd::Target;
pub use rotations::{Pairs, Rotations};
pub use source::KeysAndValues;

use crate::{Engine, Error, Float, Precision, Rows, RowsMut};

const MOST_HEAD_LEN: usize = 1024;
const MOST_HEADS: usize = 1 << 16;

/// `softmax(scale * Q·Kᵀ)·V` for each head, with a mask. It costs nothing to build.
///
/// If the queries have more heads than the keys, each head of those serves as many neighbouring ones. The queries
/// belong to the *last* tokens, so push those to a cache first. A query that sees no token gives zeros.
///
/// It takes a megabyte or two of scratch memory on each thread, and up to one for each job, however many tokens there are.
/// That grows if a head of keys has more than about a hundred of queries. For finite operands the results do not depend on the number
/// of threads.
///
/// # The error
///
/// Against f64, on the keys and values as they are stored, each exact result is within
/// `(1e-4 + 4e-5 * A) * V`. There, `V` is the largest magnitude among the values that its query sees,
/// and `A` is the largest `scale * Σ|q * k|` among those keys, plus the magnitude of what a mask or ALiBi adds. This covers
/// heads of up to 256 values, 32,768 tokens with any padding at their ends, scaled queries below 1e20, and a `V` from 1e-25 to
/// 1e30. Operands that are spread like a bell curve stay within a tenth of it. [`CacheType`] says what
/// a cache itself loses.
///
/// Under [`Precision::Int8`], the relative RMS error is below 0.03 for such operands, if their scores have a standard deviation of
/// up to 2. That also holds beside a token that has most of the weight. Biases in the keys and the queries raise it to 0.1 at
/// most, beside the error of an exact result, since rounding then gives way to f32.
/// For any operands, a result may err by `(0.27 + E) * V` more than an exact one, where `E` is the most that rounding adds to one of
/// its scores. That is below `√D * min(B / 50, 0.2)`, for heads of `D` numbers, counted up to a multiple of 32, and
/// the largest `B = scale * |q| * |k|` of any token, seen or not. Both terms are reached only if all roundings err in the same direction.
///
/// A key or a value that is not finite spoils only the results of queries that see it.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    mask: Mask<'a>,
    scale: Option<f32>,
    soft_cap: Option<f32>,
    slopes: Option<&'a [f32]>,
    sinks: Option<&'a [f32]>,
    precision: Precision,
    target: Target,
}

impl<'a> Attention<'a> {
    /// Each query sees all tokens, as in an encoder. There may be any number of queries, so this also
    /// serves to attend to another sequence.
    pub fn full() -> Self {
        Self {
            mask: Mask::default(),
            scale: None,
            soft_cap: None,
            slopes: None,
            sinks: None,
            precision: Precision::Exact,
            target: Target::default(),
        }
    }

    /// Each query sees its own token and those before.
    pub fn causal() -> Self {
        Self { mask: Mask { is_causal: true, ..Mask::default() }, ..Self::full() }
    }

    /// A query sees only tokens that are less than `tokens` from its own. If it is causal, that makes
    /// `tokens` in all, which is what `sliding_window` means in a `config.json`.
    #[must_use]
    pub fn window(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { mask: Mask { window: tokens.into(), ..self.mask }, ..self }
    }

    /// No query sees a token for which this is true. There is an item for each token of the cache.
    #[must_use]
    pub fn padding(self, is_padding: &'a [bool]) -> Self {
        Self { mask: Mask { is_padding: Some(is_padding), ..self.mask }, ..self }
    }

    /// Adds a number to each scaled and capped score, and hides a token where that is minus infinity. There is a
    /// column for each token, and a row for each query: either one that serves all heads, or all queries' rows
    /// for the first head, then those for the second, and so on.
    ///
    /// No time is spent on 64 tokens that it hides from neighbouring queries.
    #[must_use]
    pub fn mask<T: Float>(self, additive: Rows<'a, T>) -> Self {
        Self {
            mask: Mask { additive: Some(AdditiveMask(additive.of_any_type())), ..self.mask },
            ..self
        }
    }

    /// ALiBi: each score loses its head's slope times the distance between the token and the query. With a
    /// [`mask`](Self::mask), that stands for the negative distances and is multiplied by the slope, as in ggml.
    #[must_use]
    pub fn alibi(self, slopes: &'a [f32]) -> Self {
        Self { slopes: Some(slopes), ..self }
    }

    /// Each head's softmax has one more score, which gathers no value, as in gpt-oss. It is neither scaled
    /// nor capped.
    #[must_use]
    pub fn sinks(self, scores: &'a [f32]) -> Self {
        Self { sinks: Some(scores), ..self }
    }

    /// What may be done to the operands for speed. [`Precision::Fast`] is exact here.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// What the scores are multiplied by, in place of one over the root of a head's length.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Each scaled score becomes `cap * tanh(score / cap)`, as in Gemma 2.
    #[must_use]
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// Uses another target than the default.
    #[must_use]
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Overwrites `out`, which has the shape of `queries`, with what those gather from `cache`. A token's
    /// heads stand side by side in its row.
    ///
    /// # Errors
    ///
    /// It fails as [`job`](Self::job) does.
    pub fn apply(&self, queries: Rows<'_>, cache: &Cache, out: RowsMut<'_>) -> Result<(), Error> {
        let queries = Heads::side_by_side(queries, cache.head_len())?;
        Engine::new().attend(&mut [self.job(queries, cache, out)?]);
        Ok(())
    }

    /// Joins it with its operands, for [`Engine::attend`]. A row of `out` has a head as long as the values' for each
    /// head of a query.
    ///
    /// # Errors
    ///
    /// It fails if the queries' heads are no multiple of the keys' or have another length, if the output, the mask,
    /// the padding, the slopes or the sinks do not fit, if a causal or windowed call has more queries than there are tokens,
    /// if a query sees a token that has left a cache's window, if the window is 0, if the scale is not finite, or if the
    /// cap is not from 1e-10 to 1e10.
    pub fn job(
        self,
        queries: Heads<'a>,
        keys_and_values: impl Into<KeysAndValues<'a>>,
        out: RowsMut<'a>,
    ) -> Result<Job<'a>, Error> {
        Job::new(self, queries, keys_and_values.into().0, out)
    }

    fn check(&self, [queries, heads]: [usize; 2], tokens: usize) -> Result<(), Error> {
        self.mask.check([queries, heads], tokens)?;
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return Err(Error::Invalid(format!("the scores cannot have the scale {scale}")));
        }
        if let Some(cap) = self.soft_cap.filter(|cap| !(1e-10..=1e10).contains(cap)) {
            return Err(Error::Invalid(format!(
                "a soft cap must be from 1e-10 to 1e10, not {cap:e}"
            )));
        }
        Error::check_length("the list of slopes", heads, self.slopes.map_or(heads, <[f32]>::len))?;
        Error::check_length("the list of sinks", heads, self.sinks.map_or(heads, <[f32]>::len))
    }

    /// ALiBi's slopes, if they multiply the distances and not a mask.
    fn distance_slopes(&self) -> Option<&'a [f32]> {
        self.slopes.filter(|_| self.mask.additive.is_none())
    }
}
