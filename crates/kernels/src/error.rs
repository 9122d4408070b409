//! Operands that do not fit each other.

use packmat_tensor::counted;

/// Why a call failed. Its outputs are untouched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A slice has the wrong length.
    #[error("{operand} has {}, but needs {expected}", counted(found, "value"))]
    Length {
        /// Which slice.
        operand: &'static str,
        /// The length that the other operands imply.
        expected: usize,
        /// Its length.
        found: usize,
    },
    /// The input of a product is not a whole number of rows.
    #[error(
        "the input has {}, which is not a multiple of the matrix's {cols} columns",
        counted(found, "value")
    )]
    Batch {
        /// The input's length.
        found: usize,
        /// The matrix's columns.
        cols: usize,
    },
    /// A sum of integers left their type's range.
    #[error("the sum at index {index} overflows {dtype}")]
    Overflow {
        /// The position in the dense flattening.
        index: usize,
        /// The type.
        dtype: packmat_tensor::DType,
    },
    /// A weight, or the sum of all weights, is not a positive finite number.
    #[error("weights and their sum must be positive and finite, not {0}")]
    Weight(f64),
    /// A name that is no precision's.
    #[error("unknown precision {0:?}; the precisions are exact, fast and int8")]
    UnknownPrecision(String),
    /// The operands or the settings do not fit each other in another way.
    #[error("{0}")]
    Invalid(String),
    /// A tensor is not what the kernel needs.
    #[error(transparent)]
    Tensor(#[from] packmat_tensor::Error),
}

impl From<packmat_codecs::Error> for Error {
    fn from(error: packmat_codecs::Error) -> Self {
        Self::Tensor(error.into())
    }
}

impl Error {
    pub(crate) fn check_length(
        operand: &'static str,
        expected: usize,
        found: usize,
    ) -> Result<(), Self> {
        if expected == found { Ok(()) } else { Err(Self::Length { operand, expected, found }) }
    }

    pub(crate) fn check_shape(
        operand: &str,
        expected: [usize; 2],
        found: [usize; 2],
    ) -> Result<(), Self> {
        if found == expected {
            return Ok(());
        }
        Err(Self::Invalid(format!("the shape of {operand} is {found:?}, but must be {expected:?}")))
    }

    /// The batch of a product, once the lengths of its input and output agree on it.
    pub(crate) fn check_batch(
        [rows, cols]: [usize; 2],
        input: usize,
        output: usize,
    ) -> Result<usize, Self> {
        if !input.is_multiple_of(cols) {
            return Err(Self::Batch { found: input, cols });
        }
        let batch = input.checked_div(cols).or(output.checked_div(rows)).unwrap_or(0);
        Self::check_length("the output", batch.saturating_mul(rows), output).map(|()| batch)
    }
}
