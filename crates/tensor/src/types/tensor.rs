//! Dense tensors.

use packmat_codecs::Encoded;

use crate::counted;
use crate::types::dense::Dense;
use crate::types::storage::{share, view};
use crate::{
    Buffer, Bytes, Codec, DType, Element, Error, ErrorKind, Matrix, Shape, Storage, Stream, Target,
};

/// Values in row-major order, without padding, in a storage of the right size and alignment.
///
/// ```
/// use packmat_tensor::{Codec, Target, Tensor};
///
/// let plain = Tensor::from_values([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
/// let narrow = Tensor::encode(Codec::Bf16, plain.shape(), plain.values()?)?;
/// assert_eq!(narrow.bytes().len(), 8);
/// assert_eq!(narrow.matrix()?.row(1)?.to_vec(Target::default()), [3.0, 4.0]);
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor<S = Bytes> {
    dtype: DType,
    shape: Shape,
    scale: f32,
    storage: S,
}

impl<S: Storage> Tensor<S> {
    /// A tensor of the bytes in `storage`, which are not copied.
    ///
    /// # Errors
    ///
    /// It fails unless `storage` holds whole values, at a suitable address, and as many as the
    /// shape.
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>, storage: S) -> Result<Self, Error> {
        let shape = Shape::new(shape)?;
        let bytes = storage.bytes();
        if dtype.bits().is_some_and(|bits| bits % 8 == 0 && !bytes.len().is_multiple_of(bits / 8)) {
            return Err(ErrorKind::PartialValue { dtype, bytes: bytes.len() }.into());
        }
        Dense { dtype, shape: &shape, scale: 1.0, bytes }.check_alignment()?;
        check_size(dtype, &shape, bytes)?;
        Ok(Self { dtype, shape, scale: 1.0, storage })
    }

    /// A tensor of numbers from a `Vec`, a slice, or any other storage that lends them.
    ///
    /// # Errors
    ///
    /// It fails unless there are as many as the shape has.
    pub fn from_values<T: Element>(shape: impl AsRef<[usize]>, values: S) -> Result<Self, Error>
    where
        S: AsRef<[T]>,
    {
        Self::new(T::DTYPE, shape, values)
    }

    /// Sets what the decoded values are multiplied by. Only types with a codec, and ggml's, have a scale.
    ///
    /// # Errors
    ///
    /// It fails if the scale is not finite, or is other than 1 for any other type.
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
    ///
    /// # Errors
    ///
    /// It fails if they have another type, or a scale.
    pub fn values<T: Element>(&self) -> Result<&[T], Error> {
        self.dense().values()
    }

    /// Each value with its index, as [`SparseTensor::pairs`](crate::SparseTensor::pairs) gives them.
    ///
    /// # Errors
    ///
    /// It fails as [`values`](Self::values) does.
    pub fn pairs<T: Element>(&self) -> Result<impl ExactSizeIterator<Item = (usize, T)>, Error> {
        Ok(self.values()?.iter().copied().enumerate())
    }

    /// The values of a string tensor. They need not be UTF-8.
    ///
    /// # Errors
    ///
    /// It fails if the type is another.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &[u8]> + Clone, Error> {
        self.dense().expect(DType::String)?;
        let (ends, text) = self.bytes().split_at(8 * self.shape.count());
        let ends: &[u64] = view(ends);
        Ok((0..ends.len()).map(|i| {
            &text[i.checked_sub(1).map_or(0, |before| ends[before]) as usize..ends[i] as usize]
        }))
    }

    /// The values as one run, if the type has a codec.
    ///
    /// # Errors
    ///
    /// It fails if the type has no [`Codec`].
    pub fn stream(&self) -> Result<Stream<'_>, Error> {
        self.dense().stream()
    }

    /// The values as a matrix of [`Shape::rows_and_cols`], if the type has a codec.
    ///
    /// # Errors
    ///
    /// It fails if the type has no [`Codec`].
    pub fn matrix(&self) -> Result<Matrix<'_>, Error> {
        self.dense().matrix()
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

    fn dense(&self) -> Dense<'_> {
        Dense { dtype: self.dtype, shape: &self.shape, scale: self.scale, bytes: self.bytes() }
    }
}

impl Tensor {
    /// Encodes `values` with `codec`, choosing the scale.
    ///
    /// # Errors
    ///
    /// It fails unless there are as many values as the shape has, or if the codec cannot hold one.
    pub fn encode(codec: Codec, shape: impl AsRef<[usize]>, values: &[f32]) -> Result<Self, Error> {
        let encoded = Encoded::new(Target::default(), codec, values)?;
        let shape = Tensor::from_values(shape, values)?.shape;
        Self::new(codec.into(), shape, Buffer::copy_of(encoded.bytes())?.into())?
            .with_scale(encoded.stream().scale())
    }

    /// A string tensor.
    ///
    /// # Errors
    ///
    /// It fails unless there are as many strings as the shape has.
    pub fn from_strings(
        shape: impl AsRef<[usize]>,
        strings: &[impl AsRef<[u8]>],
    ) -> Result<Self, Error> {
        let shape = Shape::new(shape)?;
        if strings.len() != shape.count() {
            let strings = counted(strings.len(), "string");
            return Err(Error::invalid(format!("the shape {shape} cannot hold {strings}")));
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
