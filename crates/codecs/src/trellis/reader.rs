//! Turning a bundle's lines into levels, a vector at a time.
//!
//! Each byte of a vector follows one sequence. Its numbers are a stream of bits, the highest
//! first, that goes on at the same place of the next line:
//!
//! ```text
//! line 0: aaabbbcc    line 1: cdddeeef    line 2: ffggghhh      8 steps of tcq3
//! ```
//!
//! A level is negated if an odd count of the numbers 1, 3, 5, … steps before it are odd. So
//!
//! ```text
//! negated[t] = negated[t − 2] XOR the lowest bit of number[t − 1]
//! ```
//!
//! which is Ungerboeck's code with four states. That lowest bit lies just above number `t` in the
//! stream. So a window of one bit more than the number, XORed with one bit from two steps before,
//! is the index into a table of all levels.

use packmat_simd::{Simd, unroll};

use super::levels::{self, NEGATION};
use super::{GROUP_STEPS, LINE_BYTES, Line, Trellis};

/// Work that is compiled for each width.
pub trait WithBits {
    /// What the work returns.
    type Output;

    /// Does the work.
    fn call<const BITS: usize>(self) -> Self::Output;
}

/// The state of the sequences of as many rows of a bundle as a vector has lanes.
#[derive(Clone, Copy)]
pub struct Reader<S: Simd> {
    /// Whether the even and the odd steps are negated, as far as that is known.
    negated: [S::Int; 2],
}

impl<S: Simd> Reader<S> {
    /// At the start of a bundle.
    #[inline(always)]
    pub fn new(s: S) -> Self {
        Self { negated: [s.splat_u8(0); 2] }
    }

    /// The levels of a group's next step, whose position `step` must be a constant.
    #[inline(always)]
    pub fn read<const BITS: usize>(
        &mut self,
        s: S,
        group: &[Line; BITS],
        vector: usize,
        step: usize,
    ) -> S::Int {
        if const { BITS >= 4 && !S::HAS_LOOKUP128 } {
            self.read_and_negate(s, group, vector, step)
        } else {
            self.read_by_index(s, group, vector, step)
        }
    }

    /// Here, only the bit of `negated` that lies just above a number counts.
    #[inline(always)]
    fn read_by_index<const BITS: usize>(
        &mut self,
        s: S,
        group: &[Line; BITS],
        vector: usize,
        step: usize,
    ) -> S::Int {
        let above = s.splat_u8(1 << BITS);
        let window = bits_through(s, group, vector, step, BITS + usize::from(step > 0));
        // The number before a group's first has been counted by its own group, below.
        let index = match step {
            0 => s.select(above, self.negated[0], window),
            _ => s.xor(window, s.and(self.negated[step % 2], above)),
        };
        self.negated[step % 2] = index;
        if step == GROUP_STEPS - 1 {
            self.negated[0] = s.xor(self.negated[0], s.shl_u32(window, BITS as u8));
        }
        if const { S::HAS_LOOKUP128 } {
            s.lookup64(const { &levels::of(BITS).table() }, index)
        } else {
            s.lookup(s.table(const { &levels::of(BITS).table() }), s.and(index, s.splat_u8(15)))
        }
    }

    /// Where long tables are slow, the table holds only the levels that are not negated. Here, the
    /// bytes of `negated` are 0 or [`NEGATION`].
    #[inline(always)]
    fn read_and_negate<const BITS: usize>(
        &mut self,
        s: S,
        group: &[Line; BITS],
        vector: usize,
        step: usize,
    ) -> S::Int {
        const NEGATION_IF_ODD: [u8; 16] = bytemuck::must_cast([[0, NEGATION]; 8]);
        let number = number_of(s, group, vector, step);
        let next = &mut self.negated[(step + 1) % 2];
        let level = if const { BITS == 4 } {
            *next = s.xor(*next, s.lookup(s.table(&NEGATION_IF_ODD), number));
            s.lookup(s.table(const { &levels::of(BITS).table() }), number)
        } else {
            *next = s.xor(*next, s.lookup_wrapping(s.table(&NEGATION_IF_ODD), number));
            s.lookup32(const { &levels::of(BITS).table() }, number)
        };
        s.xor(level, self.negated[step % 2])
    }
}

/// The number of `step`, with nothing above it.
#[inline(always)]
fn number_of<S: Simd, const BITS: usize>(
    s: S,
    group: &[Line; BITS],
    vector: usize,
    step: usize,
) -> S::Int {
    let ([low, high], in_low) = parts_through(s, group, vector, step);
    let low = s.and(low, s.splat_u8((1 << in_low.min(BITS)) - 1));
    if BITS <= in_low {
        low
    } else {
        s.or(low, s.and(high, s.splat_u8((1 << BITS) - (1 << in_low))))
    }
}

/// The `len` bits that end with the number of `step`, at the bottom of each byte. The bits above
/// them are arbitrary.
#[inline(always)]
fn bits_through<S: Simd, const BITS: usize>(
    s: S,
    group: &[Line; BITS],
    vector: usize,
    step: usize,
    len: usize,
) -> S::Int {
    let ([low, high], in_low) = parts_through(s, group, vector, step);
    if len <= in_low { low } else { s.select(s.splat_u8((1 << in_low) - 1), low, high) }
}

/// The line in which the number of `step` ends and the one before, both shifted so that it ends at
/// the bottom of each byte; and how many bits of each byte the first holds.
#[inline(always)]
fn parts_through<S: Simd, const BITS: usize>(
    s: S,
    group: &[Line; BITS],
    vector: usize,
    step: usize,
) -> ([S::Int; 2], usize) {
    let end = (step + 1) * BITS;
    let line = (end - 1) / 8;
    let in_this_line = end - 8 * line;
    let offset = vector * size_of::<S::Int>() % LINE_BYTES;
    let low = s.shr_u32(s.load_int(&group[line][offset..]), 8 - in_this_line as u8);
    let high = s.shl_u32(s.load_int(&group[line.saturating_sub(1)][offset..]), in_this_line as u8);
    ([low, high], in_this_line)
}

/// Reads on in one vector of a bundle's rows, through the whole groups of `lines`. The levels of each
/// step go to `out[step][vector % VECTORS]`.
#[inline(always)]
pub fn read_steps<S: Simd, const VECTORS: usize>(
    s: S,
    codec: Trellis,
    reader: &mut Reader<S>,
    lines: &[Line],
    vector: usize,
    out: &mut [[S::Int; VECTORS]],
) {
    struct ReadSteps<'a, S: Simd, const VECTORS: usize> {
        s: S,
        reader: Reader<S>,
        lines: &'a [Line],
        vector: usize,
        out: &'a mut [[S::Int; VECTORS]],
    }

    impl<S: Simd, const VECTORS: usize> WithBits for ReadSteps<'_, S, VECTORS> {
        type Output = Reader<S>;

        #[inline(always)]
        fn call<const BITS: usize>(self) -> Reader<S> {
            let Self { s, mut reader, lines, vector, out } = self;
            let groups = lines.as_chunks::<BITS>().0;
            for (group, out) in groups.iter().zip(out.as_chunks_mut::<GROUP_STEPS>().0) {
                unroll!(for step in 0..GROUP_STEPS {
                    out[step][vector % VECTORS] = reader.read(s, group, vector, step);
                });
            }
            reader
        }
    }

    *reader = codec.with_bits(ReadSteps { s, reader: *reader, lines, vector, out });
}
