//! The weights of a product. This is the one place that tells the families apart.

use std::ops::Range;

#[cfg(feature = "gguf")]
use packmat_codecs::ggml::GgmlMatrix;
use packmat_codecs::trellis::{TrellisGeometry, TrellisMatrix};
use packmat_tensor::{
    BlockSparse, Codec, DType, Entry, Ggml, Matrix, Stream, TensorLayout, Trellis,
    check_trellis_cols,
};

use crate::Error;
#[cfg(feature = "gguf")]
use crate::families::E4m3Rows;
use crate::families::{Family, NoColumns, TrellisRows, Untransposed};

/// Routing takes memory for each, and no bytes bound the number of those that have no columns.
const MOST_EXPERTS: usize = 1 << 24;

/// A borrowed matrix of `[out, in]` in any type, or a stack of such matrices. Making one checks its
/// sizes and reads none of its weights, so an engine may make one for each call.
///
/// ```
/// use packmat_kernels::tensor::{DType, Ggml, f16};
/// use packmat_kernels::{Product, Weights};
///
/// // Two rows of one block each: a scale, and 32 bytes.
/// let block = |scale: f32| [&f16::from_f32(scale).to_le_bytes()[..], &[1; 32]].concat();
/// let bytes = [block(0.5), block(2.0)].concat();
/// let weights = Weights::new(DType::Ggml(Ggml::Q8_0), &bytes, [2, 32])?;
/// let mut y = [0.0; 2];
/// Product::new(weights).apply(&[1.0; 32], &mut y)?;
/// assert_eq!(y.map(f32::round), [16.0, 64.0]);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    /// From the first expert's first row to the last expert's last.
    matrix: AnyMatrix<'a>,
    experts: usize,
    /// The stored rows from the start of one expert to the start of the next.
    expert_stride: usize,
}

