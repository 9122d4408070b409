//! The calls that multiply, and the threads and the memory that they use.

use std::fmt;
use std::sync::Mutex;

use super::driver::Driver;
use super::inputs::Source;
use crate::rows::AnyRows;
use crate::scratch::Spare;
use crate::threads::{Executor, Workers};
use crate::{Convolution, Error, Float, Output, Routing, Rows, Threads};

/// Runs products: several at once, routed to experts, or over the patches of images. It also runs
/// [attention](Self::attend).
///
/// It costs nothing to make. By default it works as [`Product::apply`](crate::Product::apply) does, in the
/// current rayon pool and in memory that each thread keeps. No result depends on the threads. A call that
/// fails leaves its outputs untouched.
///
/// ```
/// use packmat_kernels::tensor::Matrix;
/// use packmat_kernels::{Activation, Engine, Product, Rows, RowsMut, Workspace};
///
/// let gate = Product::new(Matrix::new(&[1.0f32, 1.0, -1.0, -1.0][..], 2, 2)?);
/// let up = Product::new(Matrix::new(&[2.0f32, 0.0, 0.0, 2.0][..], 2, 2)?);
/// let mut hidden = [0.0; 2];
/// let gated = up.to(RowsMut::new(&mut hidden, 2)?).gated_by(gate.activation(Activation::Relu));
///
/// let mut workspace = Workspace::default();
/// Engine::new().workspace(&mut workspace).multiply(Rows::new(&[3.0, 4.0], 2)?, &mut [gated])?;
/// assert_eq!(hidden, [7.0 * 6.0, 0.0]);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Default)]
pub struct Engine<'a> {
    executor: Executor<'a>,
    workspace: Option<&'a mut Workspace>,
}

/// The memory of an [`Engine`]'s calls, for all their threads. It starts empty, grows when a call needs
/// more than any before, and is freed when it is dropped. Its size follows from the width of the inputs
/// and the number of threads, and is a few megabytes for a large model.
#[derive(Default)]
pub struct Workspace {
    of_caller: Spare,
    of_threads: Vec<Mutex<Spare>>,
}

impl<'a> Engine<'a> {
    /// The default engine.
    pub fn new() -> Self {
        Self::default()
    }

    /// Works on the caller's threads, and never in rayon's pool.
    #[must_use]
    pub fn threads(self, threads: &'a dyn Threads) -> Self {
        Self { executor: Executor::Lent(threads), ..self }
    }

    /// Works in the caller's memory, so that no thread keeps any.
    #[must_use]
    pub fn workspace(self, workspace: &'a mut Workspace) -> Self {
        Self { workspace: Some(workspace), ..self }
    }

    /// Multiplies `x`, `[batch, cols]`, with the product of each output, such as those for the queries, the
    /// keys and the values. Each output is `[batch, rows]`.
    ///
    /// Their work is shared out together, in one parallel region for each part of the batch. Products of
    /// one type and precision usually share the rounding and rearranging of `x`, but each trellis-coded
    /// tensor has a transform of its own.
    ///
    /// # Errors
    ///
    /// It fails if a shape or a bias does not fit, and for a stack of experts.
    pub fn multiply<T: Float>(
        &mut self,
        x: Rows<'_, T>,
        outputs: &mut [Output<'_>],
    ) -> Result<(), Error> {
        self.multiply_any(x.of_any_type(), outputs)
    }

    fn multiply_any(&mut self, x: AnyRows<'_>, outputs: &mut [Output<'_>]) -> Result<(), Error> {
        let [batch, _] = x.shape();
        for Output { factors, destination } in &*outputs {
            let [rows, cols] = factors.product.shape();
            factors.check()?;
            factors.product.weights.expect_single()?;
            Error::check_shape("the input", [batch, cols], x.shape())
                .and_then(|()| Error::check_shape("the output", [batch, rows], destination.shape()))
                .map_err(|error| factors.product.explain(error))?;
        }
        self.drive(|driver| driver.run_one_batch(&Source::Rows(x), 0..batch, outputs));
        Ok(())
    }

    /// Multiplies each token with the experts that it chose, from a [stack](crate::Weights::experts).
    ///
    /// The output has a row for each choice, in the order of `routing`. `x` has a row for each token, as the
    /// gate and the up projection take it, or for each choice, as the down projection does. Weighting a
    /// token's results and adding them up is left to the caller.
    ///
    /// ```
    /// use packmat_kernels::tensor::Matrix;
    /// use packmat_kernels::{Engine, Product, Routing, Rows, RowsMut, Weights};
    ///
    /// let stack = Weights::from(Matrix::new(&[1.0f32, 10.0, 100.0][..], 3, 1)?).experts(3)?;
    /// let routing = Routing::new(&[2, 0, 0, 1], 2)?;
    /// let mut y = [0.0; 4];
    /// let output = Product::new(stack).to(RowsMut::new(&mut y, 1)?);
    /// Engine::new().multiply_routed(Rows::new(&[2.0, 3.0], 1)?, routing, output)?;
    /// assert_eq!(y, [200.0, 2.0, 3.0, 30.0]);
    /// # Ok::<(), packmat_kernels::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// It fails if the stack lacks an expert that was chosen, or if a shape or a bias does not fit.
    pub fn multiply_routed<T: Float>(
        &mut self,
        x: Rows<'_, T>,
        routing: Routing<'_>,
        output: Output<'_>,
    ) -> Result<(), Error> {
        self.drive(|driver| routing.multiply(driver, x.of_any_type(), output))
    }

    /// Convolves images with filters of `[out, in, k…]`, as [`View::Convolution`](crate::View::Convolution)
    /// gives them. [`Channels`](crate::Channels) says what the rows of `x` and of the output are.
    ///
    /// ```
    /// use packmat_kernels::tensor::Matrix;
    /// use packmat_kernels::{Convolution, Engine, Product, Rows, RowsMut};
    ///
    /// let filter = Product::new(Matrix::new(&[1.0f32, 0.0, -1.0][..], 1, 3)?);
    /// let convolution = Convolution::new([4], [3]).padding([1]);
    /// let mut y = [0.0; 4];
    /// let x = Rows::new(&[1.0, 2.0, 4.0, 8.0], 4)?;
    /// Engine::new().convolve(x, &convolution, filter.to(RowsMut::new(&mut y, 4)?))?;
    /// assert_eq!(y, [-2.0, -3.0, -6.0, 4.0]);
    /// # Ok::<(), packmat_kernels::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// It fails as [`Convolution::output_size`] does, or if a shape or a bias does not fit.
    pub fn convolve<T: Float, const D: usize>(
        &mut self,
        x: Rows<'_, T>,
        convolution: &Convolution<D>,
        output: Output<'_>,
    ) -> Result<(), Error> {
        self.drive(|driver| {
            convolution.in_two_dimensions().multiply(driver, x.of_any_type(), output)
        })
    }

    fn drive<R>(&mut self, work: impl FnOnce(&mut Driver<'_>) -> R) -> R {
        self.with_workers(|workers| work(&mut Driver { workers }))
    }

    pub(crate) fn with_workers<R>(&mut self, work: impl FnOnce(Workers<'_>) -> R) -> R {
        let executor = self.executor;
        match &mut self.workspace {
            Some(Workspace { of_caller, of_threads }) => {
                of_caller.lend(|| work(Workers { executor, memory: Some(of_threads) }))
            }
            None => work(Workers { executor, memory: None }),
        }
    }
}

impl fmt::Debug for Engine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").finish_non_exhaustive()
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace").finish_non_exhaustive()
    }
}
