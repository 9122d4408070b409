//! Matrices that keep only some of their blocks.

mod build;
mod stored;

use std::fmt;
use std::str::FromStr;

use half::bf16;

use crate::types::storage::{share, view};
use crate::{Bytes, DType, Error, Fixed, Shape, counted};

/// The shape of the blocks that are kept or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Block {
    /// Single weights.
    OneByOne,
    /// Four rows by four columns, which is several times faster per weight.
    FourByFour,
}

impl Block {
    /// The rows and the columns.
    pub fn shape(self) -> [usize; 2] {
        [self.side(); 2]
    }

    /// Both of those, while all blocks are square.
    #[doc(hidden)]
    pub fn side(self) -> usize {
        match self {
            Self::OneByOne => 1,
            Self::FourByFour => 4,
        }
    }

    fn len(self) -> usize {
        self.side().pow(2)
    }

    /// Where a block of `dtype` stores its row-major weight `index`.
    fn position(self, dtype: DType, index: usize) -> usize {
        if (self, dtype) == (Self::FourByFour, DType::Bf16) {
            index % 8 * 2 + index / 8
        } else {
            index
        }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{0}x{0}", self.side())
    }
}

/// The share of blocks to keep, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Density(f64);

impl Density {
    /// This share.
    ///
    /// # Errors
    ///
    /// It fails unless `share` is from 0 to 1.
    pub fn new(share: f64) -> Result<Self, Error> {
        let valid = (0.0..=1.0).contains(&share).then_some(Self(share));
        valid.ok_or_else(|| Error::invalid(format!("a density is between 0 and 1, not {share}")))
    }
}

impl FromStr for Density {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::new(
            text.parse()
                .map_err(|_| Error::invalid(format!("{text:?} is not a density such as 0.25")))?,
        )
    }
}

/// The kept weights of a [`BlockSparse`], block after block, each in row-major order.
#[derive(Clone, Copy, Debug)]
pub enum BlockWeights<'a> {
    /// Single precision.
    F32(&'a [f32]),
    /// A 4×4 block interleaves its upper and lower half, so that each is one shift or mask away.
    Bf16(&'a [bf16]),
    /// Fixed point.
    Fixed16(&'a [i16], Fixed<i16>),
}

impl BlockWeights<'_> {
    fn value(self, at: usize) -> f32 {
        match self {
            Self::F32(weights) => weights[at],
            Self::Bf16(weights) => weights[at].to_f32(),
            Self::Fixed16(weights, format) => format.decode(weights[at]),
        }
    }
}

/// A block-sparse matrix in f32, bf16 or fixed16; with a bias, a layer.
///
/// It may have any size below 2^32 by 2^32. Blocks at the edges are padded with zeros inside.
///
/// ```
/// use packmat_tensor::{Block, BlockSparse, DType, Density, Matrix};
///
/// // Two blocks side by side, of which the right one is larger.
/// let weights = [0.1f32, 0.1, 0.1, 0.1, 2.0, 2.0, 2.0, 2.0].repeat(4);
/// let matrix = Matrix::new(&weights, 4, 8)?;
/// let layer = BlockSparse::prune(matrix, Density::new(0.5)?, Block::FourByFour, DType::Bf16)?;
/// assert_eq!(layer.kept_blocks(), 1);
/// assert_eq!(layer.row(0).next(), Some((4, 2.0)));
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BlockSparse {
    shape: Shape,
    block: Block,
    dtype: DType,
    row_starts: Bytes,
    columns: Bytes,
    weights: Bytes,
    bias: Option<Bytes>,
}

impl BlockSparse {
    /// Adds a bias with one value per row.
    ///
    /// # Errors
    ///
    /// It fails if the bias has another length.
    pub fn with_bias(self, bias: &[f32]) -> Result<Self, Error> {
        if bias.len() != self.rows() {
            return Err(Error::invalid(format!(
                "a bias of {} does not match {}",
                counted(bias.len(), "value"),
                counted(self.rows(), "row")
            )));
        }
        Ok(Self { bias: Some(share(bias.to_vec())), ..self })
    }

    /// The number of rows, without padding.
    pub fn rows(&self) -> usize {
        self.shape.rows_and_cols()[0]
    }

    /// The number of columns, without padding.
    pub fn cols(&self) -> usize {
        self.shape.rows_and_cols()[1]
    }

    /// The shape of the blocks.
    pub fn block(&self) -> Block {
        self.block
    }

    /// The type of the weights.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of blocks that are kept.
    pub fn kept_blocks(&self) -> usize {
        self.columns().len()
    }

    /// The share of blocks that are kept.
    pub fn density(&self) -> f64 {
        let all = self.rows().div_ceil(self.block.side()) * self.cols().div_ceil(self.block.side());
        self.kept_blocks() as f64 / all.max(1) as f64
    }

    /// The bias.
    pub fn bias(&self) -> Option<&[f32]> {
        self.bias.as_deref().map(view)
    }

    /// For each row of blocks and once more at the end, how many blocks come before it.
    #[doc(hidden)]
    pub fn row_starts(&self) -> &[u32] {
        view(&self.row_starts)
    }

    /// Each block's column, counted in blocks. They rise within a row.
    #[doc(hidden)]
    pub fn columns(&self) -> &[u32] {
        view(&self.columns)
    }

    /// The kept weights.
    #[doc(hidden)]
    pub fn weights(&self) -> BlockWeights<'_> {
        match self.dtype {
            DType::Fixed16(format) => BlockWeights::Fixed16(view(&self.weights), format),
            DType::Bf16 => BlockWeights::Bf16(view(&self.weights)),
            _ => BlockWeights::F32(view(&self.weights)),
        }
    }

    /// Each kept weight of a row, with its column. A row outside the matrix has none.
    pub fn row(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        let side = self.block.side();
        let cols = self.cols();
        let columns = self.columns();
        let weights = self.weights();
        let starts = self.row_starts();
        let blocks =
            if row < self.rows() { starts[row / side]..starts[row / side + 1] } else { 0..0 };
        let cells = blocks.flat_map(move |block| (0..side).map(move |col| (block as usize, col)));
        let kept = cells.map(move |(block, col)| {
            let at =
                block * self.block.len() + self.block.position(self.dtype, row % side * side + col);
            let weight = weights.value(at);
            (columns[block] as usize * side + col, weight)
        });
        kept.filter(move |&(col, _)| col < cols)
    }

    /// The same layer, with each run of its bytes copied by `copy`. That lets a test choose what follows each.
    #[doc(hidden)]
    #[must_use]
    pub fn copied_by(&self, copy: impl Fn(&[u8]) -> Bytes) -> Self {
        Self {
            row_starts: copy(&self.row_starts),
            columns: copy(&self.columns),
            weights: copy(&self.weights),
            bias: self.bias.as_deref().map(&copy),
            ..self.clone()
        }
    }

    pub(crate) fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Fills `out` with the dense values from `start` on.
    pub(crate) fn read_dense(&self, start: usize, out: &mut [f32]) {
        out.fill(0.0);
        let cols = self.cols().max(1);
        for row in start / cols..(start + out.len()).div_ceil(cols) {
            for (col, weight) in self.row(row) {
                if let Some(to) = out.get_mut((row * cols + col).wrapping_sub(start)) {
                    *to = weight;
                }
            }
        }
    }
}
