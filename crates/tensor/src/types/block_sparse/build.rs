//! Choosing which blocks of a dense matrix to keep.

use super::{Block, BlockSparse, Density};
use crate::types::storage::share;
use crate::{Buffer, DType, Error, Matrix, Shape, Target, counted};

/// Fills a slice with the dense values from some index on.
type Read<'a> = &'a dyn Fn(usize, &mut [f32]) -> Result<(), Error>;

impl BlockSparse {
    /// Keeps the weights under a `true` in `mask`, even zeros, as `dtype`. The others may hold
    /// anything, and become zeros where they share a block with a kept one.
    ///
    /// # Errors
    ///
    /// It fails unless the mask has an item for each weight, or as [`convert`](Self::convert) does.
    pub fn from_mask(
        weights: Matrix<'_>,
        mask: &[bool],
        block: Block,
        dtype: DType,
    ) -> Result<Self, Error> {
        let shape = Shape::new([weights.rows(), weights.cols()])?;
        if mask.len() != shape.count() {
            return Err(Error::invalid(format!(
                "a mask of {} does not fit the shape {shape}",
                counted(mask.len(), "value")
            )));
        }
        let read = |start, out: &mut [f32]| {
            read_row(weights, start, out)?;
            out.iter_mut()
                .zip(&mask[start..])
                .for_each(|(weight, &kept)| *weight = if kept { *weight } else { 0.0 });
            Ok(())
        };
        let cols = weights.cols();
        let side = block.side();
        DenseRows { shape, block, read: &read }.build(dtype, |[row, col], _| {
            let mut rows = mask[row * cols..].chunks(cols).take(side);
            rows.any(|mask| mask[col..].iter().take(side).any(|&kept| kept))
        })
    }

    /// Keeps the blocks that are not all zero, as `dtype`.
    ///
    /// # Errors
    ///
    /// It fails as [`convert`](Self::convert) does.
    pub fn from_nonzeros(weights: Matrix<'_>, block: Block, dtype: DType) -> Result<Self, Error> {
        let shape = Shape::new([weights.rows(), weights.cols()])?;
        Self::nonzero_rows(shape, &|start, out| read_row(weights, start, out), block, dtype)
    }

    pub(crate) fn nonzero_rows(
        shape: Shape,
        read: Read<'_>,
        block: Block,
        dtype: DType,
    ) -> Result<Self, Error> {
        let dense = DenseRows { shape, block, read };
        dense.build(dtype, |_, values| values.iter().any(|&weight| weight != 0.0))
    }

    /// Keeps the blocks with the largest sums of squares, as `dtype`. Of equal ones, the first win.
    ///
    /// # Errors
    ///
    /// It fails as [`convert`](Self::convert) does.
    pub fn prune(
        weights: Matrix<'_>,
        density: Density,
        block: Block,
        dtype: DType,
    ) -> Result<Self, Error> {
        let shape = Shape::new([weights.rows(), weights.cols()])?;
        Self::prune_rows(shape, &|start, out| read_row(weights, start, out), density, block, dtype)
    }

    pub(crate) fn prune_rows(
        shape: Shape,
        read: Read<'_>,
        density: Density,
        block: Block,
        dtype: DType,
    ) -> Result<Self, Error> {
        let dense = DenseRows { shape, block, read };
        // As integers, norms keep their order and NaN is the greatest, so it is never dropped unseen.
        let norm = |values: &[f32]| {
            (values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32)
                .abs()
                .to_bits()
        };
        // The smallest norm to keep is found 16 bits at a time, so memory does not grow with the matrix.
        let [rows, cols] = dense.shape.rows_and_cols().map(|len| len.div_ceil(block.side()));
        let mut wanted = ((rows * cols) as f64 * density.0).round() as usize;
        let mut least = 0u32;
        for shift in [16, 0] {
            let mut counts = vec![0; 1 << 16];
            dense.for_each_block(|_, values| {
                if let Some(count) =
                    counts.get_mut((norm(values).wrapping_sub(least) >> shift) as usize)
                {
                    *count += 1;
                }
                Ok(())
            })?;
            let mut digit = counts.len() - 1;
            while digit > 0 && counts[digit] < wanted {
                wanted -= counts[digit];
                digit -= 1;
            }
            least += (digit as u32) << shift;
        }
        dense.build(dtype, |_, values| {
            let tie = norm(values) == least && wanted > 0;
            wanted -= usize::from(tie);
            tie || norm(values) > least
        })
    }

    /// The same blocks and bias, with the weights as `dtype`.
    ///
    /// # Errors
    ///
    /// It fails unless `dtype` is f32, bf16 or fixed16 and can hold the kept weights. Fixed point
    /// clips what is finite.
    pub fn convert(&self, dtype: DType) -> Result<Self, Error> {
        Self::check_kind(&self.shape, dtype)?;
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let block = self.block;
        let stored = self.weights();
        let columns = self.columns();
        let mut weights = Vec::new();
        for (row, ends) in self.row_starts().windows(2).enumerate() {
            for kept in ends[0] as usize..ends[1] as usize {
                let value =
                    |index| stored.value(kept * block.len() + block.position(self.dtype, index));
                let corner = (row * self.cols() + columns[kept] as usize) * block.side();
                push_block(&mut weights, block, dtype, value, corner, self.cols())?;
            }
        }
        Ok(Self { dtype, weights: Buffer::copy_of(&weights)?.into(), ..self.clone() })
    }