#[derive(Clone, Copy, Debug)]
enum AnyMatrix<'a> {
    Stream(Matrix<'a>),
    Untransposed(Untransposed<'a>),
    Sparse(&'a BlockSparse),
    Trellis(TrellisRows<'a>),
    #[cfg(feature = "gguf")]
    Ggml(GgmlMatrix<'a>),
    #[cfg(feature = "gguf")]
    E4m3(E4m3Rows<'a>),
    /// Experts that are tensors of their own. They have one shape, and can all be multiplied.
    Apart(&'a [Entry]),
}

#[cfg(feature = "gguf")]
impl<'a> From<GgmlMatrix<'a>> for AnyMatrix<'a> {
    fn from(matrix: GgmlMatrix<'a>) -> Self {
        if matrix.codec() == Ggml::F8_E4M3 {
            Self::E4m3(E4m3Rows(matrix))
        } else {
            Self::Ggml(matrix)
        }
    }
}

impl<'a> From<Matrix<'a>> for Weights<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::single(AnyMatrix::Stream(matrix))
    }
}

impl<'a> Weights<'a> {
    /// Views exactly the bytes of `[rows, cols]` values, at any alignment. The type is a [`Codec`], one
    /// of [ggml's](Ggml) or a [trellis codec](Trellis), laid out as a file stores it.
    ///
    /// # Errors
    ///
    /// It fails if there are more or fewer bytes, if the rows of one of ggml's types are not whole
    /// blocks, and for any other type.
    pub fn new(dtype: DType, bytes: &'a [u8], shape: [usize; 2]) -> Result<Self, Error> {
        let [rows, cols] = shape;
        match (dtype, dtype.codec()) {
            (_, Some(codec)) => {
                let stream = Stream::new(codec, bytes, rows.saturating_mul(cols))?;
                Ok(Matrix::new(stream, rows, cols)?.into())
            }
            (DType::Trellis(codec), _) => Self::of_trellis(codec, bytes, shape),
            (DType::Ggml(codec), _) => Self::of_ggml(codec, bytes, shape, codec.bytes_for(cols)),
            _ => Err(unsupported(format!("weights of {dtype} cannot be multiplied"))),
        }
    }

    /// Views rows that start `stride` bytes apart. Any bytes after the last row are ignored.
    ///
    /// # Errors
    ///
    /// It fails as [`new`](Self::new) does, and if the rows overlap. The stride of a [`Codec`] must be
    /// whole groups. The trellis codecs interleave their rows, and so have none.
    pub fn strided(
        dtype: DType,
        bytes: &'a [u8],
        shape: [usize; 2],
        stride: usize,
    ) -> Result<Self, Error> {
        let [rows, cols] = shape;
        if matches!(dtype, DType::Trellis(_)) {
            return Err(unsupported(format!(
                "the rows of {dtype} are interleaved, and have no stride"
            )));
        }
        let row_bytes = dtype.size_of(cols);
        let up_to = |last: usize| last.checked_mul(stride)?.checked_add(row_bytes);
        let bytes = rows
            .checked_sub(1)
            .map_or(Some(0), up_to)
            .and_then(|span| bytes.get(..span))
            .ok_or_else(|| {
            let len = bytes.len();
            Error::Invalid(format!(
                "{len} bytes cannot hold {rows} rows of {row_bytes}, {stride} apart"
            ))
        })?;
        match (dtype, dtype.codec()) {
            _ if rows <= 1 => Self::new(dtype, bytes, shape),
            _ if stride < row_bytes => Err(Error::Invalid(format!(
                "rows of {row_bytes} bytes overlap if they start {stride} apart"
            ))),
            (_, Some(codec)) => Self::of_strided_stream(codec, bytes, shape, stride),
            (DType::Ggml(codec), _) => Self::of_ggml(codec, bytes, shape, stride),
            _ => Self::new(dtype, bytes, shape),
        }
    }

    /// The same rows as a stack of so many matrices of equal height, for a
    /// [routed product](crate::Engine::multiply_routed).
    ///
    /// # Errors
    ///
    /// It fails unless the rows divide so, for more than 2^24 experts, and if the weights are a stack already.
    pub fn experts(self, experts: usize) -> Result<Self, Error> {
        let stored_rows = match self.matrix {
            AnyMatrix::Sparse(_) => {
                return Err(unsupported("a block-sparse layer cannot be a stack"));
            }
            AnyMatrix::Untransposed(Untransposed(matrix)) => matrix.rows(),
            _ => self.shape()[0],
        };
        self.expect_single()?;
        if experts == 0 || !stored_rows.is_multiple_of(experts) {
            let message = format!("{stored_rows} rows cannot be divided among {experts} experts");
            return Err(Error::Invalid(message));
        }
        packmat_tensor::Error::check_limit("experts in a stack", experts as u64, MOST_EXPERTS)?;
        Ok(Self { experts, expert_stride: stored_rows / experts, ..self })
    }

    /// The rows and the columns. For a stack, they are those of each matrix.
    pub fn shape(&self) -> [usize; 2] {
        let of_other_experts = (self.experts - 1) * self.expert_stride;
        let [rows, cols] = match self.matrix {
            AnyMatrix::Stream(matrix) => [matrix.rows(), matrix.cols()],
            AnyMatrix::Untransposed(Untransposed(matrix)) => {
                return [matrix.cols(), matrix.rows() - of_other_experts];
            }
            AnyMatrix::Sparse(layer) => [layer.rows(), layer.cols()],
            AnyMatrix::Trellis(matrix) => matrix.shape(),
            #[cfg(feature = "gguf")]
            AnyMatrix::Ggml(matrix) | AnyMatrix::E4m3(E4m3Rows(matrix)) => matrix.shape(),
            AnyMatrix::Apart(experts) => return experts[0].shape().rows_and_cols(),
        };
        [rows - of_other_experts, cols]
    }

    fn single(matrix: AnyMatrix<'a>) -> Self {
        Self { matrix, experts: 1, expert_stride: 0 }
    }

    fn of_strided_stream(
        codec: Codec,
        bytes: &'a [u8],
        [rows, cols]: [usize; 2],
        stride: usize,
    ) -> Result<Self, Error> {
        let group_bytes = codec.stream_bytes(codec.group_len());
        if !stride.is_multiple_of(group_bytes) {
            let message = format!(
                "a stride of {stride} bytes is not whole groups of {codec}, which have {group_bytes}"
            );
            return Err(Error::Invalid(message));
        }
        let stride = stride / group_bytes * codec.group_len();
        let stream = Stream::new(codec, bytes, (rows - 1) * stride + cols)?;
        Ok(Matrix::strided(stream, rows, cols, stride)?.into())
    }

    /// Each kept column adds the same number of bytes, so the size tells how many there are.
    fn of_trellis(
        codec: Trellis,
        bytes: &'a [u8],
        [rows, cols]: [usize; 2],
    ) -> Result<Self, Error> {
        check_trellis_cols(cols)?;
        let with_kept = |kept| TrellisGeometry { codec, rows, cols, kept };
        let [none, one] = [0, 1].map(|kept| with_kept(kept).bytes());
        let kept = bytes.len().saturating_sub(none).checked_div(one - none).unwrap_or(0);
        let matrix = TrellisMatrix::new(with_kept(kept), bytes)?;
        Ok(Self::single(AnyMatrix::Trellis(matrix.into())))
    }

    #[cfg(feature = "gguf")]
    fn of_ggml(
        codec: Ggml,
        bytes: &'a [u8],
        shape: [usize; 2],
        stride: usize,
    ) -> Result<Self, Error> {
        Ok(Self::single(GgmlMatrix::strided(codec, bytes, shape, stride)?.into()))
    }

    #[cfg(not(feature = "gguf"))]
    fn of_ggml(_: Ggml, _: &'a [u8], _: [usize; 2], _: usize) -> Result<Self, Error> {
        Err(unsupported(NEEDS_GGUF))
    }

    pub(super) fn of_sparse(layer: &'a BlockSparse) -> Self {
        Self::single(AnyMatrix::Sparse(layer))
    }

    /// All dimensions but the last count as rows.
    pub(super) fn of(entry: &'a Entry) -> Result<Self, Error> {
        Ok(Self::single(match entry.layout() {
            TensorLayout::BlockSparse => AnyMatrix::Sparse(entry.block_sparse()?),
            TensorLayout::Trellis => AnyMatrix::Trellis(entry.trellis()?.into()),
            _ => match entry.ggml()? {
                None => AnyMatrix::Stream(entry.matrix()?),
                #[cfg(feature = "gguf")]
                Some(matrix) => matrix.into(),
                #[cfg(not(feature = "gguf"))]
                Some(_) => {
                    return Err(entry
                        .locate(packmat_tensor::Error::unsupported(NEEDS_GGUF))
                        .into());
                }
            },
        }))
    }

    /// They are at least two, and each has been checked to be a plain matrix of the same shape.
    pub(super) fn of_experts(experts: &'a [Entry]) -> Self {
        Self { matrix: AnyMatrix::Apart(experts), experts: experts.len(), expert_stride: 0 }
    }

    pub(super) fn of_untransposed(matrix: Matrix<'a>) -> Self {
        Self::single(AnyMatrix::Untransposed(Untransposed(matrix)))
    }

    /// The same values as `[in, out]`, if their family can multiply them so.
    pub(super) fn untransposed(self) -> Option<Self> {
        let AnyMatrix::Stream(matrix) = self.matrix else { return None };
        Some(Self::of_untransposed(matrix))
    }

    /// The same values in longer rows, if their family stores them in order.
    pub(super) fn reshaped(self, [rows, cols]: [usize; 2]) -> Result<Option<Self>, Error> {
        Ok(match self.matrix {
            AnyMatrix::Stream(matrix) => Some(Matrix::new(matrix.stream(), rows, cols)?.into()),
            #[cfg(feature = "gguf")]
            AnyMatrix::Ggml(matrix) | AnyMatrix::E4m3(E4m3Rows(matrix)) => {
                Some(Self::single(matrix.reshaped([rows, cols])?.into()))
            }
            _ => None,
        })
    }

    /// The bias that is stored with them.
    pub(super) fn bias(&self) -> Option<&'a [f32]> {
        if let AnyMatrix::Sparse(layer) = self.matrix { layer.bias() } else { None }
    }

    pub(super) fn expert_count(&self) -> usize {
        self.experts
    }

    pub(super) fn expect_single(&self) -> Result<(), Error> {
        match self.experts {
            1 => Ok(()),
            experts => Err(Error::Invalid(format!(
                "the weights are a stack of {experts} experts, which only a routed product takes"
            ))),
        }
    }

    /// One matrix of a stack, which has it.
    pub(super) fn expert(&self, expert: usize) -> Self {
        let [rows, cols] = self.shape();
        let first = expert * self.expert_stride;
        Self::single(match self.matrix {
            _ if self.experts == 1 => self.matrix,
            AnyMatrix::Apart(experts) => {
                Self::of(&experts[expert]).expect("each has been checked").matrix
            }
            AnyMatrix::Untransposed(Untransposed(matrix)) => {
                let own = matrix.slice_rows(first..first + cols).expect("the stack has the expert");
                AnyMatrix::Untransposed(Untransposed(own))
            }
            matrix => matrix.slice_rows(first..first + rows).expect("the stack has the expert"),
        })
    }

    /// The same rows of each expert.
    pub(super) fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        let [all, _] = self.shape();
        if rows.start > rows.end || rows.end > all {
            let message = format!("the rows {rows:?} are not among the matrix's {all}");
            return Err(Error::Invalid(message));
        }
        let last_expert = match self.matrix {
            AnyMatrix::Untransposed(_) => 0,
            _ => (self.experts - 1) * self.expert_stride,
        };
        Ok(Self { matrix: self.matrix.slice_rows(rows.start..last_expert + rows.end)?, ..self })
    }

    /// That of a single matrix.
    pub(super) fn family(&self) -> &dyn Family {
        match &self.matrix {
            _ if self.shape()[1] == 0 => &NoColumns,
            AnyMatrix::Stream(matrix) => matrix,
            AnyMatrix::Untransposed(matrix) => matrix,
            AnyMatrix::Sparse(layer) => *layer,
            AnyMatrix::Trellis(matrix) => matrix,
            #[cfg(feature = "gguf")]
            AnyMatrix::Ggml(matrix) => matrix,
            #[cfg(feature = "gguf")]
            AnyMatrix::E4m3(matrix) => matrix,
            AnyMatrix::Apart(_) => unreachable!("only a routed product takes a stack"),
        }
    }
}

impl AnyMatrix<'_> {
    /// It has those rows.
    fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        Ok(match self {
            Self::Stream(matrix) => Self::Stream(matrix.slice_rows(rows)?),
            Self::Untransposed(matrix) => Self::Untransposed(matrix.slice_rows(rows)?),
            Self::Sparse(_) => {
                return Err(unsupported("a block-sparse layer cannot be cut into rows"));
            }
            Self::Trellis(matrix) => Self::Trellis(matrix.slice_rows(rows)),
            #[cfg(feature = "gguf")]
            Self::Ggml(matrix) | Self::E4m3(E4m3Rows(matrix)) => matrix.slice_rows(rows).into(),
            Self::Apart(_) => {
                return Err(unsupported(
                    "experts that are tensors of their own cannot be cut into rows",
                ));
            }
        })
    }
}

#[cfg(not(feature = "gguf"))]
const NEEDS_GGUF: &str = "ggml's types need the feature `gguf` of packmat-kernels";

fn unsupported(message: impl std::fmt::Display) -> Error {
    packmat_tensor::Error::unsupported(message).into()
}
