//! A model as other formats hold it.

use crate::{DType, Entry, Error, Store, Tensor};

impl Store {
    /// The tensors as other formats hold them: dense, and in their source types or, if they are
    /// real numbers narrower than f64, in `dtype`. The bias of a sparse layer `name` becomes
    /// `name.bias`, and [transposed](Self::transposed) matrices are turned back. Checksums are checked
    /// now; values are decoded on demand.
    ///
    /// # Errors
    ///
    /// It fails if a tensor is damaged or cannot be read, if `dtype` is no plain float, or if the
    /// name for a bias is taken.
    pub fn unpacked(&self, dtype: Option<DType>) -> Result<Self, Error> {
        let decoded = self.unpacked_keeping_transposes(dtype)?;
        let entries = decoded.entries().iter().map(Entry::in_model_orientation);
        self.with_entries(entries.collect::<Result<Vec<_>, _>>()?)
    }

    /// The same, but transposed matrices stay so.
    pub(crate) fn unpacked_keeping_transposes(&self, dtype: Option<DType>) -> Result<Self, Error> {
        self.verify_checksums()?;
        let mut entries = Vec::new();
        for entry in self.entries() {
            let dtype = dtype.filter(|_| entry.is_real() && entry.dtype != DType::F64);
            entries.push(Entry {
                checksum: None,
                ..entry.decoded(dtype.unwrap_or(entry.source_dtype))?
            });
            if let Some(bias) = entry.bias() {
                entries.push(Entry::new(
                    format!("{}.bias", entry.name),
                    Tensor::from_values([bias.len()], bias.to_vec())?,
                ));
            }
        }
        self.with_entries(entries)
    }
}