    pub(crate) fn holds(dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::Bf16 | DType::Fixed16(_))
    }

    pub(super) fn check_kind(shape: &Shape, dtype: DType) -> Result<(), Error> {
        if !Self::holds(dtype) {
            return Err(Error::unsupported(format!(
                "block-sparse weights are f32, bf16 or fixed16:E, not {dtype}"
            )));
        }
        let [rows, cols] = shape.rows_and_cols();
        Error::check_limit(
            "the side of a block-sparse matrix",
            rows.max(cols) as u64,
            u32::MAX as usize,
        )
    }
}

fn read_row(weights: Matrix<'_>, start: usize, out: &mut [f32]) -> Result<(), Error> {
    Ok(weights.row(start / weights.cols())?.decode(Target::default(), out)?)
}

/// A dense matrix that is read a row at a time.
struct DenseRows<'a> {
    shape: Shape,
    block: Block,
    read: Read<'a>,
}

impl DenseRows<'_> {
    /// Shows `visit` each block's first row and column, and its values padded with zeros.
    fn for_each_block(
        &self,
        mut visit: impl FnMut([usize; 2], &[f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let [rows, cols] = self.shape.rows_and_cols();
        let side = self.block.side();
        if self.shape.count() == 0 {
            return Ok(());
        }
        let padded = cols.next_multiple_of(side);
        let mut band = vec![0.0; side * padded];
        for first in (0..rows).step_by(side) {
            for (row, values) in (first..).zip(band.chunks_mut(padded)) {
                if row < rows {
                    (self.read)(row * cols, &mut values[..cols])?
                } else {
                    values.fill(0.0)
                }
            }
            for col in (0..cols).step_by(side) {
                let mut values = [0.0; 16];
                for (to, row) in values.chunks_mut(side).zip(band.chunks(padded)) {
                    to.copy_from_slice(&row[col..col + side]);
                }
                visit([first, col], &values[..side * side])?;
            }
        }
        Ok(())
    }

    fn build(
        self,
        dtype: DType,
        mut keep: impl FnMut([usize; 2], &[f32]) -> bool,
    ) -> Result<BlockSparse, Error> {
        BlockSparse::check_kind(&self.shape, dtype)?;
        let [rows, cols] = self.shape.rows_and_cols();
        let side = self.block.side();
        let mut row_starts = vec![0u32; rows.div_ceil(side) + 1];
        let mut columns = Vec::new();
        let mut weights = Vec::new();
        self.for_each_block(|[row, col], values| {
            if keep([row, col], values) {
                columns.push((col / side) as u32);
                push_block(
                    &mut weights,
                    self.block,
                    dtype,
                    |index| values[index],
                    row * cols + col,
                    cols,
                )?;
            }
            row_starts[row / side + 1] = columns.len() as u32;
            Error::check_limit("the number of kept blocks", columns.len() as u64, u32::MAX as usize)
        })?;
        let row_starts = share(row_starts);
        let columns = share(columns);
        let weights = Buffer::copy_of(&weights)?.into();
        Ok(BlockSparse {
            shape: self.shape,
            block: self.block,
            dtype,
            row_starts,
            columns,
            weights,
            bias: None,
        })
    }
}

/// Appends a block, given its row-major values. An error counts from `corner` in rows of `cols`.
fn push_block(
    weights: &mut Vec<u8>,
    block: Block,
    dtype: DType,
    value: impl Fn(usize) -> f32,
    corner: usize,
    cols: usize,
) -> Result<(), Error> {
    let start = weights.len();
    let size = dtype.size_of(1);
    let side = block.side();
    weights.resize(start + size * block.len(), 0);
    for index in 0..block.len() {
        let to = &mut weights[start + size * block.position(dtype, index)..][..size];
        encode(dtype, value(index), to)
            .map_err(|error| error.offset_by(corner + index / side * cols + index % side))?;
    }
    Ok(())
}

fn encode(dtype: DType, value: f32, to: &mut [u8]) -> Result<(), packmat_codecs::Error> {
    match dtype {
        DType::Fixed16(_) if !value.is_finite() => {
            return Err(packmat_codecs::Error::NotFinite { index: 0, value });
        }
        DType::Fixed16(format) => to.copy_from_slice(&format.encode(value).to_le_bytes()),
        DType::Bf16 => packmat_codecs::Codec::Bf16.encode(Target::default(), &[value], 1.0, to)?,
        _ => to.copy_from_slice(&value.to_le_bytes()),
    }
    Ok(())
}
