//! The weighted mean.

use packmat_simd::Target;
use packmat_tensor::{Entry, ErrorKind, Shape, Tensor};

use super::{check_weight, floats};
use crate::Error;
use crate::scratch::try_zeros;

/// The weighted mean of tensors of real numbers, accumulated in f64.
///
/// ```
/// use packmat_kernels::aggregate::WeightedMean;
/// use packmat_kernels::tensor::{Entry, Tensor};
///
/// let mut mean = WeightedMean::new([1])?;
/// for (value, weight) in [(1.0f32, 3.0), (5.0, 1.0)] {
///     mean.add(&Entry::new("update", Tensor::from_values([1], vec![value])?), weight)?;
/// }
/// assert_eq!(mean.finish()?.values::<f64>()?, [2.0]);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WeightedMean {
    shape: Shape,
    sums: Vec<f64>,
    total_weight: f64,
    target: Target,
}

impl WeightedMean {
    /// A mean of no tensors yet.
    ///
    /// # Errors
    ///
    /// It fails if the shape is past the limits, or if there is not enough memory.
    pub fn new(shape: impl AsRef<[usize]>) -> Result<Self, Error> {
        let shape = Shape::new(shape)?;
        Ok(Self {
            sums: try_zeros(shape.count())?,
            shape,
            total_weight: 0.0,
            target: Target::default(),
        })
    }

    /// Uses another target than the default.
    #[must_use]
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Adds a tensor with a positive weight.
    ///
    /// # Errors
    ///
    /// It fails if the tensor has another shape or cannot be read as real numbers, or unless the
    /// weight and the new total are positive and finite.
    pub fn add(&mut self, entry: &Entry, weight: f64) -> Result<(), Error> {
        check_weight(weight)?;
        check_weight(self.total_weight + weight)?;
        floats::add_entry(self.target, &mut self.sums, entry.expect_shape(&self.shape)?, weight)?;
        self.total_weight += weight;
        Ok(())
    }

    /// Adds all that `other` has been given.
    ///
    /// # Errors
    ///
    /// It fails if the shapes differ, or if the total weight would be infinite.
    pub fn merge(&mut self, other: &Self) -> Result<(), Error> {
        if other.shape != self.shape {
            let expected = self.shape.clone();
            let found = other.shape.clone();
            return Err(Error::Tensor(ErrorKind::WrongShape { expected, found }.into()));
        }
        if other.total_weight > 0.0 {
            check_weight(self.total_weight + other.total_weight)?;
        }
        self.sums.iter_mut().zip(&other.sums).for_each(|(sum, other)| *sum += other);
        self.total_weight += other.total_weight;
        Ok(())
    }

    /// The sum of the weights so far.
    pub fn total_weight(&self) -> f64 {
        self.total_weight
    }

    /// The mean, as f64.
    ///
    /// # Errors
    ///
    /// It fails if nothing has been added.
    pub fn finish(mut self) -> Result<Tensor, Error> {
        check_weight(self.total_weight)?;
        self.sums.iter_mut().for_each(|sum| *sum /= self.total_weight);
        Ok(Tensor::from_values(self.shape, self.sums)?.into_shared())
    }
}
