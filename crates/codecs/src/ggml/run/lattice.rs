//! The indices and the flags of a run of a lattice type.

use packmat_simd::Simd;

use super::gather::{Gather, QUAD, Quads};
use crate::ggml::lattice::{Part, Words};
use crate::ggml::layout::Numbers;
use crate::ggml::{BlockLayout, SPAN, Type};

#[inline(always)]
pub(super) fn words<S: Simd, T: Type>(quads: Quads<'_, S, T>) -> impl Words<S> {
    #[inline(always)]
    move |part: Part, _, bit: usize| {
        let [even, odd] = &const { &sources(&T::LAYOUT) }[part as usize][bit / 32];
        (quads.gather(even, odd), bit % 32)
    }
}

/// For each part and each word of its units, what puts that in the lanes of an even quad and of an odd one.
const fn sources(layout: &BlockLayout) -> [[[Gather; 2]; 2]; 3] {
    let mut sources = [[[Gather::ZEROS; 2]; 2]; 3];
    let Numbers::Lattice(lattice) = layout.numbers else { return sources };
    let mut index = 0;
    while index < 3 * layout.spans() {
        let (part, span) = ([Part::Low, Part::High, Part::Flags][index % 3], index / 3);
        let mut byte = 0;
        while let Some(list) = lattice.list(part)
            && byte < list.unit_bytes
        {
            let from = [list.start, list.start + span * list.unit_bytes + byte];
            let gather = &mut sources[part as usize][byte / 4][span * SPAN / QUAD];
            gather.take(layout, span * SPAN, from, span % 4 * 4 + byte % 4);
            byte += 1;
        }
        index += 1;
    }
    sources
}
