//! The GEMV, for a few terms: each span is multiplied as it is unpacked, and never stored.

use std::array::{from_mut, from_ref};
use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::Ggml;
use packmat_codecs::ggml::{GgmlMatrix, Type, WithType, unpack};
use packmat_simd::{Extras, KernelFor, Simd, Strided, Target};

use super::microkernel::Microkernel;
use super::padding::{PaddedRows, in_multiples};
use super::prefetch::NextRows;
use super::scheme::Scheme;
use super::term::SLOTS;
use super::terms::Terms;
use super::totals::join_planes;
use crate::families::planes::has_room_for_gemv;
use crate::families::tile::in_wide_tiles;
use crate::families::{Epilogue, Plan, Tile};

/// With more, storing a span pays: four vectors of rows then share each broadcast word of a term.
const MOST_SLOTS: usize = 16;
/// The first span needs the vector's last row, which would otherwise have only just been asked for.
const LEAD_BYTES: usize = 8192;

/// Whether the type has a kernel for small batches. Each is compiled for every target, so only the types
/// that most files have get one.
pub const fn has_gemv(codec: Ggml) -> bool {
    use Ggml::*;
    matches!(codec, Q4_0 | Q5_0 | Q8_0 | Q4_K | Q5_K | Q6_K | IQ4_NL | IQ4_XS | MXFP4)
}

pub(super) fn takes(target: Target, codec: Ggml, slots: usize) -> bool {
    use Ggml::*;
    // AVX2 cannot broadcast a word as it multiplies, so a GEMM pays sooner. The longer a type takes to
    // unpack, the more it gains from doing that between the products.
    let most_slots = match codec {
        _ if target.lanes() != 8 || !target.pairs_bytes() => MOST_SLOTS,
        Q6_K => 12,
        Q5_K => 8,
        _ => 5,
    };
    slots <= most_slots && has_gemv(codec) && has_room_for_gemv(target.lanes(), target.registers())
}

pub(super) fn multiply(
    matrix: &GgmlMatrix<'_>,
    plan: &Plan,
    terms: &Terms,
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    in_wide_tiles(plan, rows, epilogue, &mut |tile| {
        in_multiples(matrix, tile.rows.clone(), plan.target.lanes(), |weights| {
            let gemv = Gemv { target: plan.target, matrix, weights, terms, tile };
            matrix.codec().with_type(gemv).expect("a matrix has a readable type");
        });
    });
}

struct OfType<T>(PhantomData<T>);

impl<T: Type> Microkernel for OfType<T> {
    const SCHEME: Scheme = Scheme::of(&T::LAYOUT);
}

struct Gemv<'a, 't> {
    target: Target,
    matrix: &'a GgmlMatrix<'a>,
    weights: PaddedRows<'a>,
    terms: &'a Terms,
    tile: &'a mut Tile<'t>,
}

impl WithType for Gemv<'_, '_> {
    type Output = ();

    fn call<T: Type>(self) {
        if const { has_gemv(T::GGML) } {
            self.target.run_for::<T, _>(self);
        }
    }
}

impl<T: Type> KernelFor<T> for Gemv<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        if const { has_room_for_gemv(S::LANES, S::REGISTERS) } {
            self.multiply::<S, T>(s);
        }
    }
}

impl Gemv<'_, '_> {
    #[inline(always)]
    fn multiply<S: Simd, T: Type>(self, s: S) {
        let Self { matrix, weights: PaddedRows { rows, bytes, stride }, terms, tile, .. } = self;
        let blocks = matrix.shape()[1] / T::LAYOUT.block_len;
        let span_bytes = S::LANES * T::LAYOUT.block_bytes / T::LAYOUT.spans();
        let mut totals = [[s.splat(0.0); 1]; SLOTS];
        for (row, vector) in rows.step_by(S::LANES).zip(bytes.chunks_exact(S::LANES * stride)) {
            totals[..MOST_SLOTS].fill([s.splat(0.0)]);
            let mut rest = terms.all();
            let records = Strided::new(s, vector, stride);
            let mut next_rows = NextRows::new(s, vector, LEAD_BYTES, span_bytes);
            for block in records.parts(T::LAYOUT.block_bytes, 0..blocks) {
                unpack::<S, T>(
                    s,
                    block,
                    #[inline(always)]
                    |span| {
                        next_rows.fetch_fixed_share();
                        let mut term;
                        loop {
                            (term, rest) = rest.split_first().expect("each span has a last term");
                            let totals = from_mut(&mut totals[term.slot()]);
                            OfType::<T>::multiply(s, &[span], from_ref(term), totals);
                            if term.is_last() {
                                break;
                            }
                        }
                    },
                );
            }
            join_planes(s, terms, matrix.scale(), &mut totals);
            for (input, [sums]) in tile.inputs.clone().zip(&totals) {
                s.store(*sums, &mut tile.sums[input * tile.stride + row - tile.rows.start..]);
            }
        }
    }
}
