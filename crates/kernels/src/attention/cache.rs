//! The keys and values of one sequence in one layer.
//!
//! Each 64 tokens have a [slab](super::slab), which is allocated on its own. So the cache grows without moving.

use std::collections::VecDeque;
use std::fmt;

use half::f16;
use packmat_simd::{Extras, KernelFor, Simd, Target};

use super::element::Element;
use super::heads::check_limits;
use super::slab::{Side, Slab};
use crate::scratch::with_scratch;
use crate::slices::{prefetch_items, prefetch_values};
use crate::{Error, Rows};

pub(super) const PAGE_TOKENS: usize = 64;
const TOKENS_AT_A_TIME: usize = 4;

/// How a [`Cache`] stores its numbers. The narrow types have an f32 scale for each head of each token,
/// so no finite value is too large for them. A head below 1e-30 is rounded as if it reached that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// Without loss.
    #[default]
    F32,
    /// In half the memory. Each number is within 1/2,000 of the largest in its token's head.
    F16,
    /// In a quarter of the memory. Each number is within 1/250 of the largest in its token's head.
    ///
    /// Numbers that are far above the rest of their head, such as the key biases of Qwen2, stay in f32,
    /// so that the rest is rounded as finely as without them. That holds if at least a quarter of the
    /// head is ordinary. Each such channel takes its memory in f32 too.
    I8,
}

/// The keys and values that one sequence has had in one layer.
#[derive(Clone)]
pub struct Cache {
    kind: CacheType,
    heads: usize,
    head_len: usize,
    len: usize,
    window: Option<usize>,
    /// The tokens before this have left the window. The slabs start with the one that has it.
    first_held: usize,
    /// Places after the last token hold anything.
    slabs: VecDeque<Slab>,
}

impl Cache {
    /// An empty cache for `heads` heads of keys and values, each with `head_len` numbers.
    ///
    /// # Errors
    ///
    /// It fails unless there are 1 to 65,536 heads of 1 to 1,024 numbers.
    pub fn new(kind: CacheType, heads: usize, head_len: usize) -> Result<Self, Error> {
        check_limits(heads, head_len)?;
        Ok(Self {
            kind,
            heads,
            head_len,
            len: 0,
            window: None,
            first_held: 0,
            slabs: VecDeque::new(),
        })
    }

    /// Holds only what an [`Attention::window`](super::Attention::window) of this many tokens needs: the tokens
    /// of the latest push, and those in the window of its first. The memory of the earlier ones serves the next.
    /// Attention that would see a token that is gone fails, as it may after a long [`truncate`](Self::truncate).
    #[must_use]
    pub fn window(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { window: tokens.into(), ..self }
    }

    /// The number of tokens, with those that have left the window.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no token.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all tokens after the first `len`, and keeps their memory for the next ones.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.first_held = self.first_held.min(len);
    }

    /// Adds a token for each row of `keys` and `values`, in which the heads stand side by side.
    ///
    /// # Errors
    ///
    /// It fails unless both have as many rows, and the width of all heads together.
    pub fn push(&mut self, keys: Rows<'_>, values: Rows<'_>) -> Result<(), Error> {
        let shape = [keys.shape()[0], self.heads * self.head_len];
        keys.check_shape("the keys", shape)?;
        values.check_shape("the values", shape)?;
        match self.kind {
            CacheType::F32 => self.push_as::<f32>(keys, values),
            CacheType::F16 => self.push_as::<f16>(keys, values),
            CacheType::I8 => self.push_as::<i8>(keys, values),
        }
        Ok(())
    }

    fn push_as<E: Element>(&mut self, keys: Rows<'_>, values: Rows<'_>) {
        let Self { heads, head_len, len: first, .. } = *self;
        if keys.shape()[0] > 0 {
            self.recycle_slabs_before_window();
        }
        self.len += keys.shape()[0];
        let needed = self.len.div_ceil(PAGE_TOKENS) - self.first_held / PAGE_TOKENS;
        self.slabs.resize_with(needed.max(self.slabs.len()), || Slab::new::<E>(heads, head_len));
        with_scratch(2 * head_len, |scratch| {
            Target::default().run_for::<E, _>(Push { cache: self, first, keys, values, scratch });
        });
    }

    fn recycle_slabs_before_window(&mut self) {
        let Some(window) = self.window else { return };
        let first_seen = self.len.saturating_sub(window.saturating_sub(1));
        let first_held = self.first_held.max(first_seen / PAGE_TOKENS * PAGE_TOKENS);
        self.slabs.rotate_left(self.slab_index(first_held));
        self.first_held = first_held;
    }

    /// Checks that it still has all tokens from `first` on.
    pub(super) fn check_holds(&self, first: usize) -> Result<(), Error> {
        if first >= self.first_held {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "a query sees token {first}, but the cache has a window and holds only those from {} on",
            self.first_held
        )))
    }

    pub(super) fn kind(&self) -> CacheType {
        self.kind
    }

    pub(super) fn heads(&self) -> usize {
        self.heads
    }

    #[inline(always)]
    pub(super) fn head_len(&self) -> usize {
        self.head_len
    }

    /// The one that has `token`.
    #[inline(always)]
    pub(super) fn slab(&self, token: usize) -> &Slab {
        &self.slabs[self.slab_index(token)]
    }

    /// Asks for what [`slab`](Self::slab) gives, if there is any.
    #[inline(always)]
    pub(super) fn prefetch_slab<S: Simd>(&self, s: S, token: usize) {
        if let Some(slab) = self.slabs.get(self.slab_index(token)) {
            prefetch_items(s, std::slice::from_ref(slab));
        }
    }

    #[inline(always)]
    fn slab_index(&self, token: usize) -> usize {
        token / PAGE_TOKENS - self.first_held / PAGE_TOKENS
    }
}

/// Writes the tokens from `first` on into slabs that exist.
struct Push<'a> {
    cache: &'a mut Cache,
    first: usize,
    keys: Rows<'a>,
    values: Rows<'a>,
    scratch: &'a mut [f32],
}

impl<E: Element> KernelFor<E> for Push<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let Self { cache, first, keys, values, scratch } = self;
        let Cache { heads, head_len, len, .. } = *cache;
        // A few tokens at a time, since each key is spread over its whole page, and each token over all heads.
        for start in (first..len).step_by(TOKENS_AT_A_TIME) {
            for head in 0..heads {
                let own = head * head_len..(head + 1) * head_len;
                for token in start..len.min(start + TOKENS_AT_A_TIME) {
                    let row = token - first;
                    if token + TOKENS_AT_A_TIME < len {
                        prefetch_values(s, keys.row(row + TOKENS_AT_A_TIME), own.clone());
                        prefetch_values(s, values.row(row + TOKENS_AT_A_TIME), own.clone());
                    }
                    let index = cache.slab_index(token);
                    let (slab, place) = (&mut cache.slabs[index], token % PAGE_TOKENS);
                    slab.store::<E>(head, Side::Keys, place, &keys.row(row)[own.clone()], scratch);
                    slab.store::<E>(
                        head,
                        Side::Values,
                        place,
                        &values.row(row)[own.clone()],
                        scratch,
                    );
                }
            }
        }
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, heads, head_len, len, .. } = self;
        write!(f, "Cache({len} tokens, {heads} heads of {head_len}, {kind:?})")
    }
}
