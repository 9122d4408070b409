//! The GEMV's microkernel: one frame of each of `R` rows, times `M` inputs.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use packmat_codecs::vector::{Decoder, Digest, Element, Frame, StreamFormat};
use packmat_simd::{Simd, unroll};

use super::corrections::{Correction, own_lanes};
use crate::families::stream::arithmetic::Arithmetic;

/// What some rows have added up so far, lane by lane.
pub(super) struct Totals<S: Simd, const R: usize, const M: usize> {
    /// For each input and row, without the input's steps.
    products: [[S::F32; R]; M],
    /// For each vector of [`Correction::NegatedSums`] and each row, what the shifts add.
    shifts: [[S::F32; R]; M],
    /// For each row, the products of every other vector. See [`Frames::TAKES_TWO_CHAINS`].
    second_chain: [S::F32; R],
}

impl<S: Simd, const R: usize, const M: usize> Totals<S, R, M> {
    #[inline(always)]
    pub(super) fn new(s: S) -> Self {
        let zeros = [s.splat(0.0); R];
        Self { products: [zeros; M], shifts: [zeros; M], second_chain: zeros }
    }

    /// For floats: vectors whose lanes add up to the results.
    #[inline(always)]
    pub(super) fn of_floats(self, s: S) -> [[S::F32; R]; M] {
        let mut results = self.products;
        if M == 1 {
            for r in 0..R {
                results[0][r] = s.add(results[0][r], self.second_chain[r]);
            }
        }
        results
    }

    /// For integers: vectors whose lanes add up to the results. `steps` has a vector for each input.
    #[inline(always)]
    pub(super) fn on_steps(self, s: S, steps: &[f32], correction: Correction) -> [[S::F32; R]; M] {
        let steps = &steps[..M * S::LANES];
        let mut results = self.products;
        for m in 0..M {
            for r in 0..R {
                results[m][r] = s.mul(results[m][r], s.load(&steps[m * S::LANES..]));
                if correction == Correction::NegatedSums {
                    let shifts = self.shifts[m / S::LANES][r];
                    results[m][r] = s.mul_add(shifts, own_lanes(s, m, M), results[m][r]);
                }
            }
        }
        results
    }
}

/// A frame of each row, and the inputs that meet it. For those, see
/// [`PassInputs`](super::inputs::PassInputs).
pub(super) struct Frames<'a, S, A, F, const R: usize, const M: usize> {
    pub(super) s: S,
    pub(super) rows: [&'a [u8]; R],
    pub(super) digest: &'a Digest,
    /// The first row's index in the digest.
    pub(super) first: usize,
    /// The blocks that belong to the rows. The range may go past the frame.
    pub(super) wanted: Range<usize>,
    pub(super) words: &'a [f32],
    pub(super) corrections: &'a [f32],
    pub(super) types: PhantomData<(A, F)>,
}

type Header<S, A, F> = <<A as Arithmetic>::Decoder<F> as Decoder>::Header<S>;

