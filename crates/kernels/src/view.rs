//! The ways in which a tensor can be a layer's weights.

/// How [`Product::of_view`](crate::Product::of_view) sees a tensor as a matrix. Nothing is copied.
///
/// ```
/// use packmat_kernels::tensor::{Entry, Tensor};
/// use packmat_kernels::{Product, View};
///
/// let weights = Entry::new("w", Tensor::from_values([4, 3, 5], vec![1.0f32; 60])?);
/// assert_eq!(Product::of_view(&weights, View::Plain)?.shape(), [12, 5]);
/// assert_eq!(Product::of_view(&weights, View::Convolution)?.shape(), [4, 15]);
/// assert_eq!(Product::of_view(&weights, View::Expert(2))?.shape(), [3, 5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum View {
    /// `[out, in]`, as `torch.nn.Linear` has it. Further dimensions in front count as outputs.
    #[default]
    Plain,
    /// `[in, out]`, as GPT-2 has it: see [`Product::untransposed`](crate::Product::untransposed).
    Untransposed,
    /// `[out, in, k…]`. Each input is a patch of `in * k…` values, in that order.
    Convolution,
    /// One matrix of a stack `[experts, out, in]`.
    Expert(usize),
}
