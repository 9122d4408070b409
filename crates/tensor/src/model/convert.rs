//! Reading an entry's values as another type.

use std::cmp::Ordering;
use std::ops::Range;

use bytemuck::pod_read_unaligned;
use half::f16;
use packmat_codecs::ggml::GgmlMatrix;

use crate::model::entry::Content;
use crate::pieces::{TASK, ranges};
use crate::scratch::{with_bytes, with_values};
use crate::types::fp8;
use crate::{DType, Entry, Error, Stream, Target, TensorLayout, threads};

impl Entry {
    /// Whether [`read_f32`](Self::read_f32) works: not for strings, complex numbers, or floats of
    /// fewer than 8 bits. Those of ggml's types that are only listed and copied do count.
    #[doc(hidden)]
    pub fn is_numeric(&self) -> bool {
        self.is_real() || plain_to_f32(self.dtype, &[], &mut []).is_some()
    }

    /// Fills `out` with the real values from index `start` of the dense flattening on. Wider types
    /// are rounded, and an f64 past the range of f32 becomes infinite.
    ///
    /// # Errors
    ///
    /// It fails if the tensor has no such values, or if its type cannot be read as numbers.
    pub fn read_f32(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let count = self.shape.count();
        let end = start.saturating_add(out.len());
        if end > count {
            return Err(self.locate(packmat_codecs::Error::Range { range: start..end, len: count }));
        }
        self.expect_readable()?;
        let group = self.dtype.group_len();
        let groups = start / group * group..end.next_multiple_of(group).min(count);
        let offsets = self.dtype.size_of(groups.start)..self.dtype.size_of(groups.end);
        match &self.content {
            Content::BlockSparse(matrix) => {
                matrix.read_dense(start, out);
                Ok(())
            }
            Content::Trellis(stored) => {
                Ok(stored.matrix()?.decode(Target::default(), start, out)?)
            }
            Content::Stored(bytes) => self.decode(&bytes[offsets], groups, start, out),
            _ if self.dtype == DType::F32 && self.scale == 1.0 => {
                self.read_bytes(start, bytemuck::cast_slice_mut(out))
            }
            _ => with_bytes(offsets.len(), |bytes| {
                self.read_bytes(groups.start, bytes)?;
                self.decode(bytes, groups, start, out)
            }),
        }
    }

    /// Decodes the values from `start` on. `bytes` are those of the values `groups`.
    fn decode(
        &self,
        bytes: &[u8],
        groups: Range<usize>,
        start: usize,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let skipped = start - groups.start;
        if let DType::Ggml(codec) = self.dtype {
            let blocks = GgmlMatrix::new(codec, bytes, [1, groups.len()], self.scale)?;
            return Ok(blocks.decode(Target::default(), skipped, out)?);
        }
        let Some(codec) = self.dtype.codec() else {
            let unreadable = || {
                self.locate(Error::unsupported(format!("{} cannot be read as numbers", self.dtype)))
            };
            return plain_to_f32(self.dtype, bytes, out).ok_or_else(unreadable);
        };
        let stream = Stream::new(codec, bytes, groups.len())?.with_scale(self.scale);
        Ok(stream.slice(skipped..skipped + out.len())?.decode(Target::default(), out)?)
    }

