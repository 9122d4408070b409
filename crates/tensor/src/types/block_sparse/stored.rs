//! A block-sparse matrix as one blob: weights, row starts, columns, and the bias if there is one.

use super::{Block, BlockSparse};
use crate::{Bytes, DType, Error, Shape, counted};

impl BlockSparse {
    /// The weights come first, to start on the blob's cache line.
    pub(crate) fn parts(&self) -> Vec<&[u8]> {
        let padding = &[0; 4][..self.weights.len() % 4];
        vec![
            &self.weights,
            padding,
            &self.row_starts,
            &self.columns,
            self.bias.as_deref().unwrap_or_default(),
        ]
    }

    /// Checks every index, so that kernels can rely on them.
    pub(crate) fn from_blob(
        blob: &Bytes,
        shape: Shape,
        dtype: DType,
        block: Block,
        blocks: u32,
        has_bias: bool,
    ) -> Result<Self, Error> {
        Self::check_kind(&shape, dtype)?;
        let [rows, cols] = shape.rows_and_cols();
        let mut end = 0usize;
        let mut next = |count: usize, size: usize| {
            let start = end.next_multiple_of(4);
            end = start.saturating_add(count.saturating_mul(size));
            blob.slice(start..end).ok_or_else(|| {
                Error::invalid(format!(
                    "its blocks do not fit into {}",
                    counted(blob.len(), "byte")
                ))
            })
        };
        let weights = next(blocks as usize, dtype.size_of(block.len()))?;
        let row_starts = next(rows.div_ceil(block.side()).saturating_add(1), 4)?;
        let columns = next(blocks as usize, 4)?;
        let bias = has_bias.then(|| next(rows, 4)).transpose()?;
        let matrix = Self { shape, block, dtype, row_starts, columns, weights, bias };

        let starts = matrix.row_starts();
        let columns = matrix.columns();
        if end != blob.len()
            || starts.first() != Some(&0)
            || starts.last() != Some(&blocks)
            || !starts.is_sorted()
        {
            return Err(Error::invalid("its row starts are damaged"));
        }
        for (row, pair) in starts.windows(2).enumerate() {
            let columns = &columns[pair[0] as usize..pair[1] as usize];
            let inside =
                columns.last().is_none_or(|&last| (last as usize) < cols.div_ceil(block.side()));
            if !inside || !columns.is_sorted_by(|a, b| a < b) {
                return Err(Error::invalid(format!(
                    "the columns of its block row {row} are damaged"
                )));
            }
        }
        Ok(matrix)
    }
}
