//! Checking a whole file.

use std::path::PathBuf;

use packmat_formats::OpenOptions;
use packmat_formats::gemma::ModelConfig;
use packmat_tensor::{Error, NonFinite};
use serde::Serialize;

use crate::reading::open;
use crate::{Interface, Job, Staged};

/// Reads a whole file, checks its structure, checksums and streams, and lists NaN and infinity.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verify {
    /// Anything that [`Pack`](crate::Pack) reads.
    pub file: PathBuf,
    /// How it is read.
    pub reading: OpenOptions,
    #[doc(hidden)]
    pub interface: Interface,
}

/// What a sound file holds. A damaged one gives an error instead.
#[derive(Clone, Debug, Serialize)]
pub struct VerifyReport {
    /// Always true, for readers of the JSON.
    ok: bool,
    /// The number of tensors.
    pub tensor_count: usize,
    /// Whether the file has checksums. Without them, changed values go unseen.
    pub checksums: bool,
    /// The tensors that hold NaN or infinity.
    pub non_finite: Vec<NonFiniteTensor>,
}

/// A tensor with values that are no finite numbers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NonFiniteTensor {
    /// Its name.
    pub name: String,
    /// How many values are NaN.
    pub nans: u64,
    /// How many are infinite.
    pub infinities: u64,
}

impl Verify {
    /// With the default options.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        Self { file: file.into(), reading: OpenOptions::default(), interface: Interface::Rust }
    }

    /// Opens the file.
    ///
    /// # Errors
    ///
    /// It fails if that cannot be read, or if its structure is damaged.
    pub fn prepare(self) -> Result<Job<VerifyReport>, Error> {
        let store = open(&self.file, &self.reading, self.interface)?;
        Ok(Job::new(store.notes().to_vec(), store.value_count(), move |progress| {
            let non_finite = store.verify(progress)?.into_iter().map(|found| {
                let NonFinite { name, nans, infinities, .. } = found;
                NonFiniteTensor { name, nans, infinities }
            });
            ModelConfig::of(&store)?;
            let mut staged = Staged::without_output(VerifyReport {
                ok: true,
                tensor_count: store.entries().len(),
                checksums: store.has_checksums(),
                non_finite: non_finite.collect(),
            });
            let unreadable = store.entries().iter().find_map(|entry| entry.expect_readable().err());
            staged.notes.extend(
                unreadable.map(|error| {
                    format!("values that cannot be read are not checked, as in {error}")
                }),
            );
            Ok(staged)
        }))
    }
}
