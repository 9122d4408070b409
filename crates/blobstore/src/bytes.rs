//! Shared read-only bytes: a map, a copy of a file, or anything in memory.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use memmap2::{Mmap, MmapMut};
use rayon::prelude::*;

/// Large enough to hide a system call, and small enough to keep every thread reading.
const READ_PIECE: usize = 4 << 20;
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

    /// Maps a file. No other process may truncate or change it while it is mapped.
    ///
    /// On Linux it asks for huge pages, which take fewer faults and read a little faster.
    pub fn map(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = open_regular(path.as_ref())?;
        #[allow(unsafe_code)]
        // SAFETY: the map is read-only, and packmat replaces files rather than changing them.
        // What other processes do cannot be checked; that is the stated hazard of this call.
        let map = unsafe { Mmap::map(&file) }?;
        // Only a hint: where the kernel cannot follow it, the map works as it is.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self::new(map))
    }

    /// Copies a file into page-aligned memory, reading in parallel in the caller's rayon pool.
    pub fn read(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = open_regular(path.as_ref())?;
        let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let mut memory = MmapMut::map_anon(len)?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let pieces = memory.par_chunks_mut(READ_PIECE).enumerate();
        pieces.try_for_each(|(index, piece)| read_at(&file, piece, (index * READ_PIECE) as u64))?;
        Ok(Self::new(memory))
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

fn open_regular(path: &Path) -> io::Result<File> {
    // Asked before opening, because opening a pipe waits for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    File::open(path)
}

#[cfg(unix)]
fn read_at(file: &File, piece: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, piece, offset)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, piece: &mut [u8], offset: u64) -> io::Result<()> {
    use std::io::{Read, Seek};
    // The threads share one file position.
    static POSITION: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _held = POSITION.lock();
    file.seek(io::SeekFrom::Start(offset))?;
    file.read_exact(piece)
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
