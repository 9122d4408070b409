//! A few terms: each span is multiplied as it is unpacked, and never stored.

use std::ops::Range;

use packmat_codecs::Ggml;
use packmat_codecs::ggml::{Type, WithType, unpack};
use packmat_simd::{Extras, KernelFor, Simd, Strided, Target};

use super::bands::in_whole_bands;
use super::outputs::Outputs;
use super::prefetch::prefetch_share;
use super::scheme::Scheme;
use super::term::SLOTS;
use crate::planes::has_room_to_fuse;

/// With more, storing a span pays: four strips then share each broadcast word of a term.
const MOST_SLOTS: usize = 16;
/// A strip's first span needs its last row, which would otherwise have only just been asked for.
const LEAD_BYTES: usize = 8192;

/// The types that most files have. Each is compiled for every target, so the others do without.
const fn is_common(codec: Ggml) -> bool {
    use Ggml::*;
    matches!(codec, Q4_0 | Q5_0 | Q8_0 | Q4_K | Q5_K | Q6_K | IQ4_NL | IQ4_XS | MXFP4)
}

pub(super) fn takes(target: Target, codec: Ggml, slots: usize) -> bool {
    slots <= MOST_SLOTS && is_common(codec) && has_room_to_fuse(target.lanes(), target.registers())
}

pub(super) fn multiply(mut outputs: Outputs<'_>) {
    let Outputs { target, matrix, .. } = outputs;
    in_whole_bands(&matrix, target.lanes(), |rows, bytes| {
        let work = Fused { outputs: &mut outputs, rows, bytes };
        matrix.codec().with_type(work).expect("a matrix has a readable type");
    });
}

struct Fused<'a, 'o> {
    outputs: &'a mut Outputs<'o>,
    rows: Range<usize>,
    bytes: &'a [u8],
}

impl WithType for Fused<'_, '_> {
    type Output = ();

    fn call<T: Type>(self) {
        if const { is_common(T::GGML) } {
            self.outputs.target.run_for::<T, _>(self);
        }
    }
}

impl<T: Type> KernelFor<T> for Fused<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DotProducts;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        if const { has_room_to_fuse(S::LANES, S::REGISTERS) } {
            self.multiply_strips::<S, T>(s);
        }
    }
}

impl Fused<'_, '_> {
    #[inline(always)]
    fn multiply_strips<S: Simd, T: Type>(self, s: S) {
        let Self { outputs, rows, bytes } = self;
        let scheme = const { Scheme::of(&T::LAYOUT) };
        let row_bytes = outputs.matrix.row_bytes();
        let terms = outputs.lists[0].all();
        let span_bytes = S::LANES * T::LAYOUT.block_bytes / T::LAYOUT.spans();
        let mut totals = [[s.splat(0.0); 1]; SLOTS];
        for (row, strip) in rows.step_by(S::LANES).zip(bytes.chunks_exact(S::LANES * row_bytes)) {
            totals[..MOST_SLOTS].fill([s.splat(0.0)]);
            let mut rest = terms;
            let records = Strided::new(s, strip, row_bytes);
            for block in 0..row_bytes / T::LAYOUT.block_bytes {
                unpack::<S, T>(
                    s,
                    records,
                    block,
                    #[inline(always)]
                    |index, span| {
                        prefetch_share(s, strip, LEAD_BYTES, index, span_bytes);
                        let mut term;
                        loop {
                            (term, rest) = rest.split_first().expect("each span has a last term");
                            scheme.multiply(s, &[span], std::array::from_ref(term), &mut totals);
                            if term.is_last() {
                                break;
                            }
                        }
                    },
                );
            }
            outputs.write(s, 0, row, &totals);
        }
    }
}
