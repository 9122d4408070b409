//! Trellis-coded matrices as entries of a model.

use packmat_codecs::trellis::{MOST_COLS, TrellisGeometry, TrellisMatrix};

use crate::model::entry::Content;
use crate::{Bytes, DType, Entry, Error, Shape, Trellis};

/// Bytes whose structure has been checked.
#[derive(Clone)]
pub(crate) struct StoredTrellis {
    pub(crate) geometry: TrellisGeometry,
    pub(crate) bytes: Bytes,
}

impl StoredTrellis {
    pub(crate) fn matrix(&self) -> Result<TrellisMatrix<'_>, Error> {
        Ok(TrellisMatrix::new(self.geometry, &self.bytes)?)
    }
}

impl Entry {
    /// Names the bytes of a trellis-coded matrix that has `kept` columns in 16 bits.
    #[doc(hidden)]
    pub fn from_trellis(
        name: &str,
        codec: Trellis,
        shape: Shape,
        kept: usize,
        bytes: Bytes,
    ) -> Result<Self, Error> {
        let [rows, cols] = shape.rows_and_cols();
        check_trellis_cols(cols)?;
        let stored = StoredTrellis { geometry: TrellisGeometry { codec, rows, cols, kept }, bytes };
        stored.matrix()?;
        Ok(Self::with_content(
            name,
            DType::Trellis(codec),
            shape,
            Content::Trellis(Box::new(stored)),
        ))
    }
}

/// Fails for rows that are too long for a trellis codec.
#[doc(hidden)]
pub fn check_trellis_cols(cols: usize) -> Result<(), Error> {
    Error::check_limit("the length of a trellis-coded row", cols as u64, MOST_COLS)
}
