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
/// that is being read, and except on Windows one that is mapped. The new file has the old one's
/// permissions, and its owner and group where the system allows that.
///
/// ```
/// use std::io::Write;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("notes.txt");
/// let mut file = packmat_blobstore::AtomicFile::create(&path)?;
/// file.write_all(b"whole")?;
/// assert!(!path.exists());
/// file.commit()?;
/// assert_eq!(std::fs::read(&path)?, b"whole");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the file is discarded unless it is committed"]
pub struct AtomicFile {
    file: BufWriter<fs::File>,
    /// The bytes written since the last multiple of [`HUGE_PAGE`].
    in_page: usize,
    names: Names,
}

#[derive(Debug)]
struct Names {
    temporary: TempPath,
    destination: PathBuf,
    caveats: Vec<Caveat>,
}

/// An [`AtomicFile`] that is on the disk and closed, and only has to be renamed.
#[derive(Debug)]
#[doc(hidden)]
#[must_use = "the file is discarded unless it is committed"]
pub struct SyncedFile {
    names: Names,
    size: u64,
}

/// What a user should know about a file that was replaced.
#[derive(Debug, thiserror::Error)]
#[doc(hidden)]
pub enum Caveat {
    /// The path was a symbolic link to this one.
    #[error("it is a link, so {0:?} was replaced, for whatever else links to that too")]
    ThroughLink(PathBuf),
    /// Only a privileged process can give a file away.
    #[error("it could not be given the owner and group of the file that it replaces: {0}")]
    Owner(io::Error),
    /// Some file systems cannot sync a folder.
    #[error(
        "it is written, but may not survive a power cut, since its folder cannot be synced: {0}"
    )]
    FolderSync(io::Error),
}

impl AtomicFile {
    /// Starts a replacement for `path`, which need not exist. If it is a symbolic link, the link's
    /// target is replaced.
    ///
    /// # Errors
    ///
    /// It fails if `path` is something other than a regular file, or if no file can be made beside
    /// it.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let Ok(target) = fs::canonicalize(path) else { return Self::replacing_links(path) };
        let mut file = Self::replacing_links(&target)?;
        file.names.caveats.extend(path.is_symlink().then_some(Caveat::ThroughLink(target)));
        Ok(file)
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
        let mut caveats = Vec::new();
        if let Some(old) = old {
            caveats.extend(copy_owner(&old, &file).err().map(Caveat::Owner));
            file.set_permissions(old.permissions())?;
        }
        Ok(Self {
            file: BufWriter::with_capacity(HUGE_PAGE, file),
            in_page: 0,
            names: Names { temporary, destination, caveats },
        })
    }

    /// The absolute path that [`commit`](Self::commit) replaces.
    #[doc(hidden)]
    pub fn destination(&self) -> &Path {
        &self.names.destination
    }

    /// Syncs the bytes to the disk and gives them the destination's name.
    ///
    /// # Errors
    ///
    /// It fails if the bytes cannot be written or renamed, and the old file is then still there. A
    /// folder that cannot be synced is no failure, since the new file is in place by then.
    pub fn commit(self) -> io::Result<()> {
        self.sync()?.commit().map(drop)
    }

    /// The first half of [`commit`](Self::commit), which is the one that a full disk stops.
    #[doc(hidden)]
    pub fn sync(self) -> io::Result<SyncedFile> {
        let file = self.file.into_inner()?;
        file.sync_all()?;
        Ok(SyncedFile { names: self.names, size: file.metadata()?.len() })
    }
}

impl SyncedFile {
    /// Where it lies until it is committed.
    pub fn temporary_path(&self) -> &Path {
        &self.names.temporary
    }

    /// Its bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Gives the file the destination's name.
    ///
    /// # Errors
    ///
    /// If it cannot be renamed, the old file is still there.
    pub fn commit(self) -> io::Result<Vec<Caveat>> {
        let Names { temporary, destination, mut caveats } = self.names;
        temporary.persist(&destination)?;
        if cfg!(unix) {
            // The new name survives a power cut only once its folder is on the disk too.
            let synced = fs::File::open(folder(&destination)).and_then(|folder| folder.sync_all());
            caveats.extend(synced.err().map(Caveat::FolderSync));
        }
        Ok(caveats)
    }
}

#[cfg(unix)]
fn copy_owner(old: &fs::Metadata, new: &fs::File) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, fchown};
    let present = new.metadata()?;
    let differing = |old: u32, present: u32| (old != present).then_some(old);
    // One at a time, since anyone may choose among their own groups.
    let group =
        differing(old.gid(), present.gid()).map_or(Ok(()), |id| fchown(new, None, Some(id)));
    let owner =
        differing(old.uid(), present.uid()).map_or(Ok(()), |id| fchown(new, Some(id), None));
    group.and(owner)
}

#[cfg(not(unix))]
fn copy_owner(_: &fs::Metadata, _: &fs::File) -> io::Result<()> {
    Ok(())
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
