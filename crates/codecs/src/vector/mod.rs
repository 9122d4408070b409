//! Decoding into registers, for kernels that compute on a stream as it is.
//!
//! A stream is a run of *groups*, whose values share a scale or a table. The unit of decoding is a
//! *block*: `4 * S::LANES` values, which are four vectors of f32, two of i16 or one of i8. A
//! decoder reads blocks from a [`Frame`], and only it knows where in there anything lies.
//!
//! ```text
//! groups of 128, blocks of 64      groups of 32, blocks of 64
//! |------- group -------|          | group | group |
//! |  block   |  block   |          |     block     |
//! |------- frame -------|          |---- frame ----|
//! ```
//!
//! A frame starts at any group. No codec in the table has groups as small as those on the right, so
//! the tests of the dense products bring one.

mod geometry;
mod range;

use std::convert::Infallible;
use std::marker::PhantomData;

pub use geometry::{Frame, Geometry, MAX_FRAME_BYTES, MAX_FRAME_LEN};
use packmat_simd::{Extras, MAX_LANES, Simd};
pub use range::{Order, add_range, decode_range};

/// The most values in a block, on any target.
pub const MAX_BLOCK: usize = 4 * MAX_LANES;

/// A type that a decoder gives values in.
pub trait Element {
    /// How many fill a 32-bit lane.
    const PER_WORD: usize;

    /// A block of them: `4 / PER_WORD` vectors.
    type Block<S: Simd>: Copy;

    /// The bits of one of those vectors.
    fn vector<S: Simd>(s: S, block: Self::Block<S>, index: usize) -> S::Int;
}

impl Element for f32 {
    const PER_WORD: usize = 1;
    type Block<S: Simd> = [S::F32; 4];

    #[inline(always)]
    fn vector<S: Simd>(s: S, block: [S::F32; 4], index: usize) -> S::Int {
        s.as_int(block[index])
    }
}

impl Element for i16 {
    const PER_WORD: usize = 2;
    type Block<S: Simd> = [S::Int; 2];

    #[inline(always)]
    fn vector<S: Simd>(_: S, block: [S::Int; 2], index: usize) -> S::Int {
        block[index]
    }
}

/// Each has [`Simd::BYTE_BIAS`] added.
impl Element for i8 {
    const PER_WORD: usize = 4;
    type Block<S: Simd> = S::Int;

    #[inline(always)]
    fn vector<S: Simd>(_: S, block: S::Int, _: usize) -> S::Int {
        block
    }
}

/// What a frame's elements stand for, lane by lane: `element * step - shift`.
///
/// If the frame has several groups, each has an equal run of the lanes, and so have its elements.
#[derive(Clone, Copy)]
pub struct Grid<S: Simd> {
    /// The distance between neighbouring integers.
    pub step: S::F32,
    /// Zero, unless the decoder [has one](Decoder::HAS_SHIFT).
    pub shift: S::F32,
}

impl<S: Simd> Grid<S> {
    /// The grid without a shift.
    #[inline(always)]
    pub fn symmetric(s: S, step: S::F32) -> Self {
        Self { step, shift: s.splat(0.0) }
    }
}

/// Room for what a decoder works out about four frames. See [`Decoder::digest`].
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Digest {
    pub(crate) bytes: [u8; 128],
    pub(crate) floats: [f32; 16],
}

impl Default for Digest {
    #[inline(always)]
    fn default() -> Self {
        Self { bytes: [0; _], floats: [0.0; _] }
    }
}

/// One way to read a codec: as floats, or as integers with their [`Grid`].
///
/// Mark every method `#[inline(always)]`.
pub trait Decoder {
    /// What it gives.
    type Element: Element;
    /// What the blocks of a frame share, in registers.
    type Header<S: Simd>: Copy;

    /// False only for [`NoIntegers`].
    const EXISTS: bool = true;
    /// For integers: no magnitude is larger. A product rounds its inputs so that no sum overflows.
    const LARGEST: usize = 1 << (32 / Self::Element::PER_WORD - 1);
    /// Whether [`digest`](Self::digest) does anything.
    const DIGESTS: bool = false;
    /// Whether [`Grid::shift`] can be other than zero.
    const HAS_SHIFT: bool = false;

    /// Reads what the blocks of `frame` share.
    fn header<S: Simd>(s: S, frame: &[u8]) -> Self::Header<S>;

