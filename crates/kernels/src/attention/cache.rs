//! The keys and values of one sequence in one layer.
//!
//! Each head has a *page* for every 64 tokens, which is allocated on its own. So the cache grows
//! without moving. Both sides of a page lie so that attention's vectors run along their rows:
//!
//! ```text
//!             tokens                          a head's values, padded
//!         +------------+                      +----------------+--+
//! a head's|    keys    |              tokens  |     values     |0 |
//! values  +------------+                      +----------------+--+
//! ```

use std::fmt;

use half::f16;
use packmat_simd::{Extras, Kernel, Simd, Target};

use super::element::Element;
use super::outliers::Outliers;
use crate::scratch::{Words, with_scratch};
use crate::slices::{largest_magnitude_or_nan, prefetch_values};
use crate::small_product::COLUMN_MULTIPLE;
use crate::{Error, Rows};

pub(super) const PAGE_TOKENS: usize = 64;
const TOKENS_AT_A_TIME: usize = 4;
const MOST_HEAD_LEN: usize = 1024;
const MOST_HEADS: usize = 1 << 16;
/// A head with smaller values than this is scaled as if it had this one, which keeps the scale normal.
const LEAST_MAGNITUDE: f32 = 1e-30;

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
    /// For each 64 tokens, each head. Places after the last token hold anything.
    pages: Vec<Page>,
}

#[derive(Clone)]
pub(super) struct Page {
    pub(super) keys: PageSide,
    pub(super) values: PageSide,
}

#[derive(Clone)]
pub(super) struct PageSide {
    numbers: Words,
    /// What each token's numbers are multiplied by, if their type has scales.
    pub(super) scales: [f32; PAGE_TOKENS],
    pub(super) outliers: Outliers,
}

impl PageSide {
    fn new<E: Element>(len_per_token: usize) -> Self {
        let mut numbers = Words::default();
        numbers.resize(PAGE_TOKENS * len_per_token * size_of::<E>() / size_of::<f32>());
        Self { numbers, scales: [1.0; PAGE_TOKENS], outliers: Outliers::default() }
    }

    #[inline(always)]
    pub(super) fn numbers<E: Element>(&self) -> &[E] {
        bytemuck::cast_slice(self.numbers.get())
    }

    fn numbers_mut<E: Element>(&mut self) -> &mut [E] {
        bytemuck::cast_slice_mut(self.numbers.get_mut())
    }

    /// Gives the numbers for the token at `place`, and sets its scale. That is not finite if one of
    /// the `values` is not.
    #[inline(always)]
    fn encode<'a, E: Element>(
        &mut self,
        place: usize,
        values: &'a [f32],
        scaled: &mut [f32],
        room: &'a mut [E],
    ) -> &'a [E] {
        let Some(top) = E::LARGEST else { return bytemuck::cast_slice(values) };
        scaled.copy_from_slice(values);
        if E::IS_COARSE {
            self.outliers.take_from(scaled, place);
        }
        let largest = largest_magnitude_or_nan(scaled).clamp(LEAST_MAGNITUDE, f32::INFINITY);
        let factor = top / largest;
        scaled.iter_mut().for_each(|value| *value *= factor);
        E::round(scaled, room);
        self.scales[place] = largest / top;
        room
    }
}

impl Cache {
    /// An empty cache for `heads` heads of keys and values, each with `head_len` numbers.
    ///
    /// # Errors
    ///
    /// It fails unless there are 1 to 65,536 heads of 1 to 1,024 numbers.
    pub fn new(kind: CacheType, heads: usize, head_len: usize) -> Result<Self, Error> {
        if !(1..=MOST_HEADS).contains(&heads) || !(1..=MOST_HEAD_LEN).contains(&head_len) {
            return Err(Error::Invalid(format!(
                "a cache has 1 to {MOST_HEADS} heads of 1 to {MOST_HEAD_LEN} numbers, not {heads} of {head_len}"
            )));
        }
        Ok(Self { kind, heads, head_len, len: 0, pages: Vec::new() })
    }

    /// The number of tokens.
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
        let padded_len = self.padded_len();
        self.len += keys.shape()[0];
        let new_page =
            || Page { keys: PageSide::new::<E>(head_len), values: PageSide::new::<E>(padded_len) };
        let needed = self.len.div_ceil(PAGE_TOKENS) * heads;
        self.pages.resize_with(needed.max(self.pages.len()), new_page);

        with_scratch(2 * head_len, |scratch| {
            let (scaled, rounded) = scratch.split_at_mut(head_len);
            let rounded = &mut bytemuck::cast_slice_mut::<_, E>(rounded)[..head_len];
            Target::default().run(Push { cache: self, first, keys, values, scaled, rounded });
        });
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

    /// The length of a row of values.
    #[inline(always)]
    pub(super) fn padded_len(&self) -> usize {
        self.head_len.next_multiple_of(COLUMN_MULTIPLE)
    }

    /// The one that has `token`.
    #[inline(always)]
    pub(super) fn page(&self, head: usize, token: usize) -> &Page {
        &self.pages[token / PAGE_TOKENS * self.heads + head]
    }
}

/// Writes the tokens from `first` on into pages that exist.
struct Push<'a, E> {
    cache: &'a mut Cache,
    first: usize,
    keys: Rows<'a>,
    values: Rows<'a>,
    /// Room for one head.
    scaled: &'a mut [f32],
    rounded: &'a mut [E],
}

impl<E: Element> Kernel for Push<'_, E> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { cache, first, keys, values, scaled, rounded } = self;
        let Cache { heads, head_len, len, .. } = *cache;
        let padded_len = cache.padded_len();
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
                    let page = &mut cache.pages[token / PAGE_TOKENS * heads + head];
                    let place = token % PAGE_TOKENS;

                    let key = page.keys.encode(place, &keys.row(row)[own.clone()], scaled, rounded);
                    let lines = page.keys.numbers_mut::<E>().as_chunks_mut::<PAGE_TOKENS>().0;
                    lines.iter_mut().zip(key).for_each(|(line, &number)| line[place] = number);

                    let value =
                        page.values.encode(place, &values.row(row)[own.clone()], scaled, rounded);
                    page.values.numbers_mut()[place * padded_len..][..head_len]
                        .copy_from_slice(value);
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
