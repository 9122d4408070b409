//! One sequence's attention, with operands that fit each other.

use std::f32::consts::{LN_2, LOG2_E};
use std::fmt;
use std::ops::Range;

use packmat_simd::Columns;
use packmat_tensor::counted;

use super::cache::PAGE_TOKENS;
use super::slab::Side;
use super::source::{Shape, Source};
use super::{Attention, CacheType, Heads};
use crate::small_product::COLUMN_MULTIPLE;
use crate::{Error, Precision, RowsMut};

/// An [`Attention`] with its operands, for [`Engine::attend`](crate::Engine::attend).
pub struct Job<'a> {
    pub(super) operands: Operands<'a>,
    pub(super) out: Columns<'a, f32>,
}

/// All that a job reads.
pub(super) struct Operands<'a> {
    pub(super) attention: Attention<'a>,
    pub(super) queries: Heads<'a>,
    pub(super) source: Source<'a>,
    /// That of the source.
    pub(super) shape: Shape,
    /// How many heads of queries share one of keys and values.
    pub(super) group: usize,
}

impl<'a> Job<'a> {
    pub(super) fn new(
        attention: Attention<'a>,
        queries: Heads<'a>,
        source: Source<'a>,
        out: RowsMut<'a>,
    ) -> Result<Self, Error> {
        let [query_count, heads, query_len] = queries.shape();
        let shape = source.shape();
        if !heads.is_multiple_of(shape.heads) || query_len != shape.key_len {
            return Err(Error::Invalid(format!(
                "a token has {} of {query_len} as queries, which is no multiple of the keys' {} of {}",
                counted(heads, "head"),
                counted(shape.heads, "head"),
                shape.key_len
            )));
        }
        out.check_shape("the output", [query_count, heads * shape.value_len])?;
        attention.check([query_count, heads], shape.tokens)?;
        let operands = Operands { attention, queries, source, shape, group: heads / shape.heads };
        if let Source::Cache(cache) = source
            && query_count > 0
        {
            cache.check_holds(attention.mask.reach(operands.position(0), shape.tokens).start)?;
        }
        Ok(Self { operands, out: out.into_columns() })
    }
}

impl Operands<'_> {
    pub(super) fn query_count(&self) -> usize {
        self.queries.shape()[0]
    }

    /// The queries belong to the last tokens.
    pub(super) fn position(&self, query: usize) -> usize {
        self.shape.tokens.saturating_sub(self.query_count()) + query
    }

    /// Whether a few queries may be multiplied as 16-bit integers.
    pub(super) fn streams_in_shorts(&self) -> bool {
        self.attention.precision == Precision::Int8
            && matches!(self.source, Source::Cache(cache) if cache.kind() == CacheType::I8)
    }

    /// Those that exist in the page from token `first` on.
    pub(super) fn tokens_of_page(&self, first: usize) -> Range<usize> {
        first..self.shape.tokens.min(first + PAGE_TOKENS)
    }

    /// The length of a row of keys and queries, or of values and results, in scratch memory.
    pub(super) fn padded_len(&self, side: Side) -> usize {
        self.shape.len(side).next_multiple_of(COLUMN_MULTIPLE)
    }

    pub(super) fn padded_key_len(&self) -> usize {
        self.padded_len(Side::Keys)
    }

    pub(super) fn padded_value_len(&self) -> usize {
        self.padded_len(Side::Values)
    }

    /// What queries are multiplied by, so that their scores count in powers of two, or else in soft caps.
    pub(super) fn query_factor(&self) -> f32 {
        let scale = self.attention.scale.unwrap_or((self.shape.key_len as f32).sqrt().recip());
        self.attention.soft_cap.map_or(scale * LOG2_E, |cap| scale / cap)
    }

    /// What a score of 1 is, as the exponent of e.
    pub(super) fn score_unit(&self) -> f32 {
        self.attention.soft_cap.unwrap_or(LN_2)
    }
}

impl fmt::Debug for Job<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Operands { queries, source, .. } = &self.operands;
        write!(f, "Job({queries:?}, {source:?})")
    }
}
