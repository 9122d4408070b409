//! Failures as codes, with a message that the thread keeps.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

use packmat_tensor::ErrorKind;

/// How a call ended.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum Status {
    /// It succeeded.
    Ok = 0,
    /// A pointer is null, the arguments do not fit each other, or a file is damaged.
    Invalid = 1,
    /// The system could not read or write a file.
    Io = 2,
    /// No tensor has that name.
    NotFound = 3,
    /// The request is sound, but packmat cannot do it, or it is past a limit.
    Unsupported = 4,
    /// packmat itself is at fault.
    Internal = 5,
}

pub(crate) struct Failure {
    status: Status,
    message: String,
}

pub(crate) fn invalid(message: impl Display) -> Failure {
    Failure { status: Status::Invalid, message: message.to_string() }
}

impl From<packmat_tensor::Error> for Failure {
    fn from(error: packmat_tensor::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Io(_) => Status::Io,
            ErrorKind::NotFound => Status::NotFound,
            ErrorKind::Unsupported(_) | ErrorKind::Limit { .. } => Status::Unsupported,
            _ => Status::Invalid,
        };
        Self { status, message: error.to_string() }
    }
}

impl From<packmat_kernels::Error> for Failure {
    fn from(error: packmat_kernels::Error) -> Self {
        match error {
            packmat_kernels::Error::Tensor(error) => error.into(),
            error => invalid(error),
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a function of the interface. No panic unwinds into C.
pub(crate) fn report(body: impl FnOnce() -> Result<(), Failure>) -> Status {
    let Failure { status, message } = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(failure)) => failure,
        Err(_) => Failure {
            status: Status::Internal,
            message: "packmat panicked, and wrote the cause to standard error".into(),
        },
    };
    // A thread that is ending has no place for it.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// A zero within the text is written as `\0`.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no zero is left")
}

/// The message of this thread's last failure, in UTF-8, or an empty string. It lasts until the next failure.
#[unsafe(no_mangle)]
pub extern "C" fn packmat_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
