//! Looking NUQ's indices up as f32.
//!
//! A vector of 16 lanes holds all the centres, and one permutation looks them up. Narrower targets
//! look up the low and the high byte of each, and zip the two.

use packmat_simd::Simd;

use super::{CENTRES, Nuq, block_bytes, codes, indices_in_order, nibble_position};
use crate::sfp::{self, SHRUNK_BY};
use crate::vector::{Decoder, InOrder, four, split_bf16};

/// A group's centres in both forms. A target uses one, and the compiler drops the other.
#[derive(Clone, Copy)]
pub(crate) struct Centres<S: Simd> {
    pub(super) lanes: S::Int,
    pub(super) planes: [S::Table; 2],
}

impl<S: Simd> Centres<S> {
    pub(super) const IN_LANES: bool = S::LANES == CENTRES;

    #[inline(always)]
    pub(super) fn zip_planes(self, s: S, indices: S::Int) -> [S::Int; 2] {
        s.zip_u8(s.lookup(self.planes[0], indices), s.lookup(self.planes[1], indices))
    }
}

impl Decoder for Nuq {
    type Element = f32;
    type Header<S: Simd> = Centres<S>;

    #[inline(always)]
    fn header<S: Simd>(s: S, group: &[u8]) -> Centres<S> {
        Centres {
            lanes: s.as_int(s.mul(sfp::load_shrunk(s, group), s.splat(SHRUNK_BY))),
            planes: s.map_table(
                codes(group),
                #[inline(always)]
                |bytes| sfp::to_bf16_planes(s, bytes),
            ),
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, centres: Centres<S>, group: &[u8], block: usize) -> [S::F32; 4] {
        let bytes = block_bytes::<S>(group, block);
        if !Centres::<S>::IN_LANES {
            return split_bf16(s, centres.zip_planes(s, s.load_nibbles(bytes)));
        }
        let quads = s.load_u16_as_u32(bytes);
        four(
            #[inline(always)]
            |i| s.permute(s.as_f32(centres.lanes), s.shr_u32(quads, 4 * i as u8)),
        )
    }

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        if Centres::<S>::IN_LANES {
            return index % S::LANES * 4 + index / S::LANES;
        }
        nibble_position::<S>(S::zipped_position(index))
    }
}

impl InOrder for Nuq {
    #[inline(always)]
    fn decode_in_order<S: Simd>(
        s: S,
        centres: Centres<S>,
        group: &[u8],
        block: usize,
    ) -> [S::F32; 4] {
        split_bf16(s, centres.zip_planes(s, s.deal_u8(indices_in_order(s, group, block))))
    }
}
