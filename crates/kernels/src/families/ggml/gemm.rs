//! The GEMM, for many terms: a few spans of some rows are unpacked into a panel in the first-level
//! cache, and then multiplied with all their terms.

use std::array::{from_mut, from_ref};
use std::ops::Range;

use packmat_codecs::ggml::{GgmlMatrix, SPAN, SPAN_VECTORS, StoredSpan, Type, Unpack, WithType};
use packmat_codecs::vector::four;
use packmat_simd::{Extras, KernelFor, Simd, Target};

use super::microkernel::Microkernel;
use super::padding::{PaddedRows, in_multiples};
use super::prefetch::NextRows;
use super::scheme::Scheme;
use super::term::{SLOTS, Term};
use super::totals::{Totals, join_planes};
use crate::families::{Epilogue, InputPanel, Plan, Tile};
use crate::ranges::parts;
use crate::scratch::with_scratch;

/// The vectors of rows in a panel. They share each broadcast word of a term.
pub(super) const VECTORS: usize = 4;
/// The spans in a panel: whole blocks of every type.
const PANEL_SPANS: usize = 8;
/// A share of the next rows is asked for before each run of so many terms, which are whole tiles on
/// every target. Longer runs make bursts of requests that stall the core, and shorter ones cost time.
const TERMS_PER_PREFETCH: usize = 6;

pub(super) fn multiply(
    matrix: &GgmlMatrix<'_>,
    plan: &Plan,
    inputs: &[InputPanel],
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    let target = plan.target;
    let height = VECTORS * target.lanes();
    let panel_len = PANEL_SPANS * SPAN_VECTORS * height;
    with_scratch(panel_len + inputs.len() * SLOTS * height, |scratch| {
        let (panel, totals) = scratch.split_at_mut(panel_len);
        in_multiples(matrix, rows, height, |weights| {
            let gemm = Gemm { target, matrix, weights, inputs, panel, totals, epilogue };
            matrix.codec().with_type(gemm).expect("a matrix has a readable type");
        });
    });
}

struct Gemm<'a, 'e> {
    target: Target,
    matrix: &'a GgmlMatrix<'a>,
    weights: PaddedRows<'a>,
    inputs: &'a [InputPanel],
    /// For each span, each vector of rows.
    panel: &'a mut [f32],
    totals: &'a mut [f32],
    epilogue: Epilogue<'e>,
}

impl WithType for Gemm<'_, '_> {
    type Output = ();

    fn call<T: Type>(self) {
        let kernel = const { kernel_for(Scheme::of(&T::LAYOUT)) };
        kernel(self);
    }
}

/// Types with the same scheme share a kernel. This runs at compile time, so a new type cannot lack one.
const fn kernel_for(scheme: Scheme) -> fn(Gemm<'_, '_>) {
    match (scheme.group_words, scheme.has_offsets, scheme.short_words) {
        (4, false, 0) => |gemm| gemm.target.run_for::<Fields<4, false, 0>, _>(gemm),
        (4, false, 4) => |gemm| gemm.target.run_for::<Fields<4, false, 4>, _>(gemm),
        (4, true, 4) => |gemm| gemm.target.run_for::<Fields<4, true, 4>, _>(gemm),
        (8, false, 0) => |gemm| gemm.target.run_for::<Fields<8, false, 0>, _>(gemm),
        (8, false, 8) => |gemm| gemm.target.run_for::<Fields<8, false, 8>, _>(gemm),
        (8, true, 8) => |gemm| gemm.target.run_for::<Fields<8, true, 8>, _>(gemm),
        (8, true, 4) => |gemm| gemm.target.run_for::<Fields<8, true, 4>, _>(gemm),
        _ => panic!("a type has a new scheme, which needs a line here"),
    }
}

/// The fields of a [`Scheme`] that the code differs by.
struct Fields<const GROUP_WORDS: usize, const HAS_OFFSETS: bool, const SHORT_WORDS: usize>;

impl<const GROUP_WORDS: usize, const HAS_OFFSETS: bool, const SHORT_WORDS: usize> Microkernel
    for Fields<GROUP_WORDS, HAS_OFFSETS, SHORT_WORDS>
{
    const SCHEME: Scheme = Scheme {
        group_words: GROUP_WORDS,
        has_offsets: HAS_OFFSETS,
        short_words: SHORT_WORDS,
        adds_in_order: true,
    };
}

