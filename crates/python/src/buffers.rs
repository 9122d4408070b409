//! Memory that Rust and Python lend each other, through the buffer protocol.
//!
//! Python cannot promise that no other thread writes to an array that it has lent. As with NumPy's
//! own functions, that is the caller's duty, and the manual says so.

#![allow(unsafe_code)]

use std::ffi::c_int;

use packmat_tensor::Bytes;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

/// The bytes of a contiguous array, which stays alive and in place while this does.
pub(crate) struct Lent(PyUntypedBuffer);

impl FromPyObject<'_, '_> for Lent {
    type Error = PyErr;

    fn extract(array: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(&array)?;
        if !buffer.is_c_contiguous() {
            return Err(PyBufferError::new_err("the array is not contiguous"));
        }
        Ok(Self(buffer))
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: a contiguous buffer has so many bytes at its pointer until it is released,
            // which is when `self` is dropped.
            len => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }
}

impl Lent {
    /// The bytes as numbers. Which type they have is for the Python side to ensure.
    pub(crate) fn values<T: bytemuck::Pod>(&self) -> PyResult<&[T]> {
        match self.as_ref() {
            [] => Ok(&[]),
            bytes => bytemuck::try_cast_slice(bytes).map_err(misaligned),
        }
    }
}

/// An array that the Python side has just made for a result, and has shown to nobody else.
pub(crate) struct Output(Lent);

impl FromPyObject<'_, '_> for Output {
    type Error = PyErr;

    fn extract(array: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let lent: Lent = array.extract()?;
        if lent.0.readonly() {
            return Err(PyBufferError::new_err("the array is read-only"));
        }
        Ok(Self(lent))
    }
}

impl Output {
    pub(crate) fn values<T: bytemuck::Pod>(&mut self) -> PyResult<&mut [T]> {
        let Self(Lent(buffer)) = self;
        if buffer.len_bytes() == 0 {
            return Ok(&mut []);
        }
        // SAFETY: as for `Lent`. The buffer is writable, and being new it overlaps no other operand.
        let bytes: &mut [u8] =
            unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), buffer.len_bytes()) };
        bytemuck::try_cast_slice_mut(bytes).map_err(misaligned)
    }
}

fn misaligned(_: bytemuck::PodCastError) -> PyErr {
    PyBufferError::new_err("the array's address or size does not suit its type")
}

/// Bytes of a file, for NumPy to view. Each view holds this, and so keeps the file mapped.
#[pyclass(frozen, module = "packmat._native")]
pub(crate) struct Memory(pub(crate) Bytes);

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        const READ_ONLY: c_int = 1;
        let bytes: &[u8] = &this.get().0;
        let start = bytes.as_ptr().cast_mut().cast();
        let len = bytes.len().cast_signed();
        // SAFETY: Python passes a valid `view`. The call makes it own a reference to `this`, whose
        // bytes never move, and refuses a request to write.
        let status =
            unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, READ_ONLY, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}
