//! Where a tensor's bytes live.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, io};

use crate::{Bytes, Element, Error};

/// One flat, read-only run of bytes, whoever owns it.
///
/// A [`Tensor`](crate::Tensor) checks the size and the address once, so `bytes` must always give
/// the same ones, also after the storage has moved. An inline array does not qualify.
pub trait Storage {
    /// The bytes: little-endian values in row-major order.
    fn bytes(&self) -> &[u8];
}

impl<T: Element> Storage for [T] {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

macro_rules! storage_by_deref {
    ($(impl[$($generics:tt)*] $type:ty;)+) => {$(
        impl<$($generics)*> Storage for $type {
            fn bytes(&self) -> &[u8] {
                (**self).bytes()
            }
        }
    )+};
}

storage_by_deref! {
    impl[T: Element] Vec<T>;
    impl[S: Storage + ?Sized] &S;
    impl[S: Storage + ?Sized] Box<S>;
    impl[S: Storage + ?Sized] Arc<S>;
    impl[] Bytes;
    impl[] Buffer;
}

/// Shares any storage. Slices of the result keep it alive.
pub(crate) fn share(storage: impl Storage + Send + Sync + 'static) -> Bytes {
    struct Owner<S>(S);
    impl<S: Storage> AsRef<[u8]> for Owner<S> {
        fn as_ref(&self) -> &[u8] {
            self.0.bytes()
        }
    }
    Bytes::new(Owner(storage))
}

/// Views checked bytes as values. Empty bytes may have any address.
pub(crate) fn view<T: bytemuck::Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

/// Owned bytes that start on a cache line, which suits every type and is fastest for kernels.
pub struct Buffer {
    padded: Vec<u8>,
    start: usize,
}

impl Buffer {
    const ALIGNMENT: usize = 64;

    /// `len` zeros.
    ///
    /// # Errors
    ///
    /// It fails if there is not enough memory.
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        let mut padded = Vec::<u8>::new();
        let reserved = padded.try_reserve_exact(len.saturating_add(Self::ALIGNMENT));
        reserved.map_err(|_| {
            io::Error::new(io::ErrorKind::OutOfMemory, format!("no memory for {len} bytes"))
        })?;
        let start = padded.as_ptr().addr().wrapping_neg() % Self::ALIGNMENT;
        padded.resize(start + len, 0);
        Ok(Self { padded, start })
    }

    /// A copy of `bytes`.
    ///
    /// # Errors
    ///
    /// It fails if there is not enough memory.
    pub fn copy_of(bytes: &[u8]) -> Result<Self, Error> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.padded[self.start..]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.padded[self.start..]
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        share(buffer)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({})", self.len())
    }
}
