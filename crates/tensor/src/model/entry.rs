//! A named tensor of a model, wherever its values come from.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::model::transpose::Orientation;
use crate::model::trellis::StoredTrellis;
use crate::types::tensor::{check_rows, check_scale, check_size};
use crate::{BlockSparse, Bytes, DType, Error, ErrorKind, Shape, SparseTensor, Storage, Tensor};

/// Which of a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorLayout {
    /// All of them: a [`Tensor`].
    Dense,
    /// Some blocks: a [`BlockSparse`].
    BlockSparse,
    /// Some values: a [`SparseTensor`].
    Sparse,
    /// All of them, transformed and interleaved by a [`Trellis`](crate::Trellis) codec. They are no
    /// [`Tensor`] or [`Matrix`](crate::Matrix), but [`Entry::read_f32`] reads them and `Product::of` multiplies them.
    Trellis,
}

impl fmt::Display for TensorLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dense => "dense",
            Self::BlockSparse => "block-sparse",
            Self::Sparse => "sparse",
            Self::Trellis => "trellis-coded",
        })
    }
}

type Compute = dyn Fn(usize, &mut [u8]) -> Result<(), Error> + Send + Sync;

/// The rare kinds are boxed, since a model may have 100,000 entries and several views of each.
#[derive(Clone)]
pub(crate) enum Content {
    /// At any alignment.
    Stored(Bytes),
    /// With the whole result, once something has borrowed it.
    Computed(Arc<Compute>, Arc<OnceLock<Bytes>>),
    BlockSparse(Box<BlockSparse>),
    Sparse(Box<SparseTensor>),
    Trellis(Box<StoredTrellis>),
    Unknown(Box<Unknown>),
}

/// Bytes that a later release, or another program, knows how to read.
#[derive(Clone)]
pub(crate) struct Unknown {
    pub(super) bytes: Bytes,
    /// What is not known, such as "type 77".
    what: String,
}

/// A named tensor in any [`TensorLayout`]. A [`Tensor`] is only dense and lies in memory, while an entry may
/// also be computed on demand. Cloning one copies neither its values nor its name.
///
/// ```
/// use packmat_tensor::{Codec, DType, Entry, Tensor};
///
/// let entry = Entry::new("up", Tensor::encode(Codec::Sfp, [2, 2], &[1.0, 0.5, -1.0, 0.25])?);
/// assert_eq!(entry.expect_shape([2, 2])?.dtype(), DType::Sfp);
/// // This works in every layout and codec.
/// assert_eq!(entry.to_f32()?, [1.0, 0.5, -1.0, 0.25]);
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Entry {
    pub(crate) name: Arc<str>,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) source_dtype: DType,
    pub(crate) scale: f32,
    pub(crate) orientation: Orientation,
    pub(crate) content: Content,
    pub(crate) checksum: Option<u32>,
    pub(crate) file: Option<Arc<Path>>,
}

impl Entry {
    pub(crate) fn with_content(
        name: impl Into<String>,
        dtype: DType,
        shape: Shape,
        content: Content,
    ) -> Self {
        let source_dtype = if dtype.is_compressed() { DType::F32 } else { dtype };
        Self {
            name: Arc::from(name.into()),
            shape,
            dtype,
            source_dtype,
            scale: 1.0,
            orientation: Orientation::default(),
            content,
            checksum: None,
            file: None,
        }
    }

    /// Names a dense tensor.
    pub fn new(
        name: impl Into<String>,
        tensor: Tensor<impl Storage + Send + Sync + 'static>,
    ) -> Self {
        let dtype = tensor.dtype();
        let shape = tensor.shape().clone();
        let scale = tensor.scale();
        Self {
            scale,
            ..Self::with_content(
                name,
                dtype,
                shape,
                Content::Stored(tensor.into_shared().into_storage()),
            )
        }
    }

    /// Names a block-sparse matrix.
    pub fn from_block_sparse(name: impl Into<String>, matrix: BlockSparse) -> Self {
        Self::with_content(
            name,
            matrix.dtype(),
            matrix.shape().clone(),
            Content::BlockSparse(Box::new(matrix)),
        )
    }

