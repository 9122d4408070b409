//! The GEMV whose lanes are rows. It transposes the weights, after which each further term costs little.

use std::array::{from_mut, from_ref};
use std::marker::PhantomData;

use packmat_codecs::ggml::{Type, WithType, unpack};
use packmat_simd::{Extras, KernelFor, Simd, Strided};

use super::choice::{goes_across_rows, registers_to_go_across};
use super::{Gemv, LEAD_BYTES};
use crate::families::ggml::microkernel::Microkernel;
use crate::families::ggml::padding::PaddedRows;
use crate::families::ggml::prefetch::NextRows;
use crate::families::ggml::scheme::Scheme;
use crate::families::ggml::term::SLOTS;
use crate::families::ggml::totals::join_planes;

/// With more, storing a span pays: four vectors of rows then share each broadcast word of a term.
pub(super) const MOST_SLOTS: usize = 16;

struct OfType<T>(PhantomData<T>);

impl<T: Type> Microkernel for OfType<T> {
    const SCHEME: Scheme = Scheme::of(&T::LAYOUT);
}

pub(super) struct AcrossRows<'a, 't>(pub(super) Gemv<'a, 't>);

impl WithType for AcrossRows<'_, '_> {
    type Output = ();

    fn call<T: Type>(self) {
        if const { registers_to_go_across(T::GGML).is_some() } {
            self.0.target.run_for::<T, _>(self);
        }
    }
}

impl<T: Type> KernelFor<T> for AcrossRows<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        if const { goes_across_rows(T::GGML, S::LANES, S::REGISTERS) } {
            self.multiply::<S, T>(s);
        }
    }
}

impl AcrossRows<'_, '_> {
    #[inline(always)]
    fn multiply<S: Simd, T: Type>(self, s: S) {
        let Gemv { matrix, weights: PaddedRows { rows, bytes, stride }, terms, tile, .. } = self.0;
        let blocks = matrix.shape()[1] / T::LAYOUT.block_len;
        let span_bytes = S::LANES * T::LAYOUT.block_bytes / T::LAYOUT.spans();
        let mut totals = [[s.splat(0.0); 1]; SLOTS];
        for (row, vector) in rows.step_by(S::LANES).zip(bytes.chunks_exact(S::LANES * stride)) {
            totals[..MOST_SLOTS].fill([s.splat(0.0)]);
            let mut rest = terms.all();
            let records = Strided::new(s, vector, stride);
            let mut next_rows = NextRows::side_by_side(s, vector, LEAD_BYTES, span_bytes);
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
