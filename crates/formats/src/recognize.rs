//! Telling what a file is from its content.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, ErrorKind};

/// What a path holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// An `.sbs` file, of packmat or of gemma.cpp.
    Sbs,
    /// One `.safetensors` file.
    Safetensors,
    /// The JSON that lists a model's `.safetensors` shards.
    ShardIndex,
    /// A folder with `.safetensors` files.
    ModelFolder,
    /// A NumPy array.
    Npy,
    /// A folder of Lyra layers.
    LyraFolder,
    /// A TensorFlow Lite model, which may be compiled for the Edge TPU.
    Tflite,
    /// A Federated Compute checkpoint.
    FcCheckpoint,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sbs => "sbs",
            Self::Safetensors => "safetensors",
            Self::ShardIndex => "shard index",
            Self::ModelFolder => "model folder",
            Self::Npy => "npy",
            Self::LyraFolder => "lyra layers",
            Self::Tflite => "tflite",
            Self::FcCheckpoint => "fc checkpoint",
        })
    }
}

impl Format {
    /// Looks at a file or a folder. For the things that are often mistaken for weights, the error
    /// says what they are and what to do.
    pub fn of(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let recognize = || {
            match path.metadata()? {
                kind if kind.is_dir() => Self::of_folder(path),
                // Opening a pipe would wait for a writer.
                kind if !kind.is_file() => Err(Error::unsupported("not a regular file")),
                _ => {
                    let mut start = Vec::new();
                    File::open(path)?.take(512).read_to_end(&mut start)?;
                    Self::of_bytes(&start)
                }
            }
        };
        recognize().map_err(|error| error.in_file(path))
    }

    fn of_folder(folder: &Path) -> Result<Self, Error> {
        let names = file_names(folder)?;
        let any = |endings: &[&str]| {
            names.iter().any(|name| endings.iter().any(|ending| name.ends_with(ending)))
        };
        if any(&[".safetensors", ".safetensors.index.json"]) {
            Ok(Self::ModelFolder)
        } else if any(&[".raw", ".raw.gz"]) {
            Ok(Self::LyraFolder)
        } else {
            Err(Error::unsupported("the folder holds no .safetensors files and no Lyra layers"))
        }
    }

    pub(crate) fn of_bytes(bytes: &[u8]) -> Result<Self, Error> {
        const MAGICS: [(&[u8], Format); 3] =
            [(b"SBS\n", Format::Sbs), (b"\x93NUMPY", Format::Npy), (b"FCv1", Format::FcCheckpoint)];
        let at = |offset: usize, magic: &[u8]| {
            bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic))
        };
        if let Some((_, format)) = MAGICS.iter().find(|(magic, _)| at(0, magic)) {
            return Ok(*format);
        }
        let text = String::from_utf8_lossy(&bytes[..bytes.len().min(64)]);
        let text = text.trim_start_matches('\u{FEFF}').trim_start();
        let mistake = match () {
            // The length of a header can look like any short magic, so this comes first.
            () if at(8, b"{") && bytes[..8].contains(&0) => {
                return Ok(Self::Safetensors);
            }
            () if at(4, b"TFL3") => return Ok(Self::Tflite),
            () if bytes.is_empty() => {
                "the file is empty: it was truncated, or its download failed; fetch it again"
            }
            () if text.starts_with("version https://git-lfs") => {
                "it is a Git LFS pointer, not the data; run `git lfs pull`"
            }
            () if at(0, b"PK\x03\x04") => {
                "it is a zip archive, as PyTorch and .npz files also are; extract it, or save the weights as safetensors"
            }
            () if at(0, b"\x1F\x8B\x08") => "it is a gzip or tar.gz archive; extract it first",
            () if at(257, b"ustar") => "it is a tar archive; extract it first",
            () if at(0, b"GGUF") => {
                "it is a GGUF file, which packmat does not read; use the model's safetensors files"
            }
            () if bytes.len() < 9 => {
                return Err(
                    ErrorKind::Truncated(format!("it has only {} bytes", bytes.len())).into()
                );
            }
            () if text.starts_with('<') => {
                "it is an HTML page, not weights; check the link and that you are logged in, and download it again"
            }
            () if text.starts_with('{') => return Ok(Self::ShardIndex),
            () => {
                "its format is unknown; packmat reads safetensors, .sbs, .npy, Lyra, Edge TPU and FC checkpoint files"
            }
        };
        Err(Error::unsupported(mistake))
    }

    /// Fails, saying what the bytes are instead, unless they are of this format.
    #[cfg(any(feature = "safetensors", feature = "npy", feature = "edgetpu", feature = "fcp"))]
    pub(crate) fn expect(self, bytes: &[u8]) -> Result<(), Error> {
        let found = Self::of_bytes(bytes)?;
        if found == self {
            Ok(())
        } else {
            Err(Error::unsupported(format!("its format is {found}, not {self}")))
        }
    }
}

/// The sorted names in a folder, apart from hidden ones.
pub(crate) fn file_names(folder: &Path) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for entry in folder.read_dir()? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}
