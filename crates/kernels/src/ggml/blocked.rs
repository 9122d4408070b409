//! Many terms: a few spans of a band of rows are unpacked into a panel in the first-level cache, and
//! then multiplied with all their terms.

use std::ops::Range;

use packmat_codecs::ggml::{SPAN, SPAN_VECTORS, StoredSpan, Unpack};
use packmat_codecs::vector::four;
use packmat_simd::{Extras, KernelFor, Simd};

use super::bands::in_whole_bands;
use super::outputs::Outputs;
use super::prefetch::prefetch_share;
use super::scheme::{Scheme, Totals};
use super::term::{SLOTS, Term};
use crate::scratch::with_scratch;

/// The vectors of rows in a band. They share each broadcast word of a term.
pub(super) const STRIPS: usize = 4;
/// The spans in a panel: whole blocks of every type.
const PANEL_SPANS: usize = 8;
/// A share of the next band is asked for before each turn of so many terms, which are whole tiles on
/// every target. Longer turns make bursts of requests that stall the core, and shorter ones cost time.
const TERMS_PER_TURN: usize = 6;

pub(super) fn multiply(mut outputs: Outputs<'_>) {
    let Outputs { target, matrix, lists, .. } = outputs;
    let band = STRIPS * target.lanes();
    let panel_len = PANEL_SPANS * SPAN_VECTORS * band;
    with_scratch(panel_len + lists.len() * SLOTS * band, |scratch| {
        let (panel, totals) = scratch.split_at_mut(panel_len);
        in_whole_bands(&matrix, band, |rows, bytes| {
            let work = Blocked { outputs: &mut outputs, rows, bytes, panel, totals };
            work.run(Scheme::of(matrix.layout()));
        });
    });
}

struct Blocked<'a, 'o> {
    outputs: &'a mut Outputs<'o>,
    rows: Range<usize>,
    bytes: &'a [u8],
    /// For each span, each strip.
    panel: &'a mut [f32],
    totals: &'a mut [f32],
}

/// The fields of a [`Scheme`] that the code differs by.
struct Fields<const GROUP_WORDS: usize, const HAS_OFFSETS: bool, const SHORT_WORDS: usize>;

impl<const GROUP_WORDS: usize, const HAS_OFFSETS: bool, const SHORT_WORDS: usize>
    KernelFor<Fields<GROUP_WORDS, HAS_OFFSETS, SHORT_WORDS>> for Blocked<'_, '_>
{
    type Output = ();
    const EXTRAS: Extras = Extras::DotProducts;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let scheme = Scheme {
            group_words: GROUP_WORDS,
            has_offsets: HAS_OFFSETS,
            short_words: SHORT_WORDS,
            adds_in_order: true,
        };
        // A dot product of bytes waits for the one before, so it needs eight sums or more.
        if const { S::REGISTERS >= 32 } {
            self.multiply_bands::<S, 3>(s, scheme);
        } else if const { S::PAIRS_BYTES || S::LANES == 1 } {
            self.multiply_bands::<S, 1>(s, scheme);
        } else {
            self.multiply_bands::<S, 2>(s, scheme);
        }
    }
}

impl Blocked<'_, '_> {
    fn run(self, scheme: Scheme) {
        let target = self.outputs.target;
        match (scheme.group_words, scheme.has_offsets, scheme.short_words) {
            (4, false, 4) => target.run_for::<Fields<4, false, 4>, _>(self),
            (4, true, 4) => target.run_for::<Fields<4, true, 4>, _>(self),
            (8, false, 0) => target.run_for::<Fields<8, false, 0>, _>(self),
            (8, false, 8) => target.run_for::<Fields<8, false, 8>, _>(self),
            (8, true, 8) => target.run_for::<Fields<8, true, 8>, _>(self),
            (8, true, 4) => target.run_for::<Fields<8, true, 4>, _>(self),
            fields => unreachable!("the tests run every type, and none has the scheme {fields:?}"),
        }
    }

    /// It takes a tile of `TERMS` terms at a time.
    #[inline(always)]
    fn multiply_bands<S: Simd, const TERMS: usize>(self, s: S, scheme: Scheme) {
        let Self { outputs, rows, bytes, panel, totals } = self;
        let Outputs { matrix, lists, .. } = *outputs;
        let spans = matrix.shape()[1] / SPAN;
        let totals: &mut [[S::F32; STRIPS]] = bytemuck::cast_slice_mut(totals).as_chunks_mut().0;
        let totals: &mut [Totals<S, STRIPS>] = totals.as_chunks_mut().0;
        let band_bytes = STRIPS * S::LANES * matrix.row_bytes();
        let turns_per_span: usize =
            lists.iter().map(|terms| terms.slots().div_ceil(TERMS_PER_TURN)).sum();
        let share = band_bytes.div_ceil(spans * turns_per_span);

        for (row, band) in rows.step_by(STRIPS * S::LANES).zip(bytes.chunks_exact(band_bytes)) {
            for (terms, totals) in lists.iter().zip(&mut *totals) {
                totals[..terms.slots()].fill([s.splat(0.0); STRIPS]);
            }
            let mut turn = 0;
            for first in (0..spans).step_by(PANEL_SPANS) {
                let spans = first..spans.min(first + PANEL_SPANS);
                fill_panel(outputs, band, spans.clone(), panel);
                for (terms, totals) in lists.iter().zip(&mut *totals) {
                    for (span, stored) in
                        spans.clone().zip(panel.chunks_exact(STRIPS * StoredSpan::<S>::LEN))
                    {
                        multiply_span::<S, TERMS>(
                            s,
                            scheme,
                            stored,
                            terms.of_span(span),
                            totals,
                            #[inline(always)]
                            || {
                                prefetch_share(s, band, 0, turn, share);
                                turn += 1;
                            },
                        );
                    }
                }
            }
            for (list, totals) in totals.iter().enumerate() {
                outputs.write(s, list, row, totals);
            }
        }
    }
}

#[inline(never)]
fn fill_panel(outputs: &Outputs<'_>, band: &[u8], spans: Range<usize>, panel: &mut [f32]) {
    let Outputs { target, matrix, .. } = *outputs;
    let span_len = SPAN_VECTORS * target.lanes();
    let per_block = matrix.layout().spans();
    for (strip, records) in band.chunks_exact(band.len() / STRIPS).enumerate() {
        let unpack = Unpack {
            records,
            record_bytes: matrix.row_bytes(),
            blocks: spans.start / per_block..spans.end / per_block,
            out: &mut panel[strip * span_len..],
            out_stride: STRIPS * span_len,
        };
        unpack.run(target, matrix.codec()).expect("a matrix has a readable type");
    }
}

#[inline(always)]
fn multiply_span<S: Simd, const TERMS: usize>(
    s: S,
    scheme: Scheme,
    stored: &[f32],
    (terms, outliers): (&[Term], &[Term]),
    totals: &mut Totals<S, STRIPS>,
    mut before_turn: impl FnMut(),
) {
    let strips = four(
        #[inline(always)]
        |strip| StoredSpan::new(s, &stored[strip * StoredSpan::<S>::LEN..]),
    );
    for turn in terms.chunks(TERMS_PER_TURN) {
        before_turn();
        let (tiles, rest) = turn.as_chunks::<TERMS>();
        for terms in tiles {
            scheme.multiply(s, &strips, terms, totals);
        }
        for term in rest {
            scheme.multiply(s, &strips, std::array::from_ref(term), totals);
        }
    }
    for term in outliers {
        scheme.multiply_outlier(s, &strips, term, totals);
    }
}
