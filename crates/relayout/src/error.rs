//! Layouts that make no sense, and buffers that do not fit them.

/// Why nothing was copied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The description contradicts itself, reaches outside its buffer, or is past a limit.
    #[error("invalid layout: {0}")]
    Layout(String),
    /// A buffer has the wrong size.
    #[error("the {buffer} buffer has {found} bytes, but the layout needs {expected}")]
    Size {
        /// `padded` or `dense`.
        buffer: &'static str,
        /// The layout's size.
        expected: usize,
        /// The buffer's size.
        found: usize,
    },
}

impl From<packmat_tensor::Error> for Error {
    fn from(error: packmat_tensor::Error) -> Self {
        Self::Layout(error.to_string())
    }
}

/// Returns [`Error::Layout`] with a formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(crate::Error::Layout(format!($($message)+)));
        }
    };
}
pub(crate) use require;
