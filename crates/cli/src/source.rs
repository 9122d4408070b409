//! The options of every command that reads tensors.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Parser;
use packmat_formats::gemma::{Model, NuqLayout};
use packmat_formats::{Format, OpenOptions, gguf};
use packmat_tensor::{Error, Fixed, Store};

use crate::Host;

#[derive(clap::Args)]
#[command(next_help_heading = "Reading")]
pub(crate) struct ReadingFlags {
    /// Of a folder's weights, take those named *.NAME.safetensors, such as fp16
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// The model in a gemma.cpp file without a table of contents, such as gemma2-2b
    #[arg(long, value_name = "NAME")]
    model: Option<Model>,
    /// The NUQ layout in such a file: interleaved or tables-first
    #[arg(long, value_name = "LAYOUT")]
    nuq_layout: Option<NuqLayout>,
    /// The exponent bits of Lyra layers that have only fixed16 weights
    #[arg(long, value_name = "E", value_parser = exponent_bits)]
    lyra_fixed16: Option<Fixed<i16>>,
    /// Read files into memory instead of mapping them, in case something may truncate or overwrite them
    #[arg(long)]
    no_map: bool,
}

fn exponent_bits(text: &str) -> anyhow::Result<Fixed<i16>> {
    Ok(Fixed::new(text.parse()?)?)
}

impl ReadingFlags {
    pub(crate) fn options(&self) -> OpenOptions {
        let mut options = OpenOptions::default();
        options.copy = self.no_map;
        options.variant.clone_from(&self.variant);
        options.gemma.model = self.model;
        options.gemma.nuq_layout = self.nuq_layout;
        options.lyra_fixed16 = self.lyra_fixed16;
        options
    }

    /// Opens models whose tensors are matched by name. Single arrays all take the first one's, and a
    /// GGUF model beside a checkpoint takes the checkpoint's. Each note names its model.
    pub(crate) fn open_alike(&self, paths: &[PathBuf]) -> Result<(Vec<Store>, Vec<String>), Error> {
        let mut stores = Vec::new();
        let mut notes = Vec::new();
        for path in paths {
            let opened = open_with_hints(path, &self.options())?;
            notes.extend(opened.notes().iter().map(|text| format!("{}: {text}", path.display())));
            stores.push(opened);
        }
        if stores.iter().any(|store| store.get("model.embed_tokens.weight").is_ok()) {
            for (store, path) in stores.iter_mut().zip(paths) {
                if gguf::is_model(store) {
                    let sources = store.sources().to_vec();
                    *store = gguf::to_hugging_face(store)?;
                    store.add_sources(sources);
                    notes.push(format!(
                        "{}: its tensors are taken under Hugging Face's names",
                        path.display()
                    ));
                }
            }
        }
        if paths.iter().all(|path| is_array(path)) {
            let name = stores[0].entries()[0].name().to_owned();
            for store in &mut stores {
                *store = store.with_entries([store.entries()[0].clone().renamed(&name)])?;
            }
        }
        Ok((stores, notes))
    }

    /// Opens a model, and tells the user what of it is left out.
    pub(crate) fn open(&self, path: &Path, host: &dyn Host) -> Result<Store, Error> {
        Ok(host.pass_on(open_with_hints(path, &self.options())?))
    }

    /// For a command that takes only some tensors anyway.
    pub(crate) fn open_quietly(&self, path: &Path) -> Result<Store, Error> {
        open_with_hints(path, &self.options())
    }
}

/// Where an option would help, the error names its flag.
pub(crate) fn open_with_hints(path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    packmat_formats::open(path, options).map_err(|error| match error.missing_option() {
        Some(option) => Error::invalid(format!("{error}; use --{}", option.replace('_', "-"))),
        None => error,
    })
}

/// Opens a model as the commands do, with their flags for reading.
///
/// # Errors
///
/// It fails if the flags are wrong, or if the model cannot be read.
pub fn open(path: &Path, flags: &[OsString], host: &dyn Host) -> anyhow::Result<Store> {
    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Flags {
        #[command(flatten)]
        reading: ReadingFlags,
    }
    Ok(Flags::try_parse_from(flags)?.reading.open(path, host)?)
}

pub(crate) fn is_array(path: &Path) -> bool {
    matches!(Format::of(path), Ok(Format::Npy))
}

pub(crate) fn read_file(path: &Path) -> Result<packmat_tensor::Bytes, Error> {
    packmat_tensor::Bytes::read(path).map_err(|error| Error::from(error).in_file(path))
}