    /// Like [`read_f32`](Self::read_f32), for values that `dtype` will round again.
    ///
    /// An f64 that fell on a tie of the codec would then be rounded the wrong way. So one that f32
    /// cannot hold gets the neighbour whose last bit is odd, which is never a tie.
    pub(crate) fn read_for(
        &self,
        dtype: DType,
        start: usize,
        out: &mut [f32],
    ) -> Result<(), Error> {
        self.read_f32(start, out)?;
        if self.dtype != DType::F64 {
            return Ok(());
        }
        let exact = self.read_exactly(start..start + out.len())?;
        for (index, (value, (wide, _))) in (start..).zip(out.iter_mut().zip(exact)) {
            if wide.is_finite() != value.is_finite() {
                let message = format!("value {index} is {wide:e}, which is too large for {dtype}");
                return Err(self.locate(Error::invalid(message)));
            }
            if dtype != DType::F32 && value.to_bits().is_multiple_of(2) {
                match wide.partial_cmp(&f64::from(*value)) {
                    Some(Ordering::Less) => *value = value.next_down(),
                    Some(Ordering::Greater) => *value = value.next_up(),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// All the real values, in row-major order.
    ///
    /// # Errors
    ///
    /// It fails if the type cannot be read as numbers, or if there is not enough memory.
    pub fn to_f32(&self) -> Result<Vec<f32>, Error> {
        let mut values = Vec::new();
        values
            .try_reserve_exact(self.shape.count())
            .map_err(|error| self.locate(std::io::Error::from(error)))?;
        values.resize(self.shape.count(), 0.0);
        self.read_f32(0, &mut values)?;
        Ok(values)
    }

    /// The same values, dense and as `dtype`, decoded on demand. Real numbers can become f16,
    /// bf16, f32 or f64; other types only stay as they are. Checksums are not consulted.
    ///
    /// # Errors
    ///
    /// It fails for any other pair of types, and if the type cannot be read.
    pub fn decoded(&self, dtype: DType) -> Result<Self, Error> {
        self.expect_readable()?;
        let source = self.clone();
        let unchanged = dtype == self.dtype && self.scale == 1.0 && !dtype.is_compressed();
        let decoded = match self.layout() {
            TensorLayout::Dense if unchanged => Ok(Self { source_dtype: dtype, ..source }),
            TensorLayout::Sparse if unchanged => {
                Self::computed(&self.name, dtype, self.shape.clone(), move |start, out| {
                    source.read_bytes(start, out)
                })
            }
            _ if self.is_real() && dtype.is_plain_float() => {
                Self::computed(&self.name, dtype, self.shape.clone(), move |start, out| {
                    threads::for_each_chunk(out, dtype.size_of(TASK), |offset, out| {
                        source.read_as(dtype, start + offset / dtype.size_of(1), out)
                    })
                })
            }
            _ => Err(self.locate(Error::unsupported(format!(
                "{} cannot be decoded to {dtype}",
                self.dtype
            )))),
        };
        Ok(Self { orientation: self.orientation, file: self.file.clone(), ..decoded? })
    }

    /// Whether two dense tensors have the same type, shape, scale and bytes.
    ///
    /// # Errors
    ///
    /// It fails if the bytes have to be compared, but one of the tensors is block-sparse,
    /// trellis-coded or of an unknown type, or cannot be computed.
    #[doc(hidden)]
    pub fn same_bytes(&self, other: &Self) -> Result<bool, Error> {
        if (self.dtype, &self.shape, self.scale) != (other.dtype, &other.shape, other.scale) {
            return Ok(false);
        }
        if self.dtype == DType::String {
            return Ok(self.tensor()?.bytes() == other.tensor()?.bytes());
        }
        for range in ranges(self.shape.count(), TASK) {
            let [mut a, mut b] = [0; 2].map(|_| vec![0; self.dtype.size_of(range.len())]);
            self.read_bytes(range.start, &mut a)?;
            other.read_bytes(range.start, &mut b)?;
            if a != b {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether two tensors of one shape hold the same numbers, whatever their types.
    ///
    /// # Errors
    ///
    /// It fails if one of them cannot be read.
    #[doc(hidden)]
    pub fn same_values(&self, other: &Self) -> Result<bool, Error> {
        if (&self.shape, self.is_transposed()) != (&other.shape, other.is_transposed()) {
            return Ok(false);
        }
        let is_stored_alike =
            (self.dtype, self.scale, self.layout()) == (other.dtype, other.scale, other.layout());
        if is_stored_alike && self.parts().is_some() && self.parts() == other.parts() {
            return Ok(true);
        }
        if !self.is_numeric() || !other.is_numeric() {
            return self.same_bytes(other);
        }
        for range in ranges(self.shape.count(), TASK) {
            let mut pairs =
                self.read_exactly(range.clone())?.into_iter().zip(other.read_exactly(range)?);
            if !pairs.all(|(a, b)| a == b || a.0.is_nan() && b.0.is_nan()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The values as the nearest f64 and what is left over, which tells any two numbers apart.
    pub(crate) fn read_exactly(&self, range: Range<usize>) -> Result<Vec<(f64, i128)>, Error> {
        let integer = |x: i128| (x as f64, x - x as f64 as i128);
        let exactly: &dyn Fn(&[u8]) -> (f64, i128) = match self.dtype {
            DType::F64 => &|bytes| (pod_read_unaligned(bytes), 0),
            DType::Int64 => &|bytes| integer(pod_read_unaligned::<i64>(bytes).into()),
            DType::UInt64 => &|bytes| integer(pod_read_unaligned::<u64>(bytes).into()),
            DType::Int32 => &|bytes| integer(pod_read_unaligned::<i32>(bytes).into()),
            DType::UInt32 => &|bytes| integer(pod_read_unaligned::<u32>(bytes).into()),
            _ => {
                let mut values = vec![0.0; range.len()];
                self.read_f32(range.start, &mut values)?;
                return Ok(values.into_iter().map(|x| (x.into(), 0)).collect());
            }
        };
        let mut bytes = vec![0; self.dtype.size_of(range.len())];
        self.read_bytes(range.start, &mut bytes)?;
        Ok(bytes.chunks(self.dtype.size_of(1)).map(exactly).collect())
    }

    fn read_as(&self, dtype: DType, start: usize, out: &mut [u8]) -> Result<(), Error> {
        with_values(out.len() / dtype.size_of(1), |values| {
            match dtype {
                DType::F16 | DType::Bf16 => self.read_for(dtype, start, values)?,
                _ => self.read_f32(start, values)?,
            }
            let Some(codec) = dtype.codec() else {
                for (to, &value) in out.as_chunks_mut().0.iter_mut().zip(&*values) {
                    *to = f64::from(value).to_le_bytes();
                }
                return Ok(());
            };
            if dtype == DType::F16 && self.source_dtype == dtype {
                // Whatever lies past the source's range is the codec's error.
                let max = f16::MAX.to_f32_const();
                values.iter_mut().filter(|x| x.is_finite()).for_each(|x| *x = x.clamp(-max, max));
            }
            codec
                .encode(Target::default(), values, 1.0, out)
                .map_err(|error| self.locate(error.offset_by(start)))
        })
    }
}

fn plain_to_f32(dtype: DType, bytes: &[u8], out: &mut [f32]) -> Option<()> {
    fn each<T: bytemuck::Pod>(bytes: &[u8], out: &mut [f32], to_f32: impl Fn(T) -> f32) {
        let values = bytes.chunks_exact(size_of::<T>()).map(pod_read_unaligned);
        out.iter_mut().zip(values).for_each(|(to, value)| *to = to_f32(value));
    }
    match dtype {
        DType::F64 => each(bytes, out, |x: f64| x as f32),
        DType::Bool | DType::UInt8 => each::<u8>(bytes, out, f32::from),
        DType::Int8 => each::<i8>(bytes, out, f32::from),
        DType::UInt16 => each::<u16>(bytes, out, f32::from),
        DType::Int16 => each::<i16>(bytes, out, f32::from),
        DType::UInt32 => each(bytes, out, |x: u32| x as f32),
        DType::Int32 => each(bytes, out, |x: i32| x as f32),
        DType::UInt64 => each(bytes, out, |x: u64| x as f32),
        DType::Int64 => each(bytes, out, |x: i64| x as f32),
        DType::Fixed16(format) => each(bytes, out, |x| format.decode(x)),
        _ => {
            let values = fp8::values(dtype)?;
            each(bytes, out, |byte: u8| values[usize::from(byte)]);
        }
    }
    Some(())
}
