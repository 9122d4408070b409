//! Replacing a file all at once.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

/// Linux caches a file in pieces as large as the aligned writes that made it, and only a piece of
/// this size can be mapped as a huge page.
const HUGE_PAGE: usize = 2 << 20;

/// A file that appears under its name only when it is whole.
///
/// The bytes go to a temporary file beside the destination, which is removed if this value is
/// dropped. Whatever happens, the destination is the old file or the new one. It may be a file
/// that is being read or is mapped.
#[derive(Debug)]
#[must_use = "the file is discarded unless it is committed"]
pub struct AtomicFile {
    file: BufWriter<fs::File>,
    /// The bytes written since the last multiple of [`HUGE_PAGE`].
    in_page: usize,
    temporary: TempPath,
    destination: PathBuf,
}

impl AtomicFile {
    /// Starts a replacement for `path`, which need not exist. If it is a symbolic link, the link's
    /// target is replaced.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::replacing_links(fs::canonicalize(&path).unwrap_or_else(|_| path.as_ref().to_owned()))
    }

    /// Like [`create`](Self::create), but a symbolic link is itself replaced, so that nothing
    /// outside its folder changes.
    #[doc(hidden)]
    pub fn replacing_links(path: impl AsRef<Path>) -> io::Result<Self> {
        let destination = std::path::absolute(path)?;
        let old = fs::metadata(&destination).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it exists and is not a regular file",
            ));
        }
        // Opened here so that it gets the permissions of any new file, not a temporary one's.
        let open = |path: &Path| fs::File::create_new(path);
        let temporary =
            tempfile::Builder::new().prefix(".packmat-").make_in(folder(&destination), open)?;
        let (file, temporary) = temporary.into_parts();
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        Ok(Self {
            file: BufWriter::with_capacity(HUGE_PAGE, file),
            in_page: 0,
            temporary,
            destination,
        })
    }

    /// The absolute path that [`commit`](Self::commit) replaces.
    #[doc(hidden)]
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Syncs the bytes to the disk and gives them the destination's name.
    pub fn commit(self) -> io::Result<()> {
        self.file.into_inner()?.sync_all()?;
        self.temporary.persist(&self.destination)?;
        // The new name survives a power cut only once its folder is on the disk too.
        #[cfg(unix)]
        fs::File::open(folder(&self.destination))?.sync_all()?;
        Ok(())
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(&bytes[..bytes.len().min(HUGE_PAGE - self.in_page)])?;
        self.in_page = (self.in_page + written) % HUGE_PAGE;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