impl<S: Simd, A: Arithmetic, F: StreamFormat, const R: usize, const M: usize>
    Frames<'_, S, A, F, R, M>
{
    const FRAME: Frame = F::GEOMETRY.frame(S::LANES);
    /// The words of one block of all the inputs.
    pub(super) const BLOCK_WORDS: usize = M * A::VECTORS * S::LANES;
    /// Whether the unwanted blocks are multiplied too, by zeros. For a few vectors of integers that
    /// need no decoding, it costs less than branches do.
    const TAKES_ALL_BLOCKS: bool = Self::FRAME.blocks == 1
        || A::ROUNDS && !A::Decoder::<F>::DIGESTS && Self::FRAME.blocks * A::VECTORS <= 4;
    /// Whether the rows go two at a time, which leaves more registers to the totals.
    const TAKES_PAIRS_OF_ROWS: bool = if A::ROUNDS {
        // Integer sums need registers of their own. Where there are many, only branch-free code gains.
        R * M > S::REGISTERS / 4 && (S::REGISTERS < 32 || Self::TAKES_ALL_BLOCKS)
    } else {
        // So do the headers of the rows' groups.
        F::GEOMETRY.group_len() > 1 && S::REGISTERS < 32
    };
    /// Whether the rows go one at a time, and load the inputs anew. Where a product of integers takes
    /// several instructions, there is time for that, and no register to spare. SSE would need another
    /// instruction for each load.
    const TAKES_SINGLE_ROWS: bool = A::ROUNDS && M > 1 && S::PAIRS_BYTES && S::LANES == 8;
    /// With a single sum for each row, a multiply-add of floats would wait for the one before.
    const TAKES_TWO_CHAINS: bool = !A::ROUNDS && M == 1;
    /// Rows that are decoded together meet each vector of inputs at once. Where registers are so
    /// short that a tile is halved, that saves keeping the inputs for the next row.
    const DECODED_TOGETHER: usize = if R == 2 { 2 } else { 1 };

    #[inline(always)]
    pub(super) fn add_to(&self, totals: &mut Totals<S, R, M>) {
        if const { Self::TAKES_SINGLE_ROWS } {
            unroll!(for r in 0..R {
                self.add_rows::<1>(r, totals);
                // Or the compiler keeps the inputs for the next row, and has to spill them.
                compiler_fence(Ordering::SeqCst);
            });
        } else if const { Self::TAKES_PAIRS_OF_ROWS && R == 4 } {
            self.add_rows::<2>(0, totals);
            self.add_rows::<2>(2, totals);
        } else {
            self.add_rows::<R>(0, totals);
        }
    }

    #[inline(always)]
    fn add_rows<const N: usize>(&self, first: usize, totals: &mut Totals<S, R, M>) {
        if const { A::ROUNDS } {
            self.add_integers::<N>(first, totals);
        } else if const { Self::TAKES_TWO_CHAINS } {
            self.add_floats::<N, 2>(first, [&mut totals.products[0], &mut totals.second_chain]);
        } else {
            self.add_floats::<N, M>(first, totals.products.each_mut());
        }
    }

    /// Adds the products of `N` rows from `first` on to their places in `chains`.
    #[inline(always)]
    fn add_floats<const N: usize, const K: usize>(
        &self,
        first: usize,
        chains: [&mut [S::F32; R]; K],
    ) {
        let s = self.s;
        let mut sums = [[s.splat_u32(0); N]; K];
        for k in 0..K {
            for n in 0..N {
                sums[k][n] = s.as_int(chains[k][first + n]);
            }
        }
        self.add_blocks(first, &mut sums);
        for k in 0..K {
            for n in 0..N {
                chains[k][first + n] = s.as_f32(sums[k][n]);
            }
        }
    }

    /// Adds up the products of `N` rows from `first` on, and puts the sums on their grids.
    #[inline(always)]
    fn add_integers<const N: usize>(&self, first: usize, totals: &mut Totals<S, R, M>) {
        let s = self.s;
        let correction = Correction::of::<S, A, F>();
        let mut sums = [[s.splat_u32(0); N]; M];
        if correction == Correction::Start {
            for m in 0..M {
                sums[m] = [s.load_int(&self.corrections[m * S::LANES..]); N];
            }
        }
        self.add_blocks(first, &mut sums);
        for n in 0..N {
            let r = first + n;
            let grid = A::Decoder::<F>::grid(s, self.header(r), self.rows[r]);
            for m in 0..M {
                let sum = s.i32_to_f32(sums[m][n]);
                totals.products[m][r] = s.mul_add(sum, grid.step, totals.products[m][r]);
            }
            if correction == Correction::NegatedSums {
                let shift = match A::bias::<S>() {
                    0 => grid.shift,
                    bias => s.mul_add(s.splat(bias.into()), grid.step, grid.shift),
                };
                for v in 0..M.div_ceil(S::LANES) {
                    let negated = s.load(&self.corrections[v * S::LANES..]);
                    totals.shifts[v][r] = s.mul_add(negated, shift, totals.shifts[v][r]);
                }
            }
        }
    }

    /// Adds the products of `N` rows from `first` on to `sums`, which has `K` chains: one for each
    /// input, or several that a single input takes in turn.
    #[inline(always)]
    fn add_blocks<const N: usize, const K: usize>(
        &self,
        first: usize,
        sums: &mut [[S::Int; N]; K],
    ) {
        let mut headers = [self.header(first); N];
        for n in 0..N {
            headers[n] = self.header(first + n);
        }
        if const { Self::FRAME.blocks > 4 } {
            for block in self.wanted.start..self.wanted.end.min(Self::FRAME.blocks) {
                self.add_block(first, headers, block, sums);
            }
        } else {
            // A loop of a fixed length is unrolled.
            for block in 0..Self::FRAME.blocks {
                if Self::TAKES_ALL_BLOCKS || self.wanted.contains(&block) {
                    self.add_block(first, headers, block, sums);
                }
            }
        }
    }

    #[inline(always)]
    fn add_block<const N: usize, const K: usize>(
        &self,
        first: usize,
        headers: [Header<S, A, F>; N],
        block: usize,
        sums: &mut [[S::Int; N]; K],
    ) {
        let s = self.s;
        let words = &self.words[block * Self::BLOCK_WORDS..][..Self::BLOCK_WORDS];
        unroll!(for n in 0..N {
            if n % Self::DECODED_TOGETHER == 0 {
                let mut decoded =
                    [A::Decoder::<F>::decode(s, headers[n], self.rows[first + n], block); 2];
                if const { Self::DECODED_TOGETHER == 2 } {
                    let header = headers[n + 1];
                    let row = self.rows[first + n + 1];
                    decoded[1] = A::Decoder::<F>::decode(s, header, row, block);
                }
                for v in 0..A::VECTORS {
                    for m in 0..M {
                        let inputs = s.load_int(&words[(m * A::VECTORS + v) * S::LANES..]);
                        for i in 0..Self::DECODED_TOGETHER {
                            let weights = A::Element::vector(s, decoded[i], v);
                            let sum = &mut sums[(v * M + m) % K][n + i];
                            *sum = A::mul_add(s, weights, inputs, *sum);
                            if const { Self::TAKES_SINGLE_ROWS } {
                                *sum = s.opaque(*sum);
                            }
                        }
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn header(&self, r: usize) -> Header<S, A, F> {
        A::Decoder::<F>::digested_header(self.s, self.rows[r], self.digest, self.first + r)
    }
}
