//! Giving each value the nearest level of its group's grid, for the types without a lattice.

use packmat_simd::{Extras, Kernel, Simd};

use super::groups::{GROUPS, inverse};
use super::header::Header;
use super::ladder::Ladder;
use crate::ggml::layout::BlockLayout;

pub(super) struct RoundEach<'a> {
    pub(super) layout: &'a BlockLayout,
    pub(super) values: &'a [f32],
    /// One for each 16 groups.
    pub(super) headers: &'a [Header],
    pub(super) numbers: &'a mut [u8],
}

impl Kernel for RoundEach<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        /// The shortest group. With a constant length, the compiler vectorises the loops.
        const RUN: usize = 16;
        let Self { layout, values, headers, numbers } = self;
        let ladder = Ladder::of(layout);
        let len = GROUPS * layout.group_len;
        for ((header, values), numbers) in
            headers.iter().zip(values.chunks(len)).zip(numbers.chunks_mut(len))
        {
            let grids = header.grids();
            let runs = values.as_chunks::<RUN>().0.iter().zip(numbers.as_chunks_mut::<RUN>().0);
            for (run, (values, numbers)) in runs.enumerate() {
                let group = (run * RUN) >> layout.group_len.trailing_zeros();
                let (offset, inverse) = (grids.offsets[group], inverse(grids.scales[group]));
                let mut scaled = *values;
                for x in &mut scaled {
                    *x = (*x - offset) * inverse;
                }
                for index in 0..RUN {
                    numbers[index] = ladder.nearest_number(scaled[index]);
                }
            }
        }
    }
}
