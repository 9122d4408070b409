//! The running sum.

use packmat_simd::Target;
use packmat_tensor::{Buffer, DType, Element, Entry, ErrorKind, Shape, Tensor, TensorLayout};

use super::floats;
use crate::Error;
use crate::scratch::try_zeros;

/// The element-wise sum of tensors: real numbers in f64, and integers exactly in their own type.
///
/// ```
/// use packmat_kernels::aggregate::RunningSum;
/// use packmat_kernels::tensor::{DType, Entry, Tensor};
///
/// let counts = Entry::new("counts", Tensor::from_values([2], vec![1, 20])?);
/// let mut sum = RunningSum::new(DType::Int32, [2])?;
/// sum.add(&counts)?;
/// sum.add(&counts)?;
/// assert_eq!(sum.finish()?.values::<i32>()?, [2, 40]);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RunningSum {
    dtype: DType,
    shape: Shape,
    /// The sums, of any type, padded with zeros to whole words.
    cells: Vec<u64>,
    count: u64,
}

/// Calls `$work` with the integer type of `$dtype`, or evaluates `$other`.
macro_rules! with_integer {
    ($dtype:expr, $work:ident($($argument:expr),*), $other:expr) => {
        match $dtype {
            DType::Int8 => $work::<i8>($($argument),*),
            DType::UInt8 => $work::<u8>($($argument),*),
            DType::Int16 => $work::<i16>($($argument),*),
            DType::UInt16 => $work::<u16>($($argument),*),
            DType::Int32 => $work::<i32>($($argument),*),
            DType::UInt32 => $work::<u32>($($argument),*),
            DType::Int64 => $work::<i64>($($argument),*),
            DType::UInt64 => $work::<u64>($($argument),*),
            _ => $other,
        }
    };
}

trait Integer: Element + Into<i128> + TryFrom<i128> {}
impl<T: Element + Into<i128> + TryFrom<i128>> Integer for T {}

/// Checks every sum before it changes any.
fn add_pairs<T: Integer, I: Iterator<Item = (usize, T)>>(
    cells: &mut [u64],
    pairs: impl Fn() -> Result<I, packmat_tensor::Error>,
) -> Result<(), Error> {
    let sums: &mut [T] = bytemuck::cast_slice_mut(cells);
    let sum = |old: T, value: T, index| {
        T::try_from(old.into() + value.into())
            .map_err(|_| Error::Overflow { index, dtype: T::DTYPE })
    };
    pairs()?.try_for_each(|(index, value)| sum(sums[index], value, index).map(drop))?;
    pairs()?
        .try_for_each(|(index, value)| sum(sums[index], value, index).map(|new| sums[index] = new))
}

fn add_integers<T: Integer>(cells: &mut [u64], entry: &Entry) -> Result<(), Error> {
    if entry.layout() == TensorLayout::Sparse {
        return add_pairs(cells, || {
            entry.sparse()?.pairs::<T>().map_err(|error| entry.locate(error))
        });
    }
    let tensor = entry.tensor()?;
    add_pairs(cells, || tensor.pairs::<T>().map_err(|error| entry.locate(error)))
}

fn merge_integers<T: Integer>(cells: &mut [u64], others: &[u64]) -> Result<(), Error> {
    add_pairs(cells, || Ok(bytemuck::cast_slice::<_, T>(others).iter().copied().enumerate()))
}

fn integer_type<T: Integer>() -> Option<DType> {
    Some(T::DTYPE)
}

impl RunningSum {
    /// Zeros. With an integer `dtype`, inputs must have that type; with a float, any real numbers will do.
    ///
    /// # Errors
    ///
    /// It fails for any other type, if the shape is past the limits, or if there is not enough
    /// memory.
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self, Error> {
        let real = dtype.is_float().then_some(DType::F64);
        let Some(dtype) = with_integer!(dtype, integer_type(), real) else {
            return Err(packmat_tensor::Error::unsupported(format!(
                "{dtype} values cannot be added"
            ))
            .into());
        };
        let shape = Shape::new(shape)?;
        Ok(Self {
            cells: try_zeros(dtype.size_of(shape.count()).div_ceil(8))?,
            dtype,
            shape,
            count: 0,
        })
    }

    /// Adds a tensor.
    ///
    /// # Errors
    ///
    /// It fails if the tensor's shape or type does not suit, or if a sum of integers would
    /// overflow.
    pub fn add(&mut self, entry: &Entry) -> Result<(), Error> {
        let entry = entry.expect_shape(&self.shape)?;
        let cells = &mut self.cells[..];
        with_integer!(
            self.dtype,
            add_integers(cells, entry),
            floats::add_entry(Target::default(), bytemuck::cast_slice_mut(cells), entry, 1.0)
        )?;
        self.count += 1;
        Ok(())
    }

    /// Adds all that `other` has been given.
    ///
    /// # Errors
    ///
    /// It fails if the shapes or the types differ, or if a sum of integers would overflow.
    pub fn merge(&mut self, other: &Self) -> Result<(), Error> {
        if other.dtype != self.dtype {
            return Err(Error::Tensor(
                ErrorKind::WrongType { expected: self.dtype, found: other.dtype }.into(),
            ));
        }
        if other.shape != self.shape {
            return Err(Error::Tensor(
                ErrorKind::WrongShape { expected: self.shape.clone(), found: other.shape.clone() }
                    .into(),
            ));
        }
        with_integer!(self.dtype, merge_integers(&mut self.cells, &other.cells), {
            let add = |(sum, other): (&mut u64, &u64)| {
                *sum = (f64::from_bits(*sum) + f64::from_bits(*other)).to_bits()
            };
            self.cells.iter_mut().zip(&other.cells).for_each(add);
            Ok(())
        })?;
        self.count += other.count;
        Ok(())
    }

    /// How many tensors have been added.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The sum: f64 for real numbers.
    ///
    /// # Errors
    ///
    /// It fails only if there is not enough memory.
    pub fn finish(self) -> Result<Tensor, Error> {
        let bytes = &bytemuck::cast_slice(&self.cells)[..self.dtype.size_of(self.shape.count())];
        Ok(Tensor::new(self.dtype, self.shape, Buffer::copy_of(bytes)?.into())?)
    }
}
