//! The options of every command that reads tensors.

use std::path::Path;

use packmat_files::{Interface, OpenOptions};
use packmat_formats::gemma::{Model, NuqLayout};
use packmat_tensor::{Error, Fixed, Store};

#[derive(clap::Args)]
pub(crate) struct Only {
    /// Take only the tensors whose names match, with * and ?; it can be given several times
    #[arg(long = "only", value_name = "GLOB")]
    pub(crate) globs: Vec<String>,
}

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

    pub(crate) fn open(&self, path: &Path) -> Result<Store, Error> {
        packmat_files::open(path, &self.options(), Interface::Command)
    }
}
