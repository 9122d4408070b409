//! Reading as many blocks at once as a vector has lanes.
//!
//! The blocks are transposed as they are loaded, four bytes at a time. A *word* is then a vector
//! with the same four bytes of every block, and a formula for one block serves them all:
//!
//! ```text
//!             in memory                          in registers
//! block a    a0 a1 a2 a3 …             word 0    a0 b0 c0 d0 …
//! block b    b0 b1 b2 b3 …      →      word 1    a1 b1 c1 d1 …
//! block c    c0 c1 c2 c3 …             word 2    a2 b2 c2 d2 …
//! ```
//!
//! Everything here is inlined for one type, and so the layout is folded into constants.

mod numbers;
mod scales;
mod span;

use numbers::NumberReader;
use packmat_simd::{Extras, KernelFor, Simd, Strided, Target, unroll};
use scales::ScaleReader;
pub use span::{SPAN_VECTORS, SPAN_WORDS, Span, SpanParts, StoredSpan};

use super::conversions::biased_levels;
use super::lattice::{Codes, Words, extras_for, has_codes, in_registers};
use super::layout::BitList;
use super::{Ggml, Type, WithType};
use crate::Error;

const MOST_SPANS: usize = 8;

/// Hands `each` the spans of one block in each lane, in order.
#[inline(always)]
pub fn unpack<S: Simd, T: Type>(s: S, blocks: Strided<'_, S>, mut each: impl FnMut(Span<S>)) {
    if const { has_codes::<S, T>() } {
        return unpack_by_codes::<S, T>(s, blocks, each);
    }
    let mut numbers = NumberReader::<S, T>::new(s, blocks);
    let scales = ScaleReader::<S, T>::new(s, blocks);
    unroll!(for span in 0..MOST_SPANS {
        if span < const { T::LAYOUT.spans() } {
            let mut levels = if const { T::LAYOUT.is_lattice() } {
                in_registers::levels::<S, T>(s, lattice_words(blocks, span))
            } else {
                numbers.read(span)
            };
            for level in &mut levels {
                *level = biased_levels::<S, T>(s, *level);
            }
            let (scales, offsets) = scales.of_span(span);
            each(Span { levels, scales, offsets });
        }
    });
}

/// The loop is not unrolled, since looking up the entries takes many instructions.
#[inline(always)]
fn unpack_by_codes<S: Simd, T: Type>(s: S, blocks: Strided<'_, S>, mut each: impl FnMut(Span<S>)) {
    let scales = ScaleReader::<S, T>::new(s, blocks);
    let read = {
        #[inline(always)]
        |span: usize| (Codes::<S, T>::read(s, lattice_words(blocks, span)), scales.of_span(span).0)
    };
    for (codes, scales) in &[read(0), read(1), read(2), read(3), read(4), read(5), read(6), read(7)]
    {
        each(Span { levels: codes.levels(s), scales: *scales, offsets: [s.splat(0.0); 2] });
    }
}

#[inline(always)]
fn lattice_words<S: Simd>(blocks: Strided<'_, S>, span: usize) -> impl Words<S> {
    #[inline(always)]
    move |_, list: BitList, bit: usize| {
        let bit = 8 * span * list.unit_bytes + bit;
        (blocks.words(list.start + bit / 128 * 16)[bit / 32 % 4], bit % 32)
    }
}

/// Unpacks some blocks into memory, for code that is the same for many types.
pub struct Unpack<'a> {
    /// A record for each lane of each vector.
    pub records: &'a [u8],
    /// The size of a record.
    pub record_bytes: usize,
    /// How many vectors of records there are.
    pub vectors: usize,
    /// Which blocks of each record.
    pub blocks: std::ops::Range<usize>,
}

impl Unpack<'_> {
    /// Fills `out` with a [`StoredSpan`] for each span and vector, the vectors of a span side by side.
    /// It fails for the types that are only listed and copied.
    pub fn run(&self, target: Target, codec: Ggml, out: &mut [f32]) -> Result<(), Error> {
        codec.with_type((target, Unpacking { unpack: self, out }))
    }
}

struct Unpacking<'a> {
    unpack: &'a Unpack<'a>,
    out: &'a mut [f32],
}

impl WithType for (Target, Unpacking<'_>) {
    type Output = ();

    fn call<T: Type>(self) {
        let (target, unpacking) = self;
        target.run_for::<T, _>(unpacking);
    }
}

impl<T: Type> KernelFor<T> for Unpacking<'_> {
    type Output = ();
    const EXTRAS: Extras = extras_for::<T>();

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let Unpack { records, record_bytes, vectors, ref blocks } = *self.unpack;
        for vector in 0..vectors {
            let records =
                Strided::new(s, &records[vector * S::LANES * record_bytes..], record_bytes);
            let mut place = vector * StoredSpan::<S>::LEN;
            for block in records.parts(T::LAYOUT.block_bytes, blocks.clone()) {
                unpack::<S, T>(
                    s,
                    block,
                    #[inline(always)]
                    |span| {
                        span.store::<T>(s, &mut self.out[place..place + StoredSpan::<S>::LEN]);
                        place += vectors * StoredSpan::<S>::LEN;
                    },
                );
            }
        }
    }
}