    /// Names a sparse tensor.
    pub fn from_sparse(name: impl Into<String>, tensor: SparseTensor) -> Self {
        let dtype = tensor.dtype();
        let shape = tensor.shape().clone();
        Self::with_content(name, dtype, shape, Content::Sparse(Box::new(tensor)))
    }

    /// Names dense values as they lie in a file, at any alignment.
    ///
    /// # Errors
    ///
    /// It fails if the shape is past the limits, or unless its values take exactly these bytes.
    pub fn from_bytes(
        name: &str,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        bytes: Bytes,
    ) -> Result<Self, Error> {
        let checked =
            Shape::new(shape).and_then(|shape| check_size(dtype, &shape, &bytes).map(|()| shape));
        Ok(Self::with_content(
            name,
            dtype,
            checked.map_err(|error| error.in_tensor(name))?,
            Content::Stored(bytes),
        ))
    }

    /// Names bytes that cannot be read, because `what` is unknown.
    #[doc(hidden)]
    pub fn unknown(name: &str, shape: Shape, bytes: Bytes, what: String) -> Self {
        let content = Content::Unknown(Box::new(Unknown { bytes, what }));
        Self::with_content(name, DType::Unknown, shape, content)
    }

    /// Fails, and says why, if the type is [`DType::Unknown`].
    #[doc(hidden)]
    pub fn expect_known(&self) -> Result<(), Error> {
        let Content::Unknown(unknown) = &self.content else { return Ok(()) };
        let what = &unknown.what;
        Err(self.locate(Error::unsupported(format!("its {what} is unknown; upgrade packmat"))))
    }

    /// Fails, and says why, if the values cannot be read: their type is unknown, or is one of ggml's
    /// that are only listed and copied.
    #[doc(hidden)]
    pub fn expect_readable(&self) -> Result<(), Error> {
        match self.dtype {
            DType::Ggml(codec) => codec.check_readable().map_err(|error| self.locate(error)),
            _ => self.expect_known(),
        }
    }

    /// Names dense values that are made on demand, so that a model can be transformed without
    /// being in memory. `compute(start, out)` fills `out` with the bytes of the values from `start`
    /// on. Both ends lie between bytes and between groups, or at the end of the tensor.
    ///
    /// # Errors
    ///
    /// It fails for strings, trellis codecs and unknown types, and for rows that are not whole
    /// blocks of one of ggml's types.
    pub fn computed(
        name: &str,
        dtype: DType,
        shape: Shape,
        compute: impl Fn(usize, &mut [u8]) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        if matches!(dtype, DType::String | DType::Trellis(_) | DType::Unknown) {
            let message = format!("{dtype} values cannot be computed on demand");
            return Err(Error::unsupported(message).in_tensor(name));
        }
        check_rows(dtype, &shape).map_err(|error| error.in_tensor(name))?;
        Ok(Self::with_content(
            name,
            dtype,
            shape,
            Content::Computed(Arc::new(compute), Arc::default()),
        ))
    }

    /// The same values with no checksum to check, and with no share in what its clones have computed. So
    /// whatever it computes is freed with it.
    #[must_use]
    #[doc(hidden)]
    pub fn detached(&self) -> Self {
        let content = match &self.content {
            Content::Computed(compute, _) => Content::Computed(Arc::clone(compute), Arc::default()),
            other => other.clone(),
        };
        Self { content, checksum: None, ..self.clone() }
    }

    /// The same values under another name.
    #[must_use]
    pub fn renamed(self, name: impl Into<String>) -> Self {
        Self { name: Arc::from(name.into()), ..self }
    }

    /// The same dense values in another shape with as many. In a new shape they no longer count as
    /// [transposed](Self::is_transposed).
    ///
    /// # Errors
    ///
    /// It fails if the tensor is not dense, if the number of values differs, or if rows would end
    /// inside one of ggml's blocks.
    pub fn reshaped(self, shape: impl AsRef<[usize]>) -> Result<Self, Error> {
        self.expect_layout(TensorLayout::Dense)?;
        let shape = Shape::new(shape)?;
        if shape.count() != self.shape.count() {
            return Err(
                self.locate(ErrorKind::WrongShape { expected: shape, found: self.shape.clone() })
            );
        }
        check_rows(self.dtype, &shape).map_err(|error| self.locate(error))?;
        let orientation =
            if shape == self.shape { self.orientation } else { Orientation::default() };
        Ok(Self { orientation, shape, ..self })
    }

