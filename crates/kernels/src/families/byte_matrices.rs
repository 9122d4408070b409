//! The microkernel of all GEMMs on a target that multiplies small matrices of bytes.
//!
//! Each GEMM multiplies some vectors with words that it broadcasts. Such a target takes two vectors and
//! two words of each of two broadcast operands at once, and keeps the sums of those two interleaved.

use packmat_simd::{Simd, unroll};

/// For each of `N` broadcast operands, `V` vectors of sums. `N` is even.
pub(super) type Sums<S, const N: usize, const V: usize> = [[<S as Simd>::Int; V]; N];

/// Whether a tile with so many broadcast operands is multiplied here.
pub(super) const fn takes<S: Simd>(operands: usize) -> bool {
    S::HAS_BYTE_MATRICES && operands.is_multiple_of(2)
}

/// Interleaves the sums for [`add_two_words`], or puts them back in order.
#[inline(always)]
pub(super) fn interleave<S: Simd, const N: usize, const V: usize>(s: S, sums: &mut Sums<S, N, V>) {
    for [first, second] in sums.as_chunks_mut().0 {
        for v in 0..V {
            [first[v], second[v]] = s.interleave_sums([first[v], second[v]]);
        }
    }
}

/// Adds to the sums of each operand `n` the products of both `vectors` with both of `words(n)`.
#[inline(always)]
pub(super) fn add_two_words<S: Simd, const N: usize, const V: usize>(
    s: S,
    vectors: [[S::Int; V]; 2],
    words: impl Fn(usize) -> [u32; 2],
    sums: &mut Sums<S, N, V>,
) {
    unroll!(for n in 0..N {
        if n % 2 == 0 && n + 1 < N {
            let words = [words(n), words(n + 1)];
            for v in 0..V {
                [sums[n][v], sums[n + 1][v]] = s.dot_i8_2x2(
                    [vectors[0][v], vectors[1][v]],
                    words,
                    [sums[n][v], sums[n + 1][v]],
                );
            }
        }
    });
}
