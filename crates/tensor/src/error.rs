//! Errors that say where they happened.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::{DType, Shape, TensorLayout, counted};

/// A failure, with the file and the tensor that it concerns.
pub struct Error(Box<Located>);

struct Located {
    file: Option<PathBuf>,
    tensor: Option<String>,
    missing_option: Option<&'static str>,
    advice: Vec<String>,
    kind: ErrorKind,
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The container of an `.sbs` file is at fault.
    #[error(transparent)]
    Container(packmat_blobstore::Error),
    /// A record in an `.sbs` file is at fault.
    #[error("damaged metadata: {0}")]
    Record(#[from] packmat_fields::Error),
    /// Values could not be encoded or decoded.
    #[error(transparent)]
    Codec(#[from] packmat_codecs::Error),
    /// The end of the file is missing.
    #[error("the file is truncated: {0}; copy or download it again")]
    Truncated(String),
    /// The data or the request contradicts itself.
    #[error("{0}")]
    Invalid(String),
    /// The options of a request do not go together, whatever its inputs are.
    #[error("{0}")]
    WrongOptions(String),
    /// The input is sound, but packmat cannot do this with it.
    #[error("{0}")]
    Unsupported(String),
    /// The input can be read in more than one way, so the caller must choose.
    #[error("{0}")]
    Ambiguous(String),
    /// The input is past a stated limit.
    #[error("{what} is {found}, which is past the limit of {limit}")]
    Limit {
        /// What was counted.
        what: &'static str,
        /// The count.
        found: u64,
        /// The most that is allowed.
        limit: u64,
    },
    /// The bytes have changed since they were written.
    #[error("the checksum of {0} does not match: the file is damaged")]
    Checksum(String),
    /// No tensor has the name.
    #[error("there is no such tensor")]
    NotFound,
    /// The storage ends inside a value.
    #[error("a whole number of {dtype} values does not take {}", counted(bytes, "byte"))]
    PartialValue {
        /// The type.
        dtype: DType,
        /// The size of the storage.
        bytes: usize,
    },
    /// The storage's address does not suit the type.
    #[error("{dtype} values must start at a multiple of {alignment} bytes")]
    Misaligned {
        /// The type.
        dtype: DType,
        /// Its alignment.
        alignment: usize,
    },
    /// The storage holds another number of values than the shape.
    #[error("the shape {shape} in {dtype} needs {}, but has {bytes}", counted(needed, "byte"))]
    Size {
        /// The type.
        dtype: DType,
        /// The shape.
        shape: Shape,
        /// The size that they imply.
        needed: usize,
        /// The size of the storage.
        bytes: usize,
    },
    /// A tensor was asked for as another type.
    #[error("it is {found}, not {expected}")]
    WrongType {
        /// The type asked for.
        expected: DType,
        /// The tensor's type.
        found: DType,
    },
    /// A tensor was asked for with another shape.
    #[error("its shape is {found}, not {expected}")]
    WrongShape {
        /// The shape asked for.
        expected: Shape,
        /// The tensor's shape.
        found: Shape,
    },
    /// A tensor was asked for in another layout.
    #[error("it is {found}, not {expected}")]
    WrongLayout {
        /// The layout asked for.
        expected: TensorLayout,
        /// The tensor's layout.
        found: TensorLayout,
    },
    /// A [`Progress`](crate::Progress) asked to stop.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// An error of the kind [`ErrorKind::Invalid`].
    #[doc(hidden)]
    pub fn invalid(message: impl fmt::Display) -> Self {
        ErrorKind::Invalid(message.to_string()).into()
    }

    /// An error of the kind [`ErrorKind::WrongOptions`].
    #[doc(hidden)]
    pub fn wrong_options(message: impl fmt::Display) -> Self {
        ErrorKind::WrongOptions(message.to_string()).into()
    }

    /// An error of the kind [`ErrorKind::Unsupported`].
    #[doc(hidden)]
    pub fn unsupported(message: impl fmt::Display) -> Self {
        ErrorKind::Unsupported(message.to_string()).into()
    }

    /// An error of the kind [`ErrorKind::Ambiguous`], which the field `option` of the reader's
    /// options would settle.
    #[doc(hidden)]
    pub fn for_want_of(option: &'static str, message: impl fmt::Display) -> Self {
        let mut error = Self::from(ErrorKind::Ambiguous(message.to_string()));
        error.0.missing_option = Some(option);
        error
    }

    /// That option, so that a command can name its own flag for it.
    #[doc(hidden)]
    pub fn missing_option(&self) -> Option<&'static str> {
        self.0.missing_option
    }

    /// Fails with [`ErrorKind::Limit`] if `found` is above `limit`.
    #[doc(hidden)]
    pub fn check_limit(what: &'static str, found: u64, limit: usize) -> Result<(), Self> {
        let limit = limit as u64;
        if found > limit { Err(ErrorKind::Limit { what, found, limit }.into()) } else { Ok(()) }
    }

    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The file, if the error concerns one.
    pub fn file(&self) -> Option<&Path> {
        self.0.file.as_deref()
    }

    /// The tensor's name, if the error concerns one.
    pub fn tensor(&self) -> Option<&str> {
        self.0.tensor.as_deref()
    }

    /// Adds to the end of the message what the user can do about it.
    #[must_use]
    #[doc(hidden)]
    pub fn with_advice(mut self, advice: impl fmt::Display) -> Self {
        self.0.advice.push(advice.to_string());
        self
    }

    /// Names the file, unless one is named already.
    #[must_use]
    #[doc(hidden)]
    pub fn in_file(mut self, path: impl AsRef<Path>) -> Self {
        self.0.file.get_or_insert_with(|| path.as_ref().to_owned());
        self
    }

    /// Names the tensor, unless one is named already.
    #[must_use]
    #[doc(hidden)]
    pub fn in_tensor(mut self, name: &str) -> Self {
        self.0.tensor.get_or_insert_with(|| name.to_owned());
        self
    }
}

impl From<packmat_blobstore::Error> for ErrorKind {
    fn from(error: packmat_blobstore::Error) -> Self {
        match error {
            packmat_blobstore::Error::Io(error) => Self::Io(error),
            packmat_blobstore::Error::Truncated { len } => {
                Self::Truncated(format!("it ends after {}", counted(len, "byte")))
            }
            packmat_blobstore::Error::TooManyBlobs(found) => Self::Limit {
                what: "the number of blobs",
                found,
                limit: packmat_blobstore::MAX_BLOBS as u64,
            },
            error => Self::Container(error),
        }
    }
}

impl<K: Into<ErrorKind>> From<K> for Error {
    fn from(kind: K) -> Self {
        Self(Box::new(Located {
            file: None,
            tensor: None,
            missing_option: None,
            advice: Vec::new(),
            kind: kind.into(),
        }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = self.file() {
            write!(f, "{}: ", file.display())?;
        }
        if let Some(tensor) = self.tensor() {
            write!(f, "tensor {tensor:?}: ")?;
        }
        self.kind().fmt(f)?;
        self.0.advice.iter().try_for_each(|advice| write!(f, "; {advice}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
