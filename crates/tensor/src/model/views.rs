//! Borrowing an entry's values in the type that their layout has.

use packmat_codecs::ggml::GgmlMatrix;
use packmat_codecs::trellis::TrellisMatrix;

use crate::model::entry::Content;
use crate::types::dense::Dense;
use crate::{
    BlockSparse, Buffer, Bytes, DType, Element, Entry, Error, Matrix, SparseTensor, Stream, Tensor,
    TensorLayout,
};

impl Entry {
    /// The dense tensor. It is copied only if it is computed, or misaligned in a foreign file.
    ///
    /// # Errors
    ///
    /// It fails if the tensor is not dense, if its type is unknown, or if the copy cannot be made.
    pub fn tensor(&self) -> Result<Tensor, Error> {
        let mut bytes = self.dense_bytes()?.clone();
        if bytes.as_ptr().addr() % self.dtype.alignment() != 0 {
            bytes = Buffer::copy_of(&bytes)?.into();
        }
        Tensor::new(self.dtype, &self.shape, bytes)?.with_scale(self.scale)
    }

    /// The stored values, if they are dense `T`. See [`tensor`](Self::tensor) for a foreign file.
    ///
    /// # Errors
    ///
    /// It fails if they are not dense, have another type or a scale, or are misaligned.
    pub fn values<T: Element>(&self) -> Result<&[T], Error> {
        self.dense()?.values().map_err(|error| self.locate(error))
    }

    /// The dense values as one run, if the type has a codec.
    ///
    /// # Errors
    ///
    /// It fails if they are not dense, or if their type has no [`Codec`](crate::Codec).
    pub fn stream(&self) -> Result<Stream<'_>, Error> {
        self.dense()?.stream().map_err(|error| self.locate(error))
    }

    /// The dense values as a matrix of [`rows_and_cols`](crate::Shape::rows_and_cols), if the type has a codec.
    ///
    /// # Errors
    ///
    /// It fails as [`stream`](Self::stream) does.
    pub fn matrix(&self) -> Result<Matrix<'_>, Error> {
        self.dense()?.matrix().map_err(|error| self.locate(error))
    }

    /// The dense bytes, if they lie somewhere and are not computed on demand.
    #[doc(hidden)]
    pub fn stored(&self) -> Option<&Bytes> {
        if let Content::Stored(bytes) = &self.content { Some(bytes) } else { None }
    }

    /// The block-sparse matrix.
    ///
    /// # Errors
    ///
    /// It fails if the layout is another.
    pub fn block_sparse(&self) -> Result<&BlockSparse, Error> {
        if let Content::BlockSparse(matrix) = &self.content {
            Ok(matrix)
        } else {
            Err(self.wrong_layout(TensorLayout::BlockSparse))
        }
    }

    /// The sparse tensor.
    ///
    /// # Errors
    ///
    /// It fails if the layout is another.
    pub fn sparse(&self) -> Result<&SparseTensor, Error> {
        if let Content::Sparse(tensor) = &self.content {
            Ok(tensor)
        } else {
            Err(self.wrong_layout(TensorLayout::Sparse))
        }
    }

    /// The trellis-coded matrix.
    #[doc(hidden)]
    pub fn trellis(&self) -> Result<TrellisMatrix<'_>, Error> {
        let Content::Trellis(stored) = &self.content else {
            return Err(self.wrong_layout(TensorLayout::Trellis));
        };
        stored.matrix()
    }

    /// The matrix of [`rows_and_cols`](crate::Shape::rows_and_cols), if the type is one of ggml's.
    #[doc(hidden)]
    pub fn ggml(&self) -> Result<Option<GgmlMatrix<'_>>, Error> {
        let DType::Ggml(codec) = self.dtype else { return Ok(None) };
        GgmlMatrix::new(codec, self.dense_bytes()?, self.shape.rows_and_cols(), self.scale)
            .map(Some)
            .map_err(|error| self.locate(error))
    }

    fn dense(&self) -> Result<Dense<'_>, Error> {
        let bytes = self.dense_bytes()?;
        Ok(Dense { dtype: self.dtype, shape: &self.shape, scale: self.scale, bytes })
    }

    fn dense_bytes(&self) -> Result<&Bytes, Error> {
        self.expect_known()?;
        match &self.content {
            Content::Stored(bytes) => Ok(bytes),
            Content::Computed(_, whole) => match whole.get() {
                Some(bytes) => Ok(bytes),
                None => {
                    let mut buffer = Buffer::zeroed(self.stored_bytes())?;
                    self.read_bytes(0, &mut buffer)?;
                    Ok(whole.get_or_init(|| buffer.into()))
                }
            },
            _ => Err(self.wrong_layout(TensorLayout::Dense)),
        }
    }
}
