//! Block-sparse products in fixed point.

use std::marker::PhantomData;

use packmat_codecs::{Fixed, FixedInt};
use packmat_simd::{Columns, Extras, Kernel, Simd, Target};
use packmat_tensor::{BlockSparse, BlockWeights};

use super::blocks::Integers;
use super::pass::TILE_ROWS;
use super::{Multiply, cost, interleave_passes, most_inputs, padded_cols};
use crate::scratch::with_scratch;
use crate::{Error, Rows, threads};

/// A fixed16 layer times fixed16 inputs, giving fixed16 or fixed32.
///
/// Each output starts as the bias in the product's format. The products are added in a wrapping
/// i32, the sum is shifted to the output's format with ties rounded up, then comes ReLU, and last
/// it saturates. Every target and thread count gives the same integers.
///
/// ```
/// use packmat_kernels::FixedProduct;
/// use packmat_kernels::tensor::{Block, BlockSparse, DType, Fixed, Matrix};
///
/// let format = Fixed::<i16>::new(3)?; // from -8 to 8
/// let weights = Matrix::new(&[0.5f32; 16][..], 4, 4)?;
/// let layer = BlockSparse::from_nonzeros(weights, Block::FourByFour, DType::Fixed16(format))?;
/// let mut y = [0; 4];
/// FixedProduct::new(&layer, format, format)?.apply(&[format.encode(1.5); 4], &mut y)?;
/// assert_eq!(format.decode(y[0]), 3.0);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FixedProduct<'a, T> {
    layer: &'a BlockSparse,
    weights: &'a [i16],
    /// The bias, plus half of what the shift drops.
    offsets: Vec<i32>,
    shift: u32,
    output: PhantomData<T>,
    relu: bool,
    target: Target,
}

impl<'a, T: FixedInt> FixedProduct<'a, T> {
    /// A product for inputs and outputs in these formats.
    ///
    /// # Errors
    ///
    /// It fails unless the layer is fixed16, and `output` is no finer than the products are.
    pub fn new(layer: &'a BlockSparse, input: Fixed<i16>, output: Fixed<T>) -> Result<Self, Error> {
        let refuse = |message: String| Err(packmat_tensor::Error::unsupported(message).into());
        let BlockWeights::Fixed16(weights, format) = layer.weights() else {
            return refuse(format!("the weights are {}, not fixed16", layer.dtype()));
        };
        let product = format.product(input);
        let Some(shift) = product.mantissa_bits().checked_sub(output.mantissa_bits()) else {
            return refuse(format!(
                "{format} times {input} is {product}, which is coarser than the output {output}"
            ));
        };
        let offset = |row: usize| {
            layer.bias().map_or(0, |bias| product.encode(bias[row])).wrapping_add((1 << shift) >> 1)
        };
        Ok(Self {
            layer,
            weights,
            offsets: (0..layer.rows()).map(offset).collect(),
            shift,
            output: PhantomData,
            relu: false,
            target: Target::default(),
        })
    }

    /// Whether negative results become 0.
    #[must_use]
    pub fn relu(self, relu: bool) -> Self {
        Self { relu, ..self }
    }

    /// Uses another target than the default.
    #[must_use]
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Multiplies `x`, row-major `[batch, cols]`, and overwrites `y`, `[batch, rows]`.
    ///
    /// # Errors
    ///
    /// It fails if those have other lengths.
    pub fn apply(&self, x: &[i16], y: &mut [T]) -> Result<(), Error> {
        Error::check_batch([self.layer.rows(), self.layer.cols()], x.len(), y.len())?;
        let [rows, cols] = [self.layer.rows(), self.layer.cols()];
        if x.is_empty() || y.is_empty() {
            y.chunks_mut(1)
                .zip((0..rows).cycle())
                .for_each(|(out, row)| self.round(row, &[0], out));
            return Ok(());
        }
        let part = most_inputs(self.layer);
        for (x, y) in x.chunks(part * cols).zip(y.chunks_mut(part * rows)) {
            let x = Rows::fitting(x, [x.len() / cols, cols], cols);
            let work = cost(self.layer, x.len(), 0..rows);
            let boundary = |part, parts| self.boundary(part, parts);
            threads::split(Columns::new(y, rows), work, &boundary, &|first, out| {
                self.multiply(x, first, out)
            });
        }
        Ok(())
    }

    /// The row at which a part starts, if each gets as many blocks.
    fn boundary(&self, part: usize, parts: usize) -> usize {
        let blocks = self.layer.columns().len() as u64 * part as u64 / parts as u64;
        let block_row = self.layer.row_starts().partition_point(|&start| u64::from(start) < blocks);
        (self.layer.block().side() * block_row).min(self.layer.rows())
    }

    /// `out` starts with row `first` of the weights.
    fn multiply(&self, x: Rows<'_, i16>, first: usize, mut out: Columns<'_, T>) {
        let Self { target, layer, weights, .. } = *self;
        with_scratch(x.len() * padded_cols(layer) / 2, |inputs| {
            let inputs = bytemuck::cast_slice_mut(inputs);
            interleave_passes(target, x, inputs);
            let product = Multiply { target, layer, inputs, rows: first..first + out.width() };
            product.run::<Integers>(weights, &mut |inputs, rows, sums| {
                for (input, sums) in inputs.zip(sums.chunks(TILE_ROWS)) {
                    self.round(
                        rows.start,
                        sums,
                        &mut out.row(input)[rows.start - first..rows.end - first],
                    );
                }
            });
        });
    }

    /// The sums are those of the rows from `first` on.
    fn round(&self, first: usize, sums: &[i32], out: &mut [T]) {
        let floor = if self.relu { 0 } else { i32::MIN };
        self.target.run(Round {
            sums,
            offsets: &self.offsets[first..],
            shift: self.shift,
            floor,
            out,
        });
    }
}

struct Round<'a, T> {
    sums: &'a [i32],
    offsets: &'a [i32],
    shift: u32,
    floor: i32,
    out: &'a mut [T],
}

impl<T: FixedInt> Kernel for Round<'_, T> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for (out, (sum, &offset)) in self.out.iter_mut().zip(self.sums.iter().zip(self.offsets)) {
            *out = T::saturate((sum.wrapping_add(offset) >> self.shift).max(self.floor));
        }
    }
}
