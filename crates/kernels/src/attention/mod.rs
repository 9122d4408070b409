//! Attention over a cache of keys and values, and rotary position embeddings.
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

mod block;
mod cache;
mod element;
mod mask;
mod outliers;
mod rotations;
mod shares;

use block::Task;
pub use cache::{Cache, CacheType};
use mask::Mask;
use packmat_simd::Target;
use packmat_tensor::counted;
pub use rotations::{Pairs, Rotations};

use crate::{Error, Rows, RowsMut, threads};

/// `softmax(scale * Q·Kᵀ)·V` for each head, with a mask. It costs nothing to build.
///
/// A token's heads stand side by side in its row. If the queries have more heads than the cache, each
/// head of the cache serves as many neighbouring ones. The queries belong to the cache's *last* tokens,
/// so push those first. A query that sees no token gives zeros.
///
/// It takes at most 250 kB of scratch memory on each thread, however long the cache is. Threads share
/// the heads, and for finite operands the results do not depend on their number.
///
/// # The error
///
/// Against f64, on the keys and values as the cache holds them, each result is within
/// `(1e-4 + 4e-5 * A) * V`. There, `V` is the largest magnitude among the values that its query sees,
/// and `A` is the largest `scale * Σ|q * k|` among those keys. This covers heads of up to 256 values,
/// 32,768 tokens with any padding at their ends, scaled queries below 1e20, and a `V` from 1e-25 to
/// 1e30. Operands that are spread like a bell curve stay within a tenth of it. [`CacheType`] says what
/// the cache itself loses.
///
/// A value that is not finite can spoil the results of queries in the same call that do not see it,
/// unless its token is [`padding`](Self::padding).
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    mask: Mask<'a>,
    scale: Option<f32>,
    soft_cap: Option<f32>,
    target: Target,
}

impl<'a> Attention<'a> {
    /// Each query sees all tokens, as in an encoder. There may be any number of queries, so this also
    /// serves to attend to another sequence.
    pub fn full() -> Self {
        Self { mask: Mask::default(), scale: None, soft_cap: None, target: Target::default() }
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

    /// Overwrites `out`, which has the shape of `queries`, with what those gather from `cache`.
    ///
    /// # Errors
    ///
    /// It fails if the queries' heads are no multiple of the cache's, if the padding has another
    /// length than the cache, if a causal or windowed call has more queries than the cache has
    /// tokens, if the window is 0, if the scale is not finite, or if the cap is not from 1e-10 to
    /// 1e10.
    pub fn apply(&self, queries: Rows<'_>, cache: &Cache, out: RowsMut<'_>) -> Result<(), Error> {
        let [tokens, width] = queries.shape();
        let head_len = cache.head_len();
        out.check_shape("the output", [tokens, width])?;
        self.mask.check(tokens, cache.len())?;
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return Err(Error::Invalid(format!("the scores cannot have the scale {scale}")));
        }
        if let Some(cap) = self.soft_cap.filter(|cap| !(1e-10..=1e10).contains(cap)) {
            return Err(Error::Invalid(format!(
                "a soft cap must be from 1e-10 to 1e10, not {cap:e}"
            )));
        }
        if width == 0 || !width.is_multiple_of(cache.heads() * head_len) {
            return Err(Error::Invalid(format!(
                "a row of queries has {}, which is no multiple of the cache's {} of {head_len}",
                counted(width, "value"),
                counted(cache.heads(), "head")
            )));
        }

        let work = (COST * tokens * width).saturating_mul(self.mask.most_seen(cache.len()));
        threads::split_evenly(out.into_columns(), work, head_len, &|first, out| {
            Task { attention: self, queries, cache, first_head: first / head_len, out }.run();
        });
        Ok(())
    }
}

/// A value of a query meets a key and a value in f32, which takes as long as this many products of bytes.
const COST: usize = 4;
