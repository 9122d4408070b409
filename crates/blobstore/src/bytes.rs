//! Shared read-only bytes: a map, a copy of a file, or anything in memory.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::{fmt, io};

const CACHE_LINE: usize = 64;

/// A run of bytes that keeps its owner alive. Cloning and slicing copy nothing.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Bytes {
    /// Shares bytes that are already in memory. `owner` must always lend the same ones.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..owner.as_ref().len(), owner: Arc::new(owner) }
    }

    /// A part of these bytes, if `range` lies inside them.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let start = self.range.start;
        Some(Self { owner: Arc::clone(&self.owner), range: start + range.start..start + range.end })
    }

    /// These bytes, copied only if their address does not suit every number type.
    pub(crate) fn aligned(self) -> io::Result<Self> {
        if self.as_ptr().cast::<u64>().is_aligned() {
            return Ok(self);
        }
        let mut memory: Vec<u8> = Vec::new();
        memory.try_reserve_exact(self.len() + CACHE_LINE)?;
        let start = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        memory.resize(start, 0);
        memory.extend_from_slice(&self);
        Ok(Self { range: start..memory.len(), owner: Arc::new(memory) })
    }
}

/// Embeds a file in the program as [`Bytes`] that start on a cache line, so that a model opens there
/// without a copy. Those of `include_bytes!` may start anywhere, and would then be copied.
///
/// ```
/// let bytes = packmat_blobstore::include_aligned!("../README.md");
/// assert!(bytes.starts_with(b"# packmat"));
/// assert_eq!(bytes.as_ptr().addr() % 64, 0);
/// ```
#[macro_export]
macro_rules! include_aligned {
    ($path:expr) => {{
        #[repr(C, align(64))]
        struct Aligned<T: ?Sized>(T);
        static FILE: &Aligned<[u8]> = &Aligned(*include_bytes!($path));
        $crate::Bytes::new(&FILE.0)
    }};
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({})", self.range.len())
    }
}
