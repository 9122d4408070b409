//! Finding a wider type for a tensor that its own type would harm.
//!
//! The error of a whole tensor hides such harm, because a few large values dominate it. So a type is
//! tried on some rows, and judged by the error of their ordinary values alone:
//!
//! ```text
//! rows     reads the tensor once, and picks an even sample and the rows with the worst outliers
//! trial    encodes those rows, and compares their errors with what the type usually has
//! ```

mod rows;
mod trial;

use std::fmt;

use rows::PickedRows;
use trial::Trial;

use super::PackOptions;
use super::embedding::may_hold_tokens;
use crate::{BlockSparse, Codec, DType, Entry, Error, Fixed, Ggml, Progress, Store, Trellis};

/// What a type would have done to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Harm {
    /// Its largest values lie outside the type's range.
    OutOfRange,
    /// Its ordinary values would have had several times the type's usual error, because they are
    /// tiny, or because a few others are far larger.
    OrdinaryValuesLost,
    /// It is an embedding with columns that hardly vary, and their variation would have been lost. If
    /// it also gives the logits, that can harm the model more than all other tensors do.
    QuietColumnsLost,
}

impl fmt::Display for Harm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::OutOfRange => "cannot hold the largest values",
            Self::OrdinaryValuesLost => "would lose the ordinary values",
            Self::QuietColumnsLost => "would lose the columns that hardly vary",
        })
    }
}

/// Why a tensor got a wider type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Widened {
    /// The type that it would have had.
    pub from: DType,
    /// What that would have done to it.
    pub harm: Harm,
}

/// A tensor's final type.
#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub(super) dtype: DType,
    pub(super) widened: Option<Widened>,
    /// The tensor's largest magnitude, if it has been read.
    pub(super) largest: Option<f32>,
}

impl Verdict {
    pub(super) fn untried(dtype: DType) -> Self {
        Self { dtype, widened: None, largest: None }
    }

    /// Takes the type that a mix has chosen. In a narrower one, the tensor no longer counts as widened.
    pub(super) fn settle(&mut self, dtype: DType) {
        self.widened = self.widened.filter(|_| bits_per_value(dtype) >= bits_per_value(self.dtype));
        self.dtype = dtype;
    }
}

/// `wanted` if that holds `entry`, and otherwise the smallest type that does.
pub(super) fn smallest_that_holds(
    store: &Store,
    entry: &Entry,
    wanted: DType,
    options: &PackOptions,
    progress: &dyn Progress,
) -> Result<Verdict, Error> {
    let partner = options.partners.get(entry.name()).and_then(|name| store.get(name).ok());
    let together = Vec::from_iter([entry].into_iter().chain(partner));
    let is_insisted = |entry: &&Entry| options.override_for(entry).is_some();
    // bf16 has the range of f32, and gives each value its own exponent.
    let is_harmless = wanted == DType::F32 || wanted == DType::Bf16 && !may_hold_tokens(entry);
    if is_harmless || wanted == entry.dtype || together.iter().any(is_insisted) {
        return Ok(Verdict::untried(wanted));
    }
    let picked = together.iter().map(|entry| PickedRows::of(entry, wanted, progress));
    let Some(picked) = picked.collect::<Result<Option<Vec<_>>, _>>()? else {
        return Ok(Verdict::untried(wanted));
    };
    let harm_of = |dtype: DType| {
        let mut harms = picked.iter().map(|rows| Trial { rows, wanted, dtype }.harm(progress));
        harms.find_map(Result::transpose).transpose()
    };

    let largest = Some(picked[0].largest);
    let Some(harm) = harm_of(wanted)? else {
        return Ok(Verdict { dtype: wanted, widened: None, largest });
    };
    let mut dtype = DType::F32;
    for wider in wider_types(entry, wanted, options) {
        if together.iter().all(|entry| entry.dtype == wider) || harm_of(wider)?.is_none() {
            dtype = wider;
            break;
        }
    }
    Ok(Verdict { dtype, widened: Some(Widened { from: wanted, harm }), largest })
}

/// The types below f32 that may take the place of `wanted`, the smallest first. The trellis codecs and
/// ggml's types are offered only to those who asked for one of them.
fn wider_types(entry: &Entry, wanted: DType, options: &PackOptions) -> Vec<DType> {
    let [_, cols] = entry.shape.rows_and_cols();
    // Of two types of one size, the tensor's own loses nothing.
    let mut types = Vec::from_iter((entry.scale == 1.0).then_some(entry.dtype));
    match wanted {
        DType::Trellis(_) => types.extend(Trellis::ALL.iter().copied().map(DType::Trellis)),
        DType::Ggml(_) => {
            let fitting = Ggml::WRITTEN.iter().filter(|codec| codec.check_cols(cols).is_ok());
            types.extend(fitting.copied().map(DType::Ggml));
        }
        DType::Fixed16(_) => {
            types.extend((0..).map_while(|bits| Fixed::new(bits).ok()).map(DType::Fixed16));
        }
        _ => {}
    }
    types.extend(Codec::ALL.iter().copied().map(DType::from));

    let bits = bits_per_value;
    let suits_layout = |dtype| !options.in_blocks(entry) || BlockSparse::holds(dtype);
    types.retain(|&dtype| {
        let is_between = bits(wanted) <= bits(dtype) && bits(dtype) < bits(DType::F32);
        is_between && dtype != wanted && suits_layout(dtype) && options.allows(dtype)
    });
    types.sort_by(|&a, &b| bits(a).total_cmp(&bits(b)));
    types
}

pub(super) fn bits_per_value(dtype: DType) -> f64 {
    /// Whole groups of every type.
    const VALUES: usize = 256;
    (8 * dtype.size_of(VALUES)) as f64 / VALUES as f64
}
