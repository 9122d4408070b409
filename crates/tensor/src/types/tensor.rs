//! Dense tensors.

use packmat_codecs::Encoded;

use crate::types::storage::{share, view};
use crate::{
    Buffer, Bytes, Codec, DType, Element, Error, ErrorKind, Matrix, Shape, Storage, Stream, Target,
};

/// Values in row-major order, without padding, in a storage of the right size and alignment.
#[derive(Clone, Debug)]
pub struct Tensor<S = Bytes> {
    dtype: DType,
    shape: Shape,
    scale: f32,
    storage: S,
}

impl<S: Storage> Tensor<S> {
    /// Checks that `storage` holds whole values, at a suitable address, and as many as the shape.
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>, storage: S) -> Result<Self, Error> {
        let shape = Shape::new(shape)?;
        let bytes = storage.bytes();
        if dtype.bits().is_some_and(|bits| bits % 8 == 0 && bytes.len() % (bits / 8) != 0) {
            return Err(ErrorKind::PartialValue { dtype, bytes: bytes.len() }.into());
        }
        let alignment = dtype.alignment();
        if !bytes.is_empty() && bytes.as_ptr().addr() % alignment != 0 {
            return Err(ErrorKind::Misaligned { dtype, alignment }.into());
        }
        check_size(dtype, &shape, bytes)?;
        Ok(Self { dtype, shape, scale: 1.0, storage })
    }

    /// A tensor of numbers from a `Vec`, a slice, or any other storage that lends them.
    pub fn from_values<T: Element>(shape: impl AsRef<[usize]>, values: S) -> Result<Self, Error>
    where
        S: AsRef<[T]>,
    {
        Self::new(T::DTYPE, shape, values)
    }

    /// Sets what the decoded values are multiplied by. Only types with a codec, and ggml's, have a scale.
    pub fn with_scale(self, scale: f32) -> Result<Self, Error> {
        check_scale(self.dtype, scale)?;
        Ok(Self { scale, ..self })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// What the decoded values are multiplied by.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The stored bytes.
    pub fn bytes(&self) -> &[u8] {
        self.storage.bytes()
    }

    /// Gives back the storage.
    pub fn into_storage(self) -> S {
        self.storage
    }

    /// The values, if they are stored as `T` without a scale.
    pub fn values<T: Element>(&self) -> Result<&[T], Error> {
        self.expect(T::DTYPE)?;
        if self.scale != 1.0 {
            return Err(Error::unsupported(format!(
                "it has the scale {}, so read it as a stream",
                self.scale
            )));
        }
        Ok(view(self.bytes()))
    }

    /// Each value with its index, as [`SparseTensor::pairs`](crate::SparseTensor::pairs) gives them.
    pub fn pairs<T: Element>(&self) -> Result<impl ExactSizeIterator<Item = (usize, T)>, Error> {
        Ok(self.values()?.iter().copied().enumerate())
    }

    /// The values of a string tensor. They need not be UTF-8.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &[u8]> + Clone, Error> {
        self.expect(DType::String)?;
        let (ends, text) = self.bytes().split_at(8 * self.shape.count());
        let ends: &[u64] = view(ends);
        Ok((0..ends.len()).map(|i| {
            &text[i.checked_sub(1).map_or(0, |before| ends[before]) as usize..ends[i] as usize]
        }))
    }

    /// The values as one run, if the type has a codec.
    pub fn stream(&self) -> Result<Stream<'_>, Error> {
        Ok(Stream::new(self.dtype.require_codec()?, self.bytes(), self.shape.count())?
            .with_scale(self.scale))
    }

    /// The values as a matrix of [`Shape::rows_and_cols`], if the type has a codec.
    pub fn matrix(&self) -> Result<Matrix<'_>, Error> {
        let [rows, cols] = self.shape.rows_and_cols();
        Matrix::new(self.stream()?, rows, cols)
    }

    /// The same tensor in storage that can be cloned and sliced. Nothing is copied.
    pub fn into_shared(self) -> Tensor
    where
        S: Send + Sync + 'static,
    {
        Tensor {
            dtype: self.dtype,
            shape: self.shape,
            scale: self.scale,
            storage: share(self.storage),
        }
    }

    fn expect(&self, expected: DType) -> Result<(), Error> {
        if self.dtype == expected {
            Ok(())
        } else {
            Err(ErrorKind::WrongType { expected, found: self.dtype }.into())
        }
    }
}

impl Tensor {
    /// Encodes `values` with `codec`, choosing the scale.
    pub fn encode(codec: Codec, shape: impl AsRef<[usize]>, values: &[f32]) -> Result<Self, Error> {
        let encoded = Encoded::new(Target::default(), codec, values)?;
        let shape = Tensor::from_values(shape, values)?.shape;
        Self::new(codec.into(), shape, Buffer::copy_of(encoded.bytes())?.into())?
            .with_scale(encoded.stream().scale())
    }

    /// A string tensor.
    pub fn from_strings(
        shape: impl AsRef<[usize]>,
        strings: &[impl AsRef<[u8]>],
    ) -> Result<Self, Error> {
        let shape = Shape::new(shape)?;
        if strings.len() != shape.count() {
            return Err(Error::invalid(format!(
                "{} strings do not fill the shape {shape}",
                strings.len()
            )));
        }
        let text_len: usize = strings.iter().map(|string| string.as_ref().len()).sum();
        let mut buffer = Buffer::zeroed(8 * strings.len() + text_len)?;
        let (ends, text) = buffer.split_at_mut(8 * strings.len());
        let mut end = 0;
        for (string, stored_end) in strings.iter().map(AsRef::as_ref).zip(ends.as_chunks_mut().0) {
            text[end..][..string.len()].copy_from_slice(string);
            end += string.len();
            *stored_end = (end as u64).to_le_bytes();
        }
        Self::new(DType::String, shape, buffer.into())
    }
}

pub(crate) fn check_size(dtype: DType, shape: &Shape, bytes: &[u8]) -> Result<(), Error> {
    if dtype == DType::Unknown {
        return Err(Error::unsupported("values of an unknown type cannot be read"));
    }
    if let DType::Trellis(codec) = dtype {
        return Err(Error::unsupported(format!(
            "{codec} holds whole matrices, not a run of values"
        )));
    }
    check_rows(dtype, shape)?;
    let mut needed = dtype.size_of(shape.count());
    if let (DType::String, Some(ends)) = (dtype, bytes.get(..needed)) {
        let ends = ends.as_chunks().0.iter().map(|&end| u64::from_le_bytes(end));
        if !ends.clone().is_sorted() {
            return Err(Error::invalid("its strings overlap"));
        }
        needed =
            needed.saturating_add(ends.max().map_or(0, |end| end.try_into().unwrap_or(usize::MAX)));
    }
    if needed != bytes.len() {
        return Err(
            ErrorKind::Size { dtype, shape: shape.clone(), needed, bytes: bytes.len() }.into()
        );
    }
    Ok(())
}

pub(crate) fn check_rows(dtype: DType, shape: &Shape) -> Result<(), Error> {
    let [_, cols] = shape.rows_and_cols();
    if let DType::Ggml(codec) = dtype { Ok(codec.check_cols(cols)?) } else { Ok(()) }
}

pub(crate) fn check_scale(dtype: DType, scale: f32) -> Result<(), Error> {
    let has_scale = dtype.codec().is_some() || matches!(dtype, DType::Ggml(_));
    let allowed = scale == 1.0 || scale.is_finite() && has_scale;
    if allowed {
        Ok(())
    } else {
        Err(Error::invalid(format!("{dtype} values cannot have the scale {scale}")))
    }
}
