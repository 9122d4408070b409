//! Walking along a row of blocks.

/// The kept blocks of one row of blocks, and the inputs that their columns choose from.
pub(super) struct BlockRow<'a, B, I> {
    pub(super) blocks: &'a [B],
    pub(super) columns: &'a [u32],
    pub(super) inputs: &'a [I],
}

impl<'a, B, I> BlockRow<'a, B, I> {
    /// Shows `f` two blocks at a time with their inputs, and returns the odd one out.
    #[inline(always)]
    pub(super) fn for_each_pair(
        self,
        mut f: impl FnMut(&[B; 2], [&I; 2]),
    ) -> Option<(&'a B, &'a I)> {
        let Self { blocks, columns, inputs } = self;
        let (fours, mut blocks) = blocks.as_chunks::<4>();
        let (places, mut columns) = columns[..self.blocks.len()].as_chunks::<4>();
        for i in 0..fours.len() {
            let pairs = fours[i].as_chunks().0;
            let at = &places[i];
            f(&pairs[0], [&inputs[at[0] as usize], &inputs[at[1] as usize]]);
            f(&pairs[1], [&inputs[at[2] as usize], &inputs[at[3] as usize]]);
        }
        if let Some((pair, rest)) = blocks.split_first_chunk() {
            f(pair, [&inputs[columns[0] as usize], &inputs[columns[1] as usize]]);
            (blocks, columns) = (rest, &columns[2..]);
        }
        Some((blocks.first()?, &inputs[columns[0] as usize]))
    }
}
