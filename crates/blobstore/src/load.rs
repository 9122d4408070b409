//! The bytes of a file, mapped or copied.

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::{Mmap, MmapMut};
use rayon::prelude::*;

use crate::Bytes;

/// Large enough to hide a system call, and small enough to keep every thread reading.
const READ_PIECE: usize = 4 << 20;

impl Bytes {
    /// Maps a file. Nothing may truncate or change it while it is mapped, and that includes this
    /// process: `File::create` on its path is as fatal as another program's write. Replacing it, as
    /// [`AtomicFile`](crate::AtomicFile) does, is safe, and so is [`read`](Self::read).
    ///
    /// On Linux it asks for huge pages, which take fewer faults and read a little faster.
    ///
    /// # Errors
    ///
    /// It fails unless `path` is a regular file that can be mapped.
    pub fn map(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::map_file(&open_regular(path.as_ref())?)
    }

    /// The same for a file that is open, and so may have no name.
    #[doc(hidden)]
    pub fn map_file(file: &File) -> io::Result<Self> {
        #[allow(unsafe_code)]
        // SAFETY: the map is read-only, and packmat replaces files rather than changing them.
        // What other code does cannot be checked; that is the stated hazard of this call.
        let map = unsafe { Mmap::map(file) }?;
        // Only a hint: where the kernel cannot follow it, the map works as it is.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self::new(map))
    }

    /// Copies a file into page-aligned memory, reading in parallel in the caller's rayon pool.
    ///
    /// # Errors
    ///
    /// It fails unless `path` is a regular file that can be read and fits into memory.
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
