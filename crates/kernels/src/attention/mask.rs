//! Which tokens a query sees.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};
use packmat_tensor::counted;

use super::lines::Lines;
use crate::Error;
use crate::float::FloatType;
use crate::ranges::runs;
use crate::rows::AnyRows;
use crate::small_product::Grid;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mask<'a> {
    pub(super) is_causal: bool,
    pub(super) window: Option<usize>,
    pub(super) is_padding: Option<&'a [bool]>,
    pub(super) additive: Option<AdditiveMask<'a>>,
}

impl<'a> Mask<'a> {
    pub(super) fn check(&self, [queries, heads]: [usize; 2], tokens: usize) -> Result<(), Error> {
        if self.window == Some(0) {
            return Err(Error::Invalid(
                "a window of 0 tokens hides all; use `None` for no window".into(),
            ));
        }
        if queries > tokens && (self.is_causal || self.window.is_some()) {
            return Err(Error::Invalid(format!(
                "the queries of {} cannot belong to the {tokens} that there are; push their keys and values first",
                counted(queries, "token")
            )));
        }
        if let Some(AdditiveMask(rows)) = self.additive
            && rows.shape() != [queries.saturating_mul(heads), tokens]
        {
            Error::check_shape("the mask", [queries, tokens], rows.shape())?;
        }
        Error::check_length("the padding", tokens, self.is_padding.map_or(tokens, <[bool]>::len))
    }

    /// Those of `tokens` that causality and the window show the query at `position`. Both ends rise with
    /// the position.
    pub(super) fn reach(&self, position: usize, tokens: usize) -> Range<usize> {
        let reach = self.window.unwrap_or(usize::MAX);
        let end = position.saturating_add(if self.is_causal { 1 } else { reach }).min(tokens);
        (position + 1).saturating_sub(reach).min(end)..end
    }

    /// The unbroken runs among `tokens` that are no padding.
    #[inline(always)]
    pub(super) fn runs(
        &self,
        tokens: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + Clone + use<'a> {
        // Without padding, no token need be looked at.
        let (whole, searched) = match self.is_padding {
            None => (Some(tokens).filter(|tokens| !tokens.is_empty()), 0..0),
            Some(_) => (None, tokens),
        };
        let is_padding = self.is_padding.unwrap_or_default();
        whole.into_iter().chain(runs(searched, |token| !is_padding[token]))
    }
}

/// What is added to the scores. Minus infinity hides a token.
#[derive(Clone, Copy)]
pub(super) struct AdditiveMask<'a>(pub(super) AnyRows<'a>);

/// What a part of an additive mask's row does. Most rows only hide both ends, and are read just once.
#[derive(Clone, Debug, Default)]
pub(super) struct Extent {
    /// From the first token that it does not hide to the last.
    pub(super) seen: Range<usize>,
    /// Whether it has anything but zeros for those.
    pub(super) has_biases: bool,
}

impl<'a> AdditiveMask<'a> {
    pub(super) fn rows(&self) -> usize {
        self.0.bytes.len()
    }

    pub(super) fn lines(&self) -> Lines<'a> {
        let AnyRows { bytes, float } = self.0;
        Lines {
            number: float.into(),
            bytes: Grid { values: bytes.values(), stride: bytes.stride() },
        }
    }

    /// The extent counts from the first of `tokens`.
    pub(super) fn extent(&self, row: usize, tokens: Range<usize>) -> Extent {
        let bytes = self.0.bytes.row(row);
        let halves = |hidden: u16| extent(&bytemuck::cast_slice(bytes)[tokens.clone()], hidden);
        match self.0.float {
            FloatType::F16 => halves(f16::NEG_INFINITY.to_bits()),
            FloatType::Bf16 => halves(bf16::NEG_INFINITY.to_bits()),
            FloatType::F32 => {
                extent(&bytemuck::cast_slice(bytes)[tokens], f32::NEG_INFINITY.to_bits())
            }
        }
    }
}

fn extent<Bits: Pod + Eq>(row: &[Bits], hidden: Bits) -> Extent {
    // The compiler vectorises a loop only if it has no early exit.
    const CHUNK: usize = 64;
    let are_all = |bits: &[Bits], wanted| bits.iter().fold(true, |all, &own| all & (own == wanted));
    let hides_all = |chunk: &&[Bits]| are_all(chunk, hidden);
    let is_seen = |&token: &usize| row[token] != hidden;

    let hidden_ahead = CHUNK * row.chunks(CHUNK).take_while(hides_all).count();
    let Some(first) = (hidden_ahead..row.len()).find(is_seen) else { return Extent::default() };
    let hidden_behind = CHUNK * row.rchunks(CHUNK).take_while(hides_all).count();
    let last = (first..row.len() - hidden_behind).rfind(is_seen).unwrap_or(first);
    Extent { seen: first..last + 1, has_biases: !are_all(&row[first..=last], Bits::zeroed()) }
}

impl fmt::Debug for AdditiveMask<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.0.shape(), self.0.float)
    }
}
