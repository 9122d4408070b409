//! Opening anything that holds tensors.

use std::path::Path;

use packmat_tensor::{Bytes, Calibration, Store};

use crate::{Error, Format};

/// What some files do not say about themselves, and how to load them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// Copies files into memory instead of mapping them. That is slower, but it is safe against
    /// their being truncated or overwritten, by this process or another.
    pub copy: bool,
    /// Which of a folder's variants to take, such as `fp16` for `model.fp16.safetensors`. Weights
    /// that lack it are taken plain.
    #[cfg(feature = "safetensors")]
    pub variant: Option<String>,
    /// For gemma.cpp files without a table of contents.
    #[cfg(feature = "gemma")]
    pub gemma: crate::gemma::ReadOptions,
    /// The format of the Lyra layers that have only `fixed16_weights.raw`.
    #[cfg(feature = "lyra")]
    pub lyra_fixed16: Option<packmat_tensor::Fixed<i16>>,
}

impl OpenOptions {
    pub(crate) fn load(&self, path: &Path) -> Result<Bytes, Error> {
        let bytes = if self.copy { Bytes::read(path) } else { Bytes::map(path) };
        bytes.map_err(|error| Error::from(error).in_file(path))
    }
}

/// Opens a file or a folder of any [`Format`] with tensors. The one in an `.npy` is named after its file.
/// [`Store::notes`] tells what was left out or ignored.
///
/// Files are mapped, so nothing may write to them meanwhile: see [`OpenOptions::copy`].
///
/// # Errors
///
/// It fails if the path cannot be read, or holds something that is damaged, of no known format or
/// past a limit. If a file leaves open what `options` does not say, the error is
/// [`Ambiguous`](crate::ErrorKind::Ambiguous).
pub fn open(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Store, Error> {
    let path = path.as_ref();
    let mut store = read(Format::of(path)?, path, options).map_err(|error| error.in_file(path))?;
    store.add_sources(path.is_file().then(|| path.into()));
    #[cfg(feature = "safetensors")]
    let store = crate::checkpoint::with_inputs_first_marked(store);
    #[cfg(not(feature = "safetensors"))]
    let store = store.with_inputs_first_marked(|_| None);
    Ok(store.located(path))
}

/// Opens the statistics of a model's inputs: packmat's own, or one of llama.cpp's importance matrices.
/// They serve the model both under Hugging Face's names and under llama.cpp's.
///
/// # Errors
///
/// It fails as [`open`] does, and if an importance matrix lacks its counts.
pub fn open_calibration(
    path: impl AsRef<Path>,
    options: &OpenOptions,
) -> Result<Calibration, Error> {
    let path = path.as_ref();
    let opened = open(path, options);
    #[cfg(feature = "gguf")]
    let opened = opened
        .or_else(|error| {
            // This form has no magic, so it can only be tried.
            let legacy =
                options.load(path).and_then(|file| crate::gguf::read_legacy_imatrix(&file));
            legacy.or(Err(error))
        })
        .and_then(crate::gguf::statistics_under_all_names);
    opened.map(|store| Calibration::new(store.located(path)))
}

fn read(format: Format, path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    Ok(match format {
        #[cfg(feature = "gemma")]
        Format::Sbs => crate::gemma::read(options.load(path)?, &options.gemma)?,
        #[cfg(not(feature = "gemma"))]
        Format::Sbs => Store::from_bytes(options.load(path)?)?,
        #[cfg(feature = "safetensors")]
        Format::Safetensors => crate::safetensors::read_lone_file(path, options)?,
        #[cfg(feature = "safetensors")]
        Format::ShardIndex => crate::safetensors::read_index(path, options)?,
        #[cfg(feature = "safetensors")]
        Format::ModelFolder => crate::safetensors::read_folder(path, options)?,
        #[cfg(feature = "gguf")]
        Format::Gguf => crate::gguf::open(path, options)?,
        #[cfg(feature = "npy")]
        Format::Npy => {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Store::default().with_entries([crate::npy::read(&name, options.load(path)?)?])?
        }
        #[cfg(feature = "lyra")]
        Format::LyraFolder => crate::lyra::read_folder(path, options.lyra_fixed16)?,
        #[cfg(feature = "fcp")]
        Format::FcCheckpoint => crate::fcp::read_checkpoint(options.load(path)?)?,
        Format::Tflite => {
            let message = "it is a TensorFlow Lite model, of which packmat reads only the Edge TPU layers, and no tensors";
            return Err(Error::unsupported(message));
        }
        #[allow(unreachable_patterns, reason = "reached when a feature is off")]
        format => {
            let message =
                format!("packmat-formats was built without the feature that reads {format}");
            return Err(Error::unsupported(message));
        }
    })
}
