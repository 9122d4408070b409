//! Telling what a file is from its content.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use packmat_tensor::counted;

use crate::{Error, ErrorKind};

const PICKLES_ONLY: &str = "the folder has its weights only as PyTorch pickles, such as pytorch_model.bin, which \
    packmat does not read; download its .safetensors files, or load the model and write them with save_pretrained";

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
    /// A folder with `.safetensors` files, in itself or in its subfolders.
    ModelFolder,
    /// A NumPy array.
    Npy,
    /// A folder of Lyra layers.
    LyraFolder,
    /// A TensorFlow Lite model, which may be compiled for the Edge TPU.
    Tflite,
    /// A Federated Compute checkpoint.
    FcCheckpoint,
    /// A GGUF file, or one part of a split one.
    Gguf,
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
            Self::Gguf => "gguf",
        })
    }
}

impl Format {
    /// Looks at a file or a folder.
    ///
    /// # Errors
    ///
    /// It fails if the path cannot be read, or holds none of the formats. For the things that are
    /// often mistaken for weights, the error says what they are and what to do.
    pub fn of(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let recognize = || {
            match path.metadata().map_err(|error| with_hub_hint(path, error))? {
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
        let has = |name: &str| names.iter().any(|other| other == name);
        let mistake = match () {
            () if names.iter().any(|name| is_safetensors(name)) => return Ok(Self::ModelFolder),
            () if any(&[".raw", ".raw.gz"]) => return Ok(Self::LyraFolder),
            () if has("blobs") && has("snapshots") => {
                "it is a model's entry in the Hugging Face cache; give one of the folders in its snapshots/"
            }
            () if has("pytorch_model.bin") || has("pytorch_model.bin.index.json") => PICKLES_ONLY,
            () if has_within(folder, 3, is_safetensors) => return Ok(Self::ModelFolder),
            () if any(&[".gguf"]) => "the folder holds GGUF files; give one of them",
            () if has_within(folder, 2, is_pickle) => PICKLES_ONLY,
            () => "the folder holds no .safetensors files and no Lyra layers",
        };
        Err(Error::unsupported(mistake))
    }

    pub(crate) fn of_bytes(bytes: &[u8]) -> Result<Self, Error> {
        const MAGICS: [(&[u8], Format); 4] = [
            (b"SBS\n", Format::Sbs),
            (b"GGUF", Format::Gguf),
            (b"\x93NUMPY", Format::Npy),
            (b"FCv1", Format::FcCheckpoint),
        ];
        let at = |offset: usize, magic: &[u8]| {
            bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic))
        };
        if let Some((_, format)) = MAGICS.iter().find(|(magic, _)| at(0, magic)) {
            return Ok(*format);
        }
        let text = String::from_utf8_lossy(&bytes[..bytes.len().min(64)]);
        let text = text.trim_start_matches('\u{FEFF}').trim_start();
        let mistake = match () {
            // The length of a header can look like the shorter magics below.
            () if is_json_object(bytes.get(8..).unwrap_or_default()) && bytes[..8].contains(&0) => {
                return Ok(Self::Safetensors);
            }
            () if at(4, b"TFL3") => return Ok(Self::Tflite),
            () if bytes.is_empty() => {
                "the file is empty: it was truncated, or its download failed; fetch it again"
            }
            () if is_lfs_pointer(text.as_bytes()) => {
                "it is a Git LFS pointer, not the data; run `git lfs pull`"
            }
            () if at(0, b"PK\x03\x04") => {
                "it is a zip archive, as PyTorch and .npz files also are; extract it, or save the weights as safetensors"
            }
            () if at(0, b"\x1F\x8B\x08") => "it is a gzip or tar.gz archive; extract it first",
            () if at(257, b"ustar") => "it is a tar archive; extract it first",
            () if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| at(0, *magic)) => {
                "it is in one of the formats that ggml had before GGUF; use the model's GGUF file"
            }
            () if bytes.len() < 9 => {
                return Err(ErrorKind::Truncated(format!(
                    "it has only {}",
                    counted(bytes.len(), "byte")
                ))
                .into());
            }
            () if text.starts_with('<') => {
                "it is an HTML page, not weights; check the link and that you are logged in, and download it again"
            }
            () if text.starts_with('{') => return Ok(Self::ShardIndex),
            () => {
                "its format is unknown; packmat reads safetensors, GGUF, .sbs, .npy, Lyra, Edge TPU and FC checkpoint files"
            }
        };
        Err(Error::unsupported(mistake))
    }

    /// Fails, saying what the bytes are instead, unless they are of this format.
    #[cfg(any(
        feature = "safetensors",
        feature = "gguf",
        feature = "npy",
        feature = "edgetpu",
        feature = "fcp"
    ))]
    pub(crate) fn expect(self, bytes: &[u8]) -> Result<(), Error> {
        let found = Self::of_bytes(bytes)?;
        if found == self {
            Ok(())
        } else {
            Err(Error::unsupported(format!("its format is {found}, not {self}")))
        }
    }
}

/// Whether the bytes start like one, or with nothing but spaces.
fn is_json_object(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.trim_ascii_start().first().is_none_or(|&byte| byte == b'{')
}

pub(crate) fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version https://git-lfs")
}

fn is_safetensors(name: &str) -> bool {
    name.ends_with(".safetensors") || name.contains(".safetensors.") && name.ends_with(".json")
}

fn is_pickle(name: &str) -> bool {
    [".bin", ".pt", ".pth", ".ckpt"].iter().any(|ending| name.ends_with(ending))
}

/// It looks `depth` folders deep, because a pipeline has its weights only in those of its parts.
fn has_within(folder: &Path, depth: usize, is_weights: fn(&str) -> bool) -> bool {
    let leads_to_weights = |name: &String| {
        is_weights(name) || (depth > 1 && has_within(&folder.join(name), depth - 1, is_weights))
    };
    file_names(folder).is_ok_and(|names| names.iter().any(leads_to_weights))
}

/// Other libraries take a name such as `openai/whisper-tiny` in place of a path.
fn with_hub_hint(path: &Path, error: io::Error) -> io::Error {
    let text = path.to_string_lossy();
    let is_name = |name: &str| {
        name.starts_with(char::is_alphanumeric)
            && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    };
    let is_id = match text.split_once('/') {
        Some((owner, name)) => is_name(owner) && is_name(name) && !Path::new(owner).exists(),
        None => is_name(&text) && !text.contains('.'),
    };
    let is_file = [".sbs", ".safetensors", ".gguf", ".npy", ".json"]
        .iter()
        .any(|ending| text.ends_with(ending));
    if error.kind() != io::ErrorKind::NotFound || !is_id || is_file {
        return error;
    }
    let hint = format!(
        "if it is a model on the Hugging Face hub, download it first: hf download {text} --local-dir DIR"
    );
    io::Error::new(error.kind(), format!("{error}; {hint}"))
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
