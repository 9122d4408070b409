//! The ways in which a tensor can be a layer's weights.

use packmat_tensor::{Entry, TensorLayout};

use super::weights::Weights;
use crate::Error;

/// How [`Product::of_view`](crate::Product::of_view) sees a tensor as a matrix. No view rearranges the
/// values.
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
    /// `[out, in]`, as `torch.nn.Linear` has it. Further dimensions in front count as outputs. A matrix
    /// that is [known](Entry::has_inputs_first) to be `[in, out]` is taken as [`Untransposed`](Self::Untransposed).
    /// One that could be either is refused; pass it [`unoriented`](Entry::unoriented) if it is `[out, in]`.
    #[default]
    Plain,
    /// `[in, out]`, as GPT-2 has it: see [`Product::untransposed`](crate::Product::untransposed). If it
    /// was [transposed](Entry::is_transposed) when it was packed, this still gives the model's own product.
    Untransposed,
    /// `[out, in, k…]`. Each input is a patch of `in * k…` values, in that order, as
    /// [`Engine::convolve`](crate::Engine::convolve) takes them from an image.
    Convolution,
    /// One matrix of a stack `[experts, out, in]`, or of one that is known to be `[experts, in, out]`.
    Expert(usize),
    /// All the matrices of such a stack, for [`Engine::multiply_routed`](crate::Engine::multiply_routed).
    Experts,
}

impl View {
    pub(super) fn of(self, entry: &Entry) -> Result<Weights<'_>, Error> {
        let shape = entry.shape();
        let wrong_shape = |needed: &str| {
            let message = format!("its shape is {shape}, which is not {needed}");
            Err(entry.locate(packmat_tensor::Error::invalid(message)).into())
        };
        let unsupported = |view: &str| {
            let layout = entry.layout();
            let dtype = entry.dtype();
            let message =
                format!("it is {layout} {dtype} of {shape}, which cannot be multiplied as {view}");
            Err(entry.locate(packmat_tensor::Error::unsupported(message)).into())
        };
        let untransposed = |weights| match Weights::untransposed(weights) {
            Some(weights) => Ok(weights),
            None => unsupported("[in, out]; transpose it before it is packed"),
        };
        let plain = Weights::of(entry)?;
        match (self, &shape[..]) {
            (Self::Plain, _) if entry.has_sides_in_doubt() => {
                let message = "GPT-2 has a matrix of this name as [in, out] and other models as [out, in], and neither a config nor a neighbour tells which this is";
                let error = packmat_tensor::Error::for_want_of("untransposed", message);
                Err(entry.locate(error).into())
            }
            (Self::Plain, _) if !entry.has_inputs_first() => Ok(plain),
            (Self::Untransposed, [_, _]) if entry.is_transposed() => Ok(plain),
            (Self::Plain | Self::Untransposed, [_, _]) => untransposed(plain),
            (Self::Plain, _) => unsupported("one matrix, since its experts are [in, out]"),
            (Self::Untransposed, _) => wrong_shape("[in, out]"),
            (Self::Convolution, [_, _]) => Self::Plain.of(entry),
            (Self::Convolution, &[rows, ref filter @ ..]) if !filter.is_empty() => {
                let filters = plain.reshaped([rows, filter.iter().product()])?;
                filters.map_or_else(|| unsupported("a convolution"), Ok)
            }
            (Self::Convolution, _) => wrong_shape("[out, in, k…]"),
            (Self::Experts, [(1..), _, _]) if entry.layout() == TensorLayout::BlockSparse => {
                unsupported("a stack")
            }
            (Self::Experts, &[experts @ (1..), _, _]) => {
                if entry.has_inputs_first() { untransposed(plain)? } else { plain }.experts(experts)
            }
            (Self::Experts, _) => wrong_shape("[experts, out, in]"),
            (Self::Expert(expert), &[experts, _, _]) if expert < experts => {
                Ok(Self::Experts.of(entry)?.expert(expert))
            }
            (Self::Expert(expert), _) => {
                wrong_shape(&format!("[experts, out, in] with an expert {expert}"))
            }
        }
    }
}
