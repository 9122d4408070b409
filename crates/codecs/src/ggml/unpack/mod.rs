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
use packmat_simd::{Extras, KernelFor, Simd, Strided, Target, unrolled};
use scales::ScaleReader;
pub use span::{SPAN_VECTORS, SPAN_WORDS, Span, SpanParts, StoredSpan};

use super::layout::{Levels, SPAN};
use super::{Ggml, Type, WithType};
use crate::Error;

const MOST_SPANS: usize = 8;

/// Hands `each` the spans of block `block` of every record in order, with their places in the record.
#[inline(always)]
pub fn unpack<S: Simd, T: Type>(
    s: S,
    records: Strided<'_, S>,
    block: usize,
    mut each: impl FnMut(usize, Span<S>),
) {
    let blocks = records.part(block * T::LAYOUT.block_bytes, T::LAYOUT.block_bytes);
    let mut numbers = NumberReader::<S, T>::new(s, blocks);
    let scales = ScaleReader::<S, T>::new(s, blocks);
    unrolled::<MOST_SPANS>(
        #[inline(always)]
        |span| {
            if span < const { T::LAYOUT.spans() } {
                let mut levels = numbers.read(span);
                for level in &mut levels {
                    *level = biased_levels::<S, T>(s, *level);
                }
                let first = span * SPAN / T::LAYOUT.group_len;
                let last = first + SPAN / T::LAYOUT.group_len - 1;
                let unpacked = Span {
                    levels,
                    scales: [scales.scale(first), scales.scale(last)],
                    offsets: [scales.offset(first), scales.offset(last)],
                };
                each(block * T::LAYOUT.spans() + span, unpacked);
            }
        },
    );
}

#[inline(always)]
fn biased_levels<S: Simd, T: Type>(s: S, numbers: S::Int) -> S::Int {
    match T::LAYOUT.levels {
        Levels::Above(_) => numbers,
        Levels::Signed => s.xor(numbers, s.splat_u8(S::BYTE_BIAS)),
        Levels::Signs => s.add_u8(numbers, numbers),
        Levels::Table(_) => s.lookup(s.table(&const { biased_table::<S, T>() }), numbers),
    }
}

const fn biased_table<S: Simd, T: Type>() -> [u8; 16] {
    let mut biased = [0; 16];
    let Levels::Table(table) = T::LAYOUT.levels else { return biased };
    let mut index = 0;
    while index < table.len() {
        biased[index] = (table[index] as u8).wrapping_add(T::LAYOUT.bias(S::BYTE_BIAS));
        index += 1;
    }
    biased
}

/// Unpacks some blocks into memory, for code that is the same for many types.
pub struct Unpack<'a> {
    /// A record for each lane.
    pub records: &'a [u8],
    /// The size of a record.
    pub record_bytes: usize,
    /// Which blocks of each.
    pub blocks: std::ops::Range<usize>,
    /// Each span goes here in turn, as a [`StoredSpan`].
    pub out: &'a mut [f32],
    /// The distance between two spans in `out`.
    pub out_stride: usize,
}

impl Unpack<'_> {
    /// It fails for the types that are only listed and copied.
    pub fn run(self, target: Target, codec: Ggml) -> Result<(), Error> {
        codec.with_type((target, self))
    }
}

impl WithType for (Target, Unpack<'_>) {
    type Output = ();

    fn call<T: Type>(self) {
        let (target, unpack) = self;
        target.run_for::<T, _>(unpack);
    }
}

impl<T: Type> KernelFor<T> for Unpack<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let Unpack { records, record_bytes, blocks, out, out_stride } = self;
        let records = Strided::new(s, records, record_bytes);
        let first_span = blocks.start * T::LAYOUT.spans();
        for block in blocks {
            unpack::<S, T>(
                s,
                records,
                block,
                #[inline(always)]
                |index, span| span.store::<T>(s, &mut out[(index - first_span) * out_stride..]),
            );
        }
    }
}
