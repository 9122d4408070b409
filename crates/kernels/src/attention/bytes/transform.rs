//! The Hadamard transform of queries and keys.
//!
//! They stand in columns, with a line for each channel. So the transform only adds and subtracts whole lines.

use packmat_simd::Simd;

/// Flipping the signs of these channels first keeps a key that is the same in all from landing in one.
const FLIPPED: u64 = 0x9E37_79B9_7F4A_7C15;
/// Wider transforms spread a channel no further than is of use.
const MOST_WIDTH: usize = 128;

/// How many channels are mixed with each other, among `len` in all, which is a multiple of 32.
pub(super) fn width(len: usize) -> usize {
    (1 << len.trailing_zeros()).min(MOST_WIDTH)
}

/// `centre` has a number for each channel, which is subtracted first, or is empty. Each column then becomes longer by the root of the [`width`].
#[inline(always)]
pub(super) fn transform<S: Simd, const N: usize>(
    s: S,
    from: &[[f32; N]],
    centre: &[f32],
    to: &mut [[f32; N]],
) {
    let groups = from.as_chunks::<8>().0.iter().zip(to.as_chunks_mut::<8>().0);
    for (group, (from, to)) in groups.enumerate() {
        let flipped = FLIPPED.rotate_right(8 * group as u32);
        let signs: [f32; 8] =
            std::array::from_fn(|line| if flipped >> line & 1 == 1 { -1.0 } else { 1.0 });
        let centre: [f32; 8] = centre.as_chunks().0.get(group).copied().unwrap_or_default();
        for column in (0..N).step_by(S::LANES) {
            let mut vectors = [s.splat(0.0); 8];
            for line in 0..8 {
                let [sign, addend] = [signs[line], -signs[line] * centre[line]];
                vectors[line] =
                    s.mul_add(s.load(&from[line][column..]), s.splat(sign), s.splat(addend));
            }
            let vectors = butterflies(s, vectors);
            for line in 0..8 {
                s.store(vectors[line], &mut to[line][column..]);
            }
        }
    }
    match width(to.len()) {
        32 => mix_groups::<S, N, 4>(s, to),
        64 => mix_groups::<S, N, 8>(s, to),
        _ => mix_groups::<S, N, { MOST_WIDTH / 8 }>(s, to),
    }
}

/// Transforms the lines that have the same place in `GROUPS` neighbouring groups of 8.
#[inline(always)]
fn mix_groups<S: Simd, const N: usize, const GROUPS: usize>(s: S, lines: &mut [[f32; N]]) {
    for groups in lines.as_chunks_mut::<8>().0.as_chunks_mut::<GROUPS>().0 {
        for line in 0..8 {
            for column in (0..N).step_by(S::LANES) {
                let mut vectors = [s.splat(0.0); GROUPS];
                for group in 0..GROUPS {
                    vectors[group] = s.load(&groups[group][line][column..]);
                }
                let vectors = butterflies(s, vectors);
                for group in 0..GROUPS {
                    s.store(vectors[group], &mut groups[group][line][column..]);
                }
            }
        }
    }
}

#[inline(always)]
fn butterflies<S: Simd, const N: usize>(s: S, mut vectors: [S::F32; N]) -> [S::F32; N] {
    for _ in 0..N.ilog2() {
        let from = vectors;
        for i in 0..N / 2 {
            vectors[i] = s.add(from[2 * i], from[2 * i + 1]);
            vectors[i + N / 2] = s.sub(from[2 * i], from[2 * i + 1]);
        }
    }
    vectors
}
