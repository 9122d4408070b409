//! What a [`Tensor`](crate::Tensor) and an [`Entry`](crate::Entry) lend out in the same way.

use crate::types::storage::view;
use crate::{DType, Element, Error, ErrorKind, Matrix, Shape, Stream};

/// Dense values, borrowed. Their size suits their shape, but they may lie at any address.
#[derive(Clone, Copy)]
pub(crate) struct Dense<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a Shape,
    pub(crate) scale: f32,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Dense<'a> {
    pub(crate) fn values<T: Element>(self) -> Result<&'a [T], Error> {
        self.check_alignment()?;
        self.expect(T::DTYPE)?;
        if self.scale != 1.0 {
            let message = format!("it has the scale {}, so read it as a stream", self.scale);
            return Err(Error::unsupported(message));
        }
        Ok(view(self.bytes))
    }

    pub(crate) fn stream(self) -> Result<Stream<'a>, Error> {
        let codec = self.dtype.require_codec()?;
        Ok(Stream::new(codec, self.bytes, self.shape.count())?.with_scale(self.scale))
    }

    pub(crate) fn matrix(self) -> Result<Matrix<'a>, Error> {
        let [rows, cols] = self.shape.rows_and_cols();
        Matrix::new(self.stream()?, rows, cols)
    }

    pub(crate) fn expect(self, expected: DType) -> Result<(), Error> {
        let found = self.dtype;
        if found == expected {
            Ok(())
        } else {
            Err(ErrorKind::WrongType { expected, found }.into())
        }
    }

    pub(crate) fn check_alignment(self) -> Result<(), Error> {
        let alignment = self.dtype.alignment();
        if self.bytes.is_empty() || self.bytes.as_ptr().addr().is_multiple_of(alignment) {
            Ok(())
        } else {
            Err(ErrorKind::Misaligned { dtype: self.dtype, alignment }.into())
        }
    }
}