impl<K: Microkernel> KernelFor<K> for Gemm<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::BYTE_MATRICES;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        // A dot product of bytes waits for the one before, so it needs eight sums or more.
        if const { S::REGISTERS >= 32 && !S::HAS_BYTE_MATRICES } {
            self.multiply::<S, K, 3>(s);
        } else if const { S::LANES == 1 || S::PAIRS_BYTES && S::LANES < 8 } {
            self.multiply::<S, K, 1>(s);
        } else {
            self.multiply::<S, K, 2>(s);
        }
    }
}

impl Gemm<'_, '_> {
    /// It takes a tile of `TERMS` terms at a time.
    #[inline(always)]
    fn multiply<S: Simd, K: Microkernel, const TERMS: usize>(self, s: S) {
        let Self { target, matrix, weights, inputs, panel, totals, epilogue } = self;
        let spans = matrix.shape()[1] / SPAN;
        let totals: &mut [[S::F32; VECTORS]] = bytemuck::cast_slice_mut(totals).as_chunks_mut().0;
        let totals: &mut [Totals<S, VECTORS>] = totals.as_chunks_mut().0;
        let height = VECTORS * S::LANES;
        // A shift, since a division for each panel shows in a small batch.
        let to_blocks = matrix.layout().spans().ilog2();
        let prefetches_per_span: usize =
            inputs.iter().map(|panel| panel.ggml.slots().div_ceil(TERMS_PER_PREFETCH)).sum();
        let share = (height * matrix.row_bytes()).div_ceil(spans * prefetches_per_span);

        for (rows, bytes) in
            parts(weights.rows, height).zip(weights.bytes.chunks_exact(height * weights.stride))
        {
            for (inputs, totals) in inputs.iter().zip(&mut *totals) {
                totals[..inputs.ggml.slots()].fill([s.splat(0.0); VECTORS]);
            }
            let mut next_rows = NextRows::new(s, bytes, 0, share);
            for spans in parts(0..spans, PANEL_SPANS) {
                let blocks = spans.start >> to_blocks..spans.end >> to_blocks;
                let unpack = Unpack {
                    records: bytes,
                    record_bytes: weights.stride,
                    vectors: VECTORS,
                    blocks,
                };
                unpack.run(target, matrix.codec(), panel).expect("a matrix has a readable type");
                for (inputs, totals) in inputs.iter().zip(&mut *totals) {
                    let stored = panel.chunks_exact(VECTORS * StoredSpan::<S>::LEN);
                    for (terms, stored) in inputs.ggml.of_spans(spans.clone()).zip(stored) {
                        multiply_span::<S, K, TERMS>(s, stored, terms, totals, &mut next_rows);
                    }
                }
            }
            let mut inputs_done = 0;
            for (InputPanel { ggml: terms, .. }, totals) in inputs.iter().zip(&mut *totals) {
                join_planes(s, terms, matrix.scale(), totals);
                let inputs = inputs_done..inputs_done + terms.gains().len();
                inputs_done = inputs.end;
                let sums = bytemuck::cast_slice_mut(totals.as_flattened_mut());
                epilogue(Tile { inputs, rows: rows.clone(), sums, stride: height });
            }
        }
    }
}

#[inline(always)]
fn multiply_span<S: Simd, K: Microkernel, const TERMS: usize>(
    s: S,
    stored: &[f32],
    (terms, outliers): (&[Term], &[Term]),
    totals: &mut Totals<S, VECTORS>,
    next_rows: &mut NextRows<'_, S>,
) {
    let row_vectors = four(
        #[inline(always)]
        |vector| StoredSpan::new(s, &stored[vector * StoredSpan::<S>::LEN..]),
    );
    let (tiles, rest) = terms.as_chunks::<TERMS>();
    let (of_tiles, of_rest) = totals[..terms.len()].as_chunks_mut::<TERMS>();
    let mut until_prefetch = 0;
    for (terms, totals) in tiles.iter().zip(of_tiles) {
        if until_prefetch == 0 {
            next_rows.fetch_share();
            until_prefetch = TERMS_PER_PREFETCH;
        }
        until_prefetch -= TERMS;
        K::multiply(s, &row_vectors, terms, totals);
    }
    if !rest.is_empty() && until_prefetch == 0 {
        next_rows.fetch_share();
    }
    for (term, totals) in rest.iter().zip(of_rest) {
        K::multiply(s, &row_vectors, from_ref(term), from_mut(totals));
    }
    for term in outliers {
        K::multiply_outlier(s, &row_vectors, term, totals);
    }
}
