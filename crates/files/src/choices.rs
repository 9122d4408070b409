//! The options of packing that are given as one word, and can mean several things.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use packmat_console::output::is_same_place;
use packmat_formats::gguf::Recipe;
use packmat_tensor::{Encoding, Error, ErrorKind, Store, WeightFile};

/// What the weight matrices become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CodecChoice {
    /// All get one codec.
    One(Encoding),
    /// The best mix of ggml's types that is no larger than llama.cpp's of that name. It needs a GGUF file.
    Recipe(Recipe),
}

impl<T: Into<Encoding>> From<T> for CodecChoice {
    fn from(codec: T) -> Self {
        Self::One(codec.into())
    }
}

impl FromStr for CodecChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let with_recipes = |error: Error| {
            let names = Vec::from_iter(Recipe::ALL.iter().map(Recipe::to_string));
            let is_unknown = matches!(error.kind(), ErrorKind::Invalid(_));
            if is_unknown {
                error.with_advice(format!("a GGUF file also takes {}", names.join(", ")))
            } else {
                error
            }
        };
        text.parse()
            .map(Self::Recipe)
            .or_else(|_| text.parse().map(Self::One).map_err(with_recipes))
    }
}

/// Where the statistics come from that make the codecs below 8 bits accurate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CalibrationChoice {
    /// From texts that the model writes itself, if it is one that packmat can run.
    #[default]
    Automatic,
    /// From nowhere. That is far quicker, and harms a model several times as much.
    Off,
    /// From a file of statistics, or an importance matrix of llama.cpp.
    File(PathBuf),
}

impl CalibrationChoice {
    /// As the commands read it: `none` turns calibration off, and anything else names a file.
    pub fn of_argument(argument: impl Into<PathBuf>) -> Self {
        let path = argument.into();
        if path.as_os_str() == "none" { Self::Off } else { Self::File(path) }
    }

    /// Every safetensors file in a model's `folder` counts as weights, but the statistics are none.
    pub(crate) fn remove_from(&self, mut model: Store, folder: &Path) -> Result<Store, Error> {
        let is_calibration = |file: &WeightFile| {
            self.file().is_some_and(|own| is_same_place(own, &folder.join(&file.path)))
        };
        let Some(position) = model.weight_files().iter().position(is_calibration) else {
            return Ok(model);
        };
        let WeightFile { prefix, .. } = model.weight_files_mut().remove(position);
        let weights = model.entries().iter().filter(|entry| !entry.name().starts_with(&prefix));
        model.with_entries(weights.cloned())
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}
