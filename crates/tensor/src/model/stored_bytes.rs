//! Reading an entry's bytes piece by piece, and checking them.

use crate::model::entry::Content;
use crate::pieces::{PIECE, ranges};
use crate::progress::report;
use crate::{Buffer, Entry, Error, ErrorKind, Progress, TensorLayout, counted};

impl Entry {
    /// Hands `write` the stored bytes piece by piece, and at the end checks the checksum if there is one.
    ///
    /// # Errors
    ///
    /// It fails if the type is unknown, if the checksum does not match, if `write` or the
    /// computation fails, or if `progress` asks to stop.
    #[doc(hidden)]
    pub fn for_each_piece(
        &self,
        progress: &dyn Progress,
        write: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.expect_known()?;
        self.for_each_raw_piece(progress, write)
    }

    /// The same, whether or not the bytes can be understood.
    fn for_each_raw_piece(
        &self,
        progress: &dyn Progress,
        mut write: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let count = self.shape.count();
        let Some(parts) = self.parts() else {
            let mut buffer = Buffer::zeroed(self.dtype.size_of(count.min(PIECE)))?;
            return ranges(count, PIECE).try_for_each(|range| {
                let piece = &mut buffer[..self.dtype.size_of(range.len())];
                self.read_bytes(range.start, piece)?;
                write(piece)?;
                report(progress, range.len())
            });
        };
        let mut hasher = crc32fast::Hasher::new();
        let mut unreported = count;
        let share = (count as f64 / self.stored_bytes().max(1) as f64 * PIECE as f64) as usize;
        for piece in parts.iter().flat_map(|part| part.chunks(PIECE)) {
            if self.checksum.is_some() {
                hasher.update(piece);
            }
            write(piece)?;
            let values = share.min(unreported);
            unreported -= values;
            report(progress, values)?;
        }
        if self.checksum.is_some_and(|expected| expected != hasher.finalize()) {
            return Err(self.locate(ErrorKind::Checksum("its values".into())));
        }
        report(progress, unreported)
    }

    /// Reads all stored bytes and checks their checksum, if there is one.
    ///
    /// # Errors
    ///
    /// It fails if the checksum does not match.
    pub fn verify_checksum(&self) -> Result<(), Error> {
        if self.checksum.is_some() { self.for_each_raw_piece(&(), |_| Ok(())) } else { Ok(()) }
    }

    /// Fills `out` with the bytes of the dense values from `start` on. Both ends must lie between
    /// bytes and between groups, or at the end of the tensor.
    ///
    /// # Errors
    ///
    /// It fails for any other part, if the computation fails, and if the tensor is block-sparse,
    /// trellis-coded or of an unknown type.
    pub fn read_bytes(&self, start: usize, out: &mut [u8]) -> Result<(), Error> {
        self.expect_known()?;
        let step = self.dtype.values_in_whole_bytes();
        let offset = self.dtype.size_of(start);
        let all = self.dtype.size_of(self.shape.count());
        let end = offset.saturating_add(out.len());
        if end > all
            || !start.is_multiple_of(step)
            || end < all && !end.is_multiple_of(self.dtype.size_of(step))
        {
            let bytes = counted(out.len(), "byte");
            let message = format!("it has no part of {bytes} from value {start} on");
            return Err(self.locate(Error::invalid(message)));
        }
        match &self.content {
            Content::Stored(bytes) => out.copy_from_slice(&bytes[offset..][..out.len()]),
            Content::Computed(compute, _) => {
                compute(start, out).map_err(|error| self.locate(error))?
            }
            Content::Sparse(tensor) => tensor.read_dense(start, out),
            Content::BlockSparse(_) | Content::Trellis(_) | Content::Unknown(_) => {
                return Err(self.wrong_layout(TensorLayout::Dense));
            }
        }
        Ok(())
    }

    /// The runs that make up its blob, unless it is computed.
    pub(super) fn parts(&self) -> Option<Vec<&[u8]>> {
        match &self.content {
            Content::Stored(bytes) => Some(vec![bytes]),
            Content::Unknown(unknown) => Some(vec![&unknown.bytes]),
            Content::Trellis(stored) => Some(vec![&stored.bytes]),
            Content::Computed(..) => None,
            Content::BlockSparse(matrix) => Some(matrix.parts()),
            Content::Sparse(tensor) => {
                Some(vec![bytemuck::cast_slice(tensor.indices()), tensor.values().bytes()])
            }
        }
    }
}
