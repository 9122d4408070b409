//! The options of every command that reads tensors.

use std::path::{Path, PathBuf};

use packmat_formats::gemma::{Model, NuqLayout};
use packmat_formats::{Format, OpenOptions};
use packmat_tensor::{Error, Fixed, Store};

#[derive(clap::Args)]
#[command(next_help_heading = "Reading")]
pub(crate) struct Reading {
    /// The model in a gemma.cpp file without a table of contents, such as gemma2-2b
    #[arg(long, value_name = "NAME")]
    model: Option<Model>,
    /// The NUQ layout in such a file: interleaved or tables-first
    #[arg(long, value_name = "LAYOUT")]
    nuq_layout: Option<NuqLayout>,
    /// The exponent bits of Lyra layers that have only fixed16 weights
    #[arg(long, value_name = "E", value_parser = exponent_bits)]
    lyra_fixed16: Option<Fixed<i16>>,
    /// Read files into memory instead of mapping them, in case another process may truncate them
    #[arg(long)]
    no_map: bool,
}

fn exponent_bits(text: &str) -> anyhow::Result<Fixed<i16>> {
    Ok(Fixed::new(text.parse()?)?)
}

impl Reading {
    pub(crate) fn options(&self) -> OpenOptions {
        let mut options = OpenOptions::default();
        options.copy = self.no_map;
        options.gemma.model = self.model;
        options.gemma.nuq_layout = self.nuq_layout;
        options.lyra_fixed16 = self.lyra_fixed16;
        options
    }

    /// Opens models whose tensors are matched by name. Single arrays all take the first one's.
    pub(crate) fn open_alike(&self, paths: &[PathBuf]) -> Result<Vec<Store>, Error> {
        let stores = paths.iter().map(|path| self.open(path)).collect::<Result<Vec<_>, _>>()?;
        if !paths.iter().all(|path| matches!(Format::of(path), Ok(Format::Npy))) {
            return Ok(stores);
        }
        let renamed =
            |store: &Store| store.entries()[0].clone().renamed(stores[0].entries()[0].name());
        stores.iter().map(|store| store.with_entries([renamed(store)])).collect()
    }

    pub(crate) fn open(&self, path: &Path) -> Result<Store, Error> {
        packmat_formats::open(path, &self.options())
    }
}

pub(crate) fn read_file(path: &Path) -> Result<packmat_tensor::Bytes, Error> {
    packmat_tensor::Bytes::read(path).map_err(|error| Error::from(error).in_file(path))
}