    /// Does the slow part of [`header`](Self::header) for up to four frames, ahead of their turn.
    /// Then no product waits for it, and a wide vector can serve them all at once.
    #[inline(always)]
    fn digest<S: Simd, const N: usize>(_: S, _frames: [&[u8]; N], _to: &mut Digest) {}

    /// [`header`](Self::header) of frame `index` of a digest.
    #[inline(always)]
    fn digested_header<S: Simd>(s: S, frame: &[u8], _: &Digest, _index: usize) -> Self::Header<S> {
        Self::header(s, frame)
    }

    /// Decodes a block in the order that is cheapest. A product arranges its other operand to match.
    fn decode<S: Simd>(
        s: S,
        header: Self::Header<S>,
        frame: &[u8],
        block: usize,
    ) -> <Self::Element as Element>::Block<S>;

    /// Which value of the block [`decode`](Self::decode) gives as element `index`.
    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        index
    }

    /// For floats: the power of two that [`decode`](Self::decode) leaves in them.
    #[inline(always)]
    fn gain<S: Simd>() -> f32 {
        1.0
    }

    /// For integers: what they stand for.
    #[inline(always)]
    fn grid<S: Simd>(s: S, _header: Self::Header<S>, _frame: &[u8]) -> Grid<S> {
        const { assert!(Self::Element::PER_WORD == 1 || !Self::EXISTS, "integers need a grid") };
        Grid::symmetric(s, s.splat(1.0))
    }
}

/// A decoder that can also keep the order of the values.
pub trait InOrder: Decoder {
    /// Decodes a block in order, and without a gain.
    fn decode_in_order<S: Simd>(
        s: S,
        header: Self::Header<S>,
        frame: &[u8],
        block: usize,
    ) -> <Self::Element as Element>::Block<S>;
}

/// A [`Codec`](crate::Codec) as a type. It is its own decoder to f32, which is exact.
pub trait StreamFormat: InOrder<Element = f32> {
    /// The size of its groups.
    const GEOMETRY: Geometry;
    /// The optional instructions that its decoder to f32 gains from.
    const EXTRAS: Extras = Extras::NOTHING;

    /// Its decoder to 16-bit integers, or [`NoIntegers`].
    type Shorts: InOrder<Element = i16>;
    /// Its decoder to 8-bit integers, or [`NoIntegers`].
    type Bytes: InOrder<Element = i8>;

    /// Value `index` of the group at the start of `group`, exactly.
    fn value(group: &[u8], index: usize) -> f32;
}

/// In place of a decoder to integers, for a codec whose values have none in common.
pub struct NoIntegers<E>(PhantomData<E>);

impl<E: Element> Decoder for NoIntegers<E> {
    type Element = E;
    type Header<S: Simd> = Infallible;
    const EXISTS: bool = false;

    fn header<S: Simd>(_: S, _: &[u8]) -> Infallible {
        unreachable!("kernels ask whether a decoder exists")
    }

    fn decode<S: Simd>(_: S, header: Infallible, _: &[u8], _: usize) -> E::Block<S> {
        match header {}
    }
}

impl<E: Element> InOrder for NoIntegers<E> {
    fn decode_in_order<S: Simd>(_: S, header: Infallible, _: &[u8], _: usize) -> E::Block<S> {
        match header {}
    }
}

/// Work that is written once for all codecs. See [`Codec::with_format`](crate::Codec::with_format).
pub trait WithFormat {
    /// What the work returns.
    type Output;

    /// Does the work.
    fn call<F: StreamFormat>(self) -> Self::Output;
}

/// Marks a branch as seldom taken, so that registers are saved for its calls there and not before.
#[cold]
#[inline]
pub fn rarely() {}

/// Two vectors of bf16 as f32: the even and the odd values of the first, then of the second.
#[inline(always)]
pub fn split_bf16<S: Simd>(s: S, [a, b]: [S::Int; 2]) -> [S::F32; 4] {
    let upper = s.splat_u32(0xFFFF_0000);
    [
        s.as_f32(s.shl_u32(a, 16)),
        s.as_f32(s.and(a, upper)),
        s.as_f32(s.shl_u32(b, 16)),
        s.as_f32(s.and(b, upper)),
    ]
}

/// `[f(0), f(1), f(2), f(3)]`, certain to be inlined.
#[inline(always)]
pub fn four<T>(f: impl Fn(usize) -> T) -> [T; 4] {
    [f(0), f(1), f(2), f(3)]
}