    /// Sets what the decoded values are multiplied by. Only dense types with a codec, and ggml's,
    /// have a scale.
    ///
    /// # Errors
    ///
    /// It fails if the scale is not finite, or is other than 1 for any other tensor.
    pub fn with_scale(self, scale: f32) -> Result<Self, Error> {
        if scale != 1.0 {
            self.expect_layout(TensorLayout::Dense)?;
        }
        check_scale(self.dtype, scale).map_err(|error| self.locate(error))?;
        Ok(Self { scale, ..self })
    }

    /// Sets the type that unpacking restores: the stored one, or a plain float for real numbers.
    ///
    /// # Errors
    ///
    /// It fails for any other type, and for a compressed one.
    pub fn with_source_dtype(self, source_dtype: DType) -> Result<Self, Error> {
        if source_dtype.is_compressed()
            || source_dtype != self.dtype && !(source_dtype.is_plain_float() && self.is_real())
        {
            return Err(self.locate(Error::invalid(format!(
                "{} values cannot come from {source_dtype}",
                self.dtype
            ))));
        }
        Ok(Self { source_dtype, ..self })
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dimensions, as if all values were stored.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The stored type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The type that the values had before they were packed.
    pub fn source_dtype(&self) -> DType {
        self.source_dtype
    }

    /// What the decoded values are multiplied by.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// Which values are stored.
    pub fn layout(&self) -> TensorLayout {
        match self.content {
            Content::Stored(_) | Content::Computed(..) | Content::Unknown(_) => TensorLayout::Dense,
            Content::BlockSparse(_) => TensorLayout::BlockSparse,
            Content::Sparse(_) => TensorLayout::Sparse,
            Content::Trellis(_) => TensorLayout::Trellis,
        }
    }

    /// The bytes that it takes in an `.sbs` file.
    pub fn stored_bytes(&self) -> usize {
        self.parts().map_or(self.dtype.size_of(self.shape.count()), |parts| {
            parts.iter().map(|part| part.len()).sum()
        })
    }

    /// This entry, if it has the shape that the caller needs.
    ///
    /// # Errors
    ///
    /// It fails if the shape is another, and names both.
    pub fn expect_shape(&self, shape: impl AsRef<[usize]>) -> Result<&Self, Error> {
        if *self.shape == *shape.as_ref() {
            return Ok(self);
        }
        Err(self.locate(ErrorKind::WrongShape {
            expected: Shape::new(shape)?,
            found: self.shape.clone(),
        }))
    }

    /// The bias, if this is a block-sparse layer with one.
    pub fn bias(&self) -> Option<&[f32]> {
        if let Content::BlockSparse(matrix) = &self.content { matrix.bias() } else { None }
    }

    /// Fails if there is a bias, which a single dense tensor would lose.
    #[doc(hidden)]
    pub fn expect_no_bias(&self) -> Result<(), Error> {
        let advice = "a dense tensor cannot hold its bias; take both from `Store::unpacked`";
        self.bias().map_or(Ok(()), |_| Err(self.locate(Error::unsupported(advice))))
    }

    /// Whether it holds real numbers. Those can be read as f32 and encoded anew, unless their type is
    /// one of [ggml's](crate::Ggml) that are only listed and copied.
    pub fn is_real(&self) -> bool {
        self.dtype.is_float() || matches!(self.dtype, DType::Fixed16(_))
    }

    fn expect_layout(&self, expected: TensorLayout) -> Result<(), Error> {
        self.expect_known()?;
        if self.layout() == expected { Ok(()) } else { Err(self.wrong_layout(expected)) }
    }

    pub(super) fn wrong_layout(&self, expected: TensorLayout) -> Error {
        self.locate(ErrorKind::WrongLayout { expected, found: self.layout() })
    }

    /// Adds this entry's name and file to an error.
    #[doc(hidden)]
    pub fn locate(&self, error: impl Into<Error>) -> Error {
        let error = error.into().in_tensor(self.name());
        if let Some(file) = &self.file { error.in_file(file) } else { error }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry({:?}, {} {} {})", self.name, self.layout(), self.dtype, self.shape)
    }
}
